"""What every kind of layer is: a product, a mixer that looks back over the sequence, a product, and the FFN."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.formats.llama import LlamaConfig
from minicpm_runtime.worker.gpu.attention import Tiling
from minicpm_runtime.worker.gpu.matrix import Matrix, Rows, interleaved
from minicpm_runtime.worker.gpu.native import Command
from minicpm_runtime.worker.gpu.product import Product
from minicpm_runtime.worker.gpu.workspace import Workspace
from minicpm_runtime.worker.step import Step


class Extent(NamedTuple):
    """All that a step's dispatches depend on."""

    tokens: int
    spans: int
    choices: int
    tiling: Tiling

    @classmethod
    def of(cls, step: Step, tiling: Tiling) -> Self:
        return cls(step.tokens, len(step.spans), len(step.choices), tiling)


@dataclass(frozen=True)
class Tensors:
    """Those of a file's tensors whose names start with `prefix`."""

    file: GgufFile
    prefix: str = ""

    def rows(self, name: str) -> Rows:
        tensor = self.file.tensors[f"{self.prefix}{name}.weight"]
        return Rows(tensor.type, tensor.shape[0], tensor.shape[1], partial(self.file.read, tensor.name))

    def floats(self, name: str) -> NDArray[np.float32]:
        return self.file.read(self.prefix + name).view(np.float32).ravel()


class Layer(ABC):
    """Its mixer leaves its result in `attended`, and remembers the past in `cache`, which grows by units."""

    recurrent: ClassVar[bool] = False  # whether a unit is a state's cell rather than a page
    ffn_norm: ClassVar[str] = "ffn_norm"
    qkv: Product

    def __init__(self, workspace: Workspace, tensors: Tensors, matrices: Mapping[str, Matrix]) -> None:
        self._workspace = workspace
        self.make = type(self), *(str(piece) for matrix in matrices.values() for piece in matrix.pieces)
        mixer_norm, ffn_norm = (
            workspace.memory.upload(tensors.floats(f"{name}.weight")) for name in ("attn_norm", self.ffn_norm)
        )
        self._product_into: Callable[..., Product] = partial(
            Product, workspace, matrices["qkv"], "residual", norm=mixer_norm
        )
        self.out = Product(workspace, matrices["out"], "attended", "residual")
        self.gate_up = Product(workspace, matrices["gate_up"], "residual", "gated", ffn_norm)
        self.down = Product(workspace, matrices["down"], "gated", "residual")
        self.cache = workspace.memory.allocate(self.unit_bytes(workspace.config))
        self._load_mixer(tensors)
        self._bind_cache()

    @classmethod
    def matrix_rows(cls, tensors: Tensors) -> dict[str, list[Rows]]:
        """Matrices that read the same input are joined."""
        qkv, out = cls._mixer_rows(tensors)
        gate_up = interleaved(tensors.rows("ffn_gate"), tensors.rows("ffn_up"))
        return {"qkv": qkv, "out": [out], "gate_up": [gate_up], "down": [tensors.rows("ffn_down")]}

    def grow_cache(self, units: int) -> None:
        size = units * self.unit_bytes(self._workspace.config)
        if size > self.cache.size:
            self.cache = self._workspace.memory.enlarge(self.cache, size)
            self._bind_cache()

    def forget_shapes(self) -> None:
        for product in (self.qkv, self.out, self.gate_up, self.down):
            product.forget_shapes()
        self._bind_cache()

    def commands(self, extent: Extent) -> list[Command]:
        return [
            *self.qkv.commands(extent.tokens),
            *self.mixer_commands(extent),
            *self.out.commands(extent.tokens),
            *self.gate_up.commands(extent.tokens),
            *self.down.commands(extent.tokens),
        ]

    @staticmethod
    @abstractmethod
    def unit_bytes(config: LlamaConfig) -> int: ...

    @abstractmethod
    def mixer_commands(self, extent: Extent) -> list[Command]: ...

    @staticmethod
    @abstractmethod
    def _mixer_rows(tensors: Tensors) -> tuple[list[Rows], Rows]:
        """The matrices before and after the mixer."""

    def _load_mixer(self, tensors: Tensors) -> None:  # noqa: B027
        """Uploads whatever else the mixer needs."""

    @abstractmethod
    def _bind_cache(self) -> None: ...
