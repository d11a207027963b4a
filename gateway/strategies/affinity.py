"""When a classifier is asked again, and when its last choice stands."""

from collections.abc import Callable, Hashable
from typing import Generic, Literal, TypeVar

from minicpm_runtime.gateway.session import Memory
from minicpm_runtime.gateway.settings import Count, Mistakes
from minicpm_runtime.gateway.strategies.base import Steps, Turn
from minicpm_runtime.gateway.strategies.history import text_of, user_messages, user_spoke_last
from minicpm_runtime.gateway.strategies.judge import JudgeKeys

C = TypeVar("C")


class ClassifierKeys(JudgeKeys):
    classify_trigger: Literal["every_request", "user_turn", "new_session"] = "every_request"
    message_hash_fallback: bool = False
    recent_turn_window: Count | None = None

    def mistakes(self) -> Mistakes:
        yield from super().mistakes()
        if self.message_hash_fallback and not self.may_hash:
            yield "message_hash_fallback", 'needs classify_trigger = "new_session"; set that, or remove this key'

    @property
    def may_hash(self) -> bool:
        return self.classify_trigger == "new_session"

    @property
    def sticky(self) -> bool:
        return self.classify_trigger != "every_request"


class Affinity(Generic[C]):
    def __init__(self, keys: ClassifierKeys) -> None:
        self._keys = keys
        self._choices = Memory[C]()

    def choose(self, turn: Turn, classify: Callable[[C | None], Steps[tuple[C, str]]]) -> Steps[tuple[C, str]]:
        """The choice and the reason for it. `classify` is given the session's last choice."""
        key = self._key(turn)
        kept = self._choices.recall(key, turn.now)
        if kept is not None and not (self._keys.classify_trigger == "user_turn" and user_spoke_last(turn.request)):
            return kept, "session affinity"
        choice, why = yield from classify(kept)
        self._choices.keep(key, choice, turn.now)
        return choice, why

    def _key(self, turn: Turn) -> Hashable | None:
        if not self._keys.sticky:
            return None
        if turn.session.key is None and self._keys.message_hash_fallback and not turn.session.delegated:
            opening = "".join(map(text_of, user_messages(turn.request)[:1]))
            return (None, opening) if opening else None
        return turn.session.key
