"""Compression runs only where it is asked for: by the local model, by the strong one, or by /v1/responses/compact."""

import json
import re

import pytest

from minicpm_runtime.core.conversation import ToolCall, ToolResult
from support.gateway import CHAT, RESPONSES
from support.policy import (
    ALLOWED,
    CRASHED,
    CUT,
    LOCAL_ONLY,
    POLICIES,
    REDACTED,
    rated,
    said,
    who,
    words_of,
)
from support.routing import assistant, system, text_of, tool_use, user
from support.upstreams import answer, refusal

COMPRESSED = "x-minicpm-compressed"
SECRET = "ghp_" + "a1B2c3D4e5" * 3 + "f6G7h8"


def chat(turns):
    messages = [system("Be brief."), user("Code word: plum.")]
    for turn in range(turns):
        messages += [assistant(f"answer-{turn} " + "filler " * 200), user(f"question-{turn}")]
    return messages


def ask(gateway, policy, messages, **fields):
    return gateway.post(CHAT, {"model": policy, "messages": messages, **fields})


async def test_older_turns_become_notes_that_later_turns_reuse(serve, local, cloud):
    gateway, history = await serve("compress = true"), chat(30)
    history.insert(6, system("Plan mode is off."))
    first = await ask(gateway, LOCAL_ONLY, history)
    assert (who(first), first.headers[COMPRESSED]) == ("local", "messages=55; by=local; reused=false")
    read = "".join(words_of(request) for kind, request in local.seen if kind == "summary")
    assert "Code word: plum." in read and all(f"question-{turn}" in read for turn in range(27))
    assert 'earlier notes: "The word is plum."' in words_of(local.last("summary"))
    sent = local.last("answer").messages
    assert [message.parts[0].text for message in sent[:2]] == ["Be brief.", "Plan mode is off."]
    assert sent[2].parts[0].text.endswith("\nThe word is plum.")
    assert [message.parts[0].text for message in sent[3:]] == [message["content"] for message in history[-6:]]

    local.seen.clear()
    second = await ask(gateway, LOCAL_ONLY, [*history, assistant("ok"), user("Which word?")])
    assert second.headers[COMPRESSED].endswith("reused=true") and local.kinds == ["rating", "answer"]
    assert local.last("answer").messages[:-2] == sent

    local.seen.clear()
    await ask(gateway, LOCAL_ONLY, history + chat(55)[62:])
    read = words_of(local.seen[1][1])
    assert "The word is plum." in read and "answer-27" in read and "answer-26" not in read
    assert not cloud.received


async def test_a_summary_serves_only_its_own_history_and_route(serve, local):
    gateway = await serve("compress = true")
    await ask(gateway, LOCAL_ONLY, chat(30))
    other = [user("Code word: pear.") if message == user("Code word: plum.") else message for message in chat(30)]
    replies = [await ask(gateway, LOCAL_ONLY, other), await ask(gateway, ALLOWED, chat(30))]
    assert all(reply.headers[COMPRESSED].endswith("reused=false") for reply in replies)


async def test_the_task_and_whole_tool_pairs_outlast_a_long_tool_loop(serve, local):
    loop = [message for _ in range(40) for message in tool_use("read", "line " * 200, path="a")]
    await ask(await serve("compress = true\nkeep_recent_messages = 3"), LOCAL_ONLY, [user("Rename x to y."), *loop])
    opening, *rest = local.last("answer").messages
    parts = [part for message in rest for part in message.parts]
    assert opening.parts[1].text == "Rename x to y."
    assert [type(part) for part in parts] == [ToolCall, ToolResult] * 2
    assert [part.id for part in parts[::2]] == [part.call_id for part in parts[1::2]]


@pytest.mark.parametrize("summary", [said("The word is", end=CUT), said(" "), [[CRASHED]]])
async def test_a_bad_summary_is_never_used(serve, local, cloud, summary):
    gateway, local.summary = await serve("compress = true"), summary
    refused = await ask(gateway, LOCAL_ONLY, chat(30))
    assert (refused.status, refused.json["error"]["code"]) == (400, "context_length_exceeded")
    assert who(await ask(gateway, ALLOWED, chat(30))) == "strong"
    assert cloud.last["messages"] == chat(30) and "answer" not in local.kinds


async def test_no_call_is_spent_where_the_last_turn_alone_is_too_long(serve, local):
    reply = await ask(await serve("compress = true"), LOCAL_ONLY, [*chat(2), assistant("ok"), user("word " * 9000)])
    assert (reply.status, local.kinds) == (400, ["rating"])


@pytest.mark.parametrize("policy", [ALLOWED, REDACTED])
@pytest.mark.parametrize(("window", "calls"), [("context_window = 10000", 0), ("", 1)])
async def test_unasked_the_strong_models_overflow_reaches_the_caller(serve, cloud, policy, window, calls):
    cloud.script = [refusal(400, {"error": {"message": "prompt is too long"}}), ["notes"]]
    reply = await ask(await serve(strong=window), policy, chat(36))
    assert (reply.status, reply.json["error"]["code"]) == (400, "context_length_exceeded")
    assert len(cloud.received) == calls and COMPRESSED not in reply.headers


