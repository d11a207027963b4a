"""What holds on every route: fallback, health, capabilities, sessions and the descriptive endpoints."""

import asyncio
import json

import pytest
from aiohttp import web

from minicpm_runtime.core.events import Failed, Finished, Prefill, TextDelta, Usage
from minicpm_runtime.gateway.config.file import Config, parse_config
from minicpm_runtime.gateway.routing.library import RequestContext, Router, read_request
from minicpm_runtime.gateway.session import MAX_SESSIONS, Session, SessionCache
from minicpm_runtime.gateway.target_pool import TargetPool
from support.gateway import (
    CHAT,
    FORMATS,
    MESSAGES,
    RESPONSES,
    ScriptedTarget,
    greeting,
    running_gateway,
    upstream_config,
)
from support.routing import (
    CAPABILITY,
    CLASSIFIER,
    IMAGE,
    STAGE,
    TIERS,
    composite,
    config_text,
    rating,
    system,
    tool_use,
    user,
    vote,
)
from support.upstreams import answer, broken_off, refusal

PASSTHROUGH = 'type = "passthrough"\ntarget = "weak"\n'
RANDOM = 'type = "random"\ntargets = ["weak", "strong", "third"]\n'
DONE = Finished("stop", Usage())
DIED = Failed(503, "device_lost", "gone")


def local_router(route, models):
    """A router whose targets are all workers."""
    config = parse_config(config_text(route).replace('llm_client = "mock"', 'llm_client = "runtime"'))
    return Router(config, TargetPool(config, dict.fromkeys(config.local_models) | models))


def refused(status, **error):
    return refusal(status, {"error": {"message": "no", **error}})


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("protocol", FORMATS)
async def test_noop_answers_without_a_call(serve, models, protocol, stream):
    site = await serve('type = "noop"')
    reply = await site.callers.post(protocol, greeting(protocol, "r", stream=stream))
    assert reply.status == 200 and '"OK"' in reply.text and not models.received
    assert reply.headers["x-model-router-selected-model"] == "r"


async def test_a_seeded_split_repeats_and_follows_its_weights(serve, models):
    first, second = [await (await serve(RANDOM + "weights = [3, 1, 0]\nseed = 7")).several(120) for _ in range(2)]
    assert first == second
    assert 75 < first.count("weak") < 105 and "third" not in first


async def test_a_zero_weight_is_no_fallback_and_the_last_error_is_returned(serve, models):
    site = await serve(RANDOM + "weights = [1, 1e-12, 0]")
    models.say(weak=500, strong=429)
    assert (await site.ask()).status == 429
    assert models.called == ["weak", "strong"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("failure", "falls_back"),
    [
        *((status, True) for status in (403, 408, 429, 500, 504)),
        (refused(400, code="content_policy_violation"), True),
        (refused(400, code="context_length_exceeded"), True),
        (refused(400, message="prompt is too long: 9 tokens > 8 maximum"), True),
        (refused(413, message="prompt is too long"), True),  # as Groq reports an overflow
        *((status, False) for status in (400, 401, 404, 413, 422)),
    ],
)
async def test_which_failures_fall_back(serve, models, failure, falls_back, stream):
    site = await serve(STAGE)
    models.say(weak=failure)
    reply = await site.ask(stream=stream)
    assert models.called == (["weak", "strong"] if falls_back else ["weak"])
    assert (reply.status == 200) is falls_back
    assert reply.headers["x-model-router-selected-model"] == models.called[-1]
    assert ("; weak " in site.why) is falls_back


async def test_a_passed_deadline_does_not_fall_back(serve, models):
    site = await serve(STAGE, client="timeout_ms = 200")
    models.say(weak=answer(["late"], delay=30))
    assert (await site.ask()).status == 504
    assert "strong" not in models.called


async def test_strong_falls_back_to_weak_with_weaks_own_prompt(serve, models):
    site = await serve(CAPABILITY, weak='system_prompt = "Small."', strong='system_prompt = "Big."')
    models.say(strong=503)
    assert await site.who([system("Mine."), user("hi")]) == "weak"
    assert "Big." not in json.dumps(models.last)
    assert json.dumps(models.last).index("Small.") < json.dumps(models.last).index("Mine.")


