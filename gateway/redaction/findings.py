"""What detectors report, and the form that they share."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import re2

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
]
Span = tuple[int, int]  # in bytes of UTF-8
Finding = tuple[int, int, Kind]

MAX_VALUES = 100_000  # in one request
FIELD_QUOTE = b"\x01"  # stands round a JSON string that is scanned behind its key, and so may hold any other quote
BLANK = b"\x02"  # covers a placeholder, which is no secret whatever it is given to
_ANYWHERE = re2._Anchor.UNANCHORED


@dataclass(frozen=True, eq=False)
class Detector:
    """RE2 finds candidates in linear time. `judge` looks around each, and gives the spans to mask."""

    kind: Kind
    pattern: Any
    judge: Callable[[bytes, int, int], Iterable[Span]] | None = None
    overlapping: bool = False  # a rejected candidate may hide the start of a true one; only for short patterns
    # Every candidate holds one of these simpler patterns. With none given, its own pattern is its landmark.
    cues: Sequence[str] = ()  # words and what follows them, in bytes and in the pattern's own case
    landmarks: Sequence[str] = ()  # shapes

    def find(self, text: bytes, within: Iterable[Span]) -> Iterator[Finding]:
        """Candidates lie `within` these spans. A judge sees all of the text."""
        position, judge, kind = 0, self.judge, self.kind
        search = self.pattern._regexp.Match  # the wrapper round this takes longer than a search does
        for first, last in within:
            position = max(position, first)
            while position < last and (groups := search(_ANYWHERE, text, position, last))[0][0] >= 0:
                start, end = groups[0]
                position = start + 1 if self.overlapping or start == end else end
                for span in judge(text, start, end) if judge else [groups[self._group]]:
                    if span[0] < span[1]:
                        yield span[0], span[1], kind
                        position = end if end > span[1] else span[1]

    @cached_property
    def _group(self) -> int:
        return int(self.pattern.groupindex.get(b"value", 0))


class RedactionError(MiniCPMError):
    """Its message never quotes the request."""

    code = "redaction_failed"
    status = 400


def each(words: str, then: str = "") -> list[str]:
    """Cues, of words with a `|` between them. As one pattern, many words are sought several times slower."""
    return [word + then for word in words.split("|")]


def limit_values(count: int) -> None:
    if count > MAX_VALUES:
        raise RedactionError(f"The request has over {MAX_VALUES:,} values to mask; send less")


def end_of(run: re.Pattern[bytes], text: bytes, start: int, limit: int = sys.maxsize) -> int:
    found = run.match(text, start, limit)
    return found.end() if found else start
