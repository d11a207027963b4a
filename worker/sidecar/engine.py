"""Implements the engine interface on llama-server's token-level API, so that the chat layer is shared with WebGPU.

A step is one short request for each running job, which the server answers from that job's slot. Its streaming mode is
not used, because it leaves out the tokens that end inside a character.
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
from minicpm_runtime.worker.sidecar.multimodal import MultimodalJob
from minicpm_runtime.worker.sidecar.sampling import sampling_fields
from minicpm_runtime.worker.sidecar.server import LlamaServer

NUM_SLOTS = 4
DECODE_TOKENS = 4  # asked for in each request
MULTIMODAL_DECODE_TOKENS = 16  # more, since each request sends the pictures again
SPARE_TOKENS = 256  # in the server's cache, beyond one window
MAX_JOBS = 256
STEP_SECONDS = 1.0  # the prefill chunk adapts so that a step takes about this long
MIN_PREFILL_CHUNK, MAX_PREFILL_CHUNK = 32, 512
SLOT_OVERHEAD_TOKENS = 2  # of the KV cache, kept free for each slot
SEED_STRIDE = 1_000_003  # keeps the per-request seeds of different jobs apart
# A parser that reads nothing. The usual one answers 500 to a reply that starts or ends inside a character.
NO_PARSER = '{"parsers":[{"type":"epsilon"}],"rules":{},"root":0}'


@dataclass(eq=False)
class Slot:
    """One of llama-server's slots, each of which caches one sequence."""

    index: int
    tokens: list[int] = field(default_factory=list)  # whose KV cache the server holds
    used_at: float = 0

    def common_prefix(self, tokens: list[int]) -> int:
        count = min(len(self.tokens), len(tokens))
        differing = np.flatnonzero(np.array(self.tokens[:count]) != np.array(tokens[:count]))
        return int(differing[0]) if differing.size else count


@dataclass(frozen=True)
class CacheSize:
    """The sizes of the server's KV cache, in tokens."""

    context_window: int
    scratch: int

    @property
    def total(self) -> int:
        return self.context_window + SPARE_TOKENS + self.scratch


class SidecarSequence:
    """The state of one job."""

    def __init__(self, job: Job, cache: CacheSize) -> None:
        self.job = job
        self.tokens = list(job.prompt)
        self.sampling, self.allowed = job.sampling, job.allowed
        self.seed = secrets.randbits(31) if job.sampling.seed is None else job.sampling.seed
        self.slot: Slot | None = None
        self.num_computed_tokens = 0  # tokens that the slot holds already
        self.started = False
        self.limit, self.ending_at_limit = job.length_limit(cache.context_window)
        self.uses_scratch_slot = job.cache_pool == "scratch" and self.limit + 2 * DECODE_TOKENS <= cache.scratch


