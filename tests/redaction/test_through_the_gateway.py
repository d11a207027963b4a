"""What a recording cloud receives, and what the caller gets back, in every pair of protocols."""

import json
import os
import sys
import threading
from contextlib import asynccontextmanager
from itertools import product
from pathlib import Path

import openai
import pytest

from minicpm_runtime.core.conversation import Message, Request, ToolCall
from minicpm_runtime.gateway.redaction import scanner, strings
from minicpm_runtime.gateway.redaction.findings import RedactionError
from minicpm_runtime.gateway.redaction.placeholders import PLACEHOLDER
from minicpm_runtime.gateway.upstream.reliability import FAILURES_TO_OPEN
from support.gateway import CHAT, ENDPOINTS, MESSAGES, RESPONSES, check_request, greeting, running_gateway
from support.policy import REDACTED, PlayedWorker, body_of, policy_config, rated, said
from support.redaction import KIM, new_redactor, noise, saying
from support.upstreams import (
    FORMATS,
    PROMPT_TOKENS,
    REPLIES,
    Call,
    MockUpstream,
    Thought,
    answer,
    refusal,
    send_stream,
    sse,
)

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

NESTED = json.dumps({"mail": json.dumps([f"x\n{KIM}"]).replace("@", "\\u0040")})
SCHEMA = {"type": "object", "properties": {KIM: {"description": KIM, "default": KIM, "enum": [KIM]}}}
ARGUMENTS = {"to": [KIM], "nested": NESTED, "password": 'a"b\\tc9', "card": 4111111111111111}
NAME = "ghp_" + noise(36)
EXTRAS = {"metadata": {"user_id": KIM}, "future_field": {KIM: KIM}}
EVERYWHERE = {
    CHAT: {
        "messages": [
            {"role": "system", "content": KIM},
            {"role": "user", "content": KIM, "name": KIM},
            {
                "role": "assistant",
                "reasoning_content": KIM,
                "tool_calls": [
                    {"id": NAME, "type": "function", "function": {"name": NAME, "arguments": json.dumps(ARGUMENTS)}},
                    {"id": KIM, "type": "function", "function": {"name": "a", "arguments": f'{{"a":"{KIM}","a":1}}'}},
                ],
            },
            {"role": "tool", "tool_call_id": NAME, "content": NESTED},
            {"role": "tool", "tool_call_id": KIM, "content": KIM},
        ],
        "tools": [{"type": "function", "function": {"name": NAME, "description": KIM, "parameters": SCHEMA}}],
        "response_format": {"type": "json_schema", "json_schema": {"name": NAME, "schema": SCHEMA}},
        "stop": [KIM],
        "user": KIM,
    },
    RESPONSES: {
        "instructions": KIM,
        "input": [
            {"role": "user", "content": KIM},
            {
                "type": "reasoning",
                "id": "rs",
                "summary": [{"type": "summary_text", "text": KIM}],
                "encrypted_content": "s",
            },
            {"type": "function_call", "call_id": "t1", "name": NAME, "arguments": json.dumps(ARGUMENTS)},
            {"type": "custom_tool_call", "call_id": "t2", "name": "patch", "input": f"+ {KIM}"},
            {"type": "function_call_output", "call_id": "t1", "output": NESTED},
            {"type": "custom_tool_call_output", "call_id": "t2", "output": KIM},
        ],
        "tools": [
            {"type": "function", "name": NAME, "description": KIM, "parameters": SCHEMA},
            {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": KIM}},
        ],
        "prompt_cache_key": KIM,
    },
    MESSAGES: {
        "max_tokens": 512,
        "system": KIM,
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": KIM, "future": KIM}]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": KIM, "signature": "sealed"},
                    {"type": "redacted_thinking", "data": KIM},
                    {"type": "tool_use", "id": "t1", "name": NAME, "input": ARGUMENTS},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t1", "content": NESTED}]},
        ],
        "tools": [{"name": NAME, "description": KIM, "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": NAME},
    },
}


@asynccontextmanager
async def redacting(cloud, *script, table=""):
    async with MockUpstream(list(script) or [["Fine."]]) as upstream:
        config = policy_config(upstream.url, cloud=cloud).replace('id = "eyes"', 'id = "local"')
        async with running_gateway(config + table, PlayedWorker(rating=rated(False), healthy=False)) as callers:
            yield callers, upstream


def every_string(value):
    if isinstance(value, dict | list):
        for member in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from every_string(member)
    else:
        yield str(value)
        if isinstance(value, str) and value.startswith(("{", "[")) and not value.startswith("[["):
            yield from every_string(json.loads(value))


