"""The events and results of turns and runs. Messages, and the tool calls in them, are plain dicts."""

from dataclasses import dataclass, field
from typing import Any, Literal

from minicpm_runtime.core.conversation import JsonObject
from minicpm_runtime.core.events import Timings, TokenLogprob, Usage

Limit = Literal["max_new_tokens", "context", "repetition"]


@dataclass(frozen=True)
class Routing:
    """Who wrote a reply, why, and what was masked in the request that it got."""

    model: str
    rationale: str
    redactions: dict[str, int] = field(default_factory=dict)  # the number of values of each kind


@dataclass(frozen=True)
class TurnResult:
    finish_reason: Literal["stop", "length", "tool_calls", "cancelled"]
    message: JsonObject
    usage: Usage
    timings: Timings
    limit: Limit | None = None
    stop_string: str | None = None
    logprobs: list[TokenLogprob] | None = None
    routing: Routing | None = None  # None if the turn was cancelled before the daemon had chosen


@dataclass(frozen=True)
class RunResult:
    finish_reason: Literal["stop", "length", "cancelled", "max_rounds"]
    content: str
    messages: list[JsonObject]
    usage: Usage
    rounds: int
    limit: Limit | None = None
    routing: list[Routing] = field(default_factory=list)  # of each reply


@dataclass
class _Event:
    round: int = field(default=0, kw_only=True)  # counts a run's replies


@dataclass
class PrefillEvent(_Event):
    done: int
    total: int
    type: Literal["prefill"] = "prefill"


@dataclass
class ReasoningEvent(_Event):
    text: str
    type: Literal["reasoning"] = "reasoning"


@dataclass
class TextEvent(_Event):
    text: str
    type: Literal["text"] = "text"


@dataclass
class ToolCallEvent(_Event):
    call: JsonObject
    type: Literal["tool_call"] = "tool_call"


@dataclass
class TurnStartEvent(_Event):
    type: Literal["turn_start"] = "turn_start"


@dataclass
class TurnEndEvent(_Event):
    result: TurnResult
    type: Literal["turn_end"] = "turn_end"


@dataclass
class ToolStartEvent(_Event):
    call: JsonObject
    type: Literal["tool_start"] = "tool_start"


@dataclass
class ToolEndEvent(_Event):
    call: JsonObject
    message: JsonObject
    is_error: bool
    details: Any
    type: Literal["tool_end"] = "tool_end"


TurnEvent = PrefillEvent | ReasoningEvent | TextEvent | ToolCallEvent
RunEvent = TurnEvent | TurnStartEvent | TurnEndEvent | ToolStartEvent | ToolEndEvent
