"""The two kinds of layer in MiniCPM-V's language model."""

from typing import cast

import numpy as np

from minicpm_runtime.formats.hybrid import CONVOLUTION_TAPS, DELTA_SIZE, HybridConfig
from minicpm_runtime.formats.llama import LlamaConfig
from minicpm_runtime.worker.gpu.attention import Attention
from minicpm_runtime.worker.gpu.device import BoundKernel
from minicpm_runtime.worker.gpu.layer import Extent, Layer, Tensors
from minicpm_runtime.worker.gpu.llama import AttentionLayer
from minicpm_runtime.worker.gpu.matrix import Rows, interleaved, stacked
from minicpm_runtime.worker.gpu.native import Command
from minicpm_runtime.worker.gpu.shapes import DeltaShape


class GatedAttentionLayer(AttentionLayer):
    ffn_norm = "post_attention_norm"

    def mixer_commands(self, extent: Extent) -> list[Command]:
        config = self._workspace.config
        return [self._heads.over(config.heads + 2 * config.kv_heads, extent.tokens), *super().mixer_commands(extent)]

    def _load_mixer(self, tensors: Tensors) -> None:
        self.qkv = self._product_into("projected")
        norms = np.stack([tensors.floats(f"attn_{part}_norm.weight") for part in "qk"])
        self._norms = self._workspace.memory.upload(norms)

    def _bind_cache(self) -> None:
        buffers = {"cache": self.cache, "norms": self._norms}
        self._heads = self._workspace.bind("heads", buffers, ROTATED=self._workspace.config.rotated)
        self.attention = Attention(self._workspace, self.cache, gated=True)


class DeltaLayer(Layer):
    recurrent = True
    ffn_norm = "post_attention_norm"

    @staticmethod
    def unit_bytes(config: LlamaConfig) -> int:
        return 4 * cast(HybridConfig, config).delta_width * (DELTA_SIZE + 3 * (CONVOLUTION_TAPS - 1))

    def mixer_commands(self, extent: Extent, shape: DeltaShape | None = None) -> list[Command]:
        shape = (shape or self._workspace.tuning.delta(extent.tokens, extent.spans)).fitted(self._workspace.limits)
        if shape not in self._kernels:
            self._kernels[shape] = self._bind("delta", **shape.parameters())
        parts = DELTA_SIZE // shape.columns
        commands = [self._kernels[shape].over(parts, self._heads, extent.spans)]
        return [*commands, self._norm.over(self._heads, extent.tokens)] if parts > 1 else commands

    @staticmethod
    def _mixer_rows(tensors: Tensors) -> tuple[list[Rows], Rows]:
        rates = interleaved(tensors.rows("ssm_alpha"), tensors.rows("ssm_beta"))
        return stacked(tensors.rows("attn_qkv"), tensors.rows("attn_gate"), rates), tensors.rows("ssm_out")

    def _load_mixer(self, tensors: Tensors) -> None:
        upload = self._workspace.memory.upload
        self.qkv = self._product_into("projected")
        self._heads = cast(HybridConfig, self._workspace.config).delta_heads
        self._weights = {
            "taps": upload(tensors.floats("ssm_conv1d.weight")),
            "decays": upload(np.stack([tensors.floats("ssm_a"), tensors.floats("ssm_dt.bias")], axis=1)),
            "norm": upload(tensors.floats("ssm_norm.weight")),
        }
        self._norm = self._bind("delta_norm")

    def _bind_cache(self) -> None:
        self._kernels: dict[DeltaShape, BoundKernel] = {}

    def _bind(self, kernel: str, **parameters: object) -> BoundKernel:
        buffers = self._weights | {"cells": self.cache}
        return self._workspace.bind(kernel, buffers, DELTA_HEADS=self._heads, SIZE=DELTA_SIZE, **parameters)
