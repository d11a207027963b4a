"""Predicts how long a step takes, from the steps measured so far.

The predictions size prefill chunks, drafts and multi-step decodes. A chunk must be short, because drivers reset a GPU
that stays busy, and because other requests wait for it.
"""

import math
from collections import defaultdict, deque
from statistics import median_low
from typing import NamedTuple

from minicpm_runtime.formats.llama import LlamaConfig
from minicpm_runtime.worker.step import MAX_MULTI_STEPS, SLOTS, Step

CHUNK_SECONDS = 0.25
BACKLOG_SECONDS = CHUNK_SECONDS / 10
MULTI_STEP_SECONDS = 0.005
MIN_CHUNK_TOKENS = 8
TILE_TOKENS = 128
SHORT_CONTEXT = 1023  # up to here, context makes little difference to a step
TIMES_KEPT = 5
MIN_TIMES = 3  # the first may include compiling
FORGET_AFTER_STEPS = 8192  # or a size that once seemed slow would never be tried again
DRAIN_SECONDS = 0.0003  # the GPU idles after a draft, while the host verifies it
MIN_STEP_SECONDS = 1e-4
MAX_RATE_CHANGE = 4  # the factor by which one step may move the estimated rate


class Prior(NamedTuple):
    """What is assumed of an adapter until it is measured."""

    rate: float  # multiplications a second
    token_cost: float  # what a draft token adds to a decode step, as a share of it


GPU_PRIOR = Prior(rate=1e12, token_cost=0.08)
SOFTWARE_PRIOR = Prior(rate=1e10, token_cost=0.4)


class StepCostModel:
    """Estimates step times. Work is counted in multiplications, and the caller supplies the clock."""

    def __init__(self, config: LlamaConfig, max_tokens: int, software: bool = False) -> None:
        self._token_work = config.layer_weights
        # Attention is two matrix products, which run at about half the speed of the linear layers.
        self._key_work = 4 * config.attention_layers * config.heads * config.head_size
        self._max_tokens = max_tokens
        self._rate, self._token_cost = SOFTWARE_PRIOR if software else GPU_PRIOR
        self._in_flight: deque[tuple[float, int, Step]] = deque()
        self._last_done = 0.0
        self._times: defaultdict[tuple[int, int, int], deque[float]] = defaultdict(lambda: deque(maxlen=TIMES_KEPT))
        self._steps_timed = 0

    @property
    def has_backlog(self) -> bool:
        """Whether enough is in flight to keep the GPU busy. More would only delay new jobs and cancellations."""
        seconds = sum(work for _, work, _ in self._in_flight) / self._rate
        multi_step = any(step.extra_steps for *_, step in self._in_flight)
        return len(self._in_flight) > 1 and (multi_step or seconds > BACKLOG_SECONDS)

    def chunk_tokens(self, position: int) -> int:
        """Returns the size of a prefill chunk that starts at `position`."""
        tokens = int(CHUNK_SECONDS * self._rate / (self._token_work + self._key_work * position))
        tokens -= tokens % (TILE_TOKENS if tokens > TILE_TOKENS else MIN_CHUNK_TOKENS)
        return min(max(tokens, MIN_CHUNK_TOKENS), self._max_tokens)

    def step_seconds(self, sequences: int, positions: int, tokens: int) -> float:
        """Predicts a decode step's time, draft tokens included. It is infinite until a plain step has been timed."""
        times = self._times[_timing_key(sequences, positions, tokens)]
        if len(times) >= MIN_TIMES:
            return median_low(times)
        if tokens == sequences:
            return math.inf
        return self.step_seconds(sequences, positions, sequences) * (1 + self._token_cost * (tokens / sequences - 1))

    def multi_steps(self, sequences: int, positions: int) -> int:
        """Returns how many decode steps to submit at once. Short steps gain, since a submission costs about 50 us."""
        fitting = int(MULTI_STEP_SECONDS / self.step_seconds(sequences, positions, sequences))
        return max(1, min(fitting, MAX_MULTI_STEPS, SLOTS // sequences))

    def on_launch(self, step: Step, now: float) -> None:
        work = sum(len(span.tokens) * (self._token_work + self._key_work * span.position) for span in step.spans)
        self._in_flight.append((now, work, step))

    def on_done(self, now: float) -> None:
        launched, work, step = self._in_flight.popleft()
        seconds = max((now - max(launched, self._last_done)) / (1 + len(step.extra_steps)), MIN_STEP_SECONDS)
        self._last_done = now
        rate = work / seconds
        # Only a long step lowers the rate, since a small one underuses the GPU. The change is capped, since a step
        # that is collected late makes the next look quick.
        if rate > self._rate or seconds > CHUNK_SECONDS:
            self._rate = min(max(rate, self._rate / MAX_RATE_CHANGE), MAX_RATE_CHANGE * self._rate)
        if all(span.sampling_params and len(span.tokens) == 1 + span.num_draft_tokens for span in step.spans):
            self._record_decode(step, seconds)

    def _record_decode(self, step: Step, seconds: float) -> None:
        self._steps_timed += 1
        if self._steps_timed % FORGET_AFTER_STEPS == 0:
            self._times.clear()
        sequences, tokens = len(step.spans), step.num_tokens
        times = self._times[_timing_key(sequences, sum(span.position for span in step.spans), tokens)]
        times.append(seconds + DRAIN_SECONDS * (tokens > sequences))


def _timing_key(sequences: int, positions: int, tokens: int) -> tuple[int, int, int]:
    return sequences, max(positions, SHORT_CONTEXT).bit_length(), tokens
