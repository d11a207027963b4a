"""Seeded properties of the codecs."""

import itertools
import json

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from minicpm_runtime.core.conversation import (
    CachePoint,
    Media,
    Message,
    NamedTool,
    OutputFormat,
    Reasoning,
    Request,
    Sampling,
    Text,
    Tool,
    ToolCall,
    ToolResult,
)
from minicpm_runtime.core.errors import InvalidRequestError
from minicpm_runtime.core.events import (
    Finished,
    ReasoningDelta,
    ReasoningSignature,
    TextDelta,
    ToolCallDelta,
    ToolCallStart,
    Usage,
)
from minicpm_runtime.protocols.ids import RelayedIds
from minicpm_runtime.protocols.providers import HOSTED, SELF_HOSTED
from minicpm_runtime.protocols.registry import CODECS
from minicpm_runtime.protocols.reply import collect
from support.gateway import CHAT, MESSAGES, RESPONSES, greeting
from support.upstreams import FORMATS, REPLIES, Call, Thought, pieces, sse

protocols = pytest.mark.parametrize("protocol", FORMATS)
seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)

AWKWARD = ["\n\n", "\r\n", "data: [DONE]\n", '"error":{', '"choices":[]', "\\", "🙂", "\u2028", " "]
texts = st.lists(st.text(max_size=5) | st.sampled_from(AWKWARD), max_size=4).map(lambda some: "x" + "".join(some))
names = st.sampled_from(["read", "write", "run-tests"])
objects = st.dictionaries(texts, st.none() | st.integers(-9, 9) | texts | st.lists(texts, max_size=2), max_size=2)
arguments = objects.map(lambda value: msgspec.json.encode(value).decode())
schemas = objects.map(lambda value: {"type": "object", "default": value})
media = st.sampled_from(
    [
        Media("image", "data:image/png;base64,AAAA"),
        Media("image", "https://example.test/a.png"),
        Media("document", "data:application/pdf;base64,AAAA", filename="a.pdf"),
    ]
)
SEALS = {CHAT: [None], RESPONSES: ["openai:rs_1:a=="], MESSAGES: ["anthropic:a=="]}
ASKED = Request("m", [Message("user", [Text("hi")])])


@st.composite
def model_turns(draw, protocol, ids):
    parts = draw(st.lists(st.builds(Reasoning, texts, st.sampled_from(SEALS[protocol])), max_size=1))
    if protocol == MESSAGES and draw(st.booleans()):
        parts.append(Reasoning("", "anthropic-redacted:b=="))
    parts.append(Text(draw(texts)))
    for _ in range(draw(st.integers(0, 2))):
        call = ToolCall(f"call_{next(ids)}", draw(names), draw(arguments))
        if protocol == RESPONSES and draw(st.booleans()):
            call = ToolCall(call.id, call.name, draw(texts), draw(st.none() | names), freeform=True)
        parts.append(call)
    return parts


@st.composite
def requests(draw, protocol):
    """Everything that this protocol has a place for."""
    text_parts = st.builds(Text, texts)
    ids, messages = itertools.count(), [Message("system", [part]) for part in draw(st.lists(text_parts, max_size=1))]
    for _ in range(draw(st.integers(1, 3))):
        messages.append(Message("user", draw(st.lists(text_parts | media, min_size=1, max_size=3))))
        messages.append(Message("assistant", draw(model_turns(protocol, ids))))
        for call in (part for part in messages[-1].parts if isinstance(part, ToolCall)):
            parts = [draw(text_parts), *([] if protocol == CHAT else draw(st.lists(media, max_size=1)))]
            messages.append(Message("tool", [ToolResult(call.id, parts, protocol == MESSAGES and draw(st.booleans()))]))
    tools = [
        Tool(name, draw(texts), draw(schemas), strict=draw(st.booleans())) for name in sorted(draw(st.sets(names)))
    ]
    if protocol == RESPONSES:
        tools.append(Tool("patch", "", None, "files", True, grammar={"syntax": "regex", "definition": "a+"}))
    return Request(
        "m",
        messages,
        tools,
        tool_choice=draw(st.sampled_from(["auto", "required", NamedTool(tools[0].name)])) if tools else "auto",
        parallel_tool_calls=draw(st.booleans()) if tools else True,
        output_format=draw(st.none() | st.builds(OutputFormat, schemas)),
        max_tokens=draw(st.integers(1, 9999)),
        stop=[] if protocol == RESPONSES else draw(st.lists(texts, max_size=2)),
        sampling=Sampling(temperature=draw(st.none() | st.floats(0, 1)), top_p=draw(st.none() | st.floats(0, 1))),
        thinking={CHAT: draw(st.none() | st.booleans()), RESPONSES: None, MESSAGES: False}[protocol],
        stream=draw(st.booleans()),
        cache_points=[CachePoint(-1, -1, "1h")] if protocol == MESSAGES else [],
    )


