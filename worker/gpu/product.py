"""A matrix times the step's tokens, with the norm before it and its ending after it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import wgpu

from minicpm_runtime.worker.gpu.device import BoundKernel, Limits
from minicpm_runtime.worker.gpu.matrix import FORMATS, Matrix, Piece, piece_buffers, piece_parameters
from minicpm_runtime.worker.gpu.native import Command
from minicpm_runtime.worker.gpu.shapes import GemmShape, MatvecShape, ProductShape, Shape, largest_divisor
from minicpm_runtime.worker.gpu.tuning import Tuning
from minicpm_runtime.worker.gpu.workspace import Buffers

STAGE_BLOCKS = 64  # for one workgroup


class Space(Protocol):
    """The workspace of the language model or of the vision tower."""

    buffers: Buffers
    limits: Limits
    tuning: Tuning

    def bind(self, kernel: str, buffers: Buffers | None = None, **parameters: object) -> BoundKernel: ...


class Pass(NamedTuple):
    kernel: BoundKernel
    workgroup_tokens: int
    row_workgroups: int


class Product:
    """`ending` names a wgsl/into_*.wgsl file, and `buffers` what it needs beyond the workspace."""

    def __init__(
        self,
        workspace: Space,
        matrix: Matrix,
        source: str,
        ending: str,
        norm: wgpu.GPUBuffer | None = None,
        buffers: Buffers | None = None,
    ) -> None:
        self.matrix = matrix
        self._workspace = workspace
        self._ending = ending
        self._normed = norm is not None
        self._buffers = {"input": workspace.buffers[source]} | ({"norm": norm} if norm else {}) | (buffers or {})
        # Eight-bit weights are chosen for accuracy, and need no sum of their inputs, so those get twice the scales.
        self._halves = int(all(piece.format == FORMATS["Q8_0"] for piece in matrix.pieces))
        self._passes: dict[Shape, list[Pass]] = {}

    def commands(self, tokens: int, shape: ProductShape | None = None) -> list[Command]:
        shape = shape or self._workspace.tuning.product(tokens, self.matrix)
        if shape not in self._passes:
            fitted = shape.fitted(self.matrix.width, self._workspace.limits)
            self._passes[shape] = self._gemm(fitted) if isinstance(fitted, GemmShape) else self._matvec(fitted)
        return [kernel.over(-(-tokens // tile), rows) for kernel, tile, rows in self._passes[shape]]

    def forget_shapes(self) -> None:
        self._passes.clear()

    def _matvec(self, shape: MatvecShape) -> list[Pass]:
        staged = shape.arithmetic == "staged"
        passes = [self._stage(integer=True)] if staged else []
        for start in range(0, len(self.matrix.pieces), 2):
            pair = self.matrix.pieces[start : start + 2]
            kernel = self._bind("matvec", pair, shape, self._buffers, normed=self._normed and not staged)
            passes.append(
                Pass(kernel, shape.tokens, -(-sum(piece.quads for piece in pair) // (shape.teams * shape.quads)))
            )
        return passes

    def _gemm(self, shape: GemmShape) -> list[Pass]:
        integer = shape.arithmetic == "staged"
        passes = [self._stage(integer)] if integer or self._normed else []
        buffers = self._buffers if passes else self._buffers | {"staged": self._buffers["input"]}
        for piece in self.matrix.pieces:
            kernel = self._bind("gemm", [piece], shape, buffers)
            passes.append(
                Pass(kernel, shape.tokens * shape.token_threads, -(-piece.quads // (shape.quads * shape.row_threads)))
            )
        return passes

    def _stage(self, integer: bool) -> Pass:
        blocks = largest_divisor(self.matrix.width // 32, STAGE_BLOCKS)
        kernel = self._workspace.bind(
            "stage",
            self._buffers,
            WIDTH=self.matrix.width,
            THREADS=4 * blocks,
            HALVES=self._halves,
            ending=self._ending,
            normed=self._normed,
            integer=integer,
        )
        return Pass(kernel, 1, self.matrix.width // (32 * blocks))

    def _bind(
        self, kernel: str, pieces: Sequence[Piece], shape: Shape, buffers: Buffers, **more: object
    ) -> BoundKernel:
        return self._workspace.bind(
            kernel,
            buffers | piece_buffers(pieces),
            **piece_parameters(pieces),
            **shape.parameters(),
            **more,
            HALVES=self._halves,
            ending=self._ending,
            ALL_QUADS=self.matrix.quads,
            END_QUAD=pieces[-1].end_quad,
        )