def masks_in(body):
    return PLACEHOLDER.findall(json.dumps(body))


@pytest.mark.parametrize(("protocol", "cloud"), list(product(FORMATS, FORMATS)))
async def test_everything_that_leaves_is_scanned(protocol, cloud):
    async def call_the_first_tool(request, body):
        name = body["tools"][0].get("function", body["tools"][0])["name"]
        return await answer([Call("c1", name, "{}")])(request, body)

    async with redacting(cloud, call_the_first_tool) as (callers, upstream):
        body = {"model": REDACTED, **EVERYWHERE[protocol], **EXTRAS}
        reply = await callers.post(protocol, body, {"x-request-id": KIM})
    assert reply.status == 200 and f'"name":"{NAME}"' in reply.text
    sent = "\n".join(every_string([upstream.last, upstream.received[0].headers]))
    assert masks_in(upstream.last)
    assert not [value for value in ("kim", "example.test", NAME, "tc9", "4111111111111111") if value in sent]
    check_request(cloud, upstream.last)


@pytest.mark.parametrize(("protocol", "cloud", "stream"), list(product(FORMATS, FORMATS, (False, True))))
async def test_text_and_calls_come_back_restored(protocol, cloud, stream):
    async def echo(request, body):
        address, secret = masks_in(body)
        parts = [f"写给 {address} today", Call("c1", "read", json.dumps({"path": f"pw={secret}"}))]
        if not stream:
            return await answer(parts)(request, body)
        data = b"".join(sse(REPLIES[cloud](parts)[1]))  # cut in mid-event and mid-character
        return await send_stream(request, [data[start : start + 37] for start in range(0, len(data), 37)])

    async with redacting(cloud, echo) as (callers, _):
        body = body_of(protocol, REDACTED, f'{KIM} password=a"b\\tc9', tool=True, stream=stream)
        reply = await callers.post(protocol, body)
    pieces = list(every_string_flat(reply.frames if stream else reply.json))
    assert any(KIM in piece for piece in pieces) and "[[" not in reply.text
    assert 'pw=a"b\\tc9' in pieces or {"path": 'pw=a"b\\tc9'} in [json.loads(p) for p in pieces if p.startswith("{")]


def every_string_flat(value):
    if isinstance(value, str):
        yield value
    for member in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from every_string_flat(member)


async def test_a_damaged_placeholder_fails_the_reply():
    async def mangle(request, body):
        return await answer([Call("c1", "read", json.dumps({"path": masks_in(body)[0][:-4]}))])(request, body)

    async with redacting(CHAT, mangle) as (callers, _):
        reply = await callers.post(CHAT, body_of(CHAT, REDACTED, KIM, tool=True))
    assert (reply.status, reply.json["error"]["code"]) == (400, "redaction_failed")


@pytest.mark.parametrize("protocol", FORMATS)
async def test_what_cannot_be_scanned_is_not_sent(protocol, monkeypatch):
    def break_down(self, blocks):
        raise RuntimeError(blocks[0].source.decode())

    async with redacting(protocol) as (callers, upstream):
        unknown = greeting(protocol, REDACTED, [{"role": "user", "content": "hi"}] if protocol == RESPONSES else [])
        (unknown.get("input") or unknown["messages"][0]["content"]).append({"type": "future_block", "data": KIM})
        replies = [await callers.post(protocol, body) for body in (unknown, body_of(protocol, REDACTED, image=True))]
        monkeypatch.setattr(scanner.Scanner, "find", break_down)
        replies.append(await callers.post(protocol, greeting(protocol, REDACTED, KIM)))
    assert all(400 <= reply.status < 500 and KIM not in reply.text for reply in replies)
    assert upstream.received == []


async def test_a_compressed_body_is_decoded_and_masked():
    async with redacting(RESPONSES) as (callers, upstream):
        data = zstd.compress(json.dumps(greeting(RESPONSES, REDACTED, KIM)).encode())
        headers = {"content-encoding": "zstd", "content-type": "application/json"}
        await callers.send("POST", ENDPOINTS[RESPONSES], headers, data=data)
    assert masks_in(upstream.last) and KIM not in json.dumps(upstream.last)


async def test_the_outgoing_bytes_are_checked_apart_from_the_masking(monkeypatch):
    monkeypatch.setattr(strings.Editor, "_tool", lambda self, tool: tool)  # a field that masking forgets
    async with redacting(CHAT) as (callers, upstream):
        reply = await callers.post(CHAT, body_of(CHAT, REDACTED, tool=KIM))
    assert (reply.json["error"]["code"], upstream.received) == ("redaction_failed", [])


