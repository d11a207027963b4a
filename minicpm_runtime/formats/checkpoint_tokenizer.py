"""Converts a checkpoint's tokenizer and chat template to GGUF metadata."""

import json
from pathlib import Path
from typing import Any

import msgspec
from gguf import TokenType
from tokenizers import Tokenizer, models, pre_tokenizers

from minicpm_runtime.core.errors import ModelFileError
from minicpm_runtime.formats.checkpoint_config import CheckpointConfig, GenerationConfig, read_settings, read_text
from minicpm_runtime.formats.llama import STOP_IDS_KEY, unsupported
from minicpm_runtime.formats.tokenizer import LLAMA3_LABELS, PRE_TOKENIZERS, pre_tokenizer

# Each supported pre-tokenizer splits this text differently.
_PROBE = "We'LL see   12345678 fooBar_baz(x);\r\n\n\t$y  \n /a/b\n/c 3.14 你好，世界 かなカナ e\u0301té ½٣ 🙂! it's  "


class _AddedToken(msgspec.Struct):
    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False


class _SubwordAffixes(msgspec.Struct):
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None


class _TokenizerFile(msgspec.Struct):
    model: _SubwordAffixes = msgspec.field(default_factory=_SubwordAffixes)


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _TokenizerConfig(msgspec.Struct):
    """The content of tokenizer_config.json, or of special_tokens_map.json in older checkpoints."""

    bos_token: str | _AddedToken | None = None
    eos_token: str | _AddedToken | None = None
    unk_token: str | _AddedToken | None = None
    pad_token: str | _AddedToken | None = None
    added_tokens_decoder: dict[str, _AddedToken] = {}
    add_bos_token: bool | None = None
    add_prefix_space: bool | None = None
    chat_template: str | list[_NamedTemplate] | None = None


def tokenizer_metadata(folder: Path, config: CheckpointConfig, generation: GenerationConfig) -> dict[str, Any]:
    settings = read_settings(folder / "tokenizer_config.json", _TokenizerConfig, required=False)
    older = read_settings(folder / "special_tokens_map.json", _TokenizerConfig, required=False)
    tokenizer = _load(folder, settings)
    template = _template(folder, settings)
    added = _added_tokens(folder, tokenizer, settings)
    for token in added.values():
        if (token.lstrip or token.rstrip) and token.content in template:
            raise unsupported(folder, f"a token that swallows the spaces beside it ({token.content!r:.80})")
    text_by_id = {index: text for text, index in tokenizer.get_vocab().items()}
    text_by_id |= {index: token.content for index, token in added.items()}
    if max(text_by_id, default=0) >= config.vocab_size:
        raise ModelFileError(
            f"{folder} has token ids up to {max(text_by_id):,} but only {config.vocab_size:,} embeddings. "
            "Resize the model's embeddings, and save it again."
        )
    id_by_text = {text: index for index, text in text_by_id.items()}
    roles = {
        "bos": settings.bos_token or older.bos_token,
        "eos": settings.eos_token or older.eos_token,
        "unknown": settings.unk_token or older.unk_token,
        "padding": settings.pad_token or older.pad_token,
    }
    texts = {role: token.content if isinstance(token, _AddedToken) else token for role, token in roles.items()}
    ids = {role: id_by_text[text] for role, text in texts.items() if text in id_by_text}
    declared = [*_as_list(ids.get("eos")), *_as_list(generation.eos_token_id), *_as_list(config.eos_token_id)]
    stop_ids = [index for index in dict.fromkeys(declared) if index in text_by_id]
    if not stop_ids:
        raise ModelFileError(f"{folder} names no token that ends a reply. Set eos_token in tokenizer_config.json.")
    types = dict.fromkeys(text_by_id, TokenType.NORMAL)
    types |= {index: TokenType.CONTROL if token.special else TokenType.USER_DEFINED for index, token in added.items()}
    types |= {index: TokenType.CONTROL for role, index in ids.items() if role != "padding"}
    ids |= dict(zip(("eos", "eot", "eom"), stop_ids, strict=False))  # the three that llama.cpp stops at
    keys = {
        "model": "gpt2",
        "pre": _pre_tokenizer_name(folder, tokenizer),
        "tokens": [text_by_id.get(index, f"[PAD{index}]") for index in range(config.vocab_size)],
        "token_type": [int(types.get(index, TokenType.UNUSED)) for index in range(config.vocab_size)],
        "merges": _merges(folder, tokenizer),
        **{f"{role}_token_id": index for role, index in ids.items()},
        "add_bos_token": bool(settings.add_bos_token) or ids.get("bos") in tokenizer.encode("").ids,
        "add_space_prefix": False,
    }
    metadata: dict[str, Any] = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return metadata | {"tokenizer.chat_template": template, STOP_IDS_KEY: stop_ids}


