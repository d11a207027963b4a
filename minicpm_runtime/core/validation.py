"""Checks values against the JSON Schemas that callers send, which may be broken, slow, or of an older draft."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import islice, product
from typing import Any
from urllib.parse import unquote

import jsonschema
from referencing import Registry

from minicpm_runtime.core.conversation import JsonObject

HOLDS_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
HOLDS_SCHEMAS = {"anyOf", "oneOf", "allOf", "prefixItems", "items", "additionalProperties"}
_PATTERN_SECONDS = 0.05


def walk(schema: Any, place: str) -> Iterator[tuple[JsonObject, str]]:
    """Yields a schema and all its subschemas, each with its JSON Pointer."""
    if isinstance(schema, list):
        for index, member in enumerate(schema):
            yield from walk(member, f"{place}/{index}")
    elif isinstance(schema, dict):
        yield schema, place
        for keyword, value in schema.items():
            if keyword in HOLDS_SCHEMAS:
                yield from walk(value, f"{place}/{keyword}")
            elif keyword in HOLDS_NAMED_SCHEMAS and isinstance(value, dict):
                for name, member in value.items():
                    yield from walk(member, f"{place}/{keyword}/{name}")


def resolve(root: JsonObject, reference: Any) -> Any:
    """Returns what a `$ref` into the same schema names, or None. Nothing is ever fetched."""
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    node: Any = root
    for step in reference.split("/")[1:]:
        members = {str(index): member for index, member in enumerate(node)} if isinstance(node, list) else node
        if not isinstance(members, dict):
            return None
        node = members.get(unquote(step).replace("~1", "/").replace("~0", "~"))
    return node


def _multiple_of(validator: Any, factor: Any, value: Any, schema: Any) -> Iterator[jsonschema.ValidationError]:
    """Checks `multipleOf` in decimal, since as floats 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(factor)):
        yield jsonschema.ValidationError(f"{value} is not a multiple of {factor}")


def _pattern(validator: Any, pattern: Any, value: Any, schema: Any) -> Iterator[jsonschema.ValidationError]:
    """Replaces jsonschema's check, which uses Python's `re`: that lacks \\p{...}, and can backtrack without end."""
    if validator.is_type(value, "string") and not _matches(pattern, value):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: Any, value: Any, schema: Any) -> Iterator[jsonschema.ValidationError]:
    for pattern, name in product(patterns, value if validator.is_type(value, "object") else ()):
        if _matches(pattern, name):
            yield from validator.descend(value[name], patterns[pattern], path=name, schema_path=pattern)


def _additional_properties(validator: Any, allowed: Any, value: Any, schema: Any) -> Any:
    """Runs jsonschema's check without `patternProperties`, which it would match with `re`, and the names they cover."""
    if validator.is_type(value, "object") and (patterns := schema.get("patternProperties")):
        value = {name: member for name, member in value.items() if not any(_matches(each, name) for each in patterns)}
        schema = {"properties": schema.get("properties", {})}
    return jsonschema.Draft202012Validator.VALIDATORS["additionalProperties"](validator, allowed, value, schema)


def _matches(pattern: str, text: str) -> bool:
    """Searches with RE2 in linear time. A pattern that needs backtracking, as lookaround does, gets a time limit."""
    import re2  # few schemas need these two
    import regex

    options = re2.Options()
    options.log_errors = False
    with suppress(re2.error, TypeError, UnicodeError):
        return bool(re2.search(pattern, text, options))
    try:
        return bool(regex.search(pattern, text, timeout=_PATTERN_SECONDS))
    except TimeoutError:
        return False
    except (regex.error, TypeError) as error:
        raise ValueError("not a pattern") from error


def _unique_items(validator: Any, is_unique: Any, value: Any, schema: Any) -> Iterator[jsonschema.ValidationError]:
    """Replaces jsonschema's check, which compares every pair of objects."""
    if is_unique and validator.is_type(value, "array") and len(set(map(_hashable, value))) < len(value):
        yield jsonschema.ValidationError(f"{value!r} has non-unique elements")


def _hashable(value: Any) -> Hashable:
    """Returns a key that is equal for values that JSON Schema calls equal: 1 and 1.0 are, but 1 and true are not."""
    if isinstance(value, dict):
        return frozenset((name, _hashable(member)) for name, member in value.items())
    return ("array", *map(_hashable, value)) if isinstance(value, list) else (isinstance(value, bool), value)


def _either_draft(keyword: str, older_form: type, older_keyword: str) -> Callable[..., Any]:
    """Returns a check that also takes the keyword's draft 4 form, which tools made from OpenAPI or Zod still use."""

    def check(validator: Any, given: Any, value: Any, schema: Any) -> Any:
        if not isinstance(given, older_form):
            return jsonschema.Draft202012Validator.VALIDATORS[keyword](validator, given, value, schema)
        if older_keyword in schema:
            return jsonschema.Draft4Validator.VALIDATORS[older_keyword](validator, schema[older_keyword], value, schema)
        return None

    return check


_KEYWORDS = {
    "multipleOf": _multiple_of,
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional_properties,
    "uniqueItems": _unique_items,
    "exclusiveMinimum": _either_draft("exclusiveMinimum", bool, "minimum"),
    "exclusiveMaximum": _either_draft("exclusiveMaximum", bool, "maximum"),
    "items": _either_draft("items", list, "items"),
}
_Validator = jsonschema.validators.extend(jsonschema.Draft202012Validator, _KEYWORDS)  # type: ignore[no-untyped-call]


def schema_errors(schema: JsonObject, value: Any, limit: int = 20) -> list[jsonschema.ValidationError]:
    errors: list[jsonschema.ValidationError] = []
    with suppress(Exception):  # a broken part of a schema can raise anything; what was found before it stands
        if isinstance(schema, dict):  # at a `$ref` to the root, `$schema` would bring back jsonschema's own keywords
            schema = {keyword: given for keyword, given in schema.items() if keyword != "$schema"}
        errors.extend(islice(_Validator(schema, registry=Registry()).iter_errors(value), limit))
    return errors


def violation(schema: JsonObject, value: Any) -> str | None:
    """Names the keyword that a value breaks, and where. The value is left out, since errors may be logged."""
    for error in schema_errors(schema, value, limit=1):
        return f"'{error.validator}' at " + "/".join(["#", *map(str, list(error.absolute_schema_path)[:-1])])
    return None


def is_malformed(schema: JsonObject) -> bool:
    """Says whether a schema is too broken to validate values against."""
    for node, _ in walk(schema, "#"):
        if "$ref" in node and resolve(schema, node["$ref"]) is None:
            return True
        try:
            if "pattern" in node:
                _matches(node["pattern"], "")
        except ValueError:
            return True
    return not _Validator(_Validator.META_SCHEMA).is_valid(schema)
