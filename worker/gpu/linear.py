"""A linear layer: a weight matrix times the step's tokens, with a fused RMS norm and epilogue."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import wgpu

from minicpm_runtime.worker.gpu.device import BoundKernel, Limits
from minicpm_runtime.worker.gpu.kernel_configs import (
    GemmConfig,
    KernelConfig,
    LinearConfig,
    MatvecConfig,
    MmaGemmConfig,
    largest_divisor,
    round_up,
)
from minicpm_runtime.worker.gpu.matrix import FORMATS, Matrix, Shard, shard_buffers, shard_parameters
from minicpm_runtime.worker.gpu.tuning import Tuning
from minicpm_runtime.worker.gpu.webgpu.implementation import Command
from minicpm_runtime.worker.gpu.workspace import Buffers

QUANTIZE_BLOCKS = 64  # the most blocks of 32 that one workgroup of norm_quantize.wgsl takes
NORM_F16_THREADS = 256


class KernelBinder(Protocol):
    """What a linear layer needs of a workspace, the language model's or an encoder's."""

    buffers: Buffers
    limits: Limits
    tuning: Tuning

    def bind(self, kernel: str, buffers: Buffers | None = None, **parameters: object) -> BoundKernel: ...


class TiledKernel(NamedTuple):
    """A kernel, with the tokens that one workgroup takes and the workgroups that cover the rows."""

    kernel: BoundKernel
    workgroup_tokens: int
    row_workgroups: int


class Linear:
    """Multiplies the workspace's buffer `source` by a matrix, after an RMS norm if `norm` gives its weights.

    `epilogue` names a wgsl/epilogue_*.wgsl file, and `buffers` holds what that needs beyond the workspace.
    """

    def __init__(
        self,
        workspace: KernelBinder,
        matrix: Matrix,
        source: str,
        epilogue: str,
        norm: wgpu.GPUBuffer | None = None,
        buffers: Buffers | None = None,
    ) -> None:
        self.matrix = matrix
        self._workspace = workspace
        self._epilogue = epilogue
        self._rms_norm = norm is not None
        self._buffers = {"input": workspace.buffers[source]} | ({"norm": norm} if norm else {}) | (buffers or {})
        # Each block of 32 int8 activations has a scale and a sum. Q8_0 needs no sum, so it gets a scale for each 16.
        self._half_block_scales = int(all(shard.format == FORMATS["Q8_0"] for shard in matrix.shards))
        self._kernels: dict[KernelConfig, list[TiledKernel]] = {}

    def commands(self, tokens: int, config: LinearConfig | None = None) -> list[Command]:
        """Returns the dispatches for this many tokens, compiling their kernels on first use."""
        config = config or self._workspace.tuning.linear(tokens, self.matrix, self._workspace.limits.matrix_cores)
        if config not in self._kernels:
            fitted = config.fitted(self.matrix.width, self._workspace.limits)
            match fitted:
                case MatvecConfig():
                    self._kernels[config] = self._matvec(fitted)
                case GemmConfig():
                    self._kernels[config] = self._gemm(fitted)
                case MmaGemmConfig():
                    self._kernels[config] = self._gemm_mma(fitted)
        kernels = self._kernels[config]
        return [tiled.kernel.command(-(-tokens // tiled.workgroup_tokens), tiled.row_workgroups) for tiled in kernels]

    def drop_kernels(self) -> None:
        self._kernels.clear()

    def _matvec(self, config: MatvecConfig) -> list[TiledKernel]:
        prequantized = config.arithmetic == "int8_block"
        kernels = [self._norm_quantize(int8=True)] if prequantized else []
        for pair in self._shard_pairs():
            kernel = self._bind("matvec", pair, config, self._buffers, rms_norm=self._rms_norm and not prequantized)
            kernels.append(
                TiledKernel(kernel, config.tokens, -(-sum(map(self._quads, pair)) // (config.teams * config.quads)))
            )
        return kernels

    def _gemm(self, config: GemmConfig) -> list[TiledKernel]:
        int8 = config.arithmetic == "int8_block"
        kernels = [self._norm_quantize(int8)] if int8 or self._rms_norm else []
        buffers = self._buffers if kernels else self._buffers | {"activations": self._buffers["input"]}
        for shard in self.matrix.shards:
            kernel = self._bind("gemm", [shard], config, buffers)
            kernels.append(
                TiledKernel(kernel, config.tile_tokens, -(-self._quads(shard) // (config.quads * config.row_threads)))
            )
        return kernels

    def _gemm_mma(self, config: MmaGemmConfig) -> list[TiledKernel]:
        padded = config.padded_width(self.matrix.width)
        convert = self._workspace.bind(
            "norm_f16",
            self._buffers,
            **config.cores.parameters(),
            WIDTH=self.matrix.width,
            PADDED_WIDTH=padded,
            THREADS=min(NORM_F16_THREADS, round_up(padded // 8, config.cores.subgroup_size)),
            epilogue=self._epilogue,
            rms_norm=self._rms_norm,
        )
        kernels = [TiledKernel(convert, 1, 1)]
        for pair in self._shard_pairs():
            kernel = self._bind("gemm_mma", pair, config, self._buffers, PADDED_WIDTH=padded)
            row_tiles = sum(-(-4 * self._quads(shard) // config.tile_rows) for shard in pair)
            kernels.append(TiledKernel(kernel, config.tile_tokens, row_tiles))
        return kernels

    def _quads(self, shard: Shard) -> int:
        """Returns how many of a shard's quads one token is multiplied by."""
        return shard.quads // self.matrix.experts

    def _shard_pairs(self) -> list[list[Shard]]:
        """A kernel binds two shards at most."""
        shards = self.matrix.shards
        return [shards[start : start + 2] for start in range(0, len(shards), 2)]

    def _norm_quantize(self, int8: bool) -> TiledKernel:
        blocks = largest_divisor(self.matrix.width // 32, QUANTIZE_BLOCKS)
        kernel = self._workspace.bind(
            "norm_quantize",
            self._buffers,
            WIDTH=self.matrix.width,
            THREADS=4 * blocks,
            HALF_BLOCK_SCALES=self._half_block_scales,
            epilogue=self._epilogue,
            rms_norm=self._rms_norm,
            int8=int8,
        )
        return TiledKernel(kernel, 1, self.matrix.width // (32 * blocks))

    def _bind(
        self, kernel: str, shards: Sequence[Shard], config: KernelConfig, buffers: Buffers, **more: object
    ) -> BoundKernel:
        return self._workspace.bind(
            kernel,
            buffers | shard_buffers(shards),
            **shard_parameters(shards),
            **config.parameters(),
            **more,
            HALF_BLOCK_SCALES=self._half_block_scales,
            epilogue=self._epilogue,
            ALL_QUADS=self.matrix.quads,
            EXPERT_QUADS=self.matrix.quads // self.matrix.experts,
            END_QUAD=shards[-1].end_quad,
        )