def _load(folder: Path, settings: _TokenizerConfig) -> Tokenizer:
    whole, vocabulary, merges = folder / "tokenizer.json", folder / "vocab.json", folder / "merges.txt"
    if not whole.exists() and (folder / "tokenizer.model").exists():
        raise unsupported(folder, "a SentencePiece tokenizer")
    in_parts = not whole.exists() and vocabulary.exists() and merges.exists()
    text = read_text(merges if in_parts else whole)
    if not in_parts and any(msgspec.structs.astuple(read_settings(whole, _TokenizerFile).model)):
        raise unsupported(folder, "a tokenizer that marks the parts of words")
    entries = read_settings(vocabulary, dict[str, int]) if in_parts else {}
    try:
        if not in_parts:
            return Tokenizer.from_str(text)
        pairs = [line.partition(" ")[::2] for line in text.split("\n") if line and not line.startswith("#version")]
        tokenizer = Tokenizer(models.BPE(entries, pairs))
    except Exception as error:  # the library raises nothing narrower
        raise ModelFileError(f"The tokenizer in {folder} is corrupt ({error!s:.120}). Download it again.") from error
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.add_prefix_space))
    return tokenizer


def _added_tokens(folder: Path, tokenizer: Tokenizer, settings: _TokenizerConfig) -> dict[int, _AddedToken]:
    oldest = read_settings(folder / "added_tokens.json", dict[str, int], required=False)
    added = {index: _AddedToken(text) for text, index in oldest.items()}
    for index, token in tokenizer.get_added_tokens_decoder().items():
        added[index] = _AddedToken(token.content, token.special, token.lstrip, token.rstrip)
    return added | {int(index): token for index, token in settings.added_tokens_decoder.items() if index.isdecimal()}


def _template(folder: Path, settings: _TokenizerConfig) -> str:
    template = settings.chat_template
    if (path := folder / "chat_template.jinja").exists():
        template = read_text(path)
    elif isinstance(template, list):
        template = {each.name: each.template for each in template}.get("default")
    if not template:
        raise ModelFileError(f"{folder} has no chat template. Use a model tuned for chat, or add chat_template.jinja.")
    return template


def _pre_tokenizer_name(folder: Path, tokenizer: Tokenizer) -> str:
    """Finds the GGUF pre-tokenizer name by splitting a sample, since tokenizer.json has many spellings for each."""
    if not isinstance(tokenizer.model, models.BPE):
        raise unsupported(folder, f"a {type(tokenizer.model).__name__} tokenizer")
    if tokenizer.model.byte_fallback:
        raise unsupported(folder, "a SentencePiece tokenizer")
    if tokenizer.normalizer and tokenizer.normalizer.normalize_str(_PROBE) != _PROBE:
        raise unsupported(folder, f"a tokenizer that rewrites its text ({type(tokenizer.normalizer).__name__})")
    pieces = tokenizer.pre_tokenizer.pre_tokenize_str(_PROBE) if tokenizer.pre_tokenizer else None
    takes_whole_words = tokenizer.model.ignore_merges  # which is all that tells some labels apart
    for label in sorted(PRE_TOKENIZERS, key=lambda label: (label in LLAMA3_LABELS) != takes_whole_words):
        if pre_tokenizer(label).pre_tokenize_str(_PROBE) == pieces:
            return label
    raise unsupported(folder, f"a pre-tokenizer other than {', '.join(PRE_TOKENIZERS)}")


def _merges(folder: Path, tokenizer: Tokenizer) -> list[str]:
    if not (merges := json.loads(tokenizer.to_str())["model"]["merges"]):
        raise unsupported(folder, "a tokenizer with no merges")
    return [" ".join(pair) for pair in merges]


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else ids or []
