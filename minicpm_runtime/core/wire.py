"""Every message between the supervisor, the gateway and the workers."""

from typing import Literal

from msgspec import Raw, Struct

from minicpm_runtime.core.engine_options import AdapterInfo, MemoryStats
from minicpm_runtime.core.events import Event

# Gateway to worker, as JSON over ZeroMQ: a schema may hold integers that MessagePack cannot.


class Submit(Struct, tag=True, array_like=True):
    key: int
    request: Raw  # decoded apart, so that a bad request fails alone


class Cancel(Struct, tag=True, array_like=True):
    key: int


Command = Submit | Cancel

# Worker to gateway, as MessagePack over ZeroMQ.


class TokenCount(Struct, tag=True):
    tokens: int


Reply = Event | TokenCount
Replies = list[tuple[int, Reply]]  # all that one step produced, by key


class Address(Struct, frozen=True):
    generate: str
    count: str  # served by a thread of its own, so that a count never waits for the GPU
    curve_key: bytes | None  # over TCP; only a caller that holds it can finish the handshake


# Child to supervisor, as JSON lines on the child's stdout. Any of them is a sign of life.


class Loading(Struct, tag=True):
    stage: str  # download, verify, upload, ...
    percent: int


class Ready(Struct, tag=True):
    address: Address | None = None
    adapter: AdapterInfo | None = None
    context_window: int | None = None
    memory: MemoryStats | None = None


class Pulse(Struct, tag=True):
    memory: MemoryStats | None = None


class Fatal(Struct, tag=True):
    cause: str


class Demand(Struct, tag=True):
    """The gateway needs a worker that runs on demand; or is done with the one at an address, and sends it no more."""

    worker: str
    done_with: Address | None = None


Report = Loading | Ready | Pulse | Fatal | Demand
PULSE_SECONDS = 1.0

# Supervisor to gateway, as JSON lines on the gateway's stdin.

State = Literal["loading", "ready", "restarting", "crash_loop", "unloading", "unloaded", "stopped"]


class ProcessStatus(Struct, frozen=True):
    role: Literal["gateway", "text", "vision"]
    model: str | None = None
    state: State = "loading"
    pid: int | None = None
    stage: str | None = None  # of loading
    loaded_percent: int = 0  # of that stage
    adapter: AdapterInfo | None = None
    memory: MemoryStats | None = None
    context_window: int | None = None
    failures: int = 0
    restarts: int = 0
    last_error: str | None = None


class WorkerNews(Struct, tag=True):
    worker: str
    status: ProcessStatus
    address: Address | None


class Drain(Struct, tag=True):
    """Stop listening, let the requests in flight end, and exit."""


class Reload(Struct, tag=True, frozen=True):
    config_text: str  # as it was checked: a restart never reads a half-edited file
    text_model: str | None
    vision_model: str | None


Order = WorkerNews | Drain | Reload
LAST_WORDS_SECONDS = 1.0  # after the workers stop, for the gateway to tell its callers so
