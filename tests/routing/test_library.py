"""Routing with no daemon."""

import pytest

from minicpm_runtime.core.errors import ConfigError, InvalidRequestError
from minicpm_runtime.gateway.routing.library import (
    Decider,
    collect,
    open_router,
    parse_config,
    read_reply,
    read_request,
    write_request,
)
from support.gateway import FORMATS, check_request, greeting
from support.routing import ADVISOR, CAPABILITY, STAGE, config_text, rating, system, user
from support.upstreams import REPLIES, Call

REQUEST = read_request({"model": "r", "messages": [user("hi")]})


def test_the_host_makes_the_judges_call_and_gets_each_attempt_prepared():
    config = parse_config(config_text(CAPABILITY, strong='system_prompt = "Big."\nextra_body = { seed = 1 }'))
    plan = Decider(config).decide(REQUEST, lambda target, request: rating(0) if target.id == "judge" else 1 / 0)
    first, second = (write_request(*attempt) for attempt in plan.attempts)
    assert first == {"model": "strong", "seed": 1, "messages": [system("Big."), user("hi")]}
    assert second == {"model": "weak", "messages": [user("hi")]}
    assert plan.rationale == "strong: SUP-1, p_solve 0 below 0.5" and plan.reply is None


def test_a_written_request_has_the_targets_effort_and_a_read_one_its_whole_history():
    config = parse_config(config_text(STAGE, weak='reasoning_effort = "low"'))
    assert write_request(*Decider(config).decide(REQUEST).attempts[0])["reasoning_effort"] == "low"
    with pytest.raises(InvalidRequestError, match="previous_response_id"):
        read_request({"model": "r", "input": "Which word?", "previous_response_id": "resp_1"}, "openai_responses")


def test_a_host_call_that_raises_is_a_failed_judge():
    plan = Decider(parse_config(config_text(CAPABILITY))).decide(REQUEST, lambda target, request: 1 / 0)
    assert plan.rationale == "strong: the judge failed"


def test_only_a_route_that_consults_needs_a_call():
    assert Decider(parse_config(config_text(STAGE))).decide(REQUEST).attempts[0][0].id == "weak"
    with pytest.raises(TypeError, match="pass `call`"):
        Decider(parse_config(config_text(CAPABILITY))).decide(REQUEST)


@pytest.mark.parametrize("protocol", FORMATS)
def test_a_buffered_answer_comes_back_as_the_plans_reply(protocol):
    def call(target, request):
        check_request(protocol, write_request(target, request, protocol))
        return read_reply(REPLIES[protocol]([Call("c", "read", "{}")])[0], request, protocol)

    plan = Decider(parse_config(config_text(ADVISOR))).decide(read_request(greeting(protocol, "r"), protocol), call)
    assert [call.name for call in collect(plan.reply.events).calls] == ["read"]


async def test_our_client_makes_the_calls_with_fallback(models):
    models.say(judge=rating(1), weak=503)
    async with open_router(parse_config(config_text(CAPABILITY, models.url))) as router:
        answer = router.answer(REQUEST)
        reply = collect([event async for batch in answer.events for event in batch])
    assert (answer.model, reply.text, models.called) == ("strong", "from strong", ["judge", "weak", "strong"])


async def test_a_local_target_must_be_supplied():
    with pytest.raises(ConfigError, match=r"targets\.t"):
        async with open_router(parse_config('[targets.t]\nid = "small"\nllm_client = "runtime"')):
            pass
