"""`passthrough` with `policy = "cloud_redacted"`: redaction alone, with no local chat model."""

from collections.abc import Sequence
from typing import ClassVar, Literal

from minicpm_runtime.gateway.policy.verdict import Policy
from minicpm_runtime.gateway.settings import TargetName
from minicpm_runtime.gateway.strategies.base import Decision, Route, RoutingInput, Strategy


class RedactedPassthroughRoute(Route):
    """One target answers everything. The gate does the masking, as it does for any route with this policy."""

    algorithm: ClassVar[str] = "passthrough"

    policy: Literal["cloud_redacted"]
    target: TargetName

    @property
    def data_policy(self) -> Policy:
        return self.policy

    @property
    def answer_targets(self) -> Sequence[str]:
        return (self.target,)

    @property
    def embedder(self) -> str:
        return self.target

    def strategy(self) -> Strategy:
        # Imported here because its JSON Schema validator is slow to load, and every command reads the config.
        from minicpm_runtime.gateway.strategies.local_first.output_validator import OutputValidator

        def decide(inputs: RoutingInput) -> Decision:
            validator = OutputValidator(inputs.request, local=False, replaceable=False)
            return Decision(self.answer_targets, f"passthrough; {self.policy}", inputs.request, validator=validator)

        return decide
