"""The bookkeeping of the paged KV cache: allocation, prefix caching and eviction. Touches no GPU.

A page is vLLM's block. It is free, in use by one or more sequences, or evictable: in use by none, and kept in case a
later prompt has its prefix.
"""

from abc import ABC, abstractmethod
from array import array
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256
from itertools import takewhile
from typing import ClassVar

from minicpm_runtime.core.errors import DeviceError, MiniCPMError, OverloadedError
from minicpm_runtime.worker.job import Job, PromptEmbedding
from minicpm_runtime.worker.step import PAGE_TOKENS

PAGE_ID_BYTES = 4 * PAGE_TOKENS  # a page's token ids, as they are hashed
INITIAL_PAGES = 528  # 8,192 tokens and a short reply
SOFT_LIMIT_PAGES = 16_384


class PageHasher:
    """Hashes each full page of a sequence, together with every token and embedding that comes before its end."""

    def __init__(self, embeddings: Iterable[PromptEmbedding] = ()) -> None:
        self._embedded: defaultdict[int, bytes] = defaultdict(bytes)  # by the page where each embedding starts
        for each in embeddings:
            identity = b"%d %d %b" % (each.position, each.end, each.digest)
            self._embedded[each.position // PAGE_TOKENS] += sha256(identity).digest()
        self._digest = sha256()
        self._hashes: list[bytes] = []

    def hashes(self, tokens: Sequence[int], first_page: int, end_page: int) -> list[bytes]:
        if end_page > len(self._hashes):
            data = array("I", tokens[len(self._hashes) * PAGE_TOKENS : end_page * PAGE_TOKENS]).tobytes()
            for start in range(0, len(data), PAGE_ID_BYTES):
                self._digest.update(data[start : start + PAGE_ID_BYTES] + self._embedded.get(len(self._hashes), b""))
                self._hashes.append(self._digest.digest())
        return self._hashes[first_page:end_page]


class PageCache:
    """Reference-counted pages, found by the hash of their prefix. Sequences allocate them through a Pool.

    `grow_storage` enlarges the GPU's buffers to a number of pages, and says whether it could. Up to `soft_limit` the
    cache grows instead of evicting. From there to `limit` it grows only when running sequences need the room.
    A recurrent model has a second PageCache, whose pages are its state slots.
    """

    def __init__(
        self,
        limit: int,
        grow_storage: Callable[[int], bool],
        initial: int = INITIAL_PAGES,
        soft_limit: int = SOFT_LIMIT_PAGES,
        reserve: int = 0,
    ) -> None:
        self.limit = limit
        self.soft_limit = soft_limit
        self.reserve = reserve  # pages that the main pool leaves to the scratch pool
        self.capacity = 0
        self.free_pages: list[int] = []
        self.ref_counts: Counter[int] = Counter()
        self.scratch_pages: set[int] = set()  # in use or evictable, and never used by the main pool
        self.main, self.scratch = MainPool(self), ScratchPool(self)
        self._initial = initial
        self._grow_storage = grow_storage
        self._page_by_hash: dict[bytes, int] = {}
        self._hash_by_page: dict[int, bytes] = {}
        self.grow()

    @property
    def soft_capacity(self) -> int:
        """The size up to which the cache grows instead of evicting."""
        return max(self.capacity, min(self.soft_limit, self.limit))

    def pool_for(self, job: Job) -> "Pool":
        return self.scratch if job.cache_pool == "scratch" else self.main

    def counts(self) -> tuple[int, int, int]:
        """Returns how many pages are free, evictable and in use. They add up to the capacity."""
        return len(self.free_pages), len(self.main.evictable) + len(self.scratch.evictable), len(self.ref_counts)

    def cached_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """Returns the pages with these hashes, up to the first that is not cached, without taking a reference."""
        return [self._page_by_hash[each] for each in takewhile(self._page_by_hash.__contains__, hashes)]

    def cache_full_page(self, page: int, page_hash: bytes) -> None:
        """Makes a full page available to other sequences. It must never be written again."""
        if page_hash not in self._page_by_hash:
            self._page_by_hash[page_hash] = page
            self._hash_by_page[page] = page_hash

    def free(self, pages: Sequence[int]) -> None:
        """Drops a reference to each page."""
        # In reverse, so that a sequence is evicted from its end: a page is useless without those before it.
        for page in reversed(pages):
            self.ref_counts[page] -= 1
            if self.ref_counts[page]:
                continue
            self.ref_counts.pop(page)
            if page in self._hash_by_page:
                (self.scratch if page in self.scratch_pages else self.main).evictable[page] = None
            else:
                self._set_free(page)

    def reset_prefix_cache(self) -> None:
        """Stops all reuse of what has been computed so far."""
        for page in (*self.main.evictable, *self.scratch.evictable):
            self._set_free(page)
        for index in (self.main.evictable, self.scratch.evictable, self._page_by_hash, self._hash_by_page):
            index.clear()

    def evict(self, pool: "Pool") -> bool:
        """Frees the pool's least recently used page, and says whether it had one."""
        if not pool.evictable:
            return False
        page, _ = pool.evictable.popitem(last=False)
        del self._page_by_hash[self._hash_by_page.pop(page)]
        self._set_free(page)
        return True

    def grow(self) -> bool:
        """Doubles the capacity within the limit. A failure lowers the limit, so that it is not tried again."""
        capacity = min(max(2 * self.capacity, self._initial), self.limit)
        if capacity <= self.capacity or not self._grow_storage(capacity):
            self.limit = self.capacity
            return False
        self.free_pages += reversed(range(self.capacity, capacity))
        self.capacity = capacity
        return True

    def _set_free(self, page: int) -> None:
        self.scratch_pages.discard(page)
        self.free_pages.append(page)


class Pool(ABC):
    """The allocation and eviction policy for one class of jobs. All pools share the same pages and cached prefixes."""

    priority: ClassVar[int]  # a sequence never waits for, or preempts, one whose pool has a higher priority

    def __init__(self, cache: PageCache) -> None:
        self.cache = cache
        self.evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first

    def allocate(self) -> int | None:
        """Returns a page to write, or None if the pool can get none."""
        cache = self.cache
        if not cache.free_pages and (cache.capacity < cache.soft_limit or len(cache.ref_counts) == cache.capacity):
            cache.grow()
        if (page := self._take_page()) is not None:
            cache.ref_counts[page] = 1
        return page

    def match_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """Takes a reference to the pages with these hashes, up to the first that is not cached."""
        pages = self.cache.cached_prefix(hashes)
        self.cache.ref_counts.update(pages)
        for page in pages:
            self.cache.main.evictable.pop(page, None)
            self.cache.scratch.evictable.pop(page, None)
        return pages

    @abstractmethod
    def num_available_pages(self) -> int:
        """Returns how many more pages the pool could allocate."""

    @abstractmethod
    def exhausted_error(self) -> MiniCPMError:
        """Returns the error for a job that does not fit even alone."""

    @abstractmethod
    def _take_page(self) -> int | None:
        """Takes a free page, evicting one if the pool may."""


class MainPool(Pool):
    """The pool for conversations. It may evict any page, but leaves the cache's `reserve` to the scratch pool."""

    priority = 1

    def match_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        pages = super().match_prefix(hashes)
        self.cache.scratch_pages.difference_update(pages)
        return pages

    def num_available_pages(self) -> int:
        cache = self.cache
        return cache.limit - max(len(cache.ref_counts), cache.reserve + self._num_pages() - len(self.evictable))

    def exhausted_error(self) -> MiniCPMError:
        return DeviceError(
            "The GPU has no memory left for a conversation this long. Close other programs that use it, or shorten it."
        )

    def _take_page(self) -> int | None:
        cache = self.cache
        while self._num_pages() + cache.reserve >= cache.soft_capacity:
            if not (cache.evict(self) or cache.grow()):
                return None
        return cache.free_pages.pop() if cache.free_pages or cache.evict(cache.scratch) or cache.evict(self) else None

    def _num_pages(self) -> int:
        """Returns how many pages the pool has, in use or evictable."""
        return self.cache.capacity - len(self.cache.free_pages) - len(self.cache.scratch_pages)


class ScratchPool(Pool):
    """The pool for one-off jobs, such as a router's ratings. It evicts only its own pages, never a conversation's."""

    priority = 0

    def num_available_pages(self) -> int:
        return self.cache.soft_capacity - len(self.cache.ref_counts) - len(self.cache.main.evictable)

    def exhausted_error(self) -> MiniCPMError:
        return OverloadedError("Conversations fill the model's cache, and this request may evict none of them.")

    def _take_page(self) -> int | None:
        if not (self.cache.free_pages or self.cache.evict(self)):
            return None
        page = self.cache.free_pages.pop()
        self.cache.scratch_pages.add(page)
        return page
