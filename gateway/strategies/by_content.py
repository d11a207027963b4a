"""The built-in route: the vision model answers a conversation with media, and the text model any other."""

from collections.abc import Sequence
from typing import ClassVar

from minicpm_runtime.core.conversation import Request, media_in
from minicpm_runtime.core.errors import InvalidRequestError
from minicpm_runtime.gateway.settings import TargetName
from minicpm_runtime.gateway.strategies.base import Decision, Route, Strategy


class ByContentRoute(Route):
    algorithm: ClassVar[str] = "by_content"
    follows_stored_response: ClassVar[bool] = False

    text_target: TargetName
    vision_target: TargetName | None = None

    @property
    def answer_targets(self) -> Sequence[str]:
        return (self.text_target, self.vision_target) if self.vision_target else (self.text_target,)

    def counting_targets(self, request: Request) -> Sequence[str]:
        return self._decide(request).targets

    def strategy(self) -> Strategy:
        return lambda inputs: self._decide(inputs.request)

    def _decide(self, request: Request) -> Decision:
        media = next(media_in(request), None)
        if media is None:
            return Decision((self.text_target,), "text only", request)
        if self.vision_target is None:
            raise InvalidRequestError(
                f"vision is unavailable: this {media.kind} needs a vision model; start with --vision-model", "messages"
            )
        return Decision((self.vision_target,), f"{media.kind} in the conversation", request)
