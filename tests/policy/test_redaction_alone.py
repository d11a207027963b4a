"""A passthrough under `cloud_redacted` masks as a capability_router does, with no local chat model."""

import json
import re

import pytest

from minicpm_runtime.core.errors import ConfigError
from minicpm_runtime.gateway.config.file import parse_config
from support.gateway import CHAT, MESSAGES, running_gateway
from support.policy import body_of, why
from support.upstreams import FORMATS, Call, answer, refusal

ADDRESS = "kim.lee@corp.test"


def config(url, format=MESSAGES, keys='policy = "cloud_redacted"'):
    return f"""
        [llm_clients.cloud]
        format = "{format}"
        base_url = "{url}/v1"
        [targets.strong]
        id = "strong"
        llm_client = "cloud"
        [routes.masked]
        id = "masked"
        type = "passthrough"
        target = "strong"
        {keys}"""


async def use_the_placeholder(request, body):
    placeholder = re.search(r"\[\[\w+\]\]", json.dumps(body["messages"]))[0]
    return await answer([Call("c", "read", json.dumps({"path": placeholder}))])(request, body)


@pytest.mark.parametrize("protocol", FORMATS)
async def test_a_request_leaves_masked_and_its_reply_is_restored(cloud, tmp_path, audit, protocol):
    cloud.script = [use_the_placeholder]
    async with running_gateway(config(cloud.url), audit_log=tmp_path / "audit.jsonl") as gateway:
        reply = await gateway.post(protocol, body_of(protocol, "minicpm", f"Mail {ADDRESS}", tool=True))
    assert ADDRESS in reply.text and ADDRESS not in repr(cloud.received)
    assert (why(reply), reply.headers["x-minicpm-redactions"]) == ("passthrough; cloud_redacted", "email=1")
    assert [line["event"] for line in audit()] == ["decision", "cloud_call", "cloud_result"]


async def test_a_target_on_a_trusted_client_gets_masked_text_too(cloud):
    cloud.script = [use_the_placeholder]
    text = config(cloud.url).replace("[targets.strong]", "trusted = true\n[targets.strong]")
    parsed = parse_config(text)
    assert parsed.route_policy(parsed.routes["masked"]) == "cloud_redacted"
    async with running_gateway(text) as gateway:
        reply = await gateway.post(CHAT, body_of(CHAT, "masked", f"Mail {ADDRESS}", tool=True))
    assert ADDRESS in reply.text and ADDRESS not in repr(cloud.received)


async def test_a_count_is_masked_and_an_image_never_leaves(cloud):
    cloud.script = [refusal(200, {"input_tokens": 7})]
    async with running_gateway(config(cloud.url)) as gateway:
        counted = await gateway.send("POST", "/v1/messages/count_tokens", json=body_of(MESSAGES, "masked", ADDRESS))
        for path in ("/v1/messages", "/v1/messages/count_tokens"):
            refused = await gateway.send("POST", path, json=body_of(MESSAGES, "masked", image=True))
            assert refused.status == 400 and "cannot be masked" in refused.text
    assert counted.json["input_tokens"] == 7
    assert len(cloud.received) == 1 and ADDRESS not in repr(cloud.received)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ('policy = "local_only"', 'policy: "local_only" is not valid'),
        ('subagents = { type = "passthrough", target = "strong", policy = "cloud_redacted" }', "policy: unknown key"),
    ],
)
def test_a_policy_that_would_not_hold_is_refused(keys, message):
    with pytest.raises(ConfigError, match=message):
        parse_config(config("http://127.0.0.1:1", CHAT, keys))


async def fill_in(cloud, text):
    """Asks for the text at the mark."""
    prompt, suffix = text.split("|")
    async with running_gateway(config(cloud.url, CHAT)) as gateway:
        body = {"model": "masked", "prompt": prompt, "suffix": suffix}
        return await gateway.send("POST", "/v1/completions", json=body)


@pytest.mark.parametrize(
    ("text", "before", "after"),
    [
        ("user,password\nada,Maple_2153\n|bob,Birch_7781\n", "user,password\nada,#\n", "bob,#\n"),
        ('password = "Ma\\"ple_2153"\né = |1', 'password = "#"\né = ', "1"),
        (f"To {ADDRESS}|, {ADDRESS}", "To #", ", #"),
        (f"To {ADDRESS}, |{ADDRESS}", "To #, ", "#"),
        ("id AKIAQ3EGRZ7X2MB4TK5W|next", "id #", "next"),
        ('db_password = "Maple|_2153"', 'db_password = "#', '#"'),
        ("a ghp_a1B2c3D4e5F6g7H8|i9J0k1L2m3N4o5P6q7R8 b", "a #", "# b"),
        ("To kim.l|ee@corp.test now", "To #", "# now"),
        ("|x = 1", "", "x = 1"),
    ],
)
async def test_a_prompt_and_its_suffix_are_masked_as_one_text(cloud, text, before, after):
    assert (await fill_in(cloud, text)).status == 200
    sent = re.sub(r"\[\[\w+\]\]", "#", cloud.last["messages"][-1]["content"])
    assert sent == f"<before>{before}</before>\n<after>{after}</after>"


@pytest.mark.parametrize("bound", [4155552671, 4111111111111111])
async def test_a_bound_that_moves_into_a_description_is_no_secret(cloud, bound):
    number = {"type": "integer", "description": "Phone or card number", "maximum": bound}
    cloud.script, schema = [['{"to": 1}']], {"type": "object", "properties": {"to": number}}
    async with running_gateway(config(cloud.url)) as gateway:
        reply = await gateway.post(CHAT, body_of(CHAT, "masked", schema=schema))
    assert reply.status == 200, reply.text
    assert f'Limits: {{"maximum":{bound}}}' in str(cloud.last)
