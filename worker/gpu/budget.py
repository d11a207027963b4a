"""Divides the GPU memory budget among weights, activations and caches, from a model's header alone."""

from dataclasses import dataclass, replace

from minicpm_runtime.core.engine_options import AdapterInfo, EngineOptions
from minicpm_runtime.core.errors import DeviceError
from minicpm_runtime.formats.architectures import read_config
from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.formats.llama import LlamaConfig, is_matrix
from minicpm_runtime.worker.gpu.decoder import matrix_rows, rope_table
from minicpm_runtime.worker.gpu.device import Limits
from minicpm_runtime.worker.gpu.layer import cache_unit_bytes
from minicpm_runtime.worker.gpu.matrix import SHARD_ALIGNMENT
from minicpm_runtime.worker.gpu.submission_queue import readback_count
from minicpm_runtime.worker.gpu.tuning import Tuning
from minicpm_runtime.worker.gpu.workspace import buffer_sizes
from minicpm_runtime.worker.state_checkpoints import STATE_SLOTS_PER_SEQUENCE
from minicpm_runtime.worker.step import PAGE_TOKENS, SLOTS, pages_for

MIN_WINDOW = 512
MAX_WINDOW = 1 << 20
MIN_STATE_SLOTS = STATE_SLOTS_PER_SEQUENCE + 3  # one sequence, and the cached checkpoints of its prompt
STATE_SHARE = 0.5  # the state slots' share of what is left for caches
STAGING_HEADER_BYTES = 8


@dataclass(frozen=True)
class Budget:
    """How a model will use its GPU memory."""

    config: LlamaConfig  # with the context window that fits
    total_bytes: int
    weight_bytes: int
    cache_pages: int
    scratch_pages: int  # among the cache pages, and beyond the window
    state_slots: int  # 0 unless the model is recurrent


def make_budget(
    file: GgufFile,
    options: EngineOptions,
    adapter: AdapterInfo,
    limits: Limits,
    tuning: Tuning,
    reserved_bytes: int = 0,
) -> Budget:
    """Returns the largest caches that fit beside the model and `reserved_bytes`. Raises if even the least do not."""
    config = read_config(file)
    wanted_window = min(config.context_window, options.max_context or config.context_window, MAX_WINDOW)
    config = replace(config, context_window=wanted_window)
    total = options.gpu_memory_mb << 20 if options.gpu_memory_mb else adapter.default_budget_bytes

    matrices = [rows for group in matrix_rows(file, config) for parts in group.values() for rows in parts]
    weights = sum(rows.gpu_bytes for rows in matrices)
    vectors = sum(tensor.size for tensor in file.tensors.values() if not is_matrix(tensor.name, tensor.shape))
    working = buffer_sizes(config, tuning, limits)
    readbacks = readback_count(tuning.steps_in_flight) * working["sampled_tokens"]
    fixed = reserved_bytes + weights + vectors + rope_table(config).nbytes + sum(working.values()) + readbacks

    layer_page_bytes, page_bytes = _cache_unit_bytes(config, recurrent=False)
    layer_state_bytes, state_bytes = _cache_unit_bytes(config, recurrent=True)
    scratch_pages = pages_for(options.scratch_tokens)
    min_pages = pages_for(min(MIN_WINDOW, config.context_window)) + scratch_pages
    # While the weights load, their staging buffer borrows half of the caches' memory, and must hold a quad of rows.
    staging = 2 * (4 * max(rows.row_bytes for rows in matrices) + STAGING_HEADER_BYTES)
    if (needed := fixed + max(min_pages * page_bytes + MIN_STATE_SLOTS * state_bytes, staging)) > total:
        reserve = -(-scratch_pages * page_bytes >> 20)
        advice = f" Ratings need {reserve:,} MB, or less with a lower classifier_view_chars." if reserve else ""
        raise DeviceError(
            f"{file.path.name} needs {-(-needed >> 20):,} MB of GPU memory, and {total >> 20:,} MB is available on "
            f"{adapter.name}. Choose a smaller model or quantisation, or, if the GPU has more, say so with "
            f"[runtime] gpu_memory_mb.{advice}"
        )

    quad_sizes = (rows.gpu_bytes // rows.quads for rows in matrices)
    largest = max(
        *working.values(),
        SHARD_ALIGNMENT * max(quad_sizes),
        min_pages * layer_page_bytes,
        MIN_STATE_SLOTS * layer_state_bytes,
    )
    if largest > limits.buffer_bytes:
        raise DeviceError(
            f"{file.path.name} needs a GPU buffer of {largest:,} bytes, and {adapter.name} allows "
            f"{limits.buffer_bytes:,}. Choose a smaller model or another adapter."
        )

    state_slots = 0
    if state_bytes:
        affordable = MIN_STATE_SLOTS + int((total - needed) * STATE_SHARE) // state_bytes
        state_slots = min(affordable, limits.buffer_bytes // layer_state_bytes, (SLOTS + 1) * STATE_SLOTS_PER_SEQUENCE)
    pages = min((total - fixed - state_slots * state_bytes) // page_bytes, limits.buffer_bytes // layer_page_bytes)
    window = min(config.context_window, (pages - scratch_pages) * PAGE_TOKENS)
    return Budget(replace(config, context_window=window), total, weights, pages, scratch_pages, state_slots)


def _cache_unit_bytes(config: LlamaConfig, recurrent: bool) -> tuple[int, int]:
    """Returns the bytes of a KV page, or a state slot, in the largest layer and in the whole model.

    The whole counts one layer twice, since each layer's old and new buffers exist together while it grows.
    """
    sizes = [cache_unit_bytes(spec) for spec in config.layer_specs if spec.recurrent == recurrent]
    largest = max(sizes, default=0)
    return largest, sum(sizes) + largest
