"""Signals that cancel work from any thread or task."""

import threading
import time
from typing import Protocol

POLL_SECONDS = 0.01


class SignalLike(Protocol):
    """A threading.Event or an asyncio.Event."""

    def is_set(self) -> bool: ...


class Signal(threading.Event):
    """An event that also counts as set once any signal that it follows is."""

    def __init__(self, *followed: SignalLike | None) -> None:
        super().__init__()
        self._followed = [signal for signal in followed if signal is not None]
        if not all(hasattr(signal, "is_set") for signal in self._followed):
            raise TypeError("signal must be a threading.Event or an asyncio.Event")

    def follow(self, signal: SignalLike) -> None:
        self._followed.append(signal)

    def is_set(self) -> bool:
        if not super().is_set() and any(signal.is_set() for signal in self._followed):
            self.set()
        return super().is_set()

    def wait(self, timeout: float | None = None) -> bool:
        # Python's events take no callbacks, so the followed ones are polled.
        deadline = float("inf") if timeout is None else time.monotonic() + timeout
        while not self.is_set() and (left := deadline - time.monotonic()) > 0:
            super().wait(min(left, POLL_SECONDS))
        return self.is_set()
