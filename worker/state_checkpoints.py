"""Checkpoints of a recurrent model's state, for rollback and prefix caching. Touches no GPU.

A state cannot be rewound, so no step changes one: it reads a state slot and writes new ones. Dropping a step then only
frees its slots. A checkpoint is cached under the hash of the KV page that ends at its position.
"""

from collections.abc import Callable, Iterable, Sequence

from minicpm_runtime.worker.job import Job
from minicpm_runtime.worker.kv_cache import PageCache, Pool
from minicpm_runtime.worker.step import PAGE_TOKENS

STATE_SLOTS_PER_SEQUENCE = 5  # one to roll back to, three for steps in flight, and one at the last page boundary
INITIAL_STATE_SLOTS = 16
STATE_SLOTS_SOFT_LIMIT = 64
DRAFT_SHARE = 0.25  # the most of the slots that drafts borrow, since they may evict cached checkpoints
TAIL_TOKENS = 8  # a template ends a prompt with a few tokens that it leaves out once the reply is history


def state_cache(slots: int, grow: Callable[[int], bool]) -> PageCache:
    return PageCache(slots, grow, INITIAL_STATE_SLOTS, STATE_SLOTS_SOFT_LIMIT)


def max_draft_tokens(states: PageCache, num_running: int) -> int:
    """Returns how many draft tokens a step may have. Each needs a state slot until it is verified."""
    spare = states.limit - STATE_SLOTS_PER_SEQUENCE * num_running
    return max(0, min(spare, int(DRAFT_SHARE * states.soft_capacity)))


def _page_start(position: int) -> int:
    return position - position % PAGE_TOKENS


class StateCheckpoints:
    """One sequence's state slots, by how many tokens each state has seen. `hash_at` hashes the tokens before a page."""

    def __init__(self, pool: Pool, job: Job, hash_at: Callable[[int], bytes]) -> None:
        self._pool = pool
        self._hash_at = hash_at
        self._slots: dict[int, int] = {}  # by position
        # Positions to cache, where a later prompt is likely to diverge: the next turn, or a new question on the images.
        self._cache_at = {_page_start(len(job.prompt) - TAIL_TOKENS)}
        self._cache_at |= {_page_start(embedding.end) for embedding in job.embeddings[-1:]}

    def restore(self, position: int, hashes: Sequence[bytes]) -> int:
        """Resumes from the last cached checkpoint among these pages after `position`, and returns the pages skipped."""
        if hashes:  # two prompts diverge here, so a third may
            self._cache_at.add(position + len(hashes) * PAGE_TOKENS)
        for pages in range(len(hashes), 0, -1):
            for slot in self._pool.match_prefix([hashes[pages - 1]]):
                self._slots[position + pages * PAGE_TOKENS] = slot
                return pages
        return 0

    def allocate(self, start: int, end: int, samples: int) -> bool:
        """Allocates the slots that a span writes, and says whether it got all that it needs."""
        # The reply may go on from any of the span's samples, since a draft can be rejected anywhere. If a sampled
        # token is retracted, the token before it is computed again, from one state earlier.
        needed = range(max(start + 1, end - samples), end + 1)
        optional = [at for at in (*self._cache_at, _page_start(end)) if start < at <= end]
        for position in dict.fromkeys([*needed, *optional]):
            if (slot := self._pool.allocate()) is not None:
                self._slots[position] = slot
            elif position in needed:
                self.rewind(start)
                return False
        return True

    def slots_from(self, start: int) -> dict[int, int]:
        return {position: slot for position, slot in self._slots.items() if position >= start}

    def prune(self, committed: int) -> None:
        """Caches the checkpoints up to `committed`, the earliest position a rollback can reach, and frees older ones.

        A step's spans run in parallel, so this must wait until the whole step that uses the slots is scheduled.
        """
        self._cache([at for at in self._cache_at if at <= committed])
        kept = self._last_page_end(committed)
        self._drop([position for position in self._slots if position < committed and position != kept])

    def rewind(self, position: int) -> None:
        self._drop([each for each in self._slots if each > position])

    def free(self, num_tokens: int) -> None:
        """Frees every slot, after caching the useful checkpoints within the first `num_tokens`."""
        self.rewind(num_tokens)
        self._cache([*self._cache_at, self._last_page_end(num_tokens)])
        self._drop(sorted(self._slots))

    def _last_page_end(self, at_most: int) -> int:
        return max((at for at in self._slots if at <= at_most and at % PAGE_TOKENS == 0), default=0)

    def _cache(self, positions: Iterable[int]) -> None:
        for position in self._slots.keys() & positions:
            self._pool.cache.cache_full_page(self._slots[position], self._hash_at(position))

    def _drop(self, positions: Iterable[int]) -> None:
        self._pool.cache.free([self._slots.pop(position) for position in positions])
