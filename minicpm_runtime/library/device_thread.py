"""The one thread in a process that touches the GPU. It steps every loaded model."""

import atexit
import os
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import TypeVar

from minicpm_runtime.core.conversation import Request
from minicpm_runtime.core.errors import DeviceLostError, UnavailableError
from minicpm_runtime.core.events import Finished, Usage
from minicpm_runtime.library.feed import Feed
from minicpm_runtime.library.stream import refuse_fork
from minicpm_runtime.library.waiting import Promise
from minicpm_runtime.worker.model import LocalModel

T = TypeVar("T")

MAX_OPEN_TURNS = 128  # the engine refuses work past its own queue, so any more wait their turn here
SWEEP_SECONDS = 0.1
WATCH_SECONDS = 1.0  # how often an idle model's device is checked for loss
EXIT_SECONDS = 10


class DeviceThread:
    _instance: "DeviceThread | None" = None
    _creating = threading.Lock()

    @classmethod
    def get(cls) -> "DeviceThread":
        with cls._creating:
            cls._instance = cls._instance or cls()
        refuse_fork(cls._instance.pid)
        return cls._instance

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.residents: list[Resident] = []
        self._tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()
        threading.Thread(target=self._serve, name="minicpm-device", daemon=True).start()

    def adopt(self, resident: "Resident") -> None:
        self.residents.append(resident)
        # Handlers run last to first, and ours must come before those that wgpu has just registered.
        atexit.unregister(self._exit)
        atexit.register(self._exit)

    def post(self, task: Callable[[], None]) -> None:
        """Takes no lock, so it is safe in a finalizer."""
        self._tasks.put(task)

    def call(self, function: Callable[[], T]) -> Promise[T]:
        refuse_fork(self.pid)
        promise: Promise[T] = Promise()

        def task() -> None:
            try:
                promise.set_result(function())
            except BaseException as error:
                promise.set_exception(error)

        self.post(task)
        return promise

    def _serve(self) -> None:
        while True:
            while not (self._tasks.empty() and any(resident.busy for resident in self.residents)):
                try:
                    self._tasks.get(timeout=WATCH_SECONDS if self.residents else None)()
                except Empty:
                    for resident in self.residents:
                        resident.watch()
                except Exception:  # nobody is waiting for this task, and other models still need the thread
                    traceback.print_exc()
            for resident in self.residents:
                resident.step()

    def _exit(self) -> None:
        """The interpreter must not be torn down while this thread is inside the driver."""
        if os.getpid() == self.pid:
            self.call(self._close_all).exception(EXIT_SECONDS)

    def _close_all(self) -> None:
        while self.residents:
            self.residents[0].close()


class Resident:
    """A loaded model and its turns. Only `start` is for other threads."""

    def __init__(self, thread: DeviceThread, model: LocalModel) -> None:
        model.deliver_invalid_calls = True
        self.thread = thread
        self.model = model
        self.lost: Promise[DeviceLostError] = Promise()
        self._waiting: deque[tuple[Request, Feed]] = deque()
        self._open: dict[int, Feed] = {}
        self._cancelled: set[int] = set()
        self._next_key = 0
        self._next_sweep = 0.0
        self._refusal: Exception | None = None
        thread.adopt(self)

    def start(self, request: Request, feed: Feed) -> None:
        refuse_fork(self.thread.pid)
        self.thread.post(lambda: feed.put(self._refusal) if self._refusal else self._waiting.append((request, feed)))

    @property
    def busy(self) -> bool:
        return bool(self._open or self._waiting)

    def step(self) -> None:
        try:
            self._cancel_signalled()
            self._admit()
            if self._open:
                self._deliver()
        except Exception as error:
            self._fail(error)

    def watch(self) -> None:
        """For idle moments. A step with nothing to do still finds out that the device is lost."""
        try:
            if not self._refusal:
                self.model.engine.step()
                self.model.rest()
        except Exception as error:
            self._fail(error)

    def close(self) -> None:
        if self not in self.thread.residents:
            return
        self.thread.residents.remove(self)
        for feed in self._feeds():
            feed.signal.set()
        self.step()
        self._refuse_all(UnavailableError("this model has been disposed"))
        self.model.close()

    def _cancel_signalled(self) -> None:
        for key, feed in self._open.items():
            if key not in self._cancelled and feed.signal.is_set():
                self._cancelled.add(key)
                self.model.cancel(key)
        if self._waiting and time.monotonic() >= self._next_sweep:  # the line can be thousands long
            self._waiting = deque(waiting for waiting in self._waiting if not _leaves(waiting[1]))
            self._next_sweep = time.monotonic() + SWEEP_SECONDS

    def _admit(self) -> None:
        while self._waiting and len(self._open) < MAX_OPEN_TURNS:
            request, feed = self._waiting.popleft()
            if _leaves(feed):
                continue
            self._next_key += 1
            try:
                self.model.submit(self._next_key, request)
                self._open[self._next_key] = feed
            except Exception as error:
                feed.put(error)

    def _deliver(self) -> None:
        for key, event in self.model.step():
            feed = self._open[key]
            feed.put(event)
            if feed.closed:
                del self._open[key]
                self._cancelled.discard(key)

    def _fail(self, error: Exception) -> None:
        """The engine's state is unknown from here on."""
        if isinstance(error, DeviceLostError) and not self.lost.done():
            self._announce(error)
        self._refuse_all(error)

    def _refuse_all(self, error: Exception) -> None:
        self._refusal = error
        for feed in self._feeds():
            feed.put(error)
        self._open.clear()
        self._waiting.clear()

    def _feeds(self) -> list[Feed]:
        return [*self._open.values(), *(feed for _, feed in self._waiting)]

    def _announce(self, error: DeviceLostError) -> None:
        # The natural callback disposes and reloads the model, which waits for this thread.
        threading.Thread(target=self.lost.set_result, args=(error,), name="minicpm-lost", daemon=True).start()
        self.lost.result()


def _leaves(feed: Feed) -> bool:
    """Ends a turn that was cancelled before it began."""
    if feed.signal.is_set():
        feed.put(Finished("cancelled", Usage()))
    return feed.closed
