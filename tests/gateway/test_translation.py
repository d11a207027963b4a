"""Faults that users have met in protocol translation, each with the right result."""

import asyncio
import json
import re

import pytest

from minicpm_runtime.core.conversation import Media, Message, Reasoning, Sampling, Text, Tool, ToolCall, ToolResult
from minicpm_runtime.core.errors import ContextOverflowError
from minicpm_runtime.core.events import (
    Failed,
    Finished,
    ReasoningDelta,
    TextDelta,
    TokenLogprob,
    ToolCallDelta,
    ToolCallStart,
    Usage,
)
from minicpm_runtime.gateway import delivery
from support.gateway import CHAT, MESSAGES, RESPONSES, check_request, greeting, running_gateway, upstream_config
from support.upstreams import FORMATS, Call, Thought, answer, broken_off, refusal

callers = pytest.mark.parametrize("caller", FORMATS)
upstreams = pytest.mark.parametrize("served", FORMATS)
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])

CALLED = Finished("tool_calls", Usage(10, 4, 6))
PATCH = '*** Begin Patch\n+say "hi" \\ <b>\n*** End Patch'
SUCCESS_ENDINGS = ("[DONE]", "message_stop", "response.completed")


def said(role, *texts):
    return Message(role, [Text(text) for text in texts])


def output_of(reply, stream):
    return (reply.frames[-1]["response"] if stream else reply.json)["output"]


async def test_new_fields_never_break_a_client(gateway, local):
    hints = {"thinking": {"type": "adaptive"}, "context_management": {"edits": []}, "output_config": {"effort": "low"}}
    body = greeting(MESSAGES, future_hint=1, temperature=1, **hints)
    reply = await gateway.send("POST", "/v1/messages?beta=true", json=body)
    assert (reply.status, reply.headers["x-minicpm-dropped"]) == (200, "future_hint, context_management")
    assert (local.requests[0].thinking, local.requests[0].effort) == (True, "low")


async def test_local_model_settings_reach_the_model(gateway, local):
    shared = {"temperature": 0.5, "top_p": 0.9, "top_k": 20, "min_p": 0.1, "seed": 7, "frequency_penalty": 0.2}
    extras = {"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "high", "thinking_budget": 64}
    extras |= {"repeat_penalty": 1.1, "logit_bias": {"5": -100}, "ignore_eos": True, "stop": "END", "max_tokens": -1}
    await gateway.post(CHAT, greeting(CHAT, **shared, **extras))
    request = local.requests[0]
    assert request.sampling == Sampling(**shared, repetition_penalty=1.1, logit_bias={5: -100})
    assert (request.thinking, request.thinking_budget, request.ignore_eos) == (False, 64, True)
    assert (request.stop, request.max_tokens) == (["END"], None)


async def test_client_bookkeeping_stays_out_of_the_prompt(gateway, local):
    note = "<total_tokens>{} tokens left</total_tokens>"
    billing = "x-anthropic-billing-header: cc_version=9.9; cch={};"
    quoted = billing.format("x") + note.format(1)
    for stamp in ("aaaa1", "bbbb2"):
        texts = [billing.format(stamp), "Be brief.", f"Be kind.\n\n{note.format(stamp)}"]
        await gateway.post(
            MESSAGES, greeting(MESSAGES, words=quoted, system=[{"type": "text", "text": t} for t in texts])
        )
    expected = [said("system", "Be brief.", "Be kind."), said("user", quoted)]
    assert [request.messages for request in local.requests] == [expected, expected]


@callers
@pytest.mark.parametrize("served", ["local", *FORMATS])
async def test_a_late_system_message_stays_where_it_is(gateway, local, upstream, caller, served):
    history = [{"role": "user", "content": "Open notes.txt"}, {"role": "system", "content": "Plan mode is off."}]
    await gateway.post(caller, greeting(caller, served) | {"input" if caller == RESPONSES else "messages": history})
    if served == "local":
        assert local.requests[0].messages == [said("user", "Open notes.txt"), said("system", "Plan mode is off.")]
    else:
        assert re.search(
            "Open notes.txt.*Plan mode is off", json.dumps(upstream.last.get("input") or upstream.last["messages"])
        )


async def test_instructions_and_developer_items_make_one_system_turn(gateway, local):
    rest = [{"role": "developer", "content": "Rule B"}, {"role": "user", "content": "Go"}]
    await gateway.post(RESPONSES, {"model": "local", "instructions": "Rule A", "input": rest})
    await gateway.post(CHAT, {"model": "local", "messages": [{"role": "system", "content": "Rule A"}, *rest]})
    expected = [said("system", "Rule A", "Rule B"), said("user", "Go")]
    assert [request.messages for request in local.requests] == [expected, expected]


async def test_token_counts_cover_the_request_that_would_run(gateway, local):
    asked = {"model": "local", "system": "Be brief.", "messages": [{"role": "user", "content": "hi"}]}
    asked["tools"] = [{"name": "read", "input_schema": {"type": "object"}}]
    assert (await gateway.anthropic().messages.count_tokens(**asked)).input_tokens == 42
    usage = (await gateway.anthropic().messages.create(**asked, max_tokens=9)).usage
    counted, run = local.requests
    assert (counted.messages, counted.tools, counted.thinking) == (run.messages, run.tools, run.thinking)
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.cache_creation_input_tokens) == (3, 2, 0)
    assert (await gateway.openai().responses.input_tokens.count(model="local", input="hi")).input_tokens == 42


