"""The kernels for matrix cores, against float64 and transformers. They need Dawn, and a driver that offers matrices."""

from dataclasses import replace

import numpy as np
import pytest

from minicpm_runtime.core.conversation import Sampling
from minicpm_runtime.worker.gpu.device import Limits
from minicpm_runtime.worker.gpu.kernel_configs import MmaAttentionConfig, MmaGemmConfig
from minicpm_runtime.worker.gpu.linear import Linear
from minicpm_runtime.worker.gpu.matrix import FORMATS, Uploader, interleaved, stacked
from minicpm_runtime.worker.gpu.tuning import Tuning, with_mma_attention, with_mma_linear
from minicpm_runtime.worker.step import SamplingParams, Span, Step
from support.divergence import GemmTuning, reference_logits
from support.engines import loaded, logits_along, relative_error
from support.operations import (
    attend,
    fixed_attention,
    get,
    normal,
    prompt,
    put,
    random_rows,
    rms_norm,
    upload_step,
    workspace_for,
)
from support.standins import reference_model

F16_ERROR = 1e-3  # of a product whose operands are both rounded to f16
BY_TOKENS = {"tile_tokens": 32, "tile_rows": 16, "depth": 16, "token_subgroups": 2}
BY_DEPTH = {"tile_tokens": 16, "tile_rows": 16, "depth": 64, "split_k": 4}


@pytest.fixture
def gpu_only(matrix_adapter):
    if matrix_adapter.info.software:
        pytest.skip("a software driver takes minutes to compile each large tile")


def gemm(memory, fields):
    return MmaGemmConfig(cores=memory.device.limits.matrix_cores, **fields)


