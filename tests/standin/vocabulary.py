"""A synthetic byte-level BPE of any size, with the added tokens of MiniCPM5 or of MiniCPM-V."""

import itertools
import json
import sysconfig
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from minicpm_runtime.formats.tokenizer import pre_tokenizer

FULL_SIZE = 130_560
VISION_FULL_SIZE = 248_094
_UNUSED_AT_FULL_SIZE = 478
_FIRST_TOKENS = [
    *("<s>", "</s>", "<tool_call>", "</tool_call>"),
    *("<|im_sep|>", "<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<think>", "</think>"),
    *("<tool_response>", "</tool_response>", "<tools>", "</tools>", "<arguments>", "</arguments>"),
    *("<parameters>", "</parameters>", "<function", "</function>", "<param", "</param>"),
]
_LAST_TOKENS = [
    *("<|im_start|>", "<|im_end|>", "<unk>", "<|thought_begin|>", "<|thought_end|>", "<|tool_call|>"),
    *("<|execute_start|>", "<|execute_end|>", "/think", "/no_think"),
]
_PUBLISHED_IDS = {"user": 8448, "system": 17261, "ĊĊ": 130063, "assistant": 130071}
# By their distance from the first. The published tokens in the gaps serve nothing here.
_VISION_TOKENS = {
    0: "<|endoftext|>",
    1: "<|im_start|>",
    2: "<|im_end|>",
    12: "<|image_pad|>",
    13: "<|video_pad|>",
    14: "<tool_call>",
    15: "</tool_call>",
    22: "<tool_response>",
    23: "</tool_response>",
    24: "<think>",
    25: "</think>",
    33: "<unk>",
    34: "<image>",
    35: "</image>",
    44: "<slice>",
    45: "</slice>",
    46: "<image_id>",
    47: "</image_id>",
}
_VISION_ADDED = 50
_TRAINING_CHARACTERS_PER_TOKEN = 32

Merge = tuple[str, str]


@cache
def vocabulary_metadata(size: int) -> dict[str, Any]:
    """The `tokenizer.ggml` keys. At the full size, added tokens and bytes have their published ids."""
    unused = [f"<unused_token_{index}>" for index in range(_UNUSED_AT_FULL_SIZE if size == FULL_SIZE else 0)]
    tokens, merges = _vocabulary(size, "minicpm5", _FIRST_TOKENS, [*_LAST_TOKENS, *unused])
    if size == FULL_SIZE:
        for token, published in _PUBLISHED_IDS.items():
            tokens[tokens.index(token)], tokens[published] = tokens[published], token
    ids = {"bos": "<s>", "eos": "</s>", "unknown": "<unk>", "padding": "</s>"}
    # As in the published 1B: llama.cpp build 9222 cannot load the 2B's `minicpm5`.
    keys = _keys("llama-bpe", tokens, merges, [*_FIRST_TOKENS, *_LAST_TOKENS], unused, ids)
    return keys | {
        f"tokenizer.ggml.add_{what}": False for what in ("bos_token", "sep_token", "eos_token", "space_prefix")
    }


@cache
def vision_vocabulary_metadata(size: int) -> dict[str, Any]:
    """The same for MiniCPM-V, whose added tokens come last."""
    added = [_VISION_TOKENS.get(index, f"<unused_token_{index}>") for index in range(_VISION_ADDED)]
    ids = {"bos": "<|im_start|>", "eos": "<|im_end|>", "unknown": "<unk>", "padding": "<|endoftext|>"}
    return _keys("qwen35", *_vocabulary(size, "qwen35", [], added), added, [], ids)


def _keys(
    pre: str, tokens: list[str], merges: list[Merge], controls: list[str], user_defined: list[str], ids: dict[str, str]
) -> dict[str, Any]:
    types = dict.fromkeys(controls, TokenType.CONTROL)
    types |= dict.fromkeys(["<think>", "</think>", *user_defined], TokenType.USER_DEFINED)
    keys = {
        "model": "gpt2",
        "pre": pre,
        "tokens": tokens,
        "token_type": [int(types.get(token, TokenType.NORMAL)) for token in tokens],
        "merges": [" ".join(merge) for merge in merges],
        **{f"{role}_token_id": tokens.index(token) for role, token in ids.items()},
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def _vocabulary(size: int, split: str, first: list[str], last: list[str]) -> tuple[list[str], list[Merge]]:
    added = {*first, *last}
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    room = size - len(added) - len(alphabet)
    if room < 1:
        raise ValueError(f"A stand-in needs a vocabulary of more than {size - room} tokens")
    merges: dict[str, Merge] = {}
    for left, right in _merges(size, split, alphabet):
        if left + right not in added and all(len(part) == 1 or part in merges for part in (left, right)):
            merges.setdefault(left + right, (left, right))
        if len(merges) == room:
            break
    return [*first, *alphabet, *merges, *last], list(merges.values())


def _merges(size: int, split: str, alphabet: list[str]) -> Iterator[Merge]:
    """Merges learned from real text, and then as many made-up words as it takes."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer(split)
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, max_token_length=24, show_progress=False)
    tokenizer.train_from_iterator(training_text(size * _TRAINING_CHARACTERS_PER_TOKEN), trainer)
    learned: list[Merge] = [(left, right) for left, right in json.loads(tokenizer.to_str())["model"]["merges"]]
    yield from learned
    words = [left + right for left, right in learned]
    stems = [word for word in words if word.startswith("Ġ") and word[1:].isascii() and word[1:].isalpha()]
    endings = [word for word in ["s", *words] if word.isascii() and word.isalpha() and word.islower()]
    for ending, stem in itertools.product(endings, stems):
        # Only a word that the learned merges leave in two pieces can be reached by one more.
        if len(pieces := tokenizer.model.tokenize(stem + ending)) == 2:
            yield pieces[0].value, pieces[1].value


def training_text(characters: int) -> Iterator[str]:
    """English and code that every machine has: Python's help topics, and the start of each module of its library."""
    library = Path(sysconfig.get_path("stdlib"))
    modules = sorted(library.glob("[a-z]*.py"))
    for manual in library.glob("pydoc_data/topics.py"):
        yield from manual.read_text("ascii", "ignore")[: characters // 4].splitlines()
    yield "system\nuser\nassistant\n\n" * 200
    for module in modules:
        yield module.read_text("ascii", "ignore")[: characters // len(modules) + 500]
