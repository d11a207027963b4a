"""Which pages of the KV cache hold what, and for whom. Bookkeeping only: nothing here touches the GPU."""

from array import array
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256
from itertools import takewhile

from minicpm_runtime.worker.job import Embedding
from minicpm_runtime.worker.step import PAGE_TOKENS

PAGE_BYTES = 4 * PAGE_TOKENS
FIRST_PAGES = 528  # 8,192 tokens and a short reply
# Up to here the cache grows rather than forget. Past it, only running sequences make it grow.
MEMORY_PAGES = 16_384


class PageKeys:
    """Names each full page of a sequence by a digest of every token up to its end, and of every embedding begun."""

    def __init__(self, embeddings: Iterable[Embedding] = ()) -> None:
        self._embedded: defaultdict[int, bytes] = defaultdict(bytes)  # by page
        for each in embeddings:
            identity = b"%d %d %b" % (each.position, each.end, each.digest)
            self._embedded[each.position // PAGE_TOKENS] += sha256(identity).digest()
        self._digest = sha256()
        self._keys: list[bytes] = []

    def between(self, tokens: Sequence[int], first_page: int, end_page: int) -> list[bytes]:
        if end_page > len(self._keys):
            data = array("I", tokens[len(self._keys) * PAGE_TOKENS : end_page * PAGE_TOKENS]).tobytes()
            for start in range(0, len(data), PAGE_BYTES):
                self._digest.update(data[start : start + PAGE_BYTES] + self._embedded.get(len(self._keys), b""))
                self._keys.append(self._digest.digest())
        return self._keys[first_page:end_page]


class PageCache:
    """A page is free, held by one or more sequences, or idle: held by none, and kept in case its prefix returns.

    Transient jobs evict only each other's pages. So that they always find room, the others leave them `reserve`.

    A recurrent model has a second of these, whose pages are the cells that hold its states.
    """

    def __init__(
        self,
        limit: int,
        grow: Callable[[int], bool],
        first: int = FIRST_PAGES,
        remembered: int = MEMORY_PAGES,
        reserve: int = 0,
    ) -> None:
        self._first = first
        self._remembered = remembered
        self._reserve = reserve
        self.limit = limit
        self.capacity = 0
        self._grow_storage = grow
        self._free: list[int] = []
        self._holders: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._transient_idle: OrderedDict[int, None] = OrderedDict()
        self._transient: set[int] = set()  # held or idle, and used by no other kind of job
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._grow()

    def room(self, transient: bool) -> int:
        """How many more pages such a job could take."""
        if transient:
            return self._usual_limit - len(self._holders) - len(self._idle)
        return self.limit - max(len(self._holders), self._reserve + self._lasting - len(self._idle))

    def counts(self) -> tuple[int, int, int]:
        """Free, idle and held pages, which add up to the capacity."""
        return len(self._free), len(self._idle) + len(self._transient_idle), len(self._holders)

    def take(self, transient: bool = False) -> int | None:
        if not self._free and (self.capacity < self._remembered or len(self._holders) == self.capacity):
            self._grow()
        while not transient and self._lasting + self._reserve >= self._usual_limit:
            if not (self._evict(self._idle) or self._grow()):
                return None
        if not (self._free or self._evict(self._transient_idle) or (not transient and self._evict(self._idle))):
            return None
        page = self._free.pop()
        self._holders[page] = 1
        if transient:
            self._transient.add(page)
        return page

    def present(self, keys: Iterable[bytes]) -> list[bytes]:
        """These keys, as far as the first that is missing."""
        return list(takewhile(self._pages.__contains__, keys))

    def share(self, keys: Iterable[bytes], transient: bool = False) -> list[int]:
        """Holds the pages of these keys, as far as the first that is missing."""
        pages = [self._pages[key] for key in self.present(keys)]
        self._holders.update(pages)
        if not transient:
            self._transient.difference_update(pages)
        for page in pages:
            self._idle.pop(page, None)
            self._transient_idle.pop(page, None)
        return pages

    def publish(self, page: int, key: bytes) -> None:
        """Offers a full page to others. It must never be written again."""
        if key not in self._pages:
            self._pages[key] = page
            self._keys[page] = key

    def release(self, pages: Sequence[int]) -> None:
        # A sequence's end goes first, since a page is of no use without those before it.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            self._holders.pop(page)
            if page in self._keys:
                (self._transient_idle if page in self._transient else self._idle)[page] = None
            else:
                self._set_free(page)

    def forget(self) -> None:
        """Stops all reuse of what has been computed so far."""
        for page in (*self._idle, *self._transient_idle):
            self._set_free(page)
        for known in (self._idle, self._transient_idle, self._pages, self._keys):
            known.clear()

    @property
    def _usual_limit(self) -> int:
        """As far as it grows rather than forget."""
        return max(self.capacity, min(self._remembered, self.limit))

    @property
    def _lasting(self) -> int:
        """How many pages are held or idle, and not transient."""
        return self.capacity - len(self._free) - len(self._transient)

    def _evict(self, idle: OrderedDict[int, None]) -> bool:
        if not idle:
            return False
        page, _ = idle.popitem(last=False)
        del self._pages[self._keys.pop(page)]
        self._set_free(page)
        return True

    def _set_free(self, page: int) -> None:
        self._transient.discard(page)
        self._free.append(page)

    def _grow(self) -> bool:
        capacity = min(max(2 * self.capacity, self._first), self.limit)
        if capacity <= self.capacity or not self._grow_storage(capacity):
            self.limit = self.capacity
            return False
        self._free += reversed(range(self.capacity, capacity))
        self.capacity = capacity
        return True
