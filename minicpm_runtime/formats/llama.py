"""The Llama architecture: its config, its tensors, and the checks that the engine can run a given file."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from minicpm_runtime.core.errors import ModelFileError
from minicpm_runtime.formats.gguf_file import GgufFile

MATRIX_TYPES = ("F32", "F16", "Q8_0", "Q4_K", "Q5_K", "Q6_K")
NORM_TYPES = ("F32",)
HEAD_SIZES = (32, 64, 128, 256)
WIDTH_MULTIPLE = 32
F16_BYTES = 2
STOP_IDS_KEY = "minicpm_runtime.stop_token_ids"  # written on conversion, since GGUF has keys for only three

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True, slots=True, kw_only=True)
class LayerSpec:
    """What the engine needs to know of one decoder layer, to choose its kernels and size its buffers."""

    type: str  # a key of LAYER_TYPES in worker/gpu/decoder.py
    mixer_width: int  # of the output of its attention or recurrence
    projected_width: int = 0  # of its input projection, if a later kernel reads that from a buffer
    kv_token_bytes: int = 0  # of KV cache for each token
    state_bytes: int = 0  # of one recurrent state
    ffn_norm: str = "ffn_norm"  # the name of that tensor

    @property
    def recurrent(self) -> bool:
        return self.state_bytes > 0


@dataclass(frozen=True, slots=True)
class LlamaConfig:
    """A Llama model's hyperparameters. Other architectures subclass it, and override what differs."""

    architecture: ClassVar[str] = "llama"  # GGUF's general.architecture
    has_projector: ClassVar[bool] = False  # whether it is the language half of a vision model

    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_size: int
    vocab: int
    context_window: int
    rope_base: float
    norm_epsilon: float
    tied_output: bool

    @classmethod
    def from_gguf(cls, file: GgufFile) -> Self:
        """Reads the config from a file's header, and names any feature that the engine lacks."""
        _check_features(file, cls.architecture)
        config = cls(**cls._read_fields(file))
        _check_sizes(file, config)
        _check_tensors(file, config)
        return config

    @classmethod
    def _read_fields(cls, file: GgufFile) -> dict[str, Any]:
        hidden, heads = read_count(file, "embedding_length"), read_count(file, "attention.head_count")
        if "token_embd.weight" not in file.tensors:
            raise _broken(file, "tensor token_embd.weight is missing")
        return {
            "layers": read_count(file, "block_count"),
            "hidden": hidden,
            "ffn": read_count(file, "feed_forward_length"),
            "heads": heads,
            "kv_heads": read_count(file, "attention.head_count_kv", heads),
            "head_size": read_count(file, "attention.key_length", hidden // heads),
            "vocab": file.tensors["token_embd.weight"].rows,
            "context_window": read_count(file, "context_length"),
            "rope_base": _number(file, "rope.freq_base", 10_000.0),
            "norm_epsilon": _number(file, "attention.layer_norm_rms_epsilon"),
            "tied_output": "output.weight" not in file.tensors,
        }

    @property
    def rotary_dim(self) -> int:
        """How many of a head's dimensions RoPE rotates."""
        return self.head_size

    @property
    def attention_layers(self) -> int:
        return sum(not spec.recurrent for spec in self.layer_specs)

    @property
    def layer_specs(self) -> list[LayerSpec]:
        return [self.layer_spec(layer) for layer in range(self.layers)]

    @property
    def layer_weights(self) -> int:
        return sum(math.prod(shape) for name, shape in self.tensor_shapes().items() if name.startswith("blk."))

    def layer_spec(self, layer: int) -> LayerSpec:
        kv_token_bytes = 2 * F16_BYTES * self.kv_heads * self.head_size
        return LayerSpec(type="attention", mixer_width=self.heads * self.head_size, kv_token_bytes=kv_token_bytes)

    def rope_frequencies(self) -> NDArray[np.float64]:
        """Returns the radians per position of each pair of rotated dimensions."""
        return np.power(self.rope_base, -np.arange(0, self.rotary_dim, 2) / self.rotary_dim)

    def tensor_shapes(self) -> Shapes:
        """Returns every tensor's shape as (rows, width), in the order of the published MiniCPM5 files."""
        shapes: Shapes = {} if self.tied_output else {"output.weight": (self.vocab, self.hidden)}
        shapes |= {"output_norm.weight": (self.hidden,), "token_embd.weight": (self.vocab, self.hidden)}
        for layer in range(self.layers):
            shapes |= {f"blk.{layer}.{name}": shape for name, shape in sorted(self._layer_shapes(layer).items())}
        return shapes

    def _layer_shapes(self, layer: int) -> Shapes:
        return self._attention_shapes() | self._ffn_shapes() | {"ffn_norm.weight": (self.hidden,)}

    def _attention_shapes(self) -> Shapes:
        query, key_value = self.heads * self.head_size, self.kv_heads * self.head_size
        return {
            "attn_norm.weight": (self.hidden,),
            "attn_q.weight": (query, self.hidden),
            "attn_k.weight": (key_value, self.hidden),
            "attn_v.weight": (key_value, self.hidden),
            "attn_output.weight": (self.hidden, query),
        }

    def _ffn_shapes(self) -> Shapes:
        up = (self.ffn, self.hidden)
        return {"ffn_gate.weight": up, "ffn_up.weight": up, "ffn_down.weight": up[::-1]}

    def gguf_metadata(self) -> dict[str, Any]:
        keys = {
            "block_count": self.layers,
            "context_length": self.context_window,
            "embedding_length": self.hidden,
            "feed_forward_length": self.ffn,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "rope.freq_base": float(self.rope_base),
            "attention.layer_norm_rms_epsilon": float(self.norm_epsilon),
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            **self._extra_metadata(),
            "rope.dimension_count": self.rotary_dim,
        }
        return {f"{self.architecture}.{key}": value for key, value in keys.items()}

    def _extra_metadata(self) -> dict[str, Any]:
        return {"vocab_size": self.vocab}


def is_matrix(name: str, shape: tuple[int, ...]) -> bool:
    """Says whether a tensor is a weight matrix, which may be quantised."""
    return len(shape) == 2 and "conv1d" not in name


def _check_features(file: GgufFile, wanted: str) -> None:
    metadata = file.metadata
    if (architecture := metadata.get("general.architecture")) != wanted:
        raise unsupported(file.path, f"the architecture {architecture!r:.80}")
    if metadata.get("split.count", 1) not in (0, 1):
        raise ModelFileError(f"{file.path} is one part of a split model. Join the parts: llama-gguf-split --merge.")
    if metadata.get(f"{wanted}.expert_count"):
        raise unsupported(file.path, "a mixture of experts")
    scaling = metadata.get(f"{wanted}.rope.scaling.type", "linear")
    factor = metadata.get(f"{wanted}.rope.scaling.factor", metadata.get(f"{wanted}.rope.scale_linear", 1))
    if scaling != "none" and (scaling != "linear" or factor not in (0, 1)):
        raise unsupported(file.path, f"RoPE scaling ({scaling!r:.80})")
    if "rope_freqs.weight" in file.tensors:
        raise unsupported(file.path, "RoPE scaling (rope_freqs.weight)")


def _check_sizes(file: GgufFile, config: LlamaConfig) -> None:
    if config.head_size not in HEAD_SIZES:
        raise unsupported(
            file.path, f"a head size of {config.head_size} (supported: {', '.join(map(str, HEAD_SIZES))})"
        )
    if read_count(file, "attention.value_length", config.head_size) != config.head_size:
        raise unsupported(file.path, "different head sizes for keys and values")
    if (rotary_dim := read_count(file, "rope.dimension_count", config.head_size)) != config.rotary_dim:
        raise unsupported(file.path, f"partial rotation ({rotary_dim} of {config.head_size} dimensions)")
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
        name = min(unknown)
        raise unsupported(file.path, f"biases ({name!r:.80})" if name.endswith(".bias") else f"the tensor {name!r:.80}")
    for name, shape in shapes.items():
        if fault := file.shape_fault(name, shape):
            raise _broken(file, fault)
        tensor = file.tensors[name]
        if tensor.type not in (types := MATRIX_TYPES if is_matrix(name, shape) else NORM_TYPES):
            raise ModelFileError(
                f"{file.path} stores {name} as {tensor.type}, which is not supported. "
                f"Use a file that stores it as one of: {', '.join(types)}."
            )


def read_count(file: GgufFile, key: str, default: int | None = None) -> int:
    """Reads a positive integer from the architecture's metadata."""
    key = f"{file.metadata['general.architecture']}.{key}"
    value = file.metadata.get(key, default)
    if type(value) is not int or value < 1:
        raise _broken(file, f"{key} is {value!r:.80}, not a positive whole number")
    return value


def _number(file: GgufFile, key: str, default: float | None = None) -> float:
    key = f"{file.metadata['general.architecture']}.{key}"
    value = file.metadata.get(key, default)
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise _broken(file, f"{key} is {value!r:.80}, not a positive number")
    return float(value)


def unsupported(path: Path, feature: str) -> ModelFileError:
    return ModelFileError(
        f"{path} uses {feature}, which is not supported. Use a plain Llama model, such as MiniCPM5 or SmolLM2."
    )


def _broken(file: GgufFile, reason: str) -> ModelFileError:
    return ModelFileError(f"{file.path} is not a valid model: {reason}. Download or convert it again.")
