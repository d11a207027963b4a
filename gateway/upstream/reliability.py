"""When to try an upstream again, and when to leave it alone. The time is always passed in."""

import random
from email.utils import mktime_tz, parsedate_tz

FIRST_WAIT = 0.25
LONGEST_WAIT = 2.0
LONGEST_RETRY_AFTER = 60.0
FAILURES_TO_OPEN = 3
FIRST_REST = 5.0
LONGEST_REST = 60.0


def retry_wait(attempt: int, retry_after: float | None) -> float:
    if retry_after is not None:
        return min(retry_after, LONGEST_RETRY_AFTER)
    return min(FIRST_WAIT * 2.0**attempt, LONGEST_WAIT) * random.uniform(0.5, 1)


def read_retry_after(header: str | None, unix_time: float) -> float | None:
    """Seconds or a date."""
    if not header:
        return None
    try:
        seconds = mktime_tz(date) - unix_time if (date := parsedate_tz(header)) else float(header)
    except (ValueError, OverflowError):
        return None
    return min(seconds, 86_400.0) if seconds > 0 else 0.0


class Breaker:
    """Rests a target after failures in a row. After each rest, one request finds out whether it has recovered."""

    def __init__(self) -> None:
        self._failures = 0
        self._rest = FIRST_REST
        self._resting_until = 0.0

    def is_closed(self, now: float) -> bool:
        return now >= self._resting_until

    def begin(self, now: float) -> None:
        if self._failures >= FAILURES_TO_OPEN and self.is_closed(now):
            self._rest = min(self._rest * 2, LONGEST_REST)
            self._resting_until = now + self._rest

    def succeeded(self) -> None:
        self._failures, self._rest, self._resting_until = 0, FIRST_REST, 0.0

    def failed(self, now: float) -> None:
        self._failures += 1
        if self._failures >= FAILURES_TO_OPEN:
            self._resting_until = now + self._rest
