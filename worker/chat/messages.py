"""Converts our messages to the dictionaries that chat templates read."""

from collections.abc import Iterable
from itertools import groupby

from minicpm_runtime.core.conversation import JsonObject, Media, Message, Part, Reasoning, Text, ToolCall, ToolResult
from minicpm_runtime.core.errors import InvalidRequestError
from minicpm_runtime.worker.chat.tools import arguments_of, flat_name

_PART_SEPARATORS = {"system": "\n\n", "user": "\n", "tool": "\n", "assistant": ""}
_ERROR_WORD_WITHIN = 40  # characters; a result that says "error" this early needs no prefix


def template_messages(messages: list[Message]) -> list[JsonObject]:
    """Converts a conversation. Content is always a string and arguments a dictionary, as MiniCPM5's template needs."""
    if not messages:
        raise InvalidRequestError("messages must hold at least one message.", "messages")
    converted: list[JsonObject] = []
    for message in messages:
        results = [part for part in message.parts if isinstance(part, ToolResult)]
        converted += map(_result, results)
        if not results or len(results) < len(message.parts):
            _append(converted, _assistant(message) if message.role == "assistant" else _plain(message))
    return _results_in_call_order(converted)


def _append(converted: list[JsonObject], message: JsonObject) -> None:
    """Appends a message, and merges consecutive leading system messages."""
    if len(converted) == 1 and converted[0]["role"] == message["role"] == "system":
        converted[0]["content"] += "\n\n" + message["content"]
    else:
        converted.append(message)


def _plain(message: Message) -> JsonObject:
    return {"role": message.role, "content": _text(message.parts, message.role)}


def _assistant(message: Message) -> JsonObject:
    converted = _plain(message)
    if reasoning := "\n".join(part.text for part in message.parts if isinstance(part, Reasoning) and part.text):
        converted["reasoning_content"] = reasoning
    if calls := [part for part in message.parts if isinstance(part, ToolCall)]:
        converted["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": flat_name(call), "arguments": arguments_of(call)}}
            for call in calls
        ]
    return converted


def _result(result: ToolResult) -> JsonObject:
    content = _text(result.parts, "tool")
    if result.is_error and "error" not in content[:_ERROR_WORD_WITHIN].lower():
        content = f"Error: {content}"  # templates have no other place for the flag
    return {"role": "tool", "tool_call_id": result.call_id, "content": content}


def _text(parts: Iterable[Part], role: str) -> str:
    texts = []
    for part in parts:
        if isinstance(part, Text):
            texts.append(part.text)
        elif isinstance(part, Media):
            message = f"This model reads text only, and vision is unavailable here. Remove the {part.kind} input."
            raise InvalidRequestError(message, "messages")
    return _PART_SEPARATORS[role].join(texts)


def _results_in_call_order(messages: list[JsonObject]) -> list[JsonObject]:
    """Sorts tool results into the order of their calls, since templates pair them by position."""
    ordered: list[JsonObject] = []
    places: dict[str, int] = {}
    for role, group in groupby(messages, key=lambda message: message["role"]):
        run = list(group)
        if role == "assistant":
            calls = [call for message in run for call in message.get("tool_calls", ())]
            places = {call["id"]: place for place, call in enumerate(calls)}
        elif role == "tool":
            run.sort(key=lambda result: places.get(result.get("tool_call_id", ""), len(places)))
        ordered += run
    return ordered
