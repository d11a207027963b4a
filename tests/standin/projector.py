"""A stand-in for MiniCPM-V 4.6's projector file: seeded random weights in the published layout."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_VERSION, LlamaFileType

from minicpm_runtime.formats.gguf_writer import TensorSource, write_gguf
from minicpm_runtime.formats.projector import PUBLISHED, ProjectorConfig, is_matrix
from standin.model import random_chunks


def write_standin_projector(path: Path, layers: int | None = None, seed: int = 0) -> None:
    """A shortened tower keeps blocks on both sides of the window merger, where it has two."""
    layers = min(layers or PUBLISHED.layers, PUBLISHED.layers)
    merge_after = min(PUBLISHED.merge_after, (layers - 1) // 4)
    write_random_projector(path, replace(PUBLISHED, layers=layers, merge_after=merge_after), seed)


def write_random_projector(path: Path, config: ProjectorConfig, seed: int = 0) -> None:
    header = {
        **config.gguf_metadata(),
        "general.type": "mmproj",
        "general.name": "MiniCPM V 4_6",
        "general.description": "A stand-in with random weights",
        "general.size_label": "548M",
        "general.file_type": LlamaFileType.MOSTLY_F16.value,
        "general.quantization_version": GGML_QUANT_VERSION,
    }
    write_gguf(path, header, [_tensor(name, shape, seed) for name, shape in config.tensor_shapes().items()])


def _tensor(name: str, shape: tuple[int, ...], seed: int) -> TensorSource:
    random = np.random.Generator(np.random.SFC64([seed, *name.encode()]))
    if is_matrix(name, shape):
        return TensorSource(name, "F16", shape, random_chunks(random, "F16", shape))
    is_norm = len(shape) == 1 and name.endswith(".weight")
    return TensorSource(name, "F32", shape, [(random.uniform(-0.3, 0.3, shape) + is_norm).astype("<f4")])
