"""Works out where each placeholder stands: inside which layers of quoting, and in which URL.

The same reading serves both directions. In a request it gives a value's true form, and in a reply its spelling.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from minicpm_runtime.core.conversation import Request, Text, ToolCall, ToolResult
from minicpm_runtime.gateway.redaction.placeholders import PLACEHOLDER
from minicpm_runtime.gateway.redaction.quoting import CSV_FIELD, Quoting
from minicpm_runtime.gateway.redaction.regions import Syntax, quoting_of_placeholders
from minicpm_runtime.gateway.redaction.syntax import free_text, json_text, shell, syntax_of_file, verbatim
from minicpm_runtime.gateway.redaction.urls import urls_of_placeholders

# Words in the names of tools and of their arguments, by which agents' tools are understood.
_COMMAND_WORDS = frozenset(("command", "commands", "cmd", "bash", "shell", "sh", "terminal"))
_PATH_WORDS = frozenset(("path", "file", "filename", "filepath"))
_CONTENT_WORDS = frozenset(("content", "contents", "text"))
_URL_WORDS = frozenset(("url", "urls", "uri", "href", "link", "endpoint"))
_OLD_WORDS = frozenset(("old", "search", "find"))
_NEW_WORDS = frozenset(("new", "replace", "replacement"))
_NAME_WORD = re.compile(r"[A-Z]?[a-z]++")
_COMMAND_WORD = re.compile(r"""[^\s;|&<>"']++""")
_FILE_PRINTERS = ("cat", "head", "tail", "sed", "nl")
_SHELL_FLAGS = ("-c", "-lc")


class Place(NamedTuple):
    """One placeholder in a text."""

    placeholder: str
    start: int
    layers: tuple[Quoting, ...]  # outermost first
    hosts: tuple[str, ...]  # those that would receive the value, as part of a URL

    @property
    def end(self) -> int:
        return self.start + len(self.placeholder)


class TextFormat(NamedTuple):
    """How a string is to be read."""

    syntax: Syntax = free_text
    is_command: bool = False  # a program will act on it, as on a shell command or a URL to fetch
    edit_old_text: str | None = None  # set on both the old and the new text of an edit


class Argument(NamedTuple):
    """One string in a tool call's arguments."""

    name: str
    text: str
    format: TextFormat


def find_places(text: str, text_format: TextFormat) -> list[Place]:
    """Lists the placeholders of a text, in order."""
    urls = urls_of_placeholders(text, text_format.is_command)
    places = []
    for found, layers in zip(
        PLACEHOLDER.finditer(text), quoting_of_placeholders(text, text_format.syntax), strict=True
    ):
        is_own_cell = CSV_FIELD in layers  # even in a command, where a comma does not end a URL
        hosts, in_url = ((), None) if is_own_cell else urls.get(found.start(), ((), None))
        places.append(Place(found[0], found.start(), (*layers, in_url) if in_url else layers, hosts))
    return places


def string_arguments(call: ToolCall) -> list[Argument]:
    """Lists the strings in a call's arguments, each with the format that its name and its fellows imply."""
    in_shell_tool = bool(_words(call.name) & _COMMAND_WORDS)
    if call.freeform:
        return [Argument("", call.arguments, TextFormat(shell, is_command=True) if in_shell_tool else TextFormat())]
    try:
        arguments = msgspec.json.decode(call.arguments)
    except ValueError:
        return []
    return list(_strings_in(arguments, None)) if isinstance(arguments, dict) else []


def history_formats(request: Request) -> dict[str, TextFormat]:
    """Maps the arguments and the results of a request's tool calls to their formats."""
    formats: dict[str, TextFormat] = {}
    printed: dict[str, Syntax | None] = {}  # by call id
    for part in (part for message in request.messages for part in message.parts):
        if isinstance(part, ToolCall):
            arguments = string_arguments(part)
            formats |= {argument.text: argument.format for argument in arguments}
            printed[part.id] = _syntax_of_result(arguments)
        elif isinstance(part, ToolResult) and (syntax := printed.get(part.call_id)):
            # Some agents wrap each result in JSON.
            texts = [inner.text for inner in part.parts if isinstance(inner, Text)]
            formats |= {text: TextFormat(json_text if text.startswith('{"') else syntax) for text in texts}
    return formats


def _strings_in(arguments: Mapping[str, Any], file: Syntax | None) -> Iterator[Argument]:
    strings = [(_words(name), text) for name, text in arguments.items() if isinstance(text, str)]
    file = next(filter(None, (syntax_of_file(text) for words, text in strings if _names_a_file(words))), file)
    has_new = any(words & _NEW_WORDS for words, _ in strings)
    old = next((text for words, text in strings if has_new and words & _OLD_WORDS), None)
    for name, value in arguments.items():
        words, previous = _words(name), None
        for member in value if isinstance(value, list) else [value]:
            if isinstance(member, dict):
                yield from _strings_in(member, file)
            elif isinstance(member, str):
                if words & _COMMAND_WORDS:
                    is_argv = isinstance(value, list) and "commands" not in words and previous not in _SHELL_FLAGS
                    text_format = TextFormat(free_text if is_argv else shell, is_command=True)
                elif _names_a_file(words) or words & _URL_WORDS:
                    text_format = TextFormat(verbatim, is_command=True)
                else:
                    is_edit = words & (_OLD_WORDS | _NEW_WORDS)
                    text_format = TextFormat(file or free_text, edit_old_text=old if is_edit else None)
                yield Argument(name, member, text_format)
            previous = member


def _syntax_of_result(arguments: list[Argument]) -> Syntax | None:
    """Returns the syntax of the file that a call reads, if it reads files of only one syntax."""
    paths = []
    for name, text, text_format in arguments:
        if _names_a_file(_words(name)):
            paths.append(text)
        elif text_format.syntax is shell and text.partition(" ")[0] in _FILE_PRINTERS:
            paths += [word for word in _COMMAND_WORD.findall(text) if "." in word]
    syntaxes = set(map(syntax_of_file, paths))
    return syntaxes.pop() if len(syntaxes) == 1 else None


def _names_a_file(words: set[str]) -> bool:
    return bool(words & _PATH_WORDS) and not words & _CONTENT_WORDS


def _words(name: str) -> set[str]:
    return {word.lower() for word in _NAME_WORD.findall(name)}
