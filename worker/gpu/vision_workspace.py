"""The vision tower's buffers and weights on the GPU, and how much memory they take."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from minicpm_runtime.core.errors import DeviceError
from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.formats.projector import (
    MAX_VIEW_PATCHES,
    PATCH_RECORD,
    ProjectorConfig,
    is_matrix,
    matching_projector,
)
from minicpm_runtime.worker.gpu.device import BoundKernel, Limits
from minicpm_runtime.worker.gpu.kernel_configs import mma_activation_bytes
from minicpm_runtime.worker.gpu.matrix import Matrix, Rows, upload_tensors
from minicpm_runtime.worker.gpu.memory import Memory
from minicpm_runtime.worker.gpu.step_buffer import step_bytes
from minicpm_runtime.worker.gpu.tuning import Tuning
from minicpm_runtime.worker.gpu.workspace import TOKEN_ALIGNMENT, Buffers
from minicpm_runtime.worker.step import SLOTS

PATCH_WIDTH = PATCH_RECORD.itemsize
BATCH_PATCHES = 10_240  # the nine views of a screenshot together
MERGE_FACTORS = (1, 4, 16)  # patches to a token: before, between and after the mergers
_PATCH_ALIGNMENT = TOKEN_ALIGNMENT * MERGE_FACTORS[-1]


def batch_patches(config: ProjectorConfig, limits: Limits) -> int:
    """Returns the most patches that one batch may have."""
    fitting = limits.buffer_bytes // (4 * max(_max_width(config), PATCH_WIDTH)) // _PATCH_ALIGNMENT * _PATCH_ALIGNMENT
    if fitting < MAX_VIEW_PATCHES:
        raise DeviceError(f"The vision tower needs GPU buffers above {limits.buffer_bytes:,} bytes. Use another GPU.")
    return min(BATCH_PATCHES, fitting)


def tower_bytes(config: ProjectorConfig, limits: Limits, weight_bytes: int | None = None) -> int:
    """Returns the tower's GPU memory. Without `weight_bytes`, its matrices are assumed to be F16."""
    shapes = config.tensor_shapes().items()
    weights = weight_bytes or sum(math.prod(shape) * (2 if is_matrix(name, shape) else 4) for name, shape in shapes)
    sizes = _buffer_sizes(config, limits)
    return weights + sum(sizes.values()) + 2 * sizes["embeddings"]  # which go to the host through two more buffers


def reserved_for(projector: GgufFile, model: GgufFile, limits: Limits) -> int:
    """Returns the GPU memory that a projector takes from its model's budget. Raises if the two do not match."""
    weight_bytes = sum(tensor.size for tensor in projector.tensors.values())
    return tower_bytes(matching_projector(projector, model), limits, weight_bytes)


def _max_width(config: ProjectorConfig) -> int:
    return max(config.ffn, 3 * config.hidden)


def _buffer_sizes(config: ProjectorConfig, limits: Limits) -> dict[str, int]:
    patches = batch_patches(config, limits)
    sizes = {
        "patches": patches * PATCH_WIDTH,
        "views": patches,
        "residual": 4 * patches * config.hidden,
        "merged_residual": patches * config.hidden,
        "narrow": 4 * patches * max(config.hidden, PATCH_WIDTH),
        "wide": 4 * patches * _max_width(config),
        "embeddings": patches * config.output,
    }
    sizes |= {f"batch{factor}": step_bytes(1) for factor in MERGE_FACTORS}  # linear layers read their token count there
    if limits.matrix_cores:
        widest = max(_max_width(config), PATCH_WIDTH)
        sizes["activations"] = max(mma_activation_bytes(patches // each, each * widest) for each in MERGE_FACTORS[:2])
        sizes["activation_scales"] = 4 * patches
    return sizes


class VisionWorkspace:
    """Owns the vision tower's weights and activation buffers, and binds kernels to them by name."""

    def __init__(self, memory: Memory, tuning: Tuning, config: ProjectorConfig) -> None:
        self.memory = memory
        self.tuning = tuning
        self.limits = memory.device.limits
        self.buffers = {name: memory.allocate(size) for name, size in _buffer_sizes(config, self.limits).items()}
        self.matrices: dict[str, Matrix] = {}

    def bind(self, kernel: str, buffers: Buffers | None = None, **parameters: object) -> BoundKernel:
        return self.memory.device.kernel(kernel, SLOTS=SLOTS, **parameters).bind(self.buffers | (buffers or {}))

    def upload(self, file: GgufFile, on_bytes: Callable[[int], None]) -> None:
        self.matrices, others = upload_tensors(self.memory, file, on_bytes, is_matrix, _rows)
        self.buffers |= others


def _rows(file: GgufFile, name: str) -> Rows:
    tensor = file.tensors[name]
    if len(tensor.shape) == 2:
        return Rows.of(file, name)
    # The convolution is a matrix whose rows are padded to whole octets.
    flat = file.read(name).reshape(tensor.shape[0], -1)
    row_bytes = PATCH_WIDTH * tensor.size // math.prod(tensor.shape)
    padded: NDArray[np.uint8] = np.pad(flat, ((0, 0), (0, row_bytes - flat.shape[1])))
    return Rows(tensor.type, len(padded), PATCH_WIDTH, lambda first, count: padded[first : first + count])
