"""JSON Schemas: the part that a grammar can enforce, and a check of finished values for the rest."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from itertools import islice
from typing import Any, NoReturn
from urllib.parse import unquote

import jsonschema
from referencing import Registry

from minicpm_runtime.conversation import JsonObject
from minicpm_runtime.worker.chat.lark import fault_in, json_rule

_HOLDS_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_HOLDS_SCHEMAS = {"anyOf", "oneOf", "allOf", "prefixItems", "items", "additionalProperties"}
_STRING_LIMITS = ("type", "pattern", "format", "minLength", "maxLength")
_ANNOTATIONS = {"description", "title", "default", "examples", "$schema", "$id", "$comment", "x-guidance"}
_PATTERN_SECONDS = 0.05


@dataclass(frozen=True, slots=True)
class Enforceable:
    schema: JsonObject
    dropped: list[str]  # each names a keyword and its place


def enforceable(schema: JsonObject) -> Enforceable:
    return _enforceable(json.dumps(schema))


@lru_cache(maxsize=1024)
def _enforceable(text: str) -> Enforceable:
    schema = json.loads(text)
    for node, _ in _walk(schema, "#"):
        for keyword in _ANNOTATIONS & node.keys():
            del node[keyword]
    if not _fault(schema):
        return Enforceable(schema, [])
    dropped = []
    for node, place in _walk(schema, "#"):
        _avoid_dead_ends(schema, node)
        for keyword in [keyword for keyword in node if not _supported(schema, keyword, node[keyword])]:
            del node[keyword]
            if keyword != "format":  # which JSON Schema makes a hint
                dropped.append(f"'{keyword}' at {place}")
        if "pattern" in node and _fault({keyword: node[keyword] for keyword in _STRING_LIMITS if keyword in node}):
            del node["pattern"]  # too hard to meet together with a length or a format
            dropped.append(f"'pattern' at {place}")
    if _fault(schema):
        for node, place in _walk(schema, "#"):
            if "oneOf" in node and "anyOf" not in node:
                node["anyOf"] = node.pop("oneOf")
                dropped.append(f"'oneOf' at {place}")
    if fault := _fault(schema):
        return Enforceable({}, [*dropped, f"the schema as a whole ({fault})"])
    return Enforceable(schema, dropped)


def _avoid_dead_ends(root: JsonObject, node: JsonObject) -> None:
    """Says in other keywords what the grammar would lose, where a value could be begun and never ended."""
    if isinstance(options := node.get("anyOf"), list):
        node["anyOf"] = [option for option in options if option != {"not": {}}] or options  # Zod's "undefined"
    if node.get("uniqueItems") is True and isinstance(items := node.get("items"), dict):
        match resolve(root, items.get("$ref")) or items:
            case {"enum": [*choices]}:
                node.setdefault("maxItems", len(choices))


def _fault(schema: JsonObject) -> str:
    return fault_in(f"start: {json_rule(schema)}").partition("\n")[0][:200]


def _supported(root: JsonObject, keyword: str, value: Any) -> bool:
    if keyword == "$ref":
        return resolve(root, value) is not None
    if keyword == "patternProperties" and isinstance(value, dict):
        return not _fault({keyword: dict.fromkeys(value, True)})
    if keyword in _HOLDS_NAMED_SCHEMAS | _HOLDS_SCHEMAS:
        return True
    return not _fault({keyword: value})


def _walk(schema: Any, place: str) -> Iterator[tuple[JsonObject, str]]:
    if isinstance(schema, list):
        for index, member in enumerate(schema):
            yield from _walk(member, f"{place}/{index}")
    elif isinstance(schema, dict):
        yield schema, place
        for keyword, value in schema.items():
            if keyword in _HOLDS_SCHEMAS:
                yield from _walk(value, f"{place}/{keyword}")
            elif keyword in _HOLDS_NAMED_SCHEMAS and isinstance(value, dict):
                for name, member in value.items():
                    yield from _walk(member, f"{place}/{keyword}/{name}")


def resolve(root: JsonObject, reference: Any) -> Any:
    """What a pointer into the same schema names, or None. Nothing is ever fetched."""
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    node: Any = root
    for step in reference.split("/")[1:]:
        members = {str(index): member for index, member in enumerate(node)} if isinstance(node, list) else node
        if not isinstance(members, dict):
            return None
        node = members.get(unquote(step).replace("~1", "/").replace("~0", "~"))
    return node


def standalone(part: JsonObject, root: JsonObject) -> JsonObject:
    """A part of a schema, with a copy of the whole for its references to point into."""
    if '"$ref"' not in json.dumps(part):
        return part
    whole: JsonObject = json.loads(json.dumps(part | {"$defs": {"root": root}}))
    for node, _ in _walk(whole, "#"):
        if isinstance(node.get("$ref"), str):
            node["$ref"] = "#/$defs/root" + node["$ref"].removeprefix("#")
    return whole


def arguments_schema(schema: JsonObject) -> JsonObject:
    """A tool that lists its parameters takes no others, unless it says so."""
    open_ended = {"additionalProperties", "patternProperties", "anyOf", "oneOf", "allOf", "$ref"} & schema.keys()
    if open_ended or "properties" not in schema or not set(schema.get("required", ())) <= set(schema["properties"]):
        return schema | {"type": "object"}
    return schema | {"type": "object", "additionalProperties": False}


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def _integer(digits: str) -> int | float:
    return int(digits) if len(digits) < 4000 else float(digits)  # past that, Python refuses to convert


scan_json = json.JSONDecoder(parse_constant=_refuse_constant, parse_int=_integer).raw_decode


def _multiple_of(validator: Any, factor: Any, value: Any, schema: Any) -> Iterator[jsonschema.ValidationError]:
    """In decimal: as floats, 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(factor)):
        yield jsonschema.ValidationError(f"{value} is not a multiple of {factor}")


