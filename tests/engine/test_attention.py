"""The attention and merge kernels against float64."""

import pytest

from minicpm_runtime.worker.gpu.attention import plan_attention
from minicpm_runtime.worker.gpu.kernel_configs import (
    DecodeAttentionConfig,
    PagedAttentionConfig,
    PrefillAttentionConfig,
)
from minicpm_runtime.worker.gpu.tuning import SoftwareTuning, Tuning, attention_candidates
from minicpm_runtime.worker.step import Span, Step
from support.operations import attend, fixed_attention, workspace_for


@pytest.mark.parametrize(
    ("tuning", "sizes", "spans", "split"),
    [
        (SoftwareTuning(), (9, 3, 64), [(0, 37), (50, 1)], False),
        (
            fixed_attention(PagedAttentionConfig(rows=1, row_teams=1, key_teams=4, keys=16, unroll=2), 1),
            (2, 2, 32),
            [(0, 1), (15, 2), (130, 1)],
            False,
        ),
        (
            fixed_attention(PagedAttentionConfig(rows=2, row_teams=2, key_teams=2, keys=32, unroll=1), 200),
            (8, 1, 128),
            [(0, 1), (1201, 1), (62, 4)],
            True,
        ),
        (
            fixed_attention(PagedAttentionConfig(rows=2, row_teams=4, key_teams=1, keys=32, unroll=1), 400),
            (6, 2, 64),
            [(91, 41), (0, 9)],
            True,
        ),
        (
            fixed_attention(PagedAttentionConfig(rows=2, row_teams=2, key_teams=1, keys=32, unroll=1), 1),
            (2, 1, 256),
            [(20, 17)],
            False,
        ),
        (fixed_attention(DecodeAttentionConfig(rows=4, teams=4), 60), (8, 1, 128), [(0, 1), (1201, 1), (62, 4)], True),
        (fixed_attention(DecodeAttentionConfig(rows=4, teams=3), 1), (6, 2, 64), [(0, 1), (1201, 1), (62, 5)], False),
        (fixed_attention(DecodeAttentionConfig(rows=4, teams=2), 40), (2, 2, 32), [(415, 1), (62, 3)], True),
        (fixed_attention(PrefillAttentionConfig(rows=8, teams=8), 1), (9, 3, 64), [(0, 37), (150, 30)], False),
        (fixed_attention(PrefillAttentionConfig(rows=4, teams=4), 200), (6, 2, 64), [(191, 41), (0, 9)], True),
        (Tuning(), (16, 2, 128), [(100, 1), (7, 1)], False),
        (Tuning(), (16, 2, 128), [(200, 21)], True),
    ],
)
def test_attention_matches_float64(memory, tuning, sizes, spans, split):
    error, splits = attend(memory, tuning, *sizes, spans)
    assert error < 1e-5
    assert (splits > 1) == split


def test_a_growing_context_keeps_its_tiling_and_so_its_plan(memory):
    workspace = workspace_for(memory, Tuning(), heads=16, kv_heads=2, head_size=128, context_window=8192)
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
    error, _ = attend(roomy_memory, fixed_attention(way.config, way.workgroups), *sizes, [(0, 1), (1201, 37), (62, 4)])
    assert error < 1e-5
