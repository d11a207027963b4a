"""Walks over every string of a request, to list them or to rewrite them."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from minicpm_runtime.core.conversation import (
    Message,
    NamedTool,
    Part,
    Reasoning,
    Request,
    Text,
    Tool,
    ToolCall,
    ToolResult,
)
from minicpm_runtime.gateway.redaction.findings import RedactionError
from minicpm_runtime.gateway.redaction.protocol_words import NUMERIC_SETTINGS, PROTOCOL_WORDS
from minicpm_runtime.protocols import signatures

Field = tuple[str, str]  # the JSON key that holds a string, or "", and the string
Edit = Callable[[str, str], str]  # takes the two parts of a field, and returns its new string
N = TypeVar("N", str, str | None)

SCHEMA_VALUES = frozenset(("default", "const", "enum", "examples", "example"))  # these belong to the property above
ID = "id"  # the name of each id, which is random and yet no secret
IDS = frozenset((ID, "call_id", "tool_call_id", "tool_use_id", "prompt_cache_key"))
_NAME_UNDER = {word: ID if word in IDS else "" for word in PROTOCOL_WORDS - SCHEMA_VALUES}
LABEL_KEYS = ("name", "key", "Name", "Key")
SMALLEST_SCANNED_NUMBER = 100  # a card's CVV has three digits
MAX_NAME_CHARS = 100
EXACT_JSON = msgspec.json.Decoder(float_hook=lambda digits: msgspec.Raw(digits.encode()))  # keeps a float's digits
_SIGNATURE_PUNCTUATION = str.maketrans("", "", "+/=_-:.")


def edit_json(value: Any, edit: Edit, name: str = "") -> Any:
    """Returns a copy of a JSON value with each key, string and long number edited."""
    if isinstance(value, str):
        return value if value in PROTOCOL_WORDS else edit(name, value)
    if isinstance(value, dict):
        edited: dict[str, Any] = {}
        for key, member in value.items():
            if type(member) is int and key in NUMERIC_SETTINGS:
                edited[key] = member
            elif key not in PROTOCOL_WORDS:
                edited[edit("", key)] = edit_json(member, edit, _name_of(key, value))
            else:
                edited[key] = edit_json(member, edit, _NAME_UNDER.get(key, name))
        return edited
    if isinstance(value, list):
        return [edit_json(member, edit, name) for member in value]
    if isinstance(value, int) and abs(value) >= SMALLEST_SCANNED_NUMBER:
        edited_digits = edit(name, digits := str(value))
        return value if edited_digits == digits else edited_digits
    return value


def _name_of(key: str, parent: dict[str, Any]) -> str:
    if key.lower() == "value":  # {"name": "DB_PASSWORD", "value": "..."}
        key = next((parent[label] for label in LABEL_KEYS if isinstance(parent.get(label), str)), key)
    return key[-MAX_NAME_CHARS:]


def edit_json_text(text: str, edit: Edit, edit_other: Edit | None = None) -> str:
    """Edits the strings of a JSON text. Text that is not JSON is edited as one string, by `edit_other` if given."""
    try:
        value = EXACT_JSON.decode(text)
    except ValueError:
        return (edit_other or edit)("", text)
    return encode_unless_same(text, edit_json(value, edit))


def encode_unless_same(text: str, value: Any) -> str:
    """Encodes a value, or returns `text` with its own spacing if that encodes exactly the same.

    Comparing the decoded values would not do, because a repeated key hides its first value from the walk.
    """
    written = msgspec.json.encode(value).decode()
    return text if written == text or written == msgspec.json.format(text, indent=-1) else written


def fields_of(request: Request) -> list[Field]:
    """Lists the strings of a request, each once."""
    fields: dict[Field, None] = {}

    def note(name: str, text: str) -> str:
        fields[name, text] = None
        return text

    Editor(note, note).request(request)
    return list(fields)


def rewrite(request: Request, changes: Mapping[Field, str], legal_name: Callable[[str, str], str]) -> Request:
    """Returns a copy with these strings changed. `legal_name` takes a name or id and its changed form."""

    def edit(name: str, text: str) -> str:
        return changes.get((name, text), text)

    return Editor(edit, lambda role, name: legal_name(name, edit(role, name))).request(request)


class Editor:
    """Rebuilds a request with each string edited. Names and ids have an edit of their own."""

    def __init__(self, edit: Edit, edit_name: Edit) -> None:
        self._edit = edit
        self._edit_name = edit_name

    def request(self, request: Request) -> Request:
        request = self._settings(request)
        messages = [
            Message(message.role, [edited for part in message.parts if (edited := self._part(part))])
            for message in request.messages
        ]
        return replace(request, messages=messages, tools=[self._tool(tool) for tool in request.tools])

    def _settings(self, request: Request) -> Request:
        choice, output = request.tool_choice, request.output_format
        if isinstance(choice, NamedTool):
            choice = NamedTool(self._name(choice.name), self._name(choice.namespace))
        if output:
            output = replace(output, schema=edit_json(output.schema, self._edit), name=self._name(output.name))
        stop, effort = edit_json(request.stop, self._edit), self._name(request.effort)
        cache_key = self._name(request.cache_key, ID)
        return replace(request, tool_choice=choice, output_format=output, stop=stop, effort=effort, cache_key=cache_key)

    def _name(self, name: N, role: str = "") -> N:
        return name if name is None or name in PROTOCOL_WORDS else self._edit_name(role, name)

    def _tool(self, tool: Tool) -> Tool:
        return replace(
            tool,
            name=self._name(tool.name),
            description=self._edit("", tool.description),
            parameters=edit_json(tool.parameters, self._edit),
            namespace=self._name(tool.namespace),
            grammar=edit_json(tool.grammar, self._edit),
        )

    def _part(self, part: Part) -> Part | None:
        if isinstance(part, ToolCall):
            given = self._edit("", part.arguments) if part.freeform else edit_json_text(part.arguments, self._edit)
            return ToolCall(
                self._name(part.id, ID), self._name(part.name), given, self._name(part.namespace), part.freeform
            )
        if isinstance(part, ToolResult):
            return ToolResult(self._name(part.call_id, ID), [self._text(inner) for inner in part.parts], part.is_error)
        if isinstance(part, Reasoning):
            text = self._edit("", part.text)
            if not signatures.issued_by(part.signature, *signatures.ISSUERS):
                return Reasoning(text)
            # An edit would invalidate the signature, so the block is sent whole or not at all.
            return Reasoning(text, part.signature) if text == part.text and _is_opaque(part.signature) else None
        return self._text(part)

    def _text(self, part: Part) -> Text:
        if isinstance(part, Text):
            return Text(self._edit("", part.text), part.phase, self._name(part.defines))
        kind = getattr(part, "kind", "part")
        raise RedactionError(f"An attached {kind} cannot be scanned, so it is not sent; use a route with a local model")


def _is_opaque(signature: str | None) -> bool:
    """Whether a signature is only base64, and so cannot carry readable text past the scan."""
    return signature is not None and signature.isascii() and signature.translate(_SIGNATURE_PUNCTUATION).isalnum()
