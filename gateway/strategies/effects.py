"""What a strategy can ask for while it decides, as in `reply = yield from AskJudge(targets, request)`.

A strategy touches no socket and no clock. It yields an effect, and whoever runs it sends back the result.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

from minicpm_runtime.core.conversation import Message, Request
from minicpm_runtime.core.errors import TIMED_OUT
from minicpm_runtime.core.events import Event, Failed, Finished, TextDelta, Usage
from minicpm_runtime.gateway.strategies.deferral_rule import Rule
from minicpm_runtime.protocols.reply import collect

if TYPE_CHECKING:
    from minicpm_runtime.gateway.redaction.redactor import Redacted

T = TypeVar("T")
Effects = Generator["Effect[Any]", Any, T]  # a generator that yields effects and returns a T
MaybeRedacted: TypeAlias = "Redacted | None"


@dataclass(frozen=True)
class BufferedReply:
    """A model's whole reply, or its failure, which the caller has not seen."""

    target: str | None  # None for a reply that no model wrote
    batches: list[list[Event]]

    @classmethod
    def of_text(cls, target: str | None, text: str) -> "BufferedReply":
        return cls(target, [[TextDelta(text), Finished("stop", Usage())]])

    @property
    def events(self) -> list[Event]:
        return [event for batch in self.batches for event in batch]

    @property
    def end(self) -> Event:
        return self.batches[-1][-1]

    @property
    def text(self) -> str:
        return "".join(event.text for event in self.events if isinstance(event, TextDelta))

    @property
    def message(self) -> Message:
        return Message("assistant", list(collect(self.events).parts))

    @property
    def usage(self) -> Usage:
        return self.end.usage if isinstance(self.end, Finished) else Usage()

    @property
    def failure(self) -> Failed | None:
        return self.end if isinstance(self.end, Failed) else None

    @property
    def failure_label(self) -> str:
        """The `reason` label under which metrics count this failure."""
        return "timeout" if self.failure and self.failure.code == TIMED_OUT else "upstream_error"


class Effect(Generic[T]):
    """A piece of outside work whose result is a T."""

    def __iter__(self) -> Effects[T]:
        result: T = yield self
        return result


@dataclass(frozen=True)
class ControlCall(Effect[BufferedReply]):
    """Sends a prompt of our own, such as a classifier's, without the target's `system_prompt`."""

    targets: Sequence[str]  # in the order to try them
    request: Request
    timeout_seconds: float | None = None


class AskJudge(ControlCall):
    """A control call that routing can do without, so it fails at once if all its targets are down."""


@dataclass(frozen=True)
class BufferAnswer(Effect[BufferedReply]):
    """Gets a target's answer to the caller's request, and holds it back for review."""

    target: str
    request: Request


@dataclass(frozen=True)
class CountTokens(Effect[int | None]):
    """Counts a prompt's tokens. The result is None if the target cannot count them."""

    target: str
    request: Request


@dataclass(frozen=True)
class ReadRule(Effect[Rule | None]):
    """Reads the rule that `calibrate` stored for a model file. The result is None if there is no usable one."""

    digest: str


@dataclass(frozen=True)
class Redact(Effect[MaybeRedacted]):
    """Masks a request without sending it, or raises. The result is None on a route that does not redact."""

    request: Request
    stays_local: bool = False  # if so, the pattern detectors read it, and the privacy model is skipped
