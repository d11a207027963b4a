"""What the gateway reads from an upstream's errors, and what it does about them."""

import json

import pytest

from minicpm_runtime.core.errors import ConfigError
from minicpm_runtime.gateway.config.file import parse_config
from minicpm_runtime.protocols.failures import read_error_body
from minicpm_runtime.protocols.providers import HOSTED, PROVIDERS, SELF_HOSTED, find_provider
from support.gateway import CHAT, MESSAGES, RESPONSES, greeting, running_gateway, upstream_config
from support.upstreams import FORMATS, answer, refusal


def refusing(field, message, status=400):
    async def handle(request, body):
        return await (refusal(status, {"error": {"message": message}}) if field(body) else answer(["a END b"]))(
            request, body
        )

    return handle


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (400, "The number of tokens to keep from the initial prompt is greater than the context length"),
        (400, "The input (281421 tokens) is longer than the model's context length (204800 tokens)."),
        (500, "Context size has been exceeded."),
        (400, "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575)."),
        (400, "This model's maximum prompt length is 131072 but the request contains 537812 tokens."),
        (400, "Please reduce the length of the messages or completion."),
        (400, "Your request exceeded model token limit: 262144"),
    ],
)
def test_overflow_in_each_providers_words(status, message):
    for body in ({"error": {"message": message}}, [{"error": {"code": 400, "message": message}}], {"error": message}):
        failure = read_error_body(status, json.dumps(body).encode())
        assert (failure.status, failure.code, failure.message) == (400, "context_length_exceeded", message)


def test_a_rate_limit_is_no_overflow():
    assert read_error_body(429, b'{"error": "Please reduce the length of the messages"}').status == 429


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"message": {"detail": [{"loc": ["body", "seed"], "msg": "Not permitted"}]}}, "seed: Not permitted"),
        ({"error": {"message": "Provider returned error", "metadata": {"raw": "No."}}}, "Provider returned error: No."),
    ],
)
def test_nested_errors_are_read_as_words(body, message):
    assert read_error_body(400, json.dumps(body).encode()).message == message


@pytest.mark.parametrize("caller", FORMATS)
@pytest.mark.parametrize("served", FORMATS)
async def test_a_refused_hint_is_left_out_remembered_and_reported(gateway, upstream, caller, served):
    upstream.script = [refusing(lambda body: "temperature" in body, "Unsupported parameter: 'temperature'.")]
    for stream in (True, False):
        reply = await gateway.post(caller, greeting(caller, served, temperature=0.5, stream=stream))
        assert (reply.status, reply.headers["x-minicpm-dropped"]) == (200, "temperature")
    assert ["temperature" in each.body for each in upstream.received] == [True, False, False]


@pytest.mark.parametrize(
    ("protocol", "fields", "message"),
    [
        (CHAT, {"temperature": 9}, "temperature must be at most 2"),
        (CHAT, {"logprobs": True}, "Unsupported parameter: 'logprobs'"),
        (CHAT, {"provider": {"zdr": True}}, "This provider is not supported"),
        (RESPONSES, {"store": False}, "Unsupported parameter: 'store'"),
    ],
)
async def test_other_refusals_reach_the_caller(gateway, upstream, protocol, fields, message):
    upstream.script = [refusal(400, {"error": {"message": message}})]
    reply = await gateway.post(protocol, greeting(protocol, protocol, **fields))
    assert (reply.status, reply.json["error"]["message"], len(upstream.received)) == (400, message, 1)


async def test_nothing_is_remembered_if_leaving_it_out_did_not_help(gateway, upstream):
    upstream.script = [*[refusal(400, {"error": {"message": "seed is unsupported"}})] * 2, ["ok"]]
    assert [(await gateway.post(CHAT, greeting(CHAT, CHAT, seed=1))).status for _ in range(2)] == [400, 200]
    assert upstream.last["seed"] == 1


