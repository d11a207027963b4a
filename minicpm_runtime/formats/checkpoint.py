"""Converts a Llama safetensors checkpoint to GGUF, a few rows at a time."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from gguf import MODEL_ARCH, LlamaFileType, get_tensor_name_map
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from minicpm_runtime.core.errors import ModelFileError
from minicpm_runtime.formats.checkpoint_config import CheckpointConfig, GenerationConfig, read_settings
from minicpm_runtime.formats.checkpoint_tokenizer import tokenizer_metadata
from minicpm_runtime.formats.gguf_file import GgufFile, TensorInfo
from minicpm_runtime.formats.gguf_writer import TensorSource, write_gguf
from minicpm_runtime.formats.llama import LlamaConfig, unsupported

_CHUNK_WEIGHTS = 1 << 20
_STORED_AS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_MAX_LAYERS = 1000
_FILE_NAMES = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab)\.json|merges\.txt"
    r"|chat_template\.jinja|model[\w.-]*\.safetensors(\.index\.json)?"
)


class _ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]


@dataclass(frozen=True, slots=True)
class _Weight:
    shard: Path
    source: TensorInfo

    @property
    def type(self) -> str:
        """The GGUF type to write. BF16 becomes F16, which is exact down to 8e-6 and within 3e-8 below that."""
        return "F32" if self.source.type == "F32" or len(self.source.shape) == 1 else "F16"


def is_checkpoint_file(name: str) -> bool:
    return bool(_FILE_NAMES.fullmatch(name))


class Checkpoint:
    """A checkpoint folder. Opening one reads no weights, and refuses whatever the engine could not run."""

    def __init__(self, folder: Path) -> None:
        settings = CheckpointConfig.read(folder)
        if settings.num_hidden_layers > _MAX_LAYERS:
            raise unsupported(folder, f"{settings.num_hidden_layers:,} layers")
        self._weights = _weights(folder, settings)
        self._config = settings.llama_config(tied_output="output.weight" not in self._weights)
        generation = read_settings(folder / "generation_config.json", GenerationConfig, required=False)
        all_f32 = all(weight.type == "F32" for weight in self._weights.values())
        metadata = {
            "general.architecture": "llama",
            "general.type": "model",
            "general.file_type": (LlamaFileType.ALL_F32 if all_f32 else LlamaFileType.MOSTLY_F16).value,
            **generation.gguf_metadata(),
            **self._config.gguf_metadata(),
            **tokenizer_metadata(folder, settings, generation),
        }
        tensors = {name: replace(each.source, name=name, type=each.type) for name, each in self._weights.items()}
        self.header = GgufFile(folder, metadata, tensors)
        LlamaConfig.from_gguf(self.header)
        self.size = sum(weight.source.size for weight in self._weights.values())

    def convert(self, path: Path, on_bytes: Callable[[int], None]) -> None:
        done = 0

        def chunks(name: str, weight: _Weight) -> Iterator[NDArray[Any]]:
            nonlocal done
            rotated = name.endswith(("attn_q.weight", "attn_k.weight"))
            for rows in _read_rows(weight, self._config.head_size if rotated else 1):
                converted = _encode(rows, weight)
                yield _interleave_halves(converted, self._config.head_size) if rotated else converted
                done += rows.nbytes
                on_bytes(done)

        ordered = [(name, self._weights[name]) for name in self._config.tensor_shapes()]
        tensors = [TensorSource(name, each.type, each.source.shape, chunks(name, each)) for name, each in ordered]
        write_gguf(path, self.header.metadata, tensors)


def _weights(folder: Path, settings: CheckpointConfig) -> dict[str, _Weight]:
    """Returns the checkpoint's weights by their GGUF names."""
    names = get_tensor_name_map(MODEL_ARCH.LLAMA, settings.num_hidden_layers)
    weights = {}
    for shard in _shards(folder):
        for tensor in _shard_tensors(shard):
            if tensor.name.endswith("rotary_emb.inv_freq"):
                continue
            name = names.get_name(tensor.name, try_suffixes=(".weight", ".bias"))
            if name is None or name in weights:
                raise unsupported(folder, f"the tensor {tensor.name!r:.80}")
            if tensor.type not in _STORED_AS:
                raise unsupported(folder, f"{tensor.type} weights ({tensor.name!r:.80})")
            weights[name] = _Weight(shard, tensor)
    if settings.tie_word_embeddings and "output.weight" in weights and "token_embd.weight" not in weights:
        weights["token_embd.weight"] = weights.pop("output.weight")
    if not settings.tie_word_embeddings and "output.weight" not in weights:
        raise ModelFileError(f"{folder} has no lm_head.weight, and its embeddings are not tied. Save the whole model.")
    return weights


