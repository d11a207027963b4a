"""Detects a reply that repeats itself token for token. Similar text, such as the rows of a table, passes."""

from array import array
from dataclasses import dataclass

CHECK_INTERVAL_TOKENS = 32
_WINDOW_TOKENS = 8192
_SUFFIX_TOKENS = 64  # the distance to the last earlier copy of this suffix gives the loop's period


@dataclass(frozen=True, slots=True)
class LoopLimit:
    """A loop is one passage, repeated at least `repeats` times over at least `tokens` tokens."""

    tokens: int
    repeats: int

    def is_reached(self, generated: "array[int]", start: int) -> bool:
        if len(generated) - start < self.tokens:
            return False
        width = generated.itemsize
        recent = generated[max(start, len(generated) - _WINDOW_TOKENS) :].tobytes()
        suffix = recent[-_SUFFIX_TOKENS * width :]
        earlier = recent.rfind(suffix, 0, len(recent) - width)
        period = len(recent) - len(suffix) - earlier
        span = max(self.tokens * width, self.repeats * period)
        return earlier >= 0 and span <= len(recent) and recent[-span:-period] == recent[period - span :]


# Ending the reasoning costs little, but cutting an answer loses what the user may have asked for.
REASONING_LOOP = LoopLimit(tokens=256, repeats=3)
ANSWER_LOOP = LoopLimit(tokens=1024, repeats=6)
