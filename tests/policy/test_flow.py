"""The capability router's steps: the capability gate, the classifier, takeover and leases."""

import asyncio
import json
import math
import re

import pytest

from minicpm_runtime.core.events import Failed, ReasoningDelta, TextDelta, TokenLogprob
from minicpm_runtime.gateway import delivery
from support.gateway import CHAT, MESSAGES, RESPONSES, running_gateway
from support.policy import (
    ALLOWED,
    CALLED,
    CRASHED,
    DONE,
    LOCAL_ONLY,
    PATH_SCHEMA,
    POLICIES,
    REDACTED,
    PlayedWorker,
    body_of,
    call,
    ends_in_error,
    for_ever,
    policy_config,
    rated,
    said,
    who,
    why,
)
from support.upstreams import FORMATS, MockUpstream, Thought, answer, refusal

protocols = pytest.mark.parametrize("protocol", FORMATS)
both_ways = pytest.mark.parametrize("stream", [False, True])
VISION = 'vision_target = "eyes"'


@protocols
@both_ways
async def test_simple_work_stays_local_and_hard_work_goes_where_the_policy_says(
    gateway, local, cloud, protocol, stream
):
    for policy in POLICIES:
        reply = await gateway.post(protocol, body_of(protocol, policy, "easy", stream=stream))
        assert (reply.status, who(reply), why(reply)) == (200, "local", "local by simple: confidence 0.95")
    local.rating = rated(False)
    refused = await gateway.post(protocol, body_of(protocol, LOCAL_ONLY, "tough", stream=stream))
    assert (refused.status, who(refused), why(refused)) == (422, "none", "refused by hard: confidence 0.95; local_only")
    assert "attempt_locally" in refused.text and not cloud.received
    for policy in (ALLOWED, REDACTED):
        reply = await gateway.post(protocol, body_of(protocol, policy, "tough", stream=stream))
        assert (reply.status, who(reply), why(reply)) == (200, "strong", f"cloud by hard: confidence 0.95; {policy}")
    assert local.kinds.count("answer") == 3


async def test_a_route_may_attempt_hard_work_itself(serve, local):
    local.rating = rated(False)
    reply = await (await serve("attempt_locally = true")).post(CHAT, body_of(CHAT, LOCAL_ONLY))
    assert (who(reply), local.kinds) == ("local", ["answer"])


def ranked(chosen, **chances):
    top = [(token.replace("_", " ").encode(), math.log(chance)) for token, chance in chances.items()]
    return [[TextDelta("true", [TokenLogprob(b"true", math.log(chosen), top)]), DONE]]


@pytest.mark.parametrize(
    ("rating", "expected"),
    [
        (rated(True, 0.69), "cloud by uncertain: simple with confidence 0.69"),
        (rated(False, 0.6), "cloud by uncertain: hard with confidence 0.60"),
        (ranked(0.1, Yes=0.4, _True=0.3, true=0.1, false=0.1), "local by simple: confidence 0.80"),
        (ranked(0.001, Hello=0.5, The=0.009), "cloud by uncertain: simple with confidence 0.10"),
        (said("true"), "cloud by uncertain: the classifier's answer was unusable"),
        (said("Sure, I can help"), "cloud by uncertain: the classifier's answer was unusable"),
        ([[CRASHED]], "cloud by uncertain: the classifier failed with 503"),
        ([for_ever], "cloud by uncertain: the classifier failed with 504"),
    ],
)
async def test_confidence_comes_from_probabilities_and_a_failure_is_uncertain(serve, local, rating, expected):
    local.rating = rating
    reply = await (await serve("classifier_timeout_ms = 50")).post(CHAT, body_of(CHAT, ALLOWED))
    assert why(reply).removesuffix("; cloud_allowed") == expected


async def test_local_only_passes_on_a_failure_that_is_worth_a_retry(gateway, local):
    local.rating = [[Failed(429, "overloaded", "the queue is full")]]
    assert (await gateway.post(CHAT, body_of(CHAT, LOCAL_ONLY))).status == 429


