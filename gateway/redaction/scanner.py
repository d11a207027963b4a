"""Runs the detectors over a request's strings.

Strings are joined into blocks, which are the unit of caching. A block is cut into overlapping windows (spelling.py),
and a detector reads only the windows that its prefilter matches.
"""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from hashlib import sha256
from itertools import accumulate
from operator import itemgetter

from minicpm_runtime.gateway.redaction.detectors import (
    assignments,
    credentials,
    layouts,
    national_ids,
    operator,
    personal,
    phones,
    prose,
    tables,
    unlabelled,
)
from minicpm_runtime.gateway.redaction.findings import (
    BLANK,
    FIELD_QUOTE,
    Detector,
    Finding,
    Kind,
    Span,
    check_value_count,
)
from minicpm_runtime.gateway.redaction.gutters import ANY_GUTTER, without_gutters
from minicpm_runtime.gateway.redaction.placeholders import BARE, LABELS
from minicpm_runtime.gateway.redaction.prefilter import Prefilter
from minicpm_runtime.gateway.redaction.settings import RedactionSettings
from minicpm_runtime.gateway.redaction.spelling import NormalizedText, View
from minicpm_runtime.gateway.redaction.strings import Field

BLOCK_BYTES = 4096  # short strings are joined into blocks of up to this size
CACHE_ENTRIES = 1 << 15  # a block and each of its findings count as one
SEPARATOR = b"\n\0\n"  # between the strings of a block
_KINDS = list(LABELS)
_RANK = {kind: rank for rank, kind in enumerate(_KINDS)}
_PLACEHOLDER = re.compile(rf"\[\[{BARE}\]\]|{BARE}".encode())
_ANY_PLACEHOLDER = re.compile(rb"_[0-9a-f]{8}")  # much faster to seek, since it begins with one fixed byte
_WORDS = re.compile(rb"[\w\x80-\xff].*[\w\x80-\xff]")
_shared_prefilter = lru_cache(maxsize=1)(Prefilter)  # a reload keeps the automata that RE2 has built so far


def detectors_for(settings: RedactionSettings) -> list[Detector]:
    families = assignments, prose, tables, layouts, credentials, unlabelled, personal, national_ids
    return [
        *(detector for family in families for detector in family.DETECTORS),
        *phones.detectors(settings.phone_regions),
        *operator.detectors(settings.patterns, settings.literals),
    ]


class Scanner:
    """Runs each detector on the windows where its prefilter matches, and caches the findings of each block."""

    def __init__(self, settings: RedactionSettings) -> None:
        self.allowed = {value.strip().encode() for value in settings.allow}
        self.detectors = detectors_for(settings)
        self.cache: dict[bytes, list[Finding]] = {}  # by a block's digest: an agent sends its history on every turn
        self._cache_entries = 0
        prefilters = dict.fromkeys(detector.prefilter for detector in self.detectors)
        self._prefilter = _shared_prefilter((*filter(None, prefilters), ANY_GUTTER))

    def find(self, blocks: list[NormalizedText]) -> Iterator[list[Finding]]:
        """Yields the findings of each block."""
        for block in blocks:
            digest = sha256(block.source).digest()
            if (found := self.cache.get(digest)) is None:
                found = self.cache[digest] = block.find(partial(self._search, self._matching_windows(block.view)))
                self._cache_entries += 1 + len(found)
                if self._cache_entries > CACHE_ENTRIES:
                    self.cache, self._cache_entries = {}, 0
            yield found

    def _matching_windows(self, view: View) -> dict[str | None, list[int]]:
        """Returns the numbers of the windows that each prefilter matches. Having no prefilter matches them all."""
        windows: dict[str | None, list[int]] = defaultdict(list, {None: list(view.windows)})
        for number, (start, end) in view.windows.items():
            for prefilter in self._prefilter.matching(view.text[start:end]):
                windows[prefilter].append(number)
        return windows

    def _search(self, windows: dict[str | None, list[int]], view: View) -> Iterator[Finding]:
        spans = {prefilter: view.spans(numbers) for prefilter, numbers in windows.items()}
        active = [detector for detector in self.detectors if spans.get(detector.prefilter)]
        for detector in active:
            yield from detector.find(view.text, spans[detector.prefilter])
        # Text with gutters is read both ways, because what looks like a line number may be a table's first column.
        multiline = [detector for detector in active if detector.multiline]
        if multiline and ANY_GUTTER in spans and (bare := without_gutters(view.text, spans[ANY_GUTTER])) != view.text:
            for detector in multiline:
                yield from detector.find(bare, spans[detector.prefilter])


