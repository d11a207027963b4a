"""The byte-level BPE of a GGUF file. Text never yields a control token: only a template can ask for one."""

import re
import string
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import tokenizers
from gguf import TokenType
from tokenizers import Regex, pre_tokenizers

from minicpm_runtime.core.errors import ModelFileError

_ADDED_TYPES = {TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNUSED}
_MINICPM5_VOCABULARY_SIZE, _MINICPM5_FUNCTION_TOKEN = 130_560, 18
_MIN_BATCH_CHARACTERS = 1000  # shorter text takes less time than waking the tokenizer's threads does
# The library holds some 300 bytes for each token of a call, so long text goes in slices, a batch at a time.
_SLICE_CHARACTERS, _BATCH_CHARACTERS = 4096, 64 << 10
# Every pre-tokenizer below ends a word here, so slicing here does not change the tokens.
_WORD_END = re.compile(rf"[!-~](?= )|[^\W_](?=[ \n，。、{re.escape(string.punctuation)}])")
# A run with no word end is cut at this length. That can split one token in two, and loses no text.
_MAX_SLICE_CHARACTERS = 32 << 10


def _word_pattern(digits: str, letters: str = r"\p{L}") -> str:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{digits}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3_LABELS = ("llama-bpe", "llama3", "llama-v3")
PRE_TOKENIZERS = {
    "minicpm5": (r"\p{N}{1,3}", _word_pattern(r"\p{N}+")),
    "qwen2": (_word_pattern(r"\p{N}"),),
    "qwen35": (_word_pattern(r"\p{N}", letters=r"\p{L}\p{M}"),),
    **dict.fromkeys([*LLAMA3_LABELS, "smaug-bpe", "dbrx"], (_word_pattern(r"\p{N}{1,3}"),)),
    **dict.fromkeys(["smollm", "starcoder", "refact"], (r"\p{N}", _GPT2)),
    **dict.fromkeys(["gpt-2", "olmo", "mpt"], (_GPT2,)),
}

# Byte-level vocabularies spell each unprintable byte as a character from U+0100 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_TO_BYTE = {256 + index: byte for index, byte in enumerate(_UNPRINTABLE)}


class TokenLimitError(Exception):
    """Tokenising stopped early, because the text has more tokens than the caller's limit."""

    def __init__(self, estimated_tokens: int) -> None:
        self.estimated_tokens = estimated_tokens


class _TokenizerMetadata(msgspec.Struct, rename=lambda name: f"tokenizer.ggml.{name}"):
    model: str
    tokens: list[str]
    token_type: list[int]
    merges: list[str] = []
    pre: str = "default"
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    add_bos_token: bool | None = None


class Tokenizer:
    """Encodes text and decodes tokens. `controls` maps each control token's text to its id."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        keys = _read_metadata(metadata)
        self._tokens = keys.tokens
        self.size = len(keys.tokens)
        added = {keys.tokens[token]: token for token, kind in enumerate(keys.token_type) if kind in _ADDED_TYPES}
        self._added = frozenset(added.values())
        self.controls = {text: token for text, token in added.items() if text.strip()}
        is_minicpm5 = (self.size, self.controls.get("<function")) == (
            _MINICPM5_VOCABULARY_SIZE,
            _MINICPM5_FUNCTION_TOKEN,
        )
        label = "minicpm5" if is_minicpm5 else keys.pre  # the published 1B files say llama-bpe

        self.bos = keys.bos_token_id
        self.eos = keys.eos_token_id
        self.declared_stops = {token for token in (self.eos, keys.eot_token_id, keys.eom_token_id) if token is not None}
        wants_bos = label in LLAMA3_LABELS if keys.add_bos_token is None else keys.add_bos_token
        self.needs_bos = self.bos is not None and (wants_bos or label == "minicpm5")
        self._bpe = _build_bpe(keys, label, self.controls)
        self._bpe.add_tokens([text for text in added if text.isspace()])

    def encode(self, text: str) -> list[int]:
        return self.encode_all([text])[0]

    def encode_all(self, texts: list[str], limit: int | None = None) -> list[list[int]]:
        """Tokenises texts in batches. Raises TokenLimitError rather than start a batch after `limit` tokens."""
        whole = [text if text.isascii() else _without_lone_surrogates(text) for text in texts]
        if (characters := sum(map(len, whole))) < _MIN_BATCH_CHARACTERS:
            return [self._bpe.encode(text, add_special_tokens=False).ids if text else [] for text in whole]
        encoded: list[list[int]] = [[] for _ in whole]
        tokens = characters_done = 0
        for batch in sliced_batches(whole):
            if limit is not None and tokens > limit:
                raise TokenLimitError(tokens * characters // characters_done)
            encodings = self._bpe.encode_batch_fast([part for _, part in batch], add_special_tokens=False)
            for (index, part), encoding in zip(batch, encodings, strict=True):
                encoded[index] += encoding.ids
                tokens += len(encoding)
                characters_done += len(part)
        return encoded

    def piece(self, token: int) -> bytes:
        """Returns a token's bytes, which may be part of a character. A control token gives its own text."""
        if token in self._added:
            return self._tokens[token].encode()
        return self._tokens[token].translate(_TO_BYTE).encode("latin-1", "replace")

    def extensions_of(self, token: int) -> list[int]:
        """Returns the token, and the ordinary tokens whose text begins with its text."""
        start = self._tokens[token]
        longer = (other for other, text in enumerate(self._tokens) if text.startswith(start))
        return [token, *(other for other in longer if other != token and other not in self._added)]

    def decode(self, tokens: list[int]) -> str:
        return b"".join(map(self.piece, tokens)).decode(errors="replace")


