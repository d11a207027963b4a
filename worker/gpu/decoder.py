"""The language model's forward pass, as a list of dispatches."""

from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.formats.llama import LlamaConfig
from minicpm_runtime.worker.gpu.attention_layers import AttentionLayer, GatedAttentionLayer
from minicpm_runtime.worker.gpu.delta_net_layer import DeltaNetLayer
from minicpm_runtime.worker.gpu.layer import BatchShape, Layer, Tensors
from minicpm_runtime.worker.gpu.linear import Linear
from minicpm_runtime.worker.gpu.matrix import READ_AHEAD, Rows, Uploader, shard_buffers, shard_parameters
from minicpm_runtime.worker.gpu.webgpu.implementation import Command
from minicpm_runtime.worker.gpu.workspace import Workspace

EMBED_THREADS = 128
# The implementation of each type of layer that an architecture's LayerSpec may name.
LAYER_TYPES: dict[str, type[Layer]] = {
    "attention": AttentionLayer,
    "gated_attention": GatedAttentionLayer,
    "delta_net": DeltaNetLayer,
}


def rope_table(config: LlamaConfig) -> NDArray[np.uint32]:
    """Returns the RoPE frequency of each pair of a head's dimensions, in 2^-32 turns. Unrotated pairs have 0."""
    radians = np.zeros(config.head_size // 2)
    radians[: config.rotary_dim // 2] = config.rope_frequencies()
    return rope_turns(radians)


def rope_turns(radians: NDArray[np.float64]) -> NDArray[np.uint32]:
    return (np.round(radians / (2 * np.pi) % 1 * 2**32) % 2**32).astype(np.uint32)


def matrix_rows(file: GgufFile, config: LlamaConfig) -> list[dict[str, list[Rows]]]:
    """Returns every matrix that goes to the GPU: first those outside the layers, and then each layer's."""
    outer = ["token_embd"] if config.tied_output else ["token_embd", "output"]
    layers = [
        LAYER_TYPES[spec.type].matrix_rows(Tensors(file, f"blk.{index}."))
        for index, spec in enumerate(config.layer_specs)
    ]
    return [{name: [Tensors(file).rows(name)] for name in outer}, *layers]


class Decoder:
    """A language model on the GPU: the embedding, the layers and the LM head."""

    def __init__(self, workspace: Workspace, file: GgufFile, on_bytes: Callable[[int], None]) -> None:
        config, memory = workspace.config, workspace.memory
        groups = matrix_rows(file, config)
        weight_bytes = sum(rows.gpu_bytes for group in groups for parts in group.values() for rows in parts)
        uploader = Uploader(memory, on_bytes, READ_AHEAD, weight_bytes)
        outer, *layers = ({name: uploader.matrix(parts) for name, parts in group.items()} for group in groups)
        uploader.close()

        frequencies = {"frequencies": memory.upload(rope_table(config))}
        self._embed = [
            workspace.bind(
                "embed", frequencies | shard_buffers([shard]), **shard_parameters([shard]), THREADS=EMBED_THREADS
            )
            for shard in outer["token_embd"].shards
        ]
        self.layers = [
            LAYER_TYPES[spec.type](workspace, spec, Tensors(file, f"blk.{index}."), layers[index])
            for index, spec in enumerate(config.layer_specs)
        ]
        norm = memory.upload(file.read("output_norm.weight"))
        head = outer.get("output", outer["token_embd"])
        self.head = Linear(workspace, head, "residual", epilogue="logits", norm=norm)

    def compile(self, shape: BatchShape) -> None:
        """Compiles the kernels for a batch shape, using one layer of each kind."""
        self.commands(shape, {layer.kernel_key: layer for layer in self.layers}.values())

    def commands(self, shape: BatchShape, layers: Iterable[Layer] | None = None) -> list[Command]:
        """Returns the dispatches from token ids to logits. The tuner passes a few `layers` in place of all."""
        commands = [embed.command(shape.tokens) for embed in self._embed]
        for layer in layers or self.layers:
            commands += layer.commands(shape)
        return commands + self.head.commands(shape.samples) if shape.samples else commands
