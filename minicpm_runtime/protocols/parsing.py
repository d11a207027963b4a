"""Decodes callers' JSON into typed structs, with errors that name the field."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Raw

from minicpm_runtime.core.errors import InvalidRequestError

MAX_NESTING = 100
TOO_DEEP = f"JSON is nested more than {MAX_NESTING} levels deep"

Integer = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]
CountOrUnlimited = Annotated[int, Meta(ge=-1, le=2**31 - 1)]
TopLogprobs = Annotated[int, Meta(ge=0, le=20)]
NonNegative = Annotated[float, Meta(ge=0)]
Probability = Annotated[float, Meta(ge=0, le=1)]

Fields = dict[str, Raw]
NULL = Raw(b"null")
ANY_VALUE = msgspec.json.Decoder()
FIELDS = msgspec.json.Decoder(Fields)
LOCATION = re.compile(r" - at (?:`key` in )?`\$\.?([^`]*)`$")
MISSING = re.compile(r"missing required field `(.*?)`")
HIGH_HALF, LOW_HALF = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
LONE_SURROGATE = re.compile(rb"%b(?!%b)|%b(?<!%b%b)" % (HIGH_HALF, LOW_HALF, LOW_HALF, HIGH_HALF, LOW_HALF))

T = TypeVar("T")


def check_utf8(body: bytes) -> None:
    """Refuses a body that is not UTF-8. A decoder checks only the fields it reads, and others are passed on."""
    try:
        body.decode()
    except UnicodeDecodeError as error:
        raise InvalidRequestError(f"The body is not valid JSON in UTF-8: {error}") from None


def without_lone_surrogates(body: bytes) -> bytes:
    """Writes U+FFFD for half of a character, which JavaScript leaves where it cuts a string inside an emoji."""
    if b"\\ud" not in body and b"\\uD" not in body:
        return body
    # An escaped backslash is set aside as a byte that UTF-8 never has, so that no match begins inside one.
    return LONE_SURROGATE.sub(rb"\\ufffd", body.replace(b"\\\\", b"\xff")).replace(b"\xff", b"\\\\")


def parse(decoder: msgspec.json.Decoder[T], body: bytes) -> T:
    try:
        return decoder.decode(body)
    except msgspec.ValidationError as error:
        raise _naming_the_field(str(error)) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidRequestError(f"The body is not valid JSON in UTF-8: {error}") from None
    except RecursionError:
        raise InvalidRequestError(TOO_DEEP) from None


def _naming_the_field(message: str) -> InvalidRequestError:
    path = [found[1] for pattern in (LOCATION, MISSING) if (found := pattern.search(message)) and found[1]]
    field = ".".join(path) or None
    return InvalidRequestError(f"{field or 'body'}: {LOCATION.sub('', message)}", field)


def require(struct: msgspec.Struct, names: Iterable[str]) -> None:
    """Fails a `__post_init__` if any of these fields is unset, for structs whose `type` decides what they need."""
    for name in names:
        if getattr(struct, name) is None:
            raise ValueError(f"Object missing required field `{name}`")


def limit_nesting(values: list[Any], field: str) -> None:
    """Refuses free-form JSON, such as a schema, that is too deep for the stages that walk it recursively."""
    for _ in range(MAX_NESTING + 1):
        containers = (value for value in values if isinstance(value, dict | list))
        values = [member for each in containers for member in (each.values() if isinstance(each, dict) else each)]
        if not values:
            return
    raise InvalidRequestError(f"{field}: {TOO_DEEP}", field)


def without_none(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
