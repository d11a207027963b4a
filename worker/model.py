"""A loaded text model, which takes requests and gives events."""

from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from minicpm_runtime.core.conversation import Request
from minicpm_runtime.core.errors import InvalidRequestError, MiniCPMError, OverloadedError, as_user_error
from minicpm_runtime.core.events import Event, Failed, Finished, Usage
from minicpm_runtime.core.wire import Capabilities, Tokens
from minicpm_runtime.worker.background import ThreadPool
from minicpm_runtime.worker.chat.chat_format import ChatFormat
from minicpm_runtime.worker.chat.generation import Generation
from minicpm_runtime.worker.engine_interface import EngineInterface
from minicpm_runtime.worker.job import Job
from minicpm_runtime.worker.scheduler import MAX_WAITING

IDLE_WAIT_SECONDS = 0.005  # how long an idle `step` waits for a request that is being prepared
MAX_PENDING_MEDIA_REQUESTS = 64  # that wait for their media to be encoded


class LocalModel:
    """Joins a chat format to an engine. One thread owns it, and calls `step` while it is busy.

    Each request becomes a Generation, which builds the prompt, is submitted to the engine as a job, and emits the
    request's events. The caller's `request_id` identifies a request in `cancel` and in the result of `step`.
    """

    reads_media = False

    def __init__(self, chat: ChatFormat, engine: EngineInterface) -> None:
        self.chat = chat
        self.engine = engine
        self.digest: str | None = None  # the SHA-256 of its file, where a worker loaded it
        self.deliver_invalid_calls = False  # set by a caller that validates tool calls itself
        self._jobs: dict[Hashable, Job] = {}
        self._events: list[tuple[Any, Event]] = []
        # Tokenising a new prompt or compiling a grammar takes long, and running replies must not wait for it.
        self._preparer = ThreadPool(1, "prepare")
        self._preparing: dict[Hashable, Future[Generation]] = {}  # oldest first

    @property
    def busy(self) -> bool:
        return bool(self._events or self._preparing) or self.engine.busy

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(reasoning=self.chat.think is not None, vision=self.reads_media)

    def submit(self, request_id: Hashable, request: Request) -> None:
        """Starts a request. Its events come from `step`, and end in one Finished or Failed even if it is refused."""
        if len(self._preparing) >= MAX_WAITING:
            self._refuse_as_overloaded(request_id, MAX_WAITING)
        elif self._jobs or self._preparing:
            self._preparing[request_id] = self._preparer.submit(self._new_generation, request_id, request)
        else:
            self._start(request_id, partial(self._new_generation, request_id, request))

    def cancel(self, request_id: Hashable) -> None:
        if job := self._jobs.get(request_id):
            self.engine.cancel(job)
        elif preparing := self._preparing.pop(request_id, None):
            preparing.cancel()
            self._emit(request_id, Finished("cancelled", Usage()))

    def step(self) -> list[tuple[Any, Event]]:
        """Runs one engine step, and returns the new events with their request ids.

        After it raises DeviceLostError, the next call returns the Failed events of the requests that were running.
        """
        if self._preparing:
            self._start_prepared()
        if self.engine.busy:
            self.engine.step()
        events, self._events = self._events, []
        return events

    def count_tokens(self, request: Request) -> int:
        """Returns the length of a request's prompt. Safe from any thread."""
        try:
            return len(self.chat.prompt(request).tokens)
        except RecursionError as error:
            raise _too_deep() from error

    def tokenize(self, request: Request) -> Tokens:
        """Returns the tokens of a request's prompt, which may hold no media. Safe from any thread."""
        ids = self.chat.prompt(request).tokens
        return Tokens(ids, {token: self.chat.tokenizer.piece(token) for token in set(ids)})

    def warm_up(self) -> None:
        """Builds llguidance's vocabulary. Call it when idle: it holds the GIL, and would pause running replies."""
        self.chat.grammars.tokenizer()

    def close(self) -> None:
        self._preparer.shutdown(cancel_futures=True)
        self.engine.close()

    def _new_generation(self, request_id: Hashable, request: Request) -> Generation:
        emit, window = partial(self._emit, request_id), self.engine.context_window
        return Generation(self.chat, request, window, emit, check_calls=not self.deliver_invalid_calls)

    def _refuse_as_overloaded(self, request_id: Hashable, limit: int) -> None:
        error = OverloadedError(f"{limit} requests are already waiting. Try again shortly.")
        self._emit(request_id, Failed.from_error(error))

    def _start_prepared(self) -> None:
        """Submits the requests that the preparing thread has finished, in their order of arrival."""
        for request_id, preparing in list(self._preparing.items()):
            if not (self.engine.busy or self._events):
                wait([preparing], IDLE_WAIT_SECONDS)
            if not preparing.done():
                return
            self._start(request_id, self._preparing.pop(request_id).result)

    def _start(self, request_id: Hashable, prepare: Callable[[], Generation]) -> None:
        try:
            generation = prepare()
            self._jobs[request_id] = generation.job
            self.engine.submit(generation.job)
        except Exception as error:
            self._emit(request_id, Failed.from_error(self._as_user_error(error)))
            return
        self._preparer.submit(generation.compile_call_grammar)

    def _as_user_error(self, error: Exception) -> MiniCPMError:
        if isinstance(error, RecursionError):
            return _too_deep()
        return as_user_error(error)

    def _emit(self, request_id: Hashable, event: Event) -> None:
        self._events.append((request_id, event))
        if isinstance(event, Finished | Failed):
            self._jobs.pop(request_id, None)


def _too_deep() -> InvalidRequestError:
    return InvalidRequestError("A schema or a call's arguments are nested too deeply.", "tools")