class Scan:
    """Collects the findings in one set of strings. A string that has a name is scanned as `name: value`."""

    def __init__(self, fields: Sequence[Field], allowed: set[bytes]) -> None:
        self.strings = [text.encode() for _, text in fields]
        self._allowed = allowed
        self._found: list[tuple[int, int, int, int]] = []  # the index of a string, a span in it, and a kind's rank
        prefixes = [b"%s: %s" % (name.encode(), FIELD_QUOTE) if name else b"" for name, _ in fields]
        parts = [key + value + FIELD_QUOTE if key else value for key, value in zip(prefixes, self.strings, strict=True)]
        starts = list(accumulate((len(part) + len(SEPARATOR) for part in parts), initial=0))
        self._starts = [start + len(prefix) for start, prefix in zip(starts, prefixes, strict=False)]
        # Short strings share a block. A long one has its own, which is then found in the cache on the next turn.
        self._blocks: list[tuple[int, NormalizedText, set[Finding]]] = []
        first = 0
        while first < len(parts):
            last = max(bisect_right(starts, starts[first] + BLOCK_BYTES) - 1, first + 1)
            text = without_placeholders(SEPARATOR.join(parts[first:last]))
            self._blocks.append((starts[first], NormalizedText(text), set()))
            first = last

    def run(self, find: Callable[[list[NormalizedText]], Iterable[list[Finding]]]) -> None:
        """Adds what `find` reports in each block to the findings so far."""
        blocks = [block for _, block, _ in self._blocks]
        for (offset, block, seen), found in zip(self._blocks, find(blocks), strict=True):
            if found:
                for start, end, kind in set(found) - seen:
                    if block.source[start:end].strip(BLANK + FIELD_QUOTE):
                        self._add(offset + start, offset + end, _RANK[kind])
                seen.update(found)
                check_value_count(len(self._found))
        self._found.sort()

    def add_model_findings(self, more: Iterable[list[Finding]]) -> None:
        """Adds the privacy model's findings for each string. The patterns' findings win, as their bounds are exact.

        Where the two overlap, the rest of a name or an address is kept, and any other finding of the model is dropped.
        """
        exact = self.findings()
        for index, findings in enumerate(more):
            value, taken = self.strings[index], exact.get(index, [])
            allowed_until = 0  # the parts of an allowed name are allowed too
            for start, end, kind in sorted(findings, key=lambda found: (found[0], -found[1])):
                if value[start:end] in self._allowed:
                    allowed_until = max(allowed_until, end)
                spans = [] if end <= allowed_until else _uncovered(value, start, end, taken)
                if spans == [(start, end)] or kind in ("person", "address"):
                    self._found += [(index, first, last, _RANK[kind]) for first, last in spans]
        check_value_count(len(self._found))
        self._found.sort()

    def found_values(self) -> list[tuple[bytes, Kind]]:
        return [(self.strings[index][start:end], _KINDS[rank]) for index, start, end, rank in self._found]

    def findings(self) -> dict[int, list[Finding]]:
        """Returns each string's findings in order, by the string's index. Overlapping findings are merged."""
        findings: dict[int, list[Finding]] = {}
        for index, start, end, rank in self._found:
            merged = findings.setdefault(index, [])
            if merged and start < merged[-1][1]:
                start, end_before, kind_before = merged.pop()
                end, rank = max(end, end_before), min(rank, _RANK[kind_before])
            merged.append((start, end, _KINDS[rank]))
        return findings

    def _add(self, start: int, end: int, rank: int) -> None:
        """Records a span in each string that it touches: an operator's pattern may run from one into the next."""
        for index in range((bisect_right(self._starts, start) or 1) - 1, bisect_left(self._starts, end)):
            offset = self._starts[index]
            first = start - offset if start > offset else 0
            if (value := self.strings[index][first : end - offset]) and value not in self._allowed:
                self._found.append((index, first, first + len(value), rank))


def short_first(fields: Iterable[Field]) -> list[Field]:
    """Puts the short strings first, so that they fill the fewest blocks."""
    return sorted(fields, key=lambda field: len(field[1]) > BLOCK_BYTES // 2)


def _uncovered(text: bytes, start: int, end: int, taken: list[Finding]) -> list[Span]:
    """Returns the span if it touches none of these sorted findings, and otherwise its words that lie between them."""
    touched = taken[bisect_right(taken, start, key=itemgetter(1)) : bisect_left(taken, end, key=itemgetter(0))]
    if not touched:
        return [(start, end)]
    edges = [start, *(edge for found in touched for edge in found[:2]), end]
    gaps = zip(edges[::2], edges[1::2], strict=True)
    return [words.span() for first, last in gaps if (words := _WORDS.search(text, first, last))]


def without_placeholders(text: bytes) -> bytes:
    """Overwrites each placeholder with BLANK, so that it is not masked again."""
    if not _ANY_PLACEHOLDER.search(text):
        return text
    return _PLACEHOLDER.sub(lambda placeholder: BLANK * len(placeholder[0]), text)
