"""Seeded tool loops against each provider's strict mock, with takeovers from the local model in mid-loop."""

import itertools
import json
import random
import re

import pytest

from minicpm_runtime.core.events import ReasoningDelta, ToolCallDelta, ToolCallStart
from support.conversations import LONG_NAME, TOOLS, Conversation
from support.gateway import CHAT, MESSAGES, RESPONSES, Callers
from support.policy import ALLOWED, CALLED, CRASHED, PATH_SCHEMA, REDACTED, policy_config, rated, said, who
from support.provider_rules import NEWEST_CLAUDE, OLDEST_CLAUDE, functions_of
from support.strict_provider import SETUPS, StrictProvider
from support.upstreams import FORMATS, Call, Thought

SECRET = "tr0ub4dor-Zq81-plum"
PATTERNS_ONLY = '[redaction]\nmodel = "none"'
CLAUDE, GEMINI, OPENROUTER = SETUPS[0], SETUPS[5], SETUPS[6]
SIGNING = [CLAUDE, SETUPS[2], GEMINI, OPENROUTER, SETUPS[9]]
SETTINGS = {
    CHAT: {
        "temperature": 0.7,
        "top_p": 0.9,
        "seed": 1,
        "frequency_penalty": 0.1,
        "stop": ["END", "STOP", "<a>", "<b>", "<c>"],
        "max_completion_tokens": 4000,
    },
    RESPONSES: {"temperature": 0.7, "top_p": 0.9, "max_output_tokens": 4000, "prompt_cache_key": "a-session"},
    MESSAGES: {"top_p": 0.99, "stop_sequences": ["END"], "thinking": {"type": "enabled", "budget_tokens": 2000}},
}


def each_of(setups):
    return pytest.mark.parametrize("setup", setups, ids=lambda setup: "-".join(setup))


protocols = pytest.mark.parametrize("protocol", FORMATS)


class PlayedCloud:
    """Thinks, and then makes `calls` calls to the last tools that it is offered, under the names that it is given."""

    def __init__(self):
        self.calls, self._numbers = 1, itertools.count()

    def __call__(self, body):
        names = [function["name"] for function in functions_of(body)][::-1][: self.calls]
        calls = [Call(f"toolu_{next(self._numbers)}", name, '{"path": "a"}') for name in names]
        return [Thought(f"Step {next(self._numbers)}."), "Working." if calls else '{"path": "a"}', *calls]


@pytest.fixture
async def start(serve, cloud, local):
    async def start(setup, named=True):
        name, protocol, model = setup
        provider = StrictProvider(name, PlayedCloud())
        cloud.script, local.rating = [provider], rated(False)
        config = policy_config(cloud.url, cloud=protocol, client=f'provider = "{name}"' if named else "")
        return await serve(text=config.replace('id = "strong"', f'id = "{model}"') + PATTERNS_ONLY), provider

    return start


async def converse(gateway, provider, local, conversation, rng, steps, local_share=0.4, streams=0.5):
    """The local model makes the first call and then fails. Each later step is offered to it, or taken over."""
    local.rating = rated(True)
    conversation.say("Fix the build.")
    for step in range(steps):
        stays_local = bool(local_share) and (step == 0 or (step > 1 and rng.random() < local_share))
        provider.play.calls = rng.choice([0, 1, 1, 2])
        call = [ToolCallStart(f"call_{rng.randbytes(rng.choice([12, 20])).hex()}", rng.choice([*TOOLS]))]
        own = [[ReasoningDelta("Hm.")], [*call, ToolCallDelta('{"path": "a"}')], [CALLED]]
        local.answer = rng.choice([own, own, said("Done.") if step else own]) if stays_local else [[CRASHED]]
        reply = await conversation.ask(gateway, stream=rng.random() < streams)
        if step == 0 and local_share:
            assert who(reply) == "local"
        elif not stays_local and conversation.model != "plain":
            assert who(reply) != "local"
        assert all(name in conversation.tools and given == {"path": "a"} for _, name, given in conversation.calls)
        interrupts = rng.random() < 0.2 or not conversation.calls
        if conversation.calls:
            conversation.give_results(f"password = {SECRET}")
        if interrupts:
            conversation.say("And the tests too.")


