"""The agent loop: generate a reply, run the tools it calls, send back the results, repeat."""

import copy
import json
from collections.abc import Generator, Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, Literal, Protocol, Unpack

from msgspec.structs import astuple

from minicpm_runtime.core.conversation import JsonObject
from minicpm_runtime.core.events import Usage
from minicpm_runtime.library.call_checks import call_errors
from minicpm_runtime.library.events import (
    Limit,
    Routing,
    RunEvent,
    RunResult,
    ToolEndEvent,
    ToolStartEvent,
    TurnEndEvent,
    TurnResult,
    TurnStartEvent,
)
from minicpm_runtime.library.options import ReplyOptions, refuse_unknown
from minicpm_runtime.library.signals import Signal
from minicpm_runtime.library.stream import Steps, Stream
from minicpm_runtime.library.tools import ToolContext, ToolLike, ToolOutput, run_tool, tools_by_name
from minicpm_runtime.library.waiting import Wait

DEFAULT_MAX_ROUNDS = 8

NOT_RUN = "This call was not run: the run ended before it started."
INTERRUPTED = "This call was interrupted and may have partly completed."
ALREADY_FAILED = "This exact call already failed, so it was not run again. Change the arguments or try another way."


class RunOptions(ReplyOptions, total=False):
    tools: Iterable[ToolLike]
    max_rounds: int


class SessionLike(Protocol):
    def generate(self, history: Sequence[JsonObject], /, **options: Any) -> Any:
        """Starts a turn that obeys `signal`, and is read as a `Turn` is: by iterating, `.result()` or `await`."""


def run_agent(session: SessionLike, history: Sequence[JsonObject], **options: Unpack[RunOptions]) -> "Run":
    """Runs the agent loop on the caller's conversation. `history` is never changed: append `.messages` to it."""
    return Run(session, list(history), [], options)


def check_run_options(options: RunOptions) -> None:
    refuse_unknown(options, RunOptions)
    max_rounds = options.get("max_rounds", DEFAULT_MAX_ROUNDS)
    if not isinstance(max_rounds, int) or max_rounds < 1:
        raise ValueError(f"max_rounds must be a whole number of at least 1, not {max_rounds!r}")