@pytest.mark.parametrize("caller", [MESSAGES, RESPONSES])
@pytest.mark.parametrize("served", [MESSAGES, RESPONSES])
@both_ways
async def test_only_its_issuer_gets_signed_reasoning_back(gateway, local, upstream, caller, served, stream):
    async def turn(model):
        if caller == RESPONSES:
            reply = await gateway.post(caller, {"model": model, "input": history, "stream": stream, "store": False})
            history.extend(output_of(reply, stream))
        elif stream:
            async with gateway.anthropic().messages.stream(model=model, messages=history, max_tokens=9) as events:
                history.append({"role": "assistant", "content": (await events.get_final_message()).content})
        else:
            reply = await gateway.post(caller, {"model": model, "messages": history, "max_tokens": 9})
            history.append({"role": "assistant", "content": reply.json["content"]})
        history.append({"role": "user", "content": "Go on"})

    history = [{"role": "user", "content": "Think"}]
    other = MESSAGES if served == RESPONSES else RESPONSES
    local.script = [[ReasoningDelta("local idea"), TextDelta("one"), Finished("stop", Usage())]]
    upstream.script = [[Thought("cloud idea", "THEIRS"), "two"], [Thought("rival idea", "RIVAL"), "three"], ["four"]]
    for model in ("local", served, other, served, "local"):
        await turn(model)
    sent = json.dumps(upstream.last)
    check_request(served, upstream.last)
    assert re.findall(r'"(?:signature|encrypted_content)": "(.*?)"', sent) == ["THEIRS"]
    assert "cloud idea" in sent and not re.search("local idea|rival idea|minicpm", sent)
    seen = [
        part.text for message in local.requests[-1].messages for part in message.parts if isinstance(part, Reasoning)
    ]
    assert seen == ["local idea", "cloud idea", "rival idea"]


async def test_redacted_thinking_is_accepted_by_the_local_model(gateway):
    earlier = [{"type": "redacted_thinking", "data": "opaque"}, {"type": "text", "text": "Yes"}]
    body = greeting(MESSAGES)
    body["messages"] += [{"role": "assistant", "content": earlier}, {"role": "user", "content": "Why?"}]
    assert (await gateway.post(MESSAGES, body)).status == 200


