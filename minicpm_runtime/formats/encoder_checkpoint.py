"""Converts an encoder's safetensors checkpoint to GGUF: a sentence-transformers BERT, or the privacy filter."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import msgspec
import numpy as np
from gguf import MODEL_ARCH, PoolingType, TokenType
from numpy.typing import NDArray

from minicpm_runtime.formats.checkpoint_config import read_settings
from minicpm_runtime.formats.encoders import (
    TOKENIZER_KEY,
    BertConfig,
    EncoderConfig,
    PrivacyFilterConfig,
    is_encoder_matrix,
    unsupported_encoder,
)
from minicpm_runtime.formats.gguf_file import GgufFile, TensorInfo
from minicpm_runtime.formats.gguf_writer import TensorSource, write_gguf
from minicpm_runtime.formats.safetensors_file import Weight, checkpoint_weights, encode_rows, read_rows

Settings = dict[str, Any]

_SHARED_KEYS = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "vocab_size": "vocab_size",
}
_BERT_KEYS = _SHARED_KEYS | {
    "max_position_embeddings": "context_length",
    "layer_norm_eps": "attention.layer_norm_epsilon",
    "type_vocab_size": "token_type_count",
}
_FILTER_KEYS = _SHARED_KEYS | {
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "sliding_window": "attention.sliding_window",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "swiglu_alpha": "swiglu_alpha",
    "swiglu_limit": "swiglu_limit",
    "rope_theta": "rope.freq_base",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
}
_FILTER_TENSORS = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "score": "cls",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    "self_attn.o_proj": "attn_output",
    "self_attn.sinks": "attn_sinks.weight",
    "mlp.router": "ffn_gate_inp",
    **{f"mlp.experts.{part}_proj_bias": f"ffn_{part}_exps.bias" for part in ("gate_up", "down")},
    **{f"mlp.experts.{part}_proj": f"ffn_{part}_exps.weight" for part in ("gate_up", "down")},
}
_POOLINGS = {
    "mean": PoolingType.MEAN,
    "mean_tokens": PoolingType.MEAN,
    "cls": PoolingType.CLS,
    "cls_token": PoolingType.CLS,
}
# The misspelling is GGUF's.
_SPECIAL_TOKENS = {
    "unknown": "[UNK]",
    "seperator": "[SEP]",
    "padding": "[PAD]",
    "bos": "[CLS]",
    "mask": "[MASK]",
}  # sic


class _Module(msgspec.Struct):
    """An entry of sentence-transformers' modules.json."""

    path: str
    type: str


class _FilterSettings(msgspec.Struct):
    rope_parameters: Settings
    id2label: dict[str, str]


class EncoderCheckpoint:
    """A checkpoint folder, and the GGUF header that converting it gives. Opening one reads no weights."""

    def __init__(self, folder: Path) -> None:
        settings = read_settings(folder / "config.json", Settings)
        tokenizer = read_settings(folder / "tokenizer.json", Settings)
        metadata: Settings = {TOKENIZER_KEY: json.dumps(tokenizer, ensure_ascii=False, separators=(",", ":"))}
        config: EncoderConfig
        if settings["model_type"] == "bert":
            config = _bert_config(folder, settings)
            self._weights = _bert_weights(folder, config)
            metadata |= llama_cpp_vocabulary(tokenizer, config)
        else:
            config = _filter_config(folder, settings)
            self._weights = {_filter_name(each.source.name): each for each in checkpoint_weights(folder)}
        tensors = {name: _converted_info(name, each.source, config) for name, each in self._weights.items()}
        self.header = GgufFile(folder, config.gguf_metadata() | metadata, tensors)
        config.from_gguf(self.header)
        self.size = sum(weight.source.size for weight in self._weights.values())

    def convert(self, path: Path, on_bytes: Callable[[int], None]) -> None:
        done = 0

        def chunks(tensor: TensorInfo) -> Iterator[NDArray[Any]]:
            nonlocal done
            weight = self._weights[tensor.name]
            for rows in read_rows(weight, weight.source.shape[1] if len(tensor.shape) == 3 else 1):
                yield np.ascontiguousarray(_convert_rows(rows, weight, tensor))
                done += rows.nbytes
                on_bytes(done)

        tensors = [
            TensorSource(each.name, each.type, each.shape, chunks(each)) for each in self.header.tensors.values()
        ]
        write_gguf(path, self.header.metadata, tensors)


def is_encoder_checkpoint(folder: Path) -> bool:
    settings = read_settings(folder / "config.json", Settings, required=False)
    return settings.get("model_type") in ("bert", "openai_privacy_filter")


def stored_type(name: str, shape: tuple[int, ...], config: EncoderConfig) -> str:
    return "Q8_0" if name.endswith(config.q8_0_tensors) else "F16" if is_encoder_matrix(name, shape) else "F32"


def _converted_info(name: str, source: TensorInfo, config: EncoderConfig) -> TensorInfo:
    shape = (source.shape[0], *source.shape[:0:-1]) if len(source.shape) == 3 else source.shape
    return replace(source, name=name, type=stored_type(name, shape, config), shape=shape)


