"""A request's tools as the model sees them, and the interface of a tool call format."""

import json
import re
import secrets
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import ClassVar, Protocol

from minicpm_runtime.core.conversation import JsonObject, NamedTool, Request, Tool, ToolCall
from minicpm_runtime.core.errors import InvalidRequestError

FREEFORM_PARAMETER = "input"
_NAME = re.compile(r'[^"<>\x00-\x1f]{1,256}')


@dataclass(frozen=True, slots=True)
class ParsedCall:
    """A tool call as parsed from the model's text, which may be unfinished."""

    name: str
    arguments: str  # a JSON object, or the start of one
    ends_in_value: bool = False  # whether more may yet be added to the last value


class ToolCallFormat(Hashable, Protocol):
    """One syntax in which models write tool calls."""

    openers: ClassVar[tuple[str, ...]]  # the tags that begin a call, the usual one first
    tags: ClassVar[tuple[str, ...]]  # markup that is a control token wherever the vocabulary has one

    def adapt_prompt(
        self, messages: list[JsonObject], tools: list[JsonObject]
    ) -> tuple[list[JsonObject], list[JsonObject]]:
        """Returns the messages and tools to give to the chat template."""

    def grammar(self, schemas: Mapping[str, JsonObject], parallel: bool) -> str:
        """Returns Lark rules in which `calls` is everything from the first opener to the end of the reply."""

    def parse(self, text: str, schemas: Mapping[str, JsonObject]) -> list[ParsedCall]:
        """Parses text that the grammar has accepted. The last call may be unfinished; more text only extends it."""


class ToolSet:
    """A request's validated tools, by flat name, and what its `tool_choice` allows."""

    def __init__(self, request: Request) -> None:
        self.tools: dict[str, Tool] = {}
        for index, tool in enumerate(request.tools):
            name = flat_name(tool)
            if not _NAME.fullmatch(name):
                message = f'The tool name {name[:80]!r} must have 1 to 256 characters, without ", < or >.'
                raise InvalidRequestError(message, f"tools[{index}].name")
            if name in self.tools:
                raise InvalidRequestError(f"Two tools are named {name!r}.", f"tools[{index}].name")
            self.tools[name] = tool

        choice = request.tool_choice
        self.call_required = choice not in ("auto", "none")
        self.parallel_calls = request.parallel_tool_calls and not isinstance(choice, NamedTool)
        # The tools that `tool_choice` lets the model call.
        self.callable = {} if choice == "none" else self.tools
        if isinstance(choice, NamedTool):
            self.callable = self._named(choice)
        elif self.call_required and not self.tools:
            raise InvalidRequestError("tool_choice asks for a call, but there are no tools.", "tool_choice")

    def _named(self, choice: NamedTool) -> dict[str, Tool]:
        wanted = flat_name(choice)
        if wanted in self.tools:
            return {wanted: self.tools[wanted]}
        same_name = {name: tool for name, tool in self.tools.items() if tool.name == wanted}
        if not same_name:
            raise InvalidRequestError(f"tool_choice names {wanted!r}, which is not among the tools.", "tool_choice")
        return same_name

    def definitions(self) -> list[JsonObject]:
        """Returns the tool definitions in the form that transformers gives to chat templates."""
        listed = [_definition(name, tool) for name, tool in self.tools.items() if not tool.deferred]
        return [{"type": "function", "function": definition} for definition in listed]

    def to_tool_call(self, call: ParsedCall) -> ToolCall:
        tool = self.tools[call.name]
        arguments = json.loads(call.arguments)[FREEFORM_PARAMETER] if tool.freeform else call.arguments
        return ToolCall(f"call_{secrets.token_hex(12)}", tool.name, arguments, tool.namespace, tool.freeform)


def flat_name(tool: Tool | ToolCall | NamedTool) -> str:
    return f"{tool.namespace}__{tool.name}" if tool.namespace else tool.name


def parameters_of(tool: Tool) -> JsonObject:
    """Returns the JSON Schema of a tool's arguments. A freeform tool has one string parameter."""
    if not tool.freeform:
        return tool.parameters or {"type": "object", "properties": {}}
    text: JsonObject = {"type": "string"}
    match tool.grammar:
        case {"syntax": "regex", "definition": definition}:
            text["pattern"] = f"^(?:{definition})$"
        case {"definition": definition}:
            text["description"] = f"Must follow this grammar:\n{definition}"
    return {"type": "object", "properties": {FREEFORM_PARAMETER: text}, "required": [FREEFORM_PARAMETER]}


def arguments_of(call: ToolCall) -> JsonObject:
    """Parses a past call's arguments. Broken ones are kept as text, so that the model can try again."""
    if call.freeform:
        return {FREEFORM_PARAMETER: call.arguments}
    try:
        arguments = json.loads(call.arguments or "{}")
    except (ValueError, RecursionError):
        arguments = None
    return arguments if isinstance(arguments, dict) else {"arguments": call.arguments}


def _definition(name: str, tool: Tool) -> JsonObject:
    described = {"description": tool.description} if tool.description else {}
    return {"name": name, **described, "parameters": parameters_of(tool)}
