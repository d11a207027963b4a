"""Decides what each step computes, and tells the listeners what came of it. Touches no GPU, socket or clock."""

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice, product
from typing import NamedTuple

from minicpm_runtime.core.errors import DeviceError, MiniCPMError, OverloadedError
from minicpm_runtime.worker.drafts import share_out
from minicpm_runtime.worker.job import Ending, Job
from minicpm_runtime.worker.page_cache import PageCache
from minicpm_runtime.worker.sequence import Sequence
from minicpm_runtime.worker.state_trail import CELLS_PER_SEQUENCE
from minicpm_runtime.worker.step import SLOTS, Outcome, Step, pages_for

MAX_WAITING = 512
SHORT_SPAN = 4  # so few tokens ride along with the decoding sequences
DECODE_STEPS_PER_CHUNK = 4

StepSeconds = Callable[[int, int, int], float]  # given the sequences, their positions in all, and the step's tokens


class Launched(NamedTuple):
    sequence: Sequence
    epoch: int
    end: int
    choices: int


class Scheduler:
    def __init__(
        self, cache: PageCache, window: int, states: PageCache | None = None, step_seconds: StepSeconds | None = None
    ) -> None:
        """`states` is for a recurrent model. Without `step_seconds` nothing is drafted."""
        self._step_seconds = step_seconds
        self._cache = cache
        self._states = states
        self._window = window
        self._sequences: dict[Job, Sequence] = {}
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []  # oldest first
        self._slots = list(reversed(range(SLOTS)))
        self._in_flight: deque[list[Launched]] = deque()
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
        self._sequences[job] = Sequence(job, self._window, self._states)
        self._waiting.append(self._sequences[job])

    def cancel(self, job: Job) -> None:
        if sequence := self._sequences.get(job):
            self._end(sequence, "cancelled")

    def fail_all(self, error: MiniCPMError) -> None:
        for sequence in list(self._sequences.values()):
            self._fail(sequence, error)
        self._cache.forget()
        if self._states:
            self._states.forget()

    def plan(self, chunk_tokens: Callable[[int], int], burst_steps: Callable[[int, int], int]) -> Step | None:
        """The next step: a token for each decoding sequence, or else a chunk of prompt.

        `chunk_tokens` says how many tokens a chunk may have at a given position, and `burst_steps` how many
        decoding steps may go at once, given the sequences and their positions in all.
        """
        if any(sequence.unverified for sequence in self._running):
            return None  # where a draft ends decides the next step, and the others would leave its sequence behind
        for sequence in self._running:
            sequence.settle()
        self._admit()
        decoding = [sequence for sequence in self._running if 0 < sequence.unread <= SHORT_SPAN]
        reading = [sequence for sequence in self._running if sequence.unread > SHORT_SPAN]
        step, launched = Step(), list[Launched]()
        if decoding and (self._decode_steps_owed or not reading):
            self._decode_steps_owed = max(0, self._decode_steps_owed - 1)
            for sequence, drafted in zip(decoding, self._draft_sizes(decoding), strict=True):
                self._add(step, launched, sequence, SHORT_SPAN, drafted)
            if step.tokens == len(step.spans) == len(self._running) > 0 and not self._waiting:
                positions = sum(span.position for span in step.spans)
                self._add_sequels(step, launched, burst_steps(len(step.spans), positions) - 1)
        elif reading:
            # The shortest goes first, so that a small request never waits for a long prompt.
            for sequence in sorted(reading, key=lambda sequence: sequence.unread):
                sequence.reuse_prefix(self._cache)
                if (room := chunk_tokens(sequence.computed) - step.tokens) > 0:
                    self._add(step, launched, sequence, room)
            unfinished = any(sequence.unread > SHORT_SPAN for sequence in self._running)
            self._decode_steps_owed = DECODE_STEPS_PER_CHUNK if unfinished else 1
        if not launched:
            return None
        self._in_flight.append(launched)
        return step

    def deliver(self, outcomes: Iterable[Outcome]) -> None:
        """Takes the outcomes of the oldest step in flight."""
        remaining = iter(outcomes)
        for sequence, epoch, end, choices in self._in_flight.popleft():
            if sequence.epoch == epoch and end <= len(sequence.job.prompt):
                sequence.job.listener.on_prefill(end, len(sequence.job.prompt))
            for outcome in islice(remaining, choices):
                if sequence.epoch == epoch:
                    self._accept(sequence, outcome)

    def _accept(self, sequence: Sequence, outcome: Outcome) -> None:
        if outcome.fault:
            self._fail(sequence, DeviceError(outcome.fault))
            return
        sequence.append(outcome.token)
        steer = sequence.job.listener.on_token(outcome.token, outcome.logprobs)
        if sequence.job not in self._sequences:
            return  # the listener cancelled it
        if steer and steer.stop:
            self._end(sequence, "stopped")
            return
        if steer:
            sequence.steer(steer)
        if len(sequence.tokens) >= sequence.limit:
            self._end(sequence, sequence.ending_at_limit)

    def _admit(self) -> None:
        most = self._states.limit // CELLS_PER_SEQUENCE if self._states else SLOTS
        while self._waiting and self._slots and len(self._running) < max(most, 1):
            sequence = self._waiting[0]
            sequence.reuse_prefix(self._cache)
            rivals = self._rivals(sequence)
            if sum(each.missing_pages for each in (*rivals, sequence)) <= self._cache.room(sequence.job.transient):
                sequence.slot = self._slots.pop()
                self._running.append(self._waiting.popleft())
            elif rivals:
                sequence.release(self._cache)
                return
            else:
                self._fail(sequence, _out_of_cache(sequence.job))

    def _rivals(self, sequence: Sequence) -> list[Sequence]:
        """The running sequences that it may wait for or displace, oldest first."""
        return [each for each in self._running if each.job.transient or not sequence.job.transient]

    def _draft_sizes(self, decoding: list[Sequence]) -> list[int]:
        """Guesses take neither time from a prompt that is being read, nor pages from another sequence."""
        transient = any(sequence.job.transient for sequence in decoding)
        crowded = self._cache.room(transient) < pages_for(SLOTS) * len(decoding)
        if self._step_seconds and not crowded and all(each.unread <= 1 for each in self._running):
            chances = [sequence.draft_chances() for sequence in decoding]
            if any(chances):
                positions = sum(sequence.computed for sequence in decoding)
                return share_out(chances, partial(self._step_seconds, len(decoding), positions))
        return [0] * len(decoding)

    def _add(self, step: Step, launched: list[Launched], sequence: Sequence, most: int, drafted: int = 0) -> None:
        count = min(sequence.unread, most)
        if sequence not in self._running or not self._reserve(sequence, count + drafted, launched):
            return
        if not sequence.started:
            sequence.started = True
            sequence.job.listener.on_start(sequence.computed)
        span = sequence.advance(count, drafted)
        sequence.publish(self._cache)
        step.spans.append(span)
        launched.append(Launched(sequence, sequence.epoch, span.end, len(span.chosen_positions)))

    def _add_sequels(self, step: Step, launched: list[Launched], count: int) -> None:
        """All or none, so that the GPU's plans repeat. The pages come first, since no sequel can do without one."""
        if self._step_seconds and any(each.may_draft_soon for each in self._running):
            return
        if count and all(each.steps_ahead >= count and each.reserve(self._cache, count) for each in self._running):
            step.sequels = [Step() for _ in range(count)]
            for sequel, sequence in product(step.sequels, self._running):
                self._add(sequel, launched, sequence, 1)

    def _reserve(self, sequence: Sequence, count: int, launched: list[Launched]) -> bool:
        """When the cache is full, younger sequences go back to the queue to make room."""
        while not sequence.reserve(self._cache, count):
            *older, youngest = self._rivals(sequence)
            if not older:
                self._fail(sequence, _out_of_cache(sequence.job))
                return False
            if youngest is sequence or any(each.sequence is youngest for each in launched):
                return False
            self._leave(youngest)
            self._waiting.appendleft(youngest)
        return True

    def _leave(self, sequence: Sequence) -> None:
        sequence.release(self._cache)
        if sequence in self._running:
            self._running.remove(sequence)
            self._slots.append(sequence.slot)
        else:
            self._waiting.remove(sequence)

    def _end(self, sequence: Sequence, ending: Ending) -> None:
        self._leave(self._sequences.pop(sequence.job))
        sequence.job.listener.on_end(ending)

    def _fail(self, sequence: Sequence, error: MiniCPMError) -> None:
        self._leave(self._sequences.pop(sequence.job))
        sequence.job.listener.on_error(error)


def _out_of_cache(job: Job) -> MiniCPMError:
    if job.transient:
        return OverloadedError("Conversations fill the model's cache, and this request may evict none of them.")
    return DeviceError(
        "The GPU has no memory left for a conversation this long. Close other programs that use it, or shorten it."
    )
