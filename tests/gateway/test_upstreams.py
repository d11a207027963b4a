"""Retries, deadlines, health, credentials and addresses of HTTP upstreams."""

import asyncio
import gc
import json
import socket

import pytest
from aiohttp import web
from structlog.testing import capture_logs

from minicpm_runtime.gateway.context import RequestContext
from minicpm_runtime.gateway.settings import ClientSettings
from minicpm_runtime.gateway.upstream import reliability
from minicpm_runtime.gateway.upstream.client import UpstreamClient
from minicpm_runtime.gateway.upstream.reliability import CircuitBreaker, read_retry_after, retry_wait
from support.gateway import CHAT, KEY, MESSAGES, RESPONSES, greeting, running_gateway, upstream_config
from support.upstreams import FORMATS, REPLIES, MockUpstream, answer, broken_off, refusal, send_stream, sse

upstreams = pytest.mark.parametrize("served", FORMATS)
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
WITH_KEY = 'api_key_env = "UPSTREAM_KEY"'


@pytest.fixture(autouse=True)
def upstream_key(monkeypatch):
    monkeypatch.setenv("UPSTREAM_KEY", "CANARY-K")


def with_spare(first_url, spare_url, protocol):
    """The route "pair" all but surely tries its first target first."""
    clients = {"first": first_url, "spare": spare_url}
    tables = [
        f'[llm_clients.{name}]\nformat = "{protocol}"\nbase_url = "{url}/v1"\nmax_retries = 0\n'
        f'[targets.{name}]\nid = "{name}"\nllm_client = "{name}"\n'
        for name, url in clients.items()
    ]
    route = '[routes.pair]\nid = "pair"\ntype = "random"\ntargets = ["first", "spare"]\nweights = [1, 1e-12]\nseed = 1'
    return "".join(tables) + route


@upstreams
@both_ways
async def test_transient_failures_are_retried(gateway, upstream, served, stream):
    upstream.script = [refusal(503), refusal(429, headers={"retry-after": "0"}), ["Third time"]]
    reply = await gateway.post(CHAT, greeting(CHAT, served, stream=stream))
    assert (reply.status, len(upstream.received)) == (200, 3)
    assert "switchyard_router_retry_recovered_total 1" in (await gateway.send("GET", "/metrics")).text


@pytest.mark.parametrize(("status", "attempts"), [(400, 1), (401, 1), (408, 3), (500, 3)])
async def test_an_upstreams_error_keeps_its_status_message_and_code(gateway, upstream, status, attempts):
    upstream.script = [refusal(status, {"error": {"message": "No.", "code": "their_code"}})]
    reply = await gateway.post(RESPONSES, greeting(RESPONSES, CHAT))
    assert (reply.status, len(upstream.received)) == (status, attempts)
    assert (reply.json["error"]["message"], reply.json["error"]["code"]) == ("No.", "their_code")


async def test_a_wait_past_the_deadline_is_left_to_the_caller(upstream):
    upstream.script = [refusal(429, headers={"retry-after": "50"})]
    async with running_gateway(upstream_config(upstream.url, "timeout_ms = 20000")) as gateway:
        reply = await gateway.post(CHAT, greeting(CHAT, CHAT))
    assert (reply.status, reply.headers["retry-after"], len(upstream.received)) == (429, "50", 1)


async def test_the_deadline_covers_the_whole_stream(upstream):
    upstream.script = [answer(["late"], delay=60), broken_off("The fix is", "hang")]
    async with running_gateway(upstream_config(upstream.url, "timeout_ms = 300")) as gateway:
        assert (await gateway.post(CHAT, greeting(CHAT, CHAT))).status == 504
        reply = await gateway.post(CHAT, greeting(CHAT, CHAT, stream=True))
    assert (reply.frames[-1]["error"]["code"], len(upstream.received)) == ("upstream_timeout", 2)


@upstreams
@pytest.mark.parametrize("ending", ["error", "eof"])
@pytest.mark.parametrize("text", ["", "The fix is"])
async def test_fallback_comes_before_the_first_output_and_never_after(upstream, served, ending, text):
    async with (
        MockUpstream([["Mine"]]) as spare,
        running_gateway(with_spare(upstream.url, spare.url, served)) as gateway,
    ):
        upstream.script = [broken_off(text, ending)]
        reply = await gateway.post(served, greeting(served, "pair", stream=True))
    assert ("Mine" in reply.text, len(spare.received)) == (not text, not text)
    assert (
        reply.text.count(
            {CHAT: '"role"', RESPONSES: "event: response.created", MESSAGES: "event: message_start"}[served]
        )
        == 1
    )


