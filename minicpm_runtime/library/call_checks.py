"""Parses a model's tool calls, and checks them against the tools' schemas."""

from collections.abc import Sequence

import msgspec

from minicpm_runtime.core.conversation import JsonObject
from minicpm_runtime.core.validation import schema_errors

MAX_ERRORS = 8
MAX_ERROR_LENGTH = 300  # a message quotes the wrong value, which can be a whole file


def parsed_call(call_id: str, name: str, arguments: str, definitions: Sequence[JsonObject]) -> JsonObject:
    function: JsonObject = {"name": name, "arguments": {}}
    try:
        function["arguments"] = msgspec.json.decode(arguments or "{}", type=dict)
        errors = call_errors(function, definitions)
    except msgspec.DecodeError as error:
        errors = [f"the arguments did not parse: {error}"]
    return {"id": call_id, "type": "function", "function": function} | ({"errors": errors} if errors else {})


def call_errors(function: JsonObject, definitions: Sequence[JsonObject]) -> list[str]:
    """Lists what is wrong with a call, in words meant for the model, which gets them as the call's result."""
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in definitions}
    if function["name"] not in schemas:
        return [f"unknown tool {function['name']!r}; the tools are: {', '.join(schemas) or 'none'}"]
    errors = []
    for error in schema_errors(schemas[function["name"]], function["arguments"]):
        where = f"argument {'.'.join(map(str, error.path))}: " if error.path else ""
        errors.append((where + error.message)[:MAX_ERROR_LENGTH])
    return errors[:MAX_ERRORS]
