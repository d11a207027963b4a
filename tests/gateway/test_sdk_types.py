"""Every form of request that the official SDKs' types allow is read, and no attachment in one is silently lost."""

import collections.abc
import json
import types
import typing
from typing import get_args, get_origin

import pytest
from anthropic.types import message_create_params as messages
from anthropic.types.beta import message_create_params as beta_messages
from openai.types.chat import completion_create_params as chat
from openai.types.responses import response_create_params as responses
from typing_extensions import get_type_hints, is_typeddict

from minicpm_runtime.core.conversation import Text, Tool
from minicpm_runtime.core.errors import InvalidRequestError
from minicpm_runtime.protocols.registry import CODECS
from minicpm_runtime.protocols.unsupported import REMEDIES
from minicpm_runtime.worker.chat.chat_format import ChatFormat
from support.gateway import CHAT, MESSAGES, RESPONSES, greeting
from support.scripted_engine import standin_metadata
from support.upstreams import FORMATS, REPLIES, Call, pieces, sse

SAMPLES = {str: "x", int: 1, float: 0.5, bool: False, object: {}}
# The SDKs' fields that may be dropped. One that is neither here, nor read, nor refused is new, and needs a decision.
HINTS = {
    *("access_programs", "background_options", "betas", "cache_control", "context_management", "diagnostics"),
    *("fallback_credit_token", "fallbacks", "image", "max_tool_calls", "metadata", "prediction", "prompt_cache_key"),
    *("prompt_cache_options", "prompt_cache_retention", "safety_identifier", "server_timeout_minutes", "service_tier"),
    *("speed", "storage_routing", "store", "stream_options", "thread", "truncation", "user", "user_profile_id"),
    *("verbosity", "workspace_id"),
}


def forms(kind, within=()):
    """Values of a type, which between them take every branch of every union and hold every field."""
    origin, members = get_origin(kind), get_args(kind)
    if origin is typing.Literal:
        return list(members)
    if origin in (typing.Union, types.UnionType):
        return [form for member in members for form in forms(member, within)]
    if origin in (list, collections.abc.Iterable, collections.abc.Sequence) or "SequenceNotStr" in repr(origin):
        return [[form] for form in forms(members[0], within)]
    if is_typeddict(kind) and kind not in within:
        fields = {name: forms(hint, (*within, kind)) for name, hint in get_type_hints(kind).items()}
        whole = {name: some[0] for name, some in fields.items() if some}
        return [whole, *(whole | {name: form} for name, some in fields.items() for form in some[1:])]
    return [{}] if origin is dict else [SAMPLES[kind]] if kind in SAMPLES else []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("protocol", "sdk"),
    [
        (CHAT, chat.CompletionCreateParamsBase),
        (RESPONSES, responses.ResponseCreateParamsBase),
        (MESSAGES, messages.MessageCreateParamsBase),
        (MESSAGES, beta_messages.MessageCreateParamsBase),
    ],
    ids=[CHAT, RESPONSES, MESSAGES, "beta"],
)
def test_whatever_the_sdk_can_send_is_read(protocol, sdk):
    refused, dropped = set(), set()
    for name, hint in get_type_hints(sdk).items():
        for form in forms(hint):
            whole = [QUESTION, *form] if name in ("messages", "input") and isinstance(form, list) else form
            try:
                dropped.update(decode(protocol, **{name: whole}).dropped)
            except InvalidRequestError as refusal:
                refused.add(refusal.field)
    assert all("tool_choice" in field and "tools[0]" in field for field in refused)  # the SDK leaves those untyped
    assert {name for name in dropped if "." not in name} - REMEDIES.keys() <= HINTS
    assert not [name for name in dropped if name.startswith("content.input_")]


def decode(protocol, **fields):
    return CODECS[protocol].decode_request(json.dumps(greeting(protocol) | fields).encode())