@protocols
@each_of(SETUPS)
@pytest.mark.parametrize("seeds", [1, pytest.param(10, marks=pytest.mark.slow)])
async def test_no_request_is_refused(start, local, cloud, setup, protocol, seeds):
    gateway, provider = await start(setup)
    for seed, route in itertools.product(range(seeds), (REDACTED, ALLOWED)):
        cloud.received.clear()
        conversation = Conversation(protocol, route, **SETTINGS[protocol])
        await converse(gateway, provider, local, conversation, random.Random(f"{seed}{setup}{protocol}{route}"), 7)
        assert route == ALLOWED or SECRET not in repr(cloud.received)
    assert provider.hits
    assert provider.refusals == []


@pytest.mark.parametrize("protocol", [CHAT, RESPONSES])
@each_of(SETUPS)
async def test_a_provider_that_is_not_named_is_learned_from_its_refusals(start, local, setup, protocol):
    gateway, provider = await start(setup, named=False)
    ignored = ("max_completion_tokens", "max_output_tokens") if setup[0] in ("deepseek", "ollama") else ()
    settings = {name: value for name, value in SETTINGS[protocol].items() if name not in ignored}
    await converse(gateway, provider, local, Conversation(protocol, REDACTED, **settings), random.Random(1), 7)
    provider.refusals.clear()
    await converse(gateway, provider, local, Conversation(protocol, REDACTED, **settings), random.Random(1), 7)
    assert provider.refusals == []


@protocols
@each_of(SIGNING)
@pytest.mark.parametrize("route", [REDACTED, ALLOWED])
async def test_signatures_return_through_every_protocol(start, setup, protocol, route):
    gateway, provider = await start(setup)
    conversation = Conversation(protocol, route)
    conversation.say("Go.")
    for stream in (True, False, True):
        await conversation.ask(gateway, stream=stream)
        conversation.give_results(f"password = {SECRET}")
    assert (provider.returned, provider.refusals) == ([0, 1, 2], [])


@pytest.mark.parametrize("setup,protocol", [(CLAUDE, MESSAGES), (SETUPS[2], RESPONSES), (SETUPS[7], CHAT)])
async def test_a_redacted_route_keeps_the_cache_hits_of_a_direct_connection(start, cloud, local, setup, protocol):
    hits = []
    for route in ("plain", REDACTED):
        gateway, provider = await start(setup)
        direct = Callers(cloud.url, gateway.session)
        for _ in range(2):  # the second conversation shares only its tools and its system prompt
            conversation = Conversation(protocol, route, {"read": PATH_SCHEMA})
            if route == "plain":
                conversation.settings["model"] = setup[2]
            conversation.say(f"Task {len(provider.hits)}.")
            await converse(
                direct if route == "plain" else gateway, provider, local, conversation, random.Random(2), 5, 0, 0
            )
        # Translation regroups blocks, so a hit is compared with the size of the request before.
        pairs = itertools.pairwise(provider.hits)
        hits.append(["all" if cached == before else cached for (_, before), (cached, _) in pairs])
    assert hits[0].count("all") == 8
    assert all(hits[0])
    assert hits[1] == hits[0]


@protocols
@each_of([CLAUDE, OPENROUTER])
async def test_claude_reads_each_earlier_request_from_its_cache(start, setup, protocol):
    gateway, provider = await start(setup)
    conversation = Conversation(protocol, REDACTED)
    conversation.say("Go.")
    for _ in range(4):
        await conversation.ask(gateway)
        conversation.give_results(f"password = {SECRET}")
    assert [cached for cached, _ in provider.hits[1:]] == [whole for _, whole in provider.hits[:-1]]


