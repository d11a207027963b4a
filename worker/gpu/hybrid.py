"""The two kinds of layer in MiniCPM-V's language model."""

from typing import cast

import numpy as np

from minicpm_runtime.formats.hybrid import CONVOLUTION_TAPS, DELTA_SIZE, HybridConfig
from minicpm_runtime.formats.llama import LlamaConfig
from minicpm_runtime.worker.gpu.attention import Attention
from minicpm_runtime.worker.gpu.device import BoundKernel
from minicpm_runtime.worker.gpu.kernel_configs import DeltaNetConfig
from minicpm_runtime.worker.gpu.layer import BatchShape, Layer, Tensors
from minicpm_runtime.worker.gpu.llama import AttentionLayer
from minicpm_runtime.worker.gpu.matrix import Rows, interleaved, stacked
from minicpm_runtime.worker.gpu.native import Command


class GatedAttentionLayer(AttentionLayer):
    ffn_norm = "post_attention_norm"

    def mixer_commands(self, shape: BatchShape) -> list[Command]:
        config = self._workspace.config
        return [self._heads.over(config.heads + 2 * config.kv_heads, shape.tokens), *super().mixer_commands(shape)]

    def _load_mixer(self, tensors: Tensors) -> None:
        self.qkv = self._make_qkv("projected")
        norms = np.stack([tensors.floats(f"attn_{part}_norm.weight") for part in "qk"])
        self._norms = self._workspace.memory.upload(norms)

    def _bind_cache(self) -> None:
        buffers = {"kv_cache": self.cache, "norms": self._norms}
        self._heads = self._workspace.bind("qk_norm_rope", buffers, ROTARY_DIM=self._workspace.config.rotated)
        self.attention = Attention(self._workspace, self.cache, gated=True)


class DeltaLayer(Layer):
    recurrent = True
    ffn_norm = "post_attention_norm"

    @staticmethod
    def unit_bytes(config: LlamaConfig) -> int:
        return 4 * cast(HybridConfig, config).delta_width * (DELTA_SIZE + 3 * (CONVOLUTION_TAPS - 1))

    def mixer_commands(self, shape: BatchShape, config: DeltaNetConfig | None = None) -> list[Command]:
        config = (config or self._workspace.tuning.delta(shape.tokens, shape.spans)).fitted(self._workspace.limits)
        if config not in self._kernels:
            self._kernels[config] = self._bind("delta_net", **config.parameters())
        parts = DELTA_SIZE // config.columns
        commands = [self._kernels[config].over(parts, self._heads, shape.spans)]
        return [*commands, self._norm.over(self._heads, shape.tokens)] if parts > 1 else commands

    @staticmethod
    def _mixer_rows(tensors: Tensors) -> tuple[list[Rows], Rows]:
        rates = interleaved(tensors.rows("ssm_alpha"), tensors.rows("ssm_beta"))
        return stacked(tensors.rows("attn_qkv"), tensors.rows("attn_gate"), rates), tensors.rows("ssm_out")

    def _load_mixer(self, tensors: Tensors) -> None:
        upload = self._workspace.memory.upload
        self.qkv = self._make_qkv("projected")
        self._heads = cast(HybridConfig, self._workspace.config).delta_heads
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
