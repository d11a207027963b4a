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

    Transient jobs evict only each other's pages. So that they find room, the others evict `reserve` pages early.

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
        self._lasting: set[int] = set()  # published, and of use to a job that is not transient
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._grow()

    def room(self, transient: bool) -> int:
        """How many more pages such a job could take."""
        if transient:
            return max(self.capacity, min(self._remembered, self.limit)) - len(self._holders) - len(self._idle)
        return self.limit - len(self._holders)

    def counts(self) -> tuple[int, int, int]:
        """Free, idle and held pages, which add up to the capacity."""
        return len(self._free), len(self._idle) + len(self._transient_idle), len(self._holders)

    def take(self, transient: bool = False) -> int | None:
        if not self._free and (self.capacity < self._remembered or len(self._holders) == self.capacity):
            self._grow()
        while not transient and self._idle and self.room(transient=True) <= self._reserve:
            self._evict(self._idle)
        if not self._free and self._transient_idle:
            self._evict(self._transient_idle)
        if not self._free:
            return None
        page = self._free.pop()
        self._holders[page] = 1
        return page

    def present(self, keys: Iterable[bytes]) -> list[bytes]:
        """These keys, as far as the first that is missing."""
        return list(takewhile(self._pages.__contains__, keys))

    def share(self, keys: Iterable[bytes]) -> list[int]:
        """Holds the pages of these keys, as far as the first that is missing."""
        pages = [self._pages[key] for key in self.present(keys)]
        self._holders.update(pages)
        for page in pages:
            self._idle.pop(page, None)
            self._transient_idle.pop(page, None)
        return pages

    def publish(self, page: int, key: bytes) -> None:
        """Offers a full page to others. It must never be written again."""
        if key not in self._pages:
            self._pages[key] = page
            self._keys[page] = key

    def release(self, pages: Sequence[int], transient: bool = False) -> None:
        if not transient:
            self._lasting.update(filter(self._keys.__contains__, pages))
        # A sequence's end goes first, since a page is of no use without those before it.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            self._holders.pop(page)
            if page in self._keys:
                (self._idle if page in self._lasting else self._transient_idle)[page] = None
            else:
                self._free.append(page)

    def forget(self) -> None:
        """Stops all reuse of what has been computed so far."""
        self._free += [*self._idle, *self._transient_idle]
        for known in (self._idle, self._transient_idle, self._lasting, self._pages, self._keys):
            known.clear()

    def _evict(self, idle: OrderedDict[int, None]) -> None:
        page, _ = idle.popitem(last=False)
        del self._pages[self._keys.pop(page)]
        self._lasting.discard(page)
        self._free.append(page)

    def _grow(self) -> None:
        capacity = min(max(2 * self.capacity, self._first), self.limit)
        if capacity > self.capacity and self._grow_storage(capacity):
            self._free += reversed(range(self.capacity, capacity))
            self.capacity = capacity
        else:
            self.limit = self.capacity
