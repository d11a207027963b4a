"""Flattens namespaced and freeform tools, for protocols that know only functions with JSON arguments."""

import re
from typing import Literal

import msgspec

from minicpm_runtime.core.conversation import JsonObject, NamedTool, Request, Tool, ToolCall
from minicpm_runtime.protocols.ids import digest
from minicpm_runtime.protocols.parsing import FIELDS
from minicpm_runtime.protocols.providers import Provider

MAX_NAME_CHARS = 64
ILLEGAL_IN_NAMES = re.compile(r"[^A-Za-z0-9_-]")
NAME_DIGEST_CHARS = 8  # keeps shortened names apart
NO_PARAMETERS: JsonObject = {"type": "object", "properties": {}}


ToolChoiceValue = Literal["auto", "none", "required"] | NamedTool


def check_tool_choice(choice: ToolChoiceValue | None, tools: list[Tool], dropped: list[str]) -> ToolChoiceValue:
    """Reports a choice that only a hosted tool could meet, such as None, which stands for a hosted tool's type."""
    if isinstance(choice, NamedTool):
        can_be_met = any(tool.name == choice.name for tool in tools)
    else:
        can_be_met = choice != "required" or bool(tools)
    if choice is not None and can_be_met:
        return choice
    dropped.append("tool_choice")
    return "auto"


def flat_name(tool: Tool | ToolCall | NamedTool) -> str:
    return tool.name if tool.namespace is None else legal_name(f"{tool.namespace}__{tool.name}")


def upstream_name(tool: Tool | ToolCall | NamedTool) -> str:
    """Returns a tool's name toward an upstream with no namespaces. The reply's reader gives it back its own."""
    return legal_name(flat_name(tool))


def legal_name(name: str) -> str:
    """Returns a name that every provider takes: this one, or else a digest of it and as much of its end as fits."""
    if len(name) <= MAX_NAME_CHARS and not ILLEGAL_IN_NAMES.search(name):
        return name
    prefix = f"t{digest(name)[:NAME_DIGEST_CHARS]}_"
    return prefix + ILLEGAL_IN_NAMES.sub("_", name[len(prefix) - MAX_NAME_CHARS :])


def has_legal_names(request: Request, provider: Provider) -> bool:
    return provider.self_hosted or all(legal_name(tool.name) == tool.name for tool in request.tools)


def flat_parameters(tool: Tool) -> JsonObject:
    if not tool.freeform:
        return tool.parameters or NO_PARAMETERS
    description = "The tool's input, as plain text."
    if tool.grammar:
        description += f" It must match this {tool.grammar.get('syntax')} grammar:\n{tool.grammar.get('definition')}"
    text = {"type": "string", "description": description}
    return {"type": "object", "properties": {"input": text}, "required": ["input"], "additionalProperties": False}


def flat_arguments(call: ToolCall) -> str:
    return msgspec.json.encode({"input": call.arguments}).decode() if call.freeform else call.arguments


def freeform_input(arguments: str) -> str:
    """Reverses `flat_arguments`. Arguments of any other shape are taken to be the raw input itself."""
    try:
        return msgspec.json.decode(FIELDS.decode(arguments)["input"], type=str)
    except (ValueError, KeyError, RecursionError):
        return arguments


def is_json_object(text: str) -> bool:
    try:
        FIELDS.decode(text)
    except (ValueError, RecursionError):
        return False
    return True
