"""The one thread in a process that uses the GPU, and the loaded models that it steps."""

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
from minicpm_runtime.library.event_queue import EventQueue
from minicpm_runtime.library.stream import refuse_fork
from minicpm_runtime.library.waiting import Promise
from minicpm_runtime.worker.model import LocalModel

T = TypeVar("T")

MAX_RUNNING_TURNS = 128  # the engine refuses work past its own queue, so further turns wait here
CANCEL_CHECK_SECONDS = 0.1  # how often waiting turns, of which there can be thousands, are checked for a cancel
DEVICE_CHECK_SECONDS = 1.0  # how often an idle model's device is checked for loss
EXIT_SECONDS = 10


class DeviceThread:
    """Runs queued tasks, and between them steps each model that has work. There is one in a process."""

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
        self.models: list[LoadedModel] = []
        self._tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()
        threading.Thread(target=self._serve, name="minicpm-device", daemon=True).start()

    def add_model(self, model: "LoadedModel") -> None:
        self.models.append(model)
        # Handlers run last to first, and ours must come before those that wgpu has just registered.
        atexit.unregister(self._exit)
        atexit.register(self._exit)

    def post(self, task: Callable[[], None]) -> None:
        """Queues a task. It takes no lock, so a finalizer may call it."""
        self._tasks.put(task)

    def call(self, function: Callable[[], T]) -> Promise[T]:
        """Runs a function in the device thread, and returns a promise of its result."""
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
            while not (self._tasks.empty() and any(model.busy for model in self.models)):
                try:
                    self._tasks.get(timeout=DEVICE_CHECK_SECONDS if self.models else None)()
                except Empty:
                    for model in self.models:
                        model.check_device()
                except Exception:  # nobody is waiting for this task, and other models still need the thread
                    traceback.print_exc()
            for model in self.models:
                model.step()

    def _exit(self) -> None:
        """Closes every model at exit, so that the interpreter is not torn down while this thread is in the driver."""
        if os.getpid() == self.pid:
            self.call(self._close_all).exception(EXIT_SECONDS)

    def _close_all(self) -> None:
        while self.models:
            self.models[0].close()


class LoadedModel:
    """A model on the GPU, with its waiting and running turns. Other threads may call only `start`."""

    def __init__(self, thread: DeviceThread, model: LocalModel) -> None:
        model.deliver_invalid_calls = True
        self.thread = thread
        self.model = model
        self.lost: Promise[DeviceLostError] = Promise()
        self._waiting: deque[tuple[Request, EventQueue]] = deque()
        self._running: dict[int, EventQueue] = {}
        self._cancelled: set[int] = set()
        self._next_key = 0
        self._next_cancel_check = 0.0
        self._failure: Exception | None = None
        thread.add_model(self)

    def start(self, request: Request, queue: EventQueue) -> None:
        refuse_fork(self.thread.pid)
        self.thread.post(lambda: queue.put(self._failure) if self._failure else self._waiting.append((request, queue)))

    @property
    def busy(self) -> bool:
        return bool(self._running or self._waiting)

    def step(self) -> None:
        try:
            self._cancel_signalled()
            self._admit()
            if self._running:
                self._step_engine()
        except Exception as error:
            self._fail(error)

    def check_device(self) -> None:
        """Steps an idle engine, which is how it finds out that the device is lost."""
        try:
            if not self._failure:
                self.model.engine.step()
                self.model.warm_up()
        except Exception as error:
            self._fail(error)

    def close(self) -> None:
        if self not in self.thread.models:
            return
        self.thread.models.remove(self)
        for queue in self._queues():
            queue.signal.set()
        self.step()
        self._fail_all_turns(UnavailableError("this model has been disposed"))
        self.model.close()

    def _cancel_signalled(self) -> None:
        for key, queue in self._running.items():
            if key not in self._cancelled and queue.signal.is_set():
                self._cancelled.add(key)
                self.model.cancel(key)
        if self._waiting and time.monotonic() >= self._next_cancel_check:
            self._waiting = deque(waiting for waiting in self._waiting if not _end_if_cancelled(waiting[1]))
            self._next_cancel_check = time.monotonic() + CANCEL_CHECK_SECONDS

    def _admit(self) -> None:
        while self._waiting and len(self._running) < MAX_RUNNING_TURNS:
            request, queue = self._waiting.popleft()
            if _end_if_cancelled(queue):
                continue
            self._next_key += 1
            try:
                self.model.submit(self._next_key, request)
                self._running[self._next_key] = queue
            except Exception as error:
                queue.put(error)

    def _step_engine(self) -> None:
        for key, event in self.model.step():
            queue = self._running[key]
            queue.put(event)
            if queue.closed:
                del self._running[key]
                self._cancelled.discard(key)

    def _fail(self, error: Exception) -> None:
        """Fails every turn, now and later, since the engine's state is unknown after an error."""
        if isinstance(error, DeviceLostError) and not self.lost.done():
            self._report_loss(error)
        self._fail_all_turns(error)

    def _fail_all_turns(self, error: Exception) -> None:
        self._failure = error
        for queue in self._queues():
            queue.put(error)
        self._running.clear()
        self._waiting.clear()

    def _queues(self) -> list[EventQueue]:
        return [*self._running.values(), *(queue for _, queue in self._waiting)]

    def _report_loss(self, error: DeviceLostError) -> None:
        # Callbacks run in another thread, because one that reloads the model would wait for this thread.
        threading.Thread(target=self.lost.set_result, args=(error,), name="minicpm-lost", daemon=True).start()
        self.lost.result()


def _end_if_cancelled(queue: EventQueue) -> bool:
    """Ends a turn that was cancelled before it began."""
    if queue.signal.is_set():
        queue.put(Finished("cancelled", Usage()))
    return queue.closed
