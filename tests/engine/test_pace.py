import math

import pytest

from minicpm_runtime.core.conversation import Sampling
from minicpm_runtime.formats.llama import LlamaConfig
from minicpm_runtime.worker.pace import Pace
from minicpm_runtime.worker.step import Choice, Span, Step
from support.standins import TINY

CONFIG = LlamaConfig(**TINY | {"layers": 42, "hidden": 2048, "ffn": 6144, "heads": 16, "head_size": 128})


def read_a_long_prompt(multiplications_per_second):
    """Each chunk's size and duration, on a simulated adapter."""
    pace, position, now, chunks = Pace(CONFIG, 1024), 0, 0.0, []
    while position < 32_000:
        tokens = pace.chunk_tokens(position)
        seconds = 0.002 + tokens * (2e9 + 42 * 2048 * 6 * (position + tokens / 2)) / multiplications_per_second
        pace.launched(Step([Span(0, position, [0] * tokens, [], 0)]), now)
        now += seconds
        pace.done(now)
        position += tokens
        chunks.append((tokens, seconds))
    return chunks


@pytest.mark.parametrize("speed", [5e11, 3e12, 3e13])
def test_submissions_stay_short(speed):
    assert max(seconds for _, seconds in read_a_long_prompt(speed)) < 0.5


def test_a_fast_gpu_soon_gets_whole_chunks():
    assert [tokens for tokens, _ in read_a_long_prompt(3e13)[2:6]] == [1024] * 4


def test_a_draft_is_priced_by_measurement_and_not_by_its_first_run():
    pace, now = Pace(CONFIG, 1024), 0.0
    assert pace.step_seconds(1, 100, 8) == math.inf
    for tokens, seconds in [(1, 2.0), (1, 0.01), (1, 0.01), (8, 5.0), (8, 0.07), (8, 0.07)]:
        pace.launched(Step([Span(0, 100, [0] * tokens, [], 0, Choice(Sampling(), 0), drafted=tokens - 1)]), now)
        now += seconds
        pace.done(now)
    assert pace.step_seconds(1, 100, 8) == pytest.approx(0.07, rel=0.01)
    assert 0.01 < pace.step_seconds(1, 100, 4) < 0.02, "a size that has not run yet"
    assert pace.step_seconds(1, 30_000, 8) == math.inf


@pytest.mark.parametrize(
    ("seconds", "sequences", "steps"), [(0.001, 1, 4), (0.002, 1, 2), (0.001, 16, 2), (0.01, 1, 1)]
)
def test_only_short_steps_go_in_bursts_and_then_two_at_a_time(seconds, sequences, steps):
    pace, now = Pace(CONFIG, 1024), 0.0
    spans = [Span(slot, 10, [0], [], 0, Choice(Sampling(), 0)) for slot in range(sequences)]
    for _ in range(10):
        burst = Step(spans, [Step(spans)] * (pace.burst_steps(sequences, 10 * sequences) - 1))
        pace.launched(burst, now)
        now += seconds * (1 + len(burst.sequels))
        pace.done(now)
    assert 1 + len(burst.sequels) == steps
    pace.launched(burst, now)
    assert not pace.has_backlog
    pace.launched(burst, now)
    assert pace.has_backlog == (steps > 1)
