"""Tool calls and structured output are held until whole and valid; plain text is not."""

import asyncio
import json
import re

import pytest

from minicpm_runtime.core.events import Finished, ReasoningDelta, TextDelta, Usage
from support.gateway import CHAT, MESSAGES
from support.policy import (
    ALLOWED,
    CALLED,
    CUT,
    LOCAL_ONLY,
    PATH_SCHEMA,
    REDACTED,
    body_of,
    call,
    ends_in_error,
    for_ever,
    policy_config,
    rated,
    said,
    who,
)
from support.upstreams import FORMATS, Call, MockUpstream, Thought, answer

TOOL, SCHEMA = {"tool": True}, {"schema": PATH_SCHEMA}
LOOPED = Finished("repetition", Usage())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("asked", "script", "fault"),
    [
        (TOOL, [call(arguments='{"path": "BAD'), [CALLED]], "is not JSON"),
        (TOOL, [call(arguments='{"path": ["BAD"]}'), [CALLED]], "breaks 'type' at #/properties/path"),
        (TOOL, [call(), call("BAD"), [CALLED]], "not offered"),
        (TOOL, [call(arguments='{"path": "BAD"}'), [CUT]], "token limit"),
        (TOOL | {"tool_choice": "none"}, [call(), [CALLED]], "tool_choice forbids"),
        (TOOL | {"tool_choice": "required"}, said("BAD"), "lacks the required tool call"),
        (SCHEMA, said('{"BAD"', ": 1}"), "breaks 'required'"),
        (SCHEMA, said("BAD"), "is not JSON"),
        (SCHEMA, said('{"path": "BAD"}', end=CUT), "token limit"),
        ({"response_format": {"type": "json_object"}}, said('["BAD"]'), "breaks 'type'"),
        ({}, [[TextDelta("BAD BAD"), LOOPED]], "repeating itself"),
    ],
)
async def test_bad_output_is_never_delivered(gateway, local, cloud, stream, asked, script, fault):
    local.answer = script
    refused = await gateway.post(CHAT, body_of(CHAT, LOCAL_ONLY, stream=stream, **asked))
    assert (refused.status, refused.json["error"]["code"]) == (502, "invalid_output")
    assert fault in refused.text and "BAD" not in refused.text and not cloud.received
    cloud.script = [[Call("c", "read", '{"path": "a"}') if asked.get("tool_choice") == "required" else '{"path": "a"}']]
    taken = await gateway.post(CHAT, body_of(CHAT, ALLOWED, stream=stream, **asked))
    assert (taken.status, who(taken)) == (200, "strong") and "BAD" not in taken.text and not ends_in_error(taken)


async def test_one_call_too_many_is_refused(gateway, local):
    local.answer = [call(), call(), [CALLED]]
    body = body_of(CHAT, LOCAL_ONLY, tool=True)
    statuses = [(await gateway.post(CHAT, body | {"parallel_tool_calls": many})).status for many in (True, False)]
    assert statuses == [200, 502]


async def test_an_empty_reply_gives_way_only_where_another_model_may_answer(gateway, local):
    local.answer = [[ReasoningDelta("hm")], [CUT]]
    replies = [await gateway.post(CHAT, body_of(CHAT, policy)) for policy in (LOCAL_ONLY, ALLOWED)]
    assert [(reply.status, who(reply)) for reply in replies] == [(200, "local"), (200, "strong")]


@pytest.mark.parametrize("limit", [0, 1])
async def test_warming_the_local_cache_sends_nothing_to_the_cloud(gateway, local, cloud, limit):
    local.answer = [[CUT]]  # its one token opened a thought or a call
    reply = await gateway.post(MESSAGES, body_of(MESSAGES, ALLOWED, tool=True) | {"max_tokens": limit})
    assert (reply.status, who(reply), cloud.received) == (200, "local", [])


