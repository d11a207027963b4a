"""Lets one generator serve both threads and asyncio.

The generator yields a `Wait` wherever it would block. `block` drives it in a thread, and `await_` in a task.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from minicpm_runtime.library.signals import POLL_SECONDS

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Wait(Generic[T]):
    """One wait, as a blocking call and as an awaitable. Use it as `value = yield from Wait(...)`."""

    blocking: Callable[[], T]
    awaiting: Callable[[], Awaitable[T]]

    def __iter__(self) -> "Waiting[T]":
        value: T = yield self
        return value


Waiting = Generator[Wait[Any], Any, T]

PAUSE = Wait(lambda: time.sleep(POLL_SECONDS), lambda: asyncio.sleep(POLL_SECONDS))


class Promise(Future[T]):
    """A future that threads and tasks can both wait for, and that no waiter can cancel."""

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()

    def __await__(self) -> Generator[Any, None, T]:
        return asyncio.wrap_future(self).__await__()

    def wait(self) -> Waiting[T]:
        return self.result() if self.done() else (yield from Wait(self.result, lambda: self))


async def await_(steps: Waiting[T], *, blocking: bool = False) -> T:
    resume: Callable[[Any], Wait[Any]] = steps.send
    outcome: Any = None
    while True:
        try:
            wait = resume(outcome)
        except StopIteration as stop:
            value: T = stop.value
            return value
        try:
            resume, outcome = steps.send, wait.blocking() if blocking else await wait.awaiting()
        except BaseException as error:
            resume, outcome = steps.throw, error


def block(steps: Waiting[T]) -> T:
    try:
        await_(steps, blocking=True).send(None)  # it never suspends, so it needs no event loop
    except StopIteration as stop:
        value: T = stop.value
    return value
