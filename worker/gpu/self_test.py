"""Checks that an adapter computes correctly before a model relies on it."""

import gguf
import numpy as np

from minicpm_runtime.core.errors import DeviceError
from minicpm_runtime.formats.llama import LlamaConfig
from minicpm_runtime.worker.gpu.device import Device
from minicpm_runtime.worker.gpu.linear import Linear
from minicpm_runtime.worker.gpu.matrix import Rows, Uploader
from minicpm_runtime.worker.gpu.memory import Memory
from minicpm_runtime.worker.gpu.step_buffer import pack_step
from minicpm_runtime.worker.gpu.tuning import Tuning
from minicpm_runtime.worker.gpu.workspace import Workspace
from minicpm_runtime.worker.step import Span, Step

WIDTH = 256
CONFIG = LlamaConfig(
    layers=1,
    hidden=WIDTH,
    ffn=WIDTH,
    heads=1,
    kv_heads=1,
    head_size=32,
    vocab=32,
    context=64,
    rope_base=1e4,
    norm_epsilon=1e-6,
    tied_output=True,
)


def self_test(device: Device, tuning: Tuning, name: str) -> None:
    memory = Memory(device)
    try:
        if (total := _workgroup_sum(memory)) != 8256:
            fault = f"summed 1 to 128 as {total}"
        elif not (error := _linear_error(Workspace(memory, CONFIG, tuning))) < 0.02:
            fault = f"got a quantised product wrong by {error:.0%}"
        else:
            return
    finally:
        memory.close()
    raise DeviceError(f"The adapter {name} {fault}. Update its driver, or name another with [runtime] adapter.")


def _workgroup_sum(memory: Memory) -> int:
    result = memory.allocate(4)
    kernel = memory.device.kernel("self_test").bind({"result": result})
    memory.device.run([kernel.over(1)])
    return int.from_bytes(memory.read(result), "little")


def _linear_error(workspace: Workspace) -> float:
    memory, buffers = workspace.memory, workspace.buffers
    random = np.random.default_rng(0)
    # Small enough that the scales are subnormal in f16, as some are in real files.
    blocks = gguf.quantize(random.normal(0, 1e-3, (WIDTH, WIDTH)).astype(np.float32), gguf.GGMLQuantizationType.Q8_0)
    x = random.normal(0, 1, WIDTH).astype(np.float32)
    matrix = Uploader(memory).matrix([Rows("Q8_0", WIDTH, WIDTH, lambda first, count: blocks[first : first + count])])
    linear = Linear(workspace, matrix, "ffn_hidden", "residual")
    memory.write(buffers["ffn_hidden"], 0, x)
    memory.write(buffers["batch"], 0, pack_step(Step([Span(0, 0, [0], [0], 0)]), 1, 1, 1, 1))
    memory.device.run(linear.commands(1))
    expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q8_0) @ x
    found = np.frombuffer(memory.read(buffers["residual"]), np.float32, WIDTH)
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
