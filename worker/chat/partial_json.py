"""Validates unfinished JSON: finds the schema violations that no further text could repair."""

import re
from itertools import groupby
from typing import Any, Literal

from jsonschema import ValidationError

from minicpm_runtime.core.conversation import JsonObject
from minicpm_runtime.core.validation import schema_errors, violation
from minicpm_runtime.worker.chat.schemas import scan_json

_GAP = re.compile(r"[,:\s]*")
_STRING_SO_FAR = re.compile(r'"[^"\\]*(?:\\(?:u.{4}|[^u])[^"\\]*)*')
_NUMBER_SO_FAR = re.compile(r"[-+.\deE]+\Z")
_CONDITIONAL = {"then", "else"}  # which of these applies may change as the value grows
_MAX_ERRORS = 256

_Path = list[str | int]
PrefixViolation = Literal["too long", "other"]  # "too long" means that the open string must end now


def prefix_violation(schema: JsonObject, prefix: str, number_ended: bool = False) -> PrefixViolation | None:
    """Says how the start of a JSON value already breaks a schema, if it does.

    A number at the end of `prefix` may still grow, unless `number_ended` is set.
    """
    if (read := _parse(prefix, 0, number_ended)) is None:
        return None
    value, open_path, _ = read
    for error in schema_errors(schema, value, _MAX_ERRORS):
        if open_path is None or _is_final(error, open_path):
            return "too long" if open_path is not None and _is_too_long(error) else "other"
    return None


def _parse(text: str, start: int, number_ended: bool) -> tuple[Any, _Path | None, int] | None:
    """Returns the value so far, the path to its innermost open part (None if it is complete), and its end."""
    if not number_ended and _NUMBER_SO_FAR.match(text, start):
        return None
    try:
        value, end = scan_json(text, start)
        return value, None, end
    except ValueError:
        pass
    if string := _STRING_SO_FAR.match(text, start):
        begun_escape = "?" if string.end() < len(text) else ""
        return scan_json(string[0] + '"')[0] + begun_escape, [], len(text)
    return _parse_open_container(text, start, number_ended) if text.startswith(("[", "{"), start) else None


def _parse_open_container(text: str, start: int, number_ended: bool) -> tuple[Any, _Path, int]:
    members: list[Any] = []
    inner: _Path | None = None
    end = start + 1
    while inner is None and (gap := _GAP.match(text, end)) and (read := _parse(text, gap.end(), number_ended)):
        member, inner, end = read
        members.append(member)
    if text[start] == "[":
        return members, [] if inner is None else [len(members) - 1, *inner], end
    is_in_value = inner is not None and len(members) % 2 == 0
    path = [members[-2], *(inner or ())] if is_in_value else []
    return dict(zip(members[::2], members[1::2], strict=False)), path, end


def _is_final(error: ValidationError, open_path: _Path) -> bool:
    """Says whether an error remains however the open part of the value continues."""
    if _CONDITIONAL.intersection(error.absolute_schema_path):
        return False
    path = list(error.absolute_path)
    if path != open_path[: len(path)] or error.validator in ("type", "maxLength"):
        return True
    if error.validator == "uniqueItems":
        items: Any = error.instance
        return path == open_path or violation({"uniqueItems": True}, items[:-1]) is not None
    reasons = [each for each in error.context or () if each.relative_schema_path]  # a `false` branch has no path
    branches = groupby(reasons, key=lambda each: each.relative_schema_path[0])
    return bool(reasons) and all(any(_is_final(each, open_path) for each in errors) for _, errors in branches)


def _is_too_long(error: ValidationError) -> bool:
    return error.validator == "maxLength" or any(map(_is_too_long, error.context or ()))