FIND = {"name": "find", "input_schema": {"type": "object"}}
CLOCK = {"name": "clock", "description": "Tells the time.", "input_schema": {"type": "object"}}
QUESTION = {"role": "user", "content": "Time?"}
SEARCH = {"role": "assistant", "content": [{"type": "tool_use", "id": "t1", "name": "find", "input": {}}]}
REFERENCE = {"type": "tool_reference", "tool_name": "clock"}
FOUND = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t1", "content": [REFERENCE] * 2}]}


def added(tool):
    return {"role": "system", "content": [{"type": "tool_addition", "tool": tool}]}


@pytest.mark.parametrize(
    ("listed", "later"),
    [
        ([CLOCK | {"defer_loading": True}], [SEARCH, FOUND]),
        ([CLOCK | {"defer_loading": True}], [added({"type": "tool_reference", "name": "clock"})]),
        ([], [added({"type": "tool_definition", "definition": CLOCK})]),
    ],
)
def test_a_tool_that_comes_late_extends_the_prompt(listed, later):
    chat_format = ChatFormat(standin_metadata())
    first = decode(MESSAGES, messages=[QUESTION], tools=[FIND])
    second = decode(MESSAGES, messages=[QUESTION, *later], tools=[FIND, *listed])
    before, after = (chat_format.tokenizer.decode(chat_format.prompt(each.request).tokens) for each in (first, second))
    assert after.startswith(before[: before.index("Time?")])
    assert after.count("Tells the time.") == 1
    assert ([tool.name for tool in second.request.tools], second.dropped) == (["find", "clock"], [])


def test_deferred_tools_are_listed_when_only_anthropic_could_have_found_them():
    tools = [{"type": "tool_search_tool_bm25", "name": "tool_search_tool_bm25"}, CLOCK | {"defer_loading": True}]
    assert decode(MESSAGES, tools=tools).request.tools == [Tool("clock", "Tells the time.", {"type": "object"})]


def test_a_summary_and_a_document_s_context_reach_the_model():
    source = {"type": "text", "media_type": "text/plain", "data": "Plums"}
    blocks = [{"type": "compaction", "content": "So far"}, {"type": "document", "source": source, "context": "Old"}]
    request = decode(MESSAGES, messages=[{"role": "user", "content": blocks}]).request
    assert request.messages[0].parts == [Text("So far"), Text("Old"), Text("Plums")]


def test_an_output_that_answers_no_call_is_shown_as_text():
    (message,) = decode(
        RESPONSES, input=[{"type": "function_call_output", "name": "f", "output": "3"}]
    ).request.messages
    assert (message.role, message.parts) == ("user", [Text("Output of f:"), Text("3")])


@pytest.mark.parametrize("protocol", FORMATS)
@pytest.mark.parametrize("size", [50, 1 << 20])
def test_calls_that_share_an_id_are_relayed_with_ids_of_their_own(protocol, size):
    stream = b"".join(sse(REPLIES[protocol]([Call("call_0", name, "{}") for name in "abc"])[1]))
    reader, relayed, ids = CODECS[protocol].reader(decode(protocol).request), b"", []
    for piece in pieces(stream, size):
        ids += [event.id for event in reader.feed(piece) if hasattr(event, "id")]
        relayed += reader.verbatim()
    frames = [json.loads(line[6:]) for line in relayed.splitlines() if line.startswith(b"data: {")]
    assert len(set(ids)) == 3
    assert sorted(ids, key=lambda each: relayed.index(each.encode())) == ids
    if protocol == RESPONSES:
        assert [frame["item"]["call_id"] for frame in frames if frame["type"].endswith("item.done")] == ids
        assert [item["call_id"] for item in frames[-1]["response"]["output"]] == ids


@pytest.mark.parametrize("served", FORMATS)
async def test_a_thread_is_continued_only_where_it_is_held(gateway, upstream, served):
    thread = {"type": "continue", "previous_message_id": "msg_1"}
    reply = await gateway.post(MESSAGES, greeting(MESSAGES, thread=thread) | {"model": served})
    held_there = served == MESSAGES
    assert (reply.status, [each.body["thread"] for each in upstream.received]) == (
        (200, [thread]) if held_there else (400, [])
    )