def _pattern(validator: Any, pattern: Any, value: Any, schema: Any) -> Iterator[jsonschema.ValidationError]:
    """Python's own `re` lacks \\p{...}, and has no time limit: one pattern could stall every reply."""
    if validator.is_type(value, "string") and not _matches(pattern, value):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


def _matches(pattern: str, text: str) -> bool:
    import regex  # few schemas need it

    try:
        return bool(regex.search(pattern, text, timeout=_PATTERN_SECONDS))
    except TimeoutError:
        return False
    except (regex.error, TypeError) as error:
        raise ValueError("not a pattern") from error


def _either_draft(keyword: str, older_form: type, older_keyword: str) -> Callable[..., Any]:
    """Tools made from OpenAPI or by Zod still write this keyword as draft 4 does."""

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
    "exclusiveMinimum": _either_draft("exclusiveMinimum", bool, "minimum"),
    "exclusiveMaximum": _either_draft("exclusiveMaximum", bool, "maximum"),
    "items": _either_draft("items", list, "items"),
}
_Validator = jsonschema.validators.extend(jsonschema.Draft202012Validator, _KEYWORDS)  # type: ignore[no-untyped-call]


def schema_errors(schema: JsonObject, value: Any, limit: int = 20) -> list[jsonschema.ValidationError]:
    errors: list[jsonschema.ValidationError] = []
    with suppress(Exception):  # a broken part of a schema can raise anything; what was found before it stands
        errors.extend(islice(_Validator(schema, registry=Registry()).iter_errors(value), limit))
    return errors


def violation(schema: JsonObject, value: Any) -> str | None:
    """The keyword that a value breaks, and where. The value itself is left out, since errors may be logged."""
    for error in schema_errors(schema, value, limit=1):
        return f"'{error.validator}' at " + "/".join(["#", *map(str, list(error.absolute_schema_path)[:-1])])
    return None


def is_malformed(schema: JsonObject) -> bool:
    """Whether finished values cannot be checked against it either."""
    for node, _ in _walk(schema, "#"):
        if "$ref" in node and resolve(schema, node["$ref"]) is None:
            return True
        try:
            if "pattern" in node:
                _matches(node["pattern"], "")
        except ValueError:
            return True
    return not _Validator(_Validator.META_SCHEMA).is_valid(schema)
