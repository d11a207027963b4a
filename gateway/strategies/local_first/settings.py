"""The keys of a `capability_router` route, and the targets that they let it use."""

from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar

from msgspec import Meta

from minicpm_runtime.core.conversation import Request, media_in
from minicpm_runtime.gateway.policy.verdict import Policy
from minicpm_runtime.gateway.settings import Count, Fraction, Mistakes, Positive, TargetName
from minicpm_runtime.gateway.strategies.base import Route

CONTROL_BUDGET = 4096
KEEP_RECENT_MESSAGES = 6
RATING_FRAME_TOKENS = 1024  # more than the classifier's instructions, examples and answer take
MAX_BYTES_PER_CHAR = 4  # in UTF-8


class LocalFirstSettings(Route):
    algorithm: ClassVar[str] = "capability_router"
    follows_stored_response: ClassVar[bool] = False

    policy: Policy
    text_target: TargetName
    vision_target: TargetName | None = None
    strong_target: TargetName | None = None
    embedding_target: TargetName | None = None
    attempt_locally: bool = False
    max_local_tools: Count | None = None
    local_structured_output: bool = True
    max_local_requests: Positive = 32
    use_calibration: bool = True
    min_confidence: Fraction = 0.7
    classifier_view_chars: Annotated[int, Meta(ge=200)] = 800
    classifier_timeout_ms: Positive = 30_000
    control_budget: Annotated[int, Meta(ge=1024)] = CONTROL_BUDGET
    compress: bool = False
    keep_recent_messages: Positive = KEEP_RECENT_MESSAGES

    def mistakes(self) -> Mistakes:
        if self.strong_target in self.local_targets:
            yield "strong_target", "is also a local target of this route; name another"
        if self.embedding_target and self.embedding_target == self.strong_target:
            yield "embedding_target", "is also the strong target; name a target with an embedding model"
        if self.policy != "local_only" and self.strong_target is None:
            yield "strong_target", f'is required under {self.policy}; add it, or set policy = "local_only"'
        if self.policy != "local_only" and self.attempt_locally:
            yield "attempt_locally", 'applies only to policy = "local_only"; remove it, or set that policy'
        if self.classifier_view_chars > self.control_budget:
            yield "classifier_view_chars", "might not fit in control_budget; keep it at or below that number"

    @property
    def data_policy(self) -> Policy:
        return self.policy

    @property
    def local_targets(self) -> Sequence[str]:
        return (self.text_target, self.vision_target) if self.vision_target else (self.text_target,)

    @property
    def has_vision(self) -> bool:
        return self.vision_target is not None

    @property
    def embedder(self) -> str | None:
        return self.embedding_target

    @property
    def rating_tokens(self) -> int:
        """The most KV cache tokens that one rating can take on our worker. At worst, each byte is a token."""
        return 0 if self.attempt_locally else RATING_FRAME_TOKENS + MAX_BYTES_PER_CHAR * self.classifier_view_chars

    @property
    def cloud_target(self) -> str | None:
        return None if self.policy == "local_only" else self.strong_target

    @property
    def answer_targets(self) -> Sequence[str]:
        return (*self.local_targets, self.cloud_target) if self.cloud_target else self.local_targets

    def counting_targets(self, request: Request) -> Sequence[str]:
        """Returns a local target, never the cloud, since the request itself might have stayed local."""
        return self.local_targets[-1:] if any(media_in(request)) else (self.text_target,)

    def advertised_window(self, windows: Mapping[str, int]) -> int | None:
        names = (self.text_target, self.cloud_target)
        return max((size for name, size in windows.items() if name in names), default=None)
