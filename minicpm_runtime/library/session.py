"""One conversation with a model, and its turns."""

import threading
from collections.abc import Sequence
from typing import Literal, Protocol, Unpack

from minicpm_runtime.core import events
from minicpm_runtime.core.conversation import JsonObject, Request
from minicpm_runtime.core.errors import MiniCPMError, UnavailableError
from minicpm_runtime.library.call_checks import parsed_call
from minicpm_runtime.library.disposable import Disposable
from minicpm_runtime.library.errors import BusyError, rebuild_error
from minicpm_runtime.library.event_queue import EventQueue
from minicpm_runtime.library.events import (
    Limit,
    PrefillEvent,
    ReasoningEvent,
    TextEvent,
    ToolCallEvent,
    TurnEvent,
    TurnResult,
)
from minicpm_runtime.library.options import TurnOptions, build_request, refuse_unknown, tool_definitions
from minicpm_runtime.library.signals import Signal
from minicpm_runtime.library.stream import Steps, Stream

_LIMITS: dict[events.FinishReason, Limit] = {
    "max_tokens": "max_new_tokens",
    "context": "context",
    "repetition": "repetition",
}


class Backend(Protocol):
    """What runs a session's turns: the engine in this process, or the daemon."""

    def start(self, request: Request, queue: EventQueue) -> None:
        """Puts the request's events in the queue, and stops early once the queue's signal is set."""

    def count_tokens(self, request: Request) -> int: ...


class Turn(Stream[TurnEvent, TurnResult]):
    """One reply in progress. The model writes it at full speed, whether or not anyone is reading."""

    def __init__(self, queue: EventQueue, definitions: Sequence[JsonObject], backend: Backend) -> None:
        self._backend = backend  # keeps the model loaded
        super().__init__(_read_reply(queue, definitions), queue.signal)


class Session(Disposable):
    """A conversation that takes one turn at a time. The turns of different sessions are batched."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._queue: EventQueue | None = None
        self._disposed = False
        self._starting = threading.Lock()

    def generate(self, history: Sequence[JsonObject], /, **options: Unpack[TurnOptions]) -> Turn:
        """Starts a reply to the whole history. Only the part that is not in the KV cache is computed."""
        refuse_unknown(options, TurnOptions)
        definitions = tool_definitions(options.get("tools"))
        queue = EventQueue(Signal(options.get("signal")))
        try:
            request = build_request(history, definitions, options)
            with self._starting:
                self._require_idle()
                self._backend.start(request, queue)
                self._queue = queue
        except MiniCPMError as error:
            queue.put(error)
        return Turn(queue, definitions, self._backend)

    def count_tokens(self, history: Sequence[JsonObject], /, **options: Unpack[TurnOptions]) -> int:
        """Returns the prompt_tokens that `generate` would report for the same arguments."""
        refuse_unknown(options, TurnOptions)
        return self._backend.count_tokens(build_request(history, tool_definitions(options.get("tools")), options))

    def dispose(self) -> None:
        """Cancels any turn. An idle session holds no memory: its KV pages are reused when room is needed."""
        self._disposed = True
        if self._queue and not self._queue.closed:
            self._queue.signal.set()

    def _require_idle(self) -> None:
        if self._disposed:
            raise UnavailableError("this session has been disposed")
        if self._queue and not self._queue.closed and not self._queue.signal.is_set():
            raise BusyError("this session is in a turn; wait for it, cancel it, or use another session")


def _read_reply(queue: EventQueue, definitions: Sequence[JsonObject]) -> Steps[TurnEvent, TurnResult]:
    text: list[str] = []
    reasoning: list[str] = []
    logprobs: list[events.TokenLogprob] = []
    calls: list[tuple[events.ToolCallStart, list[str]]] = []
    while not isinstance(event := (yield from queue.take()), events.Finished):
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
    timings = event.timings or queue.timings(event.usage.completion_tokens)
    limit = _LIMITS.get(event.reason)
    return TurnResult(reason, message, event.usage, timings, limit, event.stop_string, logprobs or None, queue.routing)