@protocols
@each_of([CLAUDE, OPENROUTER])
@pytest.mark.parametrize("restarts", [False, True])
async def test_a_conversation_goes_on_when_a_value_in_its_past_is_learnt(
    start, serve, cloud, setup, protocol, restarts
):
    gateway, provider = await start(setup)
    conversation = Conversation(protocol, REDACTED)
    conversation.say("I rotated it to Winter_253 today.")
    for result in ("nothing", "DB_PASSWORD=Winter_253"):
        await conversation.ask(gateway)
        conversation.give_results(result)
    if restarts:
        gateway, _ = await start(setup)
        cloud.script = [provider]
    for _ in range(3):
        await conversation.ask(gateway)
        conversation.give_results("nothing")
    assert "Winter_253" not in json.dumps(cloud.last)
    assert provider.returned == [0, 1, 0, 1, 2]
    assert len(provider.refusals) == (restarts and setup == CLAUDE)


@each_of(SETUPS)
async def test_what_works_locally_works_in_the_cloud(start, setup):
    gateway, provider = await start(setup)
    schema = {"type": "object", "properties": {"path": {"type": "string", "maxLength": 9}}}
    forms = [
        {"type": "json_schema", "json_schema": {"name": "o", "schema": each}} for each in (schema, {"type": "object"})
    ]
    named = {"type": "function", "function": {"name": "find"}}
    asked = [{"response_format": form} for form in (*forms, {"type": "json_object"})]
    asked += [{"tool_choice": "required"}, {"tool_choice": named}, {"enable_thinking": False}, {"prefill": True}]
    for route, fields in itertools.product((REDACTED, ALLOWED), asked):
        conversation = Conversation(CHAT, route)
        conversation.say("Go.")
        if "prefill" in fields:
            conversation.say("The answer is ", "assistant")
        provider.play.calls = "tool_choice" in fields
        await conversation.ask(gateway, **fields)
    assert provider.refusals == []


@protocols
@each_of(SETUPS[2:4])
async def test_a_long_tool_name_is_shortened_and_restored(start, cloud, setup, protocol):
    gateway, provider = await start(setup)
    conversation = Conversation(protocol, "plain", {LONG_NAME: PATH_SCHEMA})
    conversation.say("Go.")
    for stream in (True, False):
        await conversation.ask(gateway, stream=stream)
        assert (len(LONG_NAME), conversation.calls[0][1]) == (79, LONG_NAME)
        conversation.give_results("ok")
    assert provider.refusals == []


async def test_thinking_settings_and_betas_survive_redaction(start, cloud):
    gateway, _ = await start(("anthropic", MESSAGES, "claude-opus-4-8"))
    conversation = Conversation(MESSAGES, REDACTED)
    conversation.say("Go.")
    betas = "claude-code-20250219,interleaved-thinking-2025-05-14"
    headers = {"anthropic-beta": f"{betas}, oauth-2025-04-20, {SECRET}", "anthropic-version": "2023-01-01"}
    for thinking in ({"type": "disabled"}, {"type": "adaptive", "display": "omitted"}):
        reply = await gateway.post(MESSAGES, conversation.body(thinking=thinking), headers)
        assert cloud.last["thinking"] == thinking
    sent = cloud.received[-1].headers
    assert (sent["anthropic-beta"], sent["anthropic-version"]) == (betas, "2023-01-01")
    assert "anthropic-beta" in reply.headers["x-minicpm-dropped"]
    assert cloud.last["system"][0]["cache_control"] == {"type": "ephemeral", "ttl": "1h"}


async def test_summaries_phases_and_cache_keys_survive_redaction(start, cloud):
    gateway, _ = await start(SETUPS[2], named=False)
    conversation = Conversation(RESPONSES, REDACTED, {}, reasoning={"summary": "detailed"})
    conversation.history = [{"role": "assistant", "content": "One moment.", "phase": "commentary"}]
    conversation.say("Go.")
    await conversation.ask(gateway, prompt_cache_key="Kim Lee")
    assert (cloud.last["reasoning"], cloud.last["input"][0]["phase"]) == ({"summary": "detailed"}, "commentary")
    assert re.fullmatch(r"[0-9a-f]{16}", first := cloud.last["prompt_cache_key"])
    for key, is_same in ("Kim Lee", True), ("Ada Lovelace", False):
        conversation.say("Again.")
        await conversation.ask(gateway, prompt_cache_key=key)
        assert (cloud.last["prompt_cache_key"] == first) == is_same


