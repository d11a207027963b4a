"""The encoder architectures: BERT for embeddings, and the privacy filter's mixture of experts for labelling tokens."""

import math
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec
import numpy as np
import tokenizers
from gguf import PoolingType
from numpy.typing import NDArray

from minicpm_runtime.core.errors import ModelFileError
from minicpm_runtime.core.wire import Role
from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.formats.llama import MATRIX_TYPES, WIDTH_MULTIPLE, Shapes

TOKENIZER_KEY = "tokenizer.huggingface.json"
HEAD_SIZES = (32, 64)
EXPERT_WIDTH_MULTIPLE = 128  # so that no tile of a kernel spans two experts
TABLES = ("position_embd.weight", "token_types.weight")  # stored as F32 and never multiplied, like biases

Count = Annotated[int, msgspec.Meta(ge=1, le=1 << 20)]
Small = Annotated[int, msgspec.Meta(ge=1, le=1024)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]


def _key(name: str, **default: Any) -> Any:
    return msgspec.field(name=name, **default)


class EncoderConfig(msgspec.Struct, frozen=True, kw_only=True):
    """An encoder's hyperparameters. Each field is stored under its GGUF key, after the architecture's name."""

    architecture: ClassVar[str]
    role: ClassVar[Role]
    q8_0_tensors: ClassVar[tuple[str, ...]] = ()  # the endings of the names of those that conversion quantises

    layers: Small = _key("block_count")
    hidden: Count = _key("embedding_length")
    ffn: Count = _key("feed_forward_length")
    heads: Small = _key("attention.head_count")
    vocab: Count = _key("vocab_size")

    @classmethod
    def from_gguf(cls, file: GgufFile) -> Self:
        """Reads the config from a file's header, and checks that the tensors are the ones that it implies."""
        prefix = f"{cls.architecture}."
        keys = {key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)}
        if not isinstance(file.metadata.get(TOKENIZER_KEY), str):
            raise ModelFileError(f"{file.path} holds no tokenizer.json. Approve the checkpoint itself.")
        config = cls.from_keys(file.path, keys)
        shapes = config.tensor_shapes()
        if unknown := file.tensors.keys() - shapes.keys():
            raise unsupported_encoder(file.path, f"the tensor {min(unknown)!r:.80}")
        for name, shape in shapes.items():
            if fault := file.shape_fault(name, shape):
                raise ModelFileError(f"{file.path} is not a valid model: {fault}. Download or convert it again.")
            if (kind := file.tensors[name].type) not in (MATRIX_TYPES if is_encoder_matrix(name, shape) else ("F32",)):
                raise unsupported_encoder(file.path, f"{kind} for {name}")
        return config

    @classmethod
    def from_keys(cls, path: Path, keys: dict[str, Any]) -> Self:
        try:
            config = msgspec.convert(keys, cls)
        except msgspec.ValidationError as error:
            raise ModelFileError(f"{path} is not a valid model: {error}. Download or convert it again.") from error
        if feature := config.unsupported_feature():
            raise unsupported_encoder(path, feature)
        return config

    def gguf_metadata(self) -> dict[str, Any]:
        keys = {f"{self.architecture}.{key}": value for key, value in msgspec.to_builtins(self).items()}
        return {"general.architecture": self.architecture, "general.type": "model", **keys}

    def unsupported_feature(self) -> str | None:
        raise NotImplementedError

    def tensor_shapes(self) -> Shapes:
        raise NotImplementedError

    def _in_every_layer(self, shapes: Shapes) -> Shapes:
        return {f"blk.{layer}.{name}": shape for layer in range(self.layers) for name, shape in shapes.items()}


class BertConfig(EncoderConfig, frozen=True, kw_only=True):
    """BERT with a pooling layer, in llama.cpp's layout. `window` and `normalize` are this project's own keys."""

    architecture = "bert"
    role = "embedding"

    positions: Count = _key("context_length")
    norm_epsilon: Positive = _key("attention.layer_norm_epsilon")
    pooling: int = _key("pooling_type")
    causal: Literal[False] = _key("attention.causal", default=False)
    token_types: Small = _key("token_type_count")
    window: Annotated[int, msgspec.Meta(ge=3, le=8192)] = _key("max_input_tokens")
    normalize: bool

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads

    @property
    def kv_heads(self) -> int:
        return self.heads

    def unsupported_feature(self) -> str | None:
        if self.hidden / self.heads not in HEAD_SIZES:
            return f"a head size of {self.hidden / self.heads:g}"
        if self.ffn % WIDTH_MULTIPLE:
            return f"a width of {self.ffn}"
        if self.window > self.positions:
            return "a window longer than its position embeddings"
        return None if self.pooling in (PoolingType.MEAN, PoolingType.CLS) else "a pooling other than mean or CLS"

    def tensor_shapes(self) -> Shapes:
        hidden = self.hidden
        layer = _with_biases(
            **dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (hidden, hidden)),
            attn_output_norm=(hidden,),
            ffn_up=(self.ffn, hidden),
            ffn_down=(hidden, self.ffn),
            layer_output_norm=(hidden,),
        )
        return {
            "token_embd.weight": (self.vocab, hidden),
            "position_embd.weight": (self.positions, hidden),
            "token_types.weight": (self.token_types, hidden),
            **_with_biases(token_embd_norm=(hidden,)),
            **self._in_every_layer(layer),
        }


