"""What a route type is: a config table, and a strategy that turns each request into a decision."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, ClassVar, Protocol

from msgspec import Struct

from minicpm_runtime.core.conversation import Request
from minicpm_runtime.core.errors import TIMED_OUT, ContextOverflowError, is_transient
from minicpm_runtime.core.events import Event, Failed
from minicpm_runtime.gateway.context import RequestContext
from minicpm_runtime.gateway.monitoring.metrics import Metrics
from minicpm_runtime.gateway.policy.verdict import Policy
from minicpm_runtime.gateway.session import Session
from minicpm_runtime.gateway.settings import Name, Positive, Table, TargetSettings
from minicpm_runtime.gateway.strategies.effects import BufferedReply, Effects
from minicpm_runtime.gateway.target import TargetState


class RoutingInput(Struct, frozen=True):
    """All that a strategy knows about one request."""

    request: Request
    context: RequestContext
    now: float  # seconds on any steady clock
    targets: Mapping[str, TargetSettings]
    state_of: Callable[[str], TargetState]  # a target's health and load, by its name
    metrics: Metrics

    @property
    def session(self) -> Session:
        return self.context.session


class StreamValidator(Protocol):
    def feed(self, batch: list[Event]) -> list[Event]:
        """Takes the next batch of a reply, and returns the events that the caller may now see."""

    def fresh(self) -> "StreamValidator":
        """Returns a validator for another reply to the same request, which no other model may replace."""


class Decision(Struct, frozen=True):
    """Who should answer a request, and why."""

    targets: Sequence[str]  # the choice, then its fallbacks
    rationale: str  # our own words only, since it goes into a header
    request: Request  # as it should be sent
    reply: BufferedReply | None = None  # set if deciding has already produced the answer
    refusal: Failed | None = None  # set if nobody may answer
    headers: dict[str, str] = {}  # for the response
    validator: StreamValidator | None = None
    remarks: list[str] = []  # for the rationale: what the validator finds before it releases anything
    # Called if the answer fails before the caller has seen any of it. Returns the steps to a new decision, or None.
    on_failure: "Callable[[Failed], Effects[Decision] | None] | None" = None
    takeover_target: str | None = None  # the target that `on_failure` may choose
    on_broken_stream: Callable[[], None] | None = None  # called if the answer fails after the caller has seen some

    @classmethod
    def refuse(cls, failure: Failed, rationale: str, request: Request) -> "Decision":
        return cls((), rationale, request, refusal=failure)

    def model(self, route: "Route", targets: Mapping[str, TargetSettings]) -> str:
        """Names the chosen model for headers, logs and metrics."""
        if self.targets:
            return targets[self.targets[0]].id
        return "none" if self.refusal else route.id


Strategy = Callable[[RoutingInput], Decision | Effects[Decision]]


class Route(Table):
    """A `[routes.N]` table. Each route type adds its own keys."""

    algorithm: ClassVar[str]  # the type's name in logs and metrics
    follows_stored_response: ClassVar[bool] = True  # whether a stored response continues on the model that wrote it

    id: Name
    context_window: Positive | None = None
    tool_calling: bool | None = None
    reasoning: bool | None = None
    vision: bool | None = None

    @property
    def answer_targets(self) -> Sequence[str]:
        return ()

    @property
    def data_policy(self) -> Policy | None:
        return None

    @property
    def local_targets(self) -> Sequence[str]:
        """The targets that a data policy lets see a request as it came."""
        return ()

    @property
    def has_vision(self) -> bool:
        """Whether one of `local_targets` takes attachments."""
        return False

    @property
    def judge_targets(self) -> Sequence[str]:
        return ()

    @property
    def buffered_target(self) -> str | None:
        """The target whose answers a judge reviews."""
        return None

    @property
    def embedder(self) -> str | None:
        """The target that takes the route's requests to /v1/embeddings."""
        return None

    @property
    def delegate(self) -> "Route | None":
        """The route that takes sub-agents' work."""
        return None

    @property
    def reachable_targets(self) -> list[str]:
        """Every target that may answer, including those for sub-agents."""
        return with_fallbacks(self.answer_targets, self.delegate.answer_targets if self.delegate else ())

    @property
    def serialises_sessions(self) -> bool:
        """Whether a session's requests are routed one at a time, because its state spans a model call."""
        return False

    def counting_targets(self, request: Request) -> Sequence[str]:
        """Returns the targets that may be asked to count this request's tokens."""
        return self.answer_targets

    def advertised_window(self, windows: Mapping[str, int]) -> int | None:
        """Returns the context window for /v1/models, given the known windows of the answering targets."""
        return min(windows.values(), default=None)

    def strategy(self) -> Strategy:
        """Returns a new strategy, which remembers no session yet."""
        raise NotImplementedError


Subagents = Annotated[Route, "a subagents table"]


class DelegatingRoute(Route):
    """A route that can hand sub-agents' requests to another."""

    subagents: Subagents | None = None

    @property
    def delegate(self) -> Route | None:
        return self.subagents


def with_fallbacks(chosen: Sequence[str], others: Sequence[str]) -> list[str]:
    """Lists the chosen targets and then the others, each once."""
    return list(dict.fromkeys([*chosen, *others]))


def allows_fallback(failure: Failed) -> bool:
    """Says whether another target may be tried. A timeout forbids it, since `timeout_ms` limits the whole wait."""
    if failure.code in (ContextOverflowError.code, "content_policy_violation"):
        return True
    return failure.code != TIMED_OUT and (failure.status == 403 or is_transient(failure.status))
