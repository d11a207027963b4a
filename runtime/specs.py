"""What the supervisor tells each child on its first line of input. Secrets travel here, never in arguments."""

from msgspec import Struct

from minicpm_runtime.profile import Profile
from minicpm_runtime.runtime.listening import Listening
from minicpm_runtime.worker.options import EngineOptions


class WorkerSpec(Struct, frozen=True):
    path: str
    profile: Profile
    options: EngineOptions
    socket_folder: str


class KnownAnswer(Struct, frozen=True):
    models: list[str]
    prompt: str
    prompt_ids: list[int] | None = None
    greedy_ids: list[int] | None = None


class ProbeSpec(Struct, frozen=True):
    """Test the adapter, and see whether a model, stored or not, fits on it."""

    options: EngineOptions
    model: str | None = None
    known_answers: list[KnownAnswer] = []  # to ask of a stored model


class GatewaySpec(Struct, frozen=True):
    listening: Listening
    key: str
    config_text: str  # as it was checked: a restart never reads a half-edited file
    config_source: str
    text_model: str | None
    worker_models: list[str]
    routing_log: str | None = None
