"""`noop`: answers `OK` and calls nothing."""

from typing import ClassVar

from minicpm_runtime.gateway.strategies.base import Decision, Route, Strategy
from minicpm_runtime.gateway.strategies.effects import BufferedReply


class NoopRoute(Route):
    algorithm: ClassVar[str] = "noop"

    def strategy(self) -> Strategy:
        return lambda inputs: Decision((), "noop", inputs.request, BufferedReply.of_text(None, "OK"))