@pytest.mark.parametrize("protocol", FORMATS)
async def test_text_streams_while_the_call_after_it_waits(gateway, local, cloud, protocol):
    release = asyncio.Event()
    local.answer = [
        [ReasoningDelta("thought")],
        [TextDelta("Looking")],
        call(arguments='"BAD"'),
        release.wait,
        [CALLED],
    ]
    async with gateway.stream(protocol, body_of(protocol, ALLOWED, tool=True, stream=True)) as reply:
        assert b"thought" in await reply.content.readuntil(b"Looking")
        release.set()
        rest = await reply.text()
    assert "BAD" not in rest and "withheld" in rest and not cloud.received


async def test_reasoning_streams_where_no_other_model_may_take_over(gateway, local):
    local.answer = [[ReasoningDelta("thought")], for_ever]
    async with gateway.stream(CHAT, body_of(CHAT, LOCAL_ONLY, schema=PATH_SCHEMA, stream=True)) as reply:
        assert (await reply.content.readuntil(b"thought")).endswith(b"thought")


@pytest.mark.parametrize("protocol", FORMATS)
@pytest.mark.parametrize("stream", [False, True])
async def test_relayed_replies_are_validated_too(serve, cloud, protocol, stream):
    """Both models speak the caller's protocol, so their own bytes are what is held."""
    bad, good = (["Hm ", Call("c1", "read", arguments)] for arguments in ('{"BAD": 1}', '{"path": "GOOD"}'))
    async with MockUpstream([good, bad[1:], bad[1:]]) as studio:
        config = policy_config(cloud.url, "max_local_tools = 1", cloud=protocol)
        config = config.replace('"local"\n        llm_client = "runtime"', '"local"\nllm_client = "own"')
        client = f'[llm_clients.own]\nformat = "{protocol}"\nbase_url = "{studio.url}/v1"\ntrusted = true\n'
        gateway = await serve(text=client + config)
        studio.script.insert(0, ['{"simple": true, "confidence": 1}'])
        cloud.script = [good, answer(bad)]
        replies = [await gateway.post(protocol, body_of(protocol, ALLOWED, tool=True, stream=stream)) for _ in range(3)]
    assert [who(reply) for reply in replies] == ["local", "strong", "strong"]
    assert all("future_field" in reply.text and not ends_in_error(reply) for reply in replies[:2])
    assert "withheld" in replies[2].text and '"c1"' not in replies[2].text


async def test_a_placeholder_copied_from_earlier_reasoning_never_lands_in_a_file(serve, local, cloud):
    gateway, local.rating = await serve(cloud=MESSAGES), rated(False)
    body = body_of(MESSAGES, REDACTED, "password=Orch1d-77x", tool=True)
    await gateway.post(MESSAGES, body)
    (mask,) = re.findall(r"\[\[SECRET_\w+\]\]", json.dumps(cloud.last))
    arguments = json.dumps({"path": mask})
    cloud.script = [[Thought(f"I will use {mask}"), "Ready."], [Call("c", "read", arguments)]]
    thought = {"role": "assistant", "content": (await gateway.post(MESSAGES, body)).json["content"]}
    local.rating, local.answer = rated(True), [call(arguments=arguments), [CALLED]]

    async def continuing(opening):
        turns = [{"role": "user", "content": opening}, thought, {"role": "user", "content": "Save it"}]
        return await gateway.post(MESSAGES, body | {"messages": turns})

    taken_over, stale, quoted = [await continuing(text) for text in ("password=Orch1d-77x", "(dropped)", mask)]
    lookalike = "[[SECRET_0123456789abcdef]]"
    local.answer = [call(arguments=json.dumps({"path": lookalike})), [CALLED]]
    copied = await continuing(lookalike)
    assert (who(taken_over), taken_over.json["content"][0]["input"]) == ("strong", {"path": "Orch1d-77x"})
    assert stale.status == quoted.status == 400 and mask not in stale.text
    assert (who(copied), copied.json["content"][0]["input"]) == ("local", {"path": lookalike})
