"""The interface of a model that answers requests, and the gateway's view of its workers."""

from collections.abc import Mapping
from typing import Protocol

from msgspec import Struct

from minicpm_runtime.core.conversation import JsonObject, Request
from minicpm_runtime.core.encoding import DetectedToken, Embeddings
from minicpm_runtime.core.events import Batches
from minicpm_runtime.core.wire import Tokens


class Target(Protocol):
    @property
    def context_window(self) -> int | None: ...

    @property
    def healthy(self) -> bool: ...

    def generate(self, request: Request) -> Batches:
        """Yields batches of events, ending in Finished or Failed. Closing the generator stops the work."""

    async def count_tokens(self, request: Request) -> int: ...

    async def tokenize(self, request: Request) -> Tokens: ...


class SpanDetector(Protocol):
    async def detect(self, texts: list[str], threshold: float = 0.5) -> list[list[DetectedToken]]:
        """Returns each text's tokens that may be private. Raises MiniCPMError if the model cannot run."""


class Embedder(Protocol):
    async def embed(self, inputs: list[str | list[int]]) -> Embeddings:
        """Raises MiniCPMError: with status 400 for an input that is past the window or has an unknown token id."""


class TargetState(Struct, frozen=True):
    """What routing knows about a target at one moment."""

    healthy: bool = True
    context_window: int | None = None
    in_flight: int = 0
    digest: str | None = None  # the SHA-256 of the file that our own worker has loaded


class Workers(Protocol):
    """The gateway's view of the supervised workers."""

    @property
    def targets(self) -> dict[str, Target]:
        """The workers as targets, by model name."""

    @property
    def detector(self) -> SpanDetector | None:
        """The privacy detector, if the config needs one."""

    @property
    def embedders(self) -> Mapping[str, Embedder]:
        """The embedding models, by name."""

    @property
    def ready(self) -> bool: ...

    def status(self) -> list[JsonObject]: ...
