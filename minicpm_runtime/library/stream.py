"""The base class of turns and runs: events to iterate over, then a result, from a thread or a task."""

import asyncio
import os
import threading
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from minicpm_runtime.core.errors import DeviceError
from minicpm_runtime.library.signals import Signal
from minicpm_runtime.library.waiting import PAUSE, Wait, Waiting, await_, block

E = TypeVar("E")
R = TypeVar("R")

Steps = Generator[E | Wait[Any], Any, R]


def refuse_fork(owner_pid: int) -> None:
    if os.getpid() != owner_pid:
        raise DeviceError(
            "a model cannot be used in a process forked after it was set up; "
            "start the process with multiprocessing's 'spawn' method, or use the daemon"
        )


class Stream(Generic[E, R]):
    """Events and a result, read by `for` and `.result()` or by `async for` and `await`. Leaving the loop cancels.

    The `steps` generator advances only when someone asks for the next event or the result, and runs in that caller.
    """

    def __init__(self, steps: Steps[E, R], signal: Signal) -> None:
        self._steps = steps
        self._signal = signal
        self._pid = os.getpid()
        self._events: deque[E] = deque()
        self._pending: Wait[Any] | None = None
        self._outcome: Future[R] = Future()
        self._advancing = threading.Lock()
        self._advancing_thread: int | None = None
        self._consumer: object = None  # the thread or task whose loop is reading the events
        self._resume(steps.send, None)

    def cancel(self) -> None:
        """Stops the work, from any thread or task. The result then holds what was done so far."""
        if not self._outcome.done():
            self._signal.set()

    def result(self) -> R:
        self._refuse_deadlock()
        block(self._finish(threading.get_ident()))
        return self._outcome.result()

    def __await__(self) -> Generator[Any, None, R]:
        yield from await_(self._finish(asyncio.current_task())).__await__()
        return self._outcome.result()

    def __iter__(self) -> "EventIterator[E]":
        self._refuse_deadlock()
        return EventIterator(self, threading.get_ident())

    def __aiter__(self) -> "EventIterator[E]":
        return EventIterator(self, asyncio.current_task())

    def _is_finished(self) -> bool:
        """Says whether the result is in, after finishing any cancelled work that nobody is waiting for."""
        if self._signal.is_set() and not self._advancing.locked():
            block(self._finish(threading.get_ident()))
        return self._outcome.done()

    def _refuse_deadlock(self) -> None:
        if self._advancing_thread == threading.get_ident():
            raise RuntimeError("this thread is already waiting for this turn or run; in async code, use await")

    def _finish(self, caller: object) -> Waiting[None]:
        while not self._outcome.done():
            another_is_iterating = self._consumer not in (None, caller) and not self._signal.is_set()
            yield from PAUSE if another_is_iterating else self._advance()

    def _next_event(self) -> Waiting[E | None]:
        while not self._events and not self._outcome.done():
            yield from self._advance()
        if self._events:
            return self._events.popleft()
        self._outcome.result()  # raises the failure, if there was one
        return None

    def _advance(self) -> Waiting[None]:
        refuse_fork(self._pid)
        if not self._advancing.acquire(blocking=False):
            yield from PAUSE
            return
        self._advancing_thread = threading.get_ident()
        try:
            value = (yield from self._pending) if self._pending else None
        except Exception as error:
            self._resume(self._steps.throw, error)
        except BaseException:  # Ctrl-C or a cancelled task; the wait stays pending and ends quickly when tried again
            self.cancel()
            raise
        else:
            self._resume(self._steps.send, value)
        finally:
            self._advancing_thread = None
            self._advancing.release()

    def _resume(self, resume: Callable[[Any], E | Wait[Any]], value: object) -> None:
        self._pending = None
        if self._outcome.done():
            return
        try:
            step = resume(value)
        except StopIteration as stop:
            self._outcome.set_result(stop.value)
        except BaseException as error:
            self.cancel()
            self._outcome.set_exception(error)
            if not isinstance(error, Exception):
                raise
        else:
            if isinstance(step, Wait):
                self._pending = step
            else:
                self._events.append(step)


class EventIterator(Generic[E]):
    """Iterates over a stream, and cancels it at a `break`, which an async generator would learn of only later."""

    def __init__(self, stream: Stream[E, Any], caller: object) -> None:
        self._stream = stream
        stream._consumer = caller

    def __iter__(self) -> "EventIterator[E]":
        return self

    def __aiter__(self) -> "EventIterator[E]":
        return self

    def __next__(self) -> E:
        if (event := block(self._stream._next_event())) is None:
            raise StopIteration
        return event

    async def __anext__(self) -> E:
        if (event := await await_(self._stream._next_event())) is None:
            raise StopAsyncIteration
        return event

    def __del__(self) -> None:
        self._stream.cancel()
