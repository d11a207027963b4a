"""Every call that leaves is audited, listed and counted from when it leaves, however it ends."""

import asyncio
import shutil

import pytest

from support.gateway import CHAT, MESSAGES, RESPONSES, running_gateway
from support.policy import ALLOWED, REDACTED, body_of, policy_config, rated
from support.upstreams import Call, answer, refusal


async def activity(gateway):
    return (await gateway.send("GET", "/v1/activity")).json["requests"]


async def stats(gateway):
    return (await gateway.send("GET", "/v1/stats")).json


@pytest.mark.parametrize(
    "disturb",
    [
        lambda path: path.unlink(),
        lambda path: path.rename(path.with_suffix(".old")),
        lambda path: (path.rename(path.with_suffix(".old")), path.touch()),
        lambda path: path.write_text(""),
        lambda path: shutil.rmtree(path.parent),
    ],
    ids=["deleted", "renamed", "replaced", "truncated", "folder deleted"],
)
async def test_the_logs_go_on_after_another_program_takes_their_files(local, cloud, tmp_path, disturb):
    audit_log, routing_log = tmp_path / "a" / "audit.jsonl", tmp_path / "r" / "routing.jsonl"
    local.rating = rated(False)
    logs = {"audit_log": audit_log, "routing_log": routing_log}
    async with running_gateway(policy_config(cloud.url), local, {"eyes": local}, **logs) as gateway:
        await gateway.post(CHAT, body_of(CHAT, ALLOWED))
        disturb(audit_log)
        disturb(routing_log)
        reply = await gateway.post(CHAT, body_of(CHAT, ALLOWED))
    assert f'"cloud_call", "id": "{reply.headers["x-minicpm-audit-id"]}"' in audit_log.read_text()
    assert routing_log.read_text().count('"model": "strong"') == 1


@pytest.mark.parametrize(
    ("protocol", "path", "operation", "tokens"),
    [
        (MESSAGES, "/v1/messages/count_tokens", "count", 0),
        (RESPONSES, "/v1/responses/input_tokens", "count", 0),
        (RESPONSES, "/v1/responses/compact", "compact", 900),
    ],
)
async def test_a_count_or_compaction_that_leaves_is_listed(serve, cloud, protocol, path, operation, tokens):
    gateway = await serve(cloud=protocol)
    cloud.script = [refusal(200, {"input_tokens": 7, "output": [], "usage": {"input_tokens": 900}})]
    assert (await gateway.send("POST", path, json=body_of(protocol, "plain"))).status == 200
    [row], totals = await activity(gateway), await stats(gateway)
    assert (row["operation"], row["sent_to"], row["outcome"]) == (operation, ["strong"], "ok")
    assert totals["cloud"]["calls"] == {"strong": {operation: 1}}
    assert row["cloud_usage"]["prompt_tokens"] == totals["total_tokens"]["prompt"] == tokens


async def test_a_call_to_the_fallback_client_is_listed(serve, cloud):
    gateway = await serve(text=f'fallback_client = "c"\n[llm_clients.c]\nformat = "{CHAT}"\nbase_url = "{cloud.url}"')
    cloud.script = [refusal(200, {"data": []})]
    assert (await gateway.send("POST", "/v1/moderations", json={"input": "hi"})).status == 200
    [row] = await activity(gateway)
    assert (row["operation"], row["sent_to"], row["outcome"]) == ("proxy", ["fallback_client"], "ok")


async def test_a_count_that_stays_local_is_not_listed(gateway):
    assert (await gateway.send("POST", "/v1/messages/count_tokens", json=body_of(MESSAGES, ALLOWED))).status == 200
    assert await activity(gateway) == []


async def test_a_judge_that_a_decision_calls_is_listed(serve, cloud):
    judged = """
        [routes.judged]
        id = "judged"
        type = "llm_classifier"
        classifier_target = "strong"
        strong_target = "strong"
        weak_target = "text"
        base_threshold = 0.5"""
    gateway = await serve(text=policy_config(cloud.url) + judged)
    await gateway.send("POST", "/v1/decision", json={"input_format": CHAT, "request": body_of(CHAT, "judged")})
    [row] = await activity(gateway)
    assert (row["operation"], row["sent_to"], row["cloud_usage"]["prompt_tokens"]) == ("decision", ["strong"], 30)


@pytest.mark.parametrize("arguments", ['{"path": "[[EMAIL_0123456789ab]]"}', '{"path": 1}'])
async def test_a_reply_that_is_withheld_is_still_counted(gateway, local, cloud, audit, arguments):
    local.rating, cloud.script = rated(False), [[Call("c", "read", arguments)]]
    assert (await gateway.post(CHAT, body_of(CHAT, REDACTED, "Mail kim@example.test", tool=True))).status >= 400
    billed = 30 * len(cloud.received)
    [row], totals = await activity(gateway), await stats(gateway)
    assert billed and row["usage"]["prompt_tokens"] == row["cloud_usage"]["prompt_tokens"] == billed
    assert totals["models"]["strong"]["prompt_tokens"] == totals["cloud"]["tokens"]["strong"]["prompt"] == billed
    assert sum(line["prompt_tokens"] for line in audit() if line["event"] == "cloud_result") == billed


async def test_a_call_is_listed_while_it_hangs_and_after_its_caller_leaves(gateway, local, cloud, audit):
    local.rating, cloud.script = rated(False), [answer(["late"], delay=30)]
    asking = asyncio.create_task(gateway.post(CHAT, body_of(CHAT, ALLOWED)))
    while not cloud.received:
        await asyncio.sleep(0.005)
    [row] = await activity(gateway)
    assert (row["model"], row["sent_to"], row["outcome"], row["ended_at"]) == ("strong", ["strong"], "pending", None)
    assert (await stats(gateway))["cloud"]["calls"] == {"strong": {"answer": 1}}
    asking.cancel()
    await asyncio.wait_for(cloud.abandoned.wait(), 10)
    assert [row["outcome"] for row in await activity(gateway)] == ["cancelled"]
    assert (audit()[-1]["event"], audit()[-1]["status"]) == ("cloud_result", 499)
