"""`n` above 1, and /v1/completions, in front of scripted models."""

import pytest
from openai.types import Completion

from minicpm_runtime.core.events import Finished, TextDelta, Usage
from support.gateway import CHAT, MESSAGES, greeting, running_gateway
from support.policy import (
    ALLOWED,
    CALLED,
    CRASHED,
    LOCAL_ONLY,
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
)
from support.upstreams import FORMATS

EMAIL = "ada.lovelace@example.test"


async def complete(gateway, model="local", **fields):
    return await gateway.send("POST", "/v1/completions", json={"model": model, "prompt": "Once", **fields})


@pytest.mark.parametrize("served", ["local", MESSAGES])
async def test_the_sdk_assembles_each_choice(gateway, local, upstream, served):
    local.script, upstream.script = [[TextDelta("o")], [TextDelta("k")], [Finished("stop", Usage(5, 0, 2))]], [["ok"]]
    asked = greeting(CHAT, served, n=3)
    async with gateway.openai().chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        streamed = await stream.get_final_completion()
    for reply in streamed, await gateway.openai().chat.completions.create(**asked):
        assert [(c.index, c.message.content, c.finish_reason) for c in reply.choices] == [
            (i, "ok", "stop") for i in range(3)
        ]
        assert served != "local" or (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 6)


async def test_each_choice_has_its_own_seed_and_calls(gateway, local):
    local.script = [call(), call(), [CALLED]]
    frames = (await gateway.post(CHAT, greeting(CHAT, n=2, seed=7, stream=True))).frames
    choices = [frame["choices"][0] for frame in frames[:-1]]
    calls = {(each["index"], piece["index"]) for each in choices for piece in each["delta"].get("tool_calls", ())}
    assert calls == {(0, 0), (0, 1), (1, 0), (1, 1)}
    assert local.requests[0].sampling.seed == 7 != local.requests[1].sampling.seed


async def test_an_upstream_of_the_same_protocol_serves_n_itself(gateway, upstream):
    await gateway.post(CHAT, greeting(CHAT, CHAT, n=3))
    assert [request.body["n"] for request in upstream.received] == [3]


@pytest.mark.parametrize("policy", [ALLOWED, REDACTED])
async def test_one_decision_holds_for_every_choice(upstream, policy):
    local = PlayedWorker(answer=[[CRASHED]])
    async with running_gateway(policy_config(upstream.url), local, {"eyes": local}) as gateway:
        reply = await gateway.post(CHAT, body_of(CHAT, policy, EMAIL, n=3))
    assert (who(reply), len(reply.json["choices"]), local.kinds.count("answer")) == ("strong", 3, 1)
    assert [("n" in each.body, EMAIL in str(each.body)) for each in upstream.received] == [
        (False, policy == ALLOWED)
    ] * 3


async def test_a_choice_that_fails_ends_the_reply_and_stops_the_others(gateway, local):
    async def generate(request, real=local.generate):
        local.script = [[TextDelta("a")], for_ever] if not local.requests else [[TextDelta("b")], [CRASHED]]
        async for batch in real(request):
            yield batch

    local.generate = generate
    assert ends_in_error(await gateway.post(CHAT, greeting(CHAT, n=2, stream=True)))
    rows = (await gateway.send("GET", "/v1/activity")).json["requests"]
    assert sorted(row["outcome"] for row in rows) == ["cancelled", "device_lost"]


async def test_a_batch_of_prompts_with_echo(gateway, local):
    reply = await complete(gateway, prompt=["a", "b"], n=2, echo=True)
    choices = Completion.model_validate_json(reply.text, strict=True).choices
    assert [(choice.index, choice.text) for choice in choices] == list(enumerate(["aok", "aok", "bok", "bok"]))
    texts = ["", ""]
    async for chunk in await gateway.openai().completions.create(model="local", prompt=["a", "b"], stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == ["ok", "ok"]
    assert (await complete(gateway, echo=True, max_tokens=0)).json["choices"][0]["text"] == "Once"


@pytest.mark.parametrize("served", FORMATS)
async def test_an_upstream_is_asked_to_continue_in_its_own_protocol(gateway, upstream, served):
    upstream.script = [[" upon"]]
    assert (await complete(gateway, served, suffix=" a time")).json["choices"][0]["text"] == " upon"
    assert "<before>Once</before>\\n<after> a time</after>" in str(upstream.last)


async def test_completions_obey_the_policy(upstream):
    local = PlayedWorker(rating=rated(False), answer=said("local"))
    async with running_gateway(policy_config(upstream.url), local, {"eyes": local}) as gateway:
        assert (await complete(gateway, LOCAL_ONLY)).status == 422
        for fields in {"prompt": [1, 2]}, {"echo": True, "logprobs": 0}:  # which only our own worker can serve
            assert who(await complete(gateway, REDACTED, **fields)) == "local"
            assert (await complete(gateway, "plain", **fields)).status == 400
        assert (await gateway.send("POST", "/tokenize", json={"model": "plain", "prompt": "a"})).status == 400
        assert not upstream.received
        assert who(await complete(gateway, REDACTED, prompt=f"To {EMAIL}", suffix=f"cc {EMAIL}")) == "strong"
    assert "lovelace" not in str(upstream.last)


@pytest.mark.parametrize(
    ("field", "fields"),
    [
        ("prompt", {"prompt": []}),
        ("prompt", {"prompt": ["a", 1]}),
        ("prompt", {"prompt": None}),
        ("prompt", {"prompt": ["a"] * 65, "n": 2}),
        ("n", {"n": 0}),
        ("n", {"n": 129}),
        ("logprobs", {"logprobs": 21}),
        ("best_of", {"best_of": 2}),
        ("echo", {"echo": True, "suffix": "a"}),
        ("messages", {"messages": [{"role": "user", "content": "hi"}]}),
    ],
)
async def test_bad_input_is_named(gateway, local, field, fields):
    reply = await complete(gateway, **fields)
    assert (reply.status, reply.json["error"]["param"], local.requests) == (400, field, [])


async def test_a_route_that_calls_no_model_gives_each_choice():
    async with running_gateway('[routes.only]\nid = "quiet"\ntype = "noop"') as gateway:
        assert len((await gateway.post(CHAT, greeting(CHAT, "quiet", n=2))).json["choices"]) == 2


async def test_no_choice_is_paid_for_twice_where_we_cut_at_stop_strings(upstream):
    upstream.script = [["one END two"]]
    config, local = policy_config(upstream.url).replace('id = "strong"', 'id = "gpt-5"'), PlayedWorker()
    async with running_gateway(config, local, {"eyes": local}) as gateway:
        reply = await gateway.post(CHAT, greeting(CHAT, "plain", n=3, stop="END"))
    assert [choice["message"]["content"] for choice in reply.json["choices"]] == ["one "] * 3
    assert len(upstream.received) == 3 and "'n':" not in repr(upstream.received)


async def test_the_default_route_answers_its_alias_ahead_of_the_fallback_client(upstream):
    client = f'fallback_client = "c"\n[llm_clients.c]\nformat = "{CHAT}"\nbase_url = "{upstream.url}"'
    async with running_gateway(f'{client}\n[routes.only]\nid = "quiet"\ntype = "noop"') as gateway:
        assert (await complete(gateway, "minicpm")).status == 200 and not upstream.received
