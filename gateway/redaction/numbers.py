"""Turns a restored value back into a JSON number, since a model can write a placeholder only as a string."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec
from jsonschema import ValidationError
from msgspec.structs import replace

from minicpm_runtime.core.conversation import JsonObject, OutputFormat, Request, Tool, ToolCall
from minicpm_runtime.core.validation import schema_errors
from minicpm_runtime.gateway.redaction.strings import EXACT_JSON, fields_of

Path = tuple[str | int, ...]
S = TypeVar("S", Tool, OutputFormat)
_NUMERIC = re.compile(rb'"(?:integer|number)"')
_INTEGER = re.compile(r"[1-9][0-9]{0,99}")
_JSON_NUMBER = re.compile(r"""(?:":|\[|[0-9],)\s{0,40}+(-?[0-9]++)(?=\s{0,40}+[,}\]])""")
MAX_ERRORS = 10_000


def integers_among(values: Iterable[str]) -> set[str]:
    """Returns the values that could be JSON numbers."""
    return set(filter(_INTEGER.fullmatch, values))


def with_numbers(text: str, schema: JsonObject | None, values: Iterable[str], request: Request) -> str:
    """Gives each restored integer the type that it had in the request, unless the schema wants the other type."""
    if not (integers := integers_among(values)):
        return text
    try:
        exact, checked = [EXACT_JSON.decode(text)], [msgspec.json.decode(text)]
    except ValueError:
        return text
    places = dict(_places(checked[0], integers, (0,)))
    sent_as_numbers = _numbers_in(request) if places else set()
    numbers = {path for path, digits in places.items() if digits in sent_as_numbers}
    for path in numbers:
        _put(checked, path, int(places[path]))
    numbers ^= places.keys() & set(_mistyped(schema_errors(schema or {}, checked[0], MAX_ERRORS)))
    for path in numbers:
        _put(exact, path, int(places[path]))
    return msgspec.json.encode(exact[0]).decode() if numbers else text


def allowing_placeholders(request: Request) -> Request:
    """Drops `strict` from schemas that hold a number, which would force the model to make one up."""

    def loosened(holder: S, schema: JsonObject | None) -> S:
        is_numeric = holder.strict and _NUMERIC.search(msgspec.json.encode(schema))
        return replace(holder, strict=False) if is_numeric else holder

    output = request.output_format
    tools = [loosened(tool, tool.parameters) for tool in request.tools]
    return replace(request, tools=tools, output_format=output and loosened(output, output.schema))


def _numbers_in(request: Request) -> set[str]:
    calls = [part for message in request.messages for part in message.parts if isinstance(part, ToolCall)]
    texts = [*(text for _, text in fields_of(request)), *(call.arguments for call in calls)]
    return {number for text in texts for number in _JSON_NUMBER.findall(text)}


def _places(value: Any, integers: set[str], path: Path) -> Iterator[tuple[Path, str]]:
    if isinstance(value, str) and value.removeprefix("-") in integers:
        yield path, value
    elif isinstance(value, dict | list):
        for step, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _places(member, integers, (*path, step))


def _put(holder: Any, path: Path, number: int) -> None:
    for step in path[:-1]:
        holder = holder[step]
    holder[path[-1]] = number


def _mistyped(errors: Sequence[ValidationError]) -> Iterator[Path]:
    for error in errors:
        if error.validator in ("type", "enum", "const"):
            yield (0, *error.absolute_path)
        yield from _mistyped(error.context or ())
