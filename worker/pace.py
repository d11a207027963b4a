"""Sizes prompt chunks by measured speed: drivers reset a GPU that stays busy, and other requests wait meanwhile."""

from collections import deque

from minicpm_runtime.worker.files.llama import LlamaConfig
from minicpm_runtime.worker.step import Step

CHUNK_SECONDS = 0.25
LEAST_TOKENS = 8
WHOLE_TILE = 128


class Pace:
    """Work is counted in multiplications. Times come from the caller."""

    def __init__(self, config: LlamaConfig, max_tokens: int, multiplications_per_second: float) -> None:
        self._token_work = config.layer_weights
        self._key_work = (
            config.attention_layers * config.heads * config.head_size * 4
        )  # two products, at about half the speed of the others
        self._max_tokens = max_tokens
        self._rate = multiplications_per_second
        self._in_flight: deque[tuple[float, int]] = deque()
        self._last_done = 0.0

    @property
    def queued_seconds(self) -> float:
        return sum(work for _, work in self._in_flight) / self._rate

    def chunk_tokens(self, position: int) -> int:
        tokens = int(CHUNK_SECONDS * self._rate / (self._token_work + self._key_work * position))
        tokens -= tokens % (WHOLE_TILE if tokens > WHOLE_TILE else LEAST_TOKENS)
        return min(max(tokens, LEAST_TOKENS), self._max_tokens)

    def launched(self, step: Step, now: float) -> None:
        work = sum(len(span.tokens) * (self._token_work + self._key_work * span.position) for span in step.spans)
        self._in_flight.append((now, work))

    def done(self, now: float) -> None:
        launched, work = self._in_flight.popleft()
        seconds = max(now - max(launched, self._last_done), 1e-4)
        self._last_done = now
        rate = work / seconds
        # A quick step may have been slow only for being small, and one collected late makes the next look quick.
        if rate > self._rate or seconds > CHUNK_SECONDS:
            self._rate = min(max(rate, self._rate / 4), 4 * self._rate)
