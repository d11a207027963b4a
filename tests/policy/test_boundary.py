"""Nothing widens a policy: the config, the gate, side doors, stored history, /v1/decision and the audit log."""

import asyncio
import json
import re
from pathlib import Path

import pytest

from minicpm_runtime.core.errors import ConfigError
from minicpm_runtime.core.events import Failed, ReasoningDelta
from minicpm_runtime.gateway import app
from minicpm_runtime.gateway.config.file import parse_config
from minicpm_runtime.gateway.json_lines import JsonLines
from minicpm_runtime.gateway.policy import audit as audit_module
from minicpm_runtime.gateway.policy.verdict import PolicyError, Verdict
from minicpm_runtime.gateway.routing.library import Decider, RequestContext, read_request
from minicpm_runtime.gateway.settings import ClientSettings, TargetSettings
from minicpm_runtime.gateway.strategies.local_first.route import LocalFirstRoute
from minicpm_runtime.gateway.upstream.client import UpstreamClient
from minicpm_runtime.gateway.upstream.target import Upstream
from support.gateway import CHAT, KEY, MESSAGES, RESPONSES
from support.policy import (
    ALLOWED,
    CRASHED,
    LOCAL_ONLY,
    POLICIES,
    REDACTED,
    body_of,
    policy_config,
    rated,
    said,
    who,
    why,
)
from support.upstreams import FORMATS, Call, Thought, refusal

protocols = pytest.mark.parametrize("protocol", FORMATS)
ADDRESS = "kim@example.test"
NOWHERE = "http://127.0.0.1:1"


@pytest.mark.parametrize(
    ("old", "new", "mistake"),
    [
        ('policy = "local_only"', "", "routes.local_only.policy: is required"),
        ('policy = "local_only"', 'policy = "local-only"', 'did you mean "local_only"'),
        (
            '"local"\n        llm_client = "runtime"',
            '"local"\nllm_client = "cloud"',
            "text_target: is outside the trust",
        ),
        ('strong_target = "strong"', 'vision_target = "strong"', "vision_target: is outside the trust"),
        ('strong_target = "strong"', "", "routes.cloud_allowed.strong_target: is required"),
        ('strong_target = "strong"', 'strong_target = "text"', "is also a local target"),
        ('policy = "cloud_allowed"', 'policy = "cloud_allowed"\nattempt_locally = true', "applies only to"),
        ("[llm_clients.cloud]", 'fallback_client = "cloud"\n[llm_clients.cloud]', "fallback_client: passes on"),
    ],
)
def test_a_config_that_could_leak_is_refused(old, new, mistake):
    with pytest.raises(ConfigError) as refused:
        parse_config(policy_config(NOWHERE).replace(old, new))
    assert mistake in str(refused.value)


@pytest.mark.parametrize("cloud_speaks", FORMATS)
@pytest.mark.parametrize("client", ["", "trusted = true"])
async def test_local_only_never_connects(serve, local, cloud, monkeypatch, cloud_speaks, client):
    monkeypatch.setenv("CLOUD_KEY", "a-cloud-key")
    gateway = await serve(cloud=cloud_speaks, client=f'api_key_env = "CLOUD_KEY"\n{client}')
    failures = [Failed(504, "upstream_timeout", "late"), Failed(400, "context_length_exceeded", "long"), CRASHED]
    for protocol in FORMATS:
        for failure in failures:
            local.answer = [[failure]]
            reply = await gateway.post(protocol, body_of(protocol, LOCAL_ONLY))
            assert (reply.status, who(reply), why(reply)[:5]) == (failure.status, "local", "local")
        unknown = await gateway.post(protocol, body_of(protocol, "a-strong-model"))
        assert (unknown.status, who(unknown), why(unknown)) == (404, "none", "refused: model_not_found")
    for path, protocol in [("messages/count_tokens", MESSAGES), ("responses/input_tokens", RESPONSES)]:
        for policy in POLICIES:
            assert (await gateway.send("POST", f"/v1/{path}", json=body_of(protocol, policy))).json["input_tokens"]
    local.summary = [[CRASHED]]
    turns = [{"role": role, "content": "words"} for role in ("user", "assistant") * 5]
    assert (
        await gateway.send("POST", "/v1/responses/compact", json={"model": LOCAL_ONLY, "input": turns})
    ).status == 503
    assert not cloud.received


