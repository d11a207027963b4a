"""Values that were found once, so that they are masked where they recur with nothing to give them away."""

import threading
from collections.abc import Iterable, Iterator, Mapping

from ahocorasick_rs import BytesAhoCorasick, Implementation, MatchKind

from minicpm_runtime.gateway.redaction.findings import Finding, Kind
from minicpm_runtime.gateway.redaction.placeholders import LABELS, SECRET
from minicpm_runtime.gateway.redaction.protocol_words import PROTOCOL_WORDS
from minicpm_runtime.gateway.redaction.spelling import View, normalize

MAX_BYTES = 2 << 20
ENTRY_BYTES = 100  # what an entry costs beside its text
LEVEL_RATIO = 16  # each level costs every request a pass, and a merge only the request that brings new values
SHORTEST = 4
SHORTEST_WORD = 6
SHORTEST_INSIDE_WORDS = 8
KEPT_LONGEST = {kind for kind, label in LABELS.items() if label == SECRET} - {"random"}
# With under four values the library skips from one rare byte to the next, which crawls where those bytes are common.
_NO_TEXT = [bytes([byte]) * 4 for byte in range(0xF8, 0xFC)]
# Masking these wherever they recur would hide much and protect nothing.
STOCK_PASSWORDS = frozenset(b"changeme default example invalid localhost minioadmin postgres testing unknown".split())


class Values:
    """A fixed set of values, found in one pass."""

    def __init__(self, kinds: Mapping[bytes, Kind]) -> None:
        self.entries = list(kinds.items())
        self.automaton = BytesAhoCorasick([*kinds, *_NO_TEXT], MatchKind.LeftmostLongest, Implementation.ContiguousNFA)


def find_values(known: list[Values], view: View) -> Iterator[Finding]:
    for first, last in view.spans():
        text = view.text[first:last]
        for values in known:
            for index, start, end in values.automaton.find_matches_as_indexes(text):
                value, kind = values.entries[index]
                is_short = len(value) < SHORTEST_INSIDE_WORDS or value.isalpha()
                if not (is_short and (text[max(start - 1, 0) : start].isalnum() or text[end : end + 1].isalnum())):
                    yield first + start, first + end, kind


class Memory:
    """Bounded, and never written anywhere. When it is full, secrets are the last to go."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self.max_bytes = max_bytes
        self.held_bytes = 0
        self._kinds: dict[bytes, Kind] = {}  # least recently seen first
        self._levels: list[Values] = []
        self._lock = threading.Lock()  # large requests are scanned off the event loop

    def kind_of(self, value: bytes) -> Kind | None:
        return self._kinds.get(value)

    def learn(self, found: Iterable[tuple[bytes, Kind]]) -> list[Values]:
        """Gives all that is known, these values included even if there is no room to keep them."""
        with self._lock:
            return self._learn(found)

    def _learn(self, found: Iterable[tuple[bytes, Kind]]) -> list[Values]:
        new: dict[bytes, Kind] = {}
        for written, kind in found:
            for value in {written, normalize(written)}:
                if value in self._kinds:
                    self._kinds[value] = self._kinds.pop(value)
                elif _is_distinctive(value):
                    self._kinds[value] = new[value] = kind
                    self.held_bytes += len(value) + ENTRY_BYTES
        if new:
            # Automata cannot grow. Merging those of like size rebuilds each value only a logarithmic number of times.
            while self._levels and len(self._levels[-1].entries) <= LEVEL_RATIO * len(new):
                new.update(self._levels.pop().entries)
            self._levels.append(Values(new))
        known = self._levels.copy()
        if self.held_bytes > self.max_bytes:
            self._forget()
        return known

    def _forget(self) -> None:
        for value in sorted(self._kinds, key=lambda value: self._kinds[value] in KEPT_LONGEST):
            if self.held_bytes <= self.max_bytes * 3 // 4:
                break
            del self._kinds[value]
            self.held_bytes -= len(value) + ENTRY_BYTES
        self._levels = [Values(self._kinds)]


def _is_distinctive(value: bytes) -> bool:
    shortest = SHORTEST_WORD if value.isalpha() or value.isdigit() else SHORTEST
    return (
        len(value) >= shortest and value not in STOCK_PASSWORDS and value.decode(errors="replace") not in PROTOCOL_WORDS
    )


PROCESS_MEMORY = Memory()  # one for all routes, which outlives a reload of the config
