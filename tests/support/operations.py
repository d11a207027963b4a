"""What a test needs to run one operation by itself."""

import gguf
import numpy as np

from minicpm_runtime.formats.llama import LlamaConfig
from minicpm_runtime.worker.gpu.matrix import Rows
from minicpm_runtime.worker.gpu.step_buffer import pack_step
from minicpm_runtime.worker.gpu.tuning import SoftwareTuning
from minicpm_runtime.worker.gpu.workspace import Workspace
from support.standins import TINY

# Where each type's f16 scales lie in a block, and sizes that give weights near 0.02. Some are subnormal.
BLOCK_SCALES = {"Q8_0": {0: 3e-4}, "Q4_K": {0: 1e-4, 2: 7e-4}, "Q5_K": {0: 5e-5, 2: 7e-4}, "Q6_K": {208: 1.5e-5}}


def workspace_for(memory, tuning=None, **shape):
    return Workspace(memory, LlamaConfig(**TINY | shape), tuning or SoftwareTuning())


def random_rows(random, type, count, width):
    """Rows of random bits, and the same as float64 by gguf's dequantisation. Row 1 is zero, as some real ones are."""
    kind = gguf.GGMLQuantizationType[type]
    if type in BLOCK_SCALES:
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        blocks = random.integers(0, 256, (count, width // weights, size), np.uint8)
        for offset, scale in BLOCK_SCALES[type].items():
            scales = random.uniform(0.5, 1.5, (count, width // weights, 1)) * scale
            blocks[..., offset : offset + 2] = scales.astype(np.float16).view(np.uint8)
        data = blocks.reshape(count, -1)
    else:
        data = gguf.quantize(random.normal(0, 0.02, (count, width)).astype(np.float32), kind).view(np.uint8)
    data[1] = 0
    return Rows(type, count, width, lambda first, n: data[first : first + n]), gguf.dequantize(data, kind).astype(float)


def put(workspace, name, values, dtype=np.float32):
    workspace.memory.write(workspace.buffers[name], 0, np.ascontiguousarray(values, dtype))


def get(workspace, name, *shape, dtype=np.float32):
    return np.frombuffer(workspace.memory.read(workspace.buffers[name]), dtype, int(np.prod(shape))).reshape(shape)


def upload_step(workspace, step, tile_tokens=1, splits=1, split_keys=1):
    workspace.memory.write(workspace.buffers["batch"], 0, pack_step(step, 1, tile_tokens, splits, split_keys))


def rms_norm(x, weight, epsilon):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * weight


def cache_views(cache, config):
    """A layer's cache as keys and values, each indexed by page, head, position in the page, octet and dimension."""
    octets = config.head_size // 8
    pages = cache.reshape(-1, config.kv_heads, 2, 16 * octets, 8)
    keys = pages[:, :, 0].reshape(-1, config.kv_heads, octets, 16, 8).swapaxes(2, 3)
    return keys, pages[:, :, 1].reshape(-1, config.kv_heads, 16, octets, 8)
