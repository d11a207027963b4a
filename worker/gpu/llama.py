"""The layer of a Llama model."""

import numpy as np

from minicpm_runtime.formats.llama import LlamaConfig
from minicpm_runtime.worker.gpu.attention import Attention
from minicpm_runtime.worker.gpu.layer import BatchShape, Layer, Tensors
from minicpm_runtime.worker.gpu.matrix import Rows, stacked
from minicpm_runtime.worker.gpu.native import Command
from minicpm_runtime.worker.step import PAGE_TOKENS


def rope_frequencies(config: LlamaConfig) -> np.ndarray:
    """For each pair of a head's dimensions. Those that do not turn have 0."""
    radians = np.zeros(config.head_size // 2)
    radians[: config.rotated // 2] = config.rope_base ** -(np.arange(0, config.rotated, 2) / config.rotated)
    return (np.round(radians / (2 * np.pi) % 1 * 2**32) % 2**32).astype(np.uint32)


class AttentionLayer(Layer):
    @staticmethod
    def unit_bytes(config: LlamaConfig) -> int:
        return PAGE_TOKENS * config.kv_heads * config.head_size * 4  # a key and a value in f16

    def mixer_commands(self, shape: BatchShape) -> list[Command]:
        return self.attention.commands(shape.tokens, shape.tiling)

    @staticmethod
    def _mixer_rows(tensors: Tensors) -> tuple[list[Rows], Rows]:
        return stacked(*(tensors.rows(f"attn_{part}") for part in "qkv")), tensors.rows("attn_output")

    def _bind_cache(self) -> None:
        self.qkv = self._make_qkv("rope_kv", buffers={"kv_cache": self.cache})
        self.attention = Attention(self._workspace, self.cache)
