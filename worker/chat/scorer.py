"""Collects the log-probabilities by which the router judges a reply."""

from collections.abc import Callable

from minicpm_runtime.core.events import AnswerScores, Event


class Scorer:
    """Emits one AnswerScores, as soon as `limit` tokens of the answer are sampled or the reply ends."""

    def __init__(self, limit: int, emit: Callable[[Event], None]) -> None:
        self._limit = limit
        self._emit = emit
        self._answer: list[float] = []
        self._reasoning: list[float] = []
        self._emitted = False

    def add(self, logprob: float, in_reasoning: bool, is_last: bool) -> None:
        if self._emitted:
            return
        (self._reasoning if in_reasoning else self._answer).append(logprob)
        if is_last or len(self._answer) == self._limit:
            self.close(complete=is_last)

    def close(self, complete: bool = False) -> None:
        if not self._emitted:
            self._emitted = True
            self._emit(AnswerScores(self._answer, sum(self._reasoning) / max(len(self._reasoning), 1), complete))