async def test_the_gate_holds_even_if_the_route_chooses_wrongly(gateway, local, cloud, monkeypatch):
    monkeypatch.setattr(LocalFirstRoute, "cloud_target", "strong")
    local.rating = rated(False)
    reply = await gateway.post(CHAT, body_of(CHAT, LOCAL_ONLY))
    assert (reply.status, reply.json["error"]["code"]) == (422, "policy_denied") and not cloud.received


async def test_nothing_is_sent_without_a_verdict_for_that_client(cloud):
    client = UpstreamClient(ClientSettings(format=CHAT, base_url=f"{cloud.url}/v1"))
    target = Upstream(client, TargetSettings(id="strong", llm_client="cloud"))
    request = read_request(body_of(CHAT, "m"))
    for verdict in (None, Verdict(ALLOWED, ClientSettings(format=CHAT, base_url=NOWHERE))):
        [[failure]] = [batch async for batch in target.generate(request, RequestContext(), verdict)]
        assert failure.code == "policy_denied"
    for policy in (LOCAL_ONLY, REDACTED):
        with pytest.raises(PolicyError):
            Verdict(policy, client.settings)
    assert not cloud.received


def test_the_gateway_has_one_way_out():
    root = Path(app.__file__).parent
    sources = {str(path.relative_to(root)): path.read_text() for path in root.rglob("*.py")}
    ways_out = (
        "ClientSession",
        "create_connection",
        "aiohttp.request",
        "urlopen",
        "httpx",
        "import socket",
        "open_connection",
        "http.client",
    )
    leaving = [name for name, text in sources.items() if any(way in text for way in ways_out)]
    assert leaving == ["upstream/connections.py"]
    assert [name for name, text in sources.items() if " Connections(" in text] == ["upstream/client.py"]
    issuers = {name for name, text in sources.items() if re.search(r"(?<!class )\bVerdict\(", text)}
    assert issuers == {"gate.py", "fallback_proxy.py", "upstream/client.py"}  # the last, to list models


def test_a_host_that_makes_its_own_calls_gets_no_policy_route():
    with pytest.raises(TypeError, match="open_router"):
        Decider(parse_config(policy_config(NOWHERE))).decide(read_request(body_of(CHAT, REDACTED)))


@protocols
async def test_the_raw_body_and_the_callers_headers_pass_only_under_cloud_allowed(serve, local, cloud, protocol):
    gateway, local.rating = await serve(cloud=protocol, client="forward_auth = true"), rated(False)
    headers = {"x-request-id": "private-id", "user-agent": "private-agent", "authorization": "Bearer theirs"}
    for policy in (ALLOWED, REDACTED):
        await gateway.post(protocol, body_of(protocol, policy, ADDRESS, future_hint="private-hint"), headers)
    allowed, redacted = (json.dumps([received.body, received.headers]) for received in cloud.received)
    assert allowed.count("private-") == 3 and ADDRESS in allowed
    assert "private-" not in redacted and ADDRESS not in redacted and "Bearer theirs" in redacted


@pytest.mark.parametrize("image", [False, True])
async def test_a_secret_seen_on_a_local_turn_is_masked_when_it_later_stands_alone(serve, local, cloud, image):
    gateway, secret = await serve('vision_target = "eyes"'), f"tr0ub4dor-9{image}"
    assert (await gateway.post(CHAT, body_of(CHAT, REDACTED, f"password={secret}", image=image))).status == 200
    local.rating = rated(False)
    await gateway.post(CHAT, body_of(CHAT, REDACTED, f'Why does login("{secret}") hang?'))
    assert len(cloud.received) == 1 and secret not in json.dumps(cloud.last)


async def test_the_strong_model_may_be_a_larger_local_one(serve, local, eyes, cloud):
    config = policy_config(cloud.url).replace('strong_target = "strong"', 'strong_target = "eyes"')
    gateway, local.rating = await serve(text=config), rated(False)
    replies = [await gateway.post(CHAT, body_of(CHAT, policy)) for policy in POLICIES]
    assert [who(reply) for reply in replies] == ["none", "eyes", "eyes"] and not cloud.received


