"""A loaded text model: requests in, events out. One thread owns it, as it does the engine."""

import logging
import os
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from contextlib import ExitStack
from functools import partial
from typing import Any

from minicpm_runtime.core.conversation import Request
from minicpm_runtime.core.engine_options import EngineOptions
from minicpm_runtime.core.errors import InvalidRequestError, MiniCPMError, OverloadedError, as_user_error
from minicpm_runtime.core.events import Event, Failed, Finished, Usage
from minicpm_runtime.core.profile import Profile
from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.worker.background import Pool, in_background
from minicpm_runtime.worker.chat.chat_format import ChatFormat
from minicpm_runtime.worker.chat.generation import Generation
from minicpm_runtime.worker.engine_interface import EngineInterface
from minicpm_runtime.worker.job import Job
from minicpm_runtime.worker.scheduler import MAX_WAITING

IDLE_WAIT_SECONDS = 0.005  # for a prompt that is being prepared, before the caller may look for other work

log = logging.getLogger(__name__)


class LocalModel:
    def __init__(self, chat: ChatFormat, engine: EngineInterface) -> None:
        self.chat = chat
        self.engine = engine
        self.deliver_invalid_calls = False  # for a caller who validates each call and tells the model what is wrong
        self._jobs: dict[Hashable, Job] = {}
        self._events: list[tuple[Any, Event]] = []
        # Tokenising a new prompt or compiling a grammar takes long, and running replies must not wait for it.
        self._preparer = Pool(1, "prepare")
        self._preparing: dict[Hashable, Future[Generation]] = {}  # oldest first

    @classmethod
    def load(
        cls,
        file: GgufFile | str | os.PathLike[str],
        profile: Profile,
        options: EngineOptions,
        on_progress: Callable[[int, int], None] | None = None,
        projector: str | os.PathLike[str] | None = None,
    ) -> "LocalModel":
        """With the path of its projector, a vision model takes media."""
        file = file if isinstance(file, GgufFile) else GgufFile.open(file)
        if projector:
            from minicpm_runtime.worker.vision.model import VisionModel

            return VisionModel.load_pair(file, projector, profile, options, on_progress or (lambda *_: None))
        from minicpm_runtime.worker.engine import Engine  # only the process that owns a device loads wgpu

        def read_chat_format() -> ChatFormat:
            chat = ChatFormat(file.metadata, profile)
            log.debug("tokenizer built")
            return chat

        with ExitStack() as on_failure:
            chat = in_background(read_chat_format)
            engine = Engine.load(file, options, on_progress)
            on_failure.callback(engine.close)
            model = cls(chat.result(), engine)
            on_failure.pop_all()
        return model

    @property
    def busy(self) -> bool:
        return bool(self._events or self._preparing) or self.engine.busy

    def submit(self, key: Hashable, request: Request) -> None:
        """Every request ends in one Finished or Failed from `step`, a refused one too."""
        emit, window = partial(self._emit, key), self.engine.context_window
        prepare = partial(Generation, self.chat, request, window, emit, not self.deliver_invalid_calls)
        if len(self._preparing) >= MAX_WAITING:
            emit(Failed.from_error(OverloadedError(f"{MAX_WAITING} requests are already waiting. Try again shortly.")))
        elif self._jobs or self._preparing:
            self._preparing[key] = self._preparer.submit(prepare)
        else:
            self._start(key, prepare)

    def cancel(self, key: Hashable) -> None:
        if job := self._jobs.get(key):
            self.engine.cancel(job)
        elif preparing := self._preparing.pop(key, None):
            preparing.cancel()
            self._emit(key, Finished("cancelled", Usage()))

    def step(self) -> list[tuple[Any, Event]]:
        """Raises DeviceLostError; the Failed events of the requests that it ended come from the next call."""
        if self._preparing:
            self._start_prepared()
        if self.engine.busy:
            self.engine.step()
        events, self._events = self._events, []
        return events

    def count_tokens(self, request: Request) -> int:
        """Safe from any thread."""
        try:
            return len(self.chat.prompt(request).tokens)
        except RecursionError as error:
            raise _too_deep() from error

    def rest(self) -> None:
        """For an idle moment. This holds the GIL, so if it is left until a grammar is needed, all replies pause."""
        self.chat.grammars.tokenizer()

    def close(self) -> None:
        self._preparer.shutdown(cancel_futures=True)
        self.engine.close()

    def _start_prepared(self) -> None:
        for key, preparing in list(self._preparing.items()):
            if not (self.engine.busy or self._events):
                wait([preparing], IDLE_WAIT_SECONDS)
            if not preparing.done():
                return
            self._start(key, self._preparing.pop(key).result)

    def _start(self, key: Hashable, prepare: Callable[[], Generation]) -> None:
        try:
            generation = prepare()
            self._jobs[key] = generation.job
            self.engine.submit(generation.job)
        except Exception as error:
            self._emit(key, Failed.from_error(self._explained(error)))
            return
        self._preparer.submit(generation.compile_call_grammar)

    def _explained(self, error: Exception) -> MiniCPMError:
        if isinstance(error, RecursionError):
            return _too_deep()
        return as_user_error(error)

    def _emit(self, key: Hashable, event: Event) -> None:
        self._events.append((key, event))
        if isinstance(event, Finished | Failed):
            self._jobs.pop(key, None)


def _too_deep() -> InvalidRequestError:
    return InvalidRequestError("A schema or a call's arguments are nested too deeply.", "tools")
