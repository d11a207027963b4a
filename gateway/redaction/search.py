"""Searches a text for many fixed strings in one pass."""

import sys
from collections.abc import Iterable, Iterator
from typing import Generic, Protocol, TypeVar

# ahocorasick-rs has no wheels for Python 3.15. daachorse has, but builds more slowly and has none for Linux on arm64.
if sys.version_info >= (3, 15):
    from daachorse import MATCH_KIND_LEFTMOST_LONGEST, DoubleArrayAhoCorasick
else:
    from ahocorasick_rs import BytesAhoCorasick, Implementation, MatchKind

LEVEL_RATIO = 16  # each index costs every search a pass, whereas a merge costs only the request that adds entries


class HasText(Protocol):
    @property
    def text(self) -> bytes: ...


T = TypeVar("T", bound=HasText)


class Index(Generic[T]):
    """An Aho-Corasick automaton over the texts of a fixed list of entries."""

    def __init__(self, entries: Iterable[T]) -> None:
        self.entries = list(entries)
        texts = [entry.text for entry in self.entries]
        if sys.version_info >= (3, 15):
            find = DoubleArrayAhoCorasick(texts, MATCH_KIND_LEFTMOST_LONGEST).find
            self._matches = lambda text: ((number, start, end) for start, end, number in find(text))
        else:
            automaton = BytesAhoCorasick(texts, MatchKind.LeftmostLongest, Implementation.ContiguousNFA)
            self._matches = automaton.find_matches_as_indexes

    def find(self, text: bytes) -> Iterator[tuple[int, int, T]]:
        """Yields the start, the end and the entry of each match. Matches do not overlap."""
        for number, start, end in self._matches(text) if self.entries else ():
            yield start, end, self.entries[number]


class GrowingIndex(Generic[T]):
    """A few indexes of falling size. An automaton cannot grow, so new entries are merged into the smallest ones."""

    def __init__(self) -> None:
        self.indexes: list[Index[T]] = []  # replaced and never changed, so that a search in another thread is safe

    def add(self, entries: list[T]) -> None:
        if not entries:
            return
        indexes = self.indexes.copy()
        while indexes and len(indexes[-1].entries) <= LEVEL_RATIO * len(entries):
            entries = indexes.pop().entries + entries
        self.indexes = [*indexes, Index(entries)]
