"""Responses replies against the types that are generated from Open Responses' published schema."""

import json

import openresponses_types as spec
import pytest

from minicpm_runtime.core.events import ReasoningDelta, TextDelta
from support.gateway import RESPONSES, greeting, running_gateway
from support.policy import CALLED, CRASHED, CUT, DONE, PATH_SCHEMA, PlayedWorker, call, said
from support.upstreams import FORMATS, Call, Thought

EVENT_TYPES = {
    next(iter(kind.model_fields["type"].annotation)).value: kind
    for name, kind in vars(spec).items()
    if name.endswith("StreamingEvent")
}
READ = {"type": "function", "name": "read"}
SETTINGS = [
    {},
    {"tools": [READ], "tool_choice": {"type": "allowed_tools", "tools": [READ]}, "reasoning": {"effort": "low"}},
    {"tools": [READ | {"parameters": PATH_SCHEMA}], "text": {"verbosity": "low"}, "temperature": None, "top_p": 0.5},
    {"text": {"format": {"type": "json_schema", "name": "n", "schema": PATH_SCHEMA}}, "truncation": "auto"},
]


def check(kind, value):
    text_format = value.get("response", value).get("text", {})
    if isinstance(text_format, dict) and "schema" in text_format.get("format", {}):
        text_format["format"]["schema"] = None  # which is all that the spec allows, while OpenAI's SDK wants the schema
    kind.model_validate_json(json.dumps(value), strict=True)


async def check_reply(gateway, body):
    check(spec.ResponseResource, (await gateway.post(RESPONSES, body)).json)
    await check_stream(gateway, body)


async def check_stream(gateway, body):
    reply = await gateway.post(RESPONSES, body | {"stream": True})
    assert reply.text.endswith("data: [DONE]\n\n")
    for frame in reply.frames:
        check(EVENT_TYPES[frame["type"]], frame)


@pytest.mark.parametrize("served", ["local", *FORMATS])
@pytest.mark.parametrize("settings", SETTINGS)
async def test_replies_are_valid(gateway, local, upstream, served, settings):
    local.script = [[ReasoningDelta("hm"), TextDelta("ok")], call(), [CALLED]]
    upstream.script = [[Thought("hm"), "ok", Call("c", "read", '{"path": "a"}')]]
    await check_reply(gateway, greeting(RESPONSES, served, **settings))


async def test_replies_that_end_badly_are_valid(gateway, local):
    local.script = said("ok", end=CUT)
    await check_reply(gateway, greeting(RESPONSES))
    local.script = said("ok", end=CRASHED)
    await check_stream(gateway, greeting(RESPONSES))


async def test_two_turns_are_compacted_even_though_no_summary_is_shorter():
    local = PlayedWorker(summary=said("The user greets the assistant with a single word."))
    turns = [{"role": "user", "content": "plum"}, {"role": "assistant", "content": "Noted."}]
    async with running_gateway(local=local) as gateway:
        compacted = (await gateway.send("POST", "/v1/responses/compact", json=greeting(RESPONSES, words=turns))).json
        check(spec.CompactResource, compacted)
        assert "compaction" in [item["type"] for item in compacted["output"]]
        await gateway.post(RESPONSES, greeting(RESPONSES, words=[*compacted["output"], turns[0] | {"content": "?"}]))
    assert all(word in str(local.last("answer").messages) for word in ("plum", "Noted."))


async def test_truncation_auto_leaves_out_the_oldest_turns():
    local = PlayedWorker(answer=[[TextDelta("ok"), DONE]], context_window=2000)
    turns = [{"role": role, "content": f"{n} {'word ' * 80}"} for n in range(50) for role in ("user", "assistant")]
    body = greeting(RESPONSES, words=[*turns, {"role": "user", "content": "Last"}], instructions="Be brief.")
    async with running_gateway(local=local) as gateway:
        assert (await gateway.post(RESPONSES, body)).json["error"]["code"] == "context_length_exceeded"
        reply = await gateway.post(RESPONSES, body | {"truncation": "auto"})
        system, *kept = local.last("answer").messages
        assert (reply.status, reply.headers["x-minicpm-truncated"]) == (200, f"messages={101 - len(kept)}")
        assert (system.parts[0].text, kept[0].role, kept[-1].parts[0].text) == ("Be brief.", "user", "Last")
        assert 6 < len(kept) < 20
        alone = await gateway.post(
            RESPONSES, body | {"truncation": "auto", "input": [*turns, turns[0] | {"content": "x" * 9000}]}
        )
        assert alone.json["error"]["code"] == "context_length_exceeded"
