"""One job's progress through the model."""

import secrets
from collections import deque

from minicpm_runtime.worker.drafts import Drafter
from minicpm_runtime.worker.job import Ending, Job, Steer
from minicpm_runtime.worker.page_cache import PageCache, PageKeys
from minicpm_runtime.worker.state_trail import StateTrail
from minicpm_runtime.worker.step import (
    EMBEDDED,
    LAST_SAMPLED,
    PAGE_TOKENS,
    SLOTS,
    Choice,
    Span,
    is_penalised,
    pages_for,
)

CALM_TOKENS = 16  # a steer or a wrong guess is often followed by another, which a burst would delay


class Sequence:
    """`computed` counts the positions sent to the GPU. It passes `len(tokens)` when steps run ahead."""

    def __init__(self, job: Job, window: int, states: PageCache | None = None) -> None:
        self.job = job
        self.tokens = list(job.prompt)
        for embedding in job.embeddings:
            self.tokens[embedding.position : embedding.end] = [EMBEDDED] * len(embedding.rows)
        self.pages: list[int] = []
        self.computed = 0
        self.slot = -1
        self.started = False
        self.epoch = 0  # outcomes launched in an earlier one are dropped
        wanted = window + 1 if job.max_tokens is None else len(self.tokens) + job.max_tokens
        self.limit = min(wanted, window)
        self.ending_at_limit: Ending = "max_tokens" if wanted <= window else "context"
        self._sampling = job.sampling
        self._seed = secrets.randbits(64) if job.sampling.seed is None else job.sampling.seed
        self._allowed = job.allowed
        self._keys = PageKeys(job.embeddings)
        self._trail = StateTrail(states, job, self._key_at) if states else None
        # A recurrent state cannot go back to a wrong guess, and an embedding's rows are no tokens to copy.
        self._drafter = None if states or job.embeddings else Drafter(self.tokens)
        self.unverified: deque[int] = deque()  # the guesses in flight
        self._first_guess = 0
        self._calm_from = 0
        self._published = 0
        self._known_pages = 0
        self._counts_known = False

    @property
    def unread(self) -> int:
        """How many tokens could go to the GPU now."""
        if self.computed < len(self.tokens):
            return len(self.tokens) - self.computed
        # After a masked token the listener will most likely steer again, so running ahead would be wasted.
        return int(self._allowed is None and self.computed + 1 < self.limit)

    @property
    def steps_ahead(self) -> int:
        """How many steps could follow in a burst, each on the token that the one before it chooses."""
        is_calm = self.computed >= max(len(self.tokens), self._calm_from) and self._allowed is None
        return self.limit - self.computed - 1 if is_calm and not self._trail else 0

    @property
    def may_draft_soon(self) -> bool:
        """Replies often open with a copy."""
        is_young = len(self.tokens) < len(self.job.prompt) + CALM_TOKENS
        return self._drafter is not None and (is_young or self._drafter.has_match)

    @property
    def missing_pages(self) -> int:
        return max(0, pages_for(len(self.tokens)) - len(self.pages))

    def draft_chances(self) -> list[float]:
        """For each guess that could follow the next token to the GPU, the chance that it would be kept."""
        # The GPU holds one mask and one count of the reply's tokens for a sequence, not one for each guess.
        if not self._drafter or self._unknown < 0 or self._allowed is not None or is_penalised(self._sampling):
            return []
        return self._drafter.chances(self._unknown, min(SLOTS - 1, self.limit - self.computed - 2))

    def reuse_prefix(self, cache: PageCache) -> None:
        """Skips pages that are cached. The last token is always computed, for its logits."""
        if self.computed != len(self.pages) * PAGE_TOKENS:
            return
        keys = self._keys.between(self.tokens, len(self.pages), (len(self.tokens) - 1) // PAGE_TOKENS)
        if self._trail:
            keys = keys[: self._trail.resume(self.computed, cache.present(keys))]
        if shared := cache.share(keys, self.job.transient):
            self.pages += shared
            self._published = len(self.pages)
            self.computed = len(self.pages) * PAGE_TOKENS

    def reserve(self, cache: PageCache, count: int) -> bool:
        """Takes what the next `count` tokens need. If it succeeds, `advance` must follow."""
        end = self.computed + count
        while len(self.pages) < pages_for(end):
            if (page := cache.take(self.job.transient)) is None:
                return False
            self.pages.append(page)
        return not self._trail or self._trail.reserve(self.computed, end, end >= len(self.tokens))

    def advance(self, count: int, drafted: int = 0) -> Span:
        tokens = self.tokens[self.computed : self.computed + count] or [LAST_SAMPLED]
        if drafted and self._drafter:
            self.unverified += self._drafter.guesses(self._unknown, drafted)
            self._first_guess = self.computed + 1
            tokens += self.unverified
        span = Span(self.slot, self.computed, tokens, self.pages, self._known_pages, drafted=drafted)
        if self.computed < len(self.job.prompt):
            ahead = (each for each in self.job.embeddings if each.end > span.position)
            span.embeddings = [each for each in ahead if each.position < span.end]
        if self._trail:
            span.cells = self._trail.cells(self.computed)
        self.computed = span.end
        self._known_pages = len(self.pages)
        if self.computed >= len(self.tokens):
            reply = None if self._counts_known else self.tokens[len(self.job.prompt) :]
            span.choice = Choice(self._sampling, self._seed, self._allowed, self.job.top_logprobs, reply)
            self._counts_known = True
        return span

    def publish(self, cache: PageCache) -> None:
        """The GPU works in order, so a page can be shared as soon as the step that fills it is planned."""
        full = min(self.computed, len(self.tokens)) // PAGE_TOKENS
        for key in self._keys.between(self.tokens, self._published, full):
            cache.publish(self.pages[self._published], key)
            self._published += 1

    def settle(self) -> None:
        """Between steps, lets go of the states that no steer can return to."""
        if self._trail:
            self._trail.settle(min(self.computed, len(self.tokens) - 1))

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self._allowed = None
        if self.unverified and len(self.tokens) > self._first_guess and self.unverified.popleft() != token:
            self._go_back(len(self.tokens) - 1)

    def steer(self, steer: Steer) -> None:
        """Follows the listener's answer to the token just appended."""
        if steer.retract:
            self.tokens.pop()
        if steer.forced or steer.sampling or self.computed >= len(self.tokens):
            self._counts_known = False
        self._go_back(len(self.tokens) - 1)
        if self._trail:
            self._trail.rewind(self.computed)
        self.tokens += steer.forced
        self._allowed = steer.allowed
        self._sampling = steer.sampling or self._sampling

    def release(self, cache: PageCache) -> None:
        """Gives up the pages, and whatever is in flight. The sequence can start again from its tokens."""
        self.publish(cache)
        cache.release(self.pages)
        if self._trail:
            self._trail.release(min(self.computed, len(self.tokens)))
        self.pages = []
        self._go_back(0)
        self._published = self._known_pages = 0
        self._counts_known = False

    @property
    def _unknown(self) -> int:
        """How many tokens the host has yet to see, up to the next that goes to the GPU."""
        return self.computed + 1 - len(self.tokens)

    def _go_back(self, position: int) -> None:
        self.epoch += 1
        self.computed = position
        self._calm_from = position + CALM_TOKENS
        self.unverified.clear()

    def _key_at(self, position: int) -> bytes:
        return self._keys.between(self.tokens, position // PAGE_TOKENS - 1, position // PAGE_TOKENS)[0]
