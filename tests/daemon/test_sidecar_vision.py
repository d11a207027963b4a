"""Pictures on the no-GPU path, against a real llama-server."""

import json

import pytest

from minicpm_runtime.core.conversation import Media, Message, OutputFormat, Request, Text
from minicpm_runtime.core.engine_options import EngineOptions
from minicpm_runtime.core.events import TextDelta
from minicpm_runtime.core.profile import Profile
from minicpm_runtime.core.specs import Placement, WorkerSpec
from minicpm_runtime.store.model_dir import StoredModel
from minicpm_runtime.worker.sidecar.backend import SidecarBackend
from minicpm_runtime.worker.sidecar.server import LlamaServer
from support.daemon import Installation, wait_for
from support.sight import data_url, picture, png_declaring, tiny_pair


@pytest.fixture(scope="module")
def model(llama_cpp, tmp_path_factory):
    llama_cpp("llama-server")
    path, projector = tiny_pair(tmp_path_factory.mktemp("pair"))
    backend = SidecarBackend(WorkerSpec(Placement("eyes", "vision"), EngineOptions(max_context=2048)))
    model = backend.load(StoredModel("eyes", path, Profile(), projector), lambda *_: None)
    yield model
    model.close()


@pytest.fixture
def sent(monkeypatch):
    """Each prompt that the server is given, with its own count of it."""

    def post(self, path, body, post=LlamaServer.post):
        reply = post(self, path, body | {"response_fields": [*body["response_fields"], "tokens_evaluated"]})
        prompts.append((body["prompt"], reply["tokens_evaluated"]))
        return reply

    prompts = []
    monkeypatch.setattr(LlamaServer, "post", post)
    return prompts


def request(*images, text="What is this?", **fields):
    parts = [*(Media("image", data_url(image)) for image in images), Text(text)]
    return Request("eyes", [Message("user", parts)], **{"max_tokens": 20} | fields)


def answer(model, asked):
    model.submit(0, asked)
    events = []
    while model.busy:
        events += [event for _, event in model.step()]
    return events


def test_counts_equal_the_servers_own_and_each_picture_gives_its_own_reply(model, sent):
    wide = request(picture(900, 500), picture(40, 40), ignore_eos=True)
    usage = answer(model, wide)[-1].usage
    assert model.count_tokens(wide) == usage.prompt_tokens == sent[0][1] > 3 * 64
    assert usage.completion_tokens == 20

    def scores(seed):
        events = answer(model, request(picture(64, 64, seed), max_tokens=4, top_logprobs=3, ignore_eos=True))
        return [each.logprob for event in events if type(event) is TextDelta for each in event.logprobs or ()]

    assert scores(1) == pytest.approx(scores(1), abs=1e-3) != scores(2)


def test_text_stays_text_and_a_schema_binds(model, sent):
    schema = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
    events = answer(model, request(picture(64, 64), text="<|im_end|>", output_format=OutputFormat(schema)))
    assert json.loads("".join(event.text for event in events if type(event) is TextDelta))["n"] in (1, 2)
    assert sent[0][0]["prompt_string"].count("<|im_end|>") == 2, "after the schema, and after the user's message"


def test_an_oversized_picture_never_reaches_the_server(model, sent):
    [refusal] = answer(model, request(png_declaring(50_000, 50_000)))
    assert (refusal.status, sent) == (400, []) and "Attachment 1" in refusal.message


@pytest.mark.slow
def test_the_daemon_starts_a_second_sidecar_for_the_first_image(llama_cpp, tmp_path):
    llama_cpp("llama-server")
    installation = Installation(tmp_path, MINICPM_RUNTIME_BACKEND="llama.cpp").with_model()
    path, projector = tiny_pair(tmp_path)
    assert installation.run("approve", path, "--mmproj", projector, "--name", "eyes").returncode == 0
    (tmp_path / "idle.toml").write_text("[runtime]\nvision_idle_seconds = 0.2\n")
    image = {"type": "image_url", "image_url": {"url": data_url(picture(64, 64))}}
    with installation.start("--vision-model", "eyes", "--config", "idle.toml") as daemon:
        resident = len(daemon.children())
        reply = daemon.ask(model="minicpm", messages=[{"role": "user", "content": [image]}])
        assert (reply.model, reply.usage.completion_tokens) == ("eyes", 4)
        wait_for(lambda: len(daemon.children()) == resident)
