"""Seeded random weights in the shapes of the manifest's encoders, with a tokenizer learned from Python's library."""

import json
import math
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from tokenizers import BertWordPieceTokenizer, ByteLevelBPETokenizer, processors

from minicpm_runtime.formats.encoder_checkpoint import llama_cpp_vocabulary, stored_type
from minicpm_runtime.formats.encoders import TOKENIZER_KEY, BertConfig, PrivacyFilterConfig
from minicpm_runtime.formats.gguf_writer import TensorSource, write_gguf
from standin.vocabulary import training_text

KINDS = [
    "account_number",
    *(f"private_{kind}" for kind in ("address", "date", "email", "person", "phone", "url")),
    "secret",
]
LABELS = ["O", *(f"{tag}-{kind}" for kind in KINDS for tag in "BIES")]
BACKGROUND_BIAS = 16  # so that, as with the real weights, a few tokens in a hundred pass a threshold of 1e-5
TRAINING_CHARACTERS_PER_TOKEN = 100
MAX_TRAINING_CHARACTERS = 3_000_000

PUBLISHED_ENCODERS = {
    "all-minilm-l6-v2": BertConfig(
        layers=6, hidden=384, ffn=1536, heads=12, vocab=30_522, positions=512, norm_epsilon=1e-12,
        pooling=int(gguf.PoolingType.MEAN), token_types=2, window=256, normalize=True,
    ),
    "privacy-filter": PrivacyFilterConfig(
        layers=8, hidden=640, ffn=640, heads=14, vocab=200_064, kv_heads=2, head_size=64, band=128, norm_epsilon=1e-5,
        experts=128, used_experts=4, swiglu_alpha=1.702, swiglu_limit=7.0, rope_base=150_000.0, yarn_factor=32.0,
        yarn_context=4096, yarn_beta_fast=32.0, yarn_beta_slow=1.0, labels=LABELS,
    ),
}  # fmt: skip


def write_standin_encoder(name: str, path: Path, tokenizer: str | None = None, **shape: Any) -> Path:
    """Writes a GGUF file as `pull` would. `shape` replaces fields of the config; `tokenizer` is a tokenizer.json."""
    config = replace(PUBLISHED_ENCODERS[name], **shape)
    is_bert = isinstance(config, BertConfig)
    tokenizer = tokenizer or (wordpiece_tokenizer if is_bert else bpe_tokenizer)(config.vocab)
    metadata = config.gguf_metadata() | {TOKENIZER_KEY: tokenizer}
    metadata |= llama_cpp_vocabulary(json.loads(tokenizer), config) if is_bert else {}
    random, tensors = np.random.default_rng(0), []
    for tensor, sizes in config.tensor_shapes().items():
        kind = stored_type(tensor, sizes, config)
        tensors.append(TensorSource(tensor, kind, sizes, _chunks(tensor, kind, sizes, random)))
    write_gguf(path, metadata, tensors)
    return path


@cache
def wordpiece_tokenizer(size: int) -> str:
    tokenizer = BertWordPieceTokenizer()
    tokenizer.train_from_iterator(_text(size), vocab_size=size, limit_alphabet=80, show_progress=False)
    ends = [(text, tokenizer.token_to_id(text)) for text in ("[SEP]", "[CLS]")]
    tokenizer.post_processor = processors.BertProcessing(*ends)
    return tokenizer.to_str()


@cache
def bpe_tokenizer(size: int) -> str:
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(_text(size), vocab_size=size, special_tokens=["<|endoftext|>"], show_progress=False)
    return tokenizer.to_str()


def _text(size: int) -> Iterator[str]:
    return training_text(min(TRAINING_CHARACTERS_PER_TOKEN * size, MAX_TRAINING_CHARACTERS))


def _chunks(name: str, kind: str, shape: tuple[int, ...], random: np.random.Generator) -> Iterator[NDArray[Any]]:
    if kind == "Q8_0":  # random blocks with one scale, since quantising a billion weights takes half a minute
        blocks = random.bit_generator.random_raw(-(-math.prod(shape) // 32 * 17 // 4)).view(np.float16)
        blocks = blocks[: math.prod(shape) // 32 * 17]
        blocks[::17] = 1e-2 if name == "token_embd.weight" else 2.7e-4
        yield blocks
        return
    values = random.normal(name.endswith("norm.weight"), 0.03, shape)
    values.flat[0] += BACKGROUND_BIAS * (name == "cls.bias")
    yield values.astype(np.float16 if kind == "F16" else np.float32)
