"""Weight matrices on the GPU, in the layout of wgsl/weight_layout.wgsl: quads of four rows, octets of eight columns."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import NamedTuple, Self

import gguf
import numpy as np
import wgpu
from numpy.typing import NDArray

from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.worker.background import in_background
from minicpm_runtime.worker.gpu.device import MAX_WORKGROUPS, BoundKernel
from minicpm_runtime.worker.gpu.memory import Memory

WORD_BYTES = 16
UPLOAD_BYTES = 16 << 20
READ_AHEAD = 4  # chunks that are read from disk at once while a whole model loads
REPACK_THREADS = 64
SHARD_ALIGNMENT = 8  # in quads, so that no thread's quads span two shards
MAX_SHARD_QUADS = MAX_WORKGROUPS // 2  # a dispatch takes two shards, and may give each quad a workgroup


@dataclass(frozen=True)
class QuantFormat:
    """How a GGUF tensor type is stored on the GPU. Its string is the WGSL struct of the same name."""

    planes: int
    high_bits: int = 0
    sub_scale_octets: int = 0
    zero_point: int = 0

    def __str__(self) -> str:
        return f"QuantFormat({self.planes}, {self.high_bits}, {self.sub_scale_octets}, {self.zero_point})"

    @property
    def quantised(self) -> bool:
        return self.planes <= 2

    def quad_words(self, width: int) -> int:
        """Returns how many 16-byte words hold four rows of this width."""
        octets = width // 8
        scaling_words = octets // 8 + octets // 32 if self.sub_scale_octets else -(-octets // 8) * self.quantised
        return self.planes * octets + self.high_bits * octets // 4 + scaling_words


FORMATS = {
    "F32": QuantFormat(planes=8),
    "F16": QuantFormat(planes=4),
    "Q8_0": QuantFormat(planes=2, zero_point=128),
    "Q6_K": QuantFormat(planes=1, high_bits=2, sub_scale_octets=2, zero_point=32),
    "Q5_K": QuantFormat(planes=1, high_bits=1, sub_scale_octets=4),
    "Q4_K": QuantFormat(planes=1, sub_scale_octets=4),
}


@dataclass(frozen=True)
class Rows:
    """The rows of a matrix as a GGUF file stores them. `read` takes the first row and a count."""

    type: str
    count: int
    width: int
    read: Callable[[int, int], NDArray[np.uint8]]

    @classmethod
    def of(cls, file: GgufFile, name: str) -> Self:
        tensor = file.tensors[name]
        return cls(tensor.type, tensor.rows, tensor.shape[-1], partial(file.read, name))

    @property
    def row_bytes(self) -> int:
        weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.type]]
        return self.width // weights * size

    @property
    def quads(self) -> int:
        return -(-self.count // 4)

    @property
    def gpu_bytes(self) -> int:
        return self.quads * FORMATS[self.type].quad_words(self.width) * WORD_BYTES


def stacked(*parts: Rows) -> list[Rows]:
    """Concatenates matrices by rows, joining neighbours of the same type."""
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
    """Alternates the rows of two matrices, so that an epilogue sees both results side by side."""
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
class Shard:
    """A range of a matrix's quads that has one format and one buffer. Its string is for the WGSL struct."""

    first_quad: int
    quads: int
    width: int
    format: QuantFormat
    buffer: wgpu.GPUBuffer

    @property
    def end_quad(self) -> int:
        return self.first_quad + self.quads

    def __str__(self) -> str:
        return f"{self.first_quad}, {self.quads}, {self.format.quad_words(self.width)}, {self.format}"


@dataclass(frozen=True)
class Matrix:
    """A weight matrix, split by rows where its types differ or it exceeds a buffer or a dispatch."""

    shards: list[Shard]
    experts: int = 1  # whose matrices lie one below another, in a single shard

    @property
    def width(self) -> int:
        return self.shards[0].width

    @property
    def quads(self) -> int:
        return self.shards[-1].end_quad

    @property
    def description(self) -> str:
        """The matrix's key in the tuning cache. Q4_K, Q5_K and Q6_K share one, and are tuned together."""
        return f"{4 * self.quads} x {self.width} in {4 * self.shards[0].format.planes} bits"

    @property
    def quantised(self) -> bool:
        return all(shard.format.quantised for shard in self.shards)


def shard_parameters(shards: Sequence[Shard]) -> dict[str, object]:
    """Returns the parameters that wgsl/weights.wgsl needs to read these shards."""
    return {"WIDTH": shards[0].width, "shards": tuple(map(str, shards))}


def shard_buffers(shards: Sequence[Shard]) -> dict[str, wgpu.GPUBuffer]:
    return {f"weights{index}": shard.buffer for index, shard in enumerate(shards)}


class Chunk(NamedTuple):
    """Rows that are being read from disk, and where they go."""

    data: Future[NDArray[np.uint8]]
    repack: BoundKernel
    shard: Shard
    first_quad: int


