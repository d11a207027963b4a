"""`composite`: a judge sets a session's default tier, and the stage router's signals move single turns off it."""

from collections.abc import Sequence
from typing import ClassVar

from minicpm_runtime.gateway.session import IDLE_SECONDS, SessionCache
from minicpm_runtime.gateway.settings import Mistakes
from minicpm_runtime.gateway.strategies.affinity import Affinity
from minicpm_runtime.gateway.strategies.base import Decision, DelegatingRoute, RoutingInput, Strategy
from minicpm_runtime.gateway.strategies.effects import Effects
from minicpm_runtime.gateway.strategies.history import user_spoke_last
from minicpm_runtime.gateway.strategies.stage import StageClassifier, StageRules, StageSettings


class CompositeClassifier(StageClassifier):
    def mistakes(self) -> Mistakes:
        yield from super().mistakes()
        if not self.sticky:
            yield "classify_trigger", 'set it to "user_turn" or "new_session"'

    @property
    def allows_message_hash(self) -> bool:
        return True


class CompositeRoute(DelegatingRoute):
    algorithm: ClassVar[str] = "composite"

    classifier: CompositeClassifier
    stage: StageSettings

    @property
    def answer_targets(self) -> Sequence[str]:
        return self.stage.answer_targets

    @property
    def judge_targets(self) -> Sequence[str]:
        return (self.classifier.target,)

    @property
    def serialises_sessions(self) -> bool:
        return True

    def strategy(self) -> Strategy:
        stage, affinity = StageRules(self.stage), Affinity[bool | None](self.classifier)
        session_tiers = SessionCache[bool](IDLE_SECONDS)  # for a sub-agent with no verdict of its own

        def classify(inputs: RoutingInput, kept: bool | None) -> Effects[tuple[bool | None, str]]:
            if self.classifier.classify_trigger == "user_turn" and not user_spoke_last(inputs.request):
                return None, "no verdict yet"
            capable, why = yield from self.classifier.needs_strong(inputs, self.classifier.target)
            return kept if capable is None else capable, why

        def decide(inputs: RoutingInput) -> Effects[Decision]:
            capable, why = yield from affinity.choose(inputs, lambda kept: classify(inputs, kept))
            if capable is None:
                capable = session_tiers.get(inputs.session.id, inputs.now)
            else:
                session_tiers.put(inputs.session.id, capable, inputs.now)
            return stage.by_signals(inputs) or stage.decision(inputs, bool(capable), "fall_open", why)

        return decide
