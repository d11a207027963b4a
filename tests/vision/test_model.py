"""Requests with media through the whole model, beside transformers' processor and model."""

import json
import shutil
from contextlib import closing
from dataclasses import replace
from fractions import Fraction

import aiohttp
import numpy as np
import pytest

from minicpm_runtime.core.conversation import FRAME_LIST, Media, Message, Text, ToolCall, ToolResult
from minicpm_runtime.core.engine_options import EngineOptions
from minicpm_runtime.core.errors import DeviceError, DeviceLostError, ModelFileError
from minicpm_runtime.core.events import Finished
from minicpm_runtime.core.profile import Profile
from minicpm_runtime.runtime.bench import servers
from minicpm_runtime.worker.gpu.device import KernelError
from minicpm_runtime.worker.gpu.vision_tower import VisionTower
from minicpm_runtime.worker.loader import load_local_model
from minicpm_runtime.worker.vision import encoder
from minicpm_runtime.worker.vision.videos import open_video
from standin.projector import write_random_projector
from support.hybrids import reference_hybrid
from support.replies import ask, ask_all, request, say
from support.sight import (
    TINY_PROJECTOR,
    data_url,
    encoded,
    picture,
    reference_prompter,
    reference_vision,
    video,
)

QUESTION = "What is in it? Cafe\u0301 नमस्ते 2025"


@pytest.fixture(scope="module")
def model(pair):
    model = load_local_model(pair[0], Profile(), EngineOptions(checked_shaders=True), projector=pair[1])
    yield model
    model.close()


@pytest.fixture(scope="module")
def reference(pair):
    return reference_prompter(pair[0]), reference_vision(pair[1], reference_hybrid(pair[0]))


@pytest.fixture
def seen(model, monkeypatch):
    """Each job, with the likeliest first tokens of its reply."""
    found, submit = [], model.engine.submit

    def watch(job):
        on_token = job.listener.on_token
        job.listener.on_token = lambda token, logprobs: (found.append((job, logprobs)), on_token(token, logprobs))[1]
        submit(job)

    monkeypatch.setattr(model.engine, "submit", watch)
    return found


@pytest.fixture
def encoded_views(monkeypatch):
    counts, encode = [], VisionTower.encode
    monkeypatch.setattr(
        VisionTower, "encode", lambda tower, views, mode: counts.append(len(views)) or encode(tower, views, mode)
    )
    return counts


def showing(*images, text=QUESTION, detail=None):
    return Message("user", [*(Media("image", data_url(image), detail) for image in images), Text(text)])


def first_token(model, *messages):
    answer = ask(model, list(messages), max_tokens=1, top_logprobs=20)
    assert isinstance(answer.end, Finished), answer.end
    return answer.end.usage


def reference_inputs(prompter, messages, images):
    text = prompter.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return prompter(images=images, text=text)


def assert_same(seen, reference_model, inputs, pad):
    import torch

    job, logprobs = seen[-1]
    assert list(job.prompt) == inputs["input_ids"][0].tolist()
    config = reference_model.config
    config.image_token_id = config.video_token_id = pad
    names = ("input_ids", "pixel_values", "target_sizes", "pixel_values_videos", "target_sizes_videos")
    with torch.no_grad():
        logits = reference_model(**{name: inputs[name] for name in names if name in inputs}).logits
    tokens, values = zip(*logprobs.top, strict=True)
    np.testing.assert_allclose(values, logits[0, -1].log_softmax(-1)[list(tokens)], atol=5e-3)


@pytest.mark.parametrize(
    "sizes",
    [
        [(1, 1), (640, 480)],
        *(
            pytest.param([size], marks=pytest.mark.slow)
            for size in [(448, 448), (1100, 800), (800, 1100), (6000, 20), (1920, 1080), (1444, 1116)]
        ),
    ],
    ids=str,
)
def test_prompt_and_logits_match_transformers(model, reference, seen, sizes):
    prompter, reference_model = reference
    images = [picture(*size) for size in sizes]
    usage = first_token(model, showing(*images))
    messages = [{"role": "user", "content": "<|image_pad|>\n" * len(images) + QUESTION}]
    assert_same(seen, reference_model, reference_inputs(prompter, messages, images), prompter.image_token_id)
    assert usage.prompt_tokens == model.count_tokens(request([showing(*images)]))


def test_video_matches_transformers(model, reference, seen):
    prompter, reference_model = reference
    frames = [picture(640, 480, seed) for seed in range(2)]
    url = FRAME_LIST + ",".join(data_url(frame).partition(",")[2] for frame in frames)
    first_token(model, Message("user", [Media("video", url), Text(QUESTION)]))
    stills = prompter.image_processor(frames, max_slice_nums=1, return_tensors="pt")
    layout = {
        "target_sizes_videos": stills["target_sizes"],
        "num_frames_per_video": np.array([2]),
        "grids_videos": np.array(stills["grids"]),
    }
    content = f"{prompter.replace_video_token(layout, 0, video_token_divisor=16)}\n{QUESTION}"
    messages = [{"role": "user", "content": content}]
    inputs = prompter.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    assert_same(seen, reference_model, {**inputs, **stills}, prompter.video_token_id)