@upstreams
@both_ways
async def test_call_ids_are_unique_across_the_conversation(gateway, upstream, served, stream):
    upstream.script = [[Call("call_0", "clock", "{}"), Call("functions.clock:1", "clock", "{}")]]
    history, ids = [{"role": "user", "content": "Time?"}], []
    for _ in range(2):
        reply = await gateway.post(CHAT, {"model": served, "messages": history, "stream": stream})
        new = [found for found in re.findall(r'"id": ?"(.*?)"', reply.text) if not found.startswith("chatcmpl")]
        calls = [{"id": id_, "type": "function", "function": {"name": "clock", "arguments": "{}"}} for id_ in new]
        history.append({"role": "assistant", "tool_calls": calls})
        history += [{"role": "tool", "tool_call_id": id_, "content": "noon"} for id_ in new]
        ids += new
    assert len(set(ids)) == len(ids) == 4
    assert all(re.fullmatch(r"[A-Za-z0-9_-]+", id_) for id_ in ids)


async def test_an_anthropic_stream_has_one_open_block_at_a_time(gateway, local):
    events = [ReasoningDelta("hm"), ReasoningDelta("m"), TextDelta("Look"), ToolCallStart("t1", "read")]
    events += [ToolCallDelta('{"a"'), ToolCallDelta(":1}"), ReasoningDelta("more"), TextDelta("Done"), CALLED]
    local.script = [[event] for event in events]
    frames = (await gateway.post(MESSAGES, greeting(MESSAGES, stream=True))).frames
    steps = [f"{frame.get('delta', {}).get('type', frame['type'])}{frame.get('index', '')}" for frame in frames]
    assert " ".join(steps).replace("content_block_", "").replace("_delta", "") == (
        "message_start start0 thinking0 thinking0 signature0 stop0 start1 text1 stop1 start2 input_json2 input_json2 "
        "stop2 start3 thinking3 signature3 stop3 start4 text4 stop4 message message_stop"
    )
    whole = await gateway.anthropic().messages.create(**greeting(MESSAGES))
    async with gateway.anthropic().messages.stream(**greeting(MESSAGES)) as stream:
        rebuilt = await stream.get_final_message()
    assert rebuilt.to_dict(exclude_none=True, warnings=False) == whole.to_dict(exclude_none=True) | {"id": rebuilt.id}
    assert whole.stop_reason == "tool_use"


async def test_a_responses_stream_opens_each_item_before_its_deltas(gateway, local):
    local.script = [[TextDelta("o")], [TextDelta("k")], [ToolCallStart("t1", "read"), ToolCallDelta("{}")], [CALLED]]
    frames = (await gateway.post(RESPONSES, greeting(RESPONSES, stream=True))).frames
    assert " ".join(frame["type"].removeprefix("response.") for frame in frames) == (
        "created in_progress output_item.added content_part.added output_text.delta output_text.delta output_text.done "
        "content_part.done output_item.done output_item.added function_call_arguments.delta "
        "function_call_arguments.done output_item.done completed"
    )
    assert [frame["sequence_number"] for frame in frames] == list(range(len(frames)))
    final = frames[-1]["response"]
    assert (frames[3]["part"]["text"], final["id"]) == ("", frames[0]["response"]["id"])
    assert final["output"] == [frames[8]["item"], frames[12]["item"]] and final["usage"]["total_tokens"] == 16
    for frame in frames[2:-1]:
        assert (frame.get("item_id") or frame["item"]["id"]) == final["output"][frame["output_index"]]["id"]


@pytest.mark.parametrize("served", ["local", *FORMATS])
@pytest.mark.parametrize("wants_usage", [True, False])
async def test_a_chat_stream_says_when_tools_were_called(gateway, local, upstream, served, wants_usage):
    local.script = [
        [ToolCallStart("a", "x"), ToolCallDelta("{}"), ToolCallStart("b", "y"), ToolCallDelta("{}"), CALLED]
    ]
    upstream.script = [[Call("a", "x", "{}"), Call("b", "y", "{}")]]
    options = {"stream_options": {"include_usage": True}} if wants_usage else {}
    *chunks, done = (await gateway.post(CHAT, greeting(CHAT, served, stream=True, **options))).frames
    if wants_usage:
        assert chunks.pop()["usage"]["total_tokens"] > 0
    choices = [chunk["choices"][0] for chunk in chunks]
    calls = [
        (c["index"], c["function"]["arguments"]) for choice in choices for c in choice["delta"].get("tool_calls", ())
    ]
    assert calls == [(0, ""), (0, "{}"), (1, ""), (1, "{}")]
    assert (choices[-1]["finish_reason"], done) == ("tool_calls", "[DONE]")


