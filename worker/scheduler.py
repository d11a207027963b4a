"""Continuous batching: decides what each step computes, and reports its results. Touches no GPU, socket or clock."""

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice, product
from operator import attrgetter
from typing import NamedTuple

from minicpm_runtime.core.errors import DeviceError, MiniCPMError, OverloadedError
from minicpm_runtime.worker.job import Ending, Job
from minicpm_runtime.worker.kv_cache import PageCache
from minicpm_runtime.worker.sequence import Sequence
from minicpm_runtime.worker.speculative import allocate_draft_budget
from minicpm_runtime.worker.state_checkpoints import STATE_SLOTS_PER_SEQUENCE, max_draft_tokens
from minicpm_runtime.worker.step import SLOTS, SampledToken, Step, pages_for

MAX_WAITING = 512
MAX_DECODE_TOKENS = 4  # up to this many forced tokens, or the tail of a prompt, still join the decode batch
MAX_STEERED_STEPS_IN_FLIGHT = 2  # just enough to keep the GPU busy, since a steer discards all but the first
DECODE_STEPS_PER_CHUNK = 4  # between two chunks of a long prefill

StepSeconds = Callable[[int, int, int], float]  # given the sequences, the sum of their positions, and the step's tokens


class ScheduledSpan(NamedTuple):
    """What the scheduler remembers of a span until its results arrive."""

    sequence: Sequence
    epoch: int
    end: int
    num_samples: int


