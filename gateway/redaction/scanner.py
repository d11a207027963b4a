"""Runs the detectors over a request's strings."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from hashlib import sha256
from itertools import accumulate, product

from ahocorasick_rs import BytesAhoCorasick, MatchKind

from minicpm_runtime.gateway.patterns import compile_pattern
from minicpm_runtime.gateway.redaction.detectors import (
    assignments,
    credentials,
    layouts,
    lists,
    mentions,
    personal,
    phones,
    sentences,
    tables,
    unnamed,
)
from minicpm_runtime.gateway.redaction.findings import BLANK, FIELD_QUOTE, Detector, Finding, Kind, limit_values
from minicpm_runtime.gateway.redaction.gutters import SIGN, without_gutters
from minicpm_runtime.gateway.redaction.placeholders import BARE, DIGEST, LABELS
from minicpm_runtime.gateway.redaction.settings import RedactionSettings
from minicpm_runtime.gateway.redaction.sieves import CueSieve, LandmarkSieve
from minicpm_runtime.gateway.redaction.spelling import Reading, View
from minicpm_runtime.gateway.redaction.strings import Field

Wanted = dict[Detector, set[int]]  # the windows in which each may have a candidate

BLOCK_BYTES = 4096
REMEMBERED = 1 << 15  # blocks and findings
SEPARATOR = b"\n\0\n"
_GUTTERS = Detector("assignment", compile_pattern(SIGN))  # only ever sieved for
_SPAN_LINES = ("assignment", "operator")
_KINDS = list(LABELS)
_RANK = {kind: rank for rank, kind in enumerate(_KINDS)}
_STEMS = [f"{label}_" for label in set(LABELS.values())]
_MASK_LABELS = BytesAhoCorasick([stem.encode() for stem in _STEMS], MatchKind.LeftmostFirst)
# With a literal at the start of each branch, `re` skips quickly to the next.
_MASK = re.compile(rf"(\[\[{BARE}\]\]|{'|'.join(stem + DIGEST for stem in _STEMS)})".encode())


class Scanner:
    def __init__(self, settings: RedactionSettings) -> None:
        self.allowed = {value.strip().encode() for value in settings.allow}
        self._operators = [Detector("operator", pattern) for pattern in settings.compiled()]
        kinds = assignments, sentences, lists, tables, layouts, credentials, unnamed, personal, mentions
        detectors = [detector for kind in kinds for detector in kind.DETECTORS]
        detectors += *phones.detectors(settings.phone_regions), _GUTTERS
        self._sieves: list[CueSieve | LandmarkSieve] = [CueSieve(detectors), LandmarkSieve(detectors)]
        self.judged: dict[bytes, list[Finding]] = {}  # by a block's digest: an agent sends its history on every turn
        self._remembered = 0

    def find(self, blocks: list[Reading]) -> Iterator[list[Finding]]:
        digests = [sha256(block.source).digest() for block in blocks]
        remembered = list(map(self.judged.get, digests))
        wanted = self._wanted([block for block, found in zip(blocks, remembered, strict=True) if found is None])
        for block, digest, found in zip(blocks, digests, remembered, strict=True):
            if found is None:
                has_work = wanted[block].keys() - {_GUTTERS} or self._operators
                found = self.judged[digest] = block.find(partial(self._search, wanted[block])) if has_work else []
                self._remembered += 1 + len(found)
                if self._remembered > REMEMBERED:
                    self.judged, self._remembered = {}, 0
            yield found

    def _search(self, wanted: Wanted, view: View) -> Iterator[Finding]:
        text, places = view.text, {detector: view.spans(sorted(windows)) for detector, windows in wanted.items()}
        places.update((detector, view.spans()) for detector in self._operators)
        gutters = places.pop(_GUTTERS, None)
        for detector, spans in places.items():
            yield from detector.find(text, spans)
        # Shapes show behind any gutter. The rest need both readings: a line number may be a table's first column.
        again = [detector for detector, spans in places.items() if spans and detector.kind in _SPAN_LINES]
        if gutters is not None and again and (bare := without_gutters(text, gutters)) != text:
            for detector in again:
                yield from detector.find(bare, places[detector])
        if FIELD_QUOTE in text:  # so that an operator's `^` and `$` hold at the ends of a JSON string
            for detector in self._operators:
                yield from detector.find(text.replace(FIELD_QUOTE, b"\n"), places[detector])

    def _wanted(self, blocks: list[Reading]) -> dict[Reading, Wanted]:
        """One sieve at a time, which then stays in the processor's cache."""
        wanted: dict[Reading, Wanted] = {block: defaultdict(set) for block in blocks}
        windows = [
            (wanted[block], number, block.plain.text[start:end])
            for block in blocks
            for number, (start, end) in block.plain.windows.items()
        ]
        for sieve, (places, number, window) in product(self._sieves, windows):
            for detector in sieve.wanted(window):
                places[detector].add(number)
        return wanted


