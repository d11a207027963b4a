"""The configs for matrix cores on GPUs that the tests cannot run: their tiles, their buffers and their limits."""

import re
from dataclasses import replace
from types import SimpleNamespace

import pytest

from minicpm_runtime.formats import projector
from minicpm_runtime.formats.llama import HEAD_SIZES
from minicpm_runtime.worker.gpu import vision_workspace
from minicpm_runtime.worker.gpu.bert_graph import BertGraph
from minicpm_runtime.worker.gpu.device import Limits
from minicpm_runtime.worker.gpu.kernel_configs import MmaAttentionConfig, round_up
from minicpm_runtime.worker.gpu.matrix import FORMATS, Shard, shard_parameters
from minicpm_runtime.worker.gpu.privacy_filter_graph import PrivacyFilterGraph
from minicpm_runtime.worker.gpu.source import render
from minicpm_runtime.worker.gpu.tuning import Tuning, with_mma_attention, with_mma_linear
from minicpm_runtime.worker.gpu.webgpu.implementation import MatrixCores
from minicpm_runtime.worker.gpu.workspace import buffer_sizes, max_step_tokens
from standin.encoders import PUBLISHED_ENCODERS
from standin.model import CONFIGS, VISION_CONFIG

GPUS = {
    "Apple": Limits(1 << 31, 32 << 10, 256, MatrixCores(8, 32)),
    "AMD on Linux": Limits(1 << 31, 64 << 10, 1024, MatrixCores(16, 64, True)),
    "AMD on Windows": Limits(1 << 31, 32 << 10, 1024, MatrixCores(16, 64, True)),
    "NVIDIA": Limits(1 << 31, 48 << 10, 1024, MatrixCores(16, 32)),
    "WebGPU's least": Limits(matrix_cores=MatrixCores(8, 32)),
}
SMOLLM2 = [(576, 1536, 9, 3), (960, 2560, 15, 5), (2048, 8192, 32, 32)]
LANGUAGE_MODELS = [
    *CONFIGS.values(),
    VISION_CONFIG,
    *(replace(CONFIGS["1b"], hidden=h, ffn=f, heads=q, kv_heads=kv, head_size=64) for h, f, q, kv in SMOLLM2),
]
WORKGROUP_ARRAY = re.compile(r"^var<workgroup> \w+: array<vec4[uf], (.+)>;", re.MULTILINE)

pytestmark = pytest.mark.parametrize("limits", GPUS.values(), ids=GPUS)


def candidates(limits):
    lists = (with_mma_linear([None], 1 << n, quads, limits.matrix_cores) for n in range(15) for quads in (512, 3072))
    return {config for each in lists for config in each if config}


def products(limits):
    """Yields each matrix's candidates, its width, its most tokens, and the buffer sizes of its model."""
    tuning, every = Tuning(), candidates(limits)
    for model in LANGUAGE_MODELS:
        sizes, tokens = buffer_sizes(model, tuning, limits), max_step_tokens(model, tuning, limits)
        for width in {shape[-1] for shape in model.tensor_shapes().values() if len(shape) == 2 and shape[-1] > 4}:
            yield every, width, tokens, sizes
    tower = projector.PUBLISHED
    sizes, patches = vision_workspace._buffer_sizes(tower, limits), vision_workspace.batch_patches(tower, limits)
    yield every, vision_workspace.PATCH_WIDTH, patches, sizes
    for width in tower.hidden, tower.ffn:
        yield every, width, patches, sizes
        yield every, 4 * width, patches // 4, sizes
    memory = SimpleNamespace(device=SimpleNamespace(limits=limits))
    bert = BertGraph(memory, tuning, PUBLISHED_ENCODERS["all-minilm-l6-v2"])
    for width in bert.config.hidden, bert.config.ffn:
        yield every, width, bert.max_tokens, bert.buffer_sizes()
    detector = PrivacyFilterGraph(memory, tuning, config := PUBLISHED_ENCODERS["privacy-filter"])
    for width in config.hidden, config.heads * config.head_size:
        yield every, width, detector.max_tokens, detector.buffer_sizes()
    for width in config.hidden, config.ffn:
        yield {tuning.experts(limits.matrix_cores)}, width, detector._max_rows, detector.buffer_sizes()


def test_tiles_are_whole_and_stay_within_the_buffers(limits):
    fragment = limits.matrix_cores.fragment
    for configs, width, tokens, sizes in products(limits):
        assert max(sizes.values()) <= limits.buffer_bytes
        for config in (each.fitted(width, limits) for each in configs):
            padded = config.padded_width(width)
            assert padded % config.depth == config.depth % (config.split_k * fragment) == 0, config
            assert config.tile_tokens % (config.token_subgroups * fragment) == config.tile_rows % fragment == 0, config
            assert 2 * round_up(tokens, config.tile_tokens) * padded <= sizes["activations"], (config, width)
            assert 4 * tokens <= sizes["activation_scales"]


@pytest.fixture(scope="module")
def tint():
    dawn = pytest.importorskip("minicpm_runtime.worker.gpu.webgpu.dawn").Dawn()
    [null] = [adapter for adapter in dawn.adapters() if adapter.info["backend_type"] == "Null"]
    return dawn.request_device(null, [], Limits().required(), bounds_checks=True)


def check_with_tint(tint, limits, kernel, parameters):
    """Has the compiler check the kernel, and work out its threads and workgroup memory from its own source."""
    code = render(kernel, {"SLOTS": 32, **parameters}).code
    words = " + ".join(WORKGROUP_ARRAY.findall(code))
    other_bytes = 16 * (code.count("\nvar<workgroup>") - len(WORKGROUP_ARRAY.findall(code)))
    code += f"const_assert 16u * ({words}) + {other_bytes}u <= {limits.workgroup_bytes}u;"
    tint.create_shader_module(code=f"{code} const_assert THREADS <= {limits.workgroup_threads}u;")


def test_every_gemm_fits_the_limits(tint, limits):
    widths = {config.fitted(width, limits): width for configs, width, _, _ in products(limits) for config in configs}
    for config, width in widths.items():
        weights = shard_parameters([Shard(0, 256, width, FORMATS["F16"], None)])
        layer = {"PADDED_WIDTH": config.padded_width(width), "ALL_QUADS": 256, "epilogue": "residual"}
        check_with_tint(tint, limits, "gemm_mma", weights | layer | config.parameters())


def test_every_attention_fits_the_limits(tint, limits):
    cores = limits.matrix_cores
    wanted = {way.config for way in with_mma_attention([None], "prefill", 64, 4096, cores) if way}
    sizes = *HEAD_SIZES, projector.PUBLISHED.head_size
    fitted = {config.fitted(size, limits) for config in wanted for size in sizes}
    on_cores = [config for config in fitted if isinstance(config, MmaAttentionConfig)]
    assert on_cores
    for config in on_cores:
        assert config.keys % (cores.fragment * config.column_subgroups) == 0
        assert config.keys % (8 * cores.subgroup_size // cores.fragment) == 0  # whole octets for each thread of a row
        shape = {"HEADS": 2, "HEAD_QUADS": config.padded_head_size // 4, "PATCHES_PER_TOKEN": 1}
        check_with_tint(tint, limits, "attention_vision_mma", shape | config.parameters())
