"""The engine's interface over llama-server's token-level API, so that prompts, thinking and tool calls stay ours.

A step is one short request for each running job, which the server answers from that job's slot. Its streams would not
do: they leave out the tokens that end inside a character.
"""

import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from minicpm_runtime.core.conversation import JsonObject
from minicpm_runtime.core.engine_options import AdapterInfo, MemoryStats
from minicpm_runtime.core.errors import ContextOverflowError, InvalidRequestError, OverloadedError
from minicpm_runtime.worker.engine_interface import EngineInterface
from minicpm_runtime.worker.job import Ending, Job, Logprobs
from minicpm_runtime.worker.sidecar.sampling import sampling_fields
from minicpm_runtime.worker.sidecar.server import LlamaServer
from minicpm_runtime.worker.sidecar.spelling import PictureJob

SLOTS = 4
BURST = 4  # tokens a request
PICTURE_BURST = 16  # since each request sends the pictures again
SPARE_TOKENS = 256  # in the server's cache, beyond one window
MAX_JOBS = 256
STEP_SECONDS, LEAST_CHUNK, LARGEST_CHUNK = 1.0, 32, 512
# A parser that reads nothing. The usual one answers 500 to a burst that starts or ends inside a character.
NO_PARSER = '{"parsers":[{"type":"epsilon"}],"rules":{},"root":0}'


@dataclass(eq=False)
class Slot:
    index: int
    tokens: list[int] = field(default_factory=list)  # what the server holds in it
    used_at: float = 0

    def shares(self, tokens: list[int]) -> int:
        count = min(len(self.tokens), len(tokens))
        differing = np.flatnonzero(np.array(self.tokens[:count]) != np.array(tokens[:count]))
        return int(differing[0]) if differing.size else count


@dataclass(frozen=True)
class CacheSize:
    """In tokens."""

    window: int
    scratch: int

    @property
    def whole(self) -> int:
        return self.window + SPARE_TOKENS + self.scratch


class Run:
    def __init__(self, job: Job, cache: CacheSize) -> None:
        self.job = job
        self.tokens = list(job.prompt)
        self.sampling, self.allowed = job.sampling, job.allowed
        self.seed = secrets.randbits(31) if job.sampling.seed is None else job.sampling.seed
        self.slot: Slot | None = None
        self.read = 0  # tokens that the slot holds already
        self.started = False
        self.limit, self.ending_at_limit = job.length_limit(cache.window)
        self.stays_aside = job.cache_pool == "scratch" and self.limit + 2 * BURST <= cache.scratch


