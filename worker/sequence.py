"""The scheduler's state for one job."""

import secrets
from collections import deque

from minicpm_runtime.worker.job import Job, Steer
from minicpm_runtime.worker.kv_cache import PageCache, PageHasher, Pool
from minicpm_runtime.worker.speculative import NgramProposer
from minicpm_runtime.worker.state_checkpoints import StateCheckpoints
from minicpm_runtime.worker.step import EMBEDDED, LAST_SAMPLED, PAGE_TOKENS, SLOTS, SamplingParams, Span, pages_for

COOLDOWN_TOKENS = 16  # without multi-step decode after a rollback, since one rollback is often followed by another
# Tokens without multi-step decode after a mask, since more steers are likely then. Under multi-step decode a steer
# discards about four extra steps, while the gain is 2.5%, so it pays only after 160 tokens with no steer.
MASK_COOLDOWN_TOKENS = 160


class Sequence:
    """A job's tokens, its page table, and how far the GPU has got with them.

    `num_computed_tokens` counts the positions that have been scheduled. It passes `len(tokens)` when steps run ahead
    of the host, each on a token that the GPU has sampled and the host has not yet seen.
    """

    def __init__(self, job: Job, context_window: int, pool: Pool, states: PageCache | None = None) -> None:
        self.job = job
        self.pool = pool
        self.tokens = list(job.prompt)
        for embedding in job.embeddings:
            self.tokens[embedding.position : embedding.end] = [EMBEDDED] * len(embedding.rows)
        self.pages: list[int] = []
        self.num_computed_tokens = 0
        self.slot = -1
        self.started = False
        self.epoch = 0  # counts rollbacks; the results of steps from an earlier epoch are dropped
        self.max_length, self.ending_at_max_length = job.length_limit(context_window)
        self._sampling = job.sampling
        self._seed = secrets.randbits(64) if job.sampling.seed is None else job.sampling.seed
        self._allowed = job.allowed
        self._keeps_mask = False
        self._mask_cooldown_end = 0 if job.allowed is None else len(self.tokens) + MASK_COOLDOWN_TOKENS
        self._hasher = PageHasher(job.embeddings)
        self._checkpoints = StateCheckpoints(states.main, job, self._hash_at) if states else None
        self._proposer = NgramProposer(self.tokens)
        self.draft_tokens: deque[int] = deque()  # in flight, and not yet verified
        self._draft_start = 0
        self._cooldown_end = 0
        self._num_cached_pages = 0
        self._num_uploaded_pages = 0
        self._penalty_counts_valid = False

    @property
    def num_uncomputed_tokens(self) -> int:
        """How many tokens could be scheduled now."""
        if self.num_computed_tokens < len(self.tokens):
            return len(self.tokens) - self.num_computed_tokens
        return int(not self._has_one_off_mask and self.num_computed_tokens + 1 < self.max_length)

    @property
    def max_extra_steps(self) -> int:
        """How many extra steps a multi-step decode could give this sequence."""
        is_steady = self.num_computed_tokens >= max(len(self.tokens), self._cooldown_end, self._mask_cooldown_end)
        return self.max_length - self.num_computed_tokens - 1 if is_steady and not self._checkpoints else 0

    @property
    def may_steer_soon(self) -> bool:
        """Whether the listener has set a mask lately. It then follows a grammar, and is likely to steer again."""
        return len(self.tokens) < self._mask_cooldown_end

    @property
    def may_draft_soon(self) -> bool:
        """Whether a draft is likely soon: there is an n-gram match, or the reply is new and may open with a copy."""
        is_young = len(self.tokens) < len(self.job.prompt) + COOLDOWN_TOKENS
        return is_young or self._proposer.has_match

    @property
    def num_missing_pages(self) -> int:
        return max(0, pages_for(len(self.tokens)) - len(self.pages))

    def draft_acceptance(self) -> list[float]:
        """Returns, for each draft token that could be proposed now, the probability that it is accepted."""
        pending = self._num_pending_tokens
        if pending < 0 or self._has_one_off_mask:
            return []
        # The draft follows one token, and one more is sampled after it.
        max_tokens = min(SLOTS - 1, self.max_length - self.num_computed_tokens - 2)
        return self._proposer.acceptance_probabilities(pending, max_tokens)

    def match_prefix(self) -> None:
        """Skips the pages that the prefix cache has. The last token is always computed, for its logits."""
        if self.num_computed_tokens != len(self.pages) * PAGE_TOKENS:
            return
        hashes = self._hasher.hashes(self.tokens, len(self.pages), (len(self.tokens) - 1) // PAGE_TOKENS)
        if self._checkpoints:
            cached = hashes[: len(self.pool.cache.cached_prefix(hashes))]
            hashes = hashes[: self._checkpoints.restore(self.num_computed_tokens, cached)]
        if matched := self.pool.match_prefix(hashes):
            self.pages += matched
            self._num_cached_pages = len(self.pages)
            self.num_computed_tokens = len(self.pages) * PAGE_TOKENS

    def allocate(self, count: int, num_draft_tokens: int = 0) -> bool:
        """Allocates pages and state slots for `count` more tokens and a draft. On success, `next_span` must follow."""
        end = self.num_computed_tokens + count + num_draft_tokens
        while len(self.pages) < pages_for(end):
            if (page := self.pool.allocate()) is None:
                return False
            self.pages.append(page)
        samples = 1 + num_draft_tokens if end >= len(self.tokens) else 0
        return not self._checkpoints or self._checkpoints.allocate(self.num_computed_tokens, end, samples)

    def next_span(self, count: int, num_draft_tokens: int = 0) -> Span:
        """Returns the span of the next `count` tokens and a draft, and counts them as computed."""
        tokens = self.tokens[self.num_computed_tokens : self.num_computed_tokens + count] or [LAST_SAMPLED]
        if num_draft_tokens:
            draft = self._proposer.propose(self._num_pending_tokens, num_draft_tokens)
            # An embedding has no tokens to copy. Any id will do in their place, since it is verified.
            self.draft_tokens += (0 if token == EMBEDDED else token for token in draft)
            self._draft_start = self.num_computed_tokens + 1
            tokens += self.draft_tokens
        span = Span(
            self.slot,
            self.num_computed_tokens,
            tokens,
            self.pages,
            self._num_uploaded_pages,
            num_draft_tokens=num_draft_tokens,
        )
        if self.num_computed_tokens < len(self.job.prompt):
            ahead = (each for each in self.job.embeddings if each.end > span.position)
            span.embeddings = [each for each in ahead if each.position < span.end]
        if self._checkpoints:
            span.state_slots = self._checkpoints.slots_from(self.num_computed_tokens)
        self.num_computed_tokens = span.end
        self._num_uploaded_pages = len(self.pages)
        if self.num_computed_tokens >= len(self.tokens):
            output_tokens = None if self._penalty_counts_valid else self.tokens[len(self.job.prompt) :]
            span.sampling_params = SamplingParams(
                self._sampling, self._seed, self._allowed, self.job.top_logprobs, output_tokens
            )
            self._penalty_counts_valid = True
        return span

    def cache_full_pages(self) -> None:
        """Adds full pages to the prefix cache as soon as they are scheduled, which is safe as steps run in order."""
        full = min(self.num_computed_tokens, len(self.tokens)) // PAGE_TOKENS
        for page_hash in self._hasher.hashes(self.tokens, self._num_cached_pages, full):
            self.pool.cache.cache_full_page(self.pages[self._num_cached_pages], page_hash)
            self._num_cached_pages += 1

    def prune_checkpoints(self) -> None:
        """Frees the state checkpoints that no rollback can return to. Call it between steps."""
        if self._checkpoints:
            self._checkpoints.prune(min(self.num_computed_tokens, len(self.tokens) - 1))

    def append(self, token: int) -> None:
        """Adds a sampled token, and rolls back the rest of the draft if the token rejects it."""
        self.tokens.append(token)
        if not self._keeps_mask:
            self._allowed = None
        if self.draft_tokens and len(self.tokens) > self._draft_start and self.draft_tokens.popleft() != token:
            self._roll_back(len(self.tokens) - 1)

    def steer(self, steer: Steer) -> None:
        """Applies the listener's answer to the token just appended."""
        if steer.retract:
            self.tokens.pop()
        if steer.forced or steer.sampling or self.num_computed_tokens >= len(self.tokens):
            self._penalty_counts_valid = False
        self._roll_back(len(self.tokens) - 1)
        self.tokens += steer.forced
        self._allowed, self._keeps_mask = steer.allowed, steer.keep_mask
        if steer.allowed is not None:
            self._mask_cooldown_end = len(self.tokens) + MASK_COOLDOWN_TOKENS
        self._sampling = steer.sampling or self._sampling

    def free(self) -> None:
        """Frees the pages and drops what is in flight. The sequence can be computed again from its tokens."""
        self.cache_full_pages()
        self.pool.cache.free(self.pages)
        if self._checkpoints:
            self._checkpoints.free(min(self.num_computed_tokens, len(self.tokens)))
        self.pages = []
        self._roll_back(0)
        self._num_cached_pages = self._num_uploaded_pages = 0
        self._penalty_counts_valid = False

    @property
    def _has_one_off_mask(self) -> bool:
        """Whether the next token has a mask of its own. Nothing runs ahead of it, as the one after may need another."""
        return self._allowed is not None and not self._keeps_mask

    @property
    def _num_pending_tokens(self) -> int:
        """How many tokens the host has yet to see, up to the next one that is scheduled."""
        return self.num_computed_tokens + 1 - len(self.tokens)

    def _roll_back(self, position: int) -> None:
        """Discards everything that was scheduled from `position` on."""
        self.epoch += 1
        self.num_computed_tokens = position
        self._cooldown_end = position + COOLDOWN_TOKENS
        self.draft_tokens.clear()
        if self._checkpoints:
            self._checkpoints.rewind(position)

    def _hash_at(self, position: int) -> bytes:
        return self._hasher.hashes(self.tokens, position // PAGE_TOKENS - 1, position // PAGE_TOKENS)[0]
