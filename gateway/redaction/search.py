"""Searches a text for many fixed strings in one pass."""

from collections.abc import Iterable, Iterator
from typing import Generic, Protocol, TypeVar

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
        self._automaton = BytesAhoCorasick(texts, MatchKind.LeftmostLongest, Implementation.ContiguousNFA)

    def find(self, text: bytes) -> Iterator[tuple[int, int, T]]:
        """Yields the start, the end and the entry of each match. Matches do not overlap."""
        for number, start, end in self._automaton.find_matches_as_indexes(text) if self.entries else ():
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
