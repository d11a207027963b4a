"""Runs the detectors over a request's strings."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from hashlib import sha256
from itertools import accumulate

import re2
from ahocorasick_rs import BytesAhoCorasick, MatchKind

from minicpm_runtime.gateway.redaction import (
    assignments,
    credentials,
    layouts,
    mentions,
    personal,
    phones,
    sentences,
    tables,
)
from minicpm_runtime.gateway.redaction.findings import (
    BLANK,
    FIELD_QUOTE,
    Detector,
    Finding,
    Kind,
    limit_values,
)
from minicpm_runtime.gateway.redaction.gutters import without_gutters
from minicpm_runtime.gateway.redaction.placeholders import BARE, LABELS
from minicpm_runtime.gateway.redaction.settings import RedactionSettings
from minicpm_runtime.gateway.redaction.spelling import Reading

Field = tuple[str, str]  # the name that a string was given to, or "", and the string

BLOCK_BYTES = 2048
REMEMBERED_BLOCKS = 8192
REMEMBERED_FINDINGS = 16  # in each
SEPARATOR = b"\n\0\n"
_RANK = {kind: rank for rank, kind in enumerate(LABELS)}
_MASK_LABELS = BytesAhoCorasick({f"{label}_".encode() for label in LABELS.values()}, MatchKind.LeftmostFirst)
_MASK = re.compile(rf"\[\[{BARE}\]\]|{BARE}".encode())


class Sieve:
    """One pass says which of some detectors may have a candidate at all."""

    def __init__(self, *detectors: Detector) -> None:
        self._detectors = detectors
        by_landmark: dict[bytes, set[int]] = {rb"\z": set()}  # the end of the text shows that a pass did not give up
        for index, detector in enumerate(detectors):
            for landmark in [f"(?i){words}".encode() for words in detector.landmarks] or [detector.pattern.pattern]:
                by_landmark.setdefault(landmark, set()).add(index)
        self._woken_by = list(by_landmark.values())
        self._landmarks = re2.Set.SearchSet(detectors[0].pattern.options)
        for landmark in by_landmark:
            self._landmarks.Add(landmark)
        self._landmarks.Compile()

    def wanted(self, text: bytes) -> Sequence[Detector]:
        if not (matched := self._landmarks.Match(text)):
            return self._detectors
        return [self._detectors[index] for index in {index for found in matched for index in self._woken_by[found]}]


class BehindGutters:
    """Reads the text once more, as the file has it. What looks like a line number may be a table's first column."""

    def __init__(self, *sieves: Sieve) -> None:
        self._sieves = sieves

    def find(self, text: bytes) -> Iterator[Finding]:
        if bare := without_gutters(text):
            for detector in (detector for sieve in self._sieves for detector in sieve.wanted(bare)):
                if detector not in credentials.DETECTORS:  # their shapes give them away behind any gutter
                    yield from detector.find(bare)


class Scanner:
    def __init__(self, settings: RedactionSettings) -> None:
        self.allowed = {value.strip().encode() for value in settings.allow}
        self._operators = [Detector("operator", pattern) for pattern in settings.compiled()]
        # One sieve for all would have so many states that RE2 would never be done building them.
        self._sieves = (
            Sieve(*assignments.DETECTORS, *sentences.DETECTORS, *mentions.DETECTORS, *tables.DETECTORS),
            Sieve(*credentials.DETECTORS, *layouts.DETECTORS),
            Sieve(*personal.DETECTORS, *phones.detectors(settings.phone_regions)),
        )
        self._behind_gutters = BehindGutters(*self._sieves[:2])
        self.judged: dict[bytes, list[Finding]] = {}  # by a block's digest: an agent sends its history on every turn

    def find(self, block: Reading) -> list[Finding]:
        digest = sha256(block.source).digest()
        if (found := self.judged.get(digest)) is None:
            wanted = [detector for sieve in self._sieves for detector in sieve.wanted(block.plain)]
            found = list(dict.fromkeys(block.find([*wanted, *self._operators, self._behind_gutters])))
            if len(self.judged) >= REMEMBERED_BLOCKS:
                self.judged.clear()
            if len(found) <= REMEMBERED_FINDINGS:
                self.judged[digest] = found
        return found


class Scan:
    """One set of strings under scrutiny. Each `look` adds to what was found."""

    def __init__(self, fields: Sequence[Field], allowed: set[bytes]) -> None:
        self.values = [text.encode() for _, text in fields]
        self._allowed = allowed
        self._found: dict[tuple[int, int, int], Kind] = {}  # by the index of a string, and a span in it
        leads = [b"%s: %s" % (name.encode(), FIELD_QUOTE) if name else b"" for name, _ in fields]
        parts = [lead + value + FIELD_QUOTE if lead else value for lead, value in zip(leads, self.values, strict=True)]
        starts = list(accumulate((len(part) + len(SEPARATOR) for part in parts), initial=0))
        self._starts = [start + len(lead) for start, lead in zip(starts, leads, strict=False)]
        # Short strings are read together, and long ones apart, so that a detector runs only where it has a candidate.
        self._blocks: list[tuple[int, Reading]] = []
        first = 0
        while first < len(parts):
            last = bisect_right(starts, starts[first] + BLOCK_BYTES)
            self._blocks.append((starts[first], Reading(_without_masks(SEPARATOR.join(parts[first:last])))))
            first = last

    def look(self, find: Callable[[Reading], list[Finding]]) -> None:
        for offset, reading in self._blocks:
            for start, end, kind in find(reading):
                if reading.source[start:end].strip(BLANK + FIELD_QUOTE):
                    self._add(offset + start, offset + end, kind)
            limit_values(len(self._found))

    def found_values(self) -> Iterator[tuple[bytes, Kind]]:
        return ((self.values[index][start:end], kind) for (index, start, end), kind in self._found.items())

    def findings(self) -> dict[int, list[Finding]]:
        """By index of string, in order. Those that overlap become one."""
        findings: dict[int, list[Finding]] = {}
        for (index, start, end), kind in sorted(self._found.items()):
            merged = findings.setdefault(index, [])
            if merged and start < merged[-1].end:
                before = merged.pop()
                start, end, kind = before.start, max(end, before.end), min(kind, before.kind, key=_RANK.__getitem__)
            merged.append(Finding(start, end, kind))
        return findings

    def _add(self, start: int, end: int, kind: Kind) -> None:
        """To each string that the span touches: an operator's pattern may run from one into the next."""
        index = max(bisect_right(self._starts, start) - 1, 0)
        while index < len(self.values) and (offset := self._starts[index]) < end:
            first = max(start - offset, 0)
            if (value := self.values[index][first : end - offset]) and value not in self._allowed:
                place = index, first, first + len(value)
                if _RANK[kind] <= _RANK[self._found.get(place, kind)]:
                    self._found[place] = kind
            index += 1


def _without_masks(text: bytes) -> bytes:
    return _MASK.sub(lambda mask: BLANK * len(mask[0]), text) if _MASK_LABELS.find_matches_as_indexes(text) else text
