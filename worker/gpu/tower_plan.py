"""MiniCPM-V's vision tower and mergers, as a list of operations.

Patches come in an order in which joining a 2 x 2 window is reading four rows as one, so no merger moves any data.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from minicpm_runtime.formats.projector import ProjectorConfig
from minicpm_runtime.worker.gpu.native import Command
from minicpm_runtime.worker.gpu.product import Product
from minicpm_runtime.worker.gpu.tower_space import TowerSpace

ATTENTION_THREADS = 64


class Extent(NamedTuple):
    views: int
    patches: int
    longest_view: int


class Work(NamedTuple):
    commands: list[Command]
    multiplications: int = 0


Operation = Callable[[Extent], Work]


class TowerPlan:
    """A `level` is the number of patches that a token stands for at that point."""

    def __init__(self, space: TowerSpace, config: ProjectorConfig) -> None:
        self._space = space
        self._config = config

    def operations(self, patches_per_token: int) -> Iterator[Operation]:
        """Reads `patches` and `views`, and leaves `embeddings`. At 4 patches a token the window merger is skipped."""
        stream, level = "stream", 1
        yield self._unpack()
        yield self._linear("v.patch_embd", level, "narrow", "biased_sum", stream)
        for index in range(self._config.layers):
            block = f"v.blk.{index}"
            yield from self._attend(block, level, stream)
            yield self._norm(f"{block}.ln2", level, stream, "narrow")
            yield self._linear(f"{block}.ffn_up", level, "narrow", "gelu_tanh", "wide")
            yield self._linear(f"{block}.ffn_down", level, "wide", "biased_sum", stream)
            if index == self._config.merge_after and patches_per_token == 16:
                yield from self._merge_windows()
                stream, level = "merged_stream", 4
        yield self._norm("v.post_ln", level, stream, "wide")
        yield self._norm("mm.input_norm", 4 * level, "wide", "narrow")
        yield self._linear("mm.up", 4 * level, "narrow", "gelu", "wide")
        yield self._linear("mm.down", 4 * level, "wide", "biased", "embeddings")

    def _merge_windows(self) -> Iterator[Operation]:
        yield from self._attend("v.vit_merger", 1, "stream", windowed=True)
        yield self._norm("v.vit_merger.ds_ln", 4, "stream", "narrow", pooling=True)
        yield self._linear("v.vit_merger.ds_ffn_up", 4, "narrow", "gelu_tanh", "wide")
        yield self._linear("v.vit_merger.ds_ffn_down", 4, "wide", "biased_sum", "merged_stream")

    def _attend(self, block: str, level: int, stream: str, windowed: bool = False) -> Iterator[Operation]:
        config, buffers = self._config, self._space.buffers
        kernel = self._space.bind(
            "view_attention",
            {"input": buffers["wide"], "output": buffers["narrow"]},
            THREADS=ATTENTION_THREADS,
            HEADS=config.heads,
            HEAD_QUADS=config.head_size // 4,
            PATCHES_PER_TOKEN=level,
            windowed=windowed,
        )

        def attention(extent: Extent) -> Work:
            longest = extent.longest_view // level
            command = kernel.over(-(-longest // ATTENTION_THREADS), config.heads, extent.views)
            return Work([command], 2 * config.hidden * extent.patches // level * (4 if windowed else longest))

        yield self._norm(f"{block}.ln1", level, stream, "narrow")
        yield self._linear(f"{block}.attn_qkv", level, "narrow", "biased", "wide")
        yield attention
        yield self._linear(f"{block}.attn_out", level, "narrow", "biased_sum", stream)

    def _unpack(self) -> Operation:
        buffers = self._space.buffers
        named = {"positions": "v.position_embd.weight", "pixels": "narrow", "output": "stream"}
        bound = {role: buffers[name] for role, name in named.items()}
        kernel = self._space.bind("patches", bound, QUADS=self._config.hidden // 4)
        return lambda extent: Work([kernel.over(extent.patches)])

    def _norm(self, name: str, level: int, source: str, target: str, pooling: bool = False) -> Operation:
        buffers = self._space.buffers
        scale = buffers[f"{name}.weight"]
        named = {"input": source, "bias": f"{name}.bias", "output": target, "pooled": "merged_stream"}
        kernel = self._space.bind(
            "layer_norm",
            {role: buffers[buffer] for role, buffer in named.items()} | {"scale": scale},
            QUADS=scale.size // 16,
            EPSILON=self._config.norm_epsilon,
            pooling=pooling,
        )
        return lambda extent: Work([kernel.over(extent.patches // level)])

    def _linear(self, name: str, level: int, source: str, ending: str, target: str) -> Operation:
        buffers, matrix = self._space.buffers, self._space.matrices[f"{name}.weight"]
        named = {"batch": f"batch{level}", "bias": f"{name}.bias", "output": target}
        product = Product(self._space, matrix, source, ending, None, {role: buffers[n] for role, n in named.items()})

        def multiply(extent: Extent) -> Work:
            tokens = extent.patches // level
            return Work(product.commands(tokens), tokens * matrix.width * 4 * matrix.quads)

        return multiply
