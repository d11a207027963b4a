"""Lets plain text stream, and holds tool calls and structured output until they are whole and valid."""

from typing import Any

import msgspec

from minicpm_runtime.core.conversation import JsonObject, NamedTool, Request, Text, ToolCall
from minicpm_runtime.core.errors import InvalidOutputError
from minicpm_runtime.core.events import Event, Failed, Finished, ReasoningDelta, TextDelta, ToolCallStart
from minicpm_runtime.core.validation import violation
from minicpm_runtime.gateway.redaction.placeholders import PLACEHOLDER
from minicpm_runtime.gateway.strategies.local_first.prompts import SUMMARY_HEADING
from minicpm_runtime.protocols.reply import Reply, collect


class OutputValidator:
    """Validates one reply against its request, as the reply streams."""

    def __init__(self, request: Request, *, local: bool, replaceable: bool) -> None:
        """`replaceable` says that the cloud may still take over, so reasoning is held until the first words."""
        self._request = request
        self._local = local
        self._replaceable = replaceable
        self._must_call = bool(request.tools) and request.tool_choice not in ("auto", "none")
        self._structured = self._must_call or request.output_format is not None
        self._held: list[Event] = []
        self._hold_until_end = not request.stream
        self._showing = False

    def fresh(self) -> "OutputValidator":
        return OutputValidator(self._request, local=self._local, replaceable=False)

    def feed(self, batch: list[Event]) -> list[Event]:
        """Returns the events that the caller may now see. After a failure, the held events are dropped."""
        end = batch[-1]
        if type(end) is Failed:
            return [end]
        self._held += batch
        if type(end) is Finished:
            if fault := self._fault(collect(self._held)):
                return [Failed.from_error(InvalidOutputError(f"The model's reply was withheld: {fault}."))]
            return self._held
        if any(type(event) is ToolCallStart or (self._structured and type(event) is TextDelta) for event in batch):
            self._hold_until_end = True
        if self._hold_until_end or not (self._showing or any(map(self._starts_output, batch))):
            return []
        shown, self._held, self._showing = self._held, [], True
        return shown

    def _starts_output(self, event: Event) -> bool:
        if type(event) is TextDelta:
            return bool(event.text.strip())
        return type(event) is ReasoningDelta and not self._replaceable

    def _fault(self, reply: Reply) -> str | None:
        """Says why a finished reply is invalid, if it is, without quoting it."""
        reason, calls, output = reply.finished.reason, reply.calls, self._request.output_format
        if reason == "repetition":
            return "it kept repeating itself"
        if reason in ("max_tokens", "context") and (calls or self._structured):
            return "it reached its token limit before it was complete"
        if any(self._has_our_placeholder(call.arguments) for call in calls) or (
            output and self._has_our_placeholder(reply.text)
        ):
            return "it holds a placeholder in place of a masked value"
        if calls:
            if len(calls) > 1 and not self._request.parallel_tool_calls:
                return "it makes several calls where one was allowed"
            return next(filter(None, map(self._call_fault, calls)), None)
        if reason == "refusal":
            return None
        if self._must_call:
            return "it lacks the required tool call"
        if output:
            return _json_fault(reply.text, {"type": "object"} if output.schema is None else output.schema, "its output")
        may_be_empty = reason == "stop_string" or self._request.max_tokens == 1  # as in warming the cache
        if self._replaceable and not self._showing and not reply.text.strip() and not may_be_empty:
            return "it is empty"
        return None

    def _has_our_placeholder(self, text: str) -> bool:
        """Says whether the text has a redaction placeholder that the caller did not write.

        Reasoning is never restored, so any model may copy a placeholder from earlier reasoning.
        """
        if not (placeholders := set(PLACEHOLDER.findall(text))):
            return False
        given = [part for message in self._request.messages if message.role != "assistant" for part in message.parts]
        own = [part for part in given if not (type(part) is Text and part.text.startswith(SUMMARY_HEADING))]
        return not placeholders.issubset(PLACEHOLDER.findall(msgspec.json.encode([own, self._request.tools]).decode()))

    def _call_fault(self, call: ToolCall) -> str | None:
        choice, called = self._request.tool_choice, (call.namespace, call.name)
        tool = next((tool for tool in self._request.tools if (tool.namespace, tool.name) == called), None)
        if tool is None:  # the cloud may know tools that have no neutral form, such as a provider's own shell
            return "it calls a tool that was not offered" if self._local else None
        if choice == "none" or (isinstance(choice, NamedTool) and choice.name != call.name):
            return "it makes a call that tool_choice forbids"
        if tool.freeform:
            return None
        return _json_fault(call.arguments, (tool.parameters or {}) | {"type": "object"}, f"its call to {tool.name!r}")


def _json_fault(text: str, schema: JsonObject, what: str) -> str | None:
    try:
        value: Any = msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return f"{what} is not JSON"
    broken = violation(schema, value)
    return broken and f"{what} breaks {broken}"