async def test_a_dead_target_is_rested_and_then_recovers(upstream, monkeypatch):
    monkeypatch.setattr(reliability, "FIRST_OPEN_SECONDS", 1000.0)
    upstream.script = [refusal(500)] * reliability.FAILURES_TO_OPEN + [["Back"]]
    async with MockUpstream() as spare, running_gateway(with_spare(upstream.url, spare.url, CHAT)) as gateway:
        for _ in range(6):
            assert (await gateway.post(CHAT, greeting(CHAT, "pair"))).json["model"] == "spare"
        assert len(upstream.received) == reliability.FAILURES_TO_OPEN
        assert [target["healthy"] for target in (await gateway.send("GET", "/v1/status")).json["targets"]] == [
            False,
            True,
        ]
        is_closed = CircuitBreaker.is_closed
        monkeypatch.setattr(CircuitBreaker, "is_closed", lambda self, now: is_closed(self, now + 1000))
        for _ in range(2):
            assert (await gateway.post(CHAT, greeting(CHAT, "pair"))).json["model"] == "first"


async def test_streams_that_keep_breaking_off_count_against_health(gateway, upstream):
    upstream.script = [broken_off("The fix is", "eof")]
    for _ in range(reliability.FAILURES_TO_OPEN):
        await gateway.post(CHAT, greeting(CHAT, CHAT, stream=True))
    targets = (await gateway.send("GET", "/v1/status")).json["targets"]
    assert [target["name"] for target in targets if not target["healthy"]] == [CHAT]


@upstreams
@both_ways
async def test_an_upstream_that_answers_in_the_other_form_is_understood(gateway, upstream, served, stream):
    upstream.script = [lambda request, body: answer(["Fine"])(request, {"stream": not stream})]
    reply = await gateway.post(served, greeting(served, served, stream=stream))
    assert (reply.status, "Fine" in reply.text, "event-stream" in reply.headers["content-type"]) == (200, True, stream)


def test_one_request_probes_after_each_rest_and_rests_grow():
    breaker = CircuitBreaker()
    for _ in range(reliability.FAILURES_TO_OPEN):
        assert breaker.is_closed(0)
        breaker.failed(0)
    assert (breaker.is_closed(4.9), breaker.is_closed(5)) == (False, True)
    breaker.begin(5)
    assert not breaker.is_closed(5)
    breaker.failed(6)
    assert (breaker.is_closed(15.9), breaker.is_closed(16)) == (False, True)


def test_waits(monkeypatch):
    monkeypatch.setattr(reliability, "FIRST_BACKOFF_SECONDS", 0.25)
    waits = {retry_wait(1, None) for _ in range(20)}
    assert len(waits) > 1 and all(0.25 <= wait <= 0.5 for wait in waits)
    assert (retry_wait(9, None) <= 2, retry_wait(0, 7), retry_wait(0, 999)) == (True, 7, 60)
    given = ["1.5", "Thu, 01 Jan 1970 00:01:40 GMT", "-3", "soon", "nan", None]
    assert [read_retry_after(header, 70) for header in given] == [1.5, 30, 0, None, 0, None]


async def test_an_unreachable_or_nonsensical_upstream_is_a_502(gateway, upstream):
    async def page(request, body):
        return web.Response(text="<html>Welcome</html>", content_type="text/html")

    for entry in (page, refusal(200, {"hello": 1})):
        upstream.script = [entry]
        for served in FORMATS:
            for stream in (False, True):
                assert (await gateway.post(CHAT, greeting(CHAT, served, stream=stream))).status == 502
    with socket.socket() as unlistened:
        unlistened.bind(("127.0.0.1", 0))
        async with running_gateway(upstream_config(f"http://127.0.0.1:{unlistened.getsockname()[1]}")) as other:
            reply = await other.post(CHAT, greeting(CHAT, CHAT))
    assert (reply.status, "ConnectionRefusedError" in reply.text) == (502, True)


@pytest.mark.parametrize(
    "entry", [answer(["late"], delay=60), broken_off("Some text", "hang")], ids=["waiting", "reading"]
)
@both_ways
async def test_a_caller_who_leaves_stops_the_work_and_nothing_falls_back(upstream, entry, stream):
    upstream.script = [entry]
    async with MockUpstream() as spare, running_gateway(with_spare(upstream.url, spare.url, CHAT)) as gateway:
        call = asyncio.create_task(gateway.post(MESSAGES, greeting(MESSAGES, "pair", stream=stream)))
        while not upstream.received:
            await asyncio.sleep(0.01)
        call.cancel()
        await asyncio.wait_for(upstream.abandoned.wait(), 30)
        assert 'outcome="client_disconnected"} 1' in (await gateway.send("GET", "/metrics")).text
    assert not spare.received


