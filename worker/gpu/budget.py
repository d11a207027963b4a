"""Whether a model fits an adapter, and how much cache is left over, from the file's header alone."""

from dataclasses import dataclass, replace

from minicpm_runtime.errors import DeviceError
from minicpm_runtime.worker.files.gguf_file import GgufFile
from minicpm_runtime.worker.files.llama import LlamaConfig
from minicpm_runtime.worker.gpu.device import Limits
from minicpm_runtime.worker.gpu.llama import layer_page_bytes, matrix_rows, weight_bytes
from minicpm_runtime.worker.gpu.matrix import PIECE_ALIGNMENT
from minicpm_runtime.worker.gpu.tuning import Tuning
from minicpm_runtime.worker.gpu.workspace import buffer_sizes
from minicpm_runtime.worker.options import AdapterInfo, EngineOptions
from minicpm_runtime.worker.step import PAGE_TOKENS, pages_for

ASSUMED_BYTES = 4 << 30  # where neither the user nor the system says
SYSTEM_SHARE = 0.9  # the rest is for the display and the driver
LEAST_WINDOW = 512
LONGEST_WINDOW = 1 << 20


@dataclass(frozen=True)
class Budget:
    config: LlamaConfig  # its context is the window that fits
    total_bytes: int
    weight_bytes: int
    cache_pages: int


def make_budget(file: GgufFile, options: EngineOptions, adapter: AdapterInfo, limits: Limits, tuning: Tuning) -> Budget:
    config = LlamaConfig.from_gguf(file)
    config = replace(config, context=min(config.context, options.max_context or config.context, LONGEST_WINDOW))
    if options.gpu_memory_mb:
        total = options.gpu_memory_mb << 20
    else:
        total = int(adapter.memory_bytes * SYSTEM_SHARE) if adapter.memory_bytes else ASSUMED_BYTES

    weights = weight_bytes(file, config)
    working = buffer_sizes(config, tuning, limits).values()
    fixed = weights + sum(working) + 4 * config.hidden * (2 * config.layers + 2)
    page_bytes = layer_page_bytes(config) * (config.layers + 1)  # a layer's cache exists twice while it grows
    least_pages = pages_for(min(LEAST_WINDOW, config.context))
    if (needed := fixed + least_pages * page_bytes) > total:
        raise DeviceError(
            f"{file.path.name} needs {-(-needed >> 20):,} MB of GPU memory, and {total >> 20:,} MB is available on "
            f"{adapter.name}. Choose a smaller model or quantisation, or, if the GPU has more, say so with "
            "[runtime] gpu_memory_mb."
        )

    stripes = (rows.gpu_bytes // rows.quads for parts in matrix_rows(file, config).values() for rows in parts)
    largest = max(*working, PIECE_ALIGNMENT * max(stripes), least_pages * layer_page_bytes(config))
    if largest > limits.buffer_bytes:
        raise DeviceError(
            f"{file.path.name} needs a GPU buffer of {largest:,} bytes, and {adapter.name} allows "
            f"{limits.buffer_bytes:,}. Choose a smaller model or another adapter."
        )

    pages = min((total - fixed) // page_bytes, limits.buffer_bytes // layer_page_bytes(config))
    return Budget(replace(config, context=min(config.context, pages * PAGE_TOKENS)), total, weights, pages)
