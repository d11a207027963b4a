"""What the supervisor tells each child on its first line of input. Secrets travel here, never in arguments."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct
from msgspec.structs import replace

from minicpm_runtime.core.engine_options import EngineOptions
from minicpm_runtime.core.errors import ConfigError, MiniCPMError
from minicpm_runtime.core.server_options import ServerOptions
from minicpm_runtime.core.wire import ON_DEMAND_ROLES, ProcessStatus, Reload, Role

BACKEND_VARIABLE = "MINICPM_RUNTIME_BACKEND"


def wanted_backend() -> str | None:
    """Returns the backend that the environment forces, or None for the automatic choice."""
    wanted = os.environ.get(BACKEND_VARIABLE, "").strip().lower() or None
    if wanted not in (None, "webgpu", "llama.cpp"):
        raise ConfigError(f"{BACKEND_VARIABLE} is {wanted!r}; set it to webgpu or llama.cpp, or unset it")
    return wanted


class Placement(Struct, frozen=True):
    """One worker's model, its adapter, and its share of that adapter's memory."""

    model: str
    role: Role = "text"
    adapter: str | None = None
    share: float = 1  # of the adapter's memory, among the workers of its role
    spare_bytes: int = 0  # memory that a text worker leaves for the vision worker, if it can
    reserved_bytes: int = 0  # memory that the detector takes on the same adapter
    rating_tokens: int = 0  # KV cache reserved for the router's classifier

    def applied_to(self, options: EngineOptions) -> EngineOptions:
        return replace(options, adapter=self.adapter, scratch_tokens=self.rating_tokens)

    @contextmanager
    def explaining_failure(self) -> Iterator[None]:
        """Adds, to an error in fetching or loading the detector, the way to do without it."""
        try:
            yield
        except MiniCPMError as error:
            if self.role != "detector":
                raise
            raise MiniCPMError(
                f"cloud_redacted needs the detector {self.model}, which cannot run. {error} "
                'Or, to mask by patterns alone, set [redaction] model = "none".'
            ) from error

    @property
    def on_demand(self) -> bool:
        return self.role in ON_DEMAND_ROLES

    @property
    def initial_status(self) -> ProcessStatus:
        return ProcessStatus(self.role, self.model, "unloaded" if self.on_demand else "loading")


class WorkerSpec(Struct, frozen=True):
    """What a worker process loads, and where it binds its sockets."""

    placement: Placement
    options: EngineOptions
    socket_folder: str = ""
    taken_bytes: int = 0  # the memory budgets of the text workers on the same adapter


class KnownAnswer(Struct, frozen=True):
    """A prompt with the token ids that these models must encode it to, or greedily continue it with."""

    models: list[str]
    prompt: str
    prompt_ids: list[int] | None = None
    greedy_ids: list[int] | None = None


class ProbeSpec(Struct, frozen=True):
    """Asks a short-lived process to test an adapter, and to check that a model fits on it."""

    options: EngineOptions
    placement: Placement | None = None
    known_answers: list[KnownAnswer] = []  # checked only when the model is stored


class GatewaySpec(Struct, frozen=True):
    """What the gateway process serves, and where."""

    server: ServerOptions
    key: str
    config: Reload
    config_source: str
    workers: dict[str, Placement]
    routing_log: str | None = None