def sliced_batches(texts: list[str]) -> Iterator[list[tuple[int, str]]]:
    """Groups the slices of all texts into batches. Each slice comes with the index of its text."""
    batch: list[tuple[int, str]] = []
    characters = 0
    for index, text in enumerate(texts):
        for part in _sliced(text):
            if characters >= _BATCH_CHARACTERS:
                yield batch
                batch, characters = [], 0
            batch.append((index, part))
            characters += len(part)
    yield batch


def _sliced(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        word_end = _WORD_END.search(text, start + _SLICE_CHARACTERS, start + _MAX_SLICE_CHARACTERS)
        end = word_end.end() if word_end else start + _MAX_SLICE_CHARACTERS
        yield text[start:end]
        start = end


def _without_lone_surrogates(text: str) -> str:
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _read_metadata(metadata: Mapping[str, Any]) -> _TokenizerMetadata:
    model = metadata.get("tokenizer.ggml.model")
    if model != "gpt2":
        raise ModelFileError(f"The file's tokenizer is {model!r}. Only byte-level BPE ('gpt2') is supported.")
    try:
        keys = msgspec.convert(metadata, _TokenizerMetadata)
    except msgspec.ValidationError as error:
        raise ModelFileError(f"The file's tokenizer is malformed: {error}. Convert the model again.") from error
    size = len(keys.tokens)
    named = (keys.bos_token_id, keys.eos_token_id, keys.eot_token_id, keys.eom_token_id)
    if len(keys.token_type) != size or any(token is not None and not 0 <= token < size for token in named):
        raise ModelFileError("The file's token types or ids do not fit its vocabulary. Convert the model again.")
    return keys


def _build_bpe(keys: _TokenizerMetadata, label: str, controls: Mapping[str, int]) -> tokenizers.Tokenizer:
    if label not in PRE_TOKENIZERS:
        raise ModelFileError(
            f"The file's pre-tokenizer {label!r} is not supported. These are: {', '.join(sorted(PRE_TOKENIZERS))}."
        )
    # Control tokens are left out of the BPE vocabulary, so that no merge can produce one.
    vocabulary = dict(zip(keys.tokens, range(len(keys.tokens)), strict=True))
    for text in controls:
        del vocabulary[text]
    merges = [
        (left, right)
        for left, _, right in (merge.partition(" ") for merge in keys.merges)
        if left in vocabulary and right in vocabulary and left + right in vocabulary
    ]
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, ignore_merges=label in LLAMA3_LABELS))
    bpe.pre_tokenizer = pre_tokenizer(label)
    if label == "qwen35":
        bpe.normalizer = tokenizers.normalizers.NFC()
    return bpe


def pre_tokenizer(label: str) -> pre_tokenizers.PreTokenizer:
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in PRE_TOKENIZERS[label]]
    return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])