def linear_error(memory, config, types, tokens, width, x=None):
    """The worst token's error. Rows and tokens fill no whole tile, and what lies beyond them must stay as it was."""
    random, count = np.random.default_rng(0), 36 * len(types)
    workspace = workspace_for(memory, Tuning(), hidden=count, ffn=width)
    parts, weights = zip(*(random_rows(random, type, 36, width) for type in types), strict=True)
    x = normal(random, tokens, width) if x is None else x
    put(workspace, "ffn_hidden", x)
    put(workspace, "residual", [[0] * count] * tokens + [[7] * count])
    put(workspace, "activations", np.full(workspace.buffers["activations"].size // 2, np.nan), np.float16)
    upload_step(workspace, prompt(tokens))
    linear = Linear(workspace, Uploader(memory).matrix(stacked(*parts)), "ffn_hidden", "residual")
    memory.device.run(linear.commands(tokens, config))
    *found, beyond = get(workspace, "residual", tokens + 1, count)
    assert (beyond == 7).all()
    return np.max([relative_error(*pair) for pair in zip(found, x @ np.concatenate(weights).T, strict=True)])


@pytest.mark.parametrize("type", FORMATS)
def test_every_weight_type(mma_memory, type):
    width = {"F32": 200, "F16": 200, "Q8_0": 224}.get(type, 512)  # the first three are padded
    assert linear_error(mma_memory, gemm(mma_memory, BY_TOKENS), [type], 37, width) < F16_ERROR


def test_split_k_over_three_shards(mma_memory):
    assert linear_error(mma_memory, gemm(mma_memory, BY_DEPTH), ["Q4_K", "F16", "Q6_K"], 19, 768) < F16_ERROR


def test_rows_far_outside_the_range_of_f16(mma_memory):
    x = normal(np.random.default_rng(1), 4, 512) * np.array([[1e9], [1e-9], [1], [1]])
    x[2, 5] = 3e5
    assert linear_error(mma_memory, gemm(mma_memory, BY_TOKENS), ["Q4_K"], 4, 512, x) < F16_ERROR


def test_a_nan_is_not_hidden(mma_memory):
    x = np.ones((1, 512))
    x[0, 300] = np.nan
    assert np.isnan(linear_error(mma_memory, gemm(mma_memory, BY_TOKENS), ["Q4_K"], 1, 512, x))


def test_norm_and_swiglu(mma_memory):
    random, (tokens, hidden, ffn) = np.random.default_rng(2), (5, 256, 24)
    workspace = workspace_for(mma_memory, hidden=hidden, ffn=ffn)
    (gate_rows, gate), (up_rows, up) = (random_rows(random, "Q4_K", ffn, hidden) for _ in "gu")
    x, norm = normal(random, tokens, hidden), 20_000 * normal(random, hidden)
    x[0, 7] = 4000
    put(workspace, "residual", x)
    upload_step(workspace, prompt(tokens))
    matrix = Uploader(mma_memory).matrix([interleaved(gate_rows, up_rows)])
    linear = Linear(workspace, matrix, "residual", "swiglu", mma_memory.upload(norm.astype(np.float32)))
    mma_memory.device.run(linear.commands(tokens, gemm(mma_memory, BY_DEPTH)))
    normed = rms_norm(x, norm, 1e-6)
    gates = normed @ gate.T
    assert np.abs(normed).max() > np.finfo(np.float16).max
    expected = gates * np.exp(-np.logaddexp(0, -gates)) * (normed @ up.T)
    assert relative_error(get(workspace, "ffn_hidden", tokens, ffn), expected) < 3 * F16_ERROR


def test_logits_are_of_the_sampled_tokens(mma_memory):
    random, sampled = np.random.default_rng(3), SamplingParams(Sampling(), 0)
    workspace = workspace_for(mma_memory, hidden=64)
    rows, weights = random_rows(random, "Q8_0", 40, 64)
    x = normal(random, 5, 64)
    put(workspace, "residual", x)
    upload_step(workspace, Step([Span(0, 0, [0] * 3, [0], 0, sampled), Span(1, 0, [0] * 2, [1], 0, sampled)]))
    linear = Linear(workspace, Uploader(mma_memory).matrix([rows]), "residual", "logits")
    mma_memory.device.run(linear.commands(2, gemm(mma_memory, BY_DEPTH)))
    assert relative_error(get(workspace, "logits", 2, 40), x[[2, 4]] @ weights.T) < F16_ERROR


@pytest.mark.parametrize(
    ("subgroups", "workgroups", "sizes", "spans", "query_scale"),
    [
        ((1, 2), 1, (9, 3, 32), [(0, 37), (150, 3)], 0.2),
        ((1, 2), 200, (9, 3, 32), [(191, 9), (0, 1), (62, 4)], 0.2),
        # Scores that keep outgrowing the reference by more than f16 holds, so that the output is rescaled.
        ((1, 2), 1, (9, 3, 32), [(300, 5)], 4),
    ],
)
def test_attention(mma_memory, subgroups, workgroups, sizes, spans, query_scale):
    cores = mma_memory.device.limits.matrix_cores
    config = MmaAttentionConfig(cores=cores, row_subgroups=subgroups[0], column_subgroups=subgroups[1])
    error, splits = attend(mma_memory, fixed_attention(config, workgroups), *sizes, spans, query_scale)
    assert error < F16_ERROR * max(1, query_scale)
    assert (splits > 1) == (workgroups > 1)


def test_attention_within_each_view_of_an_image(mma_memory):
    limits, sizes, (heads, head_size) = mma_memory.device.limits, [44, 8], (2, 20)  # heads are padded to 32
    qkv = normal(np.random.default_rng(4), sum(sizes), 3, heads, head_size)
    config = MmaAttentionConfig(cores=limits.matrix_cores, row_subgroups=1, column_subgroups=2).fitted(
        head_size, limits
    )
    shape = {"HEADS": heads, "HEAD_QUADS": head_size // 4, "PATCHES_PER_TOKEN": 1}
    buffers = {
        "views": mma_memory.upload(np.array([[0, sizes[0]], sizes], np.uint32)),
        "input": mma_memory.upload(qkv.astype(np.float32)),
        "output": mma_memory.allocate(qkv[:, 0].size * 4),
    }
    kernel = mma_memory.device.kernel("attention_vision_mma", **shape, **config.parameters()).bind(buffers)
    mma_memory.device.run([kernel.command(-(-sizes[0] // config.workgroup_rows), heads, len(sizes))])
    found = np.frombuffer(mma_memory.read(buffers["output"]), np.float32).reshape(-1, heads, head_size)
    for view in np.split(np.arange(sum(sizes)), sizes[:1]):
        q, k, v = qkv[view].swapaxes(0, 1)
        weights = np.exp(np.einsum("thd,khd->thk", q, k) / np.sqrt(head_size))
        expected = np.einsum("thk,khd->thd", weights / weights.sum(-1, keepdims=True), v)
        assert relative_error(found[view], expected) < F16_ERROR


@pytest.mark.slow
def test_a_whole_model_matches_transformers(matrix_adapter, tiny):
    tokens = np.random.default_rng(0).integers(300, 1000, 45).tolist()
    expected = reference_logits(reference_model(tiny), tokens)[[39, 44]]
    with loaded(tiny, tuning=GemmTuning()) as engine:
        assert engine.adapter.webgpu == "dawn"
        assert relative_error(logits_along(engine, tokens, [40, 5]), expected) < 3e-3


@pytest.mark.slow
def test_configs_shrink_to_the_default_limits(gpu_only, tiny, matrix_adapter):
    tokens = np.random.default_rng(0).integers(300, 1000, 70).tolist()
    limits = replace(Limits(), matrix_cores=matrix_adapter.matrix_cores)
    with loaded(tiny, tuning=Tuning(), limits=limits) as engine:
        assert (
            relative_error(logits_along(engine, tokens, [70]), reference_logits(reference_model(tiny), tokens)[-1:])
            < 0.03
        )


@pytest.mark.slow
@pytest.mark.parametrize("type", ["F16", "Q4_K", "Q6_K", "Q8_0"])
def test_every_gemm_that_the_tuner_may_pick(gpu_only, mma_memory, type):
    cores = mma_memory.device.limits.matrix_cores
    lists = (with_mma_linear([None], 1 << power, quads, cores) for power in range(12) for quads in (512, 3072))
    for config in {config for each in lists for config in each if config}:
        assert linear_error(mma_memory, config, [type], 271, 1536) < F16_ERROR, config


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(16, 2, 128), (8, 1, 64), (8, 1, 256)], ids=str)
def test_every_attention_that_the_tuner_may_pick(gpu_only, mma_memory, sizes):
    cores = mma_memory.device.limits.matrix_cores
    lists = (with_mma_attention([None], kind, 64, 4096, cores) for kind in ("prefill", "decode"))
    for way in {way for each in lists for way in each if way}:
        tuning = fixed_attention(way.config, way.workgroups)
        assert attend(mma_memory, tuning, *sizes, [(0, 1), (1201, 37), (62, 4)])[0] < 2 * F16_ERROR, way
