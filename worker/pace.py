"""Measures the steps, to size the next ones.

Prompt chunks must be short: drivers reset a GPU that stays busy, and other requests wait meanwhile. Drafts must pay.
"""

import math
from collections import defaultdict, deque
from statistics import median_low

from minicpm_runtime.formats.llama import LlamaConfig
from minicpm_runtime.worker.step import LONGEST_BURST, SLOTS, Step

CHUNK_SECONDS = 0.25
BURST_SECONDS = 0.005
LEAST_TOKENS = 8
WHOLE_TILE = 128
SHORT_CONTEXT = 1023  # up to here, context makes little difference to a step
TIMES_KEPT = 5
LEAST_TIMES = 3  # the first may include compiling
FORGET_AFTER_STEPS = 8192  # or a size that once seemed slow would never be tried again
DRAIN_SECONDS = 0.0003  # the GPU idles after a draft, while the host sees how much of it held


class Pace:
    """Work is counted in multiplications. Times come from the caller."""

    def __init__(self, config: LlamaConfig, max_tokens: int, software: bool = False) -> None:
        self._token_work = config.layer_weights
        self._key_work = (
            config.attention_layers * config.heads * config.head_size * 4
        )  # two products, at about half the speed of the others
        self._max_tokens = max_tokens
        # Guesses, until they are measured: multiplications a second, and what a further token adds to a step.
        self._rate, self._token_share = (1e10, 0.4) if software else (1e12, 0.08)
        self._in_flight: deque[tuple[float, int, Step]] = deque()
        self._last_done = 0.0
        self._times: defaultdict[tuple[int, int, int], deque[float]] = defaultdict(lambda: deque(maxlen=TIMES_KEPT))
        self._steps_timed = 0

    @property
    def has_backlog(self) -> bool:
        """One long step or burst ahead keeps the GPU busy; more would only delay newcomers and cancellations."""
        seconds = sum(work for _, work, _ in self._in_flight) / self._rate
        bursting = any(step.sequels for *_, step in self._in_flight)
        return len(self._in_flight) > 1 and (bursting or seconds > CHUNK_SECONDS / 10)

    def chunk_tokens(self, position: int) -> int:
        tokens = int(CHUNK_SECONDS * self._rate / (self._token_work + self._key_work * position))
        tokens -= tokens % (WHOLE_TILE if tokens > WHOLE_TILE else LEAST_TOKENS)
        return min(max(tokens, LEAST_TOKENS), self._max_tokens)

    def step_seconds(self, sequences: int, positions: int, tokens: int) -> float:
        """Of a decoding step whose tokens beyond one a sequence are guesses. Endless until a plain one is timed."""
        times = self._times[_kind(sequences, positions, tokens)]
        if len(times) >= LEAST_TIMES:
            return median_low(times)
        if tokens == sequences:
            return math.inf
        return self.step_seconds(sequences, positions, sequences) * (1 + self._token_share * (tokens / sequences - 1))

    def burst_steps(self, sequences: int, positions: int) -> int:
        """Each submission costs the GPU some 50 us, which counts only where a decoding step is very short."""
        fitting = int(BURST_SECONDS / self.step_seconds(sequences, positions, sequences))
        return max(1, min(fitting, LONGEST_BURST, SLOTS // sequences))

    def launched(self, step: Step, now: float) -> None:
        work = sum(len(span.tokens) * (self._token_work + self._key_work * span.position) for span in step.spans)
        self._in_flight.append((now, work, step))

    def done(self, now: float) -> None:
        launched, work, step = self._in_flight.popleft()
        seconds = max((now - max(launched, self._last_done)) / (1 + len(step.sequels)), 1e-4)
        self._last_done = now
        rate = work / seconds
        # A quick step may have been slow only for being small, and one collected late makes the next look quick.
        if rate > self._rate or seconds > CHUNK_SECONDS:
            self._rate = min(max(rate, self._rate / 4), 4 * self._rate)
        if all(span.choice and len(span.tokens) == 1 + span.drafted for span in step.spans):
            self._time_decoding(step, seconds)

    def _time_decoding(self, step: Step, seconds: float) -> None:
        self._steps_timed += 1
        if self._steps_timed % FORGET_AFTER_STEPS == 0:
            self._times.clear()
        sequences, tokens = len(step.spans), step.tokens
        times = self._times[_kind(sequences, sum(span.position for span in step.spans), tokens)]
        times.append(seconds + DRAIN_SECONDS * (tokens > sequences))


def _kind(sequences: int, positions: int, tokens: int) -> tuple[int, int, int]:
    return sequences, max(positions, SHORT_CONTEXT).bit_length(), tokens