@protocols
@seeded
@given(data=st.data())
def test_a_conversation_survives_a_round_trip(protocol, data):
    codec, request, dropped = CODECS[protocol], data.draw(requests(protocol)), []
    decoded = codec.decode_request(msgspec.json.encode(codec.encode_request(request, SELF_HOSTED, dropped)))
    assert (decoded.request, dropped, decoded.dropped) == (request, [], [])


def events_of(parts):
    for part in parts:
        if isinstance(part, ToolCall):
            yield ToolCallStart(part.id, part.name, part.namespace, part.freeform)
            yield from map(ToolCallDelta, pieces(part.arguments))
        else:
            yield from map(TextDelta if isinstance(part, Text) else ReasoningDelta, pieces(part.text))
        if isinstance(part, Reasoning) and part.signature:
            yield ReasoningSignature(part.signature)


def read(protocol, chunks):
    reader, events, relayed = CODECS[protocol].reader(ASKED), [], b""
    for chunk in [*filter(None, chunks), b""]:
        if reader.end is None:
            events += reader.feed(chunk)
            relayed += reader.verbatim()
    return collect([*events, reader.end]), relayed.rstrip()


@protocols
@seeded
@given(data=st.data(), cut=st.booleans())
def test_a_reply_survives_a_round_trip_whole_and_streamed(protocol, data, cut):
    codec, parts = CODECS[protocol], data.draw(model_turns(protocol, itertools.count()))
    reason = "max_tokens" if cut else "tool_calls" if isinstance(parts[-1], ToolCall) else "stop"
    events = [*events_of(parts), Finished(reason, Usage(30, 8, 12, 3))]
    decoded = codec.decode_request(json.dumps(greeting(protocol, stream_options={"include_usage": True})).encode())
    writer, reader = codec.writer(decoded, RelayedIds()), codec.reader(ASKED)
    assert collect(events).parts == parts
    assert read(protocol, [writer.write([event]) for event in events])[0] == collect(events)
    assert collect([*reader.whole(codec.writer(decoded, RelayedIds()).whole(collect(events))), reader.end]) == collect(
        events
    )


@protocols
@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
def test_a_stream_split_at_any_byte_gives_the_same_events(protocol, line_end):
    frames = sse(REPLIES[protocol]([Thought("Hm"), "é🙂\n\nok", Call("call_1", "read", '{"a":1}')])[1])
    stream = b": comment\n\n" + b"".join(frames)
    expected = read(protocol, [stream])
    assert (expected[0].text, expected[0].calls[0].arguments, expected[1]) == ("é🙂\n\nok", '{"a":1}', stream.rstrip())
    stream = stream.replace(b"\n", line_end)
    assert read(protocol, pieces(stream, 1)) == expected
    for cut in range(0, len(stream), 1 if line_end == b"\r\n" else 7):
        assert read(protocol, [stream[:cut], stream[cut:]]) == expected


