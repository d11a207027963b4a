"""The base of every decoder layer: an input projection, a token mixer, an output projection, and the FFN."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.formats.llama import LayerSpec
from minicpm_runtime.worker.gpu.attention import AttentionTiling
from minicpm_runtime.worker.gpu.linear import Linear
from minicpm_runtime.worker.gpu.matrix import Matrix, Rows, interleaved
from minicpm_runtime.worker.gpu.webgpu.implementation import Command
from minicpm_runtime.worker.gpu.workspace import Workspace
from minicpm_runtime.worker.step import PAGE_TOKENS, Step


class BatchShape(NamedTuple):
    """The sizes of a step, which are all that its dispatches depend on."""

    tokens: int
    spans: int
    samples: int
    tiling: AttentionTiling

    @classmethod
    def of(cls, step: Step, tiling: AttentionTiling) -> Self:
        return cls(step.num_tokens, len(step.spans), len(step.samples), tiling)


@dataclass(frozen=True)
class Tensors:
    """A view of a file's tensors whose names start with `prefix`."""

    file: GgufFile
    prefix: str = ""

    def rows(self, name: str) -> Rows:
        return Rows.of(self.file, f"{self.prefix}{name}.weight")

    def floats(self, name: str) -> NDArray[np.float32]:
        return self.file.read(self.prefix + name).view(np.float32).ravel()


def cache_unit_bytes(spec: LayerSpec) -> int:
    """Returns the size of one unit of a layer's cache: a state slot, or a KV page."""
    return spec.state_bytes or PAGE_TOKENS * spec.kv_token_bytes


class Layer(ABC):
    """A decoder layer. Its mixer, attention or a recurrence, writes `mixer_output` and keeps the past in `cache`."""

    qkv: Linear

    def __init__(self, workspace: Workspace, spec: LayerSpec, tensors: Tensors, matrices: Mapping[str, Matrix]) -> None:
        self._workspace = workspace
        self.spec = spec
        self.recurrent = spec.recurrent
        # Layers with equal keys use the same compiled kernels.
        self.kernel_key = type(self), *(str(shard) for matrix in matrices.values() for shard in matrix.shards)
        mixer_norm, ffn_norm = (
            workspace.memory.upload(tensors.floats(f"{name}.weight")) for name in ("attn_norm", spec.ffn_norm)
        )
        self._make_qkv: Callable[..., Linear] = partial(Linear, workspace, matrices["qkv"], "residual", norm=mixer_norm)
        self.out = Linear(workspace, matrices["out"], "mixer_output", epilogue="residual")
        self.gate_up = Linear(workspace, matrices["gate_up"], "residual", epilogue="swiglu", norm=ffn_norm)
        self.down = Linear(workspace, matrices["down"], "ffn_hidden", epilogue="residual")
        self.cache = workspace.memory.allocate(cache_unit_bytes(spec))
        self._load_mixer(tensors)
        self._bind_cache()

    @classmethod
    def matrix_rows(cls, tensors: Tensors) -> dict[str, list[Rows]]:
        """Returns the layer's matrices by role, fusing those that read the same input."""
        qkv, out = cls._mixer_rows(tensors)
        gate_up = interleaved(tensors.rows("ffn_gate"), tensors.rows("ffn_up"))
        return {"qkv": qkv, "out": [out], "gate_up": [gate_up], "down": [tensors.rows("ffn_down")]}

    def grow_cache(self, units: int) -> None:
        size = units * cache_unit_bytes(self.spec)
        if size > self.cache.size:
            self.cache = self._workspace.memory.enlarge(self.cache, size)
            self._bind_cache()

    def drop_kernels(self) -> None:
        for linear in (self.qkv, self.out, self.gate_up, self.down):
            linear.drop_kernels()
        self._bind_cache()

    def commands(self, shape: BatchShape) -> list[Command]:
        return [
            *self.qkv.commands(shape.tokens),
            *self.mixer_commands(shape),
            *self.out.commands(shape.tokens),
            *self.gate_up.commands(shape.tokens),
            *self.down.commands(shape.tokens),
        ]

    @abstractmethod
    def mixer_commands(self, shape: BatchShape) -> list[Command]: ...

    @staticmethod
    @abstractmethod
    def _mixer_rows(tensors: Tensors) -> tuple[list[Rows], Rows]:
        """Returns the mixer's input and output projections."""

    def _load_mixer(self, tensors: Tensors) -> None:  # noqa: B027
        """Uploads whatever else the mixer needs."""

    @abstractmethod
    def _bind_cache(self) -> None:
        """Binds the kernels that use `cache`, whenever that buffer is replaced."""
