"""`composite`: a judge sets a session's default tier, and the stage router's signals move single turns off it."""

from collections.abc import Sequence
from typing import ClassVar

from minicpm_runtime.gateway.session import IDLE_SECONDS, Memory
from minicpm_runtime.gateway.settings import Mistakes
from minicpm_runtime.gateway.strategies.affinity import Affinity
from minicpm_runtime.gateway.strategies.base import Decision, DelegatingRoute, Steps, Strategy, Turn
from minicpm_runtime.gateway.strategies.history import user_spoke_last
from minicpm_runtime.gateway.strategies.stage import Stage, StageClassifier, StageKeys


class CompositeClassifier(StageClassifier):
    def mistakes(self) -> Mistakes:
        yield from super().mistakes()
        if not self.sticky:
            yield "classify_trigger", 'set it to "user_turn" or "new_session"'

    @property
    def may_hash(self) -> bool:
        return True


class CompositeRoute(DelegatingRoute):
    algorithm: ClassVar[str] = "composite"

    classifier: CompositeClassifier
    stage: StageKeys

    @property
    def answer_targets(self) -> Sequence[str]:
        return self.stage.answer_targets

    @property
    def judge_targets(self) -> Sequence[str]:
        return (self.classifier.target,)

    @property
    def takes_turns(self) -> bool:
        return True

    def strategy(self) -> Strategy:
        stage, affinity = Stage(self.stage), Affinity[bool | None](self.classifier)
        session_tiers = Memory[bool](IDLE_SECONDS)  # for a sub-agent with no verdict of its own

        def classify(turn: Turn, kept: bool | None) -> Steps[tuple[bool | None, str]]:
            if self.classifier.classify_trigger == "user_turn" and not user_spoke_last(turn.request):
                return None, "no verdict yet"
            capable, why = yield from self.classifier.needs_strong(turn, self.classifier.target)
            return kept if capable is None else capable, why

        def decide(turn: Turn) -> Steps[Decision]:
            capable, why = yield from affinity.choose(turn, lambda kept: classify(turn, kept))
            if capable is None:
                capable = session_tiers.recall(turn.session.id, turn.now)
            else:
                session_tiers.keep(turn.session.id, capable, turn.now)
            return stage.by_signals(turn) or stage.decision(turn, bool(capable), "fall_open", why)

        return decide
