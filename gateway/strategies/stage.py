"""`stage_router` and `auto`: tool calls and their results pick the tier, mostly with no model call."""

from collections.abc import Sequence
from typing import ClassVar, Literal

from minicpm_runtime.gateway.session import IDLE_SECONDS, Memory
from minicpm_runtime.gateway.settings import Count, Fraction, Prose, Table, TargetName
from minicpm_runtime.gateway.strategies.base import Decision, DelegatingRoute, Route, Steps, Strategy, Turn, preferring
from minicpm_runtime.gateway.strategies.capability import CapabilityKeys
from minicpm_runtime.gateway.strategies.history import with_note, with_system_prompt
from minicpm_runtime.gateway.strategies.signals import CRITICAL, Signals, read_signals
from minicpm_runtime.gateway.strategies.tool_kinds import ToolSemantics


class HandoffNotes(Table):
    ignores_unknown_keys: ClassVar[bool] = True

    escalation_note: str
    deescalation_note: str | None = None
    only_on_wrong_signal_escalation: bool = True

    def note(self, capable: bool, source: str) -> str | None:
        if not capable:
            return self.deescalation_note if source == "dimensions" else None
        held = source == "capable_hold" and not self.only_on_wrong_signal_escalation
        return self.escalation_note if held or source in ("override", "dimensions") else None


class Tiers(Table):
    capable_target: TargetName
    efficient_target: TargetName

    @property
    def answer_targets(self) -> Sequence[str]:
        return preferring([self.efficient_target], [self.capable_target])


class StageKeys(Tiers):
    confidence_threshold: Fraction
    recent_turn_window: Count = 3
    capable_hold_turns: Count = 2
    tool_semantics: ToolSemantics = ToolSemantics()
    handoff_notes: HandoffNotes | None = None
    capable_system_prompt: Prose | None = None
    efficient_system_prompt: Prose | None = None


class StageClassifier(CapabilityKeys):
    target: TargetName


class Stage:
    """The rules that need no judge, and the holds that they start."""

    def __init__(self, keys: StageKeys) -> None:
        self._keys = keys
        self._kinds = keys.tool_semantics.kinds()
        self._holds = Memory[int](IDLE_SECONDS)

    def by_signals(self, turn: Turn) -> Decision | None:
        keys, session = self._keys, turn.session
        signals = read_signals(turn.request, max(keys.recent_turn_window, 1), self._kinds)
        _record(turn, signals)
        key = (session.id, session.agent) if session.id else None
        hold = self._holds.recall(key, turn.now)
        if hold and not signals.tests_passed:
            decision, hold = self.decision(turn, True, "capable_hold", "after a recent escalation"), hold - 1
        elif emergency := _emergency(signals):
            decision, hold = self.decision(turn, True, "override", emergency), keys.capable_hold_turns
        elif abs(signals.score) > keys.confidence_threshold:
            capable = signals.score > 0
            decision = self.decision(turn, capable, "dimensions", f"score {signals.score:.2f}")
            hold = keys.capable_hold_turns if capable else 0
        else:
            decision, hold = None, 0
        if hold and not session.final:
            self._holds.keep(key, hold, turn.now)
        else:
            self._holds.forget(key)
        return decision

    def decision(self, turn: Turn, capable: bool, source: str, why: str) -> Decision:
        keys = self._keys
        target = keys.capable_target if capable else keys.efficient_target
        request = with_note(turn.request, keys.handoff_notes.note(capable, source) if keys.handoff_notes else None)
        request = with_system_prompt(request, keys.capable_system_prompt if capable else keys.efficient_system_prompt)
        turn.metrics.count("stage_router_routing_decisions_total", source, turn.targets[target].id)
        rationale = f"{'capable' if capable else 'efficient'} by {source}: {why}"
        return Decision(preferring([target], keys.answer_targets), rationale, request)


class StageRoute(StageKeys, DelegatingRoute):
    algorithm: ClassVar[str] = "stage_router"

    picker: Literal["efficient_first", "capable_first"]
    classifier: StageClassifier | None = None

    @property
    def judge_targets(self) -> Sequence[str]:
        return (self.classifier.target,) if self.classifier else ()

    def strategy(self) -> Strategy:
        stage = Stage(self)

        def by_default(turn: Turn, why: str) -> Decision:
            return stage.decision(turn, self.picker == "capable_first", "fall_open", why)

        def by_judge(turn: Turn, classifier: StageClassifier) -> Steps[Decision]:
            capable, why = yield from classifier.needs_strong(turn, classifier.target)
            return by_default(turn, why) if capable is None else stage.decision(turn, capable, "llm-classifier", why)

        def decide(turn: Turn) -> Decision | Steps[Decision]:
            if decision := stage.by_signals(turn):
                return decision
            return by_judge(turn, self.classifier) if self.classifier else by_default(turn, "no clear signal")

        return decide


class AutoRoute(Tiers, Route):
    algorithm: ClassVar[str] = "stage_router"

    def strategy(self) -> Strategy:
        return StageRoute(
            id=self.id,
            capable_target=self.capable_target,
            efficient_target=self.efficient_target,
            picker="efficient_first",
            confidence_threshold=0.5,
        ).strategy()


def _emergency(signals: Signals) -> str | None:
    if signals.severity >= CRITICAL:
        return "a tool ran out of memory"
    if signals.repeated_failure:
        return "the same failure twice"
    return "the history was compacted" if signals.compacted else None


def _record(turn: Turn, signals: Signals) -> None:
    observe, score = turn.metrics.observe, signals.score
    observe((score + 1) / 2, "stage_router_probability")
    observe(abs(score), "stage_router_confidence")
    observe(signals.severity, "stage_router_severity")
    observe(signals.spinning, "stage_router_spinning")
    observe(signals.exploring, "stage_router_exploring")
    observe(signals.production, "stage_router_production_intensity")
