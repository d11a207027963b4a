"""Checks that an adapter computes correctly before a model relies on it."""

from collections.abc import Iterator

import gguf
import numpy as np
from numpy.typing import NDArray

from minicpm_runtime.core.errors import DeviceError
from minicpm_runtime.formats.llama import LlamaConfig
from minicpm_runtime.worker.gpu.attention import Attention, AttentionTiling
from minicpm_runtime.worker.gpu.device import Device
from minicpm_runtime.worker.gpu.kernel_configs import LinearConfig, MmaAttentionConfig, MmaGemmConfig
from minicpm_runtime.worker.gpu.linear import Linear
from minicpm_runtime.worker.gpu.matrix import Rows, Uploader
from minicpm_runtime.worker.gpu.memory import Memory
from minicpm_runtime.worker.gpu.step_buffer import pack_step
from minicpm_runtime.worker.gpu.tuning import Tuning
from minicpm_runtime.worker.gpu.webgpu.implementation import MatrixCores
from minicpm_runtime.worker.gpu.workspace import Workspace
from minicpm_runtime.worker.step import PAGE_TOKENS, Span, Step

MAX_ERROR = 0.02
WIDTH = 256
CONFIG = LlamaConfig(
    layers=1,
    hidden=WIDTH,
    ffn=WIDTH,
    heads=1,
    kv_heads=1,
    head_size=32,
    vocab=32,
    context_window=64,
    rope_base=1e4,
    norm_epsilon=1e-6,
    tied_output=True,
)


def self_test(device: Device, tuning: Tuning) -> None:
    """Raises DeviceError unless a reduction, a linear layer and any kernels for matrix cores give right results."""
    memory = Memory(device)
    try:
        fault = next(_faults(Workspace(memory, CONFIG, tuning)), None)
    finally:
        memory.close()
    if fault:
        raise DeviceError(
            f"The adapter {device.adapter.name} {fault} under {device.webgpu.name}. "
            "Update its driver, or name another with [runtime] adapter."
        )


def _faults(workspace: Workspace) -> Iterator[str]:
    if (total := _workgroup_sum(workspace.memory)) != 8256:
        yield f"summed 1 to 128 as {total}"
    errors = {"a quantised product": _linear_error(workspace, None)}
    if workspace.tuning.uses_matrix_cores and (cores := workspace.limits.matrix_cores):
        gemm = MmaGemmConfig(cores=cores, tile_tokens=16, tile_rows=16, depth=64, split_k=2)
        errors["a product on matrix cores"] = _linear_error(workspace, gemm)
        errors["attention on matrix cores"] = _attention_error(workspace, cores)
    yield from (f"got {what} wrong by {error:.0%}" for what, error in errors.items() if not error < MAX_ERROR)


def _workgroup_sum(memory: Memory) -> int:
    result = memory.allocate(4)
    kernel = memory.device.kernel("self_test").bind({"result": result})
    memory.device.run([kernel.command(1)])
    return int.from_bytes(memory.read(result), "little")


def _linear_error(workspace: Workspace, config: LinearConfig | None) -> float:
    memory, buffers = workspace.memory, workspace.buffers
    random = np.random.default_rng(0)
    # Small enough that the scales are subnormal in f16, as some are in real files.
    blocks = gguf.quantize(random.normal(0, 1e-3, (WIDTH, WIDTH)).astype(np.float32), gguf.GGMLQuantizationType.Q8_0)
    x = random.normal(0, 1, WIDTH).astype(np.float32)
    matrix = Uploader(memory).matrix([Rows("Q8_0", WIDTH, WIDTH, lambda first, count: blocks[first : first + count])])
    linear = Linear(workspace, matrix, "ffn_hidden", "residual")
    memory.write(buffers["ffn_hidden"], 0, x)
    memory.write(buffers["residual"], 0, np.zeros_like(x))
    memory.write(buffers["batch"], 0, pack_step(Step([Span(0, 0, [0], [0], 0)]), 1, 1, 1, 1))
    memory.device.run(linear.commands(1, config))
    expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q8_0) @ x
    return _relative_error(memory.read(buffers["residual"]), expected)


def _attention_error(workspace: Workspace, cores: MatrixCores) -> float:
    """Attends from the last token of one page."""
    memory, buffers, size = workspace.memory, workspace.buffers, CONFIG.head_size
    random = np.random.default_rng(0)
    query = random.normal(0, 0.3, size).astype(np.float32)
    keys, values = random.normal(0, 1, (2, PAGE_TOKENS, size)).astype(np.float16)
    page = np.concatenate([keys.reshape(PAGE_TOKENS, -1, 8).swapaxes(0, 1).ravel(), values.ravel()])
    memory.write(buffers["queries"], 0, query)
    memory.write(buffers["batch"], 0, pack_step(Step([Span(0, PAGE_TOKENS - 1, [0], [0], 0)]), 1, 1, 1, PAGE_TOKENS))
    config = MmaAttentionConfig(cores=cores, row_subgroups=1, column_subgroups=2).fitted(size, workspace.limits)
    attention = Attention(workspace, memory.upload(page))
    memory.device.run(attention.commands(1, AttentionTiling(config, 1, 1, 1, 1)))
    weights = np.exp2(keys @ query)
    return _relative_error(memory.read(buffers["mixer_output"]), weights @ values / weights.sum())


def _relative_error(data: memoryview, expected: NDArray[np.float32]) -> float:
    found = np.frombuffer(data, np.float32, len(expected))
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
