"""The request's settings, which a response repeats with every default that Open Responses requires."""

import msgspec

from minicpm_runtime.core.conversation import JsonObject
from minicpm_runtime.protocols.parsing import ANY_VALUE, NULL, Fields, parse

DEFAULTS: JsonObject = {
    "background": False,
    "frequency_penalty": 0,
    "instructions": None,
    "max_output_tokens": None,
    "max_tool_calls": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "presence_penalty": 0,
    "prompt_cache_key": None,
    "reasoning": None,
    "safety_identifier": None,
    "store": True,
    "temperature": 1,
    "text": {},
    "tool_choice": "auto",
    "tools": [],
    "top_logprobs": 0,
    "top_p": 1,
    "truncation": "disabled",
}
DEFAULTS_BY_TYPE: dict[str, JsonObject] = {
    "function": {"description": None, "parameters": None, "strict": None},
    "json_schema": {"name": "output", "description": None, "strict": False},
    "allowed_tools": {"mode": "auto"},
}
OWN_TOOLS = ("function", "custom", "namespace")  # a hosted tool does not reach the model


def echoed_settings(given: Fields) -> JsonObject:
    """Returns the settings as encoded values, since each frame with the response repeats them."""
    values = {name: parse(ANY_VALUE, bytes(given.get(name, NULL))) for name in DEFAULTS}
    settings = with_defaults(values, DEFAULTS)
    settings["service_tier"] = "default"
    settings["tools"] = [_by_type(tool) for tool in settings["tools"] if tool.get("type") in OWN_TOOLS]
    text = {name: value for name, value in settings["text"].items() if value is not None}
    settings["text"] = text | {"format": _by_type(text.get("format", {"type": "text"}))}
    if isinstance(choice := settings["tool_choice"], dict) and choice["type"] == "allowed_tools":
        settings["tool_choice"] = _by_type(choice)
    if settings["reasoning"] is not None:
        settings["reasoning"] = {"effort": None, "summary": None} | settings["reasoning"]
    return {name: msgspec.Raw(msgspec.json.encode(value)) for name, value in settings.items()}


def with_defaults(fields: JsonObject, defaults: JsonObject) -> JsonObject:
    """Fills in the fields that are missing or null."""
    return fields | {name: value for name, value in defaults.items() if fields.get(name) in (None, NULL)}


def _by_type(fields: JsonObject) -> JsonObject:
    return with_defaults(fields, DEFAULTS_BY_TYPE.get(fields["type"], {}))
