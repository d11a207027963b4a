"""A matrix times the step's tokens, with the norm before it and its ending after it."""

from collections.abc import Sequence

import wgpu

from minicpm_runtime.worker.gpu.device import BoundKernel
from minicpm_runtime.worker.gpu.matrix import Matrix, Piece, piece_buffers, piece_parameters
from minicpm_runtime.worker.gpu.native import Command
from minicpm_runtime.worker.gpu.tuning import GemmShape, MatvecShape, Shape
from minicpm_runtime.worker.gpu.workspace import Buffers, Workspace

STAGE_THREADS = 64

Pass = tuple[BoundKernel, int, int]  # the tokens that a workgroup takes, and the workgroups along the rows


class Product:
    """`ending` names a wgsl/into_*.wgsl file, and `buffers` what it needs beyond the workspace."""

    def __init__(
        self,
        workspace: Workspace,
        matrix: Matrix,
        source: str,
        ending: str,
        norm: wgpu.GPUBuffer | None = None,
        buffers: Buffers | None = None,
    ) -> None:
        self._workspace = workspace
        self.matrix = matrix
        self._ending = ending
        self._normed = norm is not None
        self._buffers = {"input": workspace.buffers[source]} | ({"norm": norm} if norm else {}) | (buffers or {})
        self._passes: dict[Shape, list[Pass]] = {}

    def commands(self, tokens: int, shape: GemmShape | MatvecShape | None = None) -> list[Command]:
        shape = shape or self._shape(tokens)
        if shape not in self._passes:
            self._passes[shape] = self._gemm(shape) if isinstance(shape, GemmShape) else self._matvec(shape)
        return [kernel.over(-(-tokens // tile), rows) for kernel, tile, rows in self._passes[shape]]

    def _shape(self, tokens: int) -> GemmShape | MatvecShape:
        tuning, matrix = self._workspace.tuning, self.matrix
        # Only the mat-vec can pick out the tokens whose logits are wanted.
        gemm = self._ending != "logits" and tuning.gemm(tokens, matrix.quads, matrix.pieces[0].format.quantised)
        return gemm or tuning.matvec(tokens, matrix.quads, matrix.width)

    def _matvec(self, shape: MatvecShape) -> list[Pass]:
        shape = shape.fitted(self.matrix.width, self._workspace.limits)
        pairs = [self.matrix.pieces[start : start + 2] for start in range(0, len(self.matrix.pieces), 2)]
        return [
            (
                self._bind("matvec", pair, shape, normed=self._normed),
                shape.tokens,
                -(-sum(piece.quads for piece in pair) // (shape.teams * shape.quads)),
            )
            for pair in pairs
        ]

    def _gemm(self, shape: GemmShape) -> list[Pass]:
        passes: list[Pass] = []
        staged_as = None
        for piece in self.matrix.pieces:
            integer = piece.format.quantised
            ready = not integer and not self._normed
            if not ready and staged_as != integer:
                staged_as = integer
                stage = self._workspace.bind(
                    "stage",
                    self._buffers,
                    WIDTH=piece.width,
                    THREADS=STAGE_THREADS,
                    normed=self._normed,
                    integer=integer,
                )
                passes.append((stage, 1, 1))
            fitted = shape.fitted(piece.width // (32 if integer else 8), self._workspace.limits)
            gemm = self._bind(
                "gemm", [piece], fitted, {"staged": self._buffers["input"]} if ready else {}, integer=integer
            )
            passes.append(
                (gemm, shape.tokens * shape.token_threads, -(-piece.quads // (shape.quads * shape.row_threads)))
            )
        return passes

    def _bind(
        self, kernel: str, pieces: Sequence[Piece], shape: Shape, buffers: Buffers | None = None, **parameters: object
    ) -> BoundKernel:
        return self._workspace.bind(
            kernel,
            self._buffers | piece_buffers(pieces) | (buffers or {}),
            **piece_parameters(pieces),
            **shape.constants(),
            **parameters,
            ending=f"into_{self._ending}.wgsl",
            ALL_QUADS=self.matrix.quads,
            END_QUAD=pieces[-1].end_quad,
        )
