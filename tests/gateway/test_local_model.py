"""The protocols in front of a real worker, whose stand-in model writes random tokens."""

import itertools

import aiohttp
import pytest

from support.daemon import Installation
from support.gateway import CHAT, MESSAGES, RESPONSES, Callers, greeting
from support.upstreams import FORMATS

READ = {"name": "read", "input_schema": {"type": "object", "properties": {"path": {"type": "string"}}}}
REUSE_SLACK = 16


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Installation(tmp_path_factory.mktemp("daemon")).with_model().start() as running:
        yield running


@pytest.fixture
async def gateway(daemon):
    async with aiohttp.ClientSession() as session:
        yield Callers(daemon.url, session, daemon.key)


def prompt_tokens(usage):
    return usage["input_tokens"] + usage["cache_read_input_tokens"] + usage["cache_creation_input_tokens"]


@pytest.mark.parametrize("caller", FORMATS)
@pytest.mark.parametrize("stream", [False, True])
async def test_each_protocol_is_served(gateway, caller, stream):
    limit = {"max_output_tokens" if caller == RESPONSES else "max_tokens": 4}
    reply = await gateway.post(caller, greeting(caller, "tiny", stream=stream, future_hint=1, **limit))
    assert (reply.status, reply.headers["x-model-router-selected-model"]) == (200, "tiny")
    assert '"error":{' not in reply.text


async def test_counts_are_exact_and_each_turn_reuses_the_one_before(gateway):
    history, earlier = [{"role": "user", "content": "Open notes.txt"}], 0
    for turn in range(3):
        billing = f"x-anthropic-billing-header: cc_version=9.9; cch=aaaa{turn};"
        rules = f"{'Be brief. ' * 10}<total_tokens>{9000 - turn} tokens left</total_tokens>"
        system = [{"type": "text", "text": text} for text in (billing, rules)]
        history.append({"role": "system", "content": f"Plan mode is off, note {turn}."})
        body = {"model": "tiny", "system": system, "tools": [READ], "messages": history}
        counted = (await gateway.send("POST", "/v1/messages/count_tokens", json=body)).json["input_tokens"]
        usage = (await gateway.post(MESSAGES, body | {"max_tokens": 1})).json["usage"]
        assert prompt_tokens(usage) == counted > earlier
        assert usage["cache_read_input_tokens"] >= earlier - 2 * REUSE_SLACK  # the reply's opening is rendered anew
        history += [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "Again"}]
        earlier = counted


async def test_a_stored_response_is_in_the_next_prompt(gateway):
    async def ask(words, **fields):
        return (await gateway.post(RESPONSES, greeting(RESPONSES, "tiny", words, max_output_tokens=1, **fields))).json

    first, alone = await ask("My word is plum. " * 5), await ask("Which word?")
    continued = await ask("Which word?", previous_response_id=first["id"])
    assert continued["usage"]["input_tokens"] > first["usage"]["input_tokens"] > alone["usage"]["input_tokens"]


async def test_results_pair_by_id_whatever_their_order(gateway):
    calls = [{"type": "tool_use", "id": name, "name": "read", "input": {"path": name}} for name in ("t1", "t2")]
    results = [
        {"type": "tool_result", "tool_use_id": name, "content": f"text of {name} " * 20} for name in ("t1", "t2")
    ]
    for order in itertools.permutations(results):
        body = greeting(MESSAGES, "tiny", tools=[READ], max_tokens=1)
        body["messages"] += [{"role": "assistant", "content": calls}, {"role": "user", "content": list(order)}]
        usage = (await gateway.post(MESSAGES, body)).json["usage"]
    assert usage["input_tokens"] <= REUSE_SLACK


async def test_an_image_for_a_text_model_is_refused(gateway):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    reply = await gateway.post(CHAT, greeting(CHAT, "tiny", [image]))
    assert reply.status == 400 and "vision" in reply.text.lower()


async def test_the_window_is_advertised_and_enforced(gateway):
    window = (await gateway.openai().models.retrieve("tiny")).context_length
    reply = await gateway.post(MESSAGES, greeting(MESSAGES, "tiny", "7 " * window, stream=True))
    message = reply.json["error"]["message"]
    assert reply.status == 400 and message.startswith("prompt is too long") and str(window) in message


async def test_a_scored_echo_holds_the_prompts_own_tokens(gateway):
    body = {"model": "tiny", "prompt": "Open it", "max_tokens": 2, "ignore_eos": True, "echo": True, "logprobs": 1}
    tokens = (await gateway.send("POST", "/tokenize", json=body | {"return_token_strs": True})).json
    reply = (await gateway.send("POST", "/v1/completions", json=body)).json
    scores = reply["choices"][0]["logprobs"]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (tokens["count"], 2)
    assert "".join(scores["tokens"][:-2]) == "Open it" and scores["tokens"][:-2] == tokens["token_strs"]
    assert all(score < 0 for score in scores["token_logprobs"][1:])


async def test_a_messages_stream_opens_with_the_prompts_count(gateway):
    start, *_, end, _ = (await gateway.post(MESSAGES, greeting(MESSAGES, "tiny", stream=True, max_tokens=1))).frames
    assert prompt_tokens(start["message"]["usage"]) == prompt_tokens(end["usage"]) > 0


async def test_a_local_models_capabilities_are_listed(gateway):
    for model, has_vision in ("tiny", False), ("minicpm", True):
        listed = (await gateway.send("GET", f"/v1/models/{model}")).json["capabilities"]
        assert [listed[name] for name in ("tool_calling", "reasoning", "vision")] == [True, True, has_vision]
