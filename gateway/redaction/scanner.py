"""Runs every detector over a request's strings, as written and as plainly read."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import re2

from minicpm_runtime.gateway.redaction import assignments, credentials, layouts, personal
from minicpm_runtime.gateway.redaction.assignments import BLANK, FIELD_QUOTE
from minicpm_runtime.gateway.redaction.findings import Detector, Finding, Kind, RedactionError
from minicpm_runtime.gateway.redaction.memory import Values
from minicpm_runtime.gateway.redaction.placeholders import BARE, LABELS
from minicpm_runtime.gateway.redaction.settings import RedactionSettings, compile_pattern
from minicpm_runtime.gateway.redaction.spelling import Joined, PlainReading

Field = tuple[str, str]  # the name that a string was given to, or "", and the string

MAX_TEXT_BYTES = 8 << 20  # about two million tokens
_RANK = {kind: rank for rank, kind in enumerate(LABELS)}
_MASK = compile_pattern(rf"\[\[{BARE}\]\]|{BARE}")


class Scanner:
    def __init__(self, settings: RedactionSettings) -> None:
        self.allowed = {value.strip().encode() for value in settings.allow}
        secrets = (*credentials.DETECTORS, *assignments.DETECTORS, *layouts.DETECTORS)
        self._built_in = (*secrets, *personal.detectors(settings.phone_regions))
        self._operators = [Detector("operator", pattern) for pattern in settings.compiled()]
        # One pass says which detectors have a candidate at all. The empty pattern shows that the pass did not give up.
        self._sieve = re2.Set.SearchSet(self._built_in[0].pattern.options)
        for detector in self._built_in:
            self._sieve.Add(detector.pattern.pattern)
        self._completed = self._sieve.Add(b"")
        self._sieve.Compile()

    def find(self, text: bytes) -> Iterable[Finding]:
        matched = self._sieve.Match(text) or ()
        wanted = [
            detector
            for index, detector in enumerate(self._built_in)
            if index in matched or self._completed not in matched
        ]
        return chain.from_iterable(detector.find(text) for detector in (*wanted, *self._operators))


class Scan:
    """One set of strings under scrutiny. Each `look` adds to `findings`, which are by index of string."""

    def __init__(self, fields: Sequence[Field], scanner: Scanner) -> None:
        self.values = [text.encode() for _, text in fields]
        if sum(map(len, self.values)) > MAX_TEXT_BYTES:
            raise RedactionError(f"The request has over {MAX_TEXT_BYTES >> 20} MiB of text to scan; send less")
        self.findings: dict[int, list[Finding]] = {}
        self._allowed = scanner.allowed
        self._labelled = Joined(
            [
                b"%s: %s%s%s" % (name.encode(), FIELD_QUOTE, value, FIELD_QUOTE) if name else value
                for (name, _), value in zip(fields, self.values, strict=True)
            ]
        )
        self._text = _MASK.sub(lambda mask: BLANK * (mask.end() - mask.start()), self._labelled.text)
        self._plain = PlainReading(self._text)

    def look(self, finder: Scanner | Values) -> None:
        text = self._text
        plain = [
            Finding(*span, found.kind)
            for found in (finder.find(self._plain.text) if self._plain.text else ())
            for span in self._plain.in_source(found.start, found.end)
        ]
        # Read as written, `\nkim@...` begins with the n. The plain reading knows better.
        ends = {found.end for found in plain}
        written = [found for found in finder.find(text) if found.end not in ends or text[found.start - 1] not in b"\\%"]
        touched = set()
        for found in (*plain, *written):
            if not text[found.start : found.end].strip(BLANK + FIELD_QUOTE):
                continue
            for index, start, end in self._labelled.locate(found.start, found.end):
                self._add(index, start, end, found)
                touched.add(index)
        for index in touched & self.findings.keys():
            self.findings[index] = _merged(self.findings[index])

    def found_values(self) -> Iterator[tuple[bytes, Kind]]:
        for index, findings in self.findings.items():
            yield from ((self.values[index][start:end], kind) for start, end, kind in findings)

    def _add(self, index: int, start: int, end: int, found: Finding) -> None:
        value = self.values[index]
        if extra := len(self._labelled.parts[index]) - len(value):
            name_bytes = extra - len(FIELD_QUOTE)
            start, end = max(start - name_bytes, 0), min(end - name_bytes, len(value))
        if start < end and value[start:end] not in self._allowed:
            self.findings.setdefault(index, []).append(Finding(start, end, found.kind))


def _merged(findings: list[Finding]) -> list[Finding]:
    merged: list[Finding] = []
    for found in sorted(findings, key=lambda found: (found.start, -found.end, _RANK[found.kind])):
        if not merged or found.start >= merged[-1].end:
            merged.append(found)
        elif found.end > merged[-1].end or _RANK[found.kind] < _RANK[merged[-1].kind]:
            start, end, kind = merged[-1]
            merged[-1] = Finding(start, max(end, found.end), min(kind, found.kind, key=_RANK.__getitem__))
    return merged
