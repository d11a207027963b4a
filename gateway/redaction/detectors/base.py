"""Provides the detector that most others are made of: an RE2 pattern, and a function that checks its matches."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from minicpm_runtime.gateway.patterns import compile_pattern
from minicpm_runtime.gateway.redaction.findings import Finding, Kind, Span

# Takes the whole text and a candidate's start and end, and returns the spans to mask.
Extractor = Callable[[bytes, int, int], Iterable[Span]]


class PatternDetector:
    """Finds candidates with an RE2 pattern, and lets `extract` decide what to mask at each.

    Without `extract`, the group named `value` is masked, or else the whole match. A pattern is its own prefilter unless
    a simpler one is given. `overlapping` also searches inside a rejected candidate, so it suits only short patterns.
    """

    def __init__(
        self,
        kind: Kind,
        pattern: str,
        extract: Extractor | None = None,
        *,
        prefilter: str | None = None,
        overlapping: bool = False,
    ) -> None:
        self.kind = kind
        self.pattern = compile_pattern(pattern)
        self.prefilter = prefilter or pattern
        self.multiline = kind == "assignment"  # a name and its value may be on different lines
        self._extract = extract
        self._overlapping = overlapping
        self._value_group = self.pattern.groupindex.get(b"value", 0)

    def find(self, text: bytes, within: Sequence[Span]) -> Iterator[Finding]:
        position = 0
        for first, last in within:
            position = max(position, first)
            while position < last and (match := self.pattern.search(text, position, last)):
                start, end = match.span()
                position = start + 1 if self._overlapping or start == end else end
                for span in self._extract(text, start, end) if self._extract else [match.span(self._value_group)]:
                    if span[0] < span[1]:
                        yield span[0], span[1], self.kind
                        position = max(end, span[1])


def text_before(text: bytes, position: int, length: int) -> bytes:
    return text[max(position - length, 0) : position]
