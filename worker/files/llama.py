"""The shape of a Llama model, and whether the engine can run a given file."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from minicpm_runtime.errors import ModelFileError
from minicpm_runtime.worker.files.gguf_file import GgufFile

MATRIX_TYPES = ("F32", "F16", "Q8_0", "Q4_K", "Q5_K", "Q6_K")
NORM_TYPES = ("F32",)
HEAD_SIZES = (32, 64, 128, 256)
WIDTH_MULTIPLE = 32
STOP_IDS_KEY = "minicpm_runtime.stop_token_ids"  # written on conversion, since GGUF has keys for only three


@dataclass(frozen=True, slots=True)
class LlamaConfig:
    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_size: int
    vocab: int
    context: int
    rope_base: float
    norm_epsilon: float
    tied_output: bool

    @classmethod
    def from_gguf(cls, file: GgufFile) -> Self:
        """Reads the header alone, and refuses by name whatever the engine lacks."""
        _check_features(file)
        hidden, heads = _count(file, "embedding_length"), _count(file, "attention.head_count")
        if "token_embd.weight" not in file.tensors:
            raise _broken(file, "tensor token_embd.weight is missing")
        config = cls(
            layers=_count(file, "block_count"),
            hidden=hidden,
            ffn=_count(file, "feed_forward_length"),
            heads=heads,
            kv_heads=_count(file, "attention.head_count_kv", heads),
            head_size=_count(file, "attention.key_length", hidden // heads),
            vocab=file.tensors["token_embd.weight"].rows,
            context=_count(file, "context_length"),
            rope_base=_number(file, "rope.freq_base", 10_000.0),
            norm_epsilon=_number(file, "attention.layer_norm_rms_epsilon"),
            tied_output="output.weight" not in file.tensors,
        )
        _check_sizes(file, config)
        _check_tensors(file, config)
        return config

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor as (rows, width), in the order of the published MiniCPM5 files."""
        query, key_value = self.heads * self.head_size, self.kv_heads * self.head_size
        outer: dict[str, tuple[int, ...]] = {} if self.tied_output else {"output": (self.vocab, self.hidden)}
        outer |= {"output_norm": (self.hidden,), "token_embd": (self.vocab, self.hidden)}
        layer = {
            "attn_k": (key_value, self.hidden),
            "attn_norm": (self.hidden,),
            "attn_output": (self.hidden, query),
            "attn_q": (query, self.hidden),
            "attn_v": (key_value, self.hidden),
            "ffn_down": (self.hidden, self.ffn),
            "ffn_gate": (self.ffn, self.hidden),
            "ffn_norm": (self.hidden,),
            "ffn_up": (self.ffn, self.hidden),
        }
        inner = {f"blk.{index}.{name}": shape for index in range(self.layers) for name, shape in layer.items()}
        return {f"{name}.weight": shape for name, shape in (outer | inner).items()}

    def gguf_metadata(self) -> dict[str, Any]:
        return {
            "llama.block_count": self.layers,
            "llama.context_length": self.context,
            "llama.embedding_length": self.hidden,
            "llama.feed_forward_length": self.ffn,
            "llama.attention.head_count": self.heads,
            "llama.attention.head_count_kv": self.kv_heads,
            "llama.rope.freq_base": float(self.rope_base),
            "llama.attention.layer_norm_rms_epsilon": float(self.norm_epsilon),
            "llama.attention.key_length": self.head_size,
            "llama.attention.value_length": self.head_size,
            "llama.vocab_size": self.vocab,
            "llama.rope.dimension_count": self.head_size,
        }