class Scheduler:
    """Batches jobs into steps, several of which may be in flight before the first one's tokens are known.

    `states` is the cache of a recurrent model's state slots. Without `step_seconds` there is no speculative decoding.
    """

    def __init__(
        self,
        cache: PageCache,
        context_window: int,
        states: PageCache | None = None,
        step_seconds: StepSeconds | None = None,
    ) -> None:
        self._step_seconds = step_seconds
        self._cache = cache
        self._states = states
        self._context_window = context_window
        self._sequences: dict[Job, Sequence] = {}
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []  # oldest first
        self._free_slots = list(reversed(range(SLOTS)))
        self._in_flight: deque[list[ScheduledSpan]] = deque()
        self._decode_steps_owed = 0

    @property
    def busy(self) -> bool:
        return bool(self._sequences or self._in_flight)

    @property
    def steps_in_flight(self) -> int:
        return len(self._in_flight)

    def submit(self, job: Job) -> None:
        if len(self._waiting) >= MAX_WAITING:
            raise OverloadedError(f"{MAX_WAITING} requests are already waiting for the model. Try again shortly.")
        self._sequences[job] = Sequence(job, self._context_window, self._cache.pool_for(job), self._states)
        self._waiting.append(self._sequences[job])

    def cancel(self, job: Job) -> None:
        if sequence := self._sequences.get(job):
            self._finish(sequence, "cancelled")

    def fail_all(self, error: MiniCPMError) -> None:
        for sequence in list(self._sequences.values()):
            self._fail(sequence, error)
        self._cache.reset_prefix_cache()
        if self._states:
            self._states.reset_prefix_cache()

    def schedule(self, chunk_tokens: Callable[[int], int], multi_steps: Callable[[int, int], int]) -> Step | None:
        """Returns the next step, which is a decode batch or a chunk of prefill, or None if nothing can run now.

        `chunk_tokens` gives the size of a prefill chunk at a position. `multi_steps` gives how many decode steps may
        be submitted at once, from the number of sequences and the sum of their positions.
        """
        if any(sequence.draft_tokens for sequence in self._running):
            # That sequence must wait for its draft to be verified. The others wait too, to stay in one batch with it.
            return None
        for sequence in self._running:
            sequence.prune_checkpoints()
        self._admit()
        decoding = [each for each in self._running if 0 < each.num_uncomputed_tokens <= MAX_DECODE_TOKENS]
        prefilling = [each for each in self._running if each.num_uncomputed_tokens > MAX_DECODE_TOKENS]
        all_may_steer = not prefilling and all(each.may_steer_soon for each in self._running)
        if all_may_steer and self.steps_in_flight >= MAX_STEERED_STEPS_IN_FLIGHT:
            return None
        step, scheduled = Step(), list[ScheduledSpan]()
        if decoding and (self._decode_steps_owed or not prefilling):
            self._schedule_decode(step, scheduled, decoding, multi_steps)
        elif prefilling:
            self._schedule_prefill(step, scheduled, prefilling, chunk_tokens)
        if not scheduled:
            return None
        self._in_flight.append(scheduled)
        return step

    def update_from_output(self, samples: Iterable[SampledToken]) -> None:
        """Applies the sampled tokens of the oldest step in flight, and reports them to the listeners."""
        remaining = iter(samples)
        for sequence, epoch, end, num_samples in self._in_flight.popleft():
            if sequence.epoch == epoch and end <= len(sequence.job.prompt):
                sequence.job.listener.on_prefill(end, len(sequence.job.prompt))
            for sample in islice(remaining, num_samples):
                if sequence.epoch == epoch:
                    self._accept(sequence, sample)

    def _accept(self, sequence: Sequence, sample: SampledToken) -> None:
        if sample.error:
            self._fail(sequence, DeviceError(sample.error))
            return
        sequence.append(sample.token)
        steer = sequence.job.listener.on_token(sample.token, sample.logprobs)
        if sequence.job not in self._sequences:
            return  # the listener cancelled it
        if steer and steer.stop:
            self._finish(sequence, "stopped")
            return
        if steer:
            sequence.steer(steer)
        if len(sequence.tokens) >= sequence.max_length:
            self._finish(sequence, sequence.ending_at_max_length)

    def _admit(self) -> None:
        """Starts waiting sequences, in order, while the cache has room for them and for all that are running."""
        max_running = self._states.limit // STATE_SLOTS_PER_SEQUENCE if self._states else SLOTS
        while self._waiting and self._free_slots and len(self._running) < max(max_running, 1):
            sequence = self._waiting[0]
            sequence.match_prefix()
            competitors = self._competitors(sequence)
            if sum(each.num_missing_pages for each in (*competitors, sequence)) <= sequence.pool.num_available_pages():
                sequence.slot = self._free_slots.pop()
                self._running.append(self._waiting.popleft())
            elif competitors:
                sequence.free()
                return
            else:
                self._fail(sequence, sequence.pool.exhausted_error())

    def _competitors(self, sequence: Sequence) -> list[Sequence]:
        """Returns the running sequences that this one may wait for or preempt, oldest first."""
        return [each for each in self._running if each.pool.priority <= sequence.pool.priority]

    def _schedule_decode(
        self,
        step: Step,
        scheduled: list[ScheduledSpan],
        decoding: list[Sequence],
        multi_steps: Callable[[int, int], int],
    ) -> None:
        self._decode_steps_owed = max(0, self._decode_steps_owed - 1)
        for sequence, num_draft_tokens in zip(decoding, self._draft_sizes(decoding), strict=True):
            self._add_span(step, scheduled, sequence, MAX_DECODE_TOKENS, num_draft_tokens)
        one_token_each = step.num_tokens == len(step.spans) == len(self._running) > 0
        if one_token_each and not self._waiting:
            positions = sum(span.position for span in step.spans)
            self._add_extra_steps(step, scheduled, multi_steps(len(step.spans), positions) - 1)

    def _schedule_prefill(
        self, step: Step, scheduled: list[ScheduledSpan], prefilling: list[Sequence], chunk_tokens: Callable[[int], int]
    ) -> None:
        # The shortest goes first, so that a small request never waits for a long prompt.
        for sequence in sorted(prefilling, key=attrgetter("num_uncomputed_tokens")):
            sequence.match_prefix()
            if (token_budget := chunk_tokens(sequence.num_computed_tokens) - step.num_tokens) > 0:
                self._add_span(step, scheduled, sequence, token_budget)
        unfinished = any(each.num_uncomputed_tokens > MAX_DECODE_TOKENS for each in self._running)
        self._decode_steps_owed = DECODE_STEPS_PER_CHUNK if unfinished else 1

    def _draft_sizes(self, decoding: list[Sequence]) -> list[int]:
        """Returns how many draft tokens each sequence gets: none during a prefill, or when pages are scarce."""
        lowest_pool = min(decoding, key=attrgetter("pool.priority")).pool
        draft_pages = pages_for(SLOTS)  # a submission samples at most SLOTS tokens, so no draft is longer
        crowded = lowest_pool.num_available_pages() < draft_pages * len(decoding)
        if self._step_seconds and not crowded and all(each.num_uncomputed_tokens <= 1 for each in self._running):
            probabilities = [sequence.draft_acceptance() for sequence in decoding]
            if any(probabilities):
                positions = sum(sequence.num_computed_tokens for sequence in decoding)
                seconds = partial(self._step_seconds, len(decoding), positions)
                max_tokens = max_draft_tokens(self._states, len(self._running)) if self._states else SLOTS
                return allocate_draft_budget(probabilities, seconds, max_tokens)
        return [0] * len(decoding)

    def _add_span(
        self, step: Step, scheduled: list[ScheduledSpan], sequence: Sequence, max_tokens: int, num_draft_tokens: int = 0
    ) -> None:
        """Adds the sequence's next tokens to the step, unless it was just preempted or can get no pages."""
        count = min(sequence.num_uncomputed_tokens, max_tokens)
        if sequence not in self._running:
            return
        if num_draft_tokens and not sequence.allocate(count, num_draft_tokens):
            num_draft_tokens = 0  # a draft is not worth a preemption
        if not num_draft_tokens and not self._allocate(sequence, count, scheduled):
            return
        if not sequence.started:
            sequence.started = True
            sequence.job.listener.on_start(sequence.num_computed_tokens)
        span = sequence.next_span(count, num_draft_tokens)
        sequence.cache_full_pages()
        step.spans.append(span)
        scheduled.append(ScheduledSpan(sequence, sequence.epoch, span.end, len(span.sample_positions)))

    def _add_extra_steps(self, step: Step, scheduled: list[ScheduledSpan], count: int) -> None:
        """Adds `count` more decode steps for every running sequence, or none, so that the GPU's commands repeat.

        Reserves KV pages for all of the steps first, since a multi-step decode cannot be cut short.
        """
        if self._step_seconds and any(each.may_draft_soon for each in self._running):
            return
        if count and all(each.max_extra_steps >= count and each.allocate(count) for each in self._running):
            step.extra_steps = [Step() for _ in range(count)]
            for extra_step, sequence in product(step.extra_steps, self._running):
                self._add_span(extra_step, scheduled, sequence, 1)

    def _allocate(self, sequence: Sequence, count: int, scheduled: list[ScheduledSpan]) -> bool:
        """Allocates pages for `count` more tokens, preempting younger sequences if the cache is full."""
        while not sequence.allocate(count):
            *older, youngest = self._competitors(sequence)
            if not older:
                self._fail(sequence, sequence.pool.exhausted_error())
                return False
            if youngest is sequence or any(each.sequence is youngest for each in scheduled):
                return False
            self._preempt(youngest)
        return True

    def _preempt(self, sequence: Sequence) -> None:
        """Sends a running sequence back to the front of the queue, to be recomputed later."""
        self._remove(sequence)
        self._waiting.appendleft(sequence)

    def _remove(self, sequence: Sequence) -> None:
        sequence.free()
        if sequence in self._running:
            self._running.remove(sequence)
            self._free_slots.append(sequence.slot)
        else:
            self._waiting.remove(sequence)

    def _finish(self, sequence: Sequence, ending: Ending) -> None:
        self._remove(self._sequences.pop(sequence.job))
        sequence.job.listener.on_end(ending)

    def _fail(self, sequence: Sequence, error: MiniCPMError) -> None:
        self._remove(self._sequences.pop(sequence.job))
        sequence.job.listener.on_error(error)
