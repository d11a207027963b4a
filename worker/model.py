"""A loaded text model: requests in, events out. One thread owns it, as it does the engine."""

import os
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

from minicpm_runtime.conversation import Request
from minicpm_runtime.errors import ContextOverflowError, InvalidRequestError, MiniCPMError
from minicpm_runtime.events import Event, Failed, Finished
from minicpm_runtime.profile import Profile
from minicpm_runtime.worker.chat.chat_format import ChatFormat, PromptTooLargeError
from minicpm_runtime.worker.chat.generation import Generation
from minicpm_runtime.worker.files.gguf_file import GgufFile
from minicpm_runtime.worker.job import Job
from minicpm_runtime.worker.options import EngineOptions

if TYPE_CHECKING:
    from minicpm_runtime.worker.engine import Engine


class LocalModel:
    def __init__(self, chat: ChatFormat, engine: "Engine") -> None:
        self.chat = chat
        self.engine = engine
        self.deliver_invalid_calls = False  # for a caller who validates each call and tells the model what is wrong
        self._jobs: dict[Hashable, Job] = {}
        self._events: list[tuple[Any, Event]] = []

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        profile: Profile,
        options: EngineOptions,
        on_progress: Callable[[int, int], None] | None = None,
        projector: str | os.PathLike[str] | None = None,
    ) -> "LocalModel":
        """With the path of its projector, a vision model takes media."""
        if projector:
            from minicpm_runtime.worker.vision.model import VisionModel

            return VisionModel.load_pair(path, projector, profile, options, on_progress or (lambda *_: None))
        from minicpm_runtime.worker.engine import Engine  # only the process that owns a device loads wgpu

        file = GgufFile.open(path)
        return cls(ChatFormat(file.metadata, profile), Engine.load(file, options, on_progress))

    @property
    def busy(self) -> bool:
        return bool(self._events) or self.engine.busy

    def submit(self, key: Hashable, request: Request) -> None:
        """Every request ends in one Finished or Failed from `step`, a refused one too."""

        def emit(event: Event) -> None:
            self._events.append((key, event))
            if isinstance(event, Finished | Failed):
                self._jobs.pop(key, None)

        window = self.engine.context_window
        try:
            self._jobs[key] = Generation(self.chat, request, window, emit, not self.deliver_invalid_calls).job
            self.engine.submit(self._jobs[key])
        except PromptTooLargeError as error:
            emit(Failed.from_error(ContextOverflowError(error.estimated_tokens, window)))
        except RecursionError:
            emit(Failed.from_error(_too_deep()))
        except MiniCPMError as error:
            emit(Failed.from_error(error))

    def cancel(self, key: Hashable) -> None:
        if job := self._jobs.get(key):
            self.engine.cancel(job)

    def step(self) -> list[tuple[Any, Event]]:
        """Raises DeviceLostError; the Failed events of the requests that it ended come from the next call."""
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

    def close(self) -> None:
        self.engine.close()


def _too_deep() -> InvalidRequestError:
    return InvalidRequestError("A schema or a call's arguments are nested too deeply.", "tools")
