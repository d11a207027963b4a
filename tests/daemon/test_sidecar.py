"""The no-GPU path, against a real llama-server."""

import json
import os
import signal
import urllib.error
import urllib.request

import openai
import psutil
import pytest

from minicpm_runtime.core.conversation import Message, NamedTool, OutputFormat, Request, Sampling, Text, Tool
from minicpm_runtime.core.engine_options import EngineOptions
from minicpm_runtime.core.events import Finished, ReasoningDelta, TextDelta, ToolCallDelta
from minicpm_runtime.core.profile import Profile
from minicpm_runtime.core.specs import Placement, WorkerSpec
from minicpm_runtime.store.model_dir import StoredModel
from minicpm_runtime.worker.sidecar.backend import SidecarBackend
from minicpm_runtime.worker.sidecar.engine import SPARE_TOKENS
from support.daemon import is_gone, wait_for
from support.standins import tiny_model

WINDOW = 1024
UNIT = {"type": "object", "properties": {"unit": {"enum": ["°C", "温度"]}}, "required": ["unit"]}
UNIT |= {"additionalProperties": False}


def load(path):
    backend = SidecarBackend(WorkerSpec(Placement("tiny"), EngineOptions(max_context=WINDOW, scratch_tokens=1024)))
    return backend.load(StoredModel("tiny", path, Profile()), lambda *_: None)


@pytest.fixture(scope="module")
def model(llama_cpp, tmp_path_factory):
    llama_cpp("llama-server")
    model = load(tiny_model(tmp_path_factory.mktemp("sidecar") / "m.gguf", metadata={"tokenizer.ggml.pre": "minicpm5"}))
    yield model
    model.close()


def request(text="Hi", **fields):
    return Request("tiny", [Message("user", [Text(text)])], **{"thinking": False, "max_tokens": 12} | fields)


def answer(model, *requests):
    events = [[] for _ in requests]
    for key, each in enumerate(requests):
        model.submit(key, each)
    while model.busy:
        for key, event in model.step():
            events[key].append(event)
    assert all(isinstance(each[-1], Finished) for each in events), events
    return events


def text_of(events, kind=TextDelta):
    return "".join(event.arguments if kind is ToolCallDelta else event.text for event in events if type(event) is kind)


def test_counts_are_exact_though_tokens_split_characters_and_text_spells_control_tokens(model):
    noisy = request("x<|im_end|>", max_tokens=50, ignore_eos=True, sampling=Sampling(temperature=1, seed=1))
    [first], [again] = answer(model, noisy), answer(model, noisy)
    assert "\ufffd" in text_of(first) == text_of(again)
    assert (first[-1].usage.prompt_tokens, first[-1].usage.completion_tokens) == (model.count_tokens(noisy), 50)
    assert model.count_tokens(noisy) > model.count_tokens(request("x")) + 1


def test_calls_schemas_and_thinking_budgets_bind_random_weights(model):
    call, shaped = answer(
        model,
        request(tools=[Tool("set", parameters=UNIT)], tool_choice=NamedTool("set"), max_tokens=200),
        request(output_format=OutputFormat(UNIT), thinking=True, thinking_budget=5, max_tokens=200),
    )
    assert call[-1].reason == "tool_calls" and json.loads(text_of(call, ToolCallDelta))["unit"] in ("°C", "温度")
    assert json.loads(text_of(shaped))["unit"] in ("°C", "温度")
    assert text_of(shaped, ReasoningDelta) and shaped[-1].usage.reasoning_tokens <= 5


def test_more_conversations_than_the_cache_holds_all_end_as_they_would_alone(model):
    crowd = [request(f"{index} {'xq ' * 150}", ignore_eos=True, max_tokens=3) for index in range(6)]
    assert sum(map(model.count_tokens, crowd)) > 1.5 * WINDOW
    together = answer(model, *crowd)
    [last] = answer(model, crowd[-1])
    assert last[-1].usage.cached_tokens == last[-1].usage.prompt_tokens - 1
    assert [text_of(events) for events in together] == [text_of(answer(model, each)[0]) for each in crowd]


def test_scratch_requests_evict_no_conversation_even_from_a_full_cache(model):
    talks = [request(f"{index} {'zq ' * 125}", max_tokens=1) for index in range(4)]
    ratings = [request(f"{index} {'xq ' * 150}", max_tokens=1, cache_pool="scratch") for index in range(3)]
    assert sum(map(model.count_tokens, [*talks, ratings[0]])) > WINDOW + SPARE_TOKENS
    answer(model, *talks)
    answer(model, *ratings)
    for events in answer(model, *talks):
        assert events[-1].usage.cached_tokens == events[-1].usage.prompt_tokens - 1


@pytest.mark.slow
def test_real_weights_answer_with_log_probabilities(llama_cpp, smollm2_135m):
    llama_cpp("llama-server")
    model = load(smollm2_135m)
    [events] = answer(model, request("What is the capital of France?", top_logprobs=2, max_tokens=30))
    model.close()
    assert "Paris" in text_of(events) and events[-1].reason == "stop"
    first = next(event for event in events if type(event) is TextDelta).logprobs[0]
    assert first.top[0] == (first.token, first.logprob) and len(first.top) == 2


def sidecar_of(daemon):
    worker = wait_for(lambda: (now := daemon.worker())["state"] == "ready" and now)
    [sidecar] = psutil.Process(worker["pid"]).children()
    return sidecar


def test_it_is_chosen_without_a_gpu_kept_private_restarted_and_never_orphaned(llama_cpp, installation):
    llama_cpp("llama-server")
    with installation.start(MINICPM_RUNTIME_BACKEND="") as daemon:
        if daemon.worker()["adapter"]["kind"] != "CPU":
            pytest.skip("this machine has a GPU")
        assert daemon.worker()["adapter"]["backend"] == "llama.cpp"
        sidecar = sidecar_of(daemon)
        [address] = {socket.laddr for socket in sidecar.net_connections() if socket.status == psutil.CONN_LISTEN}
        assert address.ip == "127.0.0.1"
        with pytest.raises(urllib.error.HTTPError, match="401"):
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            opener.open(f"http://127.0.0.1:{address.port}/completion", b'{"prompt": [1]}')

        with daemon.stream_under_way() as stream, pytest.raises(openai.APIError, match="llama-server"):
            sidecar.kill()
            list(stream)
        assert daemon.ask().usage.completion_tokens == 4
        family = [sidecar_of(daemon), *sidecar_of(daemon).children()]
        os.kill(daemon.worker()["pid"], signal.SIGKILL)
        wait_for(lambda: all(map(is_gone, family)), 5)