@pytest.mark.parametrize("served", ["local", CHAT, MESSAGES])
@pytest.mark.parametrize("declared_late", [False, True])
@both_ways
async def test_freeform_tools_round_trip_as_raw_text(gateway, local, upstream, served, declared_late, stream):
    local.script = [[ToolCallStart("c1", "apply_patch", freeform=True), ToolCallDelta(PATCH), CALLED]]
    upstream.script = [[Call("c1", "apply_patch", json.dumps({"input": PATCH}))]]
    tools = [{"type": "custom", "name": "apply_patch", "format": {"type": "text"}}]
    items = [{"role": "user", "content": "Patch it"}]
    if declared_late:
        items.insert(0, {"type": "additional_tools", "role": "developer", "tools": tools})
    body = {"model": served, "input": items, "tools": [] if declared_late else tools, "stream": stream}
    [call] = output_of(await gateway.post(RESPONSES, body), stream)
    assert (call["type"], call["name"], call["input"]) == ("custom_tool_call", "apply_patch", PATCH)
    items += [call, {"type": "custom_tool_call_output", "call_id": "c1", "output": "patched"}]
    assert (await gateway.post(RESPONSES, body)).status == 200
    if served == "local":
        assert local.requests[1].tools == [Tool("apply_patch", freeform=True)]
        parts = [message.parts[0] for message in local.requests[1].messages[1:]]
        assert parts == [ToolCall("c1", "apply_patch", PATCH, freeform=True), ToolResult("c1", [Text("patched")])]
    else:
        check_request(served, upstream.last)
        assert "patched" in json.dumps(upstream.last)


@pytest.mark.parametrize("served", ["local", CHAT, MESSAGES])
@both_ways
async def test_namespaced_tools_are_callable_and_hosted_ones_reported(gateway, local, upstream, served, stream):
    local.script = [[ToolCallStart("c1", "find", "mcp__notes"), ToolCallDelta("{}"), CALLED]]
    upstream.script = [[Call("c1", "mcp__notes__find", "{}")]]
    find = {"type": "function", "name": "find", "parameters": {"type": "object"}}
    tools = [
        {"type": "namespace", "name": "mcp__notes", "description": "Notes", "tools": [find]},
        {"type": "web_search"},
    ]
    reply = await gateway.post(RESPONSES, greeting(RESPONSES, served, tools=tools, stream=stream))
    [call] = output_of(reply, stream)
    assert (call["type"], call["namespace"], call["name"]) == ("function_call", "mcp__notes", "find")
    assert reply.headers["x-minicpm-dropped"] == "tools.web_search"
    assert served == "local" or "web_search" not in json.dumps(upstream.last)


@pytest.mark.parametrize("served", ["local", *FORMATS])
async def test_an_image_in_a_tool_result_stays_an_image(gateway, local, upstream, served):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "UElDVFVSRQ=="}}
    body = greeting(MESSAGES, served)
    body["messages"] += [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "t1", "name": "look", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t1", "content": [image]}]},
    ]
    await gateway.post(MESSAGES, body)
    url = "data:image/png;base64,UElDVFVSRQ=="
    if served == "local":
        assert local.requests[0].messages[-1].parts == [ToolResult("t1", [Media("image", url)])]
    else:
        check_request(served, upstream.last)
        form = {CHAT: {"url": url}, RESPONSES: {"image_url": url}, MESSAGES: image["source"]}[served]
        assert json.dumps(form)[1:] in json.dumps(upstream.last)


