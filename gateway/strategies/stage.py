"""`stage_router` and `auto`: tool calls and their results pick the tier, mostly with no model call."""

from collections.abc import Sequence
from typing import ClassVar, Literal

from minicpm_runtime.gateway.session import IDLE_SECONDS, SessionCache
from minicpm_runtime.gateway.settings import Count, Fraction, Prose, Table, TargetName
from minicpm_runtime.gateway.strategies.base import (
    Decision,
    DelegatingRoute,
    Route,
    RoutingInput,
    Strategy,
    with_fallbacks,
)
from minicpm_runtime.gateway.strategies.capability import CapabilitySettings
from minicpm_runtime.gateway.strategies.effects import Effects
from minicpm_runtime.gateway.strategies.history import with_note, with_system_prompt
from minicpm_runtime.gateway.strategies.signals import CRITICAL, Signals, read_signals
from minicpm_runtime.gateway.strategies.tool_kinds import ToolSemantics


class HandoffNotes(Table):
    """Notes that are added to a request when it changes tier."""

    ignores_unknown_keys: ClassVar[bool] = True

    escalation_note: str
    deescalation_note: str | None = None
    only_on_wrong_signal_escalation: bool = True

    def note(self, capable: bool, source: str) -> str | None:
        if not capable:
            return self.deescalation_note if source == "dimensions" else None
        held = source == "capable_hold" and not self.only_on_wrong_signal_escalation
        return self.escalation_note if held or source in ("override", "dimensions") else None


class TierSettings(Table):
    capable_target: TargetName
    efficient_target: TargetName

    @property
    def answer_targets(self) -> Sequence[str]:
        return with_fallbacks([self.efficient_target], [self.capable_target])


class StageSettings(TierSettings):
    confidence_threshold: Fraction
    recent_turn_window: Count = 3
    capable_hold_turns: Count = 2
    tool_semantics: ToolSemantics = ToolSemantics()
    handoff_notes: HandoffNotes | None = None
    capable_system_prompt: Prose | None = None
    efficient_system_prompt: Prose | None = None


class StageClassifier(CapabilitySettings):
    target: TargetName


class StageRules:
    """Picks a tier from tool signals, and holds an agent on the capable tier for some turns after it escalates."""

    def __init__(self, settings: StageSettings) -> None:
        self._settings = settings
        self._kinds = settings.tool_semantics.kinds()
        self._holds = SessionCache[int](IDLE_SECONDS)

    def by_signals(self, inputs: RoutingInput) -> Decision | None:
        """Returns the decision of the first rule that applies, or None if no signal is clear."""
        settings, session = self._settings, inputs.session
        signals = read_signals(inputs.request, max(settings.recent_turn_window, 1), self._kinds)
        _record_signals(inputs, signals)
        key = (session.id, session.agent) if session.id else None
        hold = self._holds.get(key, inputs.now)
        if hold and not signals.tests_passed:
            decision, hold = self.decision(inputs, True, "capable_hold", "after a recent escalation"), hold - 1
        elif override := _override_reason(signals):
            decision, hold = self.decision(inputs, True, "override", override), settings.capable_hold_turns
        elif abs(signals.score) > settings.confidence_threshold:
            capable = signals.score > 0
            decision = self.decision(inputs, capable, "dimensions", f"score {signals.score:.2f}")
            hold = settings.capable_hold_turns if capable else 0
        else:
            decision, hold = None, 0
        if hold and not session.final:
            self._holds.put(key, hold, inputs.now)
        else:
            self._holds.discard(key)
        return decision

    def decision(self, inputs: RoutingInput, capable: bool, source: str, why: str) -> Decision:
        settings = self._settings
        target = settings.capable_target if capable else settings.efficient_target
        request = with_note(
            inputs.request, settings.handoff_notes.note(capable, source) if settings.handoff_notes else None
        )
        request = with_system_prompt(
            request, settings.capable_system_prompt if capable else settings.efficient_system_prompt
        )
        inputs.metrics.count("stage_router_routing_decisions_total", source, inputs.targets[target].id)
        rationale = f"{'capable' if capable else 'efficient'} by {source}: {why}"
        return Decision(with_fallbacks([target], settings.answer_targets), rationale, request)


class StageRoute(StageSettings, DelegatingRoute):
    algorithm: ClassVar[str] = "stage_router"

    picker: Literal["efficient_first", "capable_first"]
    classifier: StageClassifier | None = None

    @property
    def judge_targets(self) -> Sequence[str]:
        return (self.classifier.target,) if self.classifier else ()

    def strategy(self) -> Strategy:
        stage = StageRules(self)

        def by_default(inputs: RoutingInput, why: str) -> Decision:
            return stage.decision(inputs, self.picker == "capable_first", "fall_open", why)

        def by_judge(inputs: RoutingInput, classifier: StageClassifier) -> Effects[Decision]:
            capable, why = yield from classifier.needs_strong(inputs, classifier.target)
            return (
                by_default(inputs, why) if capable is None else stage.decision(inputs, capable, "llm-classifier", why)
            )

        def decide(inputs: RoutingInput) -> Decision | Effects[Decision]:
            if decision := stage.by_signals(inputs):
                return decision
            return by_judge(inputs, self.classifier) if self.classifier else by_default(inputs, "no clear signal")

        return decide


AUTO_CONFIDENCE_THRESHOLD = 0.5


class AutoRoute(TierSettings, Route):
    algorithm: ClassVar[str] = "stage_router"

    def strategy(self) -> Strategy:
        return StageRoute(
            id=self.id,
            capable_target=self.capable_target,
            efficient_target=self.efficient_target,
            picker="efficient_first",
            confidence_threshold=AUTO_CONFIDENCE_THRESHOLD,
        ).strategy()


def _override_reason(signals: Signals) -> str | None:
    if signals.severity >= CRITICAL:
        return "a tool ran out of memory"
    if signals.repeated_failure:
        return "the same failure twice"
    return "the history was compacted" if signals.compacted else None


def _record_signals(inputs: RoutingInput, signals: Signals) -> None:
    observe, score = inputs.metrics.observe, signals.score
    observe((score + 1) / 2, "stage_router_probability")
    observe(abs(score), "stage_router_confidence")
    observe(signals.severity, "stage_router_severity")
    observe(signals.spinning, "stage_router_spinning")
    observe(signals.exploring, "stage_router_exploring")
    observe(signals.production, "stage_router_production_intensity")
