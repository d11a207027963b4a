"""What particular clients rely on. tests/agents shows most of it with the clients themselves."""

import json

import pytest

from minicpm_runtime.core.errors import ContextOverflowError
from minicpm_runtime.core.events import Failed
from support.gateway import CHAT, MESSAGES, RESPONSES, greeting
from support.upstreams import Thought


def final(reply, stream):
    if not stream:
        return reply.json
    return reply.frames[0].get("message") or reply.frames[-1]["response"]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_message_id_is_the_upstreams_own_until_it_repeats(gateway, stream):
    replies = [await gateway.post(MESSAGES, greeting(MESSAGES, MESSAGES, stream=stream)) for _ in range(3)]
    ids = [final(reply, stream)["id"] for reply in replies]
    assert ids[0] == "msg_mock" and len(set(ids)) == 3


@pytest.mark.parametrize("stream", [False, True])
async def test_items_that_repeat_an_id_stay_apart_and_go_back_as_issued(gateway, upstream, stream):
    upstream.script = [[Thought("Mine"), "plum"], [Thought("Yours"), "pear"]]
    replies = [await gateway.post(RESPONSES, greeting(RESPONSES, RESPONSES, stream=stream)) for _ in range(2)]
    first, second = ([item["id"] for item in final(reply, stream)["output"]] for reply in replies)
    assert first == ["item_0", "item_1"] and not {*first} & {*second}
    if stream:
        mentioned = {frame.get("item_id") or frame["item"]["id"] for frame in replies[1].frames[1:-1]}
        assert mentioned == {*second}

    references = [{"type": "item_reference", "id": item_id} for item_id in (first[1], *second)]
    await gateway.post(RESPONSES, {"model": RESPONSES, "input": references})
    plum, thought, pear = upstream.last["input"]
    assert (plum["content"][0]["text"], pear["content"][0]["text"]) == ("plum", "pear")
    assert (thought["id"], thought["encrypted_content"]) == ("item_0", "sealed-by-the-cloud")


@pytest.mark.parametrize(
    ("served", "limit"),
    [(CHAT, {"max_completion_tokens": 1}), (RESPONSES, {"max_output_tokens": 16}), (MESSAGES, {"max_tokens": 0})],
)
async def test_a_request_for_no_tokens_asks_an_upstream_for_its_least(gateway, upstream, served, limit):
    upstream.script = [[] if served == MESSAGES else ["One"]]
    reply = await gateway.post(MESSAGES, greeting(MESSAGES, served, max_tokens=0))
    assert limit.items() <= upstream.last.items() and reply.json["content"] == []


async def test_a_request_for_no_tokens_only_prefills_a_local_model(gateway, local):
    message = await gateway.anthropic().messages.create(**greeting(MESSAGES, max_tokens=0))
    assert (message.content, message.stop_reason, local.requests[0].max_tokens) == ([], "max_tokens", 1)
    assert (message.usage.input_tokens, message.usage.output_tokens) == (3, 0)


@pytest.mark.parametrize(
    "output",
    [
        {"stream": True},
        {"thinking": {"type": "enabled", "budget_tokens": 1024}},
        {"output_config": {"format": {"type": "json_schema", "schema": {}}}},
        {"tool_choice": {"type": "any"}},
    ],
)
async def test_a_request_for_no_tokens_cannot_ask_for_output(gateway, output):
    reply = await gateway.post(MESSAGES, greeting(MESSAGES, max_tokens=0, **output))
    assert reply.status == 400 and reply.json["error"]["message"].startswith("max_tokens")


async def test_codex_is_made_to_compact_only_where_that_can_help(gateway, local):
    async def send(items, kind="turn"):
        headers = {"x-codex-turn-metadata": json.dumps({"request_kind": kind})}
        return await gateway.post(RESPONSES, {"model": "local", "input": items, "stream": True}, headers)

    opening = [{"role": "user", "content": "Go"}]
    history = [*opening, {"role": "assistant", "content": "Done"}, *opening]
    assert "end_turn" not in final(await send(history), stream=True)

    local.script = [[Failed.from_error(ContextOverflowError(9000, 8192))]]
    cue = final(await send(history), stream=True)
    assert cue["end_turn"] is False and cue["usage"]["total_tokens"] > 8192
    for refused in (await send(opening), await send(history, "compaction"), await send(history + cue["output"])):
        assert (refused.status, refused.json["error"]["code"]) == (400, "context_length_exceeded")


@pytest.mark.parametrize("caller", [CHAT, RESPONSES])
async def test_a_top_k_that_means_no_limit_is_not_sent_to_anthropic(gateway, upstream, caller):
    assert (await gateway.post(caller, greeting(caller, MESSAGES, top_k=-1))).status == 200
    assert "top_k" not in upstream.last
