"""Attention for one layer, and how a step's context is split for it."""

from typing import NamedTuple

import wgpu

from minicpm_runtime.worker.gpu.device import BoundKernel
from minicpm_runtime.worker.gpu.native import Command
from minicpm_runtime.worker.gpu.shapes import AnyAttentionShape
from minicpm_runtime.worker.gpu.workspace import Workspace
from minicpm_runtime.worker.step import Step

MAX_SPLIT_KEYS = 4096  # Mesa's software driver silently ends a thread's loops after 65,535 passes in all
MERGE_WAYS = 16
MERGE_DIMENSIONS = 32  # for one workgroup


class Tiling(NamedTuple):
    shape: AnyAttentionShape
    tile_tokens: int
    tiles: int
    tile_workgroups: int
    splits: int


def tile(workspace: Workspace, step: Step) -> tuple[Tiling, int]:
    """The step's tiling, and the keys in each split."""
    config = workspace.config
    tokens = step.tokens
    context = max(span.end for span in step.spans)
    group = config.heads // config.kv_heads
    way = workspace.tuning.attention(tokens, len(step.spans), context, group)
    shape = way.shape.fitted(config.head_size, workspace.limits)
    tile_tokens = max(1, shape.workgroup_rows // group)
    tile_workgroups = config.kv_heads * -(-tile_tokens * group // shape.workgroup_rows)
    tiles = [-(-len(span.tokens) // tile_tokens) for span in step.spans]

    # Rounded down, since a few workgroups more than the GPU holds at once would take a whole round of their own.
    all_keys = tile_workgroups * sum(count * span.end for count, span in zip(tiles, step.spans, strict=True))
    wanted = max(way.workgroups * context // all_keys, -(-context // MAX_SPLIT_KEYS))
    room = workspace.buffers["split_weights"].size // (8 * config.heads * tokens)
    round_keys = shape.round_keys(config.head_size)
    splits = max(1, min(wanted, room))  # the last may be empty, but their number then holds as the context grows
    split_keys = -(-context // (splits * round_keys)) * round_keys
    return Tiling(shape, tile_tokens, sum(tiles), tile_workgroups, splits if split_keys < context else 1), split_keys


class Attention:
    """If `gated`, the result multiplies what `attended` holds, and otherwise replaces it."""

    def __init__(self, workspace: Workspace, cache: wgpu.GPUBuffer, gated: bool = False) -> None:
        self._workspace = workspace
        self._cache = cache
        self._gated = gated
        self._kernels: dict[object, BoundKernel] = {}
        self._merge = workspace.bind("merge", WAYS=MERGE_WAYS, gated=gated)

    def commands(self, tokens: int, tiling: Tiling) -> list[Command]:
        shape = tiling.shape
        if shape not in self._kernels:
            self._kernels[shape] = self._workspace.bind(
                shape.kernel,
                {"cache": self._cache, "cache_quads": self._cache},
                gated=self._gated,
                **shape.parameters(),
            )
        commands = [self._kernels[shape].over(tiling.tile_workgroups, tiling.tiles, tiling.splits)]
        if tiling.splits > 1:
            config = self._workspace.config
            commands.append(self._merge.over(config.head_size // MERGE_DIMENSIONS, config.heads, tokens))
        return commands
