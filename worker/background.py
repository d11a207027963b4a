"""Work that goes on beside the loading of a model."""

from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import TypeVar

T = TypeVar("T")


def in_background(work: Callable[[], T]) -> Future[T]:
    """On a thread of its own: executors take no work once the program's main thread has ended."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    try:
        Thread(target=run, name="loading").start()
    except RuntimeError:  # by then, some versions of Python start no thread either
        run()
    return future
