"""Every message between the supervisor, the gateway and the workers."""

from typing import Literal

from msgspec import Raw, Struct

from minicpm_runtime.core.encoding import Detections, Embeddings
from minicpm_runtime.core.engine_options import AdapterInfo, MemoryStats
from minicpm_runtime.core.events import Event, Failed, Finished

# Gateway to worker, as JSON over ZeroMQ: a schema may hold integers that MessagePack cannot.


class Submit(Struct, tag=True, array_like=True):
    """Starts a request. `request_id` identifies it in the worker's outputs and in Cancel."""

    request_id: int
    request: Raw  # decoded separately, so that a bad request fails alone


class Tokenize(Submit):
    """Asks the socket that counts tokens for the tokens themselves."""


class Cancel(Struct, tag=True, array_like=True):
    request_id: int


WorkerCommand = Submit | Tokenize | Cancel

# Worker to gateway, as MessagePack over ZeroMQ.


class TokenCount(Struct, tag=True):
    tokens: int


class Tokens(Struct, tag=True):
    ids: list[int]
    pieces: dict[int, bytes]  # by id


WorkerOutput = Event | TokenCount | Tokens | Detections | Embeddings
FINAL_OUTPUTS = (Finished, Failed, TokenCount, Tokens, Detections, Embeddings)
StepOutputs = list[tuple[int, WorkerOutput]]  # the outputs of one engine step, each with its request's id


class Address(Struct, frozen=True):
    """The ZeroMQ endpoints of a worker."""

    generate: str
    count: str  # served by a thread of its own, so that a count never waits for the GPU
    curve_key: bytes | None  # the CURVE public key that a client needs to connect over TCP; None over IPC


# Child to supervisor, as JSON lines on the child's stdout. Any of them counts as a heartbeat.


class Loading(Struct, tag=True):
    stage: str  # download, verify, upload, ...
    percent: int


class Capabilities(Struct, frozen=True):
    """What a loaded language model can do, beside calling tools."""

    reasoning: bool
    vision: bool


class Ready(Struct, tag=True):
    address: Address | None = None
    adapter: AdapterInfo | None = None
    context_window: int | None = None
    memory: MemoryStats | None = None
    bytes_per_second: int | None = None  # of a detector on a software adapter
    capabilities: Capabilities | None = None
    digest: str | None = None  # the SHA-256 of the model's file


class Heartbeat(Struct, tag=True):
    memory: MemoryStats | None = None


class Fatal(Struct, tag=True):
    """Says why the child is about to exit."""

    cause: str
    device_lost: bool = False


class LoadWorker(Struct, tag=True):
    """The gateway has a request for an on-demand worker that is not running."""

    worker: str


class UnloadWorker(Struct, tag=True):
    """The on-demand worker at this address is idle, and the gateway will send it nothing more."""

    worker: str
    address: Address


ChildMessage = Loading | Ready | Heartbeat | Fatal | LoadWorker | UnloadWorker
HEARTBEAT_SECONDS = 1.0

# Supervisor to gateway, as JSON lines on the gateway's stdin.

Role = Literal["text", "vision", "detector", "embedding"]
ON_DEMAND_ROLES = ("vision", "embedding")  # loaded by a request and unloaded when idle; the others always run
State = Literal["loading", "ready", "restarting", "crash_loop", "unloading", "unloaded", "stopped"]


class ProcessStatus(Struct, frozen=True):
    role: Role | Literal["gateway"]
    model: str | None = None
    state: State = "loading"
    pid: int | None = None
    stage: str | None = None  # of loading
    loaded_percent: int = 0  # of that stage
    adapter: AdapterInfo | None = None
    memory: MemoryStats | None = None
    context_window: int | None = None
    bytes_per_second: int | None = None  # of a detector on a software adapter
    failures: int = 0
    restarts: int = 0
    last_error: str | None = None
    capabilities: Capabilities | None = None
    digest: str | None = None  # the SHA-256 of the file that it loaded

    @property
    def listed(self) -> bool:
        """Whether `status` shows it. Every embedding model has a worker on demand, which shows once it is used."""
        return (
            self.role != "embedding" or self.state not in ("unloaded", "stopped") or bool(self.adapter or self.failures)
        )


class WorkerUpdate(Struct, tag=True):
    """Tells the gateway a worker's new status and address."""

    worker: str
    status: ProcessStatus
    address: Address | None


class Drain(Struct, tag=True):
    """Tells the gateway to stop listening, let the requests in flight end, and exit."""


class Reload(Struct, tag=True, frozen=True):
    """Gives the gateway a new config, and the models that it names."""

    config_text: str  # the validated text, so that a restart never reads a half-edited file
    text_model: str | None
    vision_model: str | None


ControlMessage = WorkerUpdate | Drain | Reload
SHUTDOWN_GRACE_SECONDS = 1.0  # lets the gateway send its callers an error after the workers stop
