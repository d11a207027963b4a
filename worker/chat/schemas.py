"""Reduces a JSON Schema to the part that a grammar can enforce."""

import json
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NoReturn

from minicpm_runtime.core.conversation import JsonObject
from minicpm_runtime.core.errors import InvalidRequestError
from minicpm_runtime.core.validation import HOLDS_NAMED_SCHEMAS, HOLDS_SCHEMAS, resolve, walk
from minicpm_runtime.worker.chat.lark import grammar_error, json_rule

MAX_SUBSCHEMAS_PER_VALUE = 20_000
_SAME_VALUE_KEYWORDS = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
_MAX_INTEGER_DIGITS = 4000  # Python refuses to convert much longer ones
_STRING_LIMITS = ("type", "pattern", "format", "minLength", "maxLength")
_ANNOTATIONS = {"description", "title", "default", "examples", "$schema", "$id", "$comment", "x-guidance"}


@dataclass(frozen=True, slots=True)
class Enforceable:
    schema: JsonObject
    dropped: list[str]  # each names a keyword and its place


def enforceable(schema: JsonObject) -> Enforceable:
    """Returns the schema without annotations and unsupported keywords, and a list of the keywords dropped."""
    return _enforceable(json.dumps(schema))


@lru_cache(maxsize=1024)
def _enforceable(text: str) -> Enforceable:
    schema = json.loads(text)
    _check_expansion(schema)
    for node, _ in walk(schema, "#"):
        for keyword in _ANNOTATIONS & node.keys():
            del node[keyword]
    if not _schema_error(schema):
        return Enforceable(schema, [])
    dropped = []
    for node, place in walk(schema, "#"):
        _avoid_dead_ends(schema, node)
        for keyword in [keyword for keyword in node if not _supported(schema, keyword, node[keyword])]:
            del node[keyword]
            if keyword != "format":  # which JSON Schema makes a hint
                dropped.append(f"'{keyword}' at {place}")
        if "pattern" in node and _schema_error(
            {keyword: node[keyword] for keyword in _STRING_LIMITS if keyword in node}
        ):
            del node["pattern"]  # too hard to meet together with a length or a format
            dropped.append(f"'pattern' at {place}")
    if _schema_error(schema):
        for node, place in walk(schema, "#"):
            if "oneOf" in node and "anyOf" not in node:
                node["anyOf"] = node.pop("oneOf")
                dropped.append(f"'oneOf' at {place}")
    if fault := _schema_error(schema):
        return Enforceable({}, [*dropped, f"the schema as a whole ({fault})"])
    return Enforceable(schema, dropped)


def _check_expansion(root: JsonObject) -> None:
    """Refuses references that multiply, since validating one value against them would take exponential time."""
    counts: dict[int, int] = {}

    def subschemas(node: Any) -> int:
        if isinstance(node, list):
            return sum(map(subschemas, node))
        if not isinstance(node, dict):
            return 0
        if id(node) not in counts:
            counts[id(node)] = 1  # what a cycle counts as
            counts[id(node)] += subschemas([resolve(root, node.get("$ref")), *map(node.get, _SAME_VALUE_KEYWORDS)])
        return counts[id(node)]

    for node, place in walk(root, "#"):
        if subschemas(node) > MAX_SUBSCHEMAS_PER_VALUE:
            raise InvalidRequestError(
                f"The schema cannot be enforced: with references expanded, {place} passes the limit of "
                f"{MAX_SUBSCHEMAS_PER_VALUE:,} subschemas for one value."
            )


def _avoid_dead_ends(root: JsonObject, node: JsonObject) -> None:
    """Rewrites keywords that will be dropped, where without them the model could begin a value it cannot end."""
    if isinstance(options := node.get("anyOf"), list):
        node["anyOf"] = [option for option in options if option != {"not": {}}] or options  # Zod's "undefined"
    if node.get("uniqueItems") is True and isinstance(items := node.get("items"), dict):
        match resolve(root, items.get("$ref")) or items:
            case {"enum": [*choices]}:
                node.setdefault("maxItems", len(choices))


def _schema_error(schema: JsonObject) -> str:
    return grammar_error(f"start: {json_rule(schema)}")


def _supported(root: JsonObject, keyword: str, value: Any) -> bool:
    if keyword == "$ref":
        return resolve(root, value) is not None
    if keyword == "patternProperties" and isinstance(value, dict):
        return not _schema_error({keyword: dict.fromkeys(value, True)})
    if keyword in HOLDS_NAMED_SCHEMAS | HOLDS_SCHEMAS:
        return True
    return not _schema_error({keyword: value})


def standalone(part: JsonObject, root: JsonObject) -> JsonObject:
    """Returns a subschema with a copy of the root inside it, so that its references still resolve."""
    if '"$ref"' not in json.dumps(part):
        return part
    whole: JsonObject = json.loads(json.dumps(part | {"$defs": {"root": root}}))
    for node, _ in walk(whole, "#"):
        if isinstance(node.get("$ref"), str):
            node["$ref"] = "#/$defs/root" + node["$ref"].removeprefix("#")
    return whole


def arguments_schema(schema: JsonObject) -> JsonObject:
    """Returns a tool's schema with unlisted parameters forbidden, unless the schema itself allows them."""
    names, required = dict(schema.get("properties", {})), set()
    is_open = True
    for node in _same_value_schemas(schema):
        if {"additionalProperties", "patternProperties"} & node.keys():
            return schema | {"type": "object"}
        is_open &= "properties" not in node
        names = names | {name: {} for name in node.get("properties", ()) if name not in names}
        required.update(node.get("required", ()))
    if is_open or not required <= names.keys():
        return schema | {"type": "object"}
    return schema | {"type": "object", "properties": names, "additionalProperties": False}


def _same_value_schemas(root: JsonObject) -> list[JsonObject]:
    """Lists a schema, and those that it combines or refers to for the same value."""
    found, seen = [root], {id(root)}
    for node in found:
        options = [option for keyword in ("allOf", "anyOf", "oneOf") for option in node.get(keyword, ())]
        for other in (resolve(root, node.get("$ref")), *options):
            if isinstance(other, dict) and id(other) not in seen:
                seen.add(id(other))
                found.append(other)
    return found


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def _integer(digits: str) -> int | float:
    return int(digits) if len(digits) < _MAX_INTEGER_DIGITS else float(digits)


# Parses the JSON value at an offset in a string, and returns it with its end.
scan_json = json.JSONDecoder(parse_constant=_refuse_constant, parse_int=_integer).raw_decode
