"""Reads the weights of a safetensors checkpoint, whole or sharded, a few rows at a time."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from minicpm_runtime.core.errors import ModelFileError
from minicpm_runtime.formats.checkpoint_config import read_settings
from minicpm_runtime.formats.gguf_file import TensorInfo
from minicpm_runtime.formats.llama import unsupported

_CHUNK_WEIGHTS = 1 << 20
_STORED_AS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


class _ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]


@dataclass(frozen=True, slots=True)
class Weight:
    shard: Path
    source: TensorInfo


def checkpoint_weights(folder: Path, ignored: str | None = None) -> Iterator[Weight]:
    """Yields every weight, except those whose names hold the pattern `ignored`."""
    for shard in _shards(folder):
        for tensor in _shard_tensors(shard):
            if ignored and re.search(ignored, tensor.name):
                continue
            if tensor.type not in _STORED_AS:
                raise unsupported(folder, f"{tensor.type} weights ({tensor.name!r:.80})")
            yield Weight(shard, tensor)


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


def read_rows(weight: Weight, multiple: int) -> Iterator[NDArray[Any]]:
    """Yields a weight's rows as they are stored, in chunks of a multiple of this many."""
    source = weight.source
    step = multiple * max(1, _CHUNK_WEIGHTS // (multiple * source.shape[-1]))
    with weight.shard.open("rb") as stream:
        stream.seek(source.offset)
        for first in range(0, source.rows, step):
            rows = np.empty((min(step, source.rows - first), source.shape[-1]), _STORED_AS[source.type])
            if stream.readinto(rows.data) != rows.nbytes:
                raise ModelFileError(f"{weight.shard} changed while it was being read. Try again once it is complete.")
            yield rows


def encode_rows(rows: NDArray[Any], weight: Weight, kind: str) -> NDArray[Any]:
    """Converts rows to F32 or F16. From BF16, F16 is exact down to 8e-6 and within 3e-8 below that."""
    if weight.source.type == "BF16":
        rows = _bf16_table(kind).take(rows)
    rows = rows.astype(_STORED_AS[kind], copy=False)
    # np.isfinite is slow for F16, so this compares the bits without the sign against those of infinity.
    finite = (rows.view("<u2") & 0x7FFF).max() < 0x7C00 if kind == "F16" else np.isfinite(rows).all()
    if not finite:
        raise ModelFileError(
            f"{weight.shard}: {weight.source.name} holds NaN or values too large for {kind}. "
            "Check the training run, or save the checkpoint as float32."
        )
    return rows


@cache
def _bf16_table(kind: str) -> NDArray[Any]:
    """Returns a look-up table from every BF16 bit pattern to its value in the given type."""
    with np.errstate(over="ignore", invalid="ignore"):
        return (np.arange(1 << 16, dtype="<u4") << 16).view("<f4").astype(_STORED_AS[kind])