async def test_requests_at_once_each_keep_their_own_policy(gateway, local, cloud):
    local.answer = [lambda: asyncio.sleep(0.01), [CRASHED]]
    bodies = [body_of(CHAT, policy, f"{policy}-{n}@example.test") for n in range(20) for policy in POLICIES]
    await asyncio.gather(*(gateway.post(CHAT, body) for body in bodies))
    arrived = json.dumps([received.body for received in cloud.received])
    assert (len(cloud.received), *map(arrived.count, POLICIES)) == (40, 0, 20, 0)


@protocols
async def test_an_unknown_block_is_not_sent_redacted(serve, local, cloud, protocol):
    gateway, local.rating = await serve(cloud=protocol), rated(False)
    body = body_of(protocol, REDACTED)
    body.get("messages", body.get("input"))[0]["content"].append({"type": "future_block", "data": ADDRESS})
    assert (await gateway.post(protocol, body)).status == 400 and not cloud.received


async def test_a_conversation_moves_between_local_and_cloud_with_only_the_clouds_own_signatures(serve, local, cloud):
    gateway, history = await serve(cloud=MESSAGES), []
    local.answer, cloud.script = [[ReasoningDelta("local idea")], *said("a")], [[Thought("cloud idea"), "b"]]
    for turn, simple in enumerate((True, False, True, False)):
        local.rating = rated(simple)
        history.append({"role": "user", "content": f"turn {turn}"})
        reply = await gateway.post(MESSAGES, {"model": REDACTED, "max_tokens": 9, "messages": history})
        history.append({"role": "assistant", "content": reply.json["content"]})
    blocks = [block for turn in cloud.last["messages"] for block in turn["content"] if block["type"] == "thinking"]
    assert blocks == [{"type": "thinking", "thinking": "cloud idea", "signature": "sealed-by-the-cloud"}]


@pytest.mark.parametrize("made_under", POLICIES)
async def test_stored_history_goes_on_only_where_the_policy_is_as_strict(serve, local, cloud, made_under):
    gateway, order = await serve(cloud=RESPONSES), ["plain", ALLOWED, REDACTED, LOCAL_ONLY]
    stored = (await gateway.post(RESPONSES, body_of(RESPONSES, made_under, "private"))).json
    reference = {"type": "item_reference", "id": stored["output"][0]["id"]}
    for model in order:
        looser = order.index(model) < order.index(made_under) and made_under != ALLOWED
        for more in ({"previous_response_id": stored["id"]}, {"input": [reference, {"role": "user", "content": "Go"}]}):
            body = body_of(RESPONSES, model) | more
            asks = [(f"/v1/responses{path}", body) for path in ("", "/input_tokens", "/compact")[: 3 if looser else 1]]
            for path, sent in [*asks, ("/v1/decision", {"input_format": RESPONSES, "request": body})]:
                assert (await gateway.send("POST", path, json=sent)).status == (400 if looser else 200)
    assert bool(cloud.received) == (made_under == ALLOWED)


async def test_history_gets_stricter_and_pins_no_model(gateway, local, cloud):
    local.rating = rated(False)
    first = await gateway.post(RESPONSES, body_of(RESPONSES, ALLOWED, "tough"))
    local.rating, go_on = rated(True), {"previous_response_id": first.json["id"]}
    same, stricter = [await gateway.post(RESPONSES, body_of(RESPONSES, p, **go_on)) for p in (ALLOWED, LOCAL_ONLY)]
    back = await gateway.post(RESPONSES, body_of(RESPONSES, ALLOWED, previous_response_id=stricter.json["id"]))
    held = await gateway.post(RESPONSES, body_of(RESPONSES, ALLOWED, conversation="conv_1"))
    assert [who(reply) for reply in (first, same, stricter)] == ["strong", "local", "local"]
    assert (back.status, held.status, len(cloud.received)) == (400, 400, 1)


