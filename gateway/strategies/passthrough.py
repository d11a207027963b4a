"""`passthrough`: one target answers everything."""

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

    @property
    def embedder(self) -> str:
        return self.target

    def strategy(self) -> Strategy:
        return lambda inputs: Decision(self.answer_targets, "passthrough", inputs.request)
