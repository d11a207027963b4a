"""Whatever can answer a request: a worker or an HTTP upstream."""

from collections.abc import AsyncGenerator
from typing import Protocol

from minicpm_runtime.core.conversation import JsonObject, Request
from minicpm_runtime.core.events import Event


class Target(Protocol):
    @property
    def context_window(self) -> int | None: ...

    @property
    def healthy(self) -> bool: ...

    def generate(self, request: Request) -> AsyncGenerator[list[Event], None]:
        """Events, batched as they arrived, ending in Finished or Failed. Closing the generator stops the work."""

    async def count_tokens(self, request: Request) -> int: ...


class Workers(Protocol):
    """The gateway's view of the supervised workers."""

    @property
    def targets(self) -> dict[str, Target]:
        """By model name."""

    @property
    def ready(self) -> bool: ...

    def status(self) -> list[JsonObject]: ...
