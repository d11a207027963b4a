"""Retry backoff and a circuit breaker for upstreams. The time is always passed in."""

import random
from email.utils import mktime_tz, parsedate_tz

FIRST_BACKOFF_SECONDS = 0.25
MAX_BACKOFF_SECONDS = 2.0
MAX_RETRY_WAIT_SECONDS = 60.0
MAX_RETRY_AFTER_SECONDS = 86_400.0  # the most that is passed on to a caller
FAILURES_TO_OPEN = 3
FIRST_OPEN_SECONDS = 5.0
MAX_OPEN_SECONDS = 60.0


def retry_wait(attempt: int, retry_after: float | None) -> float:
    if retry_after is not None:
        return min(retry_after, MAX_RETRY_WAIT_SECONDS)
    return min(FIRST_BACKOFF_SECONDS * 2.0**attempt, MAX_BACKOFF_SECONDS) * random.uniform(0.5, 1)


def read_retry_after(header: str | None, unix_time: float) -> float | None:
    """Returns the seconds that a Retry-After header asks for, whether it gives a number or a date."""
    if not header:
        return None
    try:
        seconds = mktime_tz(date) - unix_time if (date := parsedate_tz(header)) else float(header)
    except (ValueError, OverflowError):
        return None
    return min(seconds, MAX_RETRY_AFTER_SECONDS) if seconds > 0 else 0.0


class CircuitBreaker:
    """Opens after failures in a row, so that the target is skipped. Then one request at a time tests for recovery."""

    def __init__(self) -> None:
        self._failures = 0
        self._open_seconds = FIRST_OPEN_SECONDS
        self._open_until = 0.0

    def is_closed(self, now: float) -> bool:
        return now >= self._open_until

    def begin(self, now: float) -> None:
        if self._failures >= FAILURES_TO_OPEN and self.is_closed(now):
            self._open_seconds = min(self._open_seconds * 2, MAX_OPEN_SECONDS)
            self._open_until = now + self._open_seconds

    def succeeded(self) -> None:
        self._failures, self._open_seconds, self._open_until = 0, FIRST_OPEN_SECONDS, 0.0

    def failed(self, now: float) -> None:
        self._failures += 1
        if self._failures >= FAILURES_TO_OPEN:
            self._open_until = now + self._open_seconds
