"""Which pages of the KV cache hold what, and for whom. Bookkeeping only: nothing here touches the GPU."""

from array import array
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256
from itertools import takewhile

from minicpm_runtime.worker.job import Embedding
from minicpm_runtime.worker.step import PAGE_TOKENS

PAGE_BYTES = 4 * PAGE_TOKENS
FIRST_PAGES = 256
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

    A recurrent model has a second of these, whose pages are the cells that hold its states.
    """

    def __init__(
        self, limit: int, grow: Callable[[int], bool], first: int = FIRST_PAGES, remembered: int = MEMORY_PAGES
    ) -> None:
        self._first = first
        self._remembered = remembered
        self.limit = limit
        self.capacity = 0
        self._grow_storage = grow
        self._free: list[int] = []
        self._holders: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._grow()

    @property
    def available(self) -> int:
        return self.limit - len(self._holders)

    def counts(self) -> tuple[int, int, int]:
        """Free, idle and held pages, which add up to the capacity."""
        return len(self._free), len(self._idle), len(self._holders)

    def take(self) -> int | None:
        if not self._free and (self.capacity < self._remembered or not self._idle):
            self._grow()
        if self._free:
            page = self._free.pop()
        elif self._idle:
            page, _ = self._idle.popitem(last=False)
            del self._pages[self._keys.pop(page)]
        else:
            return None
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
                self._idle[page] = None
            else:
                self._free.append(page)

    def forget(self) -> None:
        """Stops all reuse of what has been computed so far."""
        self._free += self._idle
        self._idle.clear()
        self._pages.clear()
        self._keys.clear()

    def _grow(self) -> None:
        capacity = min(max(2 * self.capacity, self._first), self.limit)
        if capacity > self.capacity and self._grow_storage(capacity):
            self._free += reversed(range(self.capacity, capacity))
            self.capacity = capacity
        else:
            self.limit = self.capacity
