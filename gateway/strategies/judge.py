"""Asks a judge model for a verdict in JSON."""

import json
import re
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Literal, TypeVar

import msgspec

from minicpm_runtime.core.conversation import (
    JsonObject,
    Message,
    OutputFormat,
    Reasoning,
    Request,
    Text,
    ToolCall,
    ToolResult,
)
from minicpm_runtime.gateway.settings import Mistakes, Positive, Prose, Table
from minicpm_runtime.gateway.strategies.base import RoutingInput
from minicpm_runtime.gateway.strategies.effects import AskJudge, Effects
from minicpm_runtime.gateway.strategies.history import user_messages
from minicpm_runtime.gateway.strategies.prompts import WINDOW_REMINDER

V = TypeVar("V")

_OPENING_FENCE = re.compile(r"\A```\w*")


class JudgeFailure(Enum):
    """Why there is no verdict, in the words of the rationale."""

    FAILED = "the judge failed"
    UNUSABLE = "the judge's verdict was unusable"


class JudgeSettings(Table):
    """The keys of every table that configures a judge."""

    prompt: Prose | None = None
    max_output_tokens: Positive = 4096
    response_format_type: Literal["json_schema", "json_object"] = "json_schema"

    def mistakes(self) -> Mistakes:
        if self.prompt and "{{RESPONSE_SCHEMA}}" in self.prompt:
            yield "prompt", "remove {{RESPONSE_SCHEMA}}; the schema is sent for you"


class Judge(msgspec.Struct, frozen=True):
    """A judge's targets, prompt and output schema."""

    settings: JudgeSettings
    targets: Sequence[str]
    default_prompt: str
    schema: JsonObject

    def ask(self, inputs: RoutingInput, messages: list[Message], read: Callable[[str], V]) -> Effects[V | JudgeFailure]:
        """Returns the judge's verdict on the messages. `read` parses its JSON text, or raises ValueError."""
        prompt, output = self.settings.prompt or self.default_prompt, OutputFormat(self.schema, "verdict", strict=True)
        if self.settings.response_format_type == "json_object":
            prompt += f"\n\nReply with one JSON object that fits this schema:\n{json.dumps(self.schema)}"
            output = OutputFormat()
        messages = [Message("system", [Text(prompt)]), *messages]
        request = Request(
            inputs.request.model, messages, output_format=output, max_tokens=self.settings.max_output_tokens
        )
        reply = yield from AskJudge(self.targets, request)
        judge_model = inputs.targets[reply.target or self.targets[0]].id
        if reply.failure:
            inputs.metrics.count("classifier_fail_open_total", judge_model, reply.failure_label)
            return JudgeFailure.FAILED
        try:
            return read(without_fence(reply.text))
        except (ValueError, RecursionError):
            inputs.metrics.count("classifier_fail_open_total", judge_model, "parse_error")
            return JudgeFailure.UNUSABLE


def without_fence(text: str) -> str:
    return _OPENING_FENCE.sub("", text.strip()).removesuffix("```")


def task_view(request: Request, window: int | None) -> list[Message]:
    """Returns the messages that a judge sees. The user's words are kept apart from our instructions."""
    said = user_messages(request)
    if window is None:
        return said if len(said) < 2 else [said[0], said[-1]]
    turns = [message for message in request.messages if message.role != "system"]
    after_task = next((index + 1 for index, message in enumerate(turns) if message.role == "user"), 0)
    recent = _whole_tool_pairs(turns[after_task:], window)
    shown = (Message(m.role, [part for part in m.parts if type(part) is not Reasoning]) for m in recent)
    return [*said[:1], *(message for message in shown if message.parts), Message("user", [Text(WINDOW_REMINDER)])]


def _whole_tool_pairs(messages: list[Message], count: int) -> list[Message]:
    """Returns the last `count` messages, extended back until each tool result among them has its call."""
    calls_wanted: set[str] = set()
    start = len(messages)
    while start > 0 and (len(messages) - start < count or calls_wanted):
        start -= 1
        calls_wanted.update(part.call_id for part in messages[start].parts if type(part) is ToolResult)
        calls_wanted.difference_update(part.id for part in messages[start].parts if type(part) is ToolCall)
    return messages[start:]
