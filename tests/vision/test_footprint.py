"""What decoding needs: memory for a huge picture, and the optional decoders of the `media` extra."""

import os
import subprocess
import sys

import numpy as np
import openai
import pillow_heif
import pytest
from PIL import Image

from minicpm_runtime.core.conversation import Media
from minicpm_runtime.worker.vision.attachments import open_attachment
from support.daemon import Installation
from support.sight import data_url, encoded, picture, tiny_pair, video

MEASURE = """
import re, sys
from concurrent.futures import ThreadPoolExecutor
from minicpm_runtime.core.conversation import Media
from minicpm_runtime.worker.vision import documents
from minicpm_runtime.worker.vision.attachments import open_attachment
from minicpm_runtime.worker.vision.patches import to_patches

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10

media = Media("image", sys.stdin.read(), "low")
before = peak()
for picture, layout in open_attachment(media, b"", "it").pictures():
    to_patches(picture, layout, ThreadPoolExecutor(6))
print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("mode", "format", "copies"),
    [("RGBA", "PNG", 1.25), ("I;16", "PNG", 0.75), ("RGB", "JPEG", 0.25), ("RGB", "PDF", 0.25)],
)
def test_a_huge_picture_is_held_at_most_once(mode, format, copies):
    url = data_url(encoded(Image.new(mode, (6000, 6000)), format, compress_level=1))
    grown = subprocess.run([sys.executable, "-c", MEASURE], input=url, text=True, capture_output=True, check=True)
    assert int(grown.stdout) < copies * 4 * 6000 * 6000


@pytest.mark.parametrize("format", ["PNG", "JPEG", "mp4"])
def test_a_reduced_picture_shows_the_same(format, monkeypatch):
    monkeypatch.setattr("minicpm_runtime.worker.vision.media_file.MAX_FULL_SIZE_PIXELS", 0)
    upright, exif = picture(7, 5).resize((2402, 1802)), Image.Exif()
    exif[0x112] = 6
    stored = upright.transpose(Image.Transpose.ROTATE_90)
    data = video([upright], size=upright.size) if format == "mp4" else encoded(stored, format, exif=exif)
    [(found, layout)] = open_attachment(Media("video", data_url(data), "low"), b"", "it").pictures()
    assert layout.overview.width < found.width <= upright.width // 2 + 1
    views = [np.asarray(each.resize(layout.overview), float) for each in (found, upright)]
    assert np.abs(views[0] - views[1]).mean() < 2


@pytest.fixture
def without_decoders(tmp_path_factory):
    """A folder for PYTHONPATH, whose modules make the decoders look absent."""
    folder = tmp_path_factory.mktemp("absent")
    for package in "av", "pi_heif", "pypdfium2":
        (folder / f"{package}.py").write_text(f"raise ModuleNotFoundError(name={package!r})")
    return str(folder)


ASK_WITHOUT_DECODERS = """
import sys
from minicpm_runtime import InvalidRequestError, MiniCPM5ForCausalLM, image, video

def ask(session, content):
    try:
        turn = session.generate([{"role": "user", "content": content}], max_new_tokens=1)
        print(turn.result().usage.completion_tokens)
    except InvalidRequestError as error:
        print(error)

with MiniCPM5ForCausalLM.from_pretrained("model.gguf", mmproj="mmproj.gguf") as model:
    for content in "Hello", [image("a.png")], [image("a.heic")], [image("a.pdf")], [video("a.mp4")]:
        ask(model.create_session(), content)
"""


def test_without_the_media_extra_text_and_images_work_and_the_rest_names_the_extra(tmp_path, without_decoders):
    tiny_pair(tmp_path)
    small = picture(32, 32)
    for name in "a.png", "a.pdf":
        small.save(tmp_path / name)
    pillow_heif.from_pillow(small).save(tmp_path / "a.heic")
    (tmp_path / "a.mp4").write_bytes(video([50]))
    command = [sys.executable, "-c", ASK_WITHOUT_DECODERS]
    env = os.environ | {"PYTHONPATH": without_decoders}
    text, png, *refusals = subprocess.check_output(command, cwd=tmp_path, env=env, text=True).splitlines()
    assert (text, png) == ("1", "1")
    for refusal, package in zip(refusals, ["pi-heif", "pypdfium2", "av"], strict=True):
        assert f"({package}) is not installed" in refusal and "minicpm-runtime[media]" in refusal


def test_without_the_media_extra_the_daemon_serves_and_names_the_extra(pair, tmp_path, without_decoders):
    installation = Installation(tmp_path, PYTHONPATH=without_decoders).with_model()
    assert installation.run("approve", pair[0], "--name", "eyes", "--mmproj", pair[1]).returncode == 0
    pdf = {"type": "file", "file": {"file_data": data_url(encoded(picture(20, 20), "PDF"), "application/pdf")}}
    with installation.start("--vision-model", "eyes") as daemon:
        assert daemon.ask(1, "minicpm", [{"role": "user", "content": "Hello"}]).usage.completion_tokens == 1
        with pytest.raises(openai.BadRequestError, match=r"minicpm-runtime\[media\]"):
            daemon.ask(1, "minicpm", [{"role": "user", "content": [pdf]}])
