"""Where one sequence's recurrent state lies. Bookkeeping only: nothing here touches the GPU.

A state cannot be rewound, so no step changes one: it reads a cell and writes fresh ones. Dropping a step is then only
giving its cells back, and a snapshot is a cell published under the key of the page that ends where it stands.
"""

from collections.abc import Callable, Iterable, Sequence

from minicpm_runtime.worker.job import Job
from minicpm_runtime.worker.page_cache import PageCache
from minicpm_runtime.worker.step import PAGE_TOKENS

CELLS_PER_SEQUENCE = 5  # one to go back to, three steps in flight, and the last at the end of a page
FIRST_CELLS = 16
REMEMBERED_CELLS = 64
TAIL_TOKENS = 8  # a template ends a prompt with a few tokens that it leaves out once the reply is history


def state_cache(cells: int, grow: Callable[[int], bool]) -> PageCache:
    return PageCache(cells, grow, FIRST_CELLS, REMEMBERED_CELLS)


def _page_start(position: int) -> int:
    return position - position % PAGE_TOKENS


class StateTrail:
    """A position's state is that after so many tokens. `key_at` names the tokens before a page's first position."""

    def __init__(self, cache: PageCache, job: Job, key_at: Callable[[int], bytes]) -> None:
        self._cache = cache
        self._key_at = key_at
        self._cells: dict[int, int] = {}  # by position
        # Where a later prompt is likely to part from this one: at the next turn, or at another question on its images.
        self._snapshots = {_page_start(len(job.prompt) - TAIL_TOKENS)}
        self._snapshots |= {_page_start(embedding.end) for embedding in job.embeddings[-1:]}

    def resume(self, position: int, keys: Sequence[bytes]) -> int:
        """Given the keys of the cached pages from `position` on, moves to the last snapshot: how many pages is that?"""
        if keys:  # two prompts part here, so a third may
            self._snapshots.add(position + len(keys) * PAGE_TOKENS)
        for pages in range(len(keys), 0, -1):
            for cell in self._cache.share([keys[pages - 1]]):
                self._cells[position + pages * PAGE_TOKENS] = cell
                return pages
        return 0

    def reserve(self, start: int, end: int, chooses: bool) -> bool:
        """Takes cells for a span. If its choice is retracted, its last token will be computed again."""
        needed = [end - 1, end] if chooses and end - 1 > start else [end]
        welcome = [at for at in (*self._snapshots, _page_start(end)) if start < at <= end]
        for position in dict.fromkeys([*needed, *welcome]):
            if (cell := self._cache.take()) is not None:
                self._cells[position] = cell
            elif position in needed:
                self.rewind(start)
                return False
        return True

    def cells(self, start: int) -> dict[int, int]:
        return {position: cell for position, cell in self._cells.items() if position >= start}

    def settle(self, certain: int) -> None:
        """Publishes snapshots, and frees what lies before `certain`, the earliest position it may have to go back to.

        A step's spans run side by side, so this must wait until the step that uses the cells is planned in full.
        """
        self._publish([at for at in self._snapshots if at <= certain])
        kept = self._last_page_end(certain)
        self._drop([position for position in self._cells if position < certain and position != kept])

    def rewind(self, position: int) -> None:
        self._drop([each for each in self._cells if each > position])

    def release(self, known: int) -> None:
        """Keeps for others what it can, as far as the tokens are `known`."""
        self.rewind(known)
        self._publish([*self._snapshots, self._last_page_end(known)])
        self._drop(sorted(self._cells))

    def _last_page_end(self, at_most: int) -> int:
        return max((at for at in self._cells if at <= at_most and at % PAGE_TOKENS == 0), default=0)

    def _publish(self, positions: Iterable[int]) -> None:
        for position in self._cells.keys() & positions:
            self._cache.publish(self._cells[position], self._key_at(position))

    def _drop(self, positions: Iterable[int]) -> None:
        self._cache.release([self._cells.pop(position) for position in positions])