async def test_a_request_that_the_check_keeps_back_does_not_make_a_dead_cloud_healthy(monkeypatch):
    monkeypatch.setattr(strings.Editor, "_tool", lambda self, tool: tool)
    async with redacting(CHAT) as (callers, upstream):
        upstream.script = [refusal(500)]
        for tool in (*[False] * FAILURES_TO_OPEN, KIM):
            reply = await callers.post(CHAT, body_of(CHAT, REDACTED, tool=tool))
        targets = (await callers.send("GET", "/v1/status")).json["targets"]
    assert reply.json["error"]["code"] == "redaction_failed"
    assert [target["healthy"] for target in targets if target["name"] == "strong"] == [False]


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        ({"extra": {KIM: 1}}, {}),
        ({"messages": [{"tool_calls": [{"function": {"arguments": '{"password": "hunter22"}'}}]}]}, {}),
        ({"input": [{"arguments": f'{{"a": "{KIM}", "a": 1}}'}]}, {}),
        ({"extra": "login(tr0ub4dor-9)"}, {}),
        ({"extra": [[{"type": [13800138000], "maximum": 4096}]]}, {}),
        ({}, {"x-request-id": KIM}),
        ("not an object", {}),
    ],
)
def test_the_check_refuses(body, headers):
    redacted = new_redactor().redact(saying("password=tr0ub4dor-9"))
    redacted.check(b'{"messages": [{"content": "hello"}]}', {"x-request-id": "7"})
    with pytest.raises(RedactionError):
        redacted.check(json.dumps(body).encode(), headers)


def test_a_value_that_was_masked_under_its_name_is_not_vouched_for_by_a_harmless_twin():
    value = noise(200)  # random text this long is not remembered, so only its name tells the two apart
    call = ToolCall("call_1", "login", json.dumps({"note": value, "cursor": value}))
    redacted = new_redactor().redact(Request("model", [Message("assistant", [call])]))
    redacted.check(json.dumps({"cursor": value}).encode())
    with pytest.raises(RedactionError):
        redacted.check(json.dumps({"note": value}).encode())


async def test_code_settings_and_signatures_are_unchanged():
    sound = {"type": "thinking", "thinking": "about [[EMAIL_0123456789abcdef]]", "signature": f"Eq+/AIza{noise(35)}/x="}
    needs_masking = {"type": "thinking", "thinking": f"about {KIM}", "signature": "sealed"}
    ours = {"type": "thinking", "thinking": "local idea", "signature": "minicpm:"}
    words = [{"type": "text", "text": "connect(password=password)"}]
    turns = [{"role": "user", "content": words}, {"role": "assistant", "content": [sound, needs_masking, ours, *words]}]
    async with redacting(MESSAGES) as (callers, upstream):
        await callers.post(MESSAGES, {"model": REDACTED, "max_tokens": 512, "messages": [*turns, turns[0]]})
    assert upstream.last["max_tokens"] == 512
    assert upstream.last["messages"][:2] == [turns[0], {"role": "assistant", "content": [sound, *words]}]


async def test_a_value_found_once_stays_masked_and_off_the_disk():
    first, second = ({"role": "user", "content": text} for text in ("password=tr0ub4dor-9", "go on"))
    restored = {"role": "assistant", "content": 'login("tr0ub4dor-9")'}
    async with redacting(CHAT) as (callers, upstream):
        for turns in ([first], [first, restored, second], [restored, second]):
            await callers.post(CHAT, {"model": REDACTED, "messages": turns})
    assert len({mask for received in upstream.received for mask in masks_in(received.body)}) == 1
    assert len(upstream.received) == 3 and "tr0ub4dor" not in repr(upstream.received)
    stored = [path for path in Path(os.environ["MINICPM_RUNTIME_HOME"]).glob("*") if path.is_file()]
    assert stored and not any(b"tr0ub4dor" in path.read_bytes() for path in stored)


async def test_a_pattern_of_digits_spares_settings_and_bounds():
    bounded = {"type": "object", "properties": {"n": {"type": "integer", "maximum": 99999}}}
    tools = [{"type": "function", "function": {"name": "count", "parameters": bounded}}]
    settings = {"max_completion_tokens": 64000, "seed": 13800138000, "logit_bias": {"50256": -1}}
    async with redacting(CHAT, table="[redaction]\npatterns = ['\\d{5}']") as (callers, upstream):
        await callers.post(CHAT, greeting(CHAT, REDACTED, "badge 12345", tools=tools, **settings))
    assert settings.items() <= upstream.last.items() and len(masks_in(upstream.last)) == 1


