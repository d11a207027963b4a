"""Runs work on other threads."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class ThreadPool(ThreadPoolExecutor):
    """A thread pool that runs work on the caller's thread once Python refuses new threads, as it does at exit."""

    def submit(self, work: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        try:
            return super().submit(work, *arguments, **options)
        except RuntimeError as refusal:
            if not str(refusal).startswith("cannot schedule"):
                raise  # a thread failed to start, but the work is queued and may yet run
            done: Future[T] = Future()
            try:
                done.set_result(work(*arguments, **options))
            except Exception as error:
                done.set_exception(error)
            return done


def in_background(work: Callable[[], T]) -> Future[T]:
    """Runs work on a thread of its own, which ends with it."""
    pool = ThreadPool(1, "loading")
    future = pool.submit(work)
    pool.shutdown(wait=False)
    return future
