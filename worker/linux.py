"""Lowers a worker's idle memory and wake-ups on Linux. Where the C library lacks a call, nothing is done."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
PR_SET_TIMERSLACK = 29
SLACK_NANOSECONDS = 100_000_000


def limit_spare_memory() -> None:
    """Limits the freed memory that glibc keeps, which is otherwise up to 64 MB a thread that trimming skips."""
    _call("mallopt", M_TRIM_THRESHOLD, 4 << 20)
    _call("mallopt", M_MMAP_THRESHOLD, 32 << 20)  # the call above froze this, and a low one maps every array anew


def release_freed_memory() -> None:
    _call("malloc_trim", 0)


@contextmanager
def slack_timers() -> Iterator[None]:
    """Gives threads started in the block a timer slack of 0.1 s, so that their polling wakes the CPU less."""
    _call("prctl", PR_SET_TIMERSLACK, SLACK_NANOSECONDS)
    try:
        yield
    finally:
        _call("prctl", PR_SET_TIMERSLACK, 0)  # the default


def _call(name: str, *arguments: int) -> None:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*map(ctypes.c_long, arguments))
