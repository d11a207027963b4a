"""Rewrites JSON Schemas into the subsets that providers take. What is taken out moves into a description."""

from typing import Any

import msgspec

from minicpm_runtime.core.conversation import JsonObject

NUMBER_LIMITS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
LIMITS = (*NUMBER_LIMITS, "minLength", "maxLength", "minItems", "maxItems", "uniqueItems")
STRING_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "uri", "ipv4", "ipv6", "uuid")
UNIONS = ("anyOf", "allOf", "oneOf")
SCHEMAS = ("items", "prefixItems", *UNIONS)
SCHEMAS_BY_NAME = ("properties", "$defs", "definitions")


class OpenObjectError(Exception):
    """A schema has an object with no named properties, which could only be empty once it was closed."""


def schema_instruction(schema: JsonObject | None) -> str:
    """Asks in words for what a provider cannot enforce."""
    if schema is None:
        return "Answer with one JSON object and nothing else."
    return f"Answer with JSON that fits this schema, and nothing else, not even a code fence: {_text(schema)}"


def closed_schema(schema: JsonObject, dropped: list[str]) -> JsonObject | None:
    """Returns the schema as Anthropic can enforce it, or None if it cannot.

    Its objects take only their named properties, and nothing limits a number, a length or a count.
    """
    moved: list[str] = []
    try:
        closed: JsonObject = _closed(schema, moved)
    except OpenObjectError:
        return None
    dropped += moved
    return closed


def _closed(schema: Any, moved: list[str]) -> Any:
    if isinstance(schema, list):
        return [_closed(member, moved) for member in schema]
    if not isinstance(schema, dict):
        return schema
    kept: JsonObject = {}
    limits = {}
    for key, value in schema.items():
        if _is_limit(key, value):
            limits[key] = value
        elif key in SCHEMAS_BY_NAME and isinstance(value, dict):
            kept[key] = {name: _closed(member, moved) for name, member in value.items()}
        else:
            kept["anyOf" if key == "oneOf" else key] = _closed(value, moved) if key in SCHEMAS else value
    types = kept.get("type")
    if "object" in (types if isinstance(types, list) else [types]) and kept.get("additionalProperties") is not False:
        if "properties" not in kept or kept.get("additionalProperties"):
            raise OpenObjectError
        kept["additionalProperties"] = False
    moved += [f"schema.{key}" for key in limits]
    return _described(kept, "Limits", limits) if limits else kept


def _is_limit(key: str, value: Any) -> bool:
    if key == "format":
        return value not in STRING_FORMATS
    return key in LIMITS and not (key == "minItems" and value in (0, 1))


def has_root_union(schema: Any) -> bool:
    return isinstance(schema, dict) and any(key in schema for key in UNIONS)


def merge_root_union(schema: JsonObject) -> JsonObject:
    """Returns one object with the properties of every branch, since a tool's parameters may not be a union."""
    unions = {key: schema[key] for key in UNIONS if key in schema}
    branches = [branch for union in unions.values() if isinstance(union, list) for branch in union]
    variants: dict[str, dict[str, Any]] = {}  # each property's distinct schemas
    for branch in (schema, *(_resolved(branch, schema) for branch in branches)):
        properties = branch.get("properties") if isinstance(branch, dict) else None
        for name, member in properties.items() if isinstance(properties, dict) else ():
            variants.setdefault(name, {})[_text(member)] = member
    merged = {key: value for key, value in schema.items() if key not in UNIONS} | {"type": "object"}
    merged["properties"] = {
        name: {"anyOf": [*forms.values()]} if len(forms) > 1 else next(iter(forms.values()))
        for name, forms in variants.items()
    }
    return _described(merged, "The arguments must also fit", unions)


def _resolved(branch: Any, root: JsonObject) -> Any:
    """Returns the definition that a branch refers to, or the branch itself."""
    match str(branch.get("$ref")).split("/") if isinstance(branch, dict) else None:
        case ["#", section, name] if isinstance(root.get(section), dict):
            return root[section].get(name)
    return branch


def _described(schema: JsonObject, heading: str, rules: JsonObject) -> JsonObject:
    return schema | {"description": f"{schema.get('description', '')} {heading}: {_text(rules)}".lstrip()}


def _text(value: Any) -> str:
    return msgspec.json.encode(value).decode()
