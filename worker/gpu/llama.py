"""The Llama architecture, as a list of dispatches."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import wgpu

from minicpm_runtime.worker.files.gguf_file import GgufFile
from minicpm_runtime.worker.files.llama import LlamaConfig
from minicpm_runtime.worker.gpu.attention import Attention, Tiling
from minicpm_runtime.worker.gpu.matrix import (
    Matrix,
    Rows,
    Uploader,
    interleaved,
    piece_buffers,
    piece_parameters,
    stacked,
)
from minicpm_runtime.worker.gpu.native import Command
from minicpm_runtime.worker.gpu.product import Product
from minicpm_runtime.worker.gpu.workspace import Workspace
from minicpm_runtime.worker.step import PAGE_TOKENS

EMBED_THREADS = 128


def matrix_rows(file: GgufFile, config: LlamaConfig) -> dict[str, list[Rows]]:
    """Every matrix that goes to the GPU. Those that read the same input are joined."""

    def rows(name: str) -> Rows:
        tensor = file.tensors[f"{name}.weight"]
        return Rows(tensor.type, tensor.shape[0], tensor.shape[1], partial(file.read, tensor.name))

    matrices = {"embedding": [rows("token_embd")]} | ({} if config.tied_output else {"output": [rows("output")]})
    for block in (f"blk.{layer}" for layer in range(config.layers)):
        matrices[f"{block}.qkv"] = stacked(*(rows(f"{block}.attn_{part}") for part in "qkv"))
        matrices[f"{block}.out"] = [rows(f"{block}.attn_output")]
        matrices[f"{block}.gate_up"] = [interleaved(rows(f"{block}.ffn_gate"), rows(f"{block}.ffn_up"))]
        matrices[f"{block}.down"] = [rows(f"{block}.ffn_down")]
    return matrices


def weight_bytes(file: GgufFile, config: LlamaConfig) -> int:
    return sum(rows.gpu_bytes for parts in matrix_rows(file, config).values() for rows in parts)


def layer_page_bytes(config: LlamaConfig) -> int:
    return PAGE_TOKENS * config.kv_heads * config.head_size * 4  # a key and a value in f16


def rope_frequencies(config: LlamaConfig) -> np.ndarray:
    radians = config.rope_base ** -(np.arange(0, config.head_size, 2) / config.head_size)
    return (np.round(radians / (2 * np.pi) % 1 * 2**32) % 2**32).astype(np.uint32)


class Extent(NamedTuple):
    """All that a step's dispatches depend on."""

    tokens: int
    choices: int
    tiling: Tiling


class Layer:
    def __init__(self, workspace: Workspace, matrices: list[Matrix], norms: list[wgpu.GPUBuffer]) -> None:
        qkv, out, gate_up, down = matrices
        attention_norm, ffn_norm = norms
        self._workspace = workspace
        self._make_qkv = partial(Product, workspace, qkv, "residual", "attention", attention_norm)
        self._use_cache(workspace.memory.allocate(layer_page_bytes(workspace.config)))
        self.out = Product(workspace, out, "attended", "residual")
        self.gate_up = Product(workspace, gate_up, "residual", "gated", ffn_norm)
        self.down = Product(workspace, down, "gated", "residual")

    def grow_cache(self, pages: int) -> None:
        size = pages * layer_page_bytes(self._workspace.config)
        if size > self.cache.size:
            self._use_cache(self._workspace.memory.enlarge(self.cache, size))

    def commands(self, extent: Extent) -> list[Command]:
        return [
            *self.qkv.commands(extent.tokens),
            *self.attention.commands(extent.tokens, extent.tiling),
            *self.out.commands(extent.tokens),
            *self.gate_up.commands(extent.tokens),
            *self.down.commands(extent.tokens),
        ]

    def _use_cache(self, cache: wgpu.GPUBuffer) -> None:
        self.cache = cache
        self.qkv = self._make_qkv({"cache": cache})
        self.attention = Attention(self._workspace, cache)


class Llama:
    def __init__(self, workspace: Workspace, file: GgufFile, on_bytes: Callable[[int], None]) -> None:
        config, memory = workspace.config, workspace.memory
        uploader = Uploader(memory, on_bytes)
        matrices = {name: uploader.matrix(parts) for name, parts in matrix_rows(file, config).items()}
        uploader.close()

        def norm(name: str) -> wgpu.GPUBuffer:
            return memory.upload(file.read(f"{name}.weight"))

        def layer(block: str) -> Layer:
            parts = [matrices[f"{block}.{part}"] for part in ("qkv", "out", "gate_up", "down")]
            return Layer(workspace, parts, [norm(f"{block}.attn_norm"), norm(f"{block}.ffn_norm")])

        frequencies = {"frequencies": memory.upload(rope_frequencies(config))}
        self._embed = [
            workspace.bind(
                "embed", frequencies | piece_buffers([piece]), **piece_parameters([piece]), THREADS=EMBED_THREADS
            )
            for piece in matrices["embedding"].pieces
        ]
        self.layers = [layer(f"blk.{index}") for index in range(config.layers)]
        output = matrices["embedding" if config.tied_output else "output"]
        self.head = Product(workspace, output, "residual", "logits", norm("output_norm"))

    def commands(self, extent: Extent) -> list[Command]:
        commands = [embed.over(extent.tokens) for embed in self._embed]
        for layer in self.layers:
            commands += layer.commands(extent)
        return commands + self.head.commands(extent.choices) if extent.choices else commands
