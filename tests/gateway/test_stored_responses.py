import json
import time
from contextlib import suppress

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


class StoreOnDisk:
    """A store on disk, used with no gateway."""

    def __init__(self, folder, **options):
        self.path = folder / "responses.sqlite"
        self.store = StoredResponses(self.path, **options)

    def expand(self, owner="owner", **fields):
        return self.store.expand(CODEC.decode_request(json.dumps({"model": "m", **fields}).encode()), owner)

    def save(self, request):
        writer = CODEC.writer(request.decoded, RelayedIds())
        writer.whole(Reply([Text("ok")], Finished("stop", Usage())))
        self.store.save(request, writer, None, "cloud_allowed")
        return writer.id

    def add(self, owner="owner", **fields):
        return self.save(self.expand(owner, **fields))

    def has(self, response_id, owner="owner"):
        with suppress(RequestFailedError):
            return bool(self.store.body(response_id, owner))
        return False

    def history(self, response_id):
        messages = self.expand(previous_response_id=response_id).decoded.request.messages
        return [part.text for message in messages for part in message.parts]


@pytest.mark.parametrize("resent", [False, True])
def test_shared_history_counts_once(tmp_path, resent):
    disk, previous, said = StoreOnDisk(tmp_path), None, []
    for turn in range(100):
        said.append({"role": "user", "content": f"{turn} " + "x" * 2000})
        previous = disk.add(input=said) if resent else disk.add(input=said[-1:], previous_response_id=previous)
        said.append({"role": "assistant", "content": "ok"})
    assert disk.history(previous) == [message["content"] for message in said]
    assert disk.path.stat().st_size < 1 << 20  # a copy for each turn would take 10 MB


def test_the_largest_owner_makes_room_with_its_oldest_response(tmp_path):
    disk = StoreOnDisk(tmp_path, max_bytes=300_000)
    modest = disk.add("modest", input="hi")
    greedy = [disk.add(input=f"{number}" * 50_000) for number in range(9)]
    assert disk.has(modest, "modest") and disk.has(greedy[-1]) and not disk.has(greedy[0])
    assert disk.path.stat().st_size <= 300_000


def test_old_responses_leave_the_disk_but_for_history_still_in_use(tmp_path, monkeypatch):
    disk, now = StoreOnDisk(tmp_path), time.time()
    dropped, continued = disk.add(input="CANARY-OLD"), disk.add(input="plum")
    monkeypatch.setattr(time, "time", lambda: now + 29 * 86400)
    recent = disk.add(input="pear", previous_response_id=continued)
    monkeypatch.setattr(time, "time", lambda: now + 31 * 86400)
    assert not disk.has(dropped) and not disk.has(continued)
    disk.store.delete_expired()
    assert b"CANARY-OLD" not in disk.path.read_bytes()
    assert disk.history(recent) == ["plum", "ok", "pear", "ok"]
    disk.store.delete(recent, "owner")
    assert b"plum" not in disk.path.read_bytes()


def test_a_response_keeps_its_history_if_the_previous_one_is_deleted_meanwhile(tmp_path):
    disk = StoreOnDisk(tmp_path)
    first = disk.add(input="plum")
    request = disk.expand(input="pear", previous_response_id=first)
    disk.store.delete(first, "owner")
    assert disk.history(disk.save(request)) == ["plum", "ok", "pear", "ok"]


async def test_store_false_writes_nothing(local, tmp_path):
    async with running_gateway(local=local, home=tmp_path) as gateway:
        assert (await gateway.post(RESPONSES, greeting(RESPONSES, store=False))).status == 200
    assert [path.name for path in tmp_path.iterdir()] == ["ledger.sqlite"], "which holds only counts"


async def test_a_damaged_file_is_reported_before_any_call_and_erasing_mends_it(local, tmp_path):
    (tmp_path / "responses.sqlite").write_bytes(b"damaged" * 1000)
    async with running_gateway(local=local, home=tmp_path) as gateway:
        reply = await gateway.post(RESPONSES, greeting(RESPONSES))
        assert reply.status == 507 and "minicpm-runtime erase" in reply.text and not local.requests
        await gateway.send("POST", "/v1/erase")
        assert (await gateway.post(RESPONSES, greeting(RESPONSES))).status == 200


@pytest.mark.parametrize("stream", [False, True])
async def test_a_response_that_a_full_disk_cannot_hold_does_not_look_stored(gateway, stream):
    with gateway.gateway._shared.stored.database.transaction() as db:
        db.execute("PRAGMA max_page_count = 1")
    reply = await gateway.post(RESPONSES, greeting(RESPONSES, words="x" * 100_000, stream=stream))
    assert "disk is full" in reply.text and "response.completed" not in reply.text
    assert reply.frames[-1]["type"] == "response.failed" if stream else reply.status == 507
