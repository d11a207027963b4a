"""Session affinity: a judge's choice stands for a session until `classify_trigger` asks for a new one."""

from collections.abc import Callable, Hashable
from typing import Generic, Literal, TypeVar

from minicpm_runtime.gateway.session import SessionCache
from minicpm_runtime.gateway.settings import Count, Mistakes
from minicpm_runtime.gateway.strategies.base import RoutingInput
from minicpm_runtime.gateway.strategies.effects import Effects
from minicpm_runtime.gateway.strategies.history import text_of, user_messages, user_spoke_last
from minicpm_runtime.gateway.strategies.judge import JudgeSettings

C = TypeVar("C")


class ClassifierSettings(JudgeSettings):
    """The keys of a judge that rates the task before anyone answers."""

    classify_trigger: Literal["every_request", "user_turn", "new_session"] = "every_request"
    message_hash_fallback: bool = False
    recent_turn_window: Count | None = None

    def mistakes(self) -> Mistakes:
        yield from super().mistakes()
        if self.message_hash_fallback and not self.allows_message_hash:
            yield "message_hash_fallback", 'needs classify_trigger = "new_session"; set that, or remove this key'

    @property
    def allows_message_hash(self) -> bool:
        return self.classify_trigger == "new_session"

    @property
    def sticky(self) -> bool:
        return self.classify_trigger != "every_request"


class Affinity(Generic[C]):
    """Remembers each session's last choice, of type C."""

    def __init__(self, settings: ClassifierSettings) -> None:
        self._settings = settings
        self._choices = SessionCache[C]()

    def choose(
        self, inputs: RoutingInput, classify: Callable[[C | None], Effects[tuple[C, str]]]
    ) -> Effects[tuple[C, str]]:
        """Returns the choice and the reason for it. `classify` is given the session's last choice."""
        key = self._key(inputs)
        kept = self._choices.get(key, inputs.now)
        if kept is not None and not (
            self._settings.classify_trigger == "user_turn" and user_spoke_last(inputs.request)
        ):
            return kept, "session affinity"
        choice, why = yield from classify(kept)
        self._choices.put(key, choice, inputs.now)
        return choice, why

    def _key(self, inputs: RoutingInput) -> Hashable | None:
        if not self._settings.sticky:
            return None
        if inputs.session.key is None and self._settings.message_hash_fallback and not inputs.session.delegated:
            opening = "".join(map(text_of, user_messages(inputs.request)[:1]))
            return (None, opening) if opening else None
        return inputs.session.key
