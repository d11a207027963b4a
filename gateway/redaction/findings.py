"""Defines what detectors report, and the interface that they all satisfy."""

from collections.abc import Iterable, Sequence
from typing import Literal, Protocol

from minicpm_runtime.core.errors import MiniCPMError

Kind = Literal[
    "private_key",
    "jwt",
    "token",
    "url_credential",
    "assignment",
    "card",
    "bank",
    "email",
    "phone",
    "operator",
    "random",
    "national_id",
    "secret",
    "account",
    "address",
    "person",
    "date",
]
ModelKind = Literal["secret", "person", "address", "account", "phone", "email", "date"]  # what the model can find
Span = tuple[int, int]  # start and end, in bytes of UTF-8
Finding = tuple[int, int, Kind]

MAX_VALUES = 100_000  # in one request
# Detectors meet these two control bytes in their text, and a NUL between two of the request's strings.
FIELD_QUOTE = b"\x01"  # quotes a JSON string that is scanned as `key: value`, since the string may hold any other quote
BLANK = b"\x02"  # overwrites each byte of a placeholder, so that it is not masked again


class Detector(Protocol):
    """Finds sensitive values in text, by any method."""

    @property
    def prefilter(self) -> str | None:
        """An RE2 pattern that occurs wherever this detector can find a value, or None if it must read all text."""

    @property
    def multiline(self) -> bool:
        """Whether line numbers or a diff's signs can hide a value, so that text must also be read without them."""

    def find(self, text: bytes, within: Sequence[Span]) -> Iterable[Finding]:
        """Searches the spans `within`. All of the text may serve as context, and a finding may lie outside them."""


class RedactionError(MiniCPMError):
    """Says that a request could not be redacted or a reply restored. The message never quotes either."""

    code = "redaction_failed"
    status = 400


def check_value_count(count: int) -> None:
    if count > MAX_VALUES:
        raise RedactionError(f"The request has over {MAX_VALUES:,} values to mask; send less")
