"""Embedding models, against transformers, sentence-transformers and llama.cpp."""

import json
import subprocess

import numpy as np
import pytest
from tokenizers import Tokenizer

from minicpm_runtime import InvalidRequestError, MiniCPMError, ModelFileError, embed
from minicpm_runtime.core.encoding import EmbedRequest
from minicpm_runtime.core.engine_options import EngineOptions
from minicpm_runtime.manifests import MODELS
from minicpm_runtime.store.store import Store
from minicpm_runtime.worker.encoders.loader import load_encoder
from support.encoders import PROSE, VOCAB, bert_checkpoint, tiny_embedder

CHECKED = EngineOptions(checked_shaders=True)
TEXTS = [PROSE[:150], "", "Café NAÏVE 你好 [SEP] 🙂", "what is a KV cache?"]


def hidden_states(model, folder, text):
    import torch

    return model(torch.tensor([Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids]))[0][0].numpy()


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_embedder(tmp_path_factory.mktemp("tiny") / "model.gguf", window=20)


@pytest.fixture(scope="module")
def minilm(model_cache):
    return Store(model_cache).pull("all-minilm-l6-v2").path


def test_mean_pooling_matches_transformers(tmp_path, kernels):
    (family, hardware), model = kernels, bert_checkpoint(tmp_path)
    stored = Store(tmp_path / "home").approve(tmp_path, "bert")
    reply = load_encoder(stored.path, CHECKED, hardware=hardware).run(EmbedRequest(TEXTS))
    states = [hidden_states(model, tmp_path, text) for text in TEXTS]
    expected = [each.mean(axis=0) / np.linalg.norm(each.mean(axis=0)) for each in states]
    assert stored.role == "embedding" and reply.tokens == [len(each) for each in states]
    np.testing.assert_allclose(reply.as_floats(), expected, atol=1e-3 if family == "matrix cores" else 1e-5)


def test_the_library_embeds_with_a_checkpoint_that_pools_the_first_token(tmp_path):
    model = bert_checkpoint(tmp_path, pooling="cls_token", normalize=False)
    expected = [hidden_states(model, tmp_path, text)[0] for text in TEXTS]
    np.testing.assert_allclose(embed(iter(TEXTS), tmp_path), expected, atol=1e-2)
    np.testing.assert_allclose(embed(TEXTS[0], tmp_path), expected[0], atol=1e-2)


def test_many_inputs_keep_their_order(tiny):
    texts = [f"item {number}" for number in range(600)]
    vectors = embed(texts, tiny)
    assert len(vectors) == 600 and embed([], tiny) == []
    for index in (0, 300, 599):
        distances = np.linalg.norm(np.subtract(vectors, embed(texts[index], tiny)), axis=1)
        assert distances.argmin() == index


def test_an_input_past_the_window_is_refused_by_number(tiny):
    assert len(embed("a " * 18, tiny)) == 64
    with pytest.raises(MiniCPMError, match=r"input 1 has 21 tokens.* at most 20") as refusal:
        embed(["fine", "a " * 19], tiny)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(MiniCPMError, match="input 0 has 10,000,000 characters"):
        embed("a " * 5_000_000, tiny)


def test_token_ids_are_checked_and_embed_as_their_text_does(tiny):
    embedder = load_encoder(tiny, CHECKED)
    [ids] = (each.ids for each in embedder._inputs(["a cache"]))
    first, second = embedder.run(EmbedRequest(["a cache", ids])).vectors
    assert first == second
    for wrong in ([], [-1], [VOCAB]):
        with pytest.raises(InvalidRequestError, match="input 0 needs token ids"):
            embedder.run(EmbedRequest([wrong]))


@pytest.mark.parametrize("texts", [None, [1], [b"\xff", None], "\ud800"])
def test_what_is_not_text_is_refused(tiny, texts):
    with pytest.raises(InvalidRequestError, match="embed takes a string"):
        embed(texts, tiny)


@pytest.mark.parametrize("name", ["smollm2-135m", "privacy-filter"])
def test_another_kind_of_model_is_refused_before_its_download(name):
    with pytest.raises(ModelFileError, match="not an embedding model"):
        embed("text", name)
    assert not Store().is_stored(name)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"pooling": "lasttoken"}, "a pooling other than mean or CLS"),
        ({"hidden_act": "relu"}, "hidden_act = 'relu'"),
        ({"num_attention_heads": 4}, "a head size of 16"),
    ],
)
def test_approve_names_what_is_unsupported(tmp_path, settings, cause):
    bert_checkpoint(tmp_path, **settings)
    with pytest.raises(ModelFileError, match=cause):
        Store(tmp_path / "home").approve(tmp_path, "bert")


@pytest.mark.slow
def test_the_published_weights_agree_with_sentence_transformers(minilm):
    entry, texts = MODELS["all-minilm-l6-v2"], [*TEXTS, PROSE[1000:1700]]
    reference = pytest.importorskip("sentence_transformers").SentenceTransformer(entry.repo, revision=entry.revision)
    assert (reference.encode(texts) * embed(texts, minilm)).sum(axis=1).min() > 0.9999


@pytest.mark.slow
def test_llama_cpp_reads_the_converted_file(minilm, llama_cpp):
    command = [llama_cpp("llama-embedding"), "-m", minilm, "-p", TEXTS[-1], "--embd-output-format", "array"]
    [theirs] = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert np.dot(theirs, embed(TEXTS[-1], minilm)) > 0.9999
