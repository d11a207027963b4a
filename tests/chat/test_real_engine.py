"""Constraints and tool calls through the GPU engine."""

import json
import random
from contextlib import closing

import jsonschema
import pytest

from minicpm_runtime.core.conversation import NamedTool, OutputFormat, Sampling, Tool
from minicpm_runtime.core.engine_options import EngineOptions
from minicpm_runtime.core.events import Finished
from minicpm_runtime.core.profile import Profile
from minicpm_runtime.core.specs import KnownAnswer
from minicpm_runtime.store.store import Store
from minicpm_runtime.worker.chat.constrained_decoder import ConstrainedDecoder
from minicpm_runtime.worker.loader import load_local_model
from minicpm_runtime.worker.probe import check_answer
from support.replies import PLAIN_TEMPLATE, ask, ask_all, request, result, say, shared_text
from support.standins import tiny_model

NAMES = ["path", "id", "count", "items", "a b", "größe", "x<y", "mode"]
LEAVES = [
    {"type": "string"},
    {"type": "string", "minLength": 2, "maxLength": 6},
    {"type": "string", "pattern": r"^[a-f]{2}-\d{1,3}$"},
    {"type": "string", "pattern": "^(yes|no)$|^n/a$"},
    {"type": "string", "enum": ["007", "a & b", "true", "line\nbreak"]},
    {"type": "integer"},
    {"type": "integer", "minimum": -5, "exclusiveMaximum": 40, "multipleOf": 5},
    {"type": "number", "minimum": 0, "maximum": 1},
    {"type": "boolean"},
    {"type": ["string", "null"]},
    {"enum": [1, "1", None, [2]]},
    {"const": "</param>"},
    {"$ref": "#/$defs/chain"},
]
CHAIN = {"type": "object", "properties": {"next": {"$ref": "#/$defs/chain"}}, "additionalProperties": False}


def random_value(draw, depth):
    kind = draw.random() if depth else 1
    if kind < 0.15:
        return {"type": "array", "items": random_value(draw, depth - 1), "minItems": draw.randint(0, 2), "maxItems": 3}
    if kind < 0.3:
        return {"anyOf": [random_value(draw, depth - 1) for _ in range(2)]}
    return random_object(draw, depth - 1) if kind < 0.4 else draw.choice(LEAVES)


def random_object(draw, depth):
    properties = {name: random_value(draw, depth) for name in draw.sample(NAMES, draw.randint(1, 3))}
    required = [name for name in properties if draw.random() < 0.7]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def random_request(seed, tokenizer):
    draw = random.Random(seed)
    schemas = [random_object(draw, 2) | {"$defs": {"chain": CHAIN}} for _ in range(draw.randint(1, 3))]
    # Random weights would seldom close a string, a number or a thought without a push.
    closers = [token for text in ('"', "}", "]", ",") for token in tokenizer.encode(text)]
    closers += [tokenizer.controls[tag] for tag in ("</param>", "</think>", "<|im_end|>")]
    fields = {
        "sampling": Sampling(temperature=1, seed=seed, logit_bias=dict.fromkeys(closers, 5)),
        "thinking": draw.choice([None, True, False]),
        "max_tokens": 200,
    }
    if seed % 3 == 0:
        return request(output_format=OutputFormat(schemas[0], strict=True), **fields)
    tools = [Tool(f"tool{index}", "", schema, strict=True) for index, schema in enumerate(schemas)]
    return request(tools=tools, tool_choice=draw.choice(["required", NamedTool("tool0")]), **fields)


def load(path):
    return closing(load_local_model(path, Profile(), EngineOptions(checked_shaders=True)))