class SidecarEngine(EngineInterface):
    """An engine on a server that was started with `flags`. Steps block, so a stuck server stops the heartbeat."""

    def __init__(
        self, server: LlamaServer, adapter: AdapterInfo, cache: CacheSize, vocabulary: int, budget: int
    ) -> None:
        self.adapter = adapter
        self.cache = cache
        self.context_window = cache.context_window
        self._server = server
        self._vocabulary = vocabulary
        self._budget_bytes = budget
        self._peak_bytes = 0
        self._sequences: dict[Job, SidecarSequence] = {}
        self._slots = [Slot(index) for index in range(NUM_SLOTS)]
        self._scratch_slot = Slot(NUM_SLOTS)
        self._prefill_chunk = MIN_PREFILL_CHUNK
        self._threads = ThreadPoolExecutor(NUM_SLOTS + 1, "sidecar")

    @staticmethod
    def flags(cache: CacheSize) -> list[object]:
        return ["--parallel", NUM_SLOTS + 1, "--kv-unified", "--ctx-size", cache.total, "--cache-ram", 0]

    @property
    def busy(self) -> bool:
        return bool(self._sequences)

    def memory(self) -> MemoryStats:
        held = self._server.resident_bytes()
        self._peak_bytes = max(self._peak_bytes, held)
        return MemoryStats(held, self._peak_bytes, self._budget_bytes)

    def submit(self, job: Job) -> None:
        if len(job.prompt) >= self.context_window:
            raise ContextOverflowError(len(job.prompt), self.context_window - 1)
        if len(self._sequences) >= MAX_JOBS:
            raise OverloadedError(f"{MAX_JOBS} requests are waiting already; retry shortly.")
        self._sequences[job] = SidecarSequence(job, self.cache)

    def cancel(self, job: Job) -> None:
        if job in self._sequences:
            self._end(self._sequences[job], "cancelled")

    def step(self) -> None:
        scratch = [seq for seq in self._sequences.values() if seq.uses_scratch_slot]
        main = [seq for seq in self._sequences.values() if not seq.uses_scratch_slot]
        running = self._schedule(main, self._slots, self.context_window + SPARE_TOKENS)
        if scratch:
            running += self._schedule(scratch, [self._scratch_slot], self.cache.scratch)
        started, chunk = time.monotonic(), max(MIN_PREFILL_CHUNK, self._prefill_chunk // len(running))
        requests = [(seq, self._completion_request(seq, chunk)) for seq in running]
        replies = [self._threads.submit(self._server.post, "/completion", request) for _, request in requests]
        for (seq, request), reply in zip(requests, replies, strict=True):
            try:
                prompt = seq.tokens.copy() if request["n_predict"] else request["prompt"]
                self._update_from_output(seq, prompt, reply.result())
            except InvalidRequestError as error:
                assert seq.slot
                seq.slot.tokens = []
                del self._sequences[seq.job]
                seq.job.listener.on_error(error)
        if any(request["n_predict"] == 0 for _, request in requests):
            chunk = int(self._prefill_chunk * STEP_SECONDS / (time.monotonic() - started)) + 1
            self._prefill_chunk = min(MAX_PREFILL_CHUNK, chunk)

    def close(self) -> None:
        self._server.close()

    def _schedule(self, sequences: list[SidecarSequence], slots: list[Slot], tokens: int) -> list[SidecarSequence]:
        """Gives slots to the oldest sequences that fit in `tokens` together, and evicts idle slots to make room."""
        running, room = list[SidecarSequence](), tokens - SLOT_OVERHEAD_TOKENS * len(slots)
        for place, seq in enumerate(sequences):
            if place == len(running) < len(slots) and len(seq.tokens) + DECODE_TOKENS <= room:
                room -= len(seq.tokens) + DECODE_TOKENS
                running.append(seq)
            else:
                seq.slot = None
        free = sorted(set(slots) - {seq.slot for seq in running}, key=lambda slot: (slot.used_at, slot.index))
        for seq in running:
            if seq.slot is None:
                self._assign_slot(seq, free)
                if not seq.started:
                    seq.started = True
                    seq.job.listener.on_start(seq.num_computed_tokens)
        while sum(len(slot.tokens) for slot in free) > room:
            self._clear(free.pop(0))
        return running

    def _assign_slot(self, seq: SidecarSequence, free: list[Slot]) -> None:
        """Picks the free slot with the longest common prefix, if that is at least half of it; otherwise the oldest."""
        shared = {slot: slot.common_prefix(seq.tokens) for slot in free}
        seq.slot = max(free, key=lambda slot: shared[slot] if 2 * shared[slot] >= len(slot.tokens) else 0)
        seq.num_computed_tokens = min(shared[seq.slot], len(seq.tokens) - 1)
        free.remove(seq.slot)

    def _clear(self, slot: Slot) -> None:
        self._server.post("/completion", {"prompt": [0], "n_predict": 0, "id_slot": slot.index, **_COMMON_FIELDS})
        slot.tokens, slot.used_at = [], 0

    def _completion_request(self, seq: SidecarSequence, chunk: int) -> JsonObject:
        """Builds the request for a sequence's next prefill chunk or next few tokens."""
        assert seq.slot
        request: JsonObject = {"id_slot": seq.slot.index, **_COMMON_FIELDS}
        prompt: object = seq.tokens.copy()
        decode_tokens = DECODE_TOKENS
        if isinstance(seq.job, MultimodalJob):
            prompt, decode_tokens = (
                seq.job.prompt_builder.prompt(seq.tokens, seq.job.pictures),
                MULTIMODAL_DECODE_TOKENS,
            )
        elif len(seq.tokens) - seq.num_computed_tokens > chunk + DECODE_TOKENS:
            return request | {"prompt": seq.tokens[: seq.num_computed_tokens + chunk], "n_predict": 0}
        generated, top = len(seq.tokens) - len(seq.job.prompt), seq.job.top_logprobs
        single = seq.allowed is not None or top is not None or (not generated and decode_tokens == DECODE_TOKENS)
        return {
            **request,
            **sampling_fields(seq.sampling, seq.allowed, self._vocabulary, generated),
            "prompt": prompt,
            "n_predict": 1 if single else min(decode_tokens, seq.limit - len(seq.tokens)),
            "n_probs": 0 if top is None else max(top, 1),
            "seed": (seq.seed * SEED_STRIDE + generated) % 2**31,
        }

    def _update_from_output(self, seq: SidecarSequence, prompt: list[int], reply: JsonObject) -> None:
        """Hands the sampled tokens to the job's listener, up to the first one that it steers."""
        slot, listener, total = seq.slot, seq.job.listener, len(seq.job.prompt)
        assert slot
        sampled: list[int] = reply["tokens"] if len(prompt) == len(seq.tokens) else []
        slot.tokens, slot.used_at, seq.num_computed_tokens = prompt + sampled[:-1], time.monotonic(), len(prompt)
        if isinstance(seq.job, MultimodalJob):
            sampled = seq.job.prompt_builder.drop_partial_character(sampled)
        if len(seq.tokens) == total:
            listener.on_prefill(len(prompt), total)
        for token in sampled:
            seq.num_computed_tokens, seq.allowed = len(seq.tokens), None
            seq.tokens.append(token)
            if steer := listener.on_token(token, _logprobs(reply, seq.job.top_logprobs)):
                if steer.stop:
                    self._end(seq, "stopped")
                    return
                seq.tokens[len(seq.tokens) - steer.retract :] = steer.forced
                seq.sampling, seq.allowed = steer.sampling or seq.sampling, steer.allowed
                break
        if len(seq.tokens) >= seq.limit:
            self._end(seq, seq.ending_at_limit)

    def _end(self, seq: SidecarSequence, ending: Ending) -> None:
        del self._sequences[seq.job]
        seq.job.listener.on_end(ending)


_COMMON_FIELDS: JsonObject = {
    "cache_prompt": True,
    "return_tokens": True,
    "chat_parser": NO_PARSER,
    "response_fields": ["tokens", "completion_probabilities"],
}


def _logprobs(reply: JsonObject, top: int | None) -> Logprobs | None:
    """Reads a reply's log-probabilities. The server gives none for a token that ends inside a character."""
    if top is None or not reply.get("completion_probabilities"):
        return None
    [entry] = reply["completion_probabilities"]
    return Logprobs(entry["logprob"], [(other["id"], other["logprob"]) for other in entry["top_logprobs"][:top]])
