"""/v1/embeddings: OpenAI's protocol over a local model, and the data policy on the way to an upstream."""

import json
from array import array

import openai
import pytest
from aiohttp import web

from minicpm_runtime.core.encoding import Embeddings
from minicpm_runtime.core.errors import ConfigError, ContextOverflowError
from minicpm_runtime.gateway.config.file import parse_config
from minicpm_runtime.gateway.keys import KeyStore
from support.gateway import CHAT, Callers, greeting, running_gateway
from support.policy import PlayedWorker
from support.upstreams import MockUpstream

MODEL = "all-minilm-l6-v2"
SECRET = "tr0ub4dor-9x"


class LengthEmbedder:
    async def embed(self, inputs):
        if any(len(text) > 100 for text in inputs):
            raise ContextOverflowError(101, 100)
        return Embeddings([array("f", [len(text), 0.5, -1]).tobytes() for text in inputs], [2] * len(inputs))


async def upstream_embeddings(request, body):
    assert request.path == "/v1/embeddings" and set(body) <= {"model", "input", "encoding_format", "dimensions"}
    data = [{"object": "embedding", "index": 0, "embedding": [0.25]}]
    usage = {"prompt_tokens": 7, "total_tokens": 7}
    return web.json_response({"object": "list", "data": data, "model": body["model"], "usage": usage})


def config(url, more=""):
    router = 'type = "capability_router", text_target = "text", strong_target = "strong"'
    return f"""
        [llm_clients]
        cloud = {{format = "openai_chat", base_url = "{url}/v1", max_retries = 0}}
        own = {{format = "openai_chat", base_url = "{url}/v1", trusted = true}}
        claude = {{format = "anthropic_messages", base_url = "{url}"}}
        [targets]
        text = {{id = "local", llm_client = "runtime"}}
        strong = {{id = "strong", llm_client = "cloud"}}
        far = {{id = "far-vectors", llm_client = "cloud"}}
        near = {{id = "near-vectors", llm_client = "own"}}
        here = {{id = "{MODEL}", llm_client = "runtime"}}
        claude = {{id = "claude", llm_client = "claude"}}
        [routes]
        alias = {{id = "text-embedding-3-small", type = "passthrough", target = "here"}}
        plain = {{id = "plain", type = "passthrough", target = "far"}}
        claude = {{id = "claude", type = "passthrough", target = "claude"}}
        none = {{id = "none", {router}, policy = "cloud_redacted"}}
        own = {{id = "own", {router}, policy = "local_only", embedding_target = "near"}}
        redacted = {{id = "redacted", {router}, policy = "cloud_redacted", embedding_target = "far"}}
        allowed = {{id = "allowed", {router}, policy = "cloud_allowed", embedding_target = "far"}}
        {more}
    """


@pytest.fixture
async def cloud():
    async with MockUpstream([upstream_embeddings]) as mock:
        yield mock


@pytest.fixture
async def gateway(cloud, tmp_path):
    options = {"embedders": {MODEL: LengthEmbedder()}, "home": tmp_path, "audit_log": tmp_path / "audit.jsonl"}
    async with running_gateway(config(cloud.url), PlayedWorker(), **options) as callers:
        yield callers


def embed(callers, model, text, **fields):
    return callers.send("POST", "/v1/embeddings", json={"model": model, "input": text, **fields})


@pytest.mark.parametrize("model", [MODEL, "text-embedding-3-small"])
@pytest.mark.parametrize("encoding", [openai.omit, "float"])  # left out, the SDK asks for base64 and decodes it
async def test_the_sdk_gets_vectors_in_order_with_usage(gateway, cloud, model, encoding):
    reply = await gateway.openai().embeddings.create(model=model, input=["a", "bcd"], encoding_format=encoding)
    assert [(row.index, row.embedding) for row in reply.data] == [(0, [1, 0.5, -1]), (1, [3, 0.5, -1])]
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == (MODEL, 4, 4)
    assert not cloud.received


