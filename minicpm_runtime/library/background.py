"""Runs async work on background event loops, for callers that are not async."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Coroutine
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar

from minicpm_runtime.library.signals import POLL_SECONDS, Signal

T = TypeVar("T")

CLEANUP_SECONDS = 1.0  # how long cancelled work may take to unwind before we go on without it


class BackgroundLoop:
    """An event loop in a thread of its own. It lasts, so that connections opened in one call work in the next."""

    def __init__(self, name: str) -> None:
        self._start = cache(self._start_in_process)
        self._starting = threading.RLock()  # a finalizer may submit work at any moment
        self._name = f"minicpm-{name}"

    @property
    def is_current(self) -> bool:
        return threading.current_thread().name == self._name

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        with self._starting:
            loop = self._start(os.getpid())
        return asyncio.run_coroutine_threadsafe(work, loop)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        if self.is_current:
            work.close()
            raise RuntimeError("waiting here would block the event loop that has to do the work; use await")
        return self.submit(work).result()

    def _start_in_process(self, pid: int) -> asyncio.AbstractEventLoop:
        """Starts the loop. It is cached by `pid`, since a forked process inherits no threads and needs its own."""
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, name=self._name, daemon=True).start()
        return loop


class StoppedError(Exception):
    """The work's signal was set before it finished."""


async def unless_cancelled(work: Awaitable[T], signal: Signal) -> T:
    """Awaits the work, or cancels it and raises StoppedError once the signal is set."""
    task = asyncio.ensure_future(work)
    try:
        while not task.done() and not signal.is_set():
            await asyncio.wait([task], timeout=POLL_SECONDS)
    except asyncio.CancelledError:
        signal.set()
        raise
    finally:
        if task.cancel():
            await asyncio.wait([task], timeout=CLEANUP_SECONDS)
    if task.cancelled() or not task.done():
        raise StoppedError("the work was cancelled")
    return task.result()
