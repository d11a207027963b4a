"""The privacy filter's forward pass, from token ids to each token's logits over the labels."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from minicpm_runtime.formats.encoders import PrivacyFilterConfig
from minicpm_runtime.worker.gpu.decoder import rope_turns
from minicpm_runtime.worker.gpu.encoder_graph import THREADS, EncoderBatch, EncoderGraph, Operation
from minicpm_runtime.worker.gpu.kernel_configs import round_up
from minicpm_runtime.worker.gpu.linear import Linear
from minicpm_runtime.worker.gpu.memory import Memory
from minicpm_runtime.worker.gpu.tuning import Tuning

CHOICE_BYTES = 12  # see wgsl/expert_rows.wgsl


class PrivacyFilterGraph(EncoderGraph[PrivacyFilterConfig]):
    """The privacy filter on the GPU. Attention and the experts share two scratch buffers, `first` and `second`."""

    window = max_tokens = 2048  # more would take the published model past 1.6 GB

    def __init__(self, memory: Memory, tuning: Tuning, config: PrivacyFilterConfig) -> None:
        super().__init__(memory, tuning, config)
        self._expert_config = tuning.experts(self.limits.matrix_cores)
        self._tile = self._expert_config.tile_tokens
        self._max_rows = self._expert_rows(self.max_tokens)
        self.constants |= {
            "EXPERTS": config.experts,
            "USED_EXPERTS": config.used_experts,
            "EXPERT_TILE": self._tile,
            "EXPERT_TILES": self._max_rows // self._tile,
            "SWIGLU_ALPHA": config.swiglu_alpha,
            "SWIGLU_LIMIT": config.swiglu_limit,
            "ROPE_SCALE": config.rope_scale,
        }

    def buffer_sizes(self) -> dict[str, int]:
        config, tokens, rows = self.config, self.max_tokens, self._max_rows
        queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
        sizes = {
            "residual": 4 * tokens * config.hidden,
            "rope_cos_sin": 4 * tokens * config.head_size,
            "first": 4 * max(tokens * max(queries + 2 * keys, config.experts), rows * config.ffn),
            "second": 4 * max(tokens * queries, rows * config.hidden),
            "choices": CHOICE_BYTES * tokens * config.used_experts,
            "expert_counts": 4 * config.experts,
            "expert_rows": 4 * (1 + rows // self._tile + rows),
            "results": 4 * tokens * round_up(len(config.labels), 4),
        }
        in_f32 = getattr(self._expert_config, "arithmetic", None) == "f32"
        dense = self.activation_sizes(tokens, max(config.hidden, queries), value_bytes=4)
        sparse = self.activation_sizes(rows, max(config.hidden, config.ffn), value_bytes=4 if in_f32 else 1)
        return sizes | {name: max(dense[name], sparse[name]) for name in dense}

    def operations(self) -> Iterator[Operation]:
        yield self.embed({"frequencies": self.memory.upload(rope_turns(self.config.rope_frequencies()))})
        for block in (f"blk.{layer}" for layer in range(self.config.layers)):
            yield self.linear(f"{block}.attn_qkv", "residual", "bias_rope", "first", norm=f"{block}.attn_norm")
            yield self.attention("first", "second", self.config.band, f"{block}.attn_sinks.weight")
            yield self.linear(f"{block}.attn_output", "second", "bias_residual", "residual")
            yield self.linear(f"{block}.ffn_gate_inp", "residual", "bias", "first", norm=f"{block}.ffn_norm")
            yield self._mixture_of_experts(block)
        yield self.linear("cls", "residual", "bias", "results", norm="output_norm")

    def read_results(self, floats: NDArray[np.float32], batch: EncoderBatch) -> NDArray[np.float32]:
        return floats.reshape(self.max_tokens, -1)[: batch.tokens, : len(self.config.labels)]

    def _mixture_of_experts(self, block: str) -> Operation:
        """Takes the router's logits from `first`, and adds the experts' outputs to the residual stream."""
        choose = self.bind("expert_choose", self.named(router_logits="first"), THREADS=THREADS)
        sort = self.bind("expert_sort", THREADS=THREADS)
        gate_up = self._experts(f"{block}.ffn_gate_up_exps", "residual", "expert_swiglu", "first", f"{block}.ffn_norm")
        down = self._experts(f"{block}.ffn_down_exps", "first", "expert_bias", "second")
        combine = self.bind(
            "expert_combine", self.named(input="second"), QUADS=self.config.hidden // 4, THREADS=THREADS
        )
        return lambda batch: [
            choose.command(-(-batch.tokens // THREADS)),
            sort.command(-(-batch.tokens * self.config.used_experts // THREADS)),
            *gate_up(batch),
            *down(batch),
            combine.command(batch.tokens),
        ]

    def _experts(self, name: str, source: str, epilogue: str, target: str, norm: str | None = None) -> Operation:
        matrix, buffers = self.matrices[f"{name}.weight"], self.named(bias=f"{name}.bias", output=target)
        linear = Linear(self, matrix, source, epilogue, self.buffers[f"{norm}.weight"] if norm else None, buffers)
        return lambda batch: linear.commands(self._expert_rows(batch.tokens), self._expert_config)

    def _expert_rows(self, tokens: int) -> int:
        """Returns the most rows that these tokens can make, with each expert's padded to whole tiles."""
        choices = tokens * self.config.used_experts
        return round_up(choices + min(choices, self.config.experts) * (self._tile - 1), self._tile)