def _shards(folder: Path) -> list[Path]:
    if (single := folder / "model.safetensors").exists():
        return [single]
    if not (index := folder / "model.safetensors.index.json").exists():
        raise ModelFileError(
            f"{folder} has no model.safetensors. Save the model with safetensors: pickled weights are never read."
        )
    names = sorted(set(read_settings(index, _ShardIndex).weight_map.values()))
    if missing := [name for name in names if Path(name).name != name or not (folder / name).is_file()]:
        raise ModelFileError(f"{folder} lacks the shard {missing[0]!r:.80}. Download the checkpoint again.")
    return [folder / name for name in names]


def _shard_tensors(shard: Path) -> Iterator[TensorInfo]:
    # The library checks every size and offset, but cannot hand BF16 to numpy, so the rows are read directly.
    try:
        with safe_open(shard, "numpy"), shard.open("rb") as stream:
            table = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
            start = stream.tell()
    except SafetensorError as error:
        raise ModelFileError(f"{shard} is cut off or corrupt ({error!s:.120}). Download it again.") from error
    table.pop("__metadata__", None)
    for name, entry in table.items():
        first, end = entry["data_offsets"]
        yield TensorInfo(name, entry["dtype"], tuple(entry["shape"]), start + first, end - first)


def _read_rows(weight: _Weight, multiple: int) -> Iterator[NDArray[Any]]:
    source = weight.source
    step = multiple * max(1, _CHUNK_WEIGHTS // (multiple * source.shape[-1]))
    with weight.shard.open("rb") as stream:
        stream.seek(source.offset)
        for first in range(0, source.rows, step):
            rows = np.empty((min(step, source.rows - first), source.shape[-1]), _STORED_AS[source.type])
            if stream.readinto(rows.data) != rows.nbytes:
                raise ModelFileError(f"{weight.shard} changed while it was being read. Try again once it is complete.")
            yield rows


def _encode(rows: NDArray[Any], weight: _Weight) -> NDArray[Any]:
    if weight.source.type == "BF16":
        rows = _bf16_table(weight.type).take(rows)
    rows = rows.astype(_STORED_AS[weight.type], copy=False)
    # np.isfinite is slow for F16, so this compares the bits without the sign against those of infinity.
    finite = (rows.view("<u2") & 0x7FFF).max() < 0x7C00 if weight.type == "F16" else np.isfinite(rows).all()
    if not finite:
        raise ModelFileError(
            f"{weight.shard}: {weight.source.name} holds NaN or values too large for {weight.type}. "
            "Check the training run, or save the checkpoint as float32."
        )
    return rows


@cache
def _bf16_table(kind: str) -> NDArray[Any]:
    """Returns a look-up table from every BF16 bit pattern to its value in the given type."""
    with np.errstate(over="ignore", invalid="ignore"):
        return (np.arange(1 << 16, dtype="<u4") << 16).view("<f4").astype(_STORED_AS[kind])


def _interleave_halves(rows: NDArray[Any], head_size: int) -> NDArray[Any]:
    """Reorders Q or K rows for RoPE: transformers pairs j with j + head_size / 2, and GGUF pairs neighbours."""
    return rows.reshape(-1, 2, head_size // 2, rows.shape[-1]).swapaxes(1, 2).reshape(rows.shape)
