"""The attention and merge kernels against float64."""

import numpy as np
import pytest

from minicpm_runtime.worker.gpu.attention import Attention, plan_attention
from minicpm_runtime.worker.gpu.kernel_configs import (
    DecodeAttentionConfig,
    PagedAttentionConfig,
    PrefillAttentionConfig,
)
from minicpm_runtime.worker.gpu.tuning import AttentionCandidate, SoftwareTuning, Tuning, attention_candidates
from minicpm_runtime.worker.step import Span, Step, pages_for
from support.engines import relative_error
from support.operations import cache_views, get, put, upload_step, workspace_for


def fixed(shape, workgroups):
    tuning = SoftwareTuning()
    tuning.attention = lambda *_: AttentionCandidate(shape, workgroups)
    return tuning


def attend(memory, tuning, heads, kv_heads, head_size, spans):
    """The worst error of any token, and the number of splits. A span is a position and a length."""
    random = np.random.default_rng(0)
    workspace = workspace_for(memory, tuning, heads=heads, kv_heads=kv_heads, head_size=head_size, context=131_072)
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
        q = random.normal(0, 0.4, (length, kv_heads, heads // kv_heads, head_size)).astype(np.float32)
        scores = np.einsum("thgd,khd->thgk", q.astype(float), k.astype(float))
        visible = np.arange(end) <= np.arange(position, end)[:, None, None, None]
        weights = np.exp2(scores - scores.max(-1, keepdims=True)) * visible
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


@pytest.mark.parametrize(
    ("tuning", "sizes", "spans", "split"),
    [
        (SoftwareTuning(), (9, 3, 64), [(0, 37), (50, 1)], False),
        (
            fixed(PagedAttentionConfig(rows=1, row_teams=1, key_teams=4, keys=16, unroll=2), 1),
            (2, 2, 32),
            [(0, 1), (15, 2), (130, 1)],
            False,
        ),
        (
            fixed(PagedAttentionConfig(rows=2, row_teams=2, key_teams=2, keys=32, unroll=1), 200),
            (8, 1, 128),
            [(0, 1), (1201, 1), (62, 4)],
            True,
        ),
        (
            fixed(PagedAttentionConfig(rows=2, row_teams=4, key_teams=1, keys=32, unroll=1), 400),
            (6, 2, 64),
            [(91, 41), (0, 9)],
            True,
        ),
        (
            fixed(PagedAttentionConfig(rows=2, row_teams=2, key_teams=1, keys=32, unroll=1), 1),
            (2, 1, 256),
            [(20, 17)],
            False,
        ),
        (fixed(DecodeAttentionConfig(rows=4, teams=4), 60), (8, 1, 128), [(0, 1), (1201, 1), (62, 4)], True),
        (fixed(DecodeAttentionConfig(rows=4, teams=3), 1), (6, 2, 64), [(0, 1), (1201, 1), (62, 5)], False),
        (fixed(DecodeAttentionConfig(rows=4, teams=2), 40), (2, 2, 32), [(415, 1), (62, 3)], True),
        (fixed(PrefillAttentionConfig(rows=8, teams=8), 1), (9, 3, 64), [(0, 37), (150, 30)], False),
        (fixed(PrefillAttentionConfig(rows=4, teams=4), 200), (6, 2, 64), [(191, 41), (0, 9)], True),
        (Tuning(), (16, 2, 128), [(100, 1), (7, 1)], False),
        (Tuning(), (16, 2, 128), [(200, 21)], True),
    ],
)
def test_attention_matches_float64(memory, tuning, sizes, spans, split):
    error, splits = attend(memory, tuning, *sizes, spans)
    assert error < 1e-5
    assert (splits > 1) == split


def test_a_growing_context_keeps_its_tiling_and_so_its_plan(memory):
    workspace = workspace_for(memory, Tuning(), heads=16, kv_heads=2, head_size=128, context=8192)
    assert (
        len({plan_attention(workspace, Step([Span(0, position, [0], [], 0)]))[0] for position in range(600, 8000, 7)})
        == 1
    )


def test_attention_over_a_full_window(memory):
    error, _ = attend(memory, SoftwareTuning(), 3, 1, 32, [(131_070, 2)])
    assert error < 1e-4


KINDS = [(kind, tokens, context) for kind in ("decode", "prefill") for tokens in (1, 64) for context in (512, 4096)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "way", list(dict.fromkeys(way for kind in KINDS for way in attention_candidates(*kind, 8))), ids=str
)
@pytest.mark.parametrize("sizes", [(16, 2, 128), (8, 1, 64), (8, 1, 256)], ids=str)
def test_every_way_that_the_tuner_may_pick(roomy_memory, way, sizes):
    error, _ = attend(roomy_memory, fixed(way.config, way.workgroups), *sizes, [(0, 1), (1201, 37), (62, 4)])
    assert error < 1e-5
