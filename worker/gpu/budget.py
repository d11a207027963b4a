"""Whether a model fits an adapter, and how much cache is left over, from the file's header alone."""

from dataclasses import dataclass, replace

from minicpm_runtime.core.engine_options import AdapterInfo, EngineOptions
from minicpm_runtime.core.errors import DeviceError
from minicpm_runtime.formats.architectures import read_config
from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.formats.llama import LlamaConfig, is_matrix
from minicpm_runtime.worker.gpu.decoder import layer_kinds, matrix_rows
from minicpm_runtime.worker.gpu.device import Limits
from minicpm_runtime.worker.gpu.llama import AttentionLayer
from minicpm_runtime.worker.gpu.matrix import SHARD_ALIGNMENT
from minicpm_runtime.worker.gpu.tuning import Tuning
from minicpm_runtime.worker.gpu.workspace import buffer_sizes
from minicpm_runtime.worker.state_trail import CELLS_PER_SEQUENCE
from minicpm_runtime.worker.step import PAGE_TOKENS, SLOTS, pages_for

ASSUMED_BYTES = 4 << 30  # where neither the user nor the system says
SYSTEM_SHARE = 0.9  # the rest is for the display and the driver
LEAST_WINDOW = 512
LONGEST_WINDOW = 1 << 20
LEAST_CELLS = CELLS_PER_SEQUENCE + 3  # one sequence, and the snapshots of its prompt
STATE_SHARE = 0.5  # of what is left for caches


@dataclass(frozen=True)
class Budget:
    config: LlamaConfig  # its context is the window that fits
    total_bytes: int
    weight_bytes: int
    cache_pages: int
    transient_pages: int  # among those, and beyond the window
    state_cells: int  # 0 unless the model is recurrent


def make_budget(
    file: GgufFile,
    options: EngineOptions,
    adapter: AdapterInfo,
    limits: Limits,
    tuning: Tuning,
    reserved_bytes: int = 0,
) -> Budget:
    config = read_config(file)
    config = replace(config, context=min(config.context, options.max_context or config.context, LONGEST_WINDOW))
    if options.gpu_memory_mb:
        total = options.gpu_memory_mb << 20
    else:
        total = int(adapter.memory_bytes * SYSTEM_SHARE) if adapter.memory_bytes else ASSUMED_BYTES

    matrices = [rows for group in matrix_rows(file, config) for parts in group.values() for rows in parts]
    weights = sum(rows.gpu_bytes for rows in matrices)
    vectors = sum(tensor.size for tensor in file.tensors.values() if not is_matrix(tensor.name, tensor.shape))
    working = buffer_sizes(config, tuning, limits).values()
    fixed = reserved_bytes + weights + vectors + sum(working) + 4 * config.hidden
    # A layer's cache exists twice while it grows.
    layer_page_bytes = AttentionLayer.unit_bytes(config)
    page_bytes = layer_page_bytes * (config.attention_layers + 1)
    layer_cells = [kind.unit_bytes(config) for kind in layer_kinds(config) if kind.recurrent]
    layer_cell_bytes = max(layer_cells, default=0)
    cell_bytes = sum(layer_cells) + layer_cell_bytes
    transient_pages = pages_for(options.transient_tokens)
    least_pages = pages_for(min(LEAST_WINDOW, config.context)) + transient_pages
    if (needed := fixed + least_pages * page_bytes + LEAST_CELLS * cell_bytes) > total:
        reserve = -(-transient_pages * page_bytes >> 20)
        advice = f" Ratings need {reserve:,} MB, or less with a lower classifier_view_chars." if reserve else ""
        raise DeviceError(
            f"{file.path.name} needs {-(-needed >> 20):,} MB of GPU memory, and {total >> 20:,} MB is available on "
            f"{adapter.name}. Choose a smaller model or quantisation, or, if the GPU has more, say so with "
            f"[runtime] gpu_memory_mb.{advice}"
        )

    quad_sizes = (rows.gpu_bytes // rows.quads for rows in matrices)
    largest = max(
        *working, SHARD_ALIGNMENT * max(quad_sizes), least_pages * layer_page_bytes, LEAST_CELLS * layer_cell_bytes
    )
    if largest > limits.buffer_bytes:
        raise DeviceError(
            f"{file.path.name} needs a GPU buffer of {largest:,} bytes, and {adapter.name} allows "
            f"{limits.buffer_bytes:,}. Choose a smaller model or another adapter."
        )

    cells = 0
    if cell_bytes:
        affordable = LEAST_CELLS + int((total - needed) * STATE_SHARE) // cell_bytes
        cells = min(affordable, limits.buffer_bytes // layer_cell_bytes, (SLOTS + 1) * CELLS_PER_SEQUENCE)
    pages = min((total - fixed - cells * cell_bytes) // page_bytes, limits.buffer_bytes // layer_page_bytes)
    window = min(config.context, (pages - transient_pages) * PAGE_TOKENS)
    return Budget(replace(config, context=window), total, weights, pages, transient_pages, cells)