@upstreams
async def test_upstream_headers_come_from_an_allow_list(upstream, served):
    canaries = {
        "Authorization": "Bearer CANARY-1",
        "api-key": "CANARY-2",
        "x-team-token": "CANARY-3",
        "cookie": "a=CANARY-4",
    }
    async with running_gateway(
        upstream_config(upstream.url, f'{WITH_KEY}\nextra_headers = {{ x-team = "blue" }}')
    ) as gateway:
        for _ in range(2):
            await gateway.post(served, greeting(served, served), {**canaries, "x-request-id": "mine"})
    seen = upstream.received[1].headers
    credential = ("x-api-key", "CANARY-K") if served == MESSAGES else ("authorization", "Bearer CANARY-K")
    assert [item for item in seen.items() if "CANARY" in item[1] or KEY in item[1]] == [credential]
    assert (seen["x-request-id"], seen["x-team"], "cookie" in seen) == ("mine", "blue", False)


async def test_forward_auth_sends_the_callers_credential_and_never_ours(upstream):
    given = {
        "authorization": "Bearer theirs",
        "x-api-key": KEY,
        "anthropic-beta": "x-1, oauth-2025",
        "x-team-token": "no",
    }
    async with running_gateway(upstream_config(upstream.url, "forward_auth = true")) as gateway:
        await gateway.post(MESSAGES, greeting(MESSAGES, MESSAGES), given)
        assert (await gateway.post(MESSAGES, greeting(MESSAGES, CHAT), given)).status == 400
    [request] = upstream.received
    assert (request.headers["authorization"], request.headers["anthropic-beta"]) == ("Bearer theirs", "oauth-2025")
    assert KEY not in str(request.headers) and "x-team-token" not in request.headers


@upstreams
async def test_keys_and_prompts_stay_out_of_errors_logs_and_metrics(upstream, served, caplog, tmp_path):
    upstream.script = [["Fine"], refusal(401, {"error": "bad key CANARY-K"})]
    with capture_logs() as logs:
        async with running_gateway(upstream_config(upstream.url, WITH_KEY), routing_log=tmp_path / "log") as gateway:
            replies = [await gateway.post(CHAT, greeting(CHAT, served, "CANARY-P")) for _ in range(2)]
            replies += [
                await gateway.send("GET", path) for path in ("/metrics", "/v1/stats", "/v1/status", "/v1/models")
            ]
    assert (replies[1].status, replies[1].json["error"]["message"]) == (401, "bad key [redacted]")
    assert "CANARY" not in f"{replies}{logs}{caplog.text}{(tmp_path / 'log').read_text()}"


async def test_redirects_and_proxy_variables_are_not_followed(upstream, monkeypatch):
    async with MockUpstream() as elsewhere:
        monkeypatch.setenv("http_proxy", elsewhere.url)
        monkeypatch.delenv("no_proxy", raising=False)
        monkeypatch.delenv("NO_PROXY", raising=False)
        upstream.script = [refusal(307, headers={"location": f"{elsewhere.url}/v1/chat/completions"})]
        async with running_gateway(upstream_config(upstream.url, "trusted = true")) as gateway:
            assert (await gateway.post(CHAT, greeting(CHAT, CHAT))).status == 502
    assert upstream.received and not elsewhere.received


@pytest.mark.parametrize("caller", [CHAT, MESSAGES])
async def test_a_targets_own_settings(upstream, caller):
    target = 'reasoning_effort = "high"\nextra_body = { temperature = 0.1, service_tier = "flex" }'
    config = upstream_config(upstream.url, "use_legacy_max_tokens = true", "@").replace("@", target, 2).replace("@", "")
    fields = {"max_completion_tokens": 100, "reasoning_effort": "low"} if caller == CHAT else {}
    async with running_gateway(config) as gateway:
        for served in (CHAT, RESPONSES):
            await gateway.post(caller, greeting(caller, served, temperature=0.7, **fields))
    chat, responses = (request.body for request in upstream.received)
    assert (chat["max_tokens"], "max_completion_tokens" in chat, chat["reasoning_effort"]) == (100, False, "high")
    assert (chat["temperature"], chat["service_tier"], responses["reasoning"]) == (0.7, "flex", {"effort": "high"})


