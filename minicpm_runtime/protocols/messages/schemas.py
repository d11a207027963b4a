"""Adapts schemas for Anthropic, which refuses to enforce one that limits a number, a length or a count."""

from typing import Any

import msgspec

NUMBER_LIMITS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
LIMITS = (*NUMBER_LIMITS, "minLength", "maxLength", "minItems", "maxItems", "uniqueItems")
SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "allOf", "oneOf")
SCHEMAS_BY_NAME = ("properties", "$defs", "definitions")


def move_limits_to_description(schema: Any, dropped: list[str]) -> Any:
    """Returns the schema with each limit moved into the description, where the model still reads it."""
    if isinstance(schema, list):
        return [move_limits_to_description(member, dropped) for member in schema]
    if not isinstance(schema, dict):
        return schema
    kept: dict[str, Any] = {}
    limits = {}
    for key, value in schema.items():
        if key in LIMITS and not (key == "minItems" and value in (0, 1)):
            limits[key] = value
        elif key in SCHEMAS_BY_NAME and isinstance(value, dict):
            kept[key] = {name: move_limits_to_description(member, dropped) for name, member in value.items()}
        else:
            kept[key] = move_limits_to_description(value, dropped) if key in SCHEMAS else value
    if limits:
        dropped += [f"schema.{key}" for key in limits]
        kept["description"] = f"{kept.get('description', '')} Limits: {msgspec.json.encode(limits).decode()}".lstrip()
    return kept
