"""Tools for protocols that know only flat functions of JSON, and the ids of calls."""

import hashlib
import os
import re
from collections import Counter
from functools import cached_property

import msgspec

from minicpm_runtime.conversation import JsonObject, NamedTool, Request, Tool, ToolCall
from minicpm_runtime.gateway.protocols.parsing import FIELDS

MAX_NAME_CHARS = 64
LEGAL_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
ID_FIELD = re.compile(rb'("(?:id|call_id)": ?)("(?:[^"\\]|\\.)*")')
RESPONSES_FRAME = re.compile(rb'"type": ?"response\.([\w.]+)"')
NO_PARAMETERS: JsonObject = {"type": "object", "properties": {}}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def flat_name(tool: Tool | ToolCall | NamedTool) -> str:
    if tool.namespace is None:
        return tool.name
    name = f"{tool.namespace}__{tool.name}"
    return name if len(name) <= MAX_NAME_CHARS else f"{_digest(name)[:8]}_{name[9 - MAX_NAME_CHARS :]}"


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


def legal_id(call_id: str) -> str:
    return call_id if LEGAL_ID.fullmatch(call_id) else f"call_{_digest(call_id)}"


class CallIds:
    """Keeps call ids legal and unique across the conversation: some upstreams count from 0 on each turn."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._given: dict[bytes, list[str]] = {}  # by the upstream's id as JSON, which several calls may share
        self._mentions: Counter[tuple[bytes, bytes]] = Counter()

    @cached_property
    def _taken(self) -> set[str]:
        return {part.id for message in self._request.messages for part in message.parts if isinstance(part, ToolCall)}

    def claim(self, wanted: str) -> str:
        usable = wanted not in self._taken and LEGAL_ID.fullmatch(wanted)
        call_id = wanted if usable else f"call_{os.urandom(12).hex()}"
        self._taken.add(call_id)
        self._given.setdefault(msgspec.json.encode(wanted), []).append(call_id)
        return call_id

    def rewrite(self, data: bytes) -> bytes:
        """Makes the same changes in the upstream's own bytes. Call it on each piece, once that piece is read."""
        if not any(wanted in data for wanted in self._given):
            return data
        return b"".join(map(self._rewrite_line, data.splitlines(keepends=True)))

    def _rewrite_line(self, line: bytes) -> bytes:
        """Responses goes through its calls three times, each in its own kind of frame: added, done and completed."""
        kind = RESPONSES_FRAME.search(line)

        def substitute(field: re.Match[bytes]) -> bytes:
            if not (given := self._given.get(field[2])):
                return field[0]
            place = kind[1] if kind else b"", field[0]
            self._mentions[place] += 1
            return field[1] + msgspec.json.encode(given[min(self._mentions[place], len(given)) - 1])

        return ID_FIELD.sub(substitute, line)
