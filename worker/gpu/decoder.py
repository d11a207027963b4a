"""A whole language model, as a list of dispatches."""

from collections.abc import Callable, Iterable

from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.formats.hybrid import HybridConfig
from minicpm_runtime.formats.llama import LlamaConfig
from minicpm_runtime.worker.gpu.hybrid import DeltaLayer, GatedAttentionLayer
from minicpm_runtime.worker.gpu.layer import Extent, Layer, Tensors
from minicpm_runtime.worker.gpu.llama import AttentionLayer, rope_frequencies
from minicpm_runtime.worker.gpu.matrix import READ_AHEAD, Rows, Uploader, piece_buffers, piece_parameters
from minicpm_runtime.worker.gpu.native import Command
from minicpm_runtime.worker.gpu.product import Product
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
                "embed", frequencies | piece_buffers([piece]), **piece_parameters([piece]), THREADS=EMBED_THREADS
            )
            for piece in outer["token_embd"].pieces
        ]
        self.layers = [
            kind(workspace, Tensors(file, f"blk.{index}."), layers[index])
            for index, kind in enumerate(layer_kinds(config))
        ]
        norm = memory.upload(file.read("output_norm.weight"))
        self.head = Product(workspace, outer.get("output", outer["token_embd"]), "residual", "logits", norm)

    def compile(self, extent: Extent) -> None:
        """Layers of one make share their kernels, so one of each is enough."""
        self.commands(extent, {layer.make: layer for layer in self.layers}.values())

    def commands(self, extent: Extent, layers: Iterable[Layer] | None = None) -> list[Command]:
        commands = [embed.over(extent.tokens) for embed in self._embed]
        for layer in layers or self.layers:
            commands += layer.commands(extent)
        return commands + self.head.commands(extent.choices) if extent.choices else commands
