"""Turns parsed TOML into typed tables, noting every mistake instead of stopping at the first."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import MISSING, Field
from dataclasses import fields as dataclass_fields
from difflib import get_close_matches
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

import msgspec

from minicpm_runtime.gateway.settings import Name, Prose, Table

T = TypeVar("T", bound=Table)
INVALID: Any = object()  # stands for a value whose mistake has been noted

_TOML_WORDS = {
    "`str`": "a string",
    "`int`": "a whole number",
    "`float`": "a number",
    "`bool`": "true or false",
    "`array`": "a list",
    "`object`": "a table",
    "Expected": "expected",
}


class TableReader:
    """Converts TOML values by their fields' types. `known_names` gives the names that each NewType may take."""

    def __init__(self, known_names: Mapping[Any, Collection[str]]) -> None:
        self.mistakes: list[str] = []
        self.readers: dict[Any, Callable[[dict[str, Any], str], Any]] = {}  # for tables whose `type` picks the class
        self._known_names = known_names

    def note(self, key: str, advice: str) -> Any:
        self.mistakes.append(f"{key}: {advice}")
        return INVALID

    def table(self, raw: dict[str, Any], kind: type[T], key: str, advice: Mapping[str, str] | None = None) -> T:
        """Returns the typed table, or INVALID. `advice` holds the messages for keys that are known to be misplaced."""
        fields = keys_of(kind)
        absent = [name for name in fields if name not in raw]
        misspelt = set()
        for name in raw:
            if name in fields or kind.ignores_unknown_keys:
                continue
            if advice and name in advice:
                self.note(join(key, name), advice[name])
            elif close := closest(name, absent):
                misspelt.add(close)
                self.note(join(key, name), f"unknown key; did you mean {close}?")
            else:
                self.note(join(key, name), f"unknown key; remove it, or use one of: {', '.join(fields)}")
        values = {name: self.value(raw[name], fields[name].type, join(key, name)) for name in raw if name in fields}
        missing = [name for name in absent if fields[name].default is fields[name].default_factory is MISSING]
        for name in missing:
            if name not in misspelt:
                self.note(join(key, name), f"is required; add it{self._choices(fields[name].type)}")
        if missing or INVALID in values.values():
            return INVALID  # type: ignore[no-any-return]
        table = kind(**values)
        for name, fix in table.mistakes():
            self.note(f"{key}.{name}", fix)
        return table

    def value(self, raw: Any, kind: Any, key: str) -> Any:
        """Returns `raw` as the type `kind`, or INVALID."""
        origin, arguments = get_origin(kind), get_args(kind)
        if origin in (Union, UnionType):  # TOML has no null, so `X | None` is X
            return self.value(raw, next(option for option in arguments if option is not NoneType), key)
        if origin is list:
            if not isinstance(raw, list):
                return self.note(key, "expected a list; write it in [square brackets]")
            items = [self.value(item, arguments[0], f"{key}[{index}]") for index, item in enumerate(raw)]
            return INVALID if INVALID in items else items
        if origin is dict or kind in self.readers or (isinstance(kind, type) and issubclass(kind, Table)):
            if not isinstance(raw, dict):
                return self.note(key, f"expected a table; write it as [{key}], in single brackets")
            if origin is dict:
                entries = {name: self.value(item, arguments[1], join(key, name)) for name, item in raw.items()}
                return INVALID if INVALID in entries.values() else entries
            return self.readers[kind](raw, key) if kind in self.readers else self.table(raw, kind, key)
        if origin is Literal:
            return self.choice(raw, arguments, key)
        return self._scalar(raw, kind, key)

    def choice(self, raw: Any, options: Collection[Any], key: str) -> Any:
        if any(raw == option and type(raw) is type(option) for option in options):
            return raw
        return self.note(key, f"{_quoted(raw)} is not valid; {suggestion(raw, options)}")

    def _scalar(self, raw: Any, kind: Any, key: str) -> Any:
        try:
            value = msgspec.convert(raw, kind)
        except msgspec.ValidationError as error:
            return self.note(key, _explain(error, raw))
        if kind is Prose and not value.strip():
            return self.note(key, "is blank; write it or remove the key")
        if kind is Name and not is_name(value):
            return self.note(key, "is empty, or has stray spaces or control characters; remove them")
        if kind in self._known_names and value not in self._known_names[kind]:
            self.note(key, f"{_quoted(value)} is not defined; {suggestion(value, self._known_names[kind])}")
        return value

    def _choices(self, kind: Any) -> str:
        options = get_args(kind) if get_origin(kind) is Literal else self._known_names.get(kind)
        return f", as one of: {', '.join(map(_quoted, options))}" if options else ""


def keys_of(kind: Any) -> dict[str, Field[Any]]:
    return {field.name: field for field in dataclass_fields(kind)}


def is_name(text: str) -> bool:
    return bool(text) and text == text.strip() and text.isprintable()


def join(table: str, name: str) -> str:
    """Returns the dotted key of a table's entry, as TOML spells it."""
    bare = name.isascii() and name.replace("_", "a").replace("-", "a").isalnum()
    return f"{table}.{name if bare else _quoted(name)}".removeprefix(".")


def closest(word: str, options: Iterable[str]) -> str | None:
    by_lower = {option.lower(): option for option in options}
    matches = get_close_matches(word.lower().strip(), by_lower, n=1, cutoff=0.7)
    return by_lower[matches[0]] if matches else None


def suggestion(raw: Any, options: Collection[Any]) -> str:
    if close := closest(str(raw), [option for option in options if isinstance(option, str)]):
        return f"did you mean {_quoted(close)}?"
    return f"use one of: {', '.join(map(_quoted, options))}" if options else "add its table"


def _explain(error: msgspec.ValidationError, raw: Any) -> str:
    message = str(error)
    for word, plain in _TOML_WORDS.items():
        message = message.replace(word, plain)
    if message.startswith("expected a string"):
        return f"{message}; put it in quotes"
    return f"{message}; write it without quotes" if isinstance(raw, str) else message


def _quoted(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