@each_of([GEMINI, OPENROUTER, SETUPS[9]])
@pytest.mark.parametrize("named", [True, False])
async def test_no_secret_leaves_in_the_place_of_a_signature(start, cloud, setup, named):
    gateway, _ = await start(setup, named)
    token = "ghp_" + "a1B2c3" * 6
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    details = [{"type": "reasoning.encrypted", name: token} for name in ("data", "id", "format", "signature", "type")]
    conversation = Conversation(CHAT, REDACTED)
    conversation.say("Go.")
    conversation.history += [
        {
            "role": "assistant",
            "content": [{"type": "thinking", "thinking": "", "signature": token, "cache_control": {"ttl": token}}],
            "reasoning_details": [*details, {"text": token}, {"signature": f"minicpm:gemini:{token}"}],
            "tool_calls": [call | {"extra_content": {"google": {"thought_signature": token}}}],
        },
        {"role": "tool", "tool_call_id": call["id"], "content": "ok"},
    ]
    await conversation.ask(gateway, prompt_cache_key=token)
    assert token not in repr(cloud.received)


async def test_an_old_claude_thinks_on_a_budget(start, cloud):
    gateway, provider = await start(("anthropic", MESSAGES, OLDEST_CLAUDE))
    conversation = Conversation(CHAT, REDACTED, reasoning_effort="high")
    conversation.say("Go.")
    reply = await conversation.ask(gateway)
    assert "output_config.effort" in reply.headers["x-minicpm-dropped"]
    assert (cloud.last["thinking"]["type"], provider.refusals) == ("enabled", [])


async def test_the_mock_refuses_a_changed_prompt(start, cloud):
    gateway, _ = await start(CLAUDE)
    direct, conversation = (
        Callers(cloud.url, gateway.session),
        Conversation(MESSAGES, NEWEST_CLAUDE, {"r": PATH_SCHEMA}),
    )
    conversation.say("Go.")
    await conversation.ask(direct)
    conversation.give_results("ok")
    conversation.system = "Work fast."
    assert "bound to a different conversation" in (await direct.post(MESSAGES, conversation.body())).text


async def test_a_tool_that_claude_finds_later_costs_no_cache_and_no_reasoning(start, cloud):
    gateway, provider = await start(CLAUDE)
    conversation = Conversation(MESSAGES, REDACTED, {"search": PATH_SCHEMA})
    conversation.say("Go.")
    await conversation.ask(gateway)
    reference = [{"type": "tool_reference", "tool_name": "found"}]
    conversation.give_results(reference)
    found = {
        "name": "found",
        "description": "Mail kim@example.test",
        "input_schema": PATH_SCHEMA,
        "defer_loading": True,
    }
    await conversation.ask(gateway, tools=[*conversation.body()["tools"], found])
    assert cloud.last["messages"][-1]["content"][0]["content"] == reference
    assert (provider.hits[1][0], provider.returned) == (provider.hits[0][1], [0, 1])
    assert "kim@" not in repr(cloud.received)


@each_of([CLAUDE, SETUPS[7]])
async def test_a_schema_that_is_put_into_words_passes_the_last_check(start, cloud, setup):
    gateway, provider = await start(setup)
    secrets = {
        name: {"type": "string", "description": "Of kim@example.test"} for name in ("password", "api_key", "cvv")
    }
    secrets |= {"token": {"type": "object"}, "pin": {"enum": ["Maple_2153"], "minimum": 1000, "maximum": 2**53 - 1}}
    schema = {"type": "object", "properties": secrets}
    conversation = Conversation(CHAT, REDACTED, {"log_in": {"anyOf": [schema, {"required": ["password", "user"]}]}})
    conversation.say("Go.")
    provider.play.calls = 0
    await conversation.ask(gateway, response_format={"type": "json_schema", "json_schema": {"schema": schema}})
    assert "kim@" not in repr(cloud.received)
