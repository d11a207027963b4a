"""Who may come in, what they may bring, and how they are told otherwise."""

import asyncio
import gzip
import json
import sys
import zlib
from functools import partial

import pytest

from minicpm_runtime.core.errors import ConfigError
from minicpm_runtime.gateway import app, bodies
from minicpm_runtime.gateway.access import AccessControl
from minicpm_runtime.gateway.bodies import MAX_BODY_BYTES, MAX_VALUES
from minicpm_runtime.gateway.config.file import parse_config
from minicpm_runtime.protocols.parsing import MAX_NESTING
from support.gateway import CHAT, ENDPOINTS, KEY, MESSAGES, RESPONSES, greeting, running_gateway
from support.upstreams import FORMATS

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

GUARDED = [
    *(("POST", path) for path in ENDPOINTS.values()),
    *(("POST", f"/v1/{path}") for path in ("messages/count_tokens", "responses/compact", "decision", "stats/reset")),
    *(("GET", f"/v1/{path}") for path in ("models", "models/local", "status", "stats", "responses/resp_1")),
    ("GET", "/metrics"),
    ("GET", "/elsewhere"),
]
COMPRESSORS = {"gzip": gzip.compress, "deflate": zlib.compress, "zstd": zstd.compress}


async def test_every_path_checks_host_origin_and_key(gateway, local):
    refusals = [({"Host": host}, 403) for host in ("other.test", "localhost.other.test", "127.0.0.1.other.test:80")]
    refusals += [({"Origin": origin}, 403) for origin in ("http://other.test", "null", "http://127.0.0.1:1")]
    for method, path in [*GUARDED, ("GET", "/health")]:
        keys = [] if path == "/health" else [({"x-minicpm-key": key}, 401) for key in (None, "wrong", KEY + "é")]
        for headers, status in refusals + keys:
            reply = await gateway.send(method, path, headers, data=json.dumps(greeting(CHAT)))
            assert reply.status == status, (path, headers)
            assert "access-control-allow-origin" not in reply.headers
    assert not local.requests


async def test_each_way_of_giving_the_key_and_naming_this_machine(local):
    async with running_gateway('[runtime]\nallowed_hosts = ["host.docker.internal"]', local) as gateway:
        welcome = [
            {"x-minicpm-key": None, name: value}
            for name, value in (("authorization", f"bearer {KEY}"), ("x-api-key", KEY))
        ]
        welcome += [
            {"Host": host} for host in ("localhost:4000", "[::1]:4000", "LOCALHOST", "host.docker.internal:4000")
        ]
        welcome += [{"Origin": gateway.url}, {"authorization": "Bearer the-callers-own"}]
        for headers in welcome:
            assert (await gateway.post(CHAT, greeting(CHAT), headers)).status == 200, headers


def test_there_is_no_gateway_without_a_key():
    with pytest.raises(ConfigError):
        AccessControl(" ", "127.0.0.1", [])


async def test_health_status_and_models(gateway):
    assert (await gateway.send("GET", "/health", {"x-minicpm-key": None})).json == {"status": "ok"}
    assert (await gateway.send("GET", "/v1/status")).json["workers"] == [{"role": "text", "state": "ready"}]
    model = await gateway.openai().models.retrieve("local")
    assert (model.context_length, model.max_model_len) == (8192, 8192)
    assert "local" in [model.id async for model in gateway.anthropic().models.list()]
    gateway.workers.ready = False
    assert (await gateway.send("GET", "/health")).status == 503


