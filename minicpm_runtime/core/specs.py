"""What the supervisor tells each child on its first line of input. Secrets travel here, never in arguments."""

import os
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from minicpm_runtime.core.engine_options import EngineOptions
from minicpm_runtime.core.errors import ConfigError
from minicpm_runtime.core.wire import ProcessStatus, Reload
from minicpm_runtime.runtime.listening import Listening

BACKEND_VARIABLE = "MINICPM_RUNTIME_BACKEND"


def wanted_backend() -> str | None:
    wanted = os.environ.get(BACKEND_VARIABLE, "").strip().lower() or None
    if wanted not in (None, "webgpu", "llama.cpp"):
        raise ConfigError(f"{BACKEND_VARIABLE} is {wanted!r}; set it to webgpu or llama.cpp, or unset it")
    return wanted


class Placement(Struct, frozen=True):
    model: str
    role: Literal["text", "vision"] = "text"  # resident, or run on demand
    adapter: str | None = None
    share: float = 1  # of the adapter's memory, among the workers of its role
    spare_bytes: int = 0  # to leave for vision, if it can
    rating_tokens: int = 0  # of its cache, to keep for the routes that it classifies for

    def applied_to(self, options: EngineOptions) -> EngineOptions:
        return replace(options, adapter=self.adapter, transient_tokens=self.rating_tokens)

    @property
    def first_status(self) -> ProcessStatus:
        return ProcessStatus(self.role, self.model, "unloaded" if self.role == "vision" else "loading")


class WorkerSpec(Struct, frozen=True):
    placement: Placement
    options: EngineOptions
    socket_folder: str = ""
    taken_bytes: int = 0  # what the text workers on its adapter may grow to


class KnownAnswer(Struct, frozen=True):
    models: list[str]
    prompt: str
    prompt_ids: list[int] | None = None
    greedy_ids: list[int] | None = None


class ProbeSpec(Struct, frozen=True):
    """Test the adapter, and see whether a model, stored or not, fits on it."""

    options: EngineOptions
    placement: Placement | None = None
    known_answers: list[KnownAnswer] = []  # to ask of a stored model


class GatewaySpec(Struct, frozen=True):
    listening: Listening
    key: str
    serving: Reload
    config_source: str
    workers: dict[str, Placement]
    routing_log: str | None = None
