"""/v1/completions, /tokenize, `n` and prefills on SmolLM2-135M, against transformers and the tokenizers library."""

import aiohttp
import pytest
from tokenizers import Tokenizer

from support.daemon import Installation
from support.gateway import CHAT, MESSAGES, Callers, greeting

pytestmark = pytest.mark.slow

PROMPT = "The capital of France is"


@pytest.fixture(scope="module", params=["webgpu", "llama.cpp"])
def daemon(request, tmp_path_factory, smollm2_135m, llama_cpp):
    if request.param == "llama.cpp":
        llama_cpp("llama-server")
    installation = Installation(tmp_path_factory.mktemp("daemon"), MINICPM_RUNTIME_BACKEND=request.param)
    with installation.with_model(path=smollm2_135m).start() as running:
        yield running


@pytest.fixture
async def gateway(daemon):
    async with aiohttp.ClientSession() as session:
        yield Callers(daemon.url, session, daemon.key)


async def complete(gateway, **fields):
    body = {"model": "tiny", "prompt": PROMPT, "max_tokens": 2, "temperature": 0, **fields}
    return await gateway.send("POST", "/v1/completions", json=body)


async def test_a_prompt_is_continued_as_text_or_as_its_tokens(gateway, smollm2_135m_checkpoint):
    reference, text = Tokenizer.from_file(str(smollm2_135m_checkpoint / "tokenizer.json")), "<|im_start|>Zoë 猎 12"
    tokenized = (await gateway.send("POST", "/tokenize", json={"content": text, "with_pieces": True})).json["tokens"]
    assert [token["id"] for token in tokenized] == reference.encode(text).ids
    assert (
        b"".join(bytes(t["piece"]) if type(t["piece"]) is list else t["piece"].encode() for t in tokenized)
        == text.encode()
    )
    for prompt in PROMPT, reference.encode(PROMPT).ids:
        assert (await complete(gateway, prompt=prompt)).json["choices"][0]["text"] == " Paris."
    for field, fields in ("suffix", {"suffix": "."}), ("prompt", {"prompt": ""}), ("prompt", {"prompt": [1 << 20]}):
        assert (await complete(gateway, **fields)).json["error"]["param"] == field


async def test_an_echo_is_scored_whole_and_streamed(gateway):
    [whole] = (await complete(gateway, echo=True, logprobs=2)).json["choices"]
    scores = whole["logprobs"]
    assert whole["text"] == "".join(scores["tokens"]) == f"{PROMPT} Paris."
    assert scores["text_offset"] == [0, 3, 11, 14, 21, 24, 30]
    assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
    chunks = [
        frame["choices"][0] for frame in (await complete(gateway, echo=True, logprobs=2, stream=True)).frames[:-1]
    ]
    assert [offset for chunk in chunks for offset in chunk["logprobs"]["text_offset"]] == scores["text_offset"]
    [alone] = (await complete(gateway, prompt="The", echo=True, logprobs=0, max_tokens=0)).json["choices"]
    assert (alone["text"], alone["logprobs"]["tokens"]) == ("The", ["The"])


async def test_the_scores_are_those_of_transformers(gateway, smollm2_135m_checkpoint):
    import torch
    from transformers import AutoModelForCausalLM

    ids = (await gateway.send("POST", "/tokenize", json={"prompt": f"{PROMPT} not Rome"})).json["tokens"]
    model = AutoModelForCausalLM.from_pretrained(smollm2_135m_checkpoint, dtype=torch.float32)
    expected = model(torch.tensor([ids])).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist()
    [choice] = (await complete(gateway, prompt=ids, echo=True, logprobs=1, max_tokens=0)).json["choices"]
    assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=0.05)


async def test_choices_differ_and_share_one_prefill(gateway, request):
    body = greeting(
        CHAT, "tiny", "Name any one animal, plant, town or colour.", n=3, max_tokens=4, temperature=2, seed=1
    )
    reply = (await gateway.post(CHAT, body)).json
    assert len({choice["message"]["content"] for choice in reply["choices"]}) > 1
    assert reply["usage"]["prompt_tokens"] == (await gateway.send("POST", "/tokenize", json=body)).json["count"]
    if request.node.callspec.params["daemon"] == "llama.cpp":
        return  # each of its slots has a cache of its own
    for row in (await gateway.send("GET", "/v1/activity")).json["requests"][-2:]:
        assert row["usage"]["cached_tokens"] >= row["usage"]["prompt_tokens"] - 16


async def test_a_prefill_that_ends_in_a_space_is_healed_and_the_stream_opens_with_its_count(gateway):
    turns = [
        {"role": "user", "content": "What is the capital of France?"},
        {"role": "assistant", "content": f"{PROMPT} "},
    ]
    body = greeting(MESSAGES, "tiny", messages=turns, max_tokens=1, temperature=0, stream=True)
    start, _, delta, _, end, _ = (
        frame for frame in (await gateway.post(MESSAGES, body)).frames if frame["type"] != "ping"
    )
    assert delta["delta"]["text"] == "Paris"
    assert start["message"]["usage"] | {"output_tokens": 1} == end["usage"] and end["usage"]["input_tokens"]
