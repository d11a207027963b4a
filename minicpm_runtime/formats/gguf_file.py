"""Reads GGUF files, checking every declared size before anything is allocated for it."""

import io
import math
import os
import struct
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType
from numpy.typing import NDArray

from minicpm_runtime.core.errors import ModelFileError

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 64 << 20  # a vocabulary of 250,000 takes 11 MB
MAX_ARRAY_ITEMS = 4_000_000  # in all arrays together
MAX_ENTRIES = 65_536  # of keys, and of tensors
MAX_DIMENSIONS = 4

_SCALAR_FORMATS: dict[int, str] = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}


class IncompleteHeaderError(ModelFileError):
    """The header goes on past the bytes that were given. Try again with more of the file."""


@dataclass(frozen=True, slots=True)
class TensorInfo:
    name: str
    type: str
    shape: tuple[int, ...]  # numpy's order: (rows, width)
    offset: int  # from the start of the file
    size: int

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        return self.size // self.rows


@dataclass(frozen=True, eq=False)
class GgufFile:
    """A GGUF file's parsed header. Tensor data is read on demand."""

    path: Path
    metadata: dict[str, Any] = field(repr=False)
    tensors: dict[str, TensorInfo] = field(repr=False)
    _identity: tuple[int, ...] = field(default=(), repr=False)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        path = Path(path)
        try:
            with path.open("rb") as stream:
                size = os.fstat(stream.fileno()).st_size
                return cls(path, *_HeaderReader(stream, size, str(path)).read(), _identity(stream))
        except OSError as error:
            raise _unreadable(path, error) from error

    @classmethod
    def from_prefix(cls, prefix: bytes, file_size: int, name: str) -> Self:
        """Parses the first bytes of a remote file. Raises IncompleteHeaderError if the header needs more."""
        return cls(Path(name), *_HeaderReader(io.BytesIO(prefix), file_size, name).read())

    def shape_fault(self, name: str, shape: tuple[int, ...]) -> str | None:
        """Says what is wrong if a tensor is missing or has another shape."""
        if (tensor := self.tensors.get(name)) is None:
            return f"tensor {name} is missing"
        return None if tensor.shape == shape else f"tensor {name} has the shape {tensor.shape}, not {shape}"

    def read(self, name: str, first_row: int = 0, row_count: int | None = None) -> NDArray[np.uint8]:
        """Reads a tensor's raw rows, as (rows, row_bytes). A count that passes the last row stops there."""
        tensor = self.tensors[name]
        rows = range(tensor.rows)[first_row:][:row_count]
        data = np.empty((len(rows), tensor.row_bytes), np.uint8)
        try:
            with self.path.open("rb") as stream:
                stream.seek(tensor.offset + rows.start * tensor.row_bytes)
                unchanged = stream.readinto(data.data) == data.size and _identity(stream) == self._identity
        except OSError as error:
            raise _unreadable(self.path, error) from error
        if not unchanged:
            raise ModelFileError(f"{self.path} changed while it was being read. Load it again once it is complete.")
        return data