def _convert_rows(rows: NDArray[Any], weight: Weight, tensor: TensorInfo) -> NDArray[Any]:
    values = encode_rows(rows, weight, "F32" if tensor.type == "Q8_0" else tensor.type)
    if "gate_up" in tensor.name:  # from all gates then all ups, to alternating
        values = np.stack(np.split(values, 2, axis=1), axis=2).reshape(values.shape)
    if len(tensor.shape) == 3:  # transformers stores each expert's matrix transposed
        values = np.ascontiguousarray(values.reshape(-1, *weight.source.shape[1:]).swapaxes(1, 2))
    return gguf.quantize(values, gguf.GGMLQuantizationType.Q8_0) if tensor.type == "Q8_0" else values


def _renamed(settings: Settings, names: dict[str, str]) -> Settings:
    return {key: settings[name] for name, key in names.items() if name in settings}


def _filter_config(folder: Path, settings: Settings) -> PrivacyFilterConfig:
    nested = read_settings(folder / "config.json", _FilterSettings)
    rope = nested.rope_parameters
    if rope.get("rope_type") != "yarn" or rope.get("truncate", True) or rope.get("attention_factor"):
        raise unsupported_encoder(folder, "RoPE other than untruncated YaRN")
    keys = _renamed({"swiglu_alpha": 1.702, "swiglu_limit": 7.0} | settings | rope, _FILTER_KEYS)
    labels = [nested.id2label.get(str(index)) for index in range(len(nested.id2label))]
    return PrivacyFilterConfig.from_keys(folder, keys | {"classifier.output_labels": labels})


def _filter_name(name: str) -> str:
    return re.sub("|".join(map(re.escape, _FILTER_TENSORS)), lambda found: _FILTER_TENSORS[found[0]], name)


def _bert_config(folder: Path, settings: Settings) -> BertConfig:
    if not (folder / "modules.json").exists():
        raise unsupported_encoder(folder, "BERT with no sentence-transformers modules.json to name its pooling")
    modules = read_settings(folder / "modules.json", list[_Module])
    kinds = [module.type.rpartition(".")[2] for module in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise unsupported_encoder(folder, f"the modules {', '.join(kinds):.80}")
    for key, usual in {"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False}.items():
        if settings.get(key, usual) != usual:
            raise unsupported_encoder(folder, f"{key} = {settings[key]!r:.80}")
    sentence = read_settings(folder / "sentence_bert_config.json", Settings, required=False)
    if sentence.get("do_lower_case") and not _lowercases(folder):
        raise unsupported_encoder(folder, "do_lower_case with a tokenizer that keeps case")
    keys = _renamed({"layer_norm_eps": 1e-12, "type_vocab_size": 2} | settings, _BERT_KEYS)
    limit = read_settings(folder / "tokenizer_config.json", Settings, required=False).get("model_max_length")
    windows = [sentence.get("max_seq_length") or limit, keys.get("context_length")]
    keys["max_input_tokens"] = min((each for each in windows if isinstance(each, int)), default=None)
    return BertConfig.from_keys(folder, keys | {"pooling_type": _pooling(folder), "normalize": "Normalize" in kinds})


def _lowercases(folder: Path) -> bool:
    normalizer = read_settings(folder / "tokenizer.json", Settings).get("normalizer")
    return isinstance(normalizer, dict) and bool(normalizer.get("lowercase"))


def _pooling(folder: Path) -> int:
    """Reads the pooling mode. Older checkpoints have a flag for each mode, and newer ones name it."""
    settings = read_settings(folder / "1_Pooling" / "config.json", Settings)
    flagged = [key.removeprefix("pooling_mode_") for key, on in settings.items() if "pooling_mode_" in key and on]
    return int(_POOLINGS.get(str(settings.get("pooling_mode") or " and ".join(flagged)), PoolingType.NONE))


def _bert_weights(folder: Path, config: EncoderConfig) -> dict[str, Weight]:
    names = gguf.get_tensor_name_map(MODEL_ARCH.BERT, config.layers)
    weights = {}
    for weight in checkpoint_weights(folder, ignored=r"position_ids$|pooler\.|^cls\."):
        name = weight.source.name.removeprefix("bert.")
        weights[names.get_name(name, try_suffixes=(".weight", ".bias")) or name] = weight
    return weights


def llama_cpp_vocabulary(tokenizer: Settings, config: BertConfig) -> Settings:
    """Returns the keys from which llama.cpp builds a WordPiece tokenizer. It marks where words start, not go on."""
    model = tokenizer.get("model")
    if (
        not isinstance(model, dict)
        or model.get("type") != "WordPiece"
        or not isinstance(ids := model.get("vocab"), dict)
    ):
        return {}
    special = {role: ids[text] for role, text in _SPECIAL_TOKENS.items() if type(ids.get(text)) is int}
    by_id = {index: text for text, index in ids.items() if type(index) is int}
    texts = [by_id.get(index, f"[PAD{index}]") for index in range(config.vocab)]
    keys = {
        "model": "bert",
        "tokens": [text if re.fullmatch(r"\[.+\]", text) else re.sub("^▁##", "", f"▁{text}") for text in texts],
        "token_type": [
            int(TokenType.CONTROL if text in _SPECIAL_TOKENS.values() else TokenType.NORMAL) for text in texts
        ],
        "token_type_count": config.token_types,
        **{f"{role}_token_id": index for role, index in special.items()},
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
