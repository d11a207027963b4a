"""The activation buffers and kernel constants that all of a language model's layers share."""

import wgpu

from minicpm_runtime.formats.llama import LlamaConfig
from minicpm_runtime.worker.gpu.device import BoundKernel, Limits
from minicpm_runtime.worker.gpu.kernel_configs import mma_activation_bytes
from minicpm_runtime.worker.gpu.memory import Memory
from minicpm_runtime.worker.gpu.step_buffer import DECODE_STEP_BYTES, SAMPLED_TOKEN, state_slots_bytes, step_bytes
from minicpm_runtime.worker.gpu.tuning import Tuning
from minicpm_runtime.worker.job import MAX_TOP_LOGPROBS
from minicpm_runtime.worker.step import MAX_MULTI_STEPS, PAGE_TOKENS, SLOTS, pages_for

Buffers = dict[str, wgpu.GPUBuffer]
TOKEN_ALIGNMENT = 128  # kernels read whole tiles of tokens
STATS_BYTES = 8  # a softmax maximum and sum
BIN_TOKENS = 32  # see wgsl/sample_common.wgsl
# Buffers that borrow another buffer's memory while that one is idle.
BUFFER_ALIASES = {"partial_outputs": "ffn_hidden", "scores": "ffn_hidden", "logits": "queries"}


def vocabulary_bins(vocab: int) -> int:
    return -(-vocab // BIN_TOKENS)


def max_step_tokens(config: LlamaConfig, tuning: Tuning, limits: Limits) -> int:
    """Returns the most tokens that one step may have."""
    token_bytes = 4 * max(_max_width(config), _projected_width(config))
    fitting = limits.buffer_bytes // token_bytes // TOKEN_ALIGNMENT * TOKEN_ALIGNMENT
    return max(TOKEN_ALIGNMENT, min(tuning.max_tokens, fitting))


def buffer_sizes(config: LlamaConfig, tuning: Tuning, limits: Limits) -> dict[str, int]:
    """Returns the bytes of each workspace buffer, by the name that the kernels give it. Most hold f32 or u32."""
    tokens = max_step_tokens(config, tuning, limits)
    attention_width = config.heads * config.head_size
    split_rows = min(tuning.max_split_rows, limits.buffer_bytes // (4 * attention_width))
    bins = vocabulary_bins(config.vocab)
    sizes = {
        "batch": max(step_bytes(tokens), MAX_MULTI_STEPS * DECODE_STEP_BYTES),  # see wgsl/step.wgsl
        "page_table": 4 * SLOTS * pages_for(config.context_window),
        "rope_cos_sin": 4 * tokens * config.head_size,
        "residual": 4 * tokens * config.hidden,
        "queries": 4 * tokens * attention_width,
        "mixer_output": 4 * tokens * _mixer_width(config),  # of attention, or of a delta net
        "ffn_hidden": 4 * tokens * config.ffn,  # SiLU(gate) * up
        "activations": tokens * max(4 * config.hidden, _max_width(config)),  # a linear layer's input, normed or in int8
        "activation_scales": tokens * _max_width(config) // 4,
        "partial_outputs": 4 * split_rows * attention_width,  # of split-K attention
        "partial_stats": STATS_BYTES * split_rows * config.heads,
        "logits": 4 * BIN_TOKENS * SLOTS * bins,
        "scores": 4 * BIN_TOKENS * SLOTS * bins,  # logits after penalties, mask and temperature
        "penalties": 4 * BIN_TOKENS * SLOTS * bins,  # each slot's logit bias and token counts
        "bins": 16 * SLOTS * bins,  # a summary of every BIN_TOKENS scores
        "token_masks": 4 * SLOTS * bins,
        "last_sampled": 4 * SLOTS,  # the input of each slot's next step
        "sampled_tokens": SAMPLED_TOKEN.size * SLOTS,  # what the host reads back
    }
    if limits.matrix_cores:
        sizes["activations"] = max(sizes["activations"], mma_activation_bytes(tokens, _max_width(config)))
    if projected := _projected_width(config):
        sizes["projected"] = 4 * tokens * projected
    if any(spec.recurrent for spec in config.layer_specs):
        sizes["state_slots"] = state_slots_bytes(tokens)
    for alias, owner in BUFFER_ALIASES.items():
        sizes[owner] = max(sizes[owner], sizes.pop(alias))
    return sizes


def _max_width(config: LlamaConfig) -> int:
    return max(config.hidden, config.ffn, _mixer_width(config))


def _mixer_width(config: LlamaConfig) -> int:
    return max(spec.mixer_width for spec in config.layer_specs)


def _projected_width(config: LlamaConfig) -> int:
    return max(spec.projected_width for spec in config.layer_specs)


class Workspace:
    """Owns the activation buffers, and binds kernels to them by name."""

    def __init__(self, memory: Memory, config: LlamaConfig, tuning: Tuning) -> None:
        self.memory = memory
        self.config = config
        self.tuning = tuning
        self.limits = memory.device.limits
        self.max_tokens = max_step_tokens(config, tuning, self.limits)
        self.table_pages = pages_for(config.context_window)
        self.buffers = {name: memory.allocate(size) for name, size in buffer_sizes(config, tuning, self.limits).items()}
        self.buffers |= {alias: self.buffers[owner] for alias, owner in BUFFER_ALIASES.items()}
        self._constants = {
            "SLOTS": SLOTS,
            "PAGE_TOKENS": PAGE_TOKENS,
            "TOP_LOGPROBS": MAX_TOP_LOGPROBS,
            "TABLE_PAGES": self.table_pages,
            "HEADS": config.heads,
            "KV_HEADS": config.kv_heads,
            "HEAD_SIZE": config.head_size,
            "VOCAB": config.vocab,
            "EPSILON": config.norm_epsilon,
        }

    def bind(self, kernel: str, buffers: Buffers | None = None, **parameters: object) -> BoundKernel:
        """Compiles a kernel and binds it to the shared buffers. `buffers` adds to those, or replaces them."""
        return self.memory.device.kernel(kernel, **self._constants, **parameters).bind(self.buffers | (buffers or {}))
