"""What keeps a worker small and quiet on Linux. Where the C library lacks a call, nothing is done."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
PR_SET_TIMERSLACK = 29
SLACK_NANOSECONDS = 100_000_000


def limit_spare_memory() -> None:
    """Left alone, glibc keeps up to 64 MB for each thread that has freed a large block, and trimming skips it."""
    _call("mallopt", M_TRIM_THRESHOLD, 4 << 20)
    _call("mallopt", M_MMAP_THRESHOLD, 32 << 20)  # or, from now on, every array would get fresh pages


def release_freed_memory() -> None:
    _call("malloc_trim", 0)


@contextmanager
def slack_timers() -> Iterator[None]:
    """Threads that are started within the block may oversleep by a tenth of a second, for good."""
    _call("prctl", PR_SET_TIMERSLACK, SLACK_NANOSECONDS)
    try:
        yield
    finally:
        _call("prctl", PR_SET_TIMERSLACK, 0)  # the default


def _call(name: str, *arguments: int) -> None:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*map(ctypes.c_long, arguments))
