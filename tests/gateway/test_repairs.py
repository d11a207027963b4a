"""Replies that depart from their protocol reach a caller alike, whether they pass through or are translated."""

import json

import pytest
from aiohttp import web

from support.conversations import Conversation
from support.gateway import CHAT, MESSAGES, RESPONSES, greeting
from support.upstreams import FORMATS, Call, messages_reply, responses_reply, send_stream, sse

callers = pytest.mark.parametrize("caller", FORMATS)
streams = pytest.mark.parametrize("stream", [True, False])
ENVELOPE = {"id": "c", "created": 1, "model": "m"}


def sending(whole, frames):
    async def handle(request, body):
        return await send_stream(request, sse(frames), pause=0.001) if body.get("stream") else web.json_response(whole)

    return handle


def edited(reply, old, new):
    return json.loads(json.dumps(reply).replace(old, new))


@callers
@streams
@pytest.mark.parametrize(("reason", "ending"), [("stop", []), (None, ["[DONE]"]), ("stop", ["[DONE]"])])
async def test_sloppy_chat_calls(gateway, upstream, caller, stream, reason, ending):
    """No role, no types, one id missing, the same index, an object or nothing as arguments, and a wrong ending."""
    calls = [
        {"id": "a", "function": {"name": "read", "arguments": {"path": "a"}}},
        {"id": "b", "function": {"name": "find", "arguments": ""}},
        {"function": {"name": "find", "arguments": "{}"}},
    ]
    choice = {"index": 0, "message": {"tool_calls": calls}, "finish_reason": reason}
    deltas = [{"tool_calls": [{"index": index, **call}]} for index, call in zip((0, 0, 5), calls, strict=True)]
    choices = [*({"delta": delta} for delta in deltas), {"delta": {}, "finish_reason": reason}]
    frames = [ENVELOPE | {"object": "chat.completion.chunk", "choices": [{"index": 0, **each}]} for each in choices]
    upstream.script = [sending(ENVELOPE | {"object": "chat.completion", "choices": [choice]}, frames + ending)]
    conversation = Conversation(caller, CHAT)
    conversation.say("Go.")
    reply = await conversation.ask(gateway, stream=stream)
    assert [call[1:] for call in conversation.calls] == [("read", {"path": "a"}), ("find", {}), ("find", {})]
    assert len({call[0] for call in conversation.calls}) == 3
    if caller == CHAT:
        assert conversation.history[-1]["role"] == "assistant"
        assert reply.frames.count("[DONE]") == stream == (reply.frames[-1:] == ["[DONE]"])


@streams
@pytest.mark.parametrize("caller", [CHAT, MESSAGES])
async def test_a_turn_that_ends_in_calls_says_so(gateway, upstream, caller, stream):
    reply = edited(messages_reply([Call("a", "read", "{}")]), '"stop_reason": "tool_use"', '"stop_reason": "end_turn"')
    upstream.script = [sending(*reply)]
    text = (await gateway.post(caller, greeting(caller, MESSAGES, stream=stream))).text.replace(" ", "")
    assert '"stop_reason":"tool_use"' in text or '"finish_reason":"tool_calls"' in text


@callers
@streams
async def test_output_that_broke_its_schema_is_an_error(gateway, upstream, caller, stream):
    upstream.script = [sending(*edited(messages_reply(["{"]), "end_turn", "schema_enforcement_failed"))]
    reply = await gateway.post(caller, greeting(caller, MESSAGES, stream=stream))
    assert "does not fit its schema" in reply.text
    assert (reply.status, len(upstream.received)) == (200 if stream else 502, 1)
    assert "message_stop" not in reply.text


@streams
@pytest.mark.parametrize(
    ("caller", "word"), [(CHAT, '"paused"'), (RESPONSES, '"incomplete"'), (MESSAGES, '"pause_turn"')]
)
async def test_a_paused_turn_is_not_taken_for_a_whole_one(gateway, upstream, caller, word, stream):
    upstream.script = [sending(*edited(messages_reply(["So far"]), "end_turn", "pause_turn"))]
    assert word in (await gateway.post(caller, greeting(caller, MESSAGES, stream=stream))).text


@streams
async def test_phases_survive_translation(upstream, gateway, stream):
    whole, frames = responses_reply(["One moment.", "Done."])
    reply = edited([whole, frames], '"id": "item_0"', '"id": "item_0", "phase": "commentary"')
    upstream.script = [sending(*edited(reply, '"id": "item_1"', '"id": "item_1", "phase": "final_answer"'))]
    conversation = Conversation(RESPONSES, RESPONSES)  # its long tool name has it translated
    conversation.say("Go.")
    await conversation.ask(gateway, stream=stream)
    conversation.say("More.")
    await conversation.ask(gateway)
    said = [(item["content"], item["phase"]) for item in upstream.last["input"] if "phase" in item]
    assert said == [("One moment.", "commentary"), ("Done.", "final_answer")]


async def test_a_response_that_opens_with_no_output_passes_through(gateway, upstream):
    whole, frames = responses_reply(["Hi."])
    del frames[0]["response"]["output"]  # as llama.cpp's does
    upstream.script = [sending(whole, frames)]
    reply = await gateway.post(RESPONSES, greeting(RESPONSES, RESPONSES, stream=True))
    assert (reply.frames[0]["response"]["output"], reply.frames[-1]["type"]) == ([], "response.completed")