@pytest.fixture
def serve_hard(serve, local):
    """Starts a gateway that may compress, and whose local model leaves everything to the cloud."""
    local.rating = rated(False)
    return lambda strong="": serve("compress = true", strong=strong)


async def test_the_strong_model_compresses_what_exceeds_its_window(serve_hard, cloud, audit):
    gateway = await serve_hard("context_window = 10000")
    cloud.script = [["notes 1"], ["notes 2"], ["notes 3"], ["plum"]]
    reply = await ask(gateway, ALLOWED, chat(36))
    assert (reply.json["choices"][0]["message"]["content"], reply.headers[COMPRESSED]) == (
        "plum",
        "messages=67; by=strong; reused=false",
    )
    assert "notes 1" in text_of(cloud.received[1].body["messages"][1]) and "notes 3" in text_of(
        cloud.last["messages"][1]
    )
    assert all(len(json.dumps(received.body)) < 40000 for received in cloud.received)
    assert [line["purpose"] for line in audit() if line["event"] == "cloud_call"] == [*["control"] * 3, "answer"]


async def test_the_strong_model_compresses_after_refusing_a_request_as_too_long(serve_hard, cloud):
    gateway = await serve_hard()
    cloud.script = [refusal(400, {"error": {"message": "prompt is too long"}}), ["notes"]]
    reply = await ask(gateway, ALLOWED, chat(36), stream=True)
    assert (reply.status, who(reply)) == (200, "strong") and COMPRESSED in reply.headers


async def test_a_cut_cloud_summary_fails_closed(serve_hard, cloud):
    gateway, cloud.script = await serve_hard("context_window = 10000"), [answer(["half"], cut=True)]
    reply = await ask(gateway, ALLOWED, chat(36))
    assert (reply.status, reply.json["error"]["code"], len(cloud.received)) == (502, "invalid_output", 1)


async def test_cutting_a_long_turn_into_pieces_uncovers_no_part_of_a_secret(serve_hard, cloud):
    async def summarise(request, body):
        placeholder = re.search(r"\[\[[A-Z]+_[0-9a-f]+\]\]", json.dumps(body))[0]
        return await answer([f"The key is {placeholder}"])(request, body)

    gateway, cloud.script = await serve_hard("context_window = 10000"), [summarise]
    reply = await ask(gateway, REDACTED, [user(f"key-of {SECRET} " * 2000), assistant("ok"), user("Which key?")])
    everything = json.dumps([received.body for received in cloud.received])
    assert len(cloud.received) > 2 and not any(SECRET[at : at + 8] in everything for at in range(len(SECRET) - 7))
    assert reply.json["choices"][0]["message"]["content"] == f"The key is {SECRET}"


async def compact(gateway, model, turns=10):
    items = [{"role": "developer", "content": "Rule B"}, *chat(turns)[1:]]
    async with gateway.openai() as client:
        return await client.responses.compact(model=model, instructions="Rule A", input=items)


@pytest.mark.parametrize("model", [*POLICIES, "local"])
async def test_compact_is_done_locally_and_its_result_carries_on(serve, local, cloud, model):
    gateway = await serve(cloud=RESPONSES)
    output = [item.to_dict(warnings=False) for item in (await compact(gateway, model)).output]
    assert [item["type"] for item in output] == ["message", "compaction", *["message"] * 6]
    body = {"model": model, "instructions": "Rule A", "input": [*output, user("Which word?")], "store": False}
    assert (await gateway.post(RESPONSES, body)).status == 200
    words = words_of(local.last("answer"))
    assert words.startswith("Rule A\nRule B\nNotes") and "The word is plum." in words and "question-9" in words
    assert "question-6" not in words and not cloud.received


async def test_a_summary_keeps_its_policy_even_across_a_restart(serve, cloud):
    output = [item.to_dict(warnings=False) for item in (await compact(await serve(), LOCAL_ONLY)).output]
    restarted = await serve(cloud=RESPONSES)
    for path in ("", "/compact", "/input_tokens"):
        for model in (REDACTED, ALLOWED, "plain"):
            reply = await restarted.send("POST", f"/v1/responses{path}", json={"model": model, "input": output})
            assert reply.status == 400 and "local_only" in reply.text
    output[1]["encrypted_content"] = output[1]["encrypted_content"][:-9]
    assert "damaged" in (await restarted.post(RESPONSES, {"model": "plain", "input": output})).text
    assert not cloud.received


async def test_compact_says_who_summarised(gateway):
    reply = await gateway.send("POST", "/v1/responses/compact", json={"model": ALLOWED, "input": chat(10)})
    assert (who(reply), reply.headers[COMPRESSED]) == ("local", "messages=15; by=local; reused=false")


async def test_a_single_turn_has_nothing_to_compact(gateway, local):
    assert [item.type for item in (await compact(gateway, LOCAL_ONLY, 0)).output] == ["message"] * 2 and not local.seen