class SidecarEngine(EngineInterface):
    """Start the server with `flags`. A step blocks, so that a stuck server shows as a silent worker."""

    def __init__(
        self, server: LlamaServer, adapter: AdapterInfo, cache: CacheSize, vocabulary: int, budget: int
    ) -> None:
        self.adapter = adapter
        self.cache = cache
        self.context_window = cache.window
        self._server = server
        self._vocabulary = vocabulary
        self._budget_bytes = budget
        self._peak_bytes = 0
        self._runs: dict[Job, Run] = {}
        self._slots = [Slot(index) for index in range(SLOTS)]
        self._scratch_slot = Slot(SLOTS)
        self._chunk = LEAST_CHUNK
        self._threads = ThreadPoolExecutor(SLOTS + 1, "sidecar")

    @staticmethod
    def flags(cache: CacheSize) -> list[object]:
        return ["--parallel", SLOTS + 1, "--kv-unified", "--ctx-size", cache.whole, "--cache-ram", 0]

    @property
    def busy(self) -> bool:
        return bool(self._runs)

    def memory(self) -> MemoryStats:
        held = self._server.resident_bytes()
        self._peak_bytes = max(self._peak_bytes, held)
        return MemoryStats(held, self._peak_bytes, self._budget_bytes)

    def submit(self, job: Job) -> None:
        if len(job.prompt) >= self.context_window:
            raise ContextOverflowError(len(job.prompt), self.context_window - 1)
        if len(self._runs) >= MAX_JOBS:
            raise OverloadedError(f"{MAX_JOBS} requests are waiting already; retry shortly.")
        self._runs[job] = Run(job, self.cache)

    def cancel(self, job: Job) -> None:
        if job in self._runs:
            self._end(self._runs[job], "cancelled")

    def step(self) -> None:
        aside = [run for run in self._runs.values() if run.stays_aside]
        usual = [run for run in self._runs.values() if not run.stays_aside]
        running = self._seat(usual, self._slots, self.context_window + SPARE_TOKENS)
        if aside:
            running += self._seat(aside, [self._scratch_slot], self.cache.scratch)
        started, chunk = time.monotonic(), max(LEAST_CHUNK, self._chunk // len(running))
        asked = [(run, self._request(run, chunk)) for run in running]
        replies = [self._threads.submit(self._server.post, "/completion", request) for _, request in asked]
        for (run, request), reply in zip(asked, replies, strict=True):
            try:
                self._take(run, run.tokens.copy() if request["n_predict"] else request["prompt"], reply.result())
            except InvalidRequestError as error:
                assert run.slot
                run.slot.tokens = []
                del self._runs[run.job]
                run.job.listener.on_error(error)
        if any(request["n_predict"] == 0 for _, request in asked):
            self._chunk = min(LARGEST_CHUNK, int(self._chunk * STEP_SECONDS / (time.monotonic() - started)) + 1)

    def close(self) -> None:
        self._server.close()

    def _seat(self, runs: list[Run], slots: list[Slot], tokens: int) -> list[Run]:
        """The oldest runs that fit in so many tokens together. Old conversations are dropped to make room."""
        running, room = list[Run](), tokens - 2 * len(slots)
        for place, run in enumerate(runs):
            if place == len(running) < len(slots) and len(run.tokens) + BURST <= room:
                room -= len(run.tokens) + BURST
                running.append(run)
            else:
                run.slot = None
        free = sorted(set(slots) - {run.slot for run in running}, key=lambda slot: (slot.used_at, slot.index))
        for run in running:
            if run.slot is None:
                self._assign(run, free)
                if not run.started:
                    run.started = True
                    run.job.listener.on_start(run.read)
        while sum(len(slot.tokens) for slot in free) > room:
            self._clear(free.pop(0))
        return running

    def _assign(self, run: Run, free: list[Slot]) -> None:
        """A slot is taken for its prefix only if most of what it holds survives."""
        shared = {slot: slot.shares(run.tokens) for slot in free}
        run.slot = max(free, key=lambda slot: shared[slot] if 2 * shared[slot] >= len(slot.tokens) else 0)
        run.read = min(shared[run.slot], len(run.tokens) - 1)
        free.remove(run.slot)

    def _clear(self, slot: Slot) -> None:
        self._server.post("/completion", {"prompt": [0], "n_predict": 0, "id_slot": slot.index, **_PLAIN})
        slot.tokens, slot.used_at = [], 0

    def _request(self, run: Run, chunk: int) -> JsonObject:
        assert run.slot
        request: JsonObject = {"id_slot": run.slot.index, **_PLAIN}
        prompt: object = run.tokens.copy()
        burst = BURST
        if isinstance(run.job, PictureJob):
            prompt, burst = run.job.speller.prompt(run.tokens, run.job.pictures), PICTURE_BURST
        elif len(run.tokens) - run.read > chunk + BURST:
            return request | {"prompt": run.tokens[: run.read + chunk], "n_predict": 0}
        written, top = len(run.tokens) - len(run.job.prompt), run.job.top_logprobs
        single = run.allowed is not None or top is not None or (not written and burst == BURST)
        return {
            **request,
            **sampling_fields(run.sampling, run.allowed, self._vocabulary, written),
            "prompt": prompt,
            "n_predict": 1 if single else min(burst, run.limit - len(run.tokens)),
            "n_probs": 0 if top is None else max(top, 1),
            "seed": (run.seed * 1_000_003 + written) % 2**31,
        }

    def _take(self, run: Run, prompt: list[int], reply: JsonObject) -> None:
        slot, listener, total = run.slot, run.job.listener, len(run.job.prompt)
        assert slot
        chosen: list[int] = reply["tokens"] if len(prompt) == len(run.tokens) else []
        slot.tokens, slot.used_at, run.read = prompt + chosen[:-1], time.monotonic(), len(prompt)
        if isinstance(run.job, PictureJob):
            chosen = run.job.speller.whole_characters(chosen)
        if len(run.tokens) == total:
            listener.on_prefill(len(prompt), total)
        for token in chosen:
            run.read, run.allowed = len(run.tokens), None
            run.tokens.append(token)
            if steer := listener.on_token(token, _logprobs(reply, run.job.top_logprobs)):
                if steer.stop:
                    self._end(run, "stopped")
                    return
                run.tokens[len(run.tokens) - steer.retract :] = steer.forced
                run.sampling, run.allowed = steer.sampling or run.sampling, steer.allowed
                break
        if len(run.tokens) >= run.limit:
            self._end(run, run.ending_at_limit)

    def _end(self, run: Run, ending: Ending) -> None:
        del self._runs[run.job]
        run.job.listener.on_end(ending)


_PLAIN: JsonObject = {
    "cache_prompt": True,
    "return_tokens": True,
    "chat_parser": NO_PARSER,
    "response_fields": ["tokens", "completion_probabilities"],
}


def _logprobs(reply: JsonObject, top: int | None) -> Logprobs | None:
    """The server gives none for a token that ends inside a character."""
    if top is None or not reply.get("completion_probabilities"):
        return None
    [entry] = reply["completion_probabilities"]
    return Logprobs(entry["logprob"], [(other["id"], other["logprob"]) for other in entry["top_logprobs"][:top]])