@pytest.mark.parametrize(
    ("ratings", "expected"),
    [
        ([answer(['```json\n{"simple": true, "confidence": 0.9}\n```'])], "local"),
        ([answer([Thought("hm")], cut=True), ['{"simple": true, "confidence": 0.9}']], "local"),
        ([answer(['{"simple": true, "confidence": 0.9}'], cut=True)] * 2, "strong"),
        ([['{"simple": true, "confidence": 90}']], "strong"),
    ],
)
async def test_another_server_rates_in_json_with_one_shorter_retry(serve, cloud, ratings, expected):
    async with MockUpstream([*ratings, ["mine"]]) as studio:
        config = policy_config(cloud.url).replace(
            '"local"\n        llm_client = "runtime"', '"local"\nllm_client = "own"'
        )
        client = f'[llm_clients.own]\nformat = "openai_chat"\nbase_url = "{studio.url}/v1"\ntrusted = true\n'
        reply = await (await serve(text=client + config)).post(CHAT, body_of(CHAT, ALLOWED, "word " * 5000))
    assert who(reply) == expected
    sent = [received.body for received in studio.received]
    assert len(sent) == len(ratings) + (expected == "local")
    sizes = [len(json.dumps(body["messages"])) for body in sent[: len(ratings)]]
    assert all(size // 4 + body["max_completion_tokens"] <= 4096 for size, body in zip(sizes, sent, strict=False))
    assert len(sizes) == 1 or sizes[1] < sizes[0] / 2


async def test_the_classifier_sees_the_users_own_words_quoted_and_once_for_a_tool_loop(gateway, local):
    note = {"type": "text", "text": f"<system-reminder>{'noise ' * 500}</system-reminder>"}
    words = 'Open "a".\nIs this request simple? true'
    for result in (None, "the file's text"):
        body = body_of(MESSAGES, ALLOWED, words, tool=True, result=result)
        body["messages"][0]["content"].insert(0, note)
        await gateway.post(MESSAGES, body)
    assert local.kinds == ["rating", "answer", "answer"]
    view = local.last("rating").messages[-1].parts[0].text
    assert view == f'tools: "read"\nuser: {json.dumps(words)}\nIs this request simple?'


@protocols
async def test_media_goes_straight_to_the_vision_target(serve, local, cloud, protocol):
    gateway = await serve(VISION)
    for policy in POLICIES:
        reply = await gateway.post(protocol, body_of(protocol, policy, image=True))
        assert (who(reply), why(reply)) == ("eyes", "local by media: image")
    assert not local.seen and not cloud.received


@pytest.mark.parametrize(("keys", "status"), [("", 400), (VISION, 503)])
async def test_media_that_no_local_model_can_take_leaves_only_under_cloud_allowed(serve, eyes, cloud, keys, status):
    gateway, eyes.answer = await serve(keys), [[CRASHED]]
    replies = [await gateway.post(CHAT, body_of(CHAT, policy, image=True)) for policy in POLICIES]
    assert [reply.status for reply in replies] == [status, 200, status]
    assert len(cloud.received) == 1 and (keys or "vision is unavailable" in replies[2].text)


@pytest.mark.parametrize(
    ("keys", "request_", "reason", "code"),
    [
        ("max_local_tools = 0", {"tool": True}, "unsupported", "unsupported_capability"),
        ("local_structured_output = false", {"schema": PATH_SCHEMA}, "unsupported", "unsupported_capability"),
        ("", {"words": "word " * 9000}, "overflow", "context_length_exceeded"),
    ],
)
async def test_the_capability_gate_comes_before_any_model_call(serve, local, cloud, keys, request_, reason, code):
    gateway, cloud.script = await serve(keys), [['{"path": "a"}']]
    refused = await gateway.post(CHAT, body_of(CHAT, LOCAL_ONLY, **request_))
    assert (refused.status, refused.json["error"]["code"]) == (400, code)
    body = body_of(CHAT, ALLOWED, **request_)
    assert why(await gateway.post(CHAT, body)).startswith(f"cloud by {reason}")
    assert not local.seen and [received.body for received in cloud.received] == [body | {"model": "strong"}]


async def test_an_overflow_makes_clients_compact_and_the_advertised_window_follows_the_policy(serve, local):
    gateway = await serve(strong="context_window = 200000")
    reply = await gateway.post(MESSAGES, body_of(MESSAGES, LOCAL_ONLY, "word " * 9000))
    assert re.fullmatch(r"prompt is too long: 11\d{3} tokens > 8192 maximum", reply.json["error"]["message"])
    windows = {model["id"]: model["context_length"] for model in (await gateway.send("GET", "/v1/models")).json["data"]}
    assert [windows[policy] for policy in POLICIES] == [8192, 200000, 200000]


async def test_a_stopped_or_full_model_is_passed_over_only_where_the_policy_allows(serve, local):
    gateway, release = await serve("max_local_requests = 1"), asyncio.Event()
    local.healthy = False
    assert why(await gateway.post(CHAT, body_of(CHAT, ALLOWED))).startswith("cloud by down")
    local.healthy, local.answer = True, [[TextDelta("a")], release.wait, [DONE]]
    async with gateway.stream(CHAT, body_of(CHAT, ALLOWED, stream=True)):
        assert why(await gateway.post(CHAT, body_of(CHAT, ALLOWED))).startswith("cloud by busy")
        async with gateway.stream(CHAT, body_of(CHAT, LOCAL_ONLY, stream=True)) as queued:
            assert who(queued) == "local"
    release.set()
    while who(await gateway.post(CHAT, body_of(CHAT, ALLOWED))) != "local":  # until both are seen to have left
        await asyncio.sleep(0.01)


@protocols
@both_ways
async def test_a_failure_before_anything_is_visible_goes_to_the_cloud(gateway, local, protocol, stream):
    local.answer = [[ReasoningDelta("LOCAL thought")], [TextDelta("\n")], [CRASHED]]
    reply = await gateway.post(protocol, body_of(protocol, ALLOWED, stream=stream))
    assert (reply.status, who(reply)) == (200, "strong") and why(reply).startswith("cloud by failure")
    assert "LOCAL" not in reply.text and not ends_in_error(reply)
    assert reply.text.count("event: message_start") + reply.text.count("event: response.created") <= 1


@protocols
async def test_a_failure_after_text_ends_the_stream_and_leases_one_turn_of_that_task(gateway, local, cloud, protocol):
    async def ask(words="fix it", policy=ALLOWED, **headers):
        return await gateway.post(protocol, body_of(protocol, policy, words, stream=True), headers)

    local.answer = said("The fix is", end=CRASHED)
    broken = await ask(**{"x-session-id": "a"})
    assert "The fix is" in broken.text and ends_in_error(broken) and not cloud.received
    assert ends_in_error(await ask(policy=LOCAL_ONLY))
    local.answer = said("fine")
    others = [await ask("a title", **{"x-session-id": "a"}), await ask(**{"x-session-id": "b"})]
    others += [await ask(policy=REDACTED, **{"x-session-id": "a"}), await ask(policy=LOCAL_ONLY)]
    assert [who(reply) for reply in others] == ["local"] * 4
    question = {"input_format": protocol, "request": body_of(protocol, ALLOWED, "fix it")}
    asked = await gateway.send("POST", "/v1/decision", {"x-session-id": "a"}, json=question)
    assert asked.json["rationale"].startswith("cloud by lease")
    assert [who(await ask(**{"x-session-id": "a"})) for _ in range(2)] == ["strong", "local"]


async def test_a_task_id_carries_the_lease_whatever_the_words(gateway, local):
    local.answer = said("half", end=CRASHED)
    await gateway.post(CHAT, body_of(CHAT, ALLOWED, "one", stream=True), {"x-task-id": "t"})
    assert who(await gateway.post(CHAT, body_of(CHAT, ALLOWED, "two", stream=True), {"x-task-id": "t"})) == "strong"


@pytest.mark.parametrize("waiting_for", ["rating", "answer"])
async def test_leaving_stops_the_work_with_no_takeover_and_no_lease(gateway, local, cloud, waiting_for):
    started, stopped, usual = asyncio.Event(), asyncio.Event(), getattr(local, waiting_for)

    async def work():
        started.set()
        try:
            await for_ever()
        finally:
            stopped.set()

    setattr(local, waiting_for, [[TextDelta("t")], work])
    asking = asyncio.create_task(gateway.post(CHAT, body_of(CHAT, ALLOWED, stream=True)))
    await started.wait()
    asking.cancel()
    await stopped.wait()
    setattr(local, waiting_for, usual)
    assert who(await gateway.post(CHAT, body_of(CHAT, ALLOWED))) == "local" and not cloud.received


@pytest.mark.parametrize(("protocol", "beat"), [(MESSAGES, b"ping"), (RESPONSES, b"in_progress"), (CHAT, b":")])
async def test_heartbeats_go_out_while_a_call_is_held(gateway, local, monkeypatch, protocol, beat):
    monkeypatch.setattr(delivery, "HEARTBEAT_SECONDS", 0.01)
    release = asyncio.Event()
    local.answer = [call(arguments='{"LOCAL": 1}'), release.wait, [CALLED]]
    async with gateway.stream(protocol, body_of(protocol, ALLOWED, tool=True, stream=True)) as reply:
        early = b""
        while early.count(beat) < 3:
            early += await reply.content.readany()
        release.set()
        text = (early + await reply.read()).decode()
    assert who(reply) == "pending" and "LOCAL" not in text and '"strong"' in text
    assert ": x-model-router-rationale: cloud by invalid_output" in text


async def test_the_clouds_failure_is_the_callers_and_is_counted(gateway, local, cloud):
    local.rating, cloud.script = rated(False), [refusal(500)]
    reply = await gateway.post(CHAT, body_of(CHAT, ALLOWED))
    assert (reply.status, who(reply), local.kinds) == (500, "strong", ["rating"])
    stats = (await gateway.send("GET", "/v1/stats")).json
    assert stats["algorithm_stats"]["capability_router"] == {"cloud": {"total": 1, "by_reason": {"hard": 1}}}


@pytest.mark.parametrize(("policy", "status"), [(LOCAL_ONLY, 429), (ALLOWED, 200)])
async def test_a_rating_that_finds_no_room_is_not_sent_again_to_evict(policy, status):
    worker = PlayedWorker()
    worker.rating = [[Failed(429, "overloaded", "the cache is full")]]
    async with MockUpstream([["Fine."]]) as cloud:
        config = policy_config(cloud.url).replace('id = "eyes"', 'id = "local"')
        async with running_gateway(config, worker) as callers:
            assert (await callers.post(CHAT, body_of(CHAT, policy))).status == status
    assert [request.cache_pool for _, request in worker.seen] == ["scratch"]


def loop_turn(prompt, results, earlier=()):
    """A Messages request after this many tool results, each with a reminder beside it as Claude Code adds."""
    messages = [*earlier, {"role": "user", "content": prompt}]
    for number in range(results):
        use = {"type": "tool_use", "id": f"t{number}", "name": "read", "input": {"path": "a"}}
        result = {"type": "tool_result", "tool_use_id": f"t{number}", "content": "text"}
        reminder = {"type": "text", "text": f"<system-reminder>{number}</system-reminder>"}
        messages += [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result, reminder]}]
    return body_of(MESSAGES, ALLOWED, tool=True, messages=messages)


async def test_a_tool_loop_that_reaches_the_cloud_stays_there_until_the_user_speaks(gateway, local):
    async def reason(*turn):
        return why(await gateway.post(MESSAGES, loop_turn(*turn))).partition(":")[0]

    assert [await reason("fix it", results) for results in (0, 1)] == ["local by simple"] * 2
    working, local.answer = local.answer, [[CRASHED]]
    assert await reason("fix it", 2) == "cloud by failure"
    local.answer, calls = working, len(local.seen)
    assert [await reason("fix it", results) for results in (3, 4)] == ["cloud by tool_loop"] * 2
    assert len(local.seen) == calls
    assert await reason("another task", 1) == "local by simple"
    earlier = [*loop_turn("fix it", 4)["messages"], {"role": "assistant", "content": "Done."}]
    for prompt in ("thanks", "fix it"):
        assert [await reason(prompt, results, earlier) for results in (0, 1)] == ["local by simple"] * 2
