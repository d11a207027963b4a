"""One target for everything."""

from collections.abc import Sequence
from typing import ClassVar

from minicpm_runtime.gateway.settings import TargetName
from minicpm_runtime.gateway.strategies.base import Decision, DelegatingRoute, Strategy


class PassthroughRoute(DelegatingRoute):
    algorithm: ClassVar[str] = "passthrough"

    target: TargetName

    @property
    def answer_targets(self) -> Sequence[str]:
        return (self.target,)

    def strategy(self) -> Strategy:
        targets = (self.target,)
        return lambda turn: Decision(targets, "passthrough", turn.request)
