"""What a routing strategy is: a generator that asks for model calls and returns a decision.

A strategy touches no socket and no clock. Whoever drives it makes the calls and tells it the time.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, ClassVar, TypeVar

from msgspec import Struct

from minicpm_runtime.core.conversation import Message, Request
from minicpm_runtime.core.errors import TIMED_OUT, ContextOverflowError, is_transient
from minicpm_runtime.core.events import Event, Failed, Finished, TextDelta, Usage
from minicpm_runtime.gateway.monitoring.metrics import Metrics
from minicpm_runtime.gateway.policy.verdict import Policy
from minicpm_runtime.gateway.session import Session
from minicpm_runtime.gateway.settings import Name, Positive, Table, TargetSettings
from minicpm_runtime.protocols.reply import collect

if TYPE_CHECKING:
    from minicpm_runtime.gateway.redaction.redactor import Redacted

T = TypeVar("T")


class Call(Struct):
    """A whole reply that a strategy needs before it can decide: a judge's verdict, or a draft of the answer."""

    targets: Sequence[str]  # in the order to try them
    request: Request
    judge: bool = True
    dispensable: bool = True  # the strategy can go on without it, so a target that is down is not tried
    counts: bool = False  # only the prompt's tokens are wanted, and come as the reply's usage
    masks: bool = False  # no model is called: the reply holds the request as a redacting policy would send it
    timeout: float | None = None  # seconds


class Reply(Struct):
    target: str
    batches: list[list[Event]]
    redacted: "Redacted | None" = None

    @classmethod
    def of_text(cls, target: str, text: str) -> "Reply":
        return cls(target, [[TextDelta(text), Finished("stop", Usage())]])

    @property
    def events(self) -> list[Event]:
        return [event for batch in self.batches for event in batch]

    @property
    def text(self) -> str:
        return "".join(event.text for event in self.events if isinstance(event, TextDelta))

    @property
    def failure(self) -> Failed | None:
        last = self.batches[-1][-1]
        return last if isinstance(last, Failed) else None

    @property
    def failure_kind(self) -> str:
        return "timeout" if self.failure and self.failure.code == TIMED_OUT else "upstream_error"

    @property
    def message(self) -> Message:
        return Message("assistant", list(collect(self.events).parts))

    @property
    def usage(self) -> Usage:
        last = self.batches[-1][-1]
        return last.usage if isinstance(last, Finished) else Usage()


class Decision(Struct):
    targets: Sequence[str]  # the choice, then its fallbacks
    rationale: str  # our own words only: it goes into a header
    request: Request  # as it should be sent
    reply: Reply | None = None  # where deciding has already produced the answer
    headers: dict[str, str] | None = None  # for the caller
    screen: Callable[[list[Event]], list[Event]] | None = None  # of each batch, what the caller may see by now
    # After a failure that the caller has seen nothing of: the steps to another decision, or None to let it stand.
    otherwise: "Callable[[Failed], Steps[Decision] | None] | None" = None
    reserve: str | None = None  # the target that `otherwise` may turn to
    on_broken: Callable[[], None] | None = None  # after a failure that follows visible output

    @classmethod
    def refusal(cls, failure: Failed, rationale: str, request: Request) -> "Decision":
        return cls((), rationale, request, Reply("", [[failure]]))


class TargetState(Struct):
    healthy: bool = True
    window: int | None = None
    requests: int = 0  # under way


class Surroundings:
    """What only the one who makes the calls can tell a strategy."""

    rehearsal = False  # nobody will act on the decision

    def state(self, target: str) -> TargetState:
        return TargetState()


class Turn(Struct):
    request: Request
    session: Session
    now: float  # seconds on any steady clock
    targets: Mapping[str, TargetSettings]
    metrics: Metrics
    live: Surroundings


Steps = Generator[Call, Reply, T]
Strategy = Callable[[Turn], Decision | Steps[Decision]]


class Route(Table):
    """A `[routes.N]` table. Each type adds its own keys."""

    algorithm: ClassVar[str]
    follows_stored_response: ClassVar[bool] = True  # whether its continuation goes to the model that wrote it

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
        """Under a data policy, those that may see a request as it came."""
        return ()

    @property
    def judge_targets(self) -> Sequence[str]:
        return ()

    @property
    def drafting_target(self) -> str | None:
        """The one whose answers a judge reads."""
        return None

    @property
    def delegate(self) -> "Route | None":
        """The route that takes sub-agents' work."""
        return None

    @property
    def reachable_targets(self) -> list[str]:
        """All that may answer, for sub-agents too."""
        return preferring(self.answer_targets, self.delegate.answer_targets if self.delegate else ())

    @property
    def takes_turns(self) -> bool:
        """Whether a session's state spans a model call, so that its requests must be routed one by one."""
        return False

    def counting_targets(self, request: Request) -> Sequence[str]:
        return self.answer_targets

    def window(self, of_targets: Mapping[str, int]) -> int | None:
        """What to advertise, given those windows of the answering targets that are known."""
        return min(of_targets.values(), default=None)

    def strategy(self) -> Strategy:
        """A new strategy, with empty memory."""
        raise NotImplementedError


Subagents = Annotated[Route, "a subagents table"]


class DelegatingRoute(Route):
    subagents: Subagents | None = None

    @property
    def delegate(self) -> Route | None:
        return self.subagents


def preferring(chosen: Sequence[str], others: Sequence[str]) -> list[str]:
    return list(dict.fromkeys([*chosen, *others]))


def another_may_answer(failure: Failed) -> bool:
    """Whether the fault lies with the target. A passed deadline is the operator's limit on the whole wait."""
    if failure.code in (ContextOverflowError.code, "content_policy_violation"):
        return True
    return failure.code != TIMED_OUT and (failure.status == 403 or is_transient(failure.status))
