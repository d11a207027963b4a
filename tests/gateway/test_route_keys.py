"""The default route, and what a route key opens."""

import pytest

from minicpm_runtime.core.errors import ConfigError
from minicpm_runtime.gateway.config.file import parse_config
from minicpm_runtime.gateway.keys import KeyStore
from support.gateway import CHAT, KEY, MESSAGES, RESPONSES, Callers, greeting, running_gateway, upstream_config
from support.policy import REDACTED, PlayedWorker, policy_config, rated
from support.upstreams import MockUpstream


def config(url="http://127.0.0.1:1", runtime="", **routes):
    """Each route is named with its target: `here`, `cloud`, `own` (a trusted server), or a policy."""
    text = f"""
        [runtime]
        {runtime}
        [llm_clients]
        cloud = {{format = "openai_chat", base_url = "{url}/v1", forward_auth = true}}
        own = {{format = "openai_chat", base_url = "{url}/v1", trusted = true}}
        [targets]
        here = {{id = "local", llm_client = "runtime"}}
        cloud = {{id = "strong", llm_client = "cloud"}}
        own = {{id = "mine", llm_client = "own"}}
        [routes]
    """
    for name, kind in routes.items():
        keys = f'type = "passthrough", target = "{kind}"'
        if kind.startswith("cloud_"):
            keys = f'type = "capability_router", policy = "{kind}", text_target = "here", strong_target = "cloud"'
        if kind == "judged":
            keys = 'type = "llm_classifier", classifier_target = "cloud", strong_target = "own", weak_target = "here"'
            keys += ", base_threshold = 0.5"
        text += f'{name} = {{id = "{name}", {keys}}}\n'
    return text


@pytest.mark.parametrize(
    ("routes", "runtime", "default"),
    [
        ({"a": "cloud_allowed", "b": "cloud_redacted"}, "", "b"),
        ({"a": "cloud", "b": "cloud_redacted", "z": "own", "c": "here"}, "", "z"),
        ({"z": "cloud", "a": "cloud_allowed"}, "", "z"),
        ({"a": "judged", "b": "cloud_redacted"}, "", "b"),
        ({"a": "here", "minicpm": "cloud"}, "", "minicpm"),
        ({"a": "here", "b": "cloud"}, 'default_route = "b"', "b"),
    ],
)
def test_the_default_route(routes, runtime, default):
    parsed = parse_config(config(runtime=runtime, **routes)).serving(None)
    assert parsed.default_route == parsed.find_route("minicpm").id == default


def test_the_default_route_must_exist_and_overrides_the_built_in_one():
    with pytest.raises(ConfigError, match=r'default_route.*did you mean "agent"'):
        parse_config(config(runtime='default_route = "agnet"', agent="here")).serving(None)
    assert (
        parse_config(config(runtime='default_route = "b"', b="cloud")).serving("tiny").find_route("minicpm").id == "b"
    )


ROUTES = {"plain": "cloud", "sibling": "cloud", "masked": "cloud_redacted", "inside": "here"}


@pytest.fixture
async def gateway(upstream, local, tmp_path):
    async with running_gateway(config(upstream.url, **ROUTES), others={"local": local}, home=tmp_path) as gateway:
        gateway.keys = KeyStore(tmp_path)
        yield gateway


def holder(gateway, route, policy, name="agent"):
    key = gateway.keys.issue(route, policy, name)
    return Callers(gateway.url, gateway.session, gateway.keys.secret(key))


async def opened(caller):
    return [model["id"] for model in (await caller.send("GET", "/v1/models")).json["data"]]


async def test_a_key_opens_its_route_and_stricter_ones_on_every_endpoint(gateway, upstream):
    assert await opened(holder(gateway, "plain", "cloud_allowed")) == ["inside", "plain", "masked"]
    agent = holder(gateway, "masked", "cloud_redacted")
    assert await opened(agent) == ["inside", "masked"]
    for model, status in (("inside", 200), ("minicpm", 200), ("plain", 403), ("unknown", 404)):
        for path, body in [
            ("/v1/chat/completions", greeting(CHAT, model)),
            ("/v1/completions", {"model": model, "prompt": ["a", "b"]}),
            *([("/tokenize", {"model": model, "prompt": "a"})] if status != 200 else []),
            ("/v1/messages", greeting(MESSAGES, model)),
            ("/v1/messages/count_tokens", greeting(MESSAGES, model)),
            ("/v1/responses", greeting(RESPONSES, model)),
            ("/v1/responses/input_tokens", greeting(RESPONSES, model)),
            ("/v1/decision", {"input_format": CHAT, "request": greeting(CHAT, model)}),
            *([("/v1/responses/compact", greeting(RESPONSES, model))] if status != 200 else []),
        ]:
            reply = await agent.send("POST", path, json=body)
            assert reply.status == status and "sibling" not in reply.text, path
        assert (await agent.send("GET", f"/v1/models/{model}")).status == status
    both = await agent.post(CHAT, greeting(CHAT, "plain"), {"authorization": f"Bearer {KEY}"})
    assert both.status == 403 and not upstream.received


