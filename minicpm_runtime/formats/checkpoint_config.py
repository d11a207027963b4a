"""Reads the JSON settings of a transformers checkpoint."""

import json
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

import msgspec

from minicpm_runtime.core.errors import ModelFileError
from minicpm_runtime.formats.llama import LlamaConfig, unsupported

MAX_SETTINGS_BYTES = 64 << 20

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(ge=1, le=1 << 24)]
Real = Annotated[float, msgspec.Meta(ge=0, le=1e30)]


class _Identity(msgspec.Struct):
    model_type: str | None = None
    architectures: list[str] | None = None


class CheckpointConfig(msgspec.Struct):
    """The content of config.json, with transformers' defaults."""

    vocab_size: Annotated[int, msgspec.Meta(ge=1, le=1 << 20)]
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    rms_norm_eps: Real = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    rope_theta: Real = 10_000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    rope_interleaved: bool = False
    partial_rotary_factor: float | None = None
    quantization_config: dict[str, Any] | None = None
    eos_token_id: int | list[int] | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / "config.json"
        if not path.exists() and (folder / "adapter_config.json").exists():
            raise ModelFileError(f"{folder} is a LoRA adapter. Merge it into its base model, and use the result.")
        identity = read_settings(path, _Identity)
        if identity.model_type != "llama" or identity.architectures not in (None, ["LlamaForCausalLM"]):
            name = " or ".join(identity.architectures or []) or identity.model_type
            raise unsupported(folder, f"the architecture {name!r:.80}")
        config = read_settings(path, cls)
        rope = config.rope_scaling or config.rope_parameters or {}
        scaling = rope.get("rope_type", rope.get("type", "default"))
        features = {
            f"RoPE scaling ({scaling!r:.80})": scaling != "default",
            "partial rotation": rope.get("partial_rotary_factor", config.partial_rotary_factor) not in (None, 1),
            "interleaved RoPE": config.rope_interleaved,
            f"the activation {config.hidden_act!r:.80}": config.hidden_act not in ("silu", "swish"),
            "quantised weights (quantization_config)": config.quantization_config,
        }
        for feature, used in features.items():
            if used:
                raise unsupported(folder, feature)
        config.rope_theta = _converted(path, rope.get("rope_theta", config.rope_theta), Real)
        return config

    def llama_config(self, tied_output: bool) -> LlamaConfig:
        return LlamaConfig(
            layers=self.num_hidden_layers,
            hidden=self.hidden_size,
            ffn=self.intermediate_size,
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_size=self.head_dim or self.hidden_size // self.num_attention_heads,
            vocab=self.vocab_size,
            context_window=self.max_position_embeddings,
            rope_base=self.rope_theta,
            norm_epsilon=self.rms_norm_eps,
            tied_output=tied_output,
        )


class GenerationConfig(msgspec.Struct):
    """The content of generation_config.json."""

    eos_token_id: int | list[int] | None = None
    do_sample: bool | None = None
    temperature: Real | None = None
    top_p: Real | None = None
    min_p: Real | None = None
    top_k: Annotated[int, msgspec.Meta(le=1 << 24)] | None = None

    def gguf_metadata(self) -> dict[str, Any]:
        if not self.do_sample:
            return {}
        temperature = 1.0 if self.temperature is None else self.temperature
        settings = {"temp": temperature, "top_p": self.top_p, "min_p": self.min_p, "top_k": self.top_k}
        return {f"general.sampling.{key}": value for key, value in settings.items() if value and value > 0}


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_SETTINGS_BYTES:
            raise ModelFileError(f"{path} is larger than the limit of {MAX_SETTINGS_BYTES >> 20} MiB for such a file.")
        return path.read_text("utf-8-sig")
    except FileNotFoundError as error:
        raise ModelFileError(
            f"{path.parent} has no {path.name}. Give a .gguf file or the folder of a whole checkpoint."
        ) from error
    except UnicodeError as error:
        raise ModelFileError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def read_settings(path: Path, schema: type[T], required: bool = True) -> T:
    try:
        # The json module, as in transformers: its files may hold NaN and Infinity.
        values = json.loads(read_text(path)) if required or path.exists() else {}
        json.dumps(values, ensure_ascii=False).encode()  # refuses an escape that is half a character
    except (ValueError, RecursionError) as error:
        raise ModelFileError(f"{path} is not valid JSON: {error}. Fix it, or download it again.") from error
    settings: T = _converted(path, values, schema)
    return settings


def _converted(path: Path, value: Any, schema: Any) -> Any:
    try:
        return msgspec.convert(value, schema)
    except msgspec.ValidationError as error:
        raise ModelFileError(f"{path} is not valid: {error}. Fix it, or download it again.") from error
