"""A real llama-server as the upstream. It speaks all three protocols, each in its own way."""

import json
import socket
import subprocess
import urllib.request

import pytest

from support.daemon import wait_for
from support.gateway import CHAT, MESSAGES, RESPONSES, greeting, running_gateway, upstream_config
from support.upstreams import FORMATS

QUESTION = "What is the capital of France? Answer in one short sentence."
LIMIT = {CHAT: "max_completion_tokens", RESPONSES: "max_output_tokens", MESSAGES: "max_tokens"}


@pytest.fixture(scope="module")
def llama_url(llama_cpp, smollm2_135m):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, direct = f"http://127.0.0.1:{port}", urllib.request.build_opener(urllib.request.ProxyHandler({}))
    command = [llama_cpp("llama-server"), "-m", smollm2_135m, "--port", str(port), "-c", "512", "-np", "1", "-t", "1"]

    def is_up():
        assert server.poll() is None
        try:
            with direct.open(f"{url}/health"):
                return True
        except OSError:
            return False

    with subprocess.Popen(
        [*command, "--device", "none"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            wait_for(is_up)
            yield url
        finally:
            server.kill()


@pytest.fixture
async def gateway(llama_url):
    async with running_gateway(upstream_config(llama_url, 'trusted = true\nprovider = "llama-server"')) as callers:
        yield callers


async def answer_text(gateway, caller, body, stream):
    if caller == MESSAGES:
        api = gateway.anthropic().messages
        if not stream:
            return (await api.create(**body, extra_body={"temperature": 0})).content[0].text
        async with api.stream(**body, extra_body={"temperature": 0}) as events:
            return await events.get_final_text()
    api = gateway.openai().responses if caller == RESPONSES else gateway.openai().chat.completions
    if stream:
        async with api.stream(**body, temperature=0) as events:
            reply = await (events.get_final_response() if caller == RESPONSES else events.get_final_completion())
    else:
        reply = await api.create(**body, temperature=0)
    return reply.output_text if caller == RESPONSES else reply.choices[0].message.content


@pytest.mark.parametrize("caller", FORMATS)
@pytest.mark.parametrize(
    "served", [CHAT, *(pytest.param(name, marks=pytest.mark.slow) for name in (RESPONSES, MESSAGES))]
)
async def test_every_pair_gets_the_models_answer(gateway, caller, served):
    body = greeting(caller, served, QUESTION) | {LIMIT[caller]: 60}
    whole, streamed = [await answer_text(gateway, caller, body, stream) for stream in (False, True)]
    assert "Paris" in whole and "Paris" in streamed


async def test_an_output_schema_is_enforced_through_a_translation(gateway):
    schema = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
    output = {"format": {"type": "json_schema", "schema": schema | {"additionalProperties": False}}}
    text = await answer_text(gateway, MESSAGES, greeting(MESSAGES, CHAT, QUESTION, output_config=output), stream=True)
    assert json.loads(text)["city"] in ("Paris", "Rome")


async def test_its_token_count_matches_its_usage(gateway):
    body = greeting(MESSAGES, MESSAGES, QUESTION, max_tokens=1)
    counted = (await gateway.send("POST", "/v1/messages/count_tokens", json=body)).json["input_tokens"]
    usage = (await gateway.post(MESSAGES, body | {"model": CHAT})).json["usage"]
    assert counted == usage["input_tokens"] + usage["cache_read_input_tokens"]


@pytest.mark.parametrize("served", FORMATS)
@pytest.mark.parametrize("stream", [False, True])
async def test_its_overflow_makes_clients_compact(gateway, served, stream):
    reply = await gateway.post(CHAT, greeting(CHAT, served, "word " * 1000, stream=stream))
    assert (reply.status, reply.json["error"]["code"]) == (400, "context_length_exceeded")