class Scan:
    """One set of strings under scrutiny. Each `look` adds to what was found."""

    def __init__(self, fields: Sequence[Field], allowed: set[bytes]) -> None:
        self.values = [text.encode() for _, text in fields]
        self._allowed = allowed
        self._found: list[tuple[int, int, int, int]] = []  # the index of a string, a span in it, and a kind's rank
        leads = [b"%s: %s" % (name.encode(), FIELD_QUOTE) if name else b"" for name, _ in fields]
        parts = [lead + value + FIELD_QUOTE if lead else value for lead, value in zip(leads, self.values, strict=True)]
        starts = list(accumulate((len(part) + len(SEPARATOR) for part in parts), initial=0))
        self._starts = [start + len(lead) for start, lead in zip(starts, leads, strict=False)]
        # Short strings are read together, and long ones apart, so that each is known by its digest on the next turn.
        self._blocks: list[tuple[int, Reading, set[Finding]]] = []
        first = 0
        while first < len(parts):
            last = max(bisect_right(starts, starts[first] + BLOCK_BYTES) - 1, first + 1)
            self._blocks.append((starts[first], Reading(_without_masks(SEPARATOR.join(parts[first:last]))), set()))
            first = last

    def look(self, find: Callable[[list[Reading]], Iterable[list[Finding]]]) -> None:
        readings = [reading for _, reading, _ in self._blocks]
        for (offset, reading, seen), found in zip(self._blocks, find(readings), strict=True):
            if found:
                for start, end, kind in set(found) - seen:
                    if reading.source[start:end].strip(BLANK + FIELD_QUOTE):
                        self._add(offset + start, offset + end, _RANK[kind])
                seen.update(found)
                limit_values(len(self._found))
        self._found.sort()

    def found_values(self) -> list[tuple[bytes, Kind]]:
        return [(self.values[index][start:end], _KINDS[rank]) for index, start, end, rank in self._found]

    def findings(self) -> dict[int, list[Finding]]:
        """By index of string, in order. Those that overlap become one."""
        findings: dict[int, list[Finding]] = {}
        for index, start, end, rank in self._found:
            merged = findings.setdefault(index, [])
            if merged and start < merged[-1][1]:
                start, end_before, kind_before = merged.pop()
                end, rank = max(end, end_before), min(rank, _RANK[kind_before])
            merged.append((start, end, _KINDS[rank]))
        return findings

    def _add(self, start: int, end: int, rank: int) -> None:
        """To each string that the span touches: an operator's pattern may run from one into the next."""
        for index in range((bisect_right(self._starts, start) or 1) - 1, bisect_left(self._starts, end)):
            offset = self._starts[index]
            first = start - offset if start > offset else 0
            if (value := self.values[index][first : end - offset]) and value not in self._allowed:
                self._found.append((index, first, first + len(value), rank))


def short_first(fields: Iterable[Field]) -> list[Field]:
    """In this order they make the fewest blocks."""
    return sorted(fields, key=lambda field: len(field[1]) > BLOCK_BYTES // 2)


def _without_masks(text: bytes) -> bytes:
    if not _MASK_LABELS.find_matches_as_indexes(text):
        return text
    pieces = _MASK.split(text)
    pieces[1::2] = [BLANK * len(mask) for mask in pieces[1::2]]
    return b"".join(pieces)
