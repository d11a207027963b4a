"""BERT's forward pass, from token ids to one pooled vector for each sequence."""

from collections.abc import Iterator

import numpy as np
from gguf import PoolingType
from numpy.typing import NDArray

from minicpm_runtime.core.errors import DeviceError
from minicpm_runtime.formats.encoders import BertConfig
from minicpm_runtime.worker.gpu.encoder_graph import MAX_SEQUENCES, THREADS, EncoderBatch, EncoderGraph, Operation
from minicpm_runtime.worker.gpu.kernel_configs import MMA_MAX_PADDING, round_up
from minicpm_runtime.worker.gpu.memory import Memory
from minicpm_runtime.worker.gpu.tuning import Tuning

MAX_BATCH_TOKENS = 8192


class BertGraph(EncoderGraph[BertConfig]):
    """BERT on the GPU. It normalises after each residual sum, so the stream alternates between `even` and `odd`."""

    def __init__(self, memory: Memory, tuning: Tuning, config: BertConfig) -> None:
        super().__init__(memory, tuning, config)
        self._max_width = max(config.ffn, 3 * config.hidden)
        token_multiplications = config.layers * config.hidden * (4 * config.hidden + 2 * config.ffn)
        per_batch = int(tuning.vision_submission_multiplications(self.limits.matrix_cores) / token_multiplications)
        fitting = self.limits.buffer_bytes // (4 * self._max_width) // MMA_MAX_PADDING * MMA_MAX_PADDING
        self.window = config.window
        self.max_tokens = round_up(max(config.window, min(per_batch, fitting, MAX_BATCH_TOKENS)), MMA_MAX_PADDING)
        if self.max_tokens > fitting:
            raise DeviceError(f"The model needs GPU buffers above {self.limits.buffer_bytes:,} bytes. Use another GPU.")

    def buffer_sizes(self) -> dict[str, int]:
        tokens, hidden = self.max_tokens, self.config.hidden
        sizes = dict.fromkeys(("even", "odd"), 4 * tokens * hidden)
        sizes |= {"wide": 4 * tokens * self._max_width, "results": 4 * MAX_SEQUENCES * hidden}
        return sizes | self.activation_sizes(tokens, self._max_width, value_bytes=1)

    def operations(self) -> Iterator[Operation]:
        tables = self.named(residual="odd", positions="position_embd.weight", token_types="token_types.weight")
        yield self.embed(tables, learned_positions=True)
        yield self._norm("token_embd_norm", "odd", "even")
        for block in (f"blk.{layer}" for layer in range(self.config.layers)):
            yield self.linear(f"{block}.attn_qkv", "even", "bias", "wide")
            yield self.attention("wide", "odd")
            yield self.linear(f"{block}.attn_output", "odd", "bias_residual", "even")
            yield self._norm(f"{block}.attn_output_norm", "even", "odd")
            yield self.linear(f"{block}.ffn_up", "odd", "gelu", "wide")
            yield self.linear(f"{block}.ffn_down", "wide", "bias_residual", "odd")
            yield self._norm(f"{block}.layer_output_norm", "odd", "even")
        yield self._pool()

    def read_results(self, floats: NDArray[np.float32], batch: EncoderBatch) -> NDArray[np.float32]:
        return floats.reshape(-1, self.config.hidden)[: batch.sequences]

    def _norm(self, name: str, source: str, target: str) -> Operation:
        buffers = self.named(input=source, scale=f"{name}.weight", bias=f"{name}.bias", output=target)
        kernel = self.bind("layer_norm", buffers, QUADS=self.config.hidden // 4, pooling=False)
        return lambda batch: [kernel.command(batch.tokens)]

    def _pool(self) -> Operation:
        quads, mean = self.config.hidden // 4, self.config.pooling == PoolingType.MEAN
        kernel = self.bind("pool", self.named(input="even"), QUADS=quads, THREADS=THREADS, mean=mean)
        return lambda batch: [kernel.command(-(-quads // THREADS), batch.sequences)]