@pytest.mark.parametrize("ending", ["error", "eof"])
@pytest.mark.parametrize("protocol", FORMATS)
async def test_fallback_comes_before_the_first_output_and_never_after(serve, models, protocol, ending):
    site = await serve(STAGE)
    models.say(weak=(broken_off("", ending), broken_off("The fix is", ending)), strong="BIG")
    early = await site.callers.post(protocol, greeting(protocol, "r", stream=True))
    assert "BIG" in early.text and '"error":{' not in early.text
    start = {CHAT: '"role"', MESSAGES: "event: message_start", RESPONSES: "event: response.created"}[protocol]
    assert early.text.count(start) == 1
    late = await site.callers.post(protocol, greeting(protocol, "r", stream=True))
    assert "The " in late.text and '"error"' in late.text
    success = {CHAT: "[DONE]", MESSAGES: "message_stop", RESPONSES: "response.completed"}[protocol]
    assert "BIG" not in late.text and success not in late.text
    assert models.called == ["weak", "strong", "weak"]


@pytest.mark.parametrize(
    ("script", "stream", "expected"),
    [
        ([[Prefill(1, 2)], [Prefill(2, 2), DIED]], True, [TextDelta("strong"), DONE]),
        ([[TextDelta("a"), DIED]], True, [TextDelta("a"), DIED]),
        ([[TextDelta("a")], [DIED]], False, [TextDelta("strong"), DONE]),
        ([[TextDelta("a")], [TextDelta("b"), DONE]], False, [TextDelta("a"), TextDelta("b"), DONE]),
        ([], True, [TextDelta("strong"), DONE]),
    ],
)
async def test_only_output_that_someone_reads_commits_a_local_target(script, stream, expected):
    targets = {"weak": ScriptedTarget(script), "strong": ScriptedTarget([[TextDelta("strong"), DONE]])}
    reply = local_router(STAGE, targets).answer(read_request(greeting(CHAT, "r", stream=stream)))
    assert (reply.model, reply.rationale) == ("pending", "pending")
    assert [event async for batch in reply.events for event in batch] == expected


@pytest.mark.parametrize(
    ("route", "dead"), [(STAGE, "weak"), (CAPABILITY, "judge"), (CLASSIFIER + "escalation = {}", "weak")]
)
async def test_a_dead_target_is_skipped(serve, models, route, dead):
    site = await serve(route)
    models.say(**{dead: 503})
    assert await site.several(8) == ["strong"] * 8
    assert models.called.count(dead) == 3


async def test_when_all_are_dead_they_are_still_tried(serve, models):
    site = await serve(STAGE)
    models.say(weak=503, strong=503)
    for _ in range(4):
        await site.ask()
    models.say(strong="back")
    assert await site.who() == "strong"


@pytest.mark.parametrize("slow", ["judge", "strong"])
async def test_a_caller_who_leaves_stops_the_work_and_frees_the_session(serve, models, slow):
    site = await serve(CAPABILITY + 'classify_trigger = "user_turn"')
    models.say(**{slow: (answer(["late"], delay=30), "prompt")})
    asking = asyncio.create_task(site.ask(headers={"session-id": "s"}))
    while slow not in models.called:
        await asyncio.sleep(0.005)
    asking.cancel()
    await asyncio.wait_for(models.abandoned.wait(), 10)
    assert await site.who(headers={"session-id": "s"}) == "strong"
    assert "weak" not in models.called
    assert 'in_flight{algorithm="llm_task_classifier"} 0' in (await site.get("/metrics")).text


async def test_a_stored_response_continues_on_its_model_with_no_routing_or_fallback(serve, models):
    site = await serve(CAPABILITY)
    models.say(judge=(rating(1), rating(0)), weak=("one", "two", 503))
    first = await site.callers.post(RESPONSES, greeting(RESPONSES, "r"))
    again = greeting(RESPONSES, "r", previous_response_id=first.json["id"])
    assert [(await site.callers.post(RESPONSES, again)).status for _ in range(2)] == [200, 503]
    assert models.called == ["judge", "weak", "weak", "weak"]


