"""The repack, norm_quantize, mat-vec, GEMM and embed kernels against float64."""

import numpy as np
import pytest

from minicpm_runtime.core.conversation import Sampling
from minicpm_runtime.worker.gpu.decoder import rope_table
from minicpm_runtime.worker.gpu.kernel_configs import GemmConfig, MatvecConfig
from minicpm_runtime.worker.gpu.linear import Linear
from minicpm_runtime.worker.gpu.matrix import FORMATS, Uploader, interleaved, shard_buffers, shard_parameters, stacked
from minicpm_runtime.worker.gpu.tuning import f32_linear_candidates, int8_linear_candidates
from minicpm_runtime.worker.step import LAST_SAMPLED, SamplingParams, Span, Step
from support.engines import relative_error
from support.operations import cache_views, get, normal, prompt, put, random_rows, rms_norm, upload_step, workspace_for

QUANTISED = [name for name, format in FORMATS.items() if format.quantised]
ROW_PER_THREAD = MatvecConfig(arithmetic="f32", tokens=1, quads=1, teams=16, lanes=1, unroll=1)
F32_CONFIGS = [
    ROW_PER_THREAD,
    MatvecConfig(arithmetic="f32", tokens=2, quads=2, teams=2, lanes=48, unroll=2),
    GemmConfig(arithmetic="f32", tokens=2, quads=2, row_threads=4, token_threads=8, stage_blocks=2),
]
INT8_CONFIGS = [
    MatvecConfig(arithmetic="int8_inline", tokens=1, quads=1, teams=1, lanes=96, unroll=1),
    MatvecConfig(arithmetic="int8_block", tokens=2, quads=1, teams=2, lanes=8, unroll=1),
    GemmConfig(arithmetic="int8_block", tokens=2, quads=1, row_threads=8, token_threads=4, stage_blocks=2),
]
CASES = [(type, launch) for type in FORMATS for launch in F32_CONFIGS[:1]]
CASES += [(type, launch) for type in ("F16", "Q6_K") for launch in F32_CONFIGS[1:]]
CASES += [(type, launch) for type in QUANTISED for launch in INT8_CONFIGS]


def as_the_kernel_sees(x, launch, type="Q4_K"):
    """Integer arithmetic rounds its inputs, so the reference does too: the comparison can then be as tight."""
    if launch.arithmetic == "f32":
        return x
    groups = x.reshape(-1, 8 if launch.arithmetic == "int8_inline" else 16 if type == "Q8_0" else 32)
    unit = np.abs(groups).max(-1, keepdims=True) / 127
    return (np.round(groups / unit) * unit).reshape(x.shape)


@pytest.mark.parametrize(("type", "launch"), CASES, ids=str)
def test_a_linear_layer_is_added_to_the_residual(memory, type, launch):
    check_linear(memory, type, launch, 19, 768 if type.endswith("_K") else 672)


def candidates(listing):
    lists = (listing(1 << power, quads) for power in range(12) for quads in (512, 3072))
    return list(dict.fromkeys(launch for shapes in lists for launch in shapes))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("type", "launch"),
    [("F16", launch) for launch in candidates(f32_linear_candidates)]
    + [(type, launch) for type in ("Q4_K", "Q6_K", "Q8_0") for launch in candidates(int8_linear_candidates)],
    ids=str,
)
def test_every_config_that_the_tuner_may_pick(roomy_memory, type, launch):
    check_linear(roomy_memory, type, launch, 71, 6144)


def check_linear(memory, type, launch, tokens, width):
    random, count = np.random.default_rng(0), 148
    workspace = workspace_for(memory, hidden=count, ffn=width)
    rows, weights = random_rows(random, type, count, width)
    x, before = normal(random, tokens, width), normal(random, tokens + 1, count)
    put(workspace, "ffn_hidden", x)
    put(workspace, "residual", before)
    upload_step(workspace, prompt(tokens))
    linear = Linear(workspace, Uploader(memory).matrix([rows]), "ffn_hidden", "residual")
    memory.device.run(linear.commands(tokens, launch))
    added = get(workspace, "residual", tokens + 1, count) - before
    assert relative_error(added[:tokens], as_the_kernel_sees(x, launch, type) @ weights.T) < 2e-4
    assert not added[tokens].any()


@pytest.mark.parametrize("launch", F32_CONFIGS + INT8_CONFIGS, ids=str)
def test_norm_and_gate_hold_with_values_past_f16(memory, launch):
    random = np.random.default_rng(1)
    tokens, hidden, ffn = 5, 256, 96
    workspace = workspace_for(memory, hidden=hidden, ffn=ffn)
    (gate_rows, gate), (up_rows, up) = (random_rows(random, "Q4_K", ffn, hidden) for _ in "gu")
    x, norm = normal(random, tokens, hidden), 2000 * normal(random, hidden)
    x[0, 7] = 4000
    put(workspace, "residual", x)
    upload_step(workspace, prompt(tokens))
    matrix = Uploader(memory).matrix([interleaved(gate_rows, up_rows)])
    linear = Linear(workspace, matrix, "residual", "swiglu", memory.upload(norm.astype(np.float32)))
    memory.device.run(linear.commands(tokens, launch))
    normed = as_the_kernel_sees(rms_norm(x, norm, 1e-6), launch)
    gates = normed @ gate.T
    expected = gates * np.exp(-np.logaddexp(0, -gates)) * (normed @ up.T)
    assert gates.min() < -200
    assert np.abs(expected).max() > 80_000
    for found_row, expected_row in zip(get(workspace, "ffn_hidden", tokens, ffn), expected, strict=True):
        assert relative_error(found_row, expected_row) < 2e-4


