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
from minicpm_runtime.library.device_thread import Resident
from minicpm_runtime.library.disposable import Disposable
from minicpm_runtime.library.feed import Feed
from minicpm_runtime.library.loading import Availability, LoadOptions
from minicpm_runtime.library.session import Session
from minicpm_runtime.library.waiting import Promise


class MiniCPM5ForCausalLM(Disposable):
    """Create one with `from_pretrained`. Any thread may use it."""

    def __init__(self, resident: Resident) -> None:
        self._resident = resident
        self._backend = _Lease(resident)

    @classmethod
    def from_pretrained(cls, name: str | Path | None = None, /, **options: Unpack[LoadOptions]) -> Self:
        """Load a model by manifest name, Hugging Face repo id, URL or path."""
        return cls(loading.load(name, options))

    @staticmethod
    def check_availability(name: str | Path | None = None, /, **options: Unpack[LoadOptions]) -> Availability:
        """Whether the model would run here, from its header alone. If the check itself fails, the answer is yes."""
        return loading.check_availability(name, options)

    def create_session(self) -> Session:
        return Session(self._backend)

    @property
    def generation_config(self) -> dict[str, bool]:
        return {"do_sample": False}

    @property
    def context_length(self) -> int:
        """The most tokens of prompt and reply together."""
        return self._resident.model.engine.context_window

    @property
    def lost(self) -> Promise[DeviceLostError]:
        """A future, also awaitable, that resolves if the GPU device is lost."""
        return self._resident.lost

    def device_info(self) -> AdapterInfo:
        return self._resident.model.engine.adapter

    def memory_stats(self) -> MemoryStats:
        return self._resident.thread.call(self._resident.model.engine.memory).result()

    def dispose(self) -> None:
        """Cancel every turn and free the GPU's memory."""
        if os.getpid() == self._resident.thread.pid:
            self._resident.thread.call(self._resident.close).result()


class _Lease:
    """Held by the model, its sessions and their turns. When the last of them is dropped, the memory is freed."""

    def __init__(self, resident: Resident) -> None:
        self._resident = resident
        weakref.finalize(self, resident.thread.post, resident.close).atexit = False

    def start(self, request: Request, feed: Feed) -> None:
        if request.sampling.temperature is None and not self._resident.model.chat.profile.sampling.temperature:
            request.sampling = replace(request.sampling, temperature=1.0)  # asked to sample, with no settings to go by
        self._resident.start(request, feed)

    def count_tokens(self, request: Request) -> int:
        return self._resident.model.count_tokens(request)
