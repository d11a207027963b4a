"""The scheduler and the page cache, on a model in plain Python that reads its context through the pages it is given.

As a recurrent model it also keeps the context in the state slots it is given, and the two must agree.
"""

import random
import zlib
from collections import deque

import numpy as np
import pytest

from minicpm_runtime.core.conversation import Sampling
from minicpm_runtime.core.errors import DeviceError, OverloadedError
from minicpm_runtime.worker.job import Job, PromptEmbedding, Steer
from minicpm_runtime.worker.kv_cache import PageCache
from minicpm_runtime.worker.scheduler import DECODE_STEPS_PER_CHUNK, MAX_WAITING, Scheduler
from minicpm_runtime.worker.state_checkpoints import state_cache
from minicpm_runtime.worker.step import EMBEDDED, LAST_SAMPLED, SLOTS, SampledToken
from support.engines import Recorder

MASK = np.array([0b10], np.uint32)


def next_token(context, masked=False):
    """Mostly a copy of what came a little earlier, so that drafts are made, and some of them are wrong."""
    digest = zlib.crc32(bytes(context))
    return 1 if masked else context[-9] if len(context) > 9 and digest % 11 else digest % 200


def cheap_drafts(sequences, positions, tokens):
    return 1 + tokens / 50


class Machine:
    """Any page that is lost, shared too early or overwritten changes the tokens that follow."""

    def __init__(
        self,
        pages=4096,
        window=100_000,
        chunk=40,
        depth=3,
        grows_to=None,
        state_slots=0,
        states_grow_to=None,
        reserve=0,
        drafts=None,
        multi_steps=1,
    ):
        self.cache = PageCache(pages, lambda capacity: capacity <= (grows_to or pages), 256, reserve=reserve)
        self.states = (
            state_cache(state_slots, lambda capacity: capacity <= (states_grow_to or state_slots))
            if state_slots
            else None
        )
        self.scheduler = Scheduler(self.cache, window, self.states, drafts)
        self.chunk, self.multi_steps, self.depth = chunk, multi_steps, depth if multi_steps == 1 else min(depth, 2)
        self.kv, self.tables, self.last_sampled, self.remembered = {}, {}, {}, {}
        self.samples = deque()
        self.computed = self.drafted = self.steps = self.extra_steps = 0

    def submit(self, prompt, max_tokens, steer=lambda reply: None, images=(), **job):
        """An image is a range of the prompt, which the scheduler sees only as zeros and an embedding."""
        shown, embeddings = list(prompt), []
        for start, end in images:
            shown[start:end] = [0] * (end - start)
            embeddings.append(PromptEmbedding(start, bytes(prompt[start:end]), np.array(prompt[start:end])))
        job = Job(shown, Recorder(steer), max_tokens=max_tokens, embeddings=embeddings, **job)
        self.scheduler.submit(job)
        return job

    def step(self):
        has_room = len(self.samples) < self.depth
        if has_room and (step := self.scheduler.schedule(lambda _: self.chunk, lambda *_: self.multi_steps)):
            self.extra_steps += len(step.extra_steps)
            self.samples.append([sample for each in (step, *step.extra_steps) for sample in self.compute(each)])
        elif self.samples:
            self.scheduler.update_from_output(self.samples.popleft())
        assert sum(self.cache.counts()) == self.cache.capacity

    def compute(self, step):
        self.computed += step.num_tokens
        self.drafted += sum(span.num_draft_tokens for span in step.spans)
        self.steps += 1
        assert len(step.samples) <= SLOTS
        for span in step.spans:
            table = self.tables[span.slot] = self.tables.get(span.slot, [])[: span.num_uploaded_pages]
            table += span.pages[span.num_uploaded_pages :]
            tokens = [self.token_at(span, position) for position in range(span.position, span.end)]
            for position, token in enumerate(tokens, span.position):
                self.kv[table[position // 16], position % 16] = token
            if self.states:
                self.recur(span, tokens)
        state_slots = [
            (slot, position > span.position) for span in step.spans for position, slot in span.state_slots.items()
        ]
        assert all([slot for slot, _ in state_slots].count(each) == 1 for each, written in state_slots if written), (
            "a race"
        )
        samples = []
        for span, end in [(each, end) for each in step.spans for end in each.sample_positions]:
            context = [self.kv[self.tables[span.slot][at // 16], at % 16] for at in range(end)]
            assert not self.states or self.remembered[span.state_slots[end]] == context
            samples.append(SampledToken(next_token(context, span.sampling_params.allowed is not None)))
            self.last_sampled[span.slot] = (
                None if span.num_draft_tokens else samples[-1].token
            )  # several samples race for it
        return samples

    def token_at(self, span, position):
        token = span.tokens[position - span.position]
        if token == EMBEDDED:
            (image,) = (each for each in span.embeddings if each.position <= position < each.end)
            return int(image.rows[position - image.position])
        return self.last_sampled[span.slot] if token == LAST_SAMPLED else token

    def recur(self, span, tokens):
        before = self.remembered[span.state_slots[span.position]] if span.position else []
        for position, slot in span.state_slots.items():
            assert position <= span.end
            assert slot < self.states.capacity
            self.remembered[slot] = before + tokens[: position - span.position]

    def finish(self):
        for _ in range(100_000):
            if not self.scheduler.busy:
                assert self.cache.counts()[2] == 0
                assert not self.states or sum(self.states.counts()[:2]) == self.states.capacity
                return
            self.step()
        pytest.fail("the scheduler never became idle")

    def run(self, prompt, max_tokens=1, **job):
        job = self.submit(prompt, max_tokens, **job)
        self.finish()
        return job.listener


def steering(reply):
    """Stops, forces, masks and retracts by turns, as a constrained reply does."""
    return {
        0: Steer(stop=True),
        2: Steer(forced=[7, 8, 9]),
        3: Steer(forced=[5] * 20, allowed=MASK),
        4: Steer(allowed=MASK),
        5: Steer(retract=True, allowed=MASK),
        6: Steer(retract=True, forced=[3]),
        10: Steer(retract=True, allowed=MASK, keep_mask=True),
    }.get(reply[-1] % 40)


def alone(prompt, max_tokens, steer):
    reply, masked, kept = [], False, False
    while len(reply) < max_tokens:
        reply.append(next_token(prompt + reply, masked))
        answer = steer(reply) or Steer(allowed=MASK if kept else None, keep_mask=kept)
        if answer.stop:
            break
        reply = reply[: len(reply) - answer.retract] + list(answer.forced)
        masked, kept = answer.allowed is not None, answer.keep_mask
    return reply


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("kind", ["plain", "drafting", "recurrent"])
def test_cached_batched_and_cancelled_runs_match_a_cold_solo_run(kind, seed):
    dice = random.Random(seed)
    machine = Machine(
        pages=dice.choice([14, 30, 300]),
        chunk=dice.choice([8, 40, 128]),
        depth=dice.choice([1, 3]),
        state_slots=(kind == "recurrent") * dice.choice([8, 20, 165]),
        states_grow_to=dice.choice([16, None]),
        drafts=None if kind == "plain" else cheap_drafts,
        multi_steps=(1, 2, 4)[seed % 3],
    )
    histories = [list(dice.randbytes(dice.randrange(1, 70))) for _ in range(3)]
    prompts = {}
    for _ in range(60):
        history = dice.choice(histories)
        prompt = history[: dice.choice([120, dice.randrange(1, 120)])] + list(dice.randbytes(dice.choice([0, 3, 20])))
        images = [(start, end) for start, end in ((20, 37), (37, 48)) if seed % 2 and end <= len(prompt)]
        if images and dice.random() < 0.3:
            prompt[dice.randrange(20, 37)] ^= 1
        steer = dice.choice([steering, lambda reply: None])
        prompts[machine.submit(prompt, dice.randrange(1, 50), steer, images)] = prompt
        for _ in range(dice.choice([0, 0, 3, 40])):
            machine.step()
        earlier = dice.choice(list(prompts))
        histories.append(prompts[earlier] + earlier.listener.tokens)
        if dice.random() < 0.2:
            machine.scheduler.cancel(earlier)
    machine.finish()
    for job, prompt in prompts.items():
        (ending,) = job.listener.endings
        expected = alone(prompt, job.max_tokens, job.listener.steer)
        assert job.listener.tokens == expected[: len(job.listener.tokens) if ending == "cancelled" else None]
    assert any(job.listener.cached for job in prompts)
    if machine.chunk > 8 and kind != "recurrent":  # drafts need spare state slots, and a pause between prefills
        assert bool(machine.drafted) == (kind == "drafting")


@pytest.mark.parametrize(
    ("settings", "steer", "extra_steps"),
    [
        ({}, lambda reply: None, 75),
        ({}, lambda reply: None if len(reply) % 8 else Steer(forced=[1]), 9),
        ({"state_slots": 20}, lambda reply: None, 0),
    ],
    ids=["left alone", "steered often", "recurrent"],
)
def test_multi_step_decode_is_for_replies_that_are_left_alone(settings, steer, extra_steps):
    machine, prompt = Machine(multi_steps=4, **settings), list(range(20))
    assert machine.run(prompt, 102, steer=steer).tokens == alone(prompt, 102, steer)
    assert machine.extra_steps == extra_steps


def test_a_steer_under_a_grammar_discards_one_step_at_most():
    def steer(reply):
        return None if len(reply) % 50 else Steer(allowed=MASK)

    machine, prompt = Machine(multi_steps=4), list(range(20))
    machine.depth = 3
    machine.run(prompt, 230, steer=steer, allowed=MASK)
    assert machine.steps == 230 + 4


@pytest.mark.parametrize(("drafts", "multi_step"), [(None, True), (cheap_drafts, False)])
def test_a_young_reply_goes_step_by_step_only_where_it_could_be_drafted(drafts, multi_step):
    machine = Machine(multi_steps=4, drafts=drafts)
    machine.run([1, 2], 7)
    assert bool(machine.extra_steps) == multi_step


@pytest.mark.parametrize("seed", range(20))
def test_a_reply_that_ends_on_a_rejected_draft_token_leaves_no_wrong_page(seed):
    machine, prompt = Machine(drafts=cheap_drafts), list(random.Random(seed).randbytes(12))
    for length in range(20, 120, 16):  # each reply ends as it fills a page
        job = machine.submit(
            prompt, 500, lambda reply, length=length: Steer(stop=True) if len(reply) == length else None
        )
        machine.finish()
        longer = [*prompt, *job.listener.tokens, 7]
        assert machine.run(longer, 3).tokens == alone(longer, 3, lambda reply: None)


@pytest.mark.parametrize(
    ("settings", "step_seconds", "drafts"),
    [
        ({}, cheap_drafts, True),
        ({"top_logprobs": 0, "sampling": Sampling(logit_bias={3: 1})}, cheap_drafts, True),
        ({"sampling": Sampling(presence_penalty=1)}, cheap_drafts, True),
        ({}, lambda sequences, positions, tokens: tokens, False),
    ],
    ids=["plain", "logprobs and bias", "a penalty", "an adapter on which they do not pay"],
)
def test_drafts_save_steps_where_they_are_sound_and_pay(settings, step_seconds, drafts):
    machine = Machine(drafts=step_seconds)
    machine.run(list(range(20)), 300, **settings)
    assert machine.steps < 200 if drafts else (machine.steps, machine.drafted) == (300, 0)


@pytest.mark.parametrize(
    ("state_slots", "grows_to", "drafts"), [(8, None, False), (20, None, True), (165, 16, True), (165, None, True)]
)
def test_a_recurrent_model_drafts_with_the_state_slots_it_can_spare(state_slots, grows_to, drafts):
    machine = Machine(drafts=cheap_drafts, state_slots=state_slots, states_grow_to=grows_to)
    conversation, prompt = [9] * 100, list(range(40))
    machine.run(conversation)
    assert machine.run(prompt, 300, images=[(33, 36)]).tokens == alone(prompt, 300, lambda reply: None)
    assert (machine.steps < 200) == drafts
    assert machine.run(conversation).cached == 96 or grows_to


@pytest.mark.parametrize("length", range(700, 716))
def test_a_recurrent_model_resumes_where_follow_ups_part_from_a_prompt(length):
    machine, images = Machine(chunk=1024, state_slots=64), [(10, 600)]
    prompt = list(random.Random(0).randbytes(length))
    machine.run(prompt, 40, images=images)
    assert machine.run(prompt[:-4] + [1] * 70, images=images).cached > length - 24, "the next turn"
    assert machine.run(prompt[:603] + [2] * 30, images=images).cached == 592, "another question"
    assert machine.run([*prompt[:599], prompt[599] ^ 1, *prompt[600:]], images=images).cached == 0, "another image"


def test_a_recurrent_model_learns_where_prompts_part():
    machine = Machine(state_slots=64)
    assert [machine.run([9] * 800 + [tail] * 50).cached for tail in range(3)] == [0, 0, 800]


@pytest.mark.parametrize("state_slots", [0, 32])
def test_side_requests_do_not_evict_a_conversation(state_slots):
    machine = Machine(chunk=1024, state_slots=state_slots)
    conversation = list(random.Random(0).randbytes(20_000))
    conversation += machine.run(conversation, 40).tokens
    for side in range(5):
        machine.run([side] * 3000)
    machine.computed = 0
    assert machine.run(conversation + [1] * 50).cached > len(conversation) - 16
    assert machine.computed < 50 + 16


def test_scratch_jobs_find_room_in_a_full_cache_and_evict_no_conversation():
    machine = Machine(pages=40, reserve=10)
    for old in range(10):
        machine.run([old] * 100)
    conversation = [50] * 29 * 16
    machine.run(conversation)
    ratings = [machine.submit([60] * 64 + [view] * 40, 2, cache_pool="scratch").listener for view in range(8)]
    machine.finish()
    assert [rating.endings for rating in ratings] == [["max_tokens"]] * 8
    assert ratings[-1].cached == 64
    assert machine.run([*conversation, 1]).cached == len(conversation)


def test_a_scratch_job_too_large_for_the_reserve_is_refused_and_evicts_nothing():
    machine, conversation = Machine(pages=40, reserve=10), [50] * 29 * 16
    machine.run(conversation)
    assert isinstance(machine.run([60] * 200, cache_pool="scratch").endings[0], OverloadedError)
    assert machine.run([*conversation, 1]).cached == len(conversation)


def test_ratings_that_outgrow_the_reserve_together_take_turns():
    machine = Machine(pages=40, window=30 * 16, reserve=10)
    machine.run([50] * 479)
    ratings = [machine.submit([size] * size, 4, cache_pool="scratch").listener for size in (79, 80)]
    machine.finish()
    assert [rating.endings for rating in ratings] == [["max_tokens"]] * 2


@pytest.mark.parametrize("seed", range(20))
def test_ratings_beside_a_crowd_that_fills_the_cache_all_find_room(seed):
    chance = random.Random(seed)
    machine, jobs = Machine(pages=40, window=30 * 16, reserve=10, drafts=cheap_drafts), []
    for index in range(30):
        scratch = chance.random() < 0.4
        prompt = [1] * chance.choice((0, 32)) + [index + 2] * chance.randrange(1, 110 if scratch else 440)
        jobs.append(machine.submit(prompt, 8 if scratch else 100, cache_pool="scratch" if scratch else "main"))
        for _ in range(chance.randrange(40)):
            machine.step()
    machine.finish()
    assert {ending for job in jobs for ending in job.listener.endings} <= {"max_tokens", "context"}


def test_a_running_scratch_job_makes_a_conversation_evict_no_more_than_it_would_alone():
    machine, older = Machine(pages=40, reserve=10), [50] * 20 * 16
    machine.run(older, 1)
    machine.submit([60] * 100, 50, cache_pool="scratch")
    machine.run([51] * 8 * 16)
    assert machine.run([*older, 1]).cached == len(older)


def test_the_least_recently_used_conversation_is_evicted_from_its_end():
    machine = Machine(pages=12)
    first, second = [1] * 65, [2] * 65
    for prompt in (first, second, first, [3] * 90):
        machine.run(prompt)
    assert machine.run(first).cached == 64
    assert machine.run(second).cached == 32


def test_prompts_that_arrive_together_share_their_common_start():
    machine = Machine()
    for tail in range(8):
        machine.submit([9] * 800 + [tail] * 10, 1)
    machine.finish()
    assert machine.computed == 800 + 8 * 10


def test_a_long_prompt_stalls_neither_a_stream_nor_a_short_request():
    machine = Machine(depth=1)
    stream = machine.submit([1], 10_000).listener
    long = machine.submit([2] * 4000, 1).listener
    while len(long.progress) < 50:
        machine.step()
    assert len(stream.tokens) >= 49 * DECODE_STEPS_PER_CHUNK
    short = machine.submit([3] * 30, 1).listener
    while not short.endings:
        machine.step()
    assert len(long.progress) <= 51


@pytest.mark.parametrize("steps", [0, 2, 40], ids=["queued", "prefilling", "decoding"])
@pytest.mark.parametrize("state_slots", [0, 8])
def test_cancelling_frees_everything_at_once_and_keeps_what_was_read(steps, state_slots):
    machine = Machine(state_slots=state_slots)
    job = machine.submit([4] * 200, 1000)
    for _ in range(steps):
        machine.step()
    machine.scheduler.cancel(job)
    assert job.listener.endings == ["cancelled"]
    assert machine.cache.counts()[2] == 0
    assert machine.run([4] * 200).cached == min(steps * 40, 192)


def test_the_queue_is_bounded_and_all_in_it_are_served():
    machine = Machine()
    jobs = [machine.submit([1, 2], 3) for _ in range(MAX_WAITING)]
    with pytest.raises(OverloadedError):
        machine.submit([1], 1)
    machine.step()
    assert machine.computed == 2 * SLOTS
    machine.finish()
    assert all(job.listener.endings == ["max_tokens"] for job in jobs)


def test_a_reply_ends_at_the_window():
    reply = Machine(pages=4, window=64).run([1] * 60, 32_000)
    assert (len(reply.tokens), reply.endings) == (4, ["context"])


@pytest.mark.parametrize(("prompt", "max_tokens"), [(5000, 1), (4090, 100)])
def test_a_cache_that_cannot_grow_refuses_what_does_not_fit_and_serves_the_rest(prompt, max_tokens):
    machine = Machine(pages=1024, grows_to=256, chunk=1024)
    (error,) = machine.run([1] * prompt, max_tokens).endings
    assert isinstance(error, DeviceError)
    assert "no memory left" in str(error)
    assert machine.run([2] * 4000).endings == ["max_tokens"]


def test_draft_tokens_do_not_cost_a_scratch_job_its_last_room():
    def stop_soon(reply):
        return Steer(stop=True) if len(reply) == 11 else None

    machine = Machine(pages=40, depth=1, drafts=cheap_drafts)
    machine.run([50] * 37 * 16)
    rating = machine.submit([*range(9)] * 4, 100, stop_soon, cache_pool="scratch").listener
    machine.finish()
    assert rating.endings == ["stopped"]