class Run(Stream[RunEvent, RunResult]):
    """A run in progress. Its first reply starts at once; after that it moves only as the caller asks for events."""

    def __init__(
        self,
        session: SessionLike,
        conversation: list[JsonObject],
        new_messages: list[JsonObject],
        options: RunOptions,
        priming: tuple[Any, Signal] | None = None,
    ) -> None:
        """Starts the run. `new_messages` join `conversation` with the first reply, so no reply means no change."""
        check_run_options(options)
        turn_options: dict[str, Any] = dict(options)
        signal = Signal(turn_options.pop("signal", None))
        self.messages: list[JsonObject] = []
        """What the run has added so far. It is still there after a failure."""
        self._session = session
        self._conversation = conversation
        results = [message for message in new_messages if message.get("role") == "tool"]
        self._unsent = [*results, *_missing_tool_results([*conversation, *results]), *new_messages[len(results) :]]
        self._tools = tools_by_name(turn_options.pop("tools", None) or ())
        self._max_rounds: int = turn_options.pop("max_rounds", DEFAULT_MAX_ROUNDS)
        self._definitions = [tool.definition for tool in self._tools.values()]
        self._turn_options = turn_options | {"signal": signal, "tools": self._definitions}
        self._failures: dict[str, str] = {}
        self._usage = Usage()
        self._routing: list[Routing] = []
        self._rounds = 0
        self._content = ""
        super().__init__(self._loop(priming), signal)

    @property
    def running(self) -> bool:
        return not self._is_finished()

    def _loop(self, priming: tuple[Any, Signal] | None) -> Steps[RunEvent, RunResult]:
        if priming:
            priming[1].follow(self._signal)
            with suppress(Exception):  # the first reply meets the same failure, and reports it
                yield from _result_of(priming[0])
        for round_index in range(self._max_rounds):
            if self._signal.is_set():
                break
            reply = yield from self._generate_reply(round_index)
            calls = reply.message.get("tool_calls") or []
            for call in calls:
                output = yield from self._run_call(call, round_index, runnable=reply.finish_reason == "tool_calls")
                message = _tool_message(call, output.content, output.media)
                self._add(message)
                yield ToolEndEvent(call, message, output.is_error, output.details, round=round_index)
            if reply.finish_reason == "length":
                return self._result("length", reply.limit)
            if reply.finish_reason == "cancelled" or not calls:
                return self._result("cancelled" if reply.finish_reason == "cancelled" else "stop")
            self._stop_forcing_calls()
        return self._result("cancelled" if self._signal.is_set() else "max_rounds")

    def _generate_reply(self, round_index: int) -> Steps[RunEvent, TurnResult]:
        turn = self._session.generate([*self._conversation, *self._unsent], **self._turn_options)
        yield TurnStartEvent(round=round_index)
        plain, asynchronous = cache(lambda: iter(turn)), cache(lambda: aiter(turn))
        next_event = Wait(lambda: next(plain(), None), lambda: anext(asynchronous(), None))
        while (event := (yield from next_event)) is not None:
            event = copy.copy(event)
            event.round = round_index
            yield event
        reply = yield from _result_of(turn)
        self._usage = Usage(*map(sum, zip(astuple(self._usage), _counts(reply.usage), strict=True)))
        said_something = any(reply.message.get(key) for key in ("content", "reasoning_content", "tool_calls"))
        if said_something or reply.finish_reason != "cancelled":
            self._add(*self._unsent, reply.message)
            self._unsent = []
            self._rounds += 1
            self._routing += filter(None, [getattr(reply, "routing", None)])  # a session of the caller's may have none
            self._content = reply.message.get("content") or ""
        yield TurnEndEvent(reply, round=round_index)
        return reply

    def _run_call(self, call: JsonObject, round_index: int, *, runnable: bool) -> Steps[RunEvent, ToolOutput]:
        if self._signal.is_set() or not runnable:
            return ToolOutput(NOT_RUN, is_error=True)
        identity = json.dumps(call["function"], sort_keys=True)
        if identity in self._failures:
            return ToolOutput(f"{ALREADY_FAILED} The error was: {self._failures[identity]}", is_error=True)
        if errors := call.get("errors") or call_errors(call["function"], self._definitions):
            output = ToolOutput("; ".join(errors), is_error=True)
        else:
            yield ToolStartEvent(call, round=round_index)
            if self._signal.is_set():
                return ToolOutput(NOT_RUN, is_error=True)
            output = yield from run_tool(self._tools[call["function"]["name"]], ToolContext(self._signal, call))
            if self._signal.is_set():
                return ToolOutput(INTERRUPTED, output.details, is_error=True)
        if output.is_error:
            self._failures[identity] = output.content
        else:
            self._failures.clear()
        return output

    def _stop_forcing_calls(self) -> None:
        """Drops a tool_choice that forces a call, which would leave later replies no way to answer."""
        if self._turn_options.get("tool_choice") != "none":
            self._turn_options.pop("tool_choice", None)

    def _add(self, *messages: JsonObject) -> None:
        self._conversation.extend(messages)
        self.messages.extend(messages)

    def _result(
        self, reason: Literal["stop", "length", "cancelled", "max_rounds"], limit: Limit | None = None
    ) -> RunResult:
        return RunResult(reason, self._content, self.messages, self._usage, self._rounds, limit, self._routing)


def _result_of(turn: Any) -> Generator[Wait[Any], Any, TurnResult]:
    result: TurnResult = yield from Wait(lambda: turn.result(), lambda: turn)
    return result


def _counts(usage: object) -> list[int]:
    return [getattr(usage, name, 0) for name in Usage.__struct_fields__]


def _tool_message(call: JsonObject, text: str, media: Sequence[JsonObject] = ()) -> JsonObject:
    content = [*([{"type": "text", "text": text}] if text else []), *media] if media else text
    return {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"], "content": content}


def _missing_tool_results(conversation: list[JsonObject]) -> list[JsonObject]:
    """Makes results for the calls that a save in mid-run left unanswered. Only the first can have started."""
    for answered, message in enumerate(reversed(conversation)):
        if message.get("role") != "tool":
            unanswered = (message.get("tool_calls") or [])[answered:]
            return [_tool_message(call, NOT_RUN if index else INTERRUPTED) for index, call in enumerate(unanswered)]
    return []