async def test_a_key_reads_no_other_callers_data(gateway):
    first, second = (holder(gateway, "inside", "local_only", name) for name in ("first", "second"))
    stored = (await first.post(RESPONSES, greeting(RESPONSES, "inside"))).json
    for stranger in (second, gateway):
        for method in ("GET", "DELETE"):
            assert (await stranger.send(method, f"/v1/responses/{stored['id']}")).status == 404
        for more in ({"previous_response_id": stored["id"]}, {"input": [{"id": stored["output"][0]["id"]}]}):
            assert (await stranger.post(RESPONSES, greeting(RESPONSES, "inside") | more)).status == 400
    assert (await first.send("GET", f"/v1/responses/{stored['id']}")).status == 200
    rows = [len((await each.send("GET", "/v1/activity")).json["requests"]) for each in (first, second, gateway)]
    assert rows == [1, 0, 1]
    for path in ("/v1/stats", "/metrics", "/v1/routing/session-stats?session_id=a", "/v1/stats/reset", "/v1/erase"):
        assert (await first.send("POST" if path.endswith(("reset", "erase")) else "GET", path)).status == 403


async def test_the_fallback_client_and_others_upstream_conversations_are_closed(upstream, tmp_path):
    async with running_gateway(f'fallback_client = "{CHAT}"' + upstream_config(upstream.url), home=tmp_path) as gateway:
        gateway.keys = KeyStore(tmp_path)
        agent, body = holder(gateway, RESPONSES, "cloud_allowed"), greeting(RESPONSES, RESPONSES, conversation="c1")
        assert (await gateway.post(RESPONSES, body)).status == 200
        assert (await agent.post(RESPONSES, body)).status == 400
        assert (await agent.send("POST", "/v1/moderations", json={})).status == 403
        assert (await agent.send("POST", "/v1/embeddings", json={"model": "theirs", "input": "x"})).status == 404
    assert len(upstream.received) == 1


async def test_a_route_key_never_goes_upstream(gateway, upstream):
    agent = holder(gateway, "plain", "cloud_allowed")
    for caller in (agent, gateway):
        headers = {"authorization": f"Bearer {agent.key}", "x-request-id": agent.key}
        assert (await caller.post(CHAT, greeting(CHAT, "plain"), headers)).status == 200
        assert agent.key not in str(upstream.received[-1].headers)


async def test_a_route_key_in_a_prompt_is_masked(tmp_path):
    local = PlayedWorker()
    local.rating = rated(False)
    async with (
        MockUpstream([["ok"]]) as cloud,
        running_gateway(policy_config(cloud.url), local, {"eyes": PlayedWorker()}, home=tmp_path) as gateway,
    ):
        gateway.keys = KeyStore(tmp_path)
        agent = holder(gateway, REDACTED, "cloud_redacted")
        assert (await agent.post(CHAT, greeting(CHAT, REDACTED, f"It printed {agent.key} and stopped"))).status == 200
    assert "It printed" in str(cloud.last) and agent.key[-20:] not in str(cloud.last)


@pytest.mark.parametrize(
    ("issued", "routes", "expected"),
    [
        ("cloud_redacted", {"agent": "cloud", "inside": "here"}, ["inside"]),  # loosened
        ("cloud_redacted", {"renamed": "cloud_redacted", "inside": "here"}, ["inside"]),
        ("cloud_allowed", {"agent": "here", "masked": "cloud_redacted"}, ["agent"]),  # tightened
        ("local_only", {"agent": "cloud"}, []),
    ],
)
async def test_a_reload_never_widens_a_key(gateway, upstream, issued, routes, expected):
    agent = holder(gateway, "agent", issued)
    gateway.gateway.reload(parse_config(config(upstream.url, **routes)))
    assert await opened(agent) == expected
    reply = await agent.post(CHAT, greeting(CHAT, "agent"))
    assert reply.status == (200 if "agent" in expected else 403) and not upstream.received


async def test_history_does_not_follow_a_route_that_a_reload_points_at_the_cloud(gateway, upstream):
    stored = (await gateway.post(RESPONSES, greeting(RESPONSES, "inside"))).json
    gateway.gateway.reload(parse_config(config(upstream.url, inside="cloud")))
    continued = await gateway.post(RESPONSES, greeting(RESPONSES, "inside", previous_response_id=stored["id"]))
    assert continued.status == 400
    for declared in ("local_only", "nonsense"):
        reply = await gateway.post(CHAT, greeting(CHAT, "inside"), {"x-minicpm-history-policy": declared})
        assert reply.status == 400
    assert not upstream.received