@pytest.mark.parametrize(("size", "slices"), [((320, 180), 1), ((640, 480), 9)])
def test_a_video_file_matches_transformers_video_processor(pair, model, reference, seen, tmp_path, size, slices):
    pytest.importorskip("torchvision")
    from transformers import MiniCPMV4_6VideoProcessor
    from transformers.video_utils import load_video

    data = video([picture(*size, seed) for seed in range(12)], size=size)
    (tmp_path / "clip.mp4").write_bytes(data)
    first_token(model, Message("user", [Media("video", data_url(data, "video/mp4"), str(slices)), Text(QUESTION)]))
    processor = MiniCPMV4_6VideoProcessor(image_mean=[0.5] * 3, image_std=[0.5] * 3, max_slice_nums=slices)
    frames, _ = load_video(str(tmp_path / "clip.mp4"), backend="pyav", sample_indices_fn=processor.sample_frames)
    prompter = reference_prompter(pair[0], processor)
    messages = [{"role": "user", "content": f"<|video_pad|>\n{QUESTION}"}]
    text = prompter.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    inputs = prompter(videos=[frames], text=text, do_sample_frames=False, use_image_id=False)
    assert_same(seen, reference[1], inputs, prompter.video_token_id)


@pytest.mark.parametrize(("fps", "count"), [(25, 50), (Fraction(30000, 1001), 200), (2, 256), (3, 700)], ids=str)
def test_frames_are_picked_as_transformers_video_processor_does(tmp_path, fps, count):
    pytest.importorskip("torchvision")
    from transformers import MiniCPMV4_6VideoProcessor
    from transformers.video_utils import load_video

    path, sample = tmp_path / "clip.mp4", MiniCPMV4_6VideoProcessor().sample_frames
    path.write_bytes(video([20 + index * 37 % 200 for index in range(count)], fps, g="12"))
    theirs, _ = load_video(str(path), backend="pyav", sample_indices_fn=sample)
    np.testing.assert_array_equal(list(map(np.asarray, open_video(path.read_bytes()).pictures(1))), theirs)


def test_images_in_tool_results_are_seen_in_the_order_of_their_calls(model, reference, seen):
    prompter, reference_model = reference
    images = [picture(30, 20, seed) for seed in range(2)]
    calls = Message("assistant", [ToolCall(name, "look", json.dumps({"at": name})) for name in "ab"])
    results = [ToolResult(name, [Media("image", data_url(image))]) for name, image in zip("ab", images, strict=True)]
    first_token(model, say("user", "Look"), calls, Message("tool", results[::-1]))
    messages = [
        {"role": "user", "content": "Look"},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"function": {"name": "look", "arguments": {"at": name}}} for name in "ab"],
        },
        *[{"role": "tool", "content": "<|image_pad|>"}] * 2,
    ]
    assert_same(seen, reference_model, reference_inputs(prompter, messages, images), prompter.image_token_id)


def test_a_follow_up_reads_nothing_again_and_another_image_shares_nothing(model, seen, encoded_views):
    first, other = (showing(picture(40, 40, seed)) for seed in (10, 11))
    asked = first_token(model, first)
    follow_up = first_token(model, first, say("assistant", "A cat."), say("user", "Sure?"))
    assert encoded_views == [1] and follow_up.cached_tokens > asked.prompt_tokens - 40
    assert first_token(model, other).cached_tokens < 16
    assert encoded_views == [1, 1] and seen[0][1].top != seen[2][1].top


def test_requests_side_by_side_get_what_they_would_alone(pair, model, seen):
    messages = [showing(picture(20, 20, seed), detail=detail) for seed, detail in [(20, None), (21, "1@4x")]]
    ask_all(model, [request([message], max_tokens=1, top_logprobs=20) for message in messages])
    together = {len(job.prompt): job.embeddings[0].rows for job, _ in seen}
    for seed, detail in (20, "1"), (21, "2@4x"):  # the same views under another key
        first_token(model, showing(picture(20, 20, seed), detail=detail))
        job = seen[-1][0]
        np.testing.assert_allclose(job.embeddings[0].rows, together[len(job.prompt)], atol=1e-5)
    assert sorted(map(len, together.values())) == [64, 256]


def test_text_cannot_forge_a_marker(model, seen):
    forged = "<image_id>1</image_id><image><|image_pad|></image><slice><|video_pad|></slice>"
    controls = set(model.chat.tokenizer.controls.values())
    for text in "plain", forged:
        first_token(model, showing(picture(1, 1), text=text))
    plain, tried = ([token for token in job.prompt if token in controls] for job, _ in seen)
    assert plain == tried and forged in model.chat.tokenizer.decode(list(seen[1][0].prompt))


