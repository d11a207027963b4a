"""Times a screenshot to its first token, a follow-up on it and a cold start, through HTTP on a daemon of its own.

python benchmarks/vision.py FOLDER    # which holds model.gguf and mmproj.gguf, as scripts/standin writes them
"""

import argparse
import base64
import http.client
import io
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from PIL import Image, ImageDraw

COMMAND = [sys.executable, "-c", "from minicpm_runtime.runtime.cli import main; main()"]
KEY = "benchmark-" + os.urandom(16).hex()
CONFIG = """schema_version = 1
[runtime]
vision_idle_seconds = {idle}
[targets.eyes]
id = "eyes"
llm_client = "runtime"
[routes.eyes]
id = "eyes"
type = "passthrough"
target = "eyes"
"""


def screenshot(seed: int, size: tuple[int, int]) -> dict[str, Any]:
    """Windows full of text, which compress about as a real screen does."""
    choose = random.Random(seed)
    image = Image.new("RGB", size, (40, 44, 52))
    draw = ImageDraw.Draw(image)
    for left in range(0, size[0], 640):
        draw.rectangle((left + 8, 30, left + 630, size[1] - 30), tuple(choose.choices(range(215, 256), k=3)))
        for top in range(40, size[1] - 50, 18):
            words = "".join(choose.choices("etaoinshrdlu   ", k=choose.randrange(20, 90)))
            draw.text((left + 20, top), words, tuple(choose.choices(range(120), k=3)))
    stream = io.BytesIO()
    image.save(stream, "PNG")
    url = "data:image/png;base64," + base64.b64encode(stream.getvalue()).decode()
    return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, _text("What is shown?")]}


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


@contextmanager
def daemon(folder: Path, idle_seconds: float) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as home:
        settings = {"HOME": home, "API_KEY": KEY, "BACKEND": "webgpu"}
        env = os.environ | {f"MINICPM_RUNTIME_{name}": value for name, value in settings.items()}
        pair = [str(folder / "model.gguf"), "--mmproj", str(folder / "mmproj.gguf")]
        subprocess.run([*COMMAND, "approve", *pair, "--name", "eyes"], env=env, check=True, stdout=subprocess.DEVNULL)
        config = Path(home, "benchmark.toml")
        config.write_text(CONFIG.format(idle=idle_seconds))
        start = [*COMMAND, "start", "--config", str(config), "--port", "0"]
        with subprocess.Popen(start, env=env, stdout=subprocess.PIPE, text=True) as process:
            try:
                if not any("Serving at" in line for line in process.stdout or ()):
                    sys.exit("The daemon did not start.")
                yield urlsplit(json.loads(Path(home, "daemon.json").read_text())["url"]).netloc
            finally:
                process.terminate()


def call(address: str, path: str, body: object = None) -> tuple[float, Any]:
    """Milliseconds, and the reply."""
    data = None if body is None else json.dumps(body).encode()
    connection = http.client.HTTPConnection(address, timeout=1800)
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
    started = time.perf_counter()
    connection.request("POST" if data else "GET", path, data, headers)
    reply = json.load(connection.getresponse())
    elapsed = (time.perf_counter() - started) * 1000
    connection.close()
    return (elapsed, reply) if "error" not in reply else sys.exit(str(reply))


def first_token(address: str, *messages: dict[str, Any]) -> tuple[float, str]:
    """A reply of one token ends with its first."""
    body = {"model": "eyes", "messages": messages, "max_tokens": 1, "ignore_eos": True}
    elapsed, reply = call(address, "/v1/chat/completions", body)
    usage = reply["usage"]
    return elapsed, f"{usage['prompt_tokens']} tokens, {usage['prompt_tokens_details']['cached_tokens']} cached"


def after_unload(address: str, message: dict[str, Any]) -> tuple[float, str]:
    while call(address, "/v1/status")[1]["workers"][0]["state"] != "unloaded":
        time.sleep(0.2)
    return first_token(address, message)


def report(name: str, runs: list[tuple[float, str]]) -> None:
    each = " ".join(f"{elapsed:.0f}" for elapsed, _ in runs)
    print(f"{name}: {statistics.median(elapsed for elapsed, _ in runs):.1f} ms ({runs[-1][1]}; runs: {each})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--size", type=int, nargs=2, default=(1920, 1080), metavar=("WIDTH", "HEIGHT"))
    options = parser.parse_args()
    size = (options.size[0], options.size[1])
    screens = [screenshot(seed, size) for seed in range(options.runs + 1)]
    thumbnails = [screenshot(seed, (448, 448)) for seed in range(options.runs)]
    follow_up = {"role": "assistant", "content": "Three windows."}, {"role": "user", "content": "What colours?"}
    with daemon(options.folder.resolve(), idle_seconds=2) as address:
        report("first start, to first token", [first_token(address, screens[0])])
        worker = call(address, "/v1/status")[1]["workers"][0]
        print(worker["adapter"], worker["memory"])
        pairs = [(first_token(address, each), first_token(address, each, *follow_up)) for each in screens[1:]]
        report(f"{size[0]} x {size[1]} screenshot, to first token", [first for first, _ in pairs])
        report("follow-up, to first token", [second for _, second in pairs])
        report("448 x 448 image, to first token", [first_token(address, each) for each in thumbnails])
        report("unloaded worker, to first token", [after_unload(address, each) for each in screens[:3]])


if __name__ == "__main__":
    main()
