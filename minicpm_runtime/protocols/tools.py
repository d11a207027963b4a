"""Tools for protocols that know only flat functions of JSON."""

import msgspec

from minicpm_runtime.core.conversation import JsonObject, NamedTool, Tool, ToolCall
from minicpm_runtime.protocols.ids import digest
from minicpm_runtime.protocols.parsing import FIELDS

MAX_NAME_CHARS = 64
NO_PARAMETERS: JsonObject = {"type": "object", "properties": {}}


def flat_name(tool: Tool | ToolCall | NamedTool) -> str:
    if tool.namespace is None:
        return tool.name
    name = f"{tool.namespace}__{tool.name}"
    return name if len(name) <= MAX_NAME_CHARS else f"{digest(name)[:8]}_{name[9 - MAX_NAME_CHARS :]}"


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
    """The reverse of `flat_arguments`. A model that wrote the raw input straight away is taken at its word."""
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