class PrivacyFilterConfig(EncoderConfig, frozen=True, kw_only=True):
    """A pre-norm transformer with banded attention, attention sinks, YaRN and experts, which labels each token."""

    architecture = "privacy-filter"
    q8_0_tensors = ("exps.weight", "token_embd.weight")  # 99% of the model
    role = "detector"

    kv_heads: Small = _key("attention.head_count_kv")
    head_size: Small = _key("attention.key_length")
    band: Small = _key("attention.sliding_window")  # the tokens that one sees on each side
    norm_epsilon: Positive = _key("attention.layer_norm_rms_epsilon")
    experts: Small = _key("expert_count")
    used_experts: Annotated[int, msgspec.Meta(ge=1, le=8)] = _key("expert_used_count")
    swiglu_alpha: Positive
    swiglu_limit: Positive
    rope_base: Annotated[float, msgspec.Meta(gt=1, le=1e30)] = _key("rope.freq_base")
    yarn_factor: Positive = _key("rope.scaling.factor")
    yarn_context: Count = _key("rope.scaling.original_context_length")
    yarn_beta_fast: Positive = _key("rope.scaling.yarn_beta_fast")
    yarn_beta_slow: Positive = _key("rope.scaling.yarn_beta_slow")
    labels: list[str] = _key("classifier.output_labels")

    @property
    def kinds(self) -> list[str]:
        return [label.removeprefix("B-") for label in self.labels[1::4]]

    @property
    def rope_scale(self) -> float:
        """YaRN's factor on queries and keys."""
        return 1 + 0.1 * math.log(max(self.yarn_factor, 1))

    def rope_frequencies(self) -> NDArray[np.float64]:
        """Returns each pair's radians per position. YaRN slows those that turn rarely in the trained context."""
        pairs = np.arange(self.head_size // 2)
        turns = np.array([self.yarn_beta_fast, self.yarn_beta_slow])
        ramp = len(pairs) * np.log(self.yarn_context / (2 * np.pi * turns)) / np.log(self.rope_base)
        slowing = np.interp(pairs, ramp.clip(0, self.head_size - 1), [1, 1 / self.yarn_factor])
        frequencies: NDArray[np.float64] = self.rope_base ** (-pairs / len(pairs)) * slowing
        return frequencies

    def unsupported_feature(self) -> str | None:
        if self.head_size not in HEAD_SIZES or self.heads % self.kv_heads:
            return f"{self.heads} heads of {self.head_size} over {self.kv_heads}"
        if self.hidden % EXPERT_WIDTH_MULTIPLE or self.ffn % EXPERT_WIDTH_MULTIPLE:
            return f"a width that is not a multiple of {EXPERT_WIDTH_MULTIPLE}"
        if self.experts % 4 or self.used_experts > self.experts:
            return f"{self.used_experts} of {self.experts} experts"
        bioes = ["O", *(f"{tag}-{kind}" for kind in self.kinds for tag in "BIES")]
        return None if self.kinds and self.labels == bioes else "labels other than O, then B, I, E and S for each kind"

    def tensor_shapes(self) -> Shapes:
        """Returns each tensor's shape. An expert's rows of ffn_gate_up_exps alternate between gate and up."""
        hidden, queries, keys = self.hidden, self.heads * self.head_size, self.kv_heads * self.head_size
        layer = _with_biases(
            attn_q=(queries, hidden),
            attn_k=(keys, hidden),
            attn_v=(keys, hidden),
            attn_output=(hidden, queries),
            ffn_gate_inp=(self.experts, hidden),
            ffn_gate_up_exps=(self.experts, 2 * self.ffn, hidden),
            ffn_down_exps=(self.experts, hidden, self.ffn),
        )
        layer |= {"attn_norm.weight": (hidden,), "ffn_norm.weight": (hidden,), "attn_sinks.weight": (self.heads,)}
        return {
            "token_embd.weight": (self.vocab, hidden),
            "output_norm.weight": (hidden,),
            **_with_biases(cls=(len(self.labels), hidden)),
            **self._in_every_layer(layer),
        }


ENCODERS: dict[str, type[EncoderConfig]] = {each.architecture: each for each in (BertConfig, PrivacyFilterConfig)}


def encoder_class(file: GgufFile) -> type[EncoderConfig] | None:
    return ENCODERS.get(str(file.metadata.get("general.architecture")))


def encoder_role(file: GgufFile) -> Role | None:
    return found.role if (found := encoder_class(file)) else None


def is_encoder_matrix(name: str, shape: tuple[int, ...]) -> bool:
    return len(shape) > 1 and name.endswith(".weight") and name not in TABLES


def read_tokenizer(file: GgufFile, config: EncoderConfig) -> tokenizers.Tokenizer:
    """Returns the file's tokenizer, without the truncation and padding that checkpoints often leave switched on."""
    try:
        tokenizer = tokenizers.Tokenizer.from_str(file.metadata[TOKENIZER_KEY])
    except Exception as error:  # the library raises nothing narrower
        raise ModelFileError(f"The tokenizer of {file.path} is corrupt ({error!s:.120}). Download it again.") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if max([*tokenizer.get_vocab().values(), *tokenizer.encode("").ids], default=0) >= config.vocab:
        raise ModelFileError(f"{file.path} has more tokens than its {config.vocab:,} embeddings.")
    return tokenizer


def unsupported_encoder(path: Path, feature: str) -> ModelFileError:
    return ModelFileError(
        f"{path} uses {feature}, which is not supported. For embeddings, use a BERT model such as all-MiniLM-L6-v2."
    )


def _with_biases(**weights: tuple[int, ...]) -> Shapes:
    """Returns each named weight with its bias, which has one value for each row of a matrix."""
    shapes: Shapes = {}
    for name, shape in weights.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:-1] or shape}
    return shapes
