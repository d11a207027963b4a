"""Carries a turn's events from the thread that makes them to the thread or task that reads them."""

import threading
import time
from collections import deque

from minicpm_runtime.core.events import Event, Failed, Finished, Prefill, Timings
from minicpm_runtime.library.events import Routing
from minicpm_runtime.library.signals import Signal
from minicpm_runtime.library.waiting import Promise, Waiting


class EventQueue:
    """One turn's events. It closes at the first final event or exception, and `signal` asks the producer to stop."""

    def __init__(self, signal: Signal) -> None:
        self.signal = signal
        self.closed = False
        self.routing: Routing | None = None  # the producer sets it before the first event
        self._items: deque[Event | BaseException] = deque()
        self._arrival: Promise[None] | None = None
        self._lock = threading.Lock()
        self._started = self._ended = time.perf_counter()
        self._first_output: float | None = None

    def put(self, item: Event | BaseException) -> None:
        with self._lock:
            if self.closed:
                return
            self.closed = isinstance(item, Finished | Failed | BaseException)
            self._ended = time.perf_counter()
            if self._first_output is None and not isinstance(item, Prefill):
                self._first_output = self._ended
            self._items.append(item)
            arrival, self._arrival = self._arrival, None
        if arrival:
            arrival.set_result(None)

    def take(self) -> Waiting[Event]:
        with self._lock:
            arrival = self._arrival = None if self._items else Promise()
        if arrival:
            yield from arrival.wait()
        item = self._items.popleft()
        if isinstance(item, BaseException):
            raise item
        return item

    def timings(self, completion_tokens: int) -> Timings:
        """Returns timings measured at this queue, for a reply that came without the model's own."""
        first_output = self._first_output or self._ended
        decoding = self._ended - first_output
        rate = max(completion_tokens - 1, 0) / decoding if decoding else 0.0
        return Timings(0.0, (first_output - self._started) * 1000, decoding * 1000, rate)