async def test_one_key_cannot_steer_another_keys_session():
    targets = {name: ScriptedTarget([[DONE]]) for name in ("weak", "strong")}
    router = local_router(f'type = "plan_execute"\n{TIERS}', targets)

    async def who(key_id, messages):
        context = RequestContext(key_id=key_id, headers={"x-session-id": "s"})
        reply = router.answer(read_request({"model": "r", "messages": messages}), context)
        await anext(reply.events)
        return reply.model

    assert await who("a", [user("Go"), *tool_use("write")]) == "weak"
    assert [await who(key_id, [user("Go on")]) for key_id in ("a", "b")] == ["weak", "strong"]


async def test_a_stored_response_cannot_reach_a_target_outside_the_route():
    targets = {name: ScriptedTarget([[DONE]]) for name in ("weak", "strong")}
    reply = local_router(PASSTHROUGH, targets).answer(read_request(greeting(CHAT, "r")), pinned="strong")
    await anext(reply.events)
    assert reply.model == "weak" and not targets["strong"].requests


@pytest.mark.parametrize(
    ("key", "fields"),
    [
        ("tool_calling", {"tools": [{"type": "function", "function": {"name": "f"}}]}),
        ("reasoning", {"reasoning_effort": "low"}),
        ("vision", {"messages": [user([IMAGE])]}),
    ],
)
async def test_only_an_explicit_false_refuses_a_feature(serve, key, fields):
    refusing, silent = await serve(PASSTHROUGH + f"{key} = false"), await serve(PASSTHROUGH + "context_window = 1")
    reply = await refusing.ask(**fields)
    assert (reply.status, reply.json["error"]["code"]) == (400, "unsupported_capability")
    assert await refusing.who() == await silent.who(**fields) == "weak"


async def test_an_unknown_model_is_a_404_that_lists_the_models(serve):
    reply = await (await serve(PASSTHROUGH)).ask(model="gpt")
    assert (reply.status, reply.json["error"]["code"]) == (404, "model_not_found")
    assert reply.json["error"]["message"].endswith("the models are: r")


async def test_the_default_route_picks_by_content():
    config = Config().serving("text", "eyes")
    router = Router(config, TargetPool(config, {model: ScriptedTarget([[DONE]]) for model in config.local_models}))
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    in_result = user([{"type": "tool_result", "tool_use_id": "t", "content": [picture]}])
    chosen = []
    for model, message in [
        ("minicpm", user("hi")),
        ("minicpm", user([picture])),
        ("minicpm", in_result),
        ("eyes", user("hi")),
    ]:
        reply = router.answer(read_request(greeting(MESSAGES, model, messages=[message]), MESSAGES))
        await anext(reply.events)
        chosen.append(reply.model)
    assert chosen == ["text", "eyes", "eyes", "eyes"]


async def test_media_with_no_vision_model_gets_a_clear_error():
    local = ScriptedTarget([[DONE]])
    async with running_gateway(local=local) as callers:
        reply = await callers.post(CHAT, {"model": "minicpm", "messages": [user([IMAGE])], "stream": True})
        listed = (await callers.send("GET", "/v1/models")).json
    assert reply.status == 400 and "--vision-model" in reply.text and not local.requests
    assert (listed["model_pool"], listed["default_model"]) == (["local", "minicpm"], "minicpm")
    assert {(model["context_length"], model["max_model_len"]) for model in listed["data"]} == {(8192, 8192)}


@pytest.mark.parametrize(("keys", "window"), [("", 100), ("context_window = 5000", 5000)])
async def test_the_advertised_window_is_the_routes_or_the_smallest(serve, keys, window):
    site = await serve(STAGE + keys, weak="context_window = 100", strong="context_window = 900")
    (model,) = (await site.get("/v1/models")).json["data"]
    assert model["context_length"] == model["capabilities"]["context_window"] == window


async def test_tokens_are_counted_locally_with_no_judge(models):
    config = config_text(CAPABILITY, models.url).replace(
        '"strong"\nllm_client = "mock"', '"local"\nllm_client = "runtime"'
    )
    async with running_gateway(config, ScriptedTarget()) as callers:
        reply = await callers.send("POST", "/v1/messages/count_tokens", json=greeting(MESSAGES, "r"))
    assert reply.json == {"input_tokens": 42} and not models.received


