"""What a test needs to run one operation by itself."""

import gguf
import numpy as np

from minicpm_runtime.formats.llama import LlamaConfig
from minicpm_runtime.worker.gpu.attention import Attention, plan_attention
from minicpm_runtime.worker.gpu.matrix import Rows
from minicpm_runtime.worker.gpu.step_buffer import pack_step
from minicpm_runtime.worker.gpu.tuning import AttentionCandidate, SoftwareTuning
from minicpm_runtime.worker.gpu.workspace import Workspace
from minicpm_runtime.worker.step import Span, Step, pages_for
from support.engines import relative_error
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


def prompt(tokens, position=0, pages=range(64)):
    return Step([Span(0, position, [0] * tokens, pages, 0)])


def normal(random, *shape):
    return random.normal(size=shape).astype(np.float32).astype(float)


def fixed_attention(shape, workgroups):
    tuning = SoftwareTuning()
    tuning.attention = lambda *_: AttentionCandidate(shape, workgroups)
    return tuning


def attend(memory, tuning, heads, kv_heads, head_size, spans, query_scale=0.4):
    """The worst error of any token, and the number of splits. A span is a position and a length."""
    random = np.random.default_rng(0)
    workspace = workspace_for(
        memory, tuning, heads=heads, kv_heads=kv_heads, head_size=head_size, context_window=131_072
    )
    total_pages = sum(pages_for(position + length) for position, length in spans)
    unused_pages = random.permutation(total_pages).tolist()
    # What an earlier sequence left in a page must never show.
    cache = np.full(total_pages * 32 * kv_heads * head_size, np.nan, np.float16)
    table = np.zeros((len(spans), workspace.table_pages), np.uint32)
    step, queries, expected = Step(), [], []
    for slot, (position, length) in enumerate(spans):
        end = position + length
        table[slot, : pages_for(end)] = [unused_pages.pop() for _ in range(pages_for(end))]
        step.spans.append(Span(slot, position, [0] * length, table[slot], 0))
        k, v = random.normal(size=(2, end, kv_heads, head_size)).astype(np.float16)
        for view, values in zip(cache_views(cache, workspace.config), (k, v), strict=True):
            view[table[slot, np.arange(end) // 16], :, np.arange(end) % 16] = values.reshape(end, kv_heads, -1, 8)
        q = random.normal(0, query_scale, (length, kv_heads, heads // kv_heads, head_size)).astype(np.float32)
        scores = np.einsum("thgd,khd->thgk", q.astype(float), k.astype(float))
        visible = np.arange(end) <= np.arange(position, end)[:, None, None, None]
        scores = np.where(visible, scores, -np.inf)
        weights = np.exp2(scores - scores.max(-1, keepdims=True))
        expected += list(np.einsum("thgk,khd->thgd", weights / weights.sum(-1, keepdims=True), v.astype(float)))
        queries += list(q)

    put(workspace, "queries", queries)
    put(workspace, "page_table", table, np.uint32)
    for poisoned in ("mixer_output", "partial_outputs", "partial_stats"):
        put(workspace, poisoned, np.full(workspace.buffers[poisoned].size // 4, np.nan))
    tiling, split_keys = plan_attention(workspace, step)
    upload_step(workspace, step, tiling.tile_tokens, tiling.splits, split_keys)
    attention = Attention(workspace, memory.upload(cache))
    memory.device.run(attention.commands(step.num_tokens, tiling))
    found = get(workspace, "mixer_output", *np.shape(expected))
    return np.max([relative_error(*pair) for pair in zip(found, expected, strict=True)]), tiling.splits