@pytest.mark.parametrize(("served", "status"), [(CHAT, 200), (RESPONSES, 400), (MESSAGES, 400)])
async def test_a_video_is_carried_or_refused(gateway, upstream, served, status):
    video = {"type": "input_video", "video_url": "data:video/mp4;base64,AAAA"}
    caller, part = (RESPONSES, video) if served == CHAT else (CHAT, {**video, "type": "video_url"})
    content = [{"role": "user", "content": [part]}]
    reply = await gateway.post(caller, {"model": served, "input" if caller == RESPONSES else "messages": content})
    assert reply.status == status
    assert "video" in (reply.text if status == 400 else upstream.last["messages"][0]["content"][0]["type"])


async def test_unknown_blocks_are_reported_and_never_shown_to_the_model(gateway, local):
    content = [{"type": "future\r\nblock", "data": "SECRET"}, {"type": "text", "text": "hi"}]
    reply = await gateway.post(MESSAGES, greeting(MESSAGES, words=content))
    assert reply.headers["x-minicpm-dropped"] == "content.future%0D%0Ablock"
    assert local.requests[0].messages == [said("user", "hi")]


@pytest.mark.parametrize("served", ["local", *FORMATS])
@callers
async def test_a_slow_turn_is_never_silent(gateway, local, upstream, monkeypatch, caller, served):
    monkeypatch.setattr(delivery, "HEARTBEAT_SECONDS", 0.01)
    beat = {CHAT: b": keep-alive", RESPONSES: b'data: {"type":"response.in_progress"', MESSAGES: b"event: ping"}[caller]
    heard, reply_now = asyncio.Event(), answer(["ok"])

    async def reply_later(request, body):
        await heard.wait()
        return await reply_now(request, body)

    local.script.insert(0, heard.wait)
    upstream.script = [reply_later]
    async with gateway.stream(caller, greeting(caller, served, stream=True, future_hint=1)) as response:
        assert response.headers["x-model-router-selected-model"] == "pending"
        text = b""
        while text.count(beat) < 3:
            text += await response.content.readany()
        heard.set()
        text = (text + await response.read()).decode()
    assert re.findall(r'"model": ?"(.*?)"', text)[-1] == ("local" if served == "local" else f"{served}-model")
    assert ("\n: x-minicpm-dropped: future_hint\n" in text) == (caller != served)
    assert any(ending in text for ending in SUCCESS_ENDINGS)
    if caller == RESPONSES:
        assert text.count("event: response.created") == len(set(re.findall(r'"(resp_\w+)"', text))) == 1
        numbers = [int(number) for number in re.findall(r'"sequence_number":(\d+)', text)]
        assert numbers == list(range(len(numbers)))


@callers
@pytest.mark.parametrize("served", ["local", *FORMATS])
@pytest.mark.parametrize("ending", ["error", "eof"])
async def test_a_failed_stream_looks_failed(gateway, local, upstream, caller, served, ending):
    local.script = [[TextDelta("The fix is")], *([[Failed(503, "device_lost", "gone")]] if ending == "error" else [])]
    upstream.script = [broken_off("The fix is", ending)]
    reply = await gateway.post(caller, greeting(caller, served, stream=True))
    last = reply.frames[-1]
    assert (last["response"] if caller == RESPONSES else last)["error"]["message"]
    assert "The " in reply.text and not any(ending in str(reply.frames) for ending in SUCCESS_ENDINGS)
    assert reply.text.count('"message":"') == 1
    assert len(upstream.received) == (served != "local")


@callers
@both_ways
@pytest.mark.parametrize("served", ["local", CHAT])
async def test_an_overflow_comes_in_the_form_that_makes_clients_compact(
    gateway, local, upstream, caller, stream, served
):
    local.script = [[Failed.from_error(ContextOverflowError(9000, 8192))]]
    upstream.script = [refusal(400, {"error": {"message": "The maximum context length is 8192; you sent 9000"}})]
    reply = await gateway.post(caller, greeting(caller, served, stream=stream))
    error = reply.json["error"]
    assert (reply.status, error["type"]) == (400, "invalid_request_error")
    assert "9000" in error["message"] and "8192" in error["message"]
    if caller == MESSAGES:
        assert error["message"].startswith("prompt is too long")
    else:
        assert error["code"] == "context_length_exceeded"