def _identity(stream: BinaryIO) -> tuple[int, ...]:
    status = os.fstat(stream.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns


def _unreadable(path: Path, error: OSError) -> ModelFileError:
    return ModelFileError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.")


class _HeaderReader:
    def __init__(self, stream: BinaryIO, file_size: int, name: str) -> None:
        self._stream = stream
        self._file_size = file_size
        self._name = name
        self._position = 0
        self._limit = min(file_size, MAX_HEADER_BYTES)
        self._array_items = 0

    def read(self) -> tuple[dict[str, Any], dict[str, TensorInfo]]:
        if self._file_size < len(MAGIC) or self._take(len(MAGIC)) != MAGIC:
            raise ModelFileError(f"{self._name} is not a GGUF file. Download the model's .gguf file itself.")
        version, tensor_count, key_count = self._unpack("IQQ")
        if version not in (2, 3):
            raise ModelFileError(f"{self._name} has GGUF version {version}. Use a little-endian file of version 3.")
        if max(tensor_count, key_count) > MAX_ENTRIES:
            raise self._corrupt(f"it declares {key_count:,} keys and {tensor_count:,} tensors")
        metadata = {self._string(): self._value() for _ in range(key_count)}
        entries = [self._tensor_entry() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise self._corrupt("its alignment is not a power of two")
        start = self._position + -self._position % alignment
        tensors = {name: TensorInfo(name, kind, shape, start + at, size) for name, kind, shape, at, size in entries}
        if len(metadata) < key_count or len(tensors) < tensor_count:
            raise self._corrupt("a key or tensor name appears twice")
        self._check_extents(sorted(tensors.values(), key=lambda tensor: tensor.offset))
        return metadata, tensors

    def _check_extents(self, tensors: list[TensorInfo]) -> None:
        for first, second in pairwise(tensors):
            if first.offset + first.size > second.offset:
                raise self._corrupt(f"tensors {first.name!r:.80} and {second.name!r:.80} overlap")
        if tensors and (end := tensors[-1].offset + tensors[-1].size) > self._file_size:
            raise self._cut_off(f"tensor {tensors[-1].name!r:.80}", end)

    def _tensor_entry(self) -> tuple[str, str, tuple[int, ...], int, int]:
        name = self._string()
        (dimensions,) = self._unpack("I")
        if not 1 <= dimensions <= MAX_DIMENSIONS:
            raise self._corrupt(f"tensor {name!r:.80} has {dimensions} dimensions")
        shape = self._unpack(f"{dimensions}Q")[::-1]
        type_id, offset = self._unpack("IQ")
        if type_id not in GGML_QUANT_SIZES:
            raise ModelFileError(
                f"{self._name}: tensor {name!r:.80} has the unknown type {type_id}. Use a Q4_K_M, Q8_0 or F16 file."
            )
        kind = GGMLQuantizationType(type_id)
        block_weights, block_bytes = GGML_QUANT_SIZES[kind]
        if 0 in shape:
            raise self._corrupt(f"tensor {name!r:.80} has a zero dimension")
        if shape[-1] % block_weights:
            raise self._corrupt(f"the rows of tensor {name!r:.80} are not whole {kind.name} blocks")
        return name, kind.name, shape, offset, math.prod(shape) // block_weights * block_bytes

    def _value(self) -> Any:
        (kind,) = self._unpack("I")
        if kind != GGUFValueType.ARRAY:
            return self._values(kind, 1)[0]
        kind, count = self._unpack("IQ")
        self._array_items += count
        if self._array_items > MAX_ARRAY_ITEMS:
            raise self._corrupt(
                f"its arrays declare {self._array_items:,} items, past the limit of {MAX_ARRAY_ITEMS:,}"
            )
        return self._values(kind, count)

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return self._strings(count)
        if kind not in _SCALAR_FORMATS:
            raise self._corrupt(f"a value has the unsupported type {kind}")
        return list(self._unpack(f"{count}{_SCALAR_FORMATS[kind]}"))

    def _string(self) -> str:
        return self._strings(1)[0]

    def _strings(self, count: int) -> list[str]:
        """Reads length-prefixed strings. It is inlined by hand, since a vocabulary has a quarter of a million."""
        read, position, limit, strings = self._stream.read, self._position, self._limit, []
        for _ in range(count):
            length = int.from_bytes(prefix := read(8), "little")
            position += 8 + length
            if position > limit or len(prefix) < 8 or len(data := read(length)) < length:
                raise self._overrun(position)
            strings.append(data.decode("utf-8", "replace"))
        self._position = position
        return strings

    def _unpack(self, fields: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{fields}", self._take(struct.calcsize(f"<{fields}")))

    def _take(self, count: int) -> bytes:
        self._position += count
        if self._position > self._limit or len(data := self._stream.read(count)) < count:
            raise self._overrun(self._position)
        return data

    def _overrun(self, end: int) -> ModelFileError:
        if end > self._file_size:
            return self._cut_off("its header", end)
        if end > MAX_HEADER_BYTES:
            return self._corrupt(f"its header passes the limit of {MAX_HEADER_BYTES >> 20} MiB")
        return IncompleteHeaderError(f"The header of {self._name} is longer than the part that was read.")

    def _cut_off(self, part: str, end: int) -> ModelFileError:
        return ModelFileError(
            f"{self._name} is cut off or corrupt: {part} runs to byte {end:,}, but the file has "
            f"{self._file_size:,} bytes. Download it again."
        )

    def _corrupt(self, reason: str) -> ModelFileError:
        return ModelFileError(f"{self._name} is corrupt: {reason}. Download it again.")
