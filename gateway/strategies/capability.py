"""`llm_classifier` in capability mode: a judge rates the weak model's chance before anyone answers."""

from collections.abc import Sequence
from typing import Annotated, ClassVar

import msgspec

from minicpm_runtime.gateway.settings import Fraction, Mistakes, TargetName
from minicpm_runtime.gateway.strategies.affinity import Affinity, ClassifierSettings
from minicpm_runtime.gateway.strategies.base import Decision, Route, RoutingInput, Strategy, with_fallbacks
from minicpm_runtime.gateway.strategies.effects import Effects
from minicpm_runtime.gateway.strategies.judge import Judge, JudgeFailure, task_view
from minicpm_runtime.gateway.strategies.prompts import CAPABILITY

_BOUNDARY_OF_RULE = {
    **{f"SUP-{number}": "supported" for number in range(1, 6)},
    **dict.fromkeys(("UNC-1", "UNC-2"), "uncertain"),
    **dict.fromkeys(("LIM-1", "LIM-2"), "unsupported"),
    "none": "unmatched",
}
_THRESHOLD_STEPS = {"supported": 0, "uncertain": 1, "unmatched": 1, "unsupported": 2}
_ROUNDING = 1e-9  # 0.1 + 2 * 0.1 must count as 0.3
_SCHEMA = {
    "type": "object",
    "properties": {
        "crux": {"type": "string", "minLength": 1},
        "primary_rule": {"type": "string", "enum": list(_BOUNDARY_OF_RULE)},
        "capability_boundary": {"type": "string", "enum": list(_THRESHOLD_STEPS)},
        "p_solve": {"type": "number", "minimum": 0, "maximum": 1},
    },
    "required": ["crux", "primary_rule", "capability_boundary", "p_solve"],
    "additionalProperties": False,
}


class CapabilityVerdict(msgspec.Struct, forbid_unknown_fields=True):
    crux: str
    primary_rule: str
    capability_boundary: str
    p_solve: Fraction

    def __post_init__(self) -> None:
        if not self.crux.strip() or _BOUNDARY_OF_RULE.get(self.primary_rule) != self.capability_boundary:
            raise ValueError("the verdict contradicts itself")


_read_verdict = msgspec.json.Decoder(CapabilityVerdict).decode


class CapabilitySettings(ClassifierSettings):
    base_threshold: Fraction
    threshold_step: Annotated[float, msgspec.Meta(ge=0)] = 0

    def mistakes(self) -> Mistakes:
        yield from super().mistakes()
        if self.base_threshold + 2 * self.threshold_step > 1 + _ROUNDING:
            most = (1 - self.base_threshold) / 2
            yield "threshold_step", f"base_threshold plus two steps passes 1; use at most {most:g}"

    def needs_strong(self, inputs: RoutingInput, judge: str) -> Effects[tuple[bool | None, str]]:
        """Says whether the task needs the strong model, and why. It is True if the judge fails, and None if unclear."""
        view = task_view(inputs.request, self.recent_turn_window)
        verdict = yield from Judge(self, (judge,), CAPABILITY, _SCHEMA).ask(inputs, view, _read_verdict)
        if isinstance(verdict, JudgeFailure):
            return (True if verdict is JudgeFailure.FAILED else None), verdict.value
        threshold = self.base_threshold + _THRESHOLD_STEPS[verdict.capability_boundary] * self.threshold_step
        strong = verdict.p_solve < threshold - _ROUNDING
        comparison = "below" if strong else "meets"
        return strong, f"{verdict.primary_rule}, p_solve {verdict.p_solve:g} {comparison} {threshold:g}"


class WeakOrStrongRoute(Route):
    """The targets that the capability and escalation modes share."""

    algorithm: ClassVar[str] = "llm_task_classifier"

    classifier_target: TargetName
    strong_target: TargetName
    weak_target: TargetName

    @property
    def answer_targets(self) -> Sequence[str]:
        return with_fallbacks([self.weak_target], [self.strong_target])

    @property
    def judge_targets(self) -> Sequence[str]:
        return (self.classifier_target,)


class CapabilityRoute(CapabilitySettings, WeakOrStrongRoute):
    @property
    def serialises_sessions(self) -> bool:
        return self.sticky

    def strategy(self) -> Strategy:
        affinity = Affinity[str](self)

        def decide(inputs: RoutingInput) -> Effects[Decision]:
            target, why = yield from affinity.choose(inputs, lambda _: self._classify(inputs))
            return Decision(with_fallbacks([target], self.answer_targets), why, inputs.request)

        return decide

    def _classify(self, inputs: RoutingInput) -> Effects[tuple[str, str]]:
        strong, why = yield from self.needs_strong(inputs, self.classifier_target)
        return (self.weak_target, f"weak: {why}") if strong is False else (self.strong_target, f"strong: {why}")
