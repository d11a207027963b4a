"""The memory of masked values, which lets a later request mask a value that no detector would find in it."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from minicpm_runtime.gateway.redaction.findings import Kind
from minicpm_runtime.gateway.redaction.memory_file import Entry, Issued, KnownValue, Link, MemoryFile, Mention
from minicpm_runtime.gateway.redaction.placeholders import LABELS, SECRET_LABEL
from minicpm_runtime.gateway.redaction.search import GrowingIndex, Index

MAX_BYTES = 16 << 20
ENTRY_BYTES = 100  # what an entry costs beside its text
DAY_SECONDS = 24 * 60 * 60
MAX_AGE_DAYS = 30  # since an entry was last seen
# Each has an equal share, so that a flood of one evicts no other.
POOLS = ("secrets", "other values", "links", "mentions")
FILL_AFTER_EVICTION = 0.75  # evicting rebuilds the indexes, so it makes room for many entries at once


class ValueMemory:
    """Holds entries in RAM and, given a path, in an encrypted file. It is bounded in size and age, and thread-safe."""

    def __init__(
        self, path: Path | None = None, max_bytes: int = MAX_BYTES, clock: Callable[[], float] = time.time
    ) -> None:
        self._file = MemoryFile(path) if path else None
        self._pool_bytes = max_bytes // len(POOLS)
        self._clock = clock
        self._lock = threading.Lock()  # large requests are scanned off the event loop
        self._expired_on: int | None = None  # the day of the last check for old entries; None until the file is read
        self._reset({})

    @property
    def held_bytes(self) -> int:
        return self._sizes.total()

    def __contains__(self, entry: Entry) -> bool:
        with self._lock:
            return entry in self._last_seen

    def refresh(self) -> None:
        """Reads the file on first use, and forgets old entries once a day. Call it before looking anything up."""
        with self._lock:
            self._refresh()

    def remember(self, entries: Iterable[Entry]) -> None:
        """Adds these entries, or renews them. They are on disk when this returns."""
        with self._lock:
            today = self._refresh()
            seen = dict.fromkeys(entries, today)
            changed = {entry: today for entry in seen if self._last_seen.get(entry) != today}
            new = [entry for entry in changed if entry not in self._last_seen]
            if max((self._sizes + _sizes(new)).values(), default=0) > self._pool_bytes:
                older = {entry: day for entry, day in self._last_seen.items() if entry not in seen}
                self._keep_only(self._most_recent(older | seen))
                return
            if changed and self._file:
                self._file.write(changed, deleted=())
            for entry in seen:  # moves it to the end
                self._last_seen.pop(entry, None)
                self._last_seen[entry] = today
            self._index(new)

    def erase(self) -> None:
        """Forgets everything, and deletes the file."""
        with self._lock:
            if self._file:
                self._file.erase()
            self._reset({})

    def close(self) -> None:
        if self._file:
            self._file.close()

    def shared_values(self) -> list[Index[KnownValue]]:
        """Returns the values that are masked in every conversation."""
        with self._lock:
            return self._shared.indexes

    def values_of(self, conversation: str) -> list[KnownValue]:
        with self._lock:
            return list(self._by_conversation.get(conversation, ()))

    def links_in(self, text: bytes) -> set[Link]:
        with self._lock:
            indexes, links = self._link_index.indexes, self._links
        found = {link.text for index in indexes for _, _, link in index.find(text)}
        return {link for passage in found for link in links[passage]}

    def kind_of(self, value: bytes) -> Kind | None:
        with self._lock:
            return self._kinds.get(value)

    def is_issued(self, placeholder: str) -> bool:
        with self._lock:
            return placeholder in self._hosts

    def came_with(self, placeholder: str, host: str) -> bool:
        """Whether this placeholder's value has stood in a URL of this host."""
        with self._lock:
            return host in self._hosts.get(placeholder, ())

    def _refresh(self) -> int:
        today = int(self._clock() // DAY_SECONDS)
        if self._expired_on is None and self._file:
            self._reset(self._file.read())
        if self._expired_on != today:
            recent = {entry: day for entry, day in self._last_seen.items() if today - day <= MAX_AGE_DAYS}
            if len(recent) < len(self._last_seen):
                self._keep_only(recent)
            self._expired_on = today
        return today

    def _most_recent(self, last_seen: dict[Entry, int]) -> dict[Entry, int]:
        """Drops the least recently seen entries of each pool that is over its share."""
        sizes = _sizes(last_seen)
        full = {pool for pool, size in sizes.items() if size > self._pool_bytes}
        kept = {}
        for entry, day in last_seen.items():
            pool = _pool_of(entry)
            if pool in full and sizes[pool] > self._pool_bytes * FILL_AFTER_EVICTION:
                sizes[pool] -= len(entry.text) + ENTRY_BYTES
            else:
                kept[entry] = day
        return kept

    def _keep_only(self, last_seen: dict[Entry, int]) -> None:
        if self._file:
            changed = {entry: day for entry, day in last_seen.items() if self._last_seen.get(entry) != day}
            self._file.write(changed, deleted=self._last_seen.keys() - last_seen.keys())
        self._reset(last_seen)

    def _reset(self, last_seen: dict[Entry, int]) -> None:
        self._last_seen = last_seen  # the day of each entry, least recently seen first
        self._sizes = Counter[str]()
        self._shared = GrowingIndex[KnownValue]()
        self._link_index = GrowingIndex[Link]()
        self._links = defaultdict[bytes, list[Link]](list)  # several conversations may share a passage
        self._kinds: dict[bytes, Kind] = {}
        self._by_conversation = defaultdict[str, list[KnownValue]](list)
        self._hosts = defaultdict[str, set[str]](set)
        self._index(list(last_seen))

    def _index(self, entries: list[Entry]) -> None:
        self._sizes += _sizes(entries)
        shared, links = [], []
        for entry in entries:
            if isinstance(entry, Mention):
                continue
            if isinstance(entry, Issued):
                self._hosts[entry.text].add(entry.host)
            elif isinstance(entry, Link):
                self._links[entry.text].append(entry)
                links.append(entry)
            elif entry.conversation:
                self._by_conversation[entry.conversation].append(entry)
            else:
                self._kinds.setdefault(entry.text, entry.kind)
                shared.append(entry)
        self._shared.add(shared)
        self._link_index.add(links)


def _pool_of(entry: Entry) -> str:
    secrets, other_values, links, mentions = POOLS
    if isinstance(entry, Link | Mention):
        return links if isinstance(entry, Link) else mentions
    return secrets if LABELS[entry.kind] == SECRET_LABEL and entry.kind != "random" else other_values


def _sizes(entries: Iterable[Entry]) -> Counter[str]:
    sizes = Counter[str]()
    for entry in entries:
        sizes[_pool_of(entry)] += len(entry.text) + ENTRY_BYTES
    return sizes