class Uploader:
    """Sends rows to the GPU a few megabytes at a time, and repacks them there.

    With `read_ahead`, that many chunks are read in the background, and matrices are complete only after `close`.
    The staging buffer shrinks to fit the budget beside `weight_bytes`, the size of all that will be uploaded.
    """

    def __init__(
        self,
        memory: Memory,
        on_bytes: Callable[[int], None] = lambda _: None,
        read_ahead: int = 0,
        weight_bytes: int = 0,
    ) -> None:
        self._memory = memory
        self._on_bytes = on_bytes
        self._read_ahead = read_ahead
        self._chunks: deque[Chunk] = deque()
        spare_bytes = (memory.available_bytes - weight_bytes) / 2  # half, as `weight_bytes` may leave out padding
        self._upload = memory.allocate(int(min(UPLOAD_BYTES, memory.device.limits.buffer_bytes, spare_bytes)) // 4 * 4)

    def matrix(self, parts: Sequence[Rows]) -> Matrix:
        shards: list[Shard] = []
        for rows in parts:
            quad_bytes = rows.gpu_bytes // rows.quads
            max_quads = min(self._memory.device.limits.buffer_bytes // quad_bytes, MAX_SHARD_QUADS)
            max_quads -= max_quads % SHARD_ALIGNMENT
            for start in range(0, rows.quads, max_quads):
                quads = min(max_quads, rows.quads - start)
                first_quad = shards[-1].end_quad if shards else 0
                buffer = self._memory.allocate(quads * quad_bytes)
                shards.append(Shard(first_quad, quads, rows.width, FORMATS[rows.type], buffer))
                self._fill(shards[-1], rows, start)
        return Matrix(shards)

    def experts(self, rows: Rows, count: int) -> Matrix:
        """Uploads the matrices of all a layer's experts. A dispatch takes one expert's rows, so they are one shard."""
        shard = Shard(0, rows.quads, rows.width, FORMATS[rows.type], self._memory.allocate(rows.gpu_bytes))
        self._fill(shard, rows, 0)
        return Matrix([shard], count)

    def close(self) -> None:
        while self._chunks:
            self._send(self._chunks.popleft())
        self._memory.free(self._upload)

    def _fill(self, shard: Shard, rows: Rows, source_quad: int) -> None:
        repack = self._memory.device.kernel(
            "repack",
            type=rows.type,
            format=shard.format,
            WIDTH=rows.width,
            ROW_BYTES=rows.row_bytes,
            QUAD_STRIDE=shard.format.quad_words(rows.width),
            THREADS=REPACK_THREADS,
        ).bind({"upload": self._upload, "repacked": shard.buffer})
        max_quads = min((self._upload.size - 4) // (4 * rows.row_bytes), MAX_WORKGROUPS)
        for start in range(0, shard.quads, max_quads):
            quads = min(max_quads, shard.quads - start)
            data = in_background(partial(rows.read, 4 * (source_quad + start), 4 * quads))
            self._chunks.append(Chunk(data, repack, shard, start))
            if len(self._chunks) > self._read_ahead:
                self._send(self._chunks.popleft())

    def _send(self, chunk: Chunk) -> None:
        device, shard, data = self._memory.device, chunk.shard, chunk.data.result()
        if missing := -len(data) % 4:
            data = np.pad(data, ((0, missing), (0, 0)))
        quads = len(data) // 4
        device.wait()  # else the whole model would queue up in host memory
        self._memory.write(self._upload, 0, np.array([chunk.first_quad], np.uint32))
        self._memory.write(self._upload, 4, data)
        device.run([chunk.repack.command(-(-shard.width // 8 // REPACK_THREADS), quads)])
        self._on_bytes(quads * shard.format.quad_words(shard.width) * WORD_BYTES)


def upload_tensors(
    memory: Memory,
    file: GgufFile,
    on_bytes: Callable[[int], None],
    is_matrix: Callable[[str, tuple[int, ...]], bool],
    rows_of: Callable[[GgufFile, str], Rows] = Rows.of,
) -> tuple[dict[str, Matrix], dict[str, wgpu.GPUBuffer]]:
    """Uploads a whole file, and returns its matrices and its other tensors by name. Q, K and V become attn_qkv."""
    matrices, others = {}, {}
    uploader = Uploader(memory, on_bytes, READ_AHEAD, sum(tensor.size for tensor in file.tensors.values()))
    for name, tensor in file.tensors.items():
        if ".attn_k." in name or ".attn_v." in name:
            continue
        parts = [name.replace("attn_q", f"attn_{part}") for part in "qkv"] if ".attn_q." in name else [name]
        fused = name.replace("attn_q", "attn_qkv")
        if not is_matrix(name, tensor.shape):
            data = np.concatenate([file.read(part).ravel() for part in parts])
            others[fused] = memory.upload(np.pad(data, (0, -len(data) % WORD_BYTES)))  # to whole quads
            on_bytes(len(data))
        elif len(tensor.shape) == 3:
            matrices[fused] = uploader.experts(rows_of(file, name), tensor.shape[0])
        else:
            matrices[fused] = uploader.matrix(stacked(*(rows_of(file, part) for part in parts)))
    uploader.close()
    return matrices, others