def _check_features(file: GgufFile) -> None:
    metadata = file.metadata
    if (architecture := metadata.get("general.architecture")) != "llama":
        raise unsupported(file.path, f"the architecture {architecture!r:.80}")
    if metadata.get("split.count", 1) not in (0, 1):
        raise ModelFileError(f"{file.path} is one part of a split model. Join the parts: llama-gguf-split --merge.")
    if metadata.get("llama.expert_count"):
        raise unsupported(file.path, "a mixture of experts")
    scaling = metadata.get("llama.rope.scaling.type", "linear")
    factor = metadata.get("llama.rope.scaling.factor", metadata.get("llama.rope.scale_linear", 1))
    if scaling != "none" and (scaling != "linear" or factor not in (0, 1)):
        raise unsupported(file.path, f"RoPE scaling ({scaling!r:.80})")
    if "rope_freqs.weight" in file.tensors:
        raise unsupported(file.path, "RoPE scaling (rope_freqs.weight)")
    if bias := next((name for name in file.tensors if name.endswith(".bias")), None):
        raise unsupported(file.path, f"biases ({bias!r:.80})")


def _check_sizes(file: GgufFile, config: LlamaConfig) -> None:
    if config.head_size not in HEAD_SIZES:
        raise unsupported(
            file.path, f"a head size of {config.head_size} (supported: {', '.join(map(str, HEAD_SIZES))})"
        )
    if _count(file, "attention.value_length", config.head_size) != config.head_size:
        raise unsupported(file.path, "different head sizes for keys and values")
    if (rotated := _count(file, "rope.dimension_count", config.head_size)) != config.head_size:
        raise unsupported(file.path, f"partial rotation ({rotated} of {config.head_size} dimensions)")
    for width in config.hidden, config.ffn:
        if width % WIDTH_MULTIPLE:
            raise unsupported(file.path, f"a width of {width} (not a multiple of {WIDTH_MULTIPLE})")
    if config.heads % config.kv_heads:
        raise _broken(file, f"{config.heads} query heads cannot share {config.kv_heads} key heads")
    if config.layers > len(file.tensors):
        raise _broken(file, f"it declares {config.layers:,} layers but holds {len(file.tensors)} tensors")
    tokens = file.metadata.get("tokenizer.ggml.tokens")
    if isinstance(tokens, list) and len(tokens) != config.vocab:
        raise _broken(file, f"it has {len(tokens):,} tokens but {config.vocab:,} embeddings")


def _check_tensors(file: GgufFile, config: LlamaConfig) -> None:
    shapes = config.tensor_shapes()
    if unknown := file.tensors.keys() - shapes.keys():
        raise unsupported(file.path, f"the tensor {min(unknown)!r:.80}")
    for name, shape in shapes.items():
        tensor = file.tensors.get(name)
        if tensor is None:
            raise _broken(file, f"tensor {name} is missing")
        if tensor.shape != shape:
            raise _broken(file, f"tensor {name} has the shape {tensor.shape}, not {shape}")
        if tensor.type not in (types := MATRIX_TYPES if len(shape) == 2 else NORM_TYPES):
            raise ModelFileError(
                f"{file.path} stores {name} as {tensor.type}, which is not supported. "
                f"Use a file that stores it as one of: {', '.join(types)}."
            )


def _count(file: GgufFile, key: str, default: int | None = None) -> int:
    value = file.metadata.get(f"llama.{key}", default)
    if type(value) is not int or value < 1:
        raise _broken(file, f"llama.{key} is {value!r:.80}, not a positive whole number")
    return value


def _number(file: GgufFile, key: str, default: float | None = None) -> float:
    value = file.metadata.get(f"llama.{key}", default)
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise _broken(file, f"llama.{key} is {value!r:.80}, not a positive number")
    return float(value)


def unsupported(path: Path, feature: str) -> ModelFileError:
    return ModelFileError(
        f"{path} uses {feature}, which is not supported. Use a plain Llama model, such as MiniCPM5 or SmolLM2."
    )


def _broken(file: GgufFile, reason: str) -> ModelFileError:
    return ModelFileError(f"{file.path} is not a valid Llama model: {reason}. Download or convert it again.")