@both_ways
async def test_logprobs_reach_both_openai_protocols(gateway, local, stream):
    local.script = [[TextDelta("é", [TokenLogprob("é".encode(), -0.5, [(b"\xc3", float("-inf"))])]), CALLED]]
    for caller, asking in ((CHAT, {"logprobs": True}), (RESPONSES, {})):
        reply = await gateway.post(caller, greeting(caller, top_logprobs=1, stream=stream, **asking))
        assert '"token":"é","logprob":-0.5,"bytes":[195,169]' in reply.text and '"logprob":-9999' in reply.text
    assert [request.top_logprobs for request in local.requests] == [1, 1]


async def test_a_targets_prompt_leaves_the_callers_system_text_a_system_text(upstream):
    async with running_gateway(upstream_config(upstream.url, target_keys='system_prompt = "House."')) as gateway:
        await gateway.post(MESSAGES, greeting(MESSAGES, MESSAGES, system="Mine."))
    assert [block["text"] for block in upstream.last["system"]] == ["House.", "Mine."]
    assert "Mine." not in json.dumps(upstream.last["messages"])


async def test_limits_that_anthropic_refuses_become_words(gateway, upstream):
    score = {"type": "number", "minimum": 0, "description": "A score."}
    schema = {"type": "object", "properties": {"maximum": {"type": "array", "items": score, "minItems": 1}}}
    tools = [
        {"type": "function", "function": {"name": "f", "parameters": schema, "strict": on}} for on in (True, False)
    ]
    output = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    reply = await gateway.post(CHAT, greeting(CHAT, MESSAGES, response_format=output, tools=tools))
    in_words = {"type": "number", "description": 'A score. Limits: {"minimum":0}'}
    expected = {"type": "object", "properties": {"maximum": {"type": "array", "items": in_words, "minItems": 1}}}
    expected["additionalProperties"] = False
    assert upstream.last["output_config"]["format"]["schema"] == expected
    assert [tool["input_schema"] for tool in upstream.last["tools"]] == [expected, schema]
    assert reply.headers["x-minicpm-dropped"] == "schema.minimum"


@pytest.mark.parametrize("served", [CHAT, RESPONSES])
async def test_a_request_for_thinking_that_cannot_be_passed_on_is_reported(gateway, served):
    reply = await gateway.post(MESSAGES, greeting(MESSAGES, served, thinking={"type": "adaptive"}))
    assert reply.headers["x-minicpm-dropped"] == "thinking"


async def test_a_note_between_a_call_and_its_result_follows_the_result(gateway, upstream):
    calls = [{"type": "function_call", "call_id": name, "name": "f", "arguments": "{}"} for name in "ab"]
    first, second = ({"type": "function_call_output", "call_id": name, "output": name} for name in "ab")
    items = [
        *calls,
        {"role": "developer", "content": "Approved."},
        first,
        {"role": "user", "content": "Hurry."},
        second,
    ]
    await gateway.post(RESPONSES, greeting(RESPONSES, CHAT, items))
    assert [message["content"] for message in upstream.last["messages"]] == [None, "a", "b", "Approved.", "Hurry."]


async def test_loose_chat_requests_reach_messages_whole(gateway, upstream):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {}}}}]
    await gateway.post(CHAT, greeting(CHAT, MESSAGES, [{"type": "input_text", "text": "plum"}], tools=tools))
    check_request(MESSAGES, upstream.last)
    assert upstream.last["messages"][0]["content"][0]["text"] == "plum"


@pytest.mark.parametrize("caller", FORMATS)
async def test_half_an_emoji_becomes_the_replacement_character(gateway, local, upstream, caller):
    for served in ("local", caller):
        await gateway.post(caller, greeting(caller, served, "\ude00 \U0001f600 \\ud83d \\\ud83d\U0001f600 \ud83d"))
    mended = "\ufffd \U0001f600 \\ud83d \\\ufffd\U0001f600 \ufffd"
    assert local.requests[-1].messages[-1].parts[0].text == mended
    assert json.dumps(mended) in json.dumps(upstream.last)