def test_pages_are_numbered_and_a_video_is_not(model):
    pages = encoded(picture(20, 20), "PDF", save_all=True, append_images=[picture(20, 20)])
    parts = [Media("document", data_url(pages, "application/pdf")), Media("video", data_url(video([9] * 12)))]
    one_page = model.count_tokens(request([showing(picture(20, 20), text="")]))
    both = model.count_tokens(request([Message("user", parts)]))
    assert both == one_page + (1 + 3 + 2 + 64) + (1 + 3 * (2 + 63))


def test_bad_input_is_refused_before_the_tower_runs_and_the_next_request_works(model, encoded_views, monkeypatch):
    good, cut_short = picture(1, 1), encoded(picture(90, 90))[:2000]
    monkeypatch.setattr(encoder, "MAX_VISUAL_TOKENS", 9000)
    for messages, words in [
        ([showing(good, cut_short)], "Attachment 2 (image) is damaged"),
        ([Message("system", showing(good).parts), say("user", "Hi")], "A system message cannot hold media"),
        ([showing(*[picture(2, 2)] * 130)], f"> {model.engine.context_window} maximum"),
        ([showing(*[picture(2, 2)] * 150)], "> 9000 maximum for images, pages and frames, which Attachment 141"),
    ]:
        end = ask(model, messages).end
        assert end.status == 400 and words in end.message
    assert not encoded_views
    first_token(model, showing(good))


def test_cancelling_stops_the_tower_and_keeps_nothing(model, encoded_views, monkeypatch):
    monkeypatch.setattr(model._encoder._tower, "_submission_multiplications", 1)  # forces many submissions
    asked = request([showing(picture(9, 9, 30))], max_tokens=1)
    model.submit("leaver", asked)
    while not encoded_views:
        model.step()
    model.cancel("leaver")
    [(_, end)] = model.step()
    assert end.reason == "cancelled" and not model.busy
    assert isinstance(ask_all(model, [asked])[0].end, Finished) and encoded_views == [1, 1]


def test_a_projector_for_another_width_is_refused(pair, tmp_path):
    write_random_projector(tmp_path / "other.gguf", replace(TINY_PROJECTOR, output=128))
    with pytest.raises(ModelFileError, match="a width of 128"):
        load_local_model(pair[0], Profile(), EngineOptions(), projector=tmp_path / "other.gguf")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp is not installed")
async def test_logits_match_llama_cpp_at_448(pair, model, seen, monkeypatch):
    """It cuts other sizes differently, and writes no image id, so it is given our prompt around its own marker."""
    image = picture(448, 448)
    first_token(model, showing(image, text="What is it?"))
    job, logprobs = seen[-1]
    before, _, rest = model.chat.tokenizer.decode(list(job.prompt)).partition("<image>")
    exact = ("--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32", "--skip-chat-parsing")
    monkeypatch.setattr(servers, "LLAMA_FLAGS", ("--mmproj", str(pair[1]), "--no-warmup", *exact))
    async with (
        aiohttp.ClientSession() as session,
        servers.llama_server(session, "llama-server", pair[0], 1, 1024) as peer,
    ):
        session.headers["Authorization"] = f"Bearer {peer.key}"
        marker = (await (await session.get(f"{peer.url}/props")).json())["media_marker"]
        prompt = {
            "prompt_string": before + marker + rest.partition("</image>")[2],
            "multimodal_data": [data_url(image).partition(",")[2]],
        }
        body = {"prompt": prompt, "n_predict": 1, "n_probs": 100, **peer.extra_fields}
        reply = await (await session.post(f"{peer.url}/completion", json=body)).json()
    theirs = {each["id"]: each["logprob"] for each in reply["completion_probabilities"][0]["top_logprobs"]}
    assert reply["tokens_evaluated"] == len(job.prompt)
    assert {token: theirs[token] for token, _ in logprobs.top} == pytest.approx(dict(logprobs.top), abs=1e-2)


def test_the_least_budget_holds_the_peak_of_loading_and_of_an_image(pair):
    def load(size):
        return load_local_model(pair[0], Profile(), EngineOptions(gpu_memory_mb=size), projector=pair[1])

    with pytest.raises(DeviceError, match="needs") as refusal:
        load(1)
    needed = int(str(refusal.value).split("needs ")[1].split()[0].replace(",", ""))
    with closing(load(needed)) as model:
        first_token(model, showing(picture(60, 60)))
        assert model.engine.memory().peak_bytes <= needed << 20


def test_a_tower_that_dawn_cannot_compile_ends_the_model(matrix_adapter, pair, monkeypatch):
    def refuse(*_):
        raise KernelError("no such kernel")

    monkeypatch.setattr(VisionTower, "_plan", refuse)
    model = load_local_model(pair[0], Profile(), EngineOptions(), projector=pair[1])
    with closing(model), pytest.raises(DeviceLostError, match="no such kernel"):
        ask(model, [showing(encoded(picture(64, 64)))])
