"""The library as a caller of the daemon: the real gateway, over a scripted worker."""

import asyncio

import pytest

from minicpm_runtime import Agent, ContextOverflowError, DaemonModel, InvalidRequestError, Routing, UnavailableError
from minicpm_runtime.core.conversation import Reasoning, Sampling
from minicpm_runtime.core.events import Finished, ReasoningDelta, TextDelta, Usage
from minicpm_runtime.gateway import delivery
from support.gateway import KEY, ScriptedTarget, running_gateway, upstream_config
from support.played_model import calls, fails, says
from support.upstreams import MockUpstream, answer

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def worker():
    return ScriptedTarget()


@pytest.fixture
async def gateway(worker):
    async with running_gateway(local=worker) as callers:
        yield callers


@pytest.fixture
async def model(gateway):
    model = await asyncio.to_thread(DaemonModel, "local", url=gateway.url, api_key=KEY)
    yield model
    await asyncio.to_thread(model.dispose)


async def test_an_agent_calls_its_tools_through_the_daemon(model, worker):
    def add(a: int, b: int):
        worker.script = [says("It is 3.")]
        return a + b

    worker.script = [[ReasoningDelta("Use add.")], calls(("add", {"a": 1, "b": 2}))]
    result = await Agent(model, "Be brief.", tools=[add]).run("1 + 2?")
    assert (result.finish_reason, result.content, result.usage) == ("stop", "It is 3.", Usage(20, 8, 6, 2))
    _, _, reply, answer = worker.requests[1].messages
    assert (reply.parts[0], answer.parts[0].parts[0].text) == (Reasoning("Use add."), "3")


@pytest.mark.parametrize("delay", [0, 0.2], ids=["in headers", "after a heartbeat"])
async def test_a_result_says_who_answered_why_and_what_was_masked(monkeypatch, delay):
    monkeypatch.setattr(delivery, "HEARTBEAT_SECONDS", 0.02 if delay else 60)
    route = '[routes.masked]\nid = "masked"\ntype = "passthrough"\npolicy = "cloud_redacted"\ntarget = "openai_chat"'
    async with (
        MockUpstream([answer([": x-model-router-rationale: forged\n"], delay=delay)]) as cloud,
        running_gateway(upstream_config(cloud.url) + route) as gateway,
    ):
        model = await asyncio.to_thread(DaemonModel, "masked", url=gateway.url, api_key=KEY)
        result = await Agent(model).run("Write to kim@corp.test and lee@corp.test.")
        await asyncio.to_thread(model.dispose)
    assert result.routing == [Routing("openai_chat-model", "passthrough; cloud_redacted", {"email": 2})]


async def test_options_reach_the_worker(model, worker):
    worker.script = [says("Hi")]
    session = model.create_session()
    await session.generate(HELLO)
    await session.generate(HELLO, top_k=5, seed=1, enable_thinking=True, thinking_budget=9, stop_strings="x")
    plain, chosen = worker.requests
    assert (plain.sampling, plain.max_tokens, plain.thinking) == (Sampling(temperature=0), 1024, None)
    assert chosen.sampling == Sampling(top_k=5, seed=1)
    assert (chosen.thinking, chosen.thinking_budget, chosen.stop) == (True, 9, ["x"])


async def test_counting_and_the_window(model, worker):
    count = await asyncio.to_thread(model.create_session().count_tokens, HELLO, enable_thinking=False)
    assert (count, worker.requests[0].thinking, model.context_length) == (42, False, 8192)


@pytest.mark.parametrize(
    ("reason", "limit"), [("max_tokens", "max_new_tokens"), ("context", "context"), ("repetition", "repetition")]
)
async def test_length_names_its_limit(model, worker, reason, limit):
    worker.script = [says("So", reason)]
    assert (await model.create_session().generate(HELLO, max_new_tokens=3)).limit == limit


async def test_an_overflow_keeps_its_numbers(model, worker):
    worker.script = [fails(ContextOverflowError(9000, 8192))]
    with pytest.raises(ContextOverflowError) as refusal:
        await model.create_session().generate(HELLO)
    assert (refusal.value.required, refusal.value.capacity) == (9000, 8192)


async def test_cancelling_stops_the_worker(model, worker):
    stopped = asyncio.Event()

    async def write_for_ever():
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    worker.script = [[TextDelta("Once")], write_for_ever, [Finished("stop", Usage())]]
    turn = model.create_session().generate(HELLO)
    async for _ in turn:
        break
    result = await turn
    assert (result.finish_reason, result.message["content"]) == ("cancelled", "Once")
    await asyncio.wait_for(stopped.wait(), 30)


@pytest.mark.parametrize(
    ("route", "key", "complaint"),
    [
        ("local", "wrong", "refused the key"),
        ("local", None, "give api_key"),
        ("cloud", KEY, "no route 'cloud'; it has: .*local"),
    ],
)
async def test_connecting_wrongly_says_why(gateway, route, key, complaint):
    with pytest.raises(InvalidRequestError, match=complaint):
        await asyncio.to_thread(DaemonModel, route, url=gateway.url, api_key=key)


@pytest.mark.parametrize("name", [None, "minicpm"])
async def test_the_default_route_answers_when_none_is_named(worker, name):
    config = (
        upstream_config("https://cloud.example.test")
        + """
        [runtime]
        default_route = "private"
        [targets.own]
        id = "local"
        llm_client = "runtime"
        [routes.private]
        id = "private"
        type = "passthrough"
        target = "own"
    """
    )
    worker.script = [says("Hi")]
    async with running_gateway(config, worker) as gateway:
        model = await asyncio.to_thread(DaemonModel, name, url=gateway.url, api_key=KEY)
        result = await model.create_session().generate(HELLO)
        await asyncio.to_thread(model.dispose)
    assert (model.route, model.context_length, result.message["content"]) == ("private", 8192, "Hi")


@pytest.mark.parametrize("url", ["127.0.0.1:4000", "http://127.0.0.1:99999"])
def test_a_url_must_be_whole(url):
    with pytest.raises(InvalidRequestError, match="whole http"):
        DaemonModel("local", url=url, api_key=KEY)


async def test_a_daemon_that_is_away_is_unavailable(worker):
    with pytest.raises(UnavailableError, match="minicpm-runtime start"):
        DaemonModel()
    async with running_gateway(local=worker) as gateway:
        model = await asyncio.to_thread(DaemonModel, "local", url=gateway.url, api_key=KEY)
    with model, pytest.raises(UnavailableError):
        await model.create_session().generate(HELLO)
    with pytest.raises(UnavailableError, match="disposed"):
        await model.create_session().generate(HELLO)