@pytest.mark.parametrize(
    ("protocol", "fields", "named"),
    [
        (CHAT, {"messages": "hi"}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "robot", "content": "x"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
        (CHAT, {"messages": [{"role": "tool", "content": "x"}]}, "messages[0].tool_call_id"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages[0].content[0].text"),
        (CHAT, {"temperature": "warm"}, "temperature"),
        (CHAT, {"top_p": 1.5}, "top_p"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"max_tokens": 10**30}, "max_tokens"),
        (CHAT, {"logit_bias": {"word": 1}}, "logit_bias"),
        (CHAT, {"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        (CHAT, {"model": None}, "model"),
        (MESSAGES, {"messages": "hi"}, "messages"),
        (MESSAGES, {"messages": [], "system": "Be brief."}, "messages"),
        (MESSAGES, {"max_tokens": "9"}, "max_tokens"),
        (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "messages[0].content[0].source"),
        (MESSAGES, {"tool_choice": {"type": "tool"}}, "tool_choice.name"),
        (RESPONSES, {"input": 3}, "input"),
        (RESPONSES, {"input": [{"type": "function_call", "name": "x", "arguments": ""}]}, "input[0].call_id"),
        (RESPONSES, {"stream": "yes"}, "stream"),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
    ],
)
async def test_a_wrong_field_is_named(gateway, protocol, fields, named):
    reply = await gateway.post(protocol, greeting(protocol) | fields)
    error = reply.json["error"]
    assert (reply.status, error["type"]) == (400, "invalid_request_error")
    assert error["message"].startswith(f"{named}:")
    assert reply.json["type"] == "error" if protocol == MESSAGES else error["param"] == named


@pytest.mark.parametrize("protocol", FORMATS)
async def test_bad_json_and_unknown_models(gateway, protocol):
    bad_text = json.dumps(greeting(protocol, words="@")).encode().replace(b"@", b"\xff")
    for body in (b"", b"{", b"[]", b"{}", b'{"model": "local",}', bad_text, b'{"x":' + b"[" * 100_000):
        assert (await gateway.send("POST", ENDPOINTS[protocol], data=body)).status == 400, body[:20]
    reply = await gateway.post(protocol, greeting(protocol, "nobody"))
    assert (reply.status, "nobody" in reply.text) == (404, True)
    assert (await gateway.send("GET", ENDPOINTS[protocol])).status == 405


@pytest.mark.parametrize("protocol", FORMATS)
@pytest.mark.parametrize("served", ["local", *FORMATS])
async def test_a_body_as_an_editor_saves_it(gateway, protocol, served):
    tools = {"tools": [{"type": "function", "name": "a", "function": {"name": "a"}}]} if protocol != MESSAGES else {}
    body = json.dumps(greeting(protocol, served, stream=True, **tools), indent=2).replace("\n", "\r\n")
    reply = await gateway.send("POST", ENDPOINTS[protocol], data=body.encode("utf-8-sig"), expect100=True)
    assert reply.status == 200 and len(reply.frames) > 2


@pytest.mark.parametrize(("levels", "status"), [(MAX_NESTING, 200), (MAX_NESTING + 1, 400)])
async def test_nesting_has_a_limit(gateway, levels, status):
    schema = "string"
    for _ in range(levels):
        schema = {"items": schema}
    body = greeting(MESSAGES, tools=[{"name": "deep", "input_schema": schema}])
    assert (await gateway.post(MESSAGES, body)).status == status


@pytest.mark.parametrize(("count", "status"), [(MAX_VALUES - 10, 200), (MAX_VALUES, 413)])
async def test_values_have_a_limit_that_text_does_not_count_toward(gateway, count, status):
    body = greeting(CHAT, words='{"a\\": [1, "' * MAX_VALUES + "\\", unknown=[0] * count)
    assert (await gateway.post(CHAT, body)).status == status


async def test_tiny_values_count_toward_the_limit_for_all_bodies(gateway, monkeypatch):
    monkeypatch.setattr(bodies, "MAX_HELD_BYTES", 10_000)
    assert (await gateway.post(CHAT, greeting(CHAT, unknown="0, " * 1000))).status == 200
    assert (await gateway.post(CHAT, greeting(CHAT, unknown=[0] * 1000))).status == 429


@pytest.mark.parametrize("encoding", COMPRESSORS)
async def test_compressed_bodies_are_read_up_to_the_limit(gateway, local, encoding):
    async def send(data):
        return (await gateway.send("POST", ENDPOINTS[CHAT], {"content-encoding": encoding}, data=data)).status

    compress, body = COMPRESSORS[encoding], json.dumps(greeting(CHAT, words="word " * 400_000)).encode()
    assert await send(compress(body)) == 200
    assert len(local.requests[0].messages[0].parts[0].text) == 2_000_000
    assert await send(compress(body + b" " * MAX_BODY_BYTES)) == 413
    assert await send(body[:100]) == 400


@pytest.mark.parametrize("protocol", FORMATS)
async def test_bytes_that_are_not_utf8_are_refused_in_an_unknown_field_too(gateway, upstream, protocol):
    body = json.dumps(greeting(protocol, protocol, note="café"), ensure_ascii=False).encode("latin-1")
    reply = await gateway.send("POST", ENDPOINTS[protocol], data=body)
    assert reply.status == 400 and "UTF-8" in reply.text and not upstream.received


async def test_a_refused_body_is_not_decompressed(gateway):
    """Bytes that are no gzip would end the connection, had anything tried to unpack them."""
    reader, writer = await asyncio.open_connection("127.0.0.1", int(gateway.url.rpartition(":")[2]))
    writer.write(
        b"POST /v1/messages HTTP/1.1\r\nHost: localhost\r\nContent-Encoding: gzip\r\nContent-Length: 7\r\n\r\n"
    )
    writer.write(b"no gzipGET /health HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
    replies = await reader.read()
    assert replies.startswith(b"HTTP/1.1 401 ") and replies.endswith(b'{"status":"ok"}')
    writer.close()


async def test_a_body_declared_too_large_is_refused_unread(gateway):
    reader, writer = await asyncio.open_connection("127.0.0.1", int(gateway.url.rpartition(":")[2]))
    head = f"POST /v1/messages HTTP/1.1\r\nHost: localhost\r\nx-api-key: {KEY}\r\nContent-Length: {MAX_BODY_BYTES + 1}"
    writer.write(f"{head}\r\n\r\n".encode())
    assert b" 413 " in await reader.readline()
    writer.close()


async def test_a_full_gateway_refuses_quickly_and_recovers(gateway, local, monkeypatch):
    monkeypatch.setattr(app, "MAX_IN_FLIGHT", 2)
    release = asyncio.Event()
    local.script.insert(0, release.wait)
    calls = [asyncio.create_task(gateway.post(CHAT, greeting(CHAT))) for _ in range(3)]
    refused = await next(asyncio.as_completed(calls))
    assert (refused.status, refused.headers["retry-after"]) == (429, "1")
    assert (await gateway.send("GET", "/health")).status == 200
    release.set()
    assert sorted(reply.status for reply in await asyncio.gather(*calls)) == [200, 200, 429]


@pytest.mark.parametrize("compress", [None, "gzip"])
async def test_the_bodies_in_flight_share_a_limit(gateway, local, monkeypatch, compress):
    monkeypatch.setattr(bodies, "MAX_HELD_BYTES", 25_000)
    release = asyncio.Event()
    local.script.insert(0, release.wait)
    body = greeting(CHAT, words="x" * 10_000)
    send = partial(gateway.send, "POST", ENDPOINTS[CHAT], json=body, compress=compress)
    calls = [asyncio.create_task(send()) for _ in range(3)]
    assert (await next(asyncio.as_completed(calls))).json["error"]["code"] == "overloaded"
    release.set()
    assert sorted(reply.status for reply in await asyncio.gather(*calls)) == [200, 200, 429]
    assert [reply.status for reply in await asyncio.gather(send(), send())] == [200, 200]


async def test_a_bug_is_logged_without_the_prompt(gateway, local, caplog):
    async def crash():
        raise KeyError(local.requests[0].messages)

    local.script = [crash]
    reply = await gateway.post(CHAT, greeting(CHAT, words="CANARY-P"))
    assert reply.status == 500 and "KeyError" in caplog.text
    assert "CANARY" not in reply.text + caplog.text


async def test_a_reload_spares_requests_in_flight(gateway, upstream, local):
    arrived, release = asyncio.Event(), asyncio.Event()

    async def pause():
        arrived.set()
        await release.wait()

    local.script.insert(0, pause)
    call = asyncio.create_task(gateway.post(CHAT, greeting(CHAT)))
    await arrived.wait()
    gateway.gateway.reload(parse_config('[routes.only]\nid = "only"\ntype = "noop"'))
    assert [(await gateway.post(CHAT, greeting(CHAT, model))).status for model in ("only", "local")] == [200, 404]
    release.set()
    assert (await call).status == 200


async def test_a_decision_names_its_target_and_calls_nobody(gateway, upstream):
    body = {"input_format": MESSAGES, "request": greeting(MESSAGES, CHAT)}
    assert (await gateway.send("POST", "/v1/decision", json=body)).json["selected"]["model"] == f"{CHAT}-model"
    assert not upstream.received
