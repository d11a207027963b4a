"""Answers `OK` and calls nothing."""

from typing import ClassVar

from minicpm_runtime.gateway.strategies.base import Decision, Reply, Route, Strategy


class NoopRoute(Route):
    algorithm: ClassVar[str] = "noop"

    def strategy(self) -> Strategy:
        return lambda turn: Decision((), "noop", turn.request, Reply.of_text("", "OK"))
