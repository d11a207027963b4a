import math

import pytest

from minicpm_runtime.core.conversation import Sampling
from minicpm_runtime.formats.llama import LlamaConfig
from minicpm_runtime.worker.cost_model import StepCostModel
from minicpm_runtime.worker.step import SamplingParams, Span, Step
from support.standins import TINY

CONFIG = LlamaConfig(**TINY | {"layers": 42, "hidden": 2048, "ffn": 6144, "heads": 16, "head_size": 128})


def prefill_a_long_prompt(multiplications_per_second):
    """Each chunk's size and duration, on a simulated adapter."""
    cost_model, position, now, chunks = StepCostModel(CONFIG, 1024), 0, 0.0, []
    while position < 32_000:
        tokens = cost_model.chunk_tokens(position)
        seconds = 0.002 + tokens * (2e9 + 42 * 2048 * 6 * (position + tokens / 2)) / multiplications_per_second
        cost_model.on_launch(Step([Span(0, position, [0] * tokens, [], 0)]), now)
        now += seconds
        cost_model.on_done(now)
        position += tokens
        chunks.append((tokens, seconds))
    return chunks


@pytest.mark.parametrize("speed", [5e11, 3e12, 3e13])
def test_submissions_stay_short(speed):
    assert max(seconds for _, seconds in prefill_a_long_prompt(speed)) < 0.5


def test_a_fast_gpu_soon_gets_whole_chunks():
    assert [tokens for tokens, _ in prefill_a_long_prompt(3e13)[2:6]] == [1024] * 4


def test_a_draft_is_priced_by_measurement_and_not_by_its_first_run():
    cost_model, now = StepCostModel(CONFIG, 1024), 0.0
    assert cost_model.step_seconds(1, 100, 8) == math.inf
    for tokens, seconds in [(1, 2.0), (1, 0.01), (1, 0.01), (8, 5.0), (8, 0.07), (8, 0.07)]:
        cost_model.on_launch(
            Step([Span(0, 100, [0] * tokens, [], 0, SamplingParams(Sampling(), 0), num_draft_tokens=tokens - 1)]), now
        )
        now += seconds
        cost_model.on_done(now)
    assert cost_model.step_seconds(1, 100, 8) == pytest.approx(0.07, rel=0.01)
    assert 0.01 < cost_model.step_seconds(1, 100, 4) < 0.02, "a size that has not run yet"
    assert cost_model.step_seconds(1, 30_000, 8) == math.inf


@pytest.mark.parametrize(
    ("seconds", "sequences", "steps"), [(0.001, 1, 4), (0.002, 1, 2), (0.001, 16, 2), (0.01, 1, 1)]
)
def test_only_short_steps_are_multi_stepped_and_then_two_at_a_time(seconds, sequences, steps):
    cost_model, now = StepCostModel(CONFIG, 1024), 0.0
    spans = [Span(slot, 10, [0], [], 0, SamplingParams(Sampling(), 0)) for slot in range(sequences)]
    for _ in range(10):
        multi_step = Step(spans, [Step(spans)] * (cost_model.multi_steps(sequences, 10 * sequences) - 1))
        cost_model.on_launch(multi_step, now)
        now += seconds * (1 + len(multi_step.extra_steps))
        cost_model.on_done(now)
    assert 1 + len(multi_step.extra_steps) == steps
    cost_model.on_launch(multi_step, now)
    assert not cost_model.has_backlog
    cost_model.on_launch(multi_step, now)
    assert cost_model.has_backlog == (steps > 1)
