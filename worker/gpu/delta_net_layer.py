"""The decoder layer whose mixer is a gated delta net, a linear attention with a recurrent state of fixed size."""

import numpy as np

from minicpm_runtime.formats.hybrid import DELTA_SIZE
from minicpm_runtime.worker.gpu.device import BoundKernel
from minicpm_runtime.worker.gpu.kernel_configs import DeltaNetConfig
from minicpm_runtime.worker.gpu.layer import BatchShape, Layer, Tensors
from minicpm_runtime.worker.gpu.matrix import Rows, interleaved, stacked
from minicpm_runtime.worker.gpu.webgpu.implementation import Command


class DeltaNetLayer(Layer):
    """A gated delta net layer. Its `cache` holds state slots."""

    def mixer_commands(self, shape: BatchShape, config: DeltaNetConfig | None = None) -> list[Command]:
        config = (config or self._workspace.tuning.delta(shape.tokens, shape.spans)).fitted(self._workspace.limits)
        if config not in self._kernels:
            self._kernels[config] = self._bind("delta_net", **config.parameters())
        parts = DELTA_SIZE // config.columns
        commands = [self._kernels[config].command(parts, self._heads, shape.spans)]
        return [*commands, self._norm.command(self._heads, shape.tokens)] if parts > 1 else commands

    @staticmethod
    def _mixer_rows(tensors: Tensors) -> tuple[list[Rows], Rows]:
        alpha_beta = interleaved(tensors.rows("ssm_alpha"), tensors.rows("ssm_beta"))
        return stacked(tensors.rows("attn_qkv"), tensors.rows("attn_gate"), alpha_beta), tensors.rows("ssm_out")

    def _load_mixer(self, tensors: Tensors) -> None:
        upload = self._workspace.memory.upload
        self.qkv = self._make_qkv("projected")
        self._heads = self.spec.mixer_width // DELTA_SIZE
        self._weights = {
            "conv_weights": upload(tensors.floats("ssm_conv1d.weight")),
            "decays": upload(np.stack([tensors.floats("ssm_a"), tensors.floats("ssm_dt.bias")], axis=1)),
            "norm": upload(tensors.floats("ssm_norm.weight")),
        }
        self._norm = self._bind("delta_net_norm")

    def _bind_cache(self) -> None:
        self._kernels: dict[DeltaNetConfig, BoundKernel] = {}

    def _bind(self, kernel: str, **parameters: object) -> BoundKernel:
        buffers = self._weights | {"states": self.cache}
        return self._workspace.bind(kernel, buffers, DELTA_HEADS=self._heads, SIZE=DELTA_SIZE, **parameters)
