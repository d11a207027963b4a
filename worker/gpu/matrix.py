"""Weight matrices on the GPU, in the layout that wgsl/format.wgsl describes."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import NamedTuple

import gguf
import numpy as np
import wgpu
from numpy.typing import NDArray

from minicpm_runtime.worker.background import in_background
from minicpm_runtime.worker.gpu.device import MAX_WORKGROUPS, BoundKernel
from minicpm_runtime.worker.gpu.memory import Memory

WORD_BYTES = 16
UPLOAD_BYTES = 16 << 20
READ_AHEAD = 4  # chunks, while a whole model loads
REPACK_THREADS = 64
PIECE_ALIGNMENT = 8  # quads; no thread's quads then lie in two pieces
MAX_PIECE_QUADS = MAX_WORKGROUPS // 2  # a dispatch takes two pieces, and may give each quad a workgroup


@dataclass(frozen=True)
class Format:
    planes: int
    high_bits: int = 0
    factor_octets: int = 0
    zero: int = 0

    def __str__(self) -> str:
        return f"Format({self.planes}, {self.high_bits}, {self.factor_octets}, {self.zero})"

    @property
    def quantised(self) -> bool:
        return self.planes <= 2

    def stripe_words(self, width: int) -> int:
        octets = width // 8
        scaling_words = octets // 8 + octets // 32 if self.factor_octets else -(-octets // 8) * self.quantised
        return self.planes * octets + self.high_bits * octets // 4 + scaling_words


FORMATS = {
    "F32": Format(planes=8),
    "F16": Format(planes=4),
    "Q8_0": Format(planes=2, zero=128),
    "Q6_K": Format(planes=1, high_bits=2, factor_octets=2, zero=32),
    "Q5_K": Format(planes=1, high_bits=1, factor_octets=4),
    "Q4_K": Format(planes=1, factor_octets=4),
}


@dataclass(frozen=True)
class Rows:
    """Rows as a GGUF file stores them. `read` takes the first row and a count."""

    type: str
    count: int
    width: int
    read: Callable[[int, int], NDArray[np.uint8]]

    @property
    def row_bytes(self) -> int:
        weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.type]]
        return self.width // weights * size

    @property
    def quads(self) -> int:
        return -(-self.count // 4)

    @property
    def gpu_bytes(self) -> int:
        return self.quads * FORMATS[self.type].stripe_words(self.width) * WORD_BYTES


def stacked(*parts: Rows) -> list[Rows]:
    """One part after the other, with neighbours of one type joined."""
    return [_joined(list(run)) for _, run in groupby(parts, lambda part: part.type)]


def _joined(parts: list[Rows]) -> Rows:
    def read(first: int, count: int) -> NDArray[np.uint8]:
        chunks = []
        for part in parts:
            if first < part.count and first + count > 0:
                chunks.append(part.read(max(first, 0), count + min(first, 0)))
            first -= part.count
        return np.concatenate(chunks)

    return Rows(parts[0].type, sum(part.count for part in parts), parts[0].width, read)


def interleaved(even: Rows, odd: Rows) -> Rows:
    if even.type != odd.type:  # a quad has one format
        even, odd = _as_float(even), _as_float(odd)

    def read(first: int, count: int) -> NDArray[np.uint8]:
        pairs = np.stack([part.read(first // 2, count // 2) for part in (even, odd)], axis=1)
        return pairs.reshape(-1, even.row_bytes)

    return Rows(even.type, 2 * even.count, even.width, read)


def _as_float(rows: Rows) -> Rows:
    kind = gguf.GGMLQuantizationType[rows.type]
    return Rows("F32", rows.count, rows.width, lambda *at: gguf.dequantize(rows.read(*at), kind).view(np.uint8))


@dataclass(frozen=True)
class Piece:
    first_quad: int
    quads: int
    width: int
    format: Format
    buffer: wgpu.GPUBuffer

    @property
    def end_quad(self) -> int:
        return self.first_quad + self.quads

    def __str__(self) -> str:
        return f"{self.first_quad}, {self.quads}, {self.format.stripe_words(self.width)}, {self.format}"


@dataclass(frozen=True)
class Matrix:
    pieces: list[Piece]

    @property
    def width(self) -> int:
        return self.pieces[0].width

    @property
    def quads(self) -> int:
        return self.pieces[-1].end_quad

    @property
    def description(self) -> str:
        """Matrices that differ only in their few further bits are tuned as one."""
        return f"{4 * self.quads} x {self.width} in {4 * self.pieces[0].format.planes} bits"

    @property
    def quantised(self) -> bool:
        return all(piece.format.quantised for piece in self.pieces)


def piece_parameters(pieces: Sequence[Piece]) -> dict[str, object]:
    """What wgsl/weights.wgsl needs to read these pieces."""
    return {"WIDTH": pieces[0].width, "pieces": tuple(map(str, pieces))}


def piece_buffers(pieces: Sequence[Piece]) -> dict[str, wgpu.GPUBuffer]:
    return {f"weights{index}": piece.buffer for index, piece in enumerate(pieces)}


class Chunk(NamedTuple):
    data: Future[NDArray[np.uint8]]
    repack: BoundKernel
    piece: Piece
    first_quad: int


class Uploader:
    """Sends rows to the GPU a few megabytes at a time, and has it repack them.

    With `read_ahead`, so many chunks are being read meanwhile, and matrices are whole only after `close`.
    """

    def __init__(self, memory: Memory, on_bytes: Callable[[int], None] = lambda _: None, read_ahead: int = 0) -> None:
        self._memory = memory
        self._on_bytes = on_bytes
        self._read_ahead = read_ahead
        self._chunks: deque[Chunk] = deque()
        self._upload = memory.allocate(min(UPLOAD_BYTES, memory.device.limits.buffer_bytes))

    def matrix(self, parts: Sequence[Rows]) -> Matrix:
        pieces: list[Piece] = []
        for rows in parts:
            stripe_bytes = rows.gpu_bytes // rows.quads
            most = min(self._memory.device.limits.buffer_bytes // stripe_bytes, MAX_PIECE_QUADS)
            most -= most % PIECE_ALIGNMENT
            for start in range(0, rows.quads, most):
                quads = min(most, rows.quads - start)
                first_quad = pieces[-1].end_quad if pieces else 0
                buffer = self._memory.allocate(quads * stripe_bytes)
                pieces.append(Piece(first_quad, quads, rows.width, FORMATS[rows.type], buffer))
                self._fill(pieces[-1], rows, start)
        return Matrix(pieces)

    def close(self) -> None:
        while self._chunks:
            self._send(self._chunks.popleft())
        self._memory.free(self._upload)

    def _fill(self, piece: Piece, rows: Rows, source_quad: int) -> None:
        repack = self._memory.device.kernel(
            "repack",
            type=rows.type,
            format=piece.format,
            WIDTH=rows.width,
            ROW_BYTES=rows.row_bytes,
            STRIPE=piece.format.stripe_words(rows.width),
            THREADS=REPACK_THREADS,
        ).bind({"upload": self._upload, "stripes": piece.buffer})
        most = (self._upload.size - 4) // (4 * rows.row_bytes)
        for start in range(0, piece.quads, most):
            quads = min(most, piece.quads - start)
            data = in_background(partial(rows.read, 4 * (source_quad + start), 4 * quads))
            self._chunks.append(Chunk(data, repack, piece, start))
            if len(self._chunks) > self._read_ahead:
                self._send(self._chunks.popleft())

    def _send(self, chunk: Chunk) -> None:
        device, piece, data = self._memory.device, chunk.piece, chunk.data.result()
        if missing := -len(data) % 4:
            data = np.pad(data, ((0, missing), (0, 0)))
        quads = len(data) // 4
        device.wait()  # else the whole model would queue up in host memory
        self._memory.write(self._upload, 0, np.array([chunk.first_quad], np.uint32))
        self._memory.write(self._upload, 4, data)
        device.run([chunk.repack.over(-(-piece.width // 8 // REPACK_THREADS), quads)])
        self._on_bytes(quads * piece.format.stripe_words(piece.width) * WORD_BYTES)