@protocols
@seeded
@given(said=st.lists(texts | st.builds(Thought, texts), min_size=1, max_size=3), size=st.integers(1, 900))
def test_any_text_survives_any_read_size(protocol, said, size):
    reply, _ = read(protocol, pieces(b"".join(sse(REPLIES[protocol](said)[1])), size))
    assert (reply.text, reply.finished.reason) == ("".join(part for part in said if isinstance(part, str)), "stop")


@pytest.mark.parametrize("indexes", [(0, 1, 0, 1), (0, 0, 1, 1), (None, None, None, None), (0, 0, 0, 0)], ids=str)
def test_chat_calls_come_apart_however_an_upstream_numbers_them(indexes):
    first = [{"id": "a", "function": {"name": "x", "arguments": '{"n"'}}, {"function": {"arguments": ":1}"}}]
    second = [{"id": "b", "function": {"name": "y", "arguments": '{"n"'}}, {"function": {"arguments": ":2}"}}]
    order = [first[0], second[0], first[1], second[1]] if indexes == (0, 1, 0, 1) else first + second
    deltas = [{"content": "\n", "tool_calls": [{"index": i, **piece}]} for i, piece in zip(indexes, order, strict=True)]
    reply, _ = read(CHAT, sse([*({"choices": [{"delta": delta}]} for delta in deltas), "[DONE]"]))
    assert (reply.calls, reply.text) == ([ToolCall("a", "x", '{"n":1}'), ToolCall("b", "y", '{"n":2}')], "\n" * 4)


def test_responses_calls_that_interleave_come_apart():
    created, *frames, completed = REPLIES[RESPONSES]([Call("a", "x", '{"n":1}'), Call("b", "y", '{"n":2}')])[1]
    half = len(frames) // 2
    mixed = [frame for pair in zip(frames[:half], frames[half:], strict=True) for frame in pair]
    reply, _ = read(RESPONSES, sse([created, *mixed, completed]))
    assert reply.calls == [ToolCall("a", "x", '{"n":1}'), ToolCall("b", "y", '{"n":2}')]


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@protocols
@settings(seeded, max_examples=6)
@given(data=st.data())
def test_a_wrong_value_anywhere_is_refused_or_served_and_never_a_crash(protocol, data):
    codec = CODECS[protocol]
    body = json.loads(msgspec.json.encode(codec.encode_request(data.draw(requests(protocol)), SELF_HOSTED, [])))
    for holder, key in list(places(body)):
        right = holder[key]
        for holder[key] in (None, "", "minicpm:", -1, [], [{}], {}):
            try:
                decoded = codec.decode_request(msgspec.json.encode(body))
                replayed = codec.replay_request(decoded, [])
                for workaround in codec.workarounds.values():
                    workaround(replayed, decoded.request, [])
                msgspec.json.encode(replayed)
                for other in CODECS.values():
                    msgspec.json.encode(other.encode_request(decoded.request, HOSTED, []))
            except InvalidRequestError as refusal:
                assert refusal.field
        holder[key] = right


@pytest.mark.parametrize(("reason", "stop_string"), [("context", None), ("repetition", None), ("stop_string", "END")])
def test_chat_carries_the_exact_ending(reason, stop_string):
    writer = CODECS[CHAT].writer(CODECS[CHAT].decode_request(json.dumps(greeting(CHAT)).encode()), RelayedIds())
    end = Finished(reason, Usage(), stop_string)
    assert read(CHAT, [writer.write([end])])[0].end == end


@pytest.mark.parametrize("halves", [(rb"\ud83d", rb"\ude42"), (rb"\u00", b"e9"), (b"\xc3", b"\xa9")])
def test_a_character_cut_between_chat_frames_ends_alike_however_they_are_read(halves):
    frames = [b'data: {"choices":[{"index":0,"delta":{"content":"%b"}}]}\n\n' % text for text in (b"a", *halves)]
    together, apart = (CODECS[CHAT].reader(Request("m", [])) for _ in range(2))
    together.feed(b"".join(frames))
    for frame in frames:
        apart.feed(frame)
    assert together.end.status == apart.end.status == 502
