"""A model can write a placeholder only as a string. Where it stands for a number, this makes it one again."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import msgspec
from jsonschema import ValidationError
from msgspec.structs import replace

from minicpm_runtime.core.conversation import JsonObject, OutputFormat, Request, Tool
from minicpm_runtime.core.validation import schema_errors
from minicpm_runtime.gateway.redaction.strings import EXACT_JSON

Path = tuple[str | int, ...]
S = TypeVar("S", Tool, OutputFormat)
_NUMERIC = re.compile(rb'"(?:integer|number)"')
MAX_ERRORS = 10_000


def with_numbers(text: str, schema: JsonObject | None, sent_as_number: Mapping[str, bool]) -> str:
    """Each of these restored values takes the type that it was sent in, unless the schema wants the other."""
    try:
        exact, checked = [EXACT_JSON.decode(text)], [msgspec.json.decode(text)]
    except ValueError:
        return text
    places = dict(_places(checked[0], sent_as_number, (0,)))
    numbers = {path for path, digits in places.items() if sent_as_number[digits]}
    for path in numbers:
        _put(checked, path, int(places[path]))
    numbers ^= places.keys() & set(_mistyped(schema_errors(schema or {}, checked[0], MAX_ERRORS)))
    for path in numbers:
        _put(exact, path, int(places[path]))
    return msgspec.json.encode(exact[0]).decode() if numbers else text


def allowing_placeholders(request: Request) -> Request:
    """Held to a schema that wants a number, a model would have to make one up."""

    def loosened(held: S, schema: JsonObject | None) -> S:
        return replace(held, strict=False) if held.strict and _NUMERIC.search(msgspec.json.encode(schema)) else held

    output = request.output_format
    tools = [loosened(tool, tool.parameters) for tool in request.tools]
    return replace(request, tools=tools, output_format=output and loosened(output, output.schema))


def _places(value: Any, wanted: Mapping[str, bool], path: Path) -> Iterator[tuple[Path, str]]:
    if isinstance(value, str) and value in wanted:
        yield path, value
    elif isinstance(value, dict | list):
        for step, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _places(member, wanted, (*path, step))


def _put(holder: Any, path: Path, number: int) -> None:
    for step in path[:-1]:
        holder = holder[step]
    holder[path[-1]] = number


def _mistyped(errors: Sequence[ValidationError]) -> Iterator[Path]:
    for error in errors:
        if error.validator in ("type", "enum", "const"):
            yield (0, *error.absolute_path)
        yield from _mistyped(error.context or ())
