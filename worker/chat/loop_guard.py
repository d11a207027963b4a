"""Notices a reply that has begun to repeat itself exactly. Rows of a table differ somewhere, so they pass."""

from array import array
from dataclasses import dataclass

CHECK_INTERVAL = 32  # tokens
_WINDOW = 8192
_NEEDLE = 64


@dataclass(frozen=True, slots=True)
class LoopLimit:
    """A loop is one passage, repeated at least `repeats` times over at least `tokens` tokens."""

    tokens: int
    repeats: int

    def is_reached(self, written: "array[int]", start: int) -> bool:
        if len(written) - start < self.tokens:
            return False
        width = written.itemsize
        recent = written[max(start, len(written) - _WINDOW) :].tobytes()
        needle = recent[-_NEEDLE * width :]
        earlier = recent.rfind(needle, 0, len(recent) - width)
        period = len(recent) - len(needle) - earlier
        span = max(self.tokens * width, self.repeats * period)
        return earlier >= 0 and span <= len(recent) and recent[-span:-period] == recent[period - span :]


# Ending the reasoning costs little, but cutting an answer loses what the user may have asked for.
REASONING_LOOP = LoopLimit(tokens=256, repeats=3)
ANSWER_LOOP = LoopLimit(tokens=1024, repeats=6)
