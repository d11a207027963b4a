"""A model on this machine's GPU, in this process."""

import os
import weakref
from pathlib import Path
from typing import Self, Unpack

from msgspec.structs import replace

from minicpm_runtime.core.conversation import Request
from minicpm_runtime.core.engine_options import AdapterInfo, MemoryStats
from minicpm_runtime.core.errors import DeviceLostError
from minicpm_runtime.library import loading
from minicpm_runtime.library.device_thread import LoadedModel
from minicpm_runtime.library.disposable import Disposable
from minicpm_runtime.library.event_queue import EventQueue
from minicpm_runtime.library.events import Routing
from minicpm_runtime.library.loading import Availability, LoadOptions
from minicpm_runtime.library.session import Session
from minicpm_runtime.library.waiting import Promise
from minicpm_runtime.manifests import LIBRARY_DEFAULT


class MiniCPM5ForCausalLM(Disposable):
    """A model loaded on the GPU by `from_pretrained`. Any thread may use it."""

    def __init__(self, loaded: LoadedModel, name: str = LIBRARY_DEFAULT) -> None:
        self._loaded = loaded
        self._backend = _LocalBackend(loaded, name)

    @classmethod
    def from_pretrained(cls, name: str | Path | None = None, /, **options: Unpack[LoadOptions]) -> Self:
        """Loads a model by manifest name, Hugging Face repo id, URL or path."""
        short_name = Path(str(name or LIBRARY_DEFAULT).partition("?")[0]).name  # a URL's query may hold a key
        return cls(loading.load(name, options), short_name)

    @staticmethod
    def check_availability(name: str | Path | None = None, /, **options: Unpack[LoadOptions]) -> Availability:
        """Says from its header alone whether the model would run here. If the check itself fails, the answer is yes."""
        return loading.check_availability(name, options)

    def create_session(self) -> Session:
        return Session(self._backend)

    @property
    def generation_config(self) -> dict[str, bool]:
        return {"do_sample": False}

    @property
    def context_length(self) -> int:
        """The most tokens of prompt and reply together."""
        return self._loaded.model.engine.context_window

    @property
    def lost(self) -> Promise[DeviceLostError]:
        """A future, also awaitable, that resolves if the GPU device is lost."""
        return self._loaded.lost

    def device_info(self) -> AdapterInfo:
        return self._loaded.model.engine.adapter

    def memory_stats(self) -> MemoryStats:
        return self._loaded.thread.call(self._loaded.model.engine.memory).result()

    def dispose(self) -> None:
        """Cancels every turn and frees the GPU's memory."""
        if os.getpid() == self._loaded.thread.pid:
            self._loaded.thread.call(self._loaded.close).result()


class _LocalBackend:
    """Runs sessions' turns on a loaded model, which is freed once the model, its sessions and turns are gone."""

    def __init__(self, loaded: LoadedModel, name: str) -> None:
        self._loaded = loaded
        self._name = name
        weakref.finalize(self, loaded.thread.post, loaded.close).atexit = False

    def start(self, request: Request, queue: EventQueue) -> None:
        if request.sampling.temperature is None and not self._loaded.model.chat.profile.sampling.temperature:
            # The caller asked to sample, and neither the caller nor the model's profile gives a temperature.
            request = replace(request, sampling=replace(request.sampling, temperature=1.0))
        queue.routing = Routing(self._name, "loaded in this process")
        self._loaded.start(request, queue)

    def count_tokens(self, request: Request) -> int:
        return self._loaded.model.count_tokens(request)
