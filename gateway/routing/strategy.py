"""What a routing strategy is: a generator that asks for model calls and returns a decision.

A strategy touches no socket and no clock. Whoever drives it makes the calls and tells it the time.
"""

from collections.abc import Callable, Generator, Sequence
from typing import ClassVar, Protocol, TypeVar

from msgspec import Struct

from minicpm_runtime.conversation import Request
from minicpm_runtime.events import Event, Failed, Finished, TextDelta, Usage
from minicpm_runtime.gateway.config_tables import Name, Positive, Table
from minicpm_runtime.gateway.routing.session import Session

T = TypeVar("T")


class Call(Struct):
    """A whole reply that a strategy needs before it can decide: a judge's verdict, or a draft of the answer."""

    targets: Sequence[str]  # in the order to try them
    request: Request
    judge: bool = True


class Reply(Struct):
    target: str
    events: list[Event]

    @property
    def text(self) -> str:
        return "".join(event.text for event in self.events if isinstance(event, TextDelta))

    @property
    def failure(self) -> Failed | None:
        last = self.events[-1]
        return last if isinstance(last, Failed) else None

    @property
    def usage(self) -> Usage:
        last = self.events[-1]
        return last.usage if isinstance(last, Finished) else Usage()


class Decision(Struct):
    targets: Sequence[str]  # the choice, then its fallbacks
    rationale: str  # our own words only: it goes into a header
    request: Request  # as it should be sent
    reply: Reply | None = None  # where deciding has already produced the answer


class Recorder(Protocol):
    def count(self, name: str, *labels: str, amount: int = 1) -> None: ...

    def observe(self, name: str, value: float, *labels: str) -> None: ...

    def model_of(self, target: str) -> str: ...


class Turn(Struct):
    request: Request
    session: Session
    now: float  # seconds on any steady clock
    recorder: Recorder


Steps = Generator[Call, Reply, T]
Strategy = Callable[[Turn], Decision | Steps[Decision]]


class Route(Table, frozen=True, kw_only=True):
    """A `[routes.N]` table. Each type adds its own keys."""

    algorithm: ClassVar[str]

    id: Name
    context_window: Positive | None = None
    tool_calling: bool | None = None
    reasoning: bool | None = None
    vision: bool | None = None

    @property
    def answer_targets(self) -> Sequence[str]:
        return ()

    @property
    def judge_targets(self) -> Sequence[str]:
        return ()

    @property
    def takes_turns(self) -> bool:
        """Whether a session's state spans a model call, so that its requests must be routed one by one."""
        return False

    def strategy(self) -> Strategy:
        """A new strategy, with empty memory."""
        raise NotImplementedError