@upstreams
async def test_an_edited_request_is_never_replayed(upstream, served):
    async with running_gateway(upstream_config(upstream.url, target_keys='system_prompt = "House rules"')) as gateway:
        reply = await gateway.post(served, greeting(served, served, future_hint=1))
    assert "House rules" in json.dumps(upstream.last) and "future_hint" not in upstream.last
    assert reply.headers["x-minicpm-dropped"] == "future_hint"


@pytest.mark.parametrize(
    ("served", "path"), [(MESSAGES, "messages/count_tokens"), (RESPONSES, "responses/input_tokens")]
)
async def test_upstreams_count_tokens(gateway, upstream, served, path):
    upstream.script = [refusal(200, {"input_tokens": 77})]
    for asked, caller in (("messages/count_tokens", MESSAGES), ("responses/input_tokens", RESPONSES)):
        assert (await gateway.send("POST", f"/v1/{asked}", json=greeting(caller, served))).json["input_tokens"] == 77
        assert upstream.received[-1].path == f"/v1/{path}" and "max_tokens" not in upstream.last
    assert (await gateway.send("POST", f"/v1/{path}", json=greeting(served, CHAT))).status == 400


@pytest.mark.parametrize(
    ("protocol", "base", "expected"),
    [
        (CHAT, "", "/chat/completions"),
        (CHAT, "/v1/responses/", "/v1/chat/completions"),
        (RESPONSES, "/a%2Fb/chat/completions?api-version=1", "/a%2Fb/responses?api-version=1"),
        (MESSAGES, "/", "/v1/messages"),
        (MESSAGES, "/proxy/v1", "/proxy/v1/messages"),
        (MESSAGES, "/v1/messages", "/v1/messages"),
    ],
)
def test_addresses(protocol, base, expected):
    client = UpstreamClient(ClientSettings(format=protocol, base_url=f"https://api.example.test{base}"))
    assert str(client.url) == f"https://api.example.test{expected}"


async def test_other_paths_go_to_the_fallback_client_with_the_callers_credential(upstream):
    upstream.script = [refusal(201, {"data": [1]}, {"x-thing": "kept"})]
    async with running_gateway(f'fallback_client = "{CHAT}"\n' + upstream_config(upstream.url, WITH_KEY)) as gateway:
        given = {"authorization": "Bearer theirs", "x-api-key": KEY, "cookie": "a=b"}
        reply = await gateway.send("POST", "/v1/embeddings?size=2", given, json={"input": "hi"})
    assert (reply.status, reply.json, reply.headers["x-thing"]) == (201, {"data": [1]}, "kept")
    [request] = upstream.received
    assert (request.path, request.body) == ("/v1/embeddings?size=2", {"input": "hi"})
    assert request.headers["authorization"] == "Bearer theirs"
    assert not any(secret in str(request.headers) for secret in (KEY, "CANARY-K", "cookie"))


async def test_a_pooled_connection_keeps_nothing_of_the_request_that_opened_it(gateway):
    assert (await gateway.post(CHAT, greeting(CHAT, CHAT, "CANARY-HELD"))).status == 200
    callers = [found for found in gc.get_objects() if type(found) is RequestContext and found.decoded]
    assert not any("CANARY-HELD" in str(caller.decoded.request) for caller in callers)


@pytest.mark.parametrize("pause", [0, 0.002])
async def test_a_frame_that_cannot_be_relayed_is_the_upstreams_failure(gateway, upstream, pause):
    frames = REPLIES[RESPONSES](["Hello there."])[1]
    frames.insert(-1, {"type": "response.output_item.done"})
    upstream.script = [lambda request, _: send_stream(request, sse(frames), pause)]
    reply = await gateway.post(RESPONSES, greeting(RESPONSES, RESPONSES, stream=True))
    assert reply.status == 502 or reply.frames[-1]["type"] == "response.failed"
    assert "does not follow its protocol" in reply.text and "response.completed" not in reply.text


async def test_a_byte_order_mark_costs_a_stream_nothing(gateway, upstream):
    frames = sse(REPLIES[CHAT](["Hi"])[1][1:])
    upstream.script = [lambda request, _: send_stream(request, [b"\xef\xbb\xbf", *frames])]
    assert '"Hi"' in (await gateway.post(MESSAGES, greeting(MESSAGES, CHAT, stream=True))).text
