"""One layer's attention, and the tiling and split-K of a step's batch for it."""

from typing import NamedTuple

import wgpu

from minicpm_runtime.worker.gpu.device import BoundKernel
from minicpm_runtime.worker.gpu.kernel_configs import AttentionConfig
from minicpm_runtime.worker.gpu.webgpu.implementation import Command
from minicpm_runtime.worker.gpu.workspace import STATS_BYTES, Workspace
from minicpm_runtime.worker.step import Step

MAX_SPLIT_KEYS = 4096  # Mesa's software driver silently ends a thread's loops after 65,535 passes in all
MERGE_SPLIT_THREADS = 16
MERGE_DIMENSIONS = 32  # of a head, for one workgroup of attention_merge.wgsl


class AttentionTiling(NamedTuple):
    """How a step's attention is divided among workgroups: query tiles, and splits of the keys."""

    config: AttentionConfig
    tile_tokens: int
    tiles: int
    tile_workgroups: int
    splits: int


def plan_attention(workspace: Workspace, step: Step) -> tuple[AttentionTiling, int]:
    """Returns the step's tiling, and the number of keys in each split."""
    model_config = workspace.config
    tokens = step.num_tokens
    max_seq_len = max(span.end for span in step.spans)
    gqa_group = model_config.heads // model_config.kv_heads
    candidate = workspace.tuning.attention(
        tokens, len(step.spans), max_seq_len, gqa_group, workspace.limits.matrix_cores
    )
    config = candidate.config.fitted(model_config.head_size, workspace.limits)
    tile_tokens = max(1, config.workgroup_rows // gqa_group)
    tile_workgroups = model_config.kv_heads * -(-tile_tokens * gqa_group // config.workgroup_rows)
    tiles = [-(-len(span.tokens) // tile_tokens) for span in step.spans]

    # Rounded down, since a few workgroups more than the GPU holds at once would take a whole extra wave.
    total_keys_read = tile_workgroups * sum(count * span.end for count, span in zip(tiles, step.spans, strict=True))
    wanted_splits = max(candidate.workgroups * max_seq_len // total_keys_read, -(-max_seq_len // MAX_SPLIT_KEYS))
    max_splits = workspace.buffers["partial_stats"].size // (STATS_BYTES * model_config.heads * tokens)
    keys_per_round = config.keys_per_round(model_config.head_size)
    # The last split may be empty. That keeps their number, and so the step's commands, fixed as the context grows.
    splits = max(1, min(wanted_splits, max_splits))
    split_keys = -(-max_seq_len // (splits * keys_per_round)) * keys_per_round
    return AttentionTiling(
        config, tile_tokens, sum(tiles), tile_workgroups, splits if split_keys < max_seq_len else 1
    ), split_keys


class Attention:
    """Attention over one layer's KV cache. If `gated`, the result multiplies `mixer_output` instead of replacing it."""

    def __init__(self, workspace: Workspace, cache: wgpu.GPUBuffer, gated: bool = False) -> None:
        self._workspace = workspace
        self._cache = cache
        self._gated = gated
        self._kernels: dict[object, BoundKernel] = {}
        self._merge = workspace.bind("attention_merge", SPLIT_THREADS=MERGE_SPLIT_THREADS, gated=gated)

    def commands(self, tokens: int, tiling: AttentionTiling) -> list[Command]:
        config = tiling.config
        if config not in self._kernels:
            self._kernels[config] = self._workspace.bind(
                config.kernel,  # the name of a file in wgsl/: see kernel_configs.py
                {"kv_cache": self._cache, "kv_cache_quads": self._cache},
                gated=self._gated,
                **config.parameters(),
            )
        commands = [self._kernels[config].command(tiling.tile_workgroups, tiling.tiles, tiling.splits)]
        if tiling.splits > 1:
            model_config = self._workspace.config
            commands.append(self._merge.command(model_config.head_size // MERGE_DIMENSIONS, model_config.heads, tokens))
        return commands