async def test_tokens_are_counted_in_the_callers_own_protocol(models):
    async def counted(request, body):
        return web.json_response({"input_tokens": 7})

    models.script = [counted]
    route = f'[routes.r]\nid = "r"\ntype = "random"\ntargets = {list(FORMATS)}'
    async with running_gateway(upstream_config(models.url) + route) as callers:
        for protocol, path in [(MESSAGES, "/v1/messages/count_tokens"), (RESPONSES, "/v1/responses/input_tokens")]:
            assert (await callers.send("POST", path, json=greeting(protocol, "r"))).json["input_tokens"] == 7
            assert models.received[-1].path == path
        assert (await callers.send("POST", path, json=greeting(protocol, CHAT))).status == 400


async def test_a_decision_runs_the_judge_but_not_the_answer(serve, models):
    body = {"input_format": CHAT, "request": greeting(CHAT, "r")}
    site = await serve(CAPABILITY, weak="extra_body = { top_k = 5 }")
    models.say(judge=(rating(1), vote(False)))
    decision = (await site.callers.send("POST", "/v1/decision", json=body)).json
    client = {"format": "openai_chat", "base_url": f"{models.url}/v1"}
    assert decision["selected"] == {"target": "weak", "model": "weak", "llm_client": client, "extra_body": {"top_k": 5}}
    assert [target["target"] for target in decision["fallbacks"]] == ["strong"] and models.called == ["judge"]
    site = await serve(CLASSIFIER + "escalation = {}")
    decision = (await site.callers.send("POST", "/v1/decision", json=body)).json
    assert decision["response"]["choices"][0]["message"]["content"] == "from weak"


def codex(**fields):
    return {"x-codex-turn-metadata": json.dumps(fields)}


@pytest.mark.parametrize(
    ("headers", "delegated"),
    [
        ({}, False),
        ({"x-switchyard-is-subagent": "True"}, True),
        ({"x-claude-code-agent-id": "a"}, True),
        ({"x-claude-code-agent-id": "a", "x-switchyard-is-subagent": "false"}, False),
        ({"x-openai-subagent": "review"}, True),
        ({"x-openai-subagent": "compact", "x-switchyard-is-subagent": "true"}, False),
        (codex(subagent_kind="thread_spawn"), True),
        (codex(thread_source="subagent", parent_thread_id="p"), True),
        (codex(thread_source="subagent"), False),
        ({"x-codex-turn-metadata": "[not an object"}, False),
    ],
)
async def test_which_work_is_delegated(serve, headers, delegated):
    for route in (PASSTHROUGH, STAGE, composite()):
        site = await serve(route + 'subagents = { type = "passthrough", target = "third" }')
        assert await site.who(headers=headers) == ("third" if delegated else "weak")


def test_the_first_session_header_with_a_value_wins():
    names = ["x-switchyard-session-id", "x-claude-code-session-id", "x-nemo-relay-session-id", "x-session-id"]
    headers = {name: name for name in names} | codex(session_id="codex") | {"session-id": "session-id"}
    found = []
    for name in list(headers):
        found.append(Session(headers).id)
        headers[name] = " "
    assert found == [*names, "codex", "session-id"] and Session(headers).id is None


def test_a_sub_agent_needs_both_ids_for_affinity():
    child = {"x-switchyard-is-subagent": "1", "x-session-id": "s"}
    assert Session(child).key is None
    assert Session(child | {"thread-id": "a"}).key == ("s", "a")
    assert Session({"x-session-id": "s", "thread-id": "a"}).key == "s"


def test_the_session_cache_is_bounded_and_keeps_the_active_sessions():
    memory = SessionCache()
    memory.put("active", "kept", 0)
    for number in range(3 * MAX_SESSIONS):
        memory.put(f"session {number}", number, 0)
        assert memory.get("active", 0) == "kept"
    assert len(memory) == MAX_SESSIONS and memory.get("session 0", 0) is None