def test_gate_and_up_may_differ_in_type():
    random = np.random.default_rng(2)
    (gate_rows, gate), (up_rows, up) = (random_rows(random, type, 8, 256) for type in ("Q4_K", "F16"))
    joined = interleaved(gate_rows, up_rows).read(4, 8).view(np.float32)
    np.testing.assert_array_equal(joined, np.stack([gate, up], 1).reshape(16, -1)[4:12])


@pytest.mark.parametrize("launch", INT8_CONFIGS, ids=str)
def test_quantizing_does_not_hide_a_nan(memory, launch):
    random = np.random.default_rng(3)
    workspace = workspace_for(memory, hidden=148, ffn=768)
    x = normal(random, 2, 768)
    x[1, 300] = np.nan
    put(workspace, "ffn_hidden", x)
    upload_step(workspace, prompt(2))
    linear = Linear(
        workspace, Uploader(memory).matrix([random_rows(random, "Q4_K", 148, 768)[0]]), "ffn_hidden", "residual"
    )
    memory.device.run(linear.commands(2, launch))
    assert np.isnan(get(workspace, "residual", 2, 148)).any(axis=1).tolist() == [False, True]


@pytest.mark.parametrize("launch", [F32_CONFIGS[1], INT8_CONFIGS[2]], ids=str)
def test_embedding_and_rope_fill_the_queries_and_the_cache(memory, launch):
    random = np.random.default_rng(4)
    workspace = workspace_for(memory, heads=6, kv_heads=2, head_size=32, vocab=301, context_window=131_072)
    config, uploader = workspace.config, Uploader(memory)
    table_rows, table = random_rows(random, "Q5_K", 301, 256)
    parts, weights = zip(
        *(random_rows(random, *each, 256) for each in (("Q4_K", 192), ("Q8_0", 64), ("Q6_K", 64))), strict=True
    )
    ids, positions = [300, 7, 2, 123, 45], [0, 1, 131_055, 131_056, 131_057]
    pages = {0: 2, 8190: 0, 8191: 3}
    upload_step(workspace, Step([Span(0, 0, ids[:2], pages, 0), Span(3, 131_055, [LAST_SAMPLED, *ids[3:]], pages, 0)]))
    put(workspace, "last_sampled", [9, 9, 9, ids[2]], np.uint32)
    shards = uploader.matrix([table_rows]).shards
    buffers = shard_buffers(shards) | {"frequencies": memory.upload(rope_table(config))}
    embed = workspace.bind("embed", buffers, **shard_parameters(shards), THREADS=16)
    cache, norm = memory.allocate(4 * 16 * 256), normal(random, 256)
    matrix = uploader.matrix(stacked(*parts))
    linear = Linear(
        workspace, matrix, "residual", "rope_kv", memory.upload(norm.astype(np.float32)), {"kv_cache": cache}
    )
    memory.device.run([embed.command(5), *linear.commands(5, launch)])

    np.testing.assert_allclose(get(workspace, "residual", 5, 256), table[ids], atol=1e-7)
    x = as_the_kernel_sees(rms_norm(table[ids], norm, 1e-6), launch)
    q, k, v = ((x @ each.T).reshape(5, -1, 32) for each in weights)
    turn = np.exp(1j * np.outer(positions, 5e6 ** -(np.arange(16) / 16)))[:, None]
    q, k = ((each.view(complex) * turn).view(float) for each in (q, k))
    assert relative_error(get(workspace, "queries", 5, 6, 32), q * np.log2(np.e) / np.sqrt(32)) < 5e-4
    for view, expected in zip(cache_views(np.frombuffer(memory.read(cache), np.float16), config), (k, v), strict=True):
        found = np.array([view[pages[at // 16], :, at % 16].reshape(2, 32) for at in positions])
        assert relative_error(found, expected) < 1e-3
        assert np.count_nonzero(view) == np.count_nonzero(found)


@pytest.mark.parametrize("quads", [65_535, 65_536, 200_001])
def test_more_rows_than_one_dispatch_has_workgroups(memory, quads):
    random = np.random.default_rng(5)
    count = 4 * quads - 1
    workspace = workspace_for(memory, hidden=32)
    rows, weights = random_rows(random, "Q8_0", count, 32)
    x = normal(random, 3, 32)
    put(workspace, "residual", x)
    upload_step(workspace, Step([Span(0, 0, [0, 0, 0], [0], 0, SamplingParams(Sampling(), 0))]))
    logits = memory.upload(np.full(4 * quads + 8, 7, np.float32))
    linear = Linear(workspace, Uploader(memory).matrix([rows]), "residual", "logits", buffers={"logits": logits})
    commands = linear.commands(1, MatvecConfig(arithmetic="f32", tokens=1, quads=1, teams=1, lanes=1, unroll=1))
    memory.device.run(commands)
    found = np.frombuffer(memory.read(logits), np.float32)
    assert sum(command[3] for command in commands) == quads
    assert relative_error(found[:count], weights @ x[2]) < 1e-5
    assert (found[4 * quads :] == 7).all()