@pytest.mark.parametrize(
    ("template", "seeds"),
    [
        pytest.param(None, range(12), id="markup"),
        pytest.param(PLAIN_TEMPLATE, range(13, 18), id="json"),
        pytest.param(None, range(200), id="markup, 200", marks=pytest.mark.slow),
        pytest.param(PLAIN_TEMPLATE, range(200, 400), id="json, 200", marks=pytest.mark.slow),
    ],
)
def test_every_output_that_finishes_validates(tmp_path, template, seeds):
    with load(tiny_model(tmp_path / "tiny.gguf", template=template)) as model:
        model.deliver_invalid_calls = True  # the grammar alone must do it
        requests = [random_request(seed, model.chat.tokenizer) for seed in seeds]
        answers = ask_all(model, requests)
    finished = 0
    for asked, answer in zip(requests, answers, strict=True):
        assert isinstance(answer.end, Finished), answer.end
        for name, arguments in answer.calls:
            jsonschema.validate(arguments, next(tool.parameters for tool in asked.tools if tool.name == name))
        if answer.end.reason == "max_tokens":
            assert answer.end.usage.completion_tokens == asked.max_tokens
            continue
        finished += 1
        if asked.output_format:
            jsonschema.validate(json.loads(answer.text), asked.output_format.schema)
        else:
            assert (answer.end.reason, answer.text, bool(answer.calls)) == ("tool_calls", "", True)
    assert finished >= 0.8 * len(seeds)


def test_running_ahead_of_a_grammar_gives_the_reply_of_masking_every_token(tmp_path, monkeypatch):
    """With no top-k or top-p, a seed picks the same token from every set of tokens that contains it."""
    schema = {"type": "array", "items": {"type": "string"}, "minItems": 50}
    steers, on_token, mask = [], ConstrainedDecoder.on_token, ConstrainedDecoder.mask

    def recording(decoder, *arguments):
        steers.append(on_token(decoder, *arguments))
        return steers[-1]

    def always_narrow(decoder, *also):
        allowed, decoder._is_narrow = mask(decoder, *also), True
        return allowed

    with load(tiny_model(tmp_path / "tiny.gguf")) as model:
        fields = {"output_format": OutputFormat(schema), "thinking": False, "max_tokens": 60}
        requests = [request(sampling=Sampling(temperature=1, seed=seed), **fields) for seed in range(2)]
        monkeypatch.setattr(ConstrainedDecoder, "on_token", recording)
        ahead = [answer.text for answer in ask_all(model, requests)]
        assert any(steer and steer.keep_mask for steer in steers)
        monkeypatch.setattr(ConstrainedDecoder, "mask", always_narrow)
        assert [answer.text for answer in ask_all(model, requests)] == ahead


@pytest.mark.parametrize("kind", ["f16", "q8_0", "q4_k_m"])
def test_published_files_give_the_known_greedy_tokens(model_cache, kind):
    name, store = f"minicpm5-1b@{kind}", Store(model_cache)
    vectors = json.loads(shared_text("vectors.json"))["greedy"]
    if not store.is_stored(name):
        pytest.skip(f"{name} has not been pulled into {model_cache}")
    with load(store.verify(name).path) as model:
        for vector in vectors:
            if kind.upper() in vector["model"] or "safetensors" in vector["model"]:
                # One vector's ninth token is a near-tie.
                check_answer(model, KnownAnswer([name], vector["prompt"], greedy_ids=vector["first_ids"][:8]))


def test_smollm2_calls_a_tool_and_answers_from_its_result(smollm2_135m):
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    fields = {"tools": [Tool("get_weather", "The weather in a city.", parameters)], "max_tokens": 40}
    history = [say("user", "What is the weather in Paris?")]
    with load(smollm2_135m) as model:
        first = ask(model, history, tool_choice="required", parallel_tool_calls=False, **fields)
        assert first.calls == [("get_weather", {"city": "Paris"})]
        history += [first.message, result(first.tool_calls[0].id, "It is 17 degrees and sunny in Paris.")]
        second = ask(model, history, **fields)
    assert "17" in second.text
    assert second.end.usage.cached_tokens > first.end.usage.prompt_tokens
