"""The built-in route: the vision model for a conversation with media, else the text model."""

from collections.abc import Sequence
from typing import ClassVar

from minicpm_runtime.errors import InvalidRequestError
from minicpm_runtime.gateway.config_tables import TargetName
from minicpm_runtime.gateway.routing.history import media_in
from minicpm_runtime.gateway.routing.strategy import Decision, Route, Strategy, Turn


class ByContentRoute(Route, frozen=True, kw_only=True):
    algorithm: ClassVar[str] = "by_content"

    text_target: TargetName
    vision_target: TargetName | None = None

    @property
    def answer_targets(self) -> Sequence[str]:
        return (self.text_target, self.vision_target) if self.vision_target else (self.text_target,)

    def strategy(self) -> Strategy:
        return self._decide

    def _decide(self, turn: Turn) -> Decision:
        media = next(media_in(turn.request), None)
        if media is None:
            return Decision((self.text_target,), "text only", turn.request)
        if self.vision_target is None:
            raise InvalidRequestError(
                f"vision is unavailable: this {media.kind} needs a vision model; start with --vision-model", "messages"
            )
        return Decision((self.vision_target,), f"{media.kind} in the conversation", turn.request)
