"""Decoder layers whose mixer is attention over the paged KV cache."""

import numpy as np

from minicpm_runtime.worker.gpu.attention import Attention
from minicpm_runtime.worker.gpu.layer import BatchShape, Layer, Tensors
from minicpm_runtime.worker.gpu.matrix import Rows, stacked
from minicpm_runtime.worker.gpu.webgpu.implementation import Command


class AttentionLayer(Layer):
    """A Llama layer. RoPE and the KV cache write are fused into the QKV projection."""

    def mixer_commands(self, shape: BatchShape) -> list[Command]:
        return self.attention.commands(shape.tokens, shape.tiling)

    @staticmethod
    def _mixer_rows(tensors: Tensors) -> tuple[list[Rows], Rows]:
        return stacked(*(tensors.rows(f"attn_{part}") for part in "qkv")), tensors.rows("attn_output")

    def _bind_cache(self) -> None:
        self.qkv = self._make_qkv("rope_kv", buffers={"kv_cache": self.cache})
        self.attention = Attention(self._workspace, self.cache)


class GatedAttentionLayer(AttentionLayer):
    """Attention with an RMS norm on each query and key, and a sigmoid gate on its output."""

    def mixer_commands(self, shape: BatchShape) -> list[Command]:
        config = self._workspace.config
        return [
            self._qk_norm_rope.command(config.heads + 2 * config.kv_heads, shape.tokens),
            *super().mixer_commands(shape),
        ]

    def _load_mixer(self, tensors: Tensors) -> None:
        self.qkv = self._make_qkv("projected")
        norms = np.stack([tensors.floats(f"attn_{part}_norm.weight") for part in "qk"])
        self._norms = self._workspace.memory.upload(norms)

    def _bind_cache(self) -> None:
        buffers = {"kv_cache": self.cache, "norms": self._norms}
        self._qk_norm_rope = self._workspace.bind("qk_norm_rope", buffers, ROTARY_DIM=self._workspace.config.rotary_dim)
        self.attention = Attention(self._workspace, self.cache, gated=True)
