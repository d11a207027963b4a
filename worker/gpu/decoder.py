"""A whole language model, as a list of dispatches."""

from collections.abc import Callable, Iterable

from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.formats.hybrid import HybridConfig
from minicpm_runtime.formats.llama import LlamaConfig
from minicpm_runtime.worker.gpu.hybrid import DeltaLayer, GatedAttentionLayer
from minicpm_runtime.worker.gpu.layer import BatchShape, Layer, Tensors
from minicpm_runtime.worker.gpu.linear import Linear
from minicpm_runtime.worker.gpu.llama import AttentionLayer, rope_frequencies
from minicpm_runtime.worker.gpu.matrix import READ_AHEAD, Rows, Uploader, shard_buffers, shard_parameters
from minicpm_runtime.worker.gpu.native import Command
from minicpm_runtime.worker.gpu.workspace import Workspace

EMBED_THREADS = 128


def layer_kinds(config: LlamaConfig) -> list[type[Layer]]:
    if isinstance(config, HybridConfig):
        return [GatedAttentionLayer if config.attends(layer) else DeltaLayer for layer in range(config.layers)]
    return [AttentionLayer] * config.layers


def matrix_rows(file: GgufFile, config: LlamaConfig) -> list[dict[str, list[Rows]]]:
    """Every matrix that goes to the GPU: those outside the layers, and then each layer's."""
    outer = ["token_embd"] if config.tied_output else ["token_embd", "output"]
    layers = [kind.matrix_rows(Tensors(file, f"blk.{index}.")) for index, kind in enumerate(layer_kinds(config))]
    return [{name: [Tensors(file).rows(name)] for name in outer}, *layers]


class Decoder:
    def __init__(self, workspace: Workspace, file: GgufFile, on_bytes: Callable[[int], None]) -> None:
        config, memory = workspace.config, workspace.memory
        uploader = Uploader(memory, on_bytes, READ_AHEAD)
        outer, *layers = (
            {name: uploader.matrix(parts) for name, parts in group.items()} for group in matrix_rows(file, config)
        )
        uploader.close()

        frequencies = {"frequencies": memory.upload(rope_frequencies(config))}
        self._embed = [
            workspace.bind(
                "embed", frequencies | shard_buffers([shard]), **shard_parameters([shard]), THREADS=EMBED_THREADS
            )
            for shard in outer["token_embd"].shards
        ]
        self.layers = [
            kind(workspace, Tensors(file, f"blk.{index}."), layers[index])
            for index, kind in enumerate(layer_kinds(config))
        ]
        norm = memory.upload(file.read("output_norm.weight"))
        self.head = Linear(workspace, outer.get("output", outer["token_embd"]), "residual", "logits", norm)

    def compile(self, shape: BatchShape) -> None:
        """Layers of one make share their kernels, so one of each is enough."""
        self.commands(shape, {layer.kernel_key: layer for layer in self.layers}.values())

    def commands(self, shape: BatchShape, layers: Iterable[Layer] | None = None) -> list[Command]:
        commands = [embed.over(shape.tokens) for embed in self._embed]
        for layer in layers or self.layers:
            commands += layer.commands(shape)
        return commands + self.head.commands(shape.choices) if shape.choices else commands
