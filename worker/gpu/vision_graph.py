"""MiniCPM-V's vision tower and mergers, as a list of operations.

Patches come in an order in which joining a 2 x 2 window is reading four rows as one, so no merger moves any data.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from minicpm_runtime.formats.projector import ProjectorConfig
from minicpm_runtime.worker.gpu.kernel_configs import MmaAttentionConfig
from minicpm_runtime.worker.gpu.linear import Linear
from minicpm_runtime.worker.gpu.vision_workspace import VisionWorkspace
from minicpm_runtime.worker.gpu.webgpu.implementation import Command

ATTENTION_THREADS = 64


class VisionBatch(NamedTuple):
    """The sizes of a batch of views."""

    views: int
    patches: int
    longest_view: int


class Work(NamedTuple):
    """An operation's dispatches, and their cost."""

    commands: list[Command]
    multiplications: int = 0


Operation = Callable[[VisionBatch], Work]


class VisionGraph:
    """Builds the tower's operations. A `merge_factor` is the number of patches that a token stands for.

    Activations alternate between two scratch buffers: `narrow`, of the hidden size, and `wide`, of the FFN's.
    """

    def __init__(self, workspace: VisionWorkspace, config: ProjectorConfig) -> None:
        self._workspace = workspace
        self._config = config

    def operations(self, patches_per_token: int) -> Iterator[Operation]:
        """Yields the operations from `patches` to `embeddings`. At 4 patches a token the window merger is skipped."""
        residual, merge_factor = "residual", 1
        yield self._unpack()
        yield self._linear("v.patch_embd", merge_factor, "narrow", "bias_residual", residual)
        for index in range(self._config.layers):
            block = f"v.blk.{index}"
            yield from self._attend(block, merge_factor, residual)
            yield self._norm(f"{block}.ln2", merge_factor, residual, "narrow")
            yield self._linear(f"{block}.ffn_up", merge_factor, "narrow", "gelu_tanh", "wide")
            yield self._linear(f"{block}.ffn_down", merge_factor, "wide", "bias_residual", residual)
            if index == self._config.merge_after and patches_per_token == 16:
                yield from self._merge_windows()
                residual, merge_factor = "merged_residual", 4
        yield self._norm("v.post_ln", merge_factor, residual, "wide")
        yield self._norm("mm.input_norm", 4 * merge_factor, "wide", "narrow")
        yield self._linear("mm.up", 4 * merge_factor, "narrow", "gelu", "wide")
        yield self._linear("mm.down", 4 * merge_factor, "wide", "bias", "embeddings")

    def _merge_windows(self) -> Iterator[Operation]:
        yield from self._attend("v.vit_merger", 1, "residual", windowed=True)
        yield self._norm("v.vit_merger.ds_ln", 4, "residual", "narrow", pooling=True)
        yield self._linear("v.vit_merger.ds_ffn_up", 4, "narrow", "gelu_tanh", "wide")
        yield self._linear("v.vit_merger.ds_ffn_down", 4, "wide", "bias_residual", "merged_residual")

    def _attend(self, block: str, merge_factor: int, residual: str, windowed: bool = False) -> Iterator[Operation]:
        config, buffers = self._config, self._workspace.buffers
        name, tile_tokens, parameters = self._attention_kernel(windowed)
        kernel = self._workspace.bind(
            name,
            {"input": buffers["wide"], "output": buffers["narrow"], "sequences": buffers["views"]},
            HEADS=config.heads,
            HEAD_QUADS=config.head_size // 4,
            PATCHES_PER_TOKEN=merge_factor,
            **parameters,
        )

        def attention(batch: VisionBatch) -> Work:
            longest = batch.longest_view // merge_factor
            command = kernel.command(-(-longest // tile_tokens), config.heads, batch.views)
            return Work([command], 2 * config.hidden * batch.patches // merge_factor * (4 if windowed else longest))

        yield self._norm(f"{block}.ln1", merge_factor, residual, "narrow")
        yield self._linear(f"{block}.attn_qkv", merge_factor, "narrow", "bias", "wide")
        yield attention
        yield self._linear(f"{block}.attn_out", merge_factor, "narrow", "bias_residual", residual)

    def _attention_kernel(self, windowed: bool) -> tuple[str, int, dict[str, object]]:
        """Returns the kernel's name, the tokens that one workgroup takes, and its own parameters."""
        workspace = self._workspace
        if not windowed and workspace.tuning.uses_matrix_cores and (cores := workspace.limits.matrix_cores):
            wanted = MmaAttentionConfig(cores=cores, row_subgroups=4, column_subgroups=2)
            config = wanted.fitted(self._config.head_size, workspace.limits)
            if isinstance(config, MmaAttentionConfig):
                return "attention_vision_mma", config.workgroup_rows, config.parameters()
        unmasked = {"KV_HEADS": self._config.heads, "THREAD_HEADS": 1, "BAND": 0, "has_sinks": False}
        return "attention_encoder", ATTENTION_THREADS, {"THREADS": ATTENTION_THREADS, "windowed": windowed, **unmasked}

    def _unpack(self) -> Operation:
        buffers = self._workspace.buffers
        named = {"positions": "v.position_embd.weight", "pixels": "narrow", "output": "residual"}
        bound = {role: buffers[name] for role, name in named.items()}
        kernel = self._workspace.bind("patch_embed", bound, QUADS=self._config.hidden // 4)
        return lambda batch: Work([kernel.command(batch.patches)])

    def _norm(self, name: str, merge_factor: int, source: str, target: str, pooling: bool = False) -> Operation:
        buffers = self._workspace.buffers
        scale = buffers[f"{name}.weight"]
        named = {"input": source, "bias": f"{name}.bias", "output": target, "pooled": "merged_residual"}
        kernel = self._workspace.bind(
            "layer_norm",
            {role: buffers[buffer] for role, buffer in named.items()} | {"scale": scale},
            QUADS=scale.size // 16,
            EPSILON=self._config.norm_epsilon,
            pooling=pooling,
        )
        return lambda batch: Work([kernel.command(batch.patches // merge_factor)])

    def _linear(self, name: str, merge_factor: int, source: str, epilogue: str, target: str) -> Operation:
        buffers, matrix = self._workspace.buffers, self._workspace.matrices[f"{name}.weight"]
        named = {"batch": f"batch{merge_factor}", "bias": f"{name}.bias", "output": target}
        linear = Linear(
            self._workspace, matrix, source, epilogue, None, {role: buffers[n] for role, n in named.items()}
        )

        def multiply(batch: VisionBatch) -> Work:
            tokens = batch.patches // merge_factor
            return Work(linear.commands(tokens), tokens * matrix.width * 4 * matrix.quads)

        return multiply
