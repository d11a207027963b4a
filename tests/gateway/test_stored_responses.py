import json

import openai
import pytest

from minicpm_runtime.core.conversation import Message, Text
from minicpm_runtime.core.errors import RequestFailedError
from minicpm_runtime.core.events import Finished, Usage
from minicpm_runtime.gateway.stored_responses import StoredResponses
from minicpm_runtime.protocols.ids import RelayedIds
from minicpm_runtime.protocols.reply import Reply
from minicpm_runtime.protocols.responses import RESPONSES as CODEC
from support.gateway import CHAT, RESPONSES, greeting, running_gateway, upstream_config
from support.upstreams import FORMATS, refusal


@pytest.mark.parametrize("served", FORMATS)
@pytest.mark.parametrize("stream", [False, True])
async def test_each_turn_carries_all_the_history(gateway, upstream, served, stream):
    upstream.script, previous = [["First reply"], ["Second reply"], ["Third reply"]], None
    for words in ("My word is plum", "And pear", "Which words?"):
        body = greeting(
            RESPONSES, served, words, previous_response_id=previous, stream=stream, instructions=words[::-1]
        )
        reply = await gateway.post(RESPONSES, body)
        response = reply.frames[-1]["response"] if stream else reply.json
        assert response["previous_response_id"] == previous
        previous = response["id"]
    sent = json.dumps(upstream.last)
    story = ["My word is plum", "First reply", "And pear", "Second reply", "Which words?"]
    assert sorted(story, key=sent.index) == story
    assert "previous_response_id" not in sent and "mulp" not in sent
    assert (await gateway.openai().responses.retrieve(previous)).output_text == "Third reply"


async def test_an_item_reference_brings_back_its_item(gateway, local):
    first = await gateway.openai().responses.create(model="local", input="hi")
    await gateway.post(RESPONSES, greeting(RESPONSES, words=[{"type": "item_reference", "id": first.output[0].id}]))
    assert local.requests[1].messages == [Message("assistant", [Text("ok")])]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_unknown"}, "previous_response_id"),
        ({"input": [{"type": "item_reference", "id": "msg_unknown"}]}, "input"),
        ({"input": [{"id": "msg_unknown"}]}, "input"),
        ({"input": [{"type": "compaction", "encrypted_content": "x"}, {"role": "user", "content": "hi"}]}, "input"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
    ],
)
@pytest.mark.parametrize("served", ["local", CHAT])
@pytest.mark.parametrize("path", ["", "/input_tokens", "/compact"])
async def test_history_that_we_lack_is_refused_before_any_call(gateway, upstream, local, served, fields, param, path):
    reply = await gateway.send("POST", f"/v1/responses{path}", json=greeting(RESPONSES, served) | fields)
    assert (reply.status, reply.json["error"]["param"]) == (400, param)
    assert not upstream.received and not local.requests


async def test_only_an_unedited_request_to_a_responses_upstream_continues_its_conversation(upstream):
    routes = f"""
        [routes.any]
        id = "any"
        type = "random"
        targets = {json.dumps(FORMATS)}
        seed = 1
        [routes.edits]
        id = "edits"
        type = "plan_execute"
        capable_target = "{RESPONSES}"
        efficient_target = "{RESPONSES}"
    """
    async with running_gateway(upstream_config(upstream.url) + routes) as gateway:
        for number in range(6):
            assert (await gateway.post(RESPONSES, greeting(RESPONSES, "any", conversation=f"c{number}"))).status == 200
        assert (await gateway.post(RESPONSES, greeting(RESPONSES, "edits", conversation={"id": "c"}))).status == 400
    assert [request.path for request in upstream.received] == ["/v1/responses"] * 6


@pytest.mark.parametrize("nothing_new", [{}, {"input": ""}, {"input": []}])
async def test_a_response_can_be_continued_with_no_input_or_a_bare_id(gateway, local, nothing_new):
    first = (await gateway.post(RESPONSES, greeting(RESPONSES, words=[{"role": "user", "content": "plum"}]))).json
    second = await gateway.post(RESPONSES, {"model": "local", "previous_response_id": first["id"], **nothing_new})
    assert second.json["previous_response_id"] == first["id"]
    await gateway.post(RESPONSES, greeting(RESPONSES, words=[{"id": first["output"][0]["id"]}]))
    said = [[message.parts[0].text for message in request.messages] for request in local.requests[1:]]
    assert said == [["plum", "ok"], ["ok"]]


async def test_a_responses_upstream_keeps_its_own_conversations_and_compacts(gateway, upstream):
    assert (await gateway.post(RESPONSES, greeting(RESPONSES, RESPONSES, conversation="conv_1"))).status == 200
    assert upstream.last["conversation"] == "conv_1"
    upstream.script = [refusal(200, {"object": "response.compaction", "output": []})]
    reply = await gateway.send("POST", "/v1/responses/compact", json=greeting(RESPONSES, RESPONSES))
    assert (reply.json["object"], upstream.received[-1].path) == ("response.compaction", "/v1/responses/compact")
    assert (await gateway.send("POST", "/v1/responses/compact", json=greeting(RESPONSES, CHAT))).status == 400


async def test_unstored_and_deleted_responses_are_gone(gateway):
    responses = gateway.openai().responses
    unstored = await responses.create(model="local", input="hi", store=False)
    deleted = await responses.create(model="local", input="hi")
    await responses.delete(deleted.id)
    for response in (unstored, deleted):
        with pytest.raises(openai.BadRequestError):
            await responses.create(model="local", input="Which word?", previous_response_id=response.id)
        with pytest.raises(openai.NotFoundError):
            await responses.retrieve(response.id)


async def test_a_conversation_stays_with_the_model_that_answered(upstream):
    route = f'[routes.any]\nid = "any"\ntype = "random"\ntargets = {json.dumps(FORMATS)}\nseed = 1'
    async with running_gateway(upstream_config(upstream.url) + route) as gateway:
        previous = None
        for _ in range(8):
            previous = (await gateway.post(RESPONSES, greeting(RESPONSES, "any", previous_response_id=previous))).json[
                "id"
            ]
    assert len({request.path for request in upstream.received}) == 1


def test_the_least_recently_used_response_makes_room():
    store = StoredResponses(max_bytes=40_000)

    def add():
        turn = store.resume(json.dumps({"model": "m", "input": "x" * 10_000}).encode())
        writer = CODEC.writer(turn.decoded, RelayedIds())
        writer.whole(Reply([Text("ok")], Finished("stop", Usage())))
        store.keep(turn, writer, None, "cloud_allowed")
        return writer.id

    first, second, _ = add(), add(), add()
    store.get(first)
    add()
    assert store.get(first)
    with pytest.raises(RequestFailedError):
        store.get(second)