@protocols
@pytest.mark.parametrize("policy", [ALLOWED, REDACTED])
async def test_a_decision_shows_the_exact_request_and_sends_nothing(serve, local, cloud, protocol, policy):
    gateway = await serve(cloud=protocol, strong='system_prompt = "Ask lee@example.test"\nextra_body = { tier = 1 }')
    local.rating, body = rated(False), body_of(protocol, policy, f"Write to {ADDRESS}", tool=True, stream=True)
    shown = (await gateway.send("POST", "/v1/decision", json={"input_format": protocol, "request": body})).json
    assert (shown["selected"]["model"], shown["policy"], shown["refusal"], cloud.received) == (
        "strong",
        policy,
        None,
        [],
    )
    await gateway.post(protocol, body)
    redactions = {"email": 2} if policy == REDACTED else {}
    assert shown["cloud_request"] == {"target": "strong", "body": cloud.last, "redactions": redactions}


async def test_a_decision_explains_a_local_answer_a_refusal_and_a_compression(serve, local, cloud):
    gateway = await serve("compress = true", strong="context_window = 9000")

    async def decide(policy, words):
        question = {"input_format": CHAT, "request": body_of(CHAT, policy, words)}
        return (await gateway.send("POST", "/v1/decision", json=question)).json

    easy = await decide(REDACTED, ADDRESS)
    assert (easy["selected"]["model"], easy["fallbacks"][0]["model"]) == ("local", "strong")
    assert easy["cloud_request"]["redactions"] == {"email": 1}
    refused = await decide(LOCAL_ONLY, "word " * 9000)
    assert (refused["selected"], refused["cloud_request"], refused["refusal"]["status"]) == (None, None, 400)
    long = await decide(ALLOWED, "word " * 9000)
    assert "would compress" in long["rationale"] and not cloud.received and "answer" not in local.kinds


async def test_the_audit_log_tells_what_happened_and_holds_no_content(gateway, local, cloud, audit, tmp_path, capsys):
    local.answer = [[Failed(500, "CANARY-code", "CANARY-message")]]
    cloud.script = [[Call("c", "read", '{"path": "CANARY-R"}')], refusal(401, {"error": {"code": "CANARY-E"}})]
    body, headers = body_of(CHAT, REDACTED, f"CANARY-P {ADDRESS}", tool="CANARY-T"), {"x-session-id": "CANARY-S"}
    reply = await gateway.post(CHAT, body, headers)
    lines = audit()
    assert {(line.pop("v"), line.pop("id"), line.pop("ts")[-1]) for line in lines} == {
        (1, reply.headers["x-minicpm-audit-id"], "Z")
    }
    route = {"route": REDACTED, "policy": REDACTED}
    assert lines == [
        {"event": "decision", **route, "model": "local", "rationale": "local by simple: confidence 0.95"},
        {"event": "decision", **route, "model": "strong", "rationale": why(reply)},
        {
            "event": "cloud_call",
            **route,
            "target": "strong",
            "model": "strong",
            "purpose": "answer",
            "redactions": {"email": 1},
        },
        {"event": "cloud_result", "model": "strong", "status": 200, "prompt_tokens": 30, "completion_tokens": 12},
    ]
    await gateway.post(CHAT, body, headers)
    assert audit()[-1]["status"] == 401
    pages = [(await gateway.send("GET", path)).text for path in ("/metrics", "/v1/stats", "/v1/status")]
    everything = json.dumps([audit(), pages, capsys.readouterr()])
    assert not any(secret in everything for secret in ("CANARY", ADDRESS, KEY))
    assert (tmp_path / "audit.jsonl").stat().st_mode & 0o777 == 0o600


async def test_a_cloud_call_that_cannot_be_recorded_is_not_made(gateway, local, cloud, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(JsonLines, "append", full_disk)
    assert who(await gateway.post(CHAT, body_of(CHAT, ALLOWED))) == "local"
    local.answer = [[CRASHED]]
    assert (await gateway.post(CHAT, body_of(CHAT, ALLOWED))).status == 503 and not cloud.received


async def test_the_audit_log_stays_bounded(gateway, audit, tmp_path, monkeypatch):
    monkeypatch.setattr(audit_module, "MAX_BYTES", 1000)
    last = [await gateway.post(CHAT, body_of(CHAT, LOCAL_ONLY)) for _ in range(20)][-1]
    assert [path.stat().st_size < 1300 for path in tmp_path.glob("audit.jsonl*")] == [True, True]
    assert audit()[-1]["id"] == last.headers["x-minicpm-audit-id"]
