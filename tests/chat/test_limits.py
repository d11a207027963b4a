"""Prompts and schemas far larger than usual either work or get a quick refusal that names the limit."""

import json

import pytest

from minicpm_runtime.core.conversation import OutputFormat, Tool
from minicpm_runtime.formats.tokenizer import Tokenizer, sliced_batches
from support.replies import PLAIN_TEMPLATE, ask, request, say
from support.scripted_engine import scripted_model, standin_metadata

STRING = {"type": "string"}
RUNS = ["漢字", "a", " ", "\r\n", "7", "🙂", "\u0301", "слово ", "aGk+/w"]


@pytest.mark.parametrize("unit", RUNS)
def test_a_huge_prompt_is_refused_after_a_small_part_is_tokenised(unit, monkeypatch):
    model, tokenised = scripted_model([], window=2048), []

    def watched(texts):
        for batch in sliced_batches(texts):
            tokenised.append(sum(len(part) for _, part in batch))
            yield batch

    sample = len(model.chat.tokenizer.encode(unit * 10_000))
    monkeypatch.setattr("minicpm_runtime.formats.tokenizer.sliced_batches", watched)
    repeats = 3_900_000 // len(unit)
    end = ask(model, unit * repeats).end
    assert (end.status, end.code) == (400, "context_length_exceeded")
    assert sum(tokenised) < 200_000
    assert int(end.message.split()[4]) == pytest.approx(sample * repeats / 10_000, rel=0.02)


@pytest.mark.parametrize("unit", RUNS)
def test_a_run_with_no_word_end_loses_no_text(unit):
    tokenizer, text = Tokenizer(standin_metadata()), unit * (70_000 // len(unit))
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize(
    "fields", [{"messages": [say("user", "")] * 3000}, {"tools": [Tool(f"f{index}", "", {}) for index in range(3000)]}]
)
def test_more_messages_or_tools_than_tokens_are_refused_unrendered(fields, monkeypatch):
    model = scripted_model([], window=2048)
    monkeypatch.setattr(model.chat.template, "render", None)
    assert ask(model, **fields).end.code == "context_length_exceeded"


def test_counting_is_exact_past_the_window():
    model, text = scripted_model([], window=2048), "漢字" * 50_000
    assert model.count_tokens(request(text)) == model.count_tokens(request("")) + len(text.encode())


def optional(count):
    return {"type": "object", "properties": {f"p{index}": STRING for index in range(count)}}


def choices(count):
    pairs = [[{"properties": {f"{name}{index}": STRING}} for name in "pq"] for index in range(count)]
    return {"type": "object", "allOf": [{"anyOf": pair} for pair in pairs]}


def requiring(name):
    return {"type": "object", "required": [name]}


def alternatives(count):
    options = [requiring(f"k{index}") for index in range(count)]
    return {"type": "object", "properties": {"p0": {"anyOf": options}}}


def doubling_references(depth):
    levels = {f"d{level}": {"allOf": [{"$ref": f"#/$defs/d{level + 1}"}] * 2} for level in range(depth)}
    return {"type": "object", "properties": {"p0": {"$ref": "#/$defs/d0"}}, "$defs": levels | {f"d{depth}": STRING}}


def nested(depth):
    return {"type": "object", "properties": {"p0": nested(depth - 1)}} if depth else STRING


def generate(kind, schema, value):
    if kind == "output":
        return ask(scripted_model([json.dumps(value)]), output_format=OutputFormat(schema))
    if kind == "markup":
        texts = {name: each if isinstance(each, str) else json.dumps(each) for name, each in value.items()}
        parameters = "".join(f'<param name="{name}">{text}</param>' for name, text in texts.items())
        model = scripted_model([f'<function name="f">{parameters}</function>'])
    else:
        call = json.dumps({"name": "f", "arguments": value})
        model = scripted_model([f"<tool_call>[{call}]</tool_call>"], template=PLAIN_TEMPLATE)
    return ask(model, tools=[Tool("f", "", schema, deferred=True)])


@pytest.mark.parametrize("kind", ["output", "markup", "json"])
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (optional(700), {"p5": "x", "p699": "y"}),
        (choices(3), {"p0": "x", "p1": "y"}),
        (alternatives(1200), {"p0": {"k1199": 1}}),
        (doubling_references(10), {"p0": "x"}),
    ],
    ids=["optional", "choices", "alternatives", "references"],
)
def test_a_large_schema_works(kind, schema, value):
    answer = generate(kind, schema, value)
    assert (json.loads(answer.text) if kind == "output" else answer.calls[0][1]) == value


@pytest.mark.parametrize("kind", ["markup", "json"])
def test_a_tool_too_large_for_a_grammar_is_still_called(kind):
    assert generate(kind, choices(12), {"p0": "x"}).calls == [("f", {"p0": "x"})]


@pytest.mark.parametrize(
    ("schema", "limit"),
    [
        (optional(4100), "about 4,000 optional properties"),
        (choices(12), "50,000 subschemas"),
        ({"allOf": [{"anyOf": [requiring(f"{name}{i}") for name in "pq"]} for i in range(12)]}, "65,000 symbols"),
        (doubling_references(40), "20,000 subschemas for one value"),
        (nested(100), "about 60 levels of nesting"),
    ],
    ids=["optional", "choices", "symbols", "references", "nested"],
)
def test_a_schema_past_a_limit_gets_a_400_that_names_it(schema, limit):
    end = generate("output", schema, {"p0": "x"}).end
    assert end.status == 400
    assert f"the limit of {limit}" in end.message
