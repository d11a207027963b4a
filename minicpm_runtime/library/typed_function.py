"""Makes a tool's schema from a typed function's signature and docstring."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from typing import Any

import docstring_parser
import msgspec

from minicpm_runtime.core.conversation import JsonObject

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class TypedFunction:
    """Describes a function to the model, and calls it with arguments of the annotated types."""

    def __init__(self, function: Callable[..., Any], context_type: type) -> None:
        self._function = function
        preset = function.keywords if isinstance(function, partial) else {}
        described = function.func if isinstance(function, partial) else function
        self.name: str = getattr(described, "__name__", type(described).__name__)
        if not self.name.isidentifier():
            raise TypeError("a lambda has no name for the model to call; use def, or Tool(name=..., execute=...)")
        try:
            self._signature = inspect.signature(function, eval_str=True)
        except NameError as error:
            raise TypeError(f"tool {self.name}: its annotations must be known at module level: {error}") from None
        parameters = [p for p in self._signature.parameters.values() if p.kind not in _VARIADIC]
        self._context_names = [p.name for p in parameters if p.annotation is context_type]
        offered = [p for p in parameters if p.name not in (*self._context_names, *preset)]
        self._arguments_type = msgspec.defstruct(
            f"{self.name}_arguments", map(_field, offered), kw_only=True, forbid_unknown_fields=True
        )
        docstring = docstring_parser.parse(inspect.getdoc(described) or "")
        self.description = (docstring.description or "").strip()
        self.parameters = self._schema(offered, {p.arg_name: p.description for p in docstring.params})

    def __call__(self, arguments: JsonObject, context: object) -> Any:
        typed = msgspec.convert(arguments, self._arguments_type, dec_hook=lambda kind, value: kind(value))
        bound = self._signature.bind_partial()
        bound.arguments.update({name: getattr(typed, name) for name in arguments})
        bound.arguments.update(dict.fromkeys(self._context_names, context))
        bound.apply_defaults()
        return self._function(*bound.args, **bound.kwargs)

    def _schema(self, offered: list[inspect.Parameter], descriptions: Mapping[str, str | None]) -> JsonObject:
        try:
            whole = schema_of(self._arguments_type)
        except TypeError as error:
            raise TypeError(f"tool {self.name}: {error}") from None
        definitions = whole["$defs"]
        schema: JsonObject = definitions.pop(whole["$ref"].rpartition("/")[2])
        del schema["title"]
        for parameter in offered:
            described = schema["properties"][parameter.name]
            if description := descriptions.get(parameter.name):
                described.setdefault("description", description)
            if parameter.default is not parameter.empty:
                with suppress(TypeError):  # a default with no JSON form still applies; the model just is not told
                    described["default"] = msgspec.json.decode(msgspec.json.encode(parameter.default))
        return schema | ({"$defs": definitions} if definitions else {})


def schema_of(kind: object) -> JsonObject:
    """Returns a type's JSON Schema. Classes are closed to extra keys, which a model could invent without end."""
    schema = msgspec.json.schema(kind, schema_hook=_path_schema)
    for definition in schema.get("$defs", {}).values():
        if "properties" in definition:
            definition["additionalProperties"] = False
    return schema


def _field(parameter: inspect.Parameter) -> Any:
    kind = Any if parameter.annotation is parameter.empty else parameter.annotation
    return (parameter.name, kind) if parameter.default is parameter.empty else (parameter.name, kind, msgspec.UNSET)


def _path_schema(kind: type) -> JsonObject:
    if issubclass(kind, PurePath):
        return {"type": "string"}
    raise TypeError(f"{kind.__name__} has no JSON form; use built-in types, enums, dataclasses or TypedDicts")
