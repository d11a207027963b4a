"""One walk over every string of a request, to read them and then to rewrite them."""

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

Field = tuple[str, str]  # the name that a string was given to, or "", and the string
Edit = Callable[[str, str], str]  # takes a field
Piece = Message | Tool | Request  # the last without its messages and tools
N = TypeVar("N", str, str | None)

SCHEMA_VALUES = frozenset(("default", "const", "enum", "examples", "example"))  # these belong to the property above
ID = "id"  # the name of each id, which is random and yet no secret
IDS = frozenset((ID, "call_id", "tool_call_id", "tool_use_id"))
_NAME_UNDER = {word: ID if word in IDS else "" for word in PROTOCOL_WORDS - SCHEMA_VALUES}
NAMES_A_VALUE = ("name", "key", "Name", "Key")
SHORTEST_SECRET_NUMBER = 1000
LONGEST_NAME = 100
EXACT_JSON = msgspec.json.Decoder(float_hook=lambda digits: msgspec.Raw(digits.encode()))
_SEAL_PUNCTUATION = str.maketrans("", "", "+/=_-:.")
SEALERS = (signatures.ANTHROPIC, signatures.ANTHROPIC_REDACTED, signatures.OPENAI)


def edit_json(value: Any, edit: Edit, name: str = "") -> Any:
    if isinstance(value, str):
        return value if value in PROTOCOL_WORDS else edit(name, value)
    if isinstance(value, dict):
        edited: dict[str, Any] = {}
        for key, member in value.items():
            if type(member) is int and key in NUMERIC_SETTINGS:
                edited[key] = member
            elif key not in PROTOCOL_WORDS:
                edited[edit("", key)] = edit_json(member, edit, _name_of(key, value))
            elif type(member) is str:  # most are, and a call costs as much as all the rest
                edited[key] = member if member in PROTOCOL_WORDS else edit(_NAME_UNDER.get(key, name), member)
            else:
                edited[key] = edit_json(member, edit, _NAME_UNDER.get(key, name))
        return edited
    if isinstance(value, list):
        return [edit_json(member, edit, name) for member in value]
    if isinstance(value, int) and abs(value) >= SHORTEST_SECRET_NUMBER:
        edited_digits = edit(name, digits := str(value))
        return value if edited_digits == digits else edited_digits
    return value


def _name_of(key: str, parent: dict[str, Any]) -> str:
    if key.lower() == "value":  # {"name": "DB_PASSWORD", "value": "..."}
        key = next((parent[label] for label in NAMES_A_VALUE if isinstance(parent.get(label), str)), key)
    return key[-LONGEST_NAME:]


def edit_json_text(text: str, edit: Edit, edit_other: Edit | None = None) -> str:
    """Keeps the spelling of JSON that needs no change. What is not JSON is edited as one string."""
    try:
        value = EXACT_JSON.decode(text)
    except ValueError:
        return (edit_other or edit)("", text)
    return spelt_as(text, edit_json(value, edit))


def spelt_as(text: str, value: Any) -> str:
    """The text itself only if it says the very same: a key given twice hides its first value from the walk."""
    written = msgspec.json.encode(value).decode()
    return text if written == text or written == msgspec.json.format(text, indent=-1) else written


class Strings:
    """A request's strings, noted piece by piece, so that only the pieces with something to mask are walked again."""

    def __init__(self, request: Request) -> None:
        self.fields: list[Field] = []
        reader = Editor(self._note, self._note)
        pieces: list[Piece] = [replace(request, messages=[], tools=[]), *request.messages, *request.tools]
        self._pieces = [(len(self.fields), reader.piece(piece), len(self.fields)) for piece in pieces]

    def rewritten(self, changes: Mapping[Field, str], legal_name: Callable[[str, str], str]) -> Request:
        def edit(name: str, text: str) -> str:
            return changes.get((name, text), text)

        editor, changed = Editor(edit, lambda role, name: legal_name(name, edit(role, name))), changes.keys()
        request, *pieces = [
            piece if changed.isdisjoint(self.fields[first:last]) else editor.piece(piece)
            for first, piece, last in self._pieces
        ]
        assert isinstance(request, Request)
        messages = [piece for piece in pieces if isinstance(piece, Message)]
        return replace(request, messages=messages, tools=pieces[len(messages) :])

    def _note(self, name: str, text: str) -> str:
        self.fields.append((name, text))
        return text


class Editor:
    """Names and ids are edited apart from text, since upstreams allow few characters in them."""

    def __init__(self, edit: Edit, edit_name: Edit) -> None:
        self._edit = edit
        self._edit_name = edit_name

    def piece(self, piece: Piece) -> Piece:
        if isinstance(piece, Message):
            return Message(piece.role, [edited for part in piece.parts if (edited := self._part(part))])
        return self._tool(piece) if isinstance(piece, Tool) else self._settings(piece)

    def _settings(self, request: Request) -> Request:
        choice, output = request.tool_choice, request.output_format
        if isinstance(choice, NamedTool):
            choice = NamedTool(self._name(choice.name), self._name(choice.namespace))
        if output:
            output = replace(output, schema=edit_json(output.schema, self._edit), name=self._name(output.name))
        stop, effort = edit_json(request.stop, self._edit), self._name(request.effort)
        return replace(request, tool_choice=choice, output_format=output, stop=stop, effort=effort)

    def _name(self, name: N, role: str = "") -> N:
        return name if name is None or name in PROTOCOL_WORDS else self._edit_name(role, name)

    def _tool(self, tool: Tool) -> Tool:
        return Tool(
            self._name(tool.name),
            self._edit("", tool.description),
            edit_json(tool.parameters, self._edit),
            self._name(tool.namespace),
            tool.freeform,
            tool.strict,
            edit_json(tool.grammar, self._edit),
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
            if not signatures.issued_by(part.signature, *SEALERS):
                return Reasoning(text)
            # An edit would break the seal, so the block goes whole or not at all.
            return Reasoning(text, part.signature) if text == part.text and _is_opaque(part.signature) else None
        return self._text(part)

    def _text(self, part: Part) -> Text:
        if isinstance(part, Text):
            return Text(self._edit("", part.text))
        kind = getattr(part, "kind", "part")
        raise RedactionError(f"An attached {kind} cannot be scanned, so it is not sent; use a route with a local model")


def _is_opaque(seal: str | None) -> bool:
    return seal is not None and seal.isascii() and seal.translate(_SEAL_PUNCTUATION).isalnum()
