"""One conversation with a model, and its turns."""

import threading
from collections.abc import Sequence
from typing import Literal, Protocol, Unpack

from minicpm_runtime.core import events
from minicpm_runtime.core.conversation import JsonObject, Request
from minicpm_runtime.core.errors import MiniCPMError, UnavailableError
from minicpm_runtime.library.calls import parsed_call
from minicpm_runtime.library.disposable import Disposable
from minicpm_runtime.library.errors import BusyError, rebuild_error
from minicpm_runtime.library.events import (
    Limit,
    PrefillEvent,
    ReasoningEvent,
    TextEvent,
    ToolCallEvent,
    TurnEvent,
    TurnResult,
)
from minicpm_runtime.library.feed import Feed
from minicpm_runtime.library.options import TurnOptions, build_request, refuse_unknown, tool_definitions
from minicpm_runtime.library.signals import Signal
from minicpm_runtime.library.stream import Steps, Stream

_LIMITS: dict[events.FinishReason, Limit] = {
    "max_tokens": "max_new_tokens",
    "context": "context",
    "repetition": "repetition",
}


class Backend(Protocol):
    """The engine in this process, or the daemon."""

    def start(self, request: Request, feed: Feed) -> None:
        """Send the request's events to the feed, stopping early once the feed's signal is set."""

    def count_tokens(self, request: Request) -> int: ...


class Turn(Stream[TurnEvent, TurnResult]):
    """One reply. The model writes it at full speed, whether or not anyone is reading."""

    def __init__(self, feed: Feed, definitions: Sequence[JsonObject], backend: Backend) -> None:
        self._backend = backend  # keeps the model loaded
        super().__init__(_read_reply(feed, definitions), feed.signal)


class Session(Disposable):
    """Takes one turn at a time. The turns of different sessions are batched."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._feed: Feed | None = None
        self._disposed = False
        self._starting = threading.Lock()

    def generate(self, history: Sequence[JsonObject], /, **options: Unpack[TurnOptions]) -> Turn:
        """Start a reply to the whole history. Only the part that the model has not seen is computed."""
        refuse_unknown(options, TurnOptions)
        definitions = tool_definitions(options.get("tools"))
        feed = Feed(Signal(options.get("signal")))
        try:
            request = build_request(history, definitions, options)
            with self._starting:
                self._require_idle()
                self._backend.start(request, feed)
                self._feed = feed
        except MiniCPMError as error:
            feed.put(error)
        return Turn(feed, definitions, self._backend)

    def count_tokens(self, history: Sequence[JsonObject], /, **options: Unpack[TurnOptions]) -> int:
        """The prompt_tokens that `generate` would report for the same arguments."""
        refuse_unknown(options, TurnOptions)
        return self._backend.count_tokens(build_request(history, tool_definitions(options.get("tools")), options))

    def dispose(self) -> None:
        """Cancel any turn. An idle session pins no memory: its part of the cache is reused when room is needed."""
        self._disposed = True
        if self._feed and not self._feed.closed:
            self._feed.signal.set()

    def _require_idle(self) -> None:
        if self._disposed:
            raise UnavailableError("this session has been disposed")
        if self._feed and not self._feed.closed and not self._feed.signal.is_set():
            raise BusyError("this session is in a turn; wait for it, cancel it, or use another session")


def _read_reply(feed: Feed, definitions: Sequence[JsonObject]) -> Steps[TurnEvent, TurnResult]:
    text: list[str] = []
    reasoning: list[str] = []
    logprobs: list[events.TokenLogprob] = []
    calls: list[tuple[events.ToolCallStart, list[str]]] = []
    while not isinstance(event := (yield from feed.take()), events.Finished):
        match event:
            case events.Failed():
                raise rebuild_error(event)
            case events.Prefill():
                yield PrefillEvent(event.done, event.total)
            case events.ReasoningDelta() if event.text:
                reasoning.append(event.text)
                yield ReasoningEvent(event.text)
            case events.TextDelta():
                logprobs += event.logprobs or ()
                if event.text:
                    text.append(event.text)
                    yield TextEvent(event.text)
            case events.ToolCallStart():
                calls.append((event, []))
            case events.ToolCallDelta():
                calls[-1][1].append(event.arguments)

    message: JsonObject = {"role": "assistant", "content": "".join(text), "reasoning_content": "".join(reasoning)}
    reason: Literal["stop", "length", "tool_calls", "cancelled"]
    if event.reason == "cancelled" or event.reason in _LIMITS:  # a reply that was cut short delivers no calls
        reason = "cancelled" if event.reason == "cancelled" else "length"
    elif calls:
        reason = "tool_calls"
        message["tool_calls"] = [parsed_call(call.id, call.name, "".join(json), definitions) for call, json in calls]
        yield from map(ToolCallEvent, message["tool_calls"])
    else:
        reason = "stop"
    timings = event.timings or feed.timings(event.usage.completion_tokens)
    limit = _LIMITS.get(event.reason)
    return TurnResult(reason, message, event.usage, timings, limit, event.stop_string, logprobs or None)