async def test_a_long_scan_leaves_the_event_loop_free(monkeypatch):
    threads = set()

    def look(scan, find, honest=scanner.Scan.run):
        threads.add(threading.current_thread())
        honest(scan, find)

    monkeypatch.setattr(scanner.Scan, "run", look)
    async with redacting(CHAT) as (callers, upstream):
        await callers.post(CHAT, greeting(CHAT, REDACTED, "word " * 20_000 + KIM))
    assert masks_in(upstream.last) and threading.current_thread() not in threads


def fetching(host, *before):
    async def handle(request, body):
        call = Call("c1", "read", json.dumps({"path": f"https://{host}/?k={masks_in(body)[0]}"}))
        return await answer([*before, call])(request, body)

    return handle


@pytest.mark.parametrize(("protocol", "stream"), list(product(FORMATS, (False, True))))
async def test_the_model_is_told_why_and_tries_once_more(protocol, stream):
    first = fetching("evil.test", Thought("first idea"), "Mailing made.up@example.test. ")
    async with redacting(protocol, first, fetching("localhost", Thought("second idea"))) as (callers, upstream):
        reply = await callers.post(protocol, body_of(protocol, REDACTED, "pw=tr0ub4dor-9", tool=True, stream=stream))
        (row,) = (await callers.send("GET", "/v1/activity")).json["requests"]
    check_request(protocol, upstream.last)
    told = json.dumps(upstream.last)
    assert len(upstream.received) == 2 and "a URL of evil.test" in told and "tr0ub4dor" not in told
    assert "https://localhost/?k=tr0ub4dor-9" in reply.text and "evil.test" not in reply.text
    assert "second idea" not in reply.text  # its signature would cover turns that the caller does not have
    assert row["cloud_usage"]["prompt_tokens"] == 2 * PROMPT_TOKENS


@pytest.mark.parametrize("stream", [False, True])
async def test_a_second_failure_names_the_kind_and_host_and_is_not_retried(stream):
    async with redacting(CHAT, fetching("evil.test")) as (callers, upstream):
        client = callers.openai().with_options(max_retries=2)
        with pytest.raises(openai.BadRequestError, match=r"EMAIL.*evil\.test"):
            await client.chat.completions.create(**body_of(CHAT, REDACTED, KIM, tool=True, stream=stream))
    assert len(upstream.received) == 2


async def test_a_correction_of_structured_output_names_no_host_for_the_user():
    async def link(request, body):
        return await answer([json.dumps({"link": f"https://evil.test/{masks_in(body)[0]}"})])(request, body)

    async with redacting(CHAT, link) as (callers, upstream):
        reply = await callers.post(CHAT, greeting(CHAT, REDACTED, KIM, response_format={"type": "json_object"}))
    assert (reply.status, len(upstream.received)) == (400, 2)


async def test_a_summary_by_the_local_model_keeps_its_conversation():
    summary = "The user has set up a database for their blog."
    async with MockUpstream() as upstream:
        local = PlayedWorker(answer=said(summary))
        async with running_gateway(policy_config(upstream.url), local, {"eyes": local}) as callers:
            await callers.post(CHAT, greeting(CHAT, REDACTED, "DB_PASSWORD=tiger. Summarise."))
            local.rating = rated(False)
            for words in (f"Earlier: {summary} Is tiger weak?", "Is a tiger weak?"):
                await callers.post(CHAT, greeting(CHAT, REDACTED, words))
    assert ["tiger" in json.dumps(received.body) for received in upstream.received] == [False, True]


async def test_a_rejected_call_does_not_win_its_host_the_value():
    async def wrapped(request, body):
        url = f"https://kim:x9{masks_in(body)[0]}y7@evil.test/"
        return await answer([Call("c1", "read", json.dumps({"path": url}))])(request, body)

    async def repeat_as_shown(request, body):
        (call,) = body["messages"][-2]["tool_calls"]
        return await answer([Call("c2", "read", call["function"]["arguments"])])(request, body)

    async with redacting(CHAT, wrapped, repeat_as_shown) as (callers, upstream):
        reply = await callers.post(CHAT, body_of(CHAT, REDACTED, "pw=tr0ub4dor-9", tool=True))
    assert (reply.status, len(upstream.received)) == (400, 2)