@pytest.mark.parametrize(
    ("model", "text", "fields", "status", "words"),
    [
        (MODEL, [[1, 2]], {}, 400, "check_embedding_ctx_length=False"),
        (MODEL, [1, 2], {}, 400, "send text"),
        (MODEL, [], {}, 400, "from 1 to 2,048"),
        (MODEL, ["a"] * 2049, {}, 400, "from 1 to 2,048"),
        (MODEL, ["a", ""], {}, 400, "input[1]: is empty"),
        (MODEL, None, {}, 400, "input"),
        (MODEL, "a" * 101, {}, 400, "too long"),
        (MODEL, "a", {"dimensions": 2}, 400, "gives 3"),
        (MODEL, "a", {"encoding_format": "int8"}, 400, "encoding_format"),
        ("ada", "a", {}, 404, MODEL),
        ("local", "a", {}, 400, MODEL),
        ("none", "a", {}, 400, MODEL),
        ("claude", "a", {}, 400, MODEL),
        ("redacted", [[1, 2]], {}, 400, "send text"),
    ],
)
async def test_a_refusal_names_its_cause_and_sends_nothing(gateway, cloud, model, text, fields, status, words):
    reply = await embed(gateway, model, text, **fields)
    assert reply.status == status and words in reply.json["error"]["message"]
    assert not cloud.received


async def test_a_conversation_sent_to_an_embedding_model_is_refused(gateway):
    reply = await gateway.post(CHAT, greeting(CHAT, "text-embedding-3-small"))
    assert reply.status == 400 and "/v1/embeddings" in reply.text


@pytest.mark.parametrize(("model", "target"), [("own", "near"), ("allowed", "far"), ("plain", "far")])
@pytest.mark.parametrize("text", [f"DB_PASSWORD={SECRET}", [[1, 2]]])
async def test_input_goes_as_it_came_where_the_policy_allows(gateway, cloud, model, target, text):
    reply = await embed(gateway, model, text, dimensions=1)
    assert cloud.last == {"model": f"{target}-vectors", "input": text, "dimensions": 1}
    assert reply.json["data"][0]["embedding"] == [0.25]
    [row] = (await gateway.send("GET", "/v1/activity")).json["requests"]
    assert (row["operation"], row["outcome"], row["sent_to"]) == ("embed", "ok", ["far-vectors"] * (target == "far"))


async def test_a_redacted_route_masks_each_text_and_audits_the_call(gateway, cloud, tmp_path):
    reply = await embed(
        gateway, "redacted", [f"DB_PASSWORD={SECRET}", "plain", f"it was {SECRET}", "plain"], user="kim"
    )
    mask = cloud.last["input"][0].removeprefix("DB_PASSWORD=")
    assert mask.startswith("[[SECRET_") and cloud.last["input"][1:] == ["plain", f"it was {mask}", "plain"]
    call, result = map(json.loads, (tmp_path / "audit.jsonl").read_text().splitlines())
    assert (call["id"], call["purpose"]) == (reply.headers["x-minicpm-audit-id"], "embed")
    assert (call["redactions"], result["prompt_tokens"]) == ({"assignment": 2}, 7)


async def test_a_route_key_opens_the_local_models_and_no_looser_route(gateway, cloud, tmp_path):
    store = KeyStore(tmp_path)
    agent = Callers(gateway.url, gateway.session, store.secret(store.issue("own", "local_only", "agent")))
    statuses = [(await embed(agent, model, "a")).status for model in (MODEL, "redacted", "allowed", "plain")]
    assert statuses == [200, 403, 403, 403] and not cloud.received


def test_a_cloud_embedding_target_counts_towards_a_routes_policy():
    route = 'x = {id = "x", type = "capability_router", text_target = "text", embedding_target = "far", %s}'
    with pytest.raises(ConfigError, match="embedding_target: is outside the trust boundary"):
        parse_config(config("http://127.0.0.1:1", route % 'policy = "local_only"'))
    parsed = parse_config(config("http://127.0.0.1:1", route % 'policy = "cloud_allowed", strong_target = "here"'))
    assert parsed.route_policy(parsed.routes["x"]) == "cloud_allowed"


async def test_an_unknown_model_still_goes_to_the_fallback_client(cloud):
    text = f'fallback_client = "cloud"\n[llm_clients.cloud]\nformat = "openai_chat"\nbase_url = "{cloud.url}/v1"'
    async with running_gateway(text, embedders={MODEL: LengthEmbedder()}) as gateway:
        assert (await embed(gateway, MODEL, "a")).status == 200 and not cloud.received
        assert (await embed(gateway, "ada", "a")).json["model"] == "ada"