async def test_what_the_config_sets_is_never_taken_out(upstream):
    upstream.script = [refusal(400, {"error": {"message": "seed is unsupported"}})]
    async with running_gateway(upstream_config(upstream.url, target_keys="extra_body = { seed = 1 }")) as gateway:
        assert (await gateway.post(CHAT, greeting(CHAT, CHAT))).status == 400
    assert len(upstream.received) == 1


@pytest.mark.parametrize("stream", [True, False])
async def test_the_gateway_applies_stop_strings_that_are_refused(gateway, upstream, stream):
    upstream.script = [refusing(lambda body: "stop" in body, "Unsupported parameter: 'stop' is not supported.")]
    reply = await gateway.post(CHAT, greeting(CHAT, CHAT, stop="END", stream=stream))
    choices = [frame["choices"][0] for frame in reply.frames[:-1] or [reply.json]]
    assert "".join((each.get("delta") or each.get("message", {})).get("content", "") for each in choices) == "a "


async def test_a_limit_above_the_models_is_lowered(gateway, upstream):
    message = "max_tokens is too large: 32000. This model supports at most 16384 completion tokens."
    upstream.script = [refusing(lambda body: body["max_completion_tokens"] > 16384, message)]
    for limit in (32000, 32000, 100):
        assert (await gateway.post(MESSAGES, greeting(MESSAGES, CHAT, max_tokens=limit))).status == 200
    assert [each.body["max_completion_tokens"] for each in upstream.received] == [32000, 16384, 16384, 100]


async def test_an_unknown_beta_is_left_out(gateway, upstream):
    upstream.script = [
        refusal(400, {"error": {"message": "Unexpected value(s) for the `anthropic-beta` header."}}),
        ["ok"],
    ]
    reply = await gateway.post(MESSAGES, greeting(MESSAGES, MESSAGES), {"anthropic-beta": "new-2027-01-01"})
    assert (reply.status, reply.headers["x-minicpm-dropped"]) == (200, "anthropic-beta")
    assert [each.headers.get("anthropic-beta") for each in upstream.received] == ["new-2027-01-01", None]


async def test_a_target_can_omit_fields(upstream):
    config = upstream_config(upstream.url, target_keys='omit_fields = ["seed", "messages.name"]')
    async with running_gateway(config) as gateway:
        messages = [{"role": "user", "content": "name", "name": "kim"}]
        reply = await gateway.post(CHAT, greeting(CHAT, CHAT, seed=1, messages=messages))
    assert upstream.last == {"model": f"{CHAT}-model", "messages": [{"role": "user", "content": "name"}]}
    assert reply.headers["x-minicpm-dropped"] == "seed, messages.name"


@pytest.mark.parametrize("name", PROVIDERS)
def test_each_provider_is_found_by_its_base_url(name):
    row = PROVIDERS[name]
    url = row.base_url or "https://mine.openai.azure.com/openai/v1"
    assert find_provider(None, url, row.formats[0], row.self_hosted) is row


def test_other_addresses_get_general_rules():
    assert find_provider(None, "https://api.openai.com.example.test/v1", CHAT, False) is HOSTED
    assert find_provider(None, "http://127.0.0.1:11434/v1", CHAT, False) is HOSTED
    assert find_provider(None, "http://127.0.0.1:9/v1", CHAT, True) is SELF_HOSTED


def test_a_misspelt_provider_is_a_mistake():
    with pytest.raises(ConfigError, match=r'provider: .*did you mean "gemini"'):
        parse_config(upstream_config("http://127.0.0.1:9", 'provider = "gemni"'))


@pytest.mark.parametrize(("key", "header"), [("0123abcd", "api-key"), ("eyJ0.a.b", "authorization")])
async def test_azure_gets_a_key_or_a_token_in_its_own_header(upstream, monkeypatch, key, header):
    monkeypatch.setenv("A_KEY", key)
    async with running_gateway(upstream_config(upstream.url, 'provider = "azure"\napi_key_env = "A_KEY"')) as gateway:
        await gateway.post(CHAT, greeting(CHAT, CHAT))
    assert [name for name, value in upstream.received[0].headers.items() if key in value] == [header]
