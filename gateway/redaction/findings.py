"""What detectors report, and the form that they share."""

from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from minicpm_runtime.errors import MiniCPMError

Kind = Literal[
    "private_key", "jwt", "token", "url_credential", "assignment", "card", "bank", "email", "phone", "operator"
]
MAX_CANDIDATES = 100_000  # each is judged in Python, while the gateway's other requests wait
Span = tuple[int, int]


class Finding(NamedTuple):
    start: int  # in bytes of UTF-8
    end: int
    kind: Kind


class Detector(NamedTuple):
    """RE2 finds candidates in linear time. `judge` looks around each, and gives the span to mask if there is one."""

    kind: Kind
    pattern: Any
    judge: Callable[[bytes, int, int], Span | None] | None = None
    overlapping: bool = False  # a rejected candidate may hide the start of a true one; only for short patterns

    def find(self, text: bytes) -> Iterator[Finding]:
        position = candidates = 0
        while position < len(text) and (match := self.pattern.search(text, position)):
            limit_candidates(candidates := candidates + 1)
            start, end = match.span()
            span = self.judge(text, start, end) if self.judge else match.span(self.pattern.groupindex.get(b"value", 0))
            if span and span[0] < span[1]:
                yield Finding(span[0], span[1], self.kind)
                position = max(end, span[1])
            else:
                position = start + 1 if self.overlapping else max(end, start + 1)


class RedactionError(MiniCPMError):
    """Its message never quotes the request."""

    code = "redaction_failed"
    status = 400


def limit_candidates(count: int) -> None:
    if count > MAX_CANDIDATES:
        raise RedactionError(f"The request has over {MAX_CANDIDATES:,} possible values of one kind to mask; send less")
