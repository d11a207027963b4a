"""Runs the real engine on token ids, under the tunings and limits that other adapters would give it."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from minicpm_runtime.core.conversation import Sampling
from minicpm_runtime.core.engine_options import EngineOptions
from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.worker.engine import Engine
from minicpm_runtime.worker.gpu.hardware import Hardware
from minicpm_runtime.worker.job import Job
from minicpm_runtime.worker.step import SLOTS, SamplingParams, Span, Step, pages_for


class Recorder:
    """A listener that keeps what it is told. `steer` answers each token, given the reply so far."""

    def __init__(self, steer=lambda reply: None):
        self.steer = steer
        self.tokens, self.logprobs, self.progress, self.endings = [], [], [], []
        self.cached = None

    def on_start(self, cached_tokens):
        assert self.cached is None
        self.cached = cached_tokens

    def on_prefill(self, done, total):
        self.progress.append((done, total))

    def on_token(self, token, logprobs):
        assert not self.endings
        self.tokens.append(token)
        self.logprobs.append(logprobs)
        steer = self.steer(self.tokens)
        if steer and steer.retract:
            self.tokens.pop()
            self.logprobs.pop()
        self.tokens += steer.forced if steer else ()
        return steer

    def on_end(self, ending):
        self.endings.append(ending)

    on_error = on_end


@contextmanager
def loaded(path, *, tuning=None, limits=None, checked_shaders=True, **options):
    options = EngineOptions(checked_shaders=checked_shaders, **options)
    found = Hardware.detect(options)
    hardware = replace(found, tuning=tuning or found.tuning, limits=limits or found.limits)
    engine = Engine.load(GgufFile.open(path), options, hardware=hardware)
    try:
        yield engine
    finally:
        engine.close()


def finish(engine):
    while engine.busy:
        engine.step()


def generate(engine, prompt, max_tokens, steer=lambda reply: None, **job):
    recorder = Recorder(steer)
    engine.submit(Job(prompt, recorder, max_tokens=max_tokens, **job))
    finish(engine)
    return recorder


def logits_along(engine, tokens, chunks):
    """The logits at the end of each chunk, as `tokens` are read in chunks of these lengths.

    A chunk given as (length, n) gives the logits of its last n tokens. It overwrites the engine's cache.
    A recurrent model takes plain lengths only.
    """
    runner, workspace = engine.runner, engine.runner.workspace
    vocab = workspace.config.vocab
    pages = list(range(pages_for(len(tokens))))[::-1]
    runner.grow_cache(len(pages))
    runner.grow_cache(2, recurrent=True)
    rows, start = [], 0
    for index, chunk in enumerate(chunks):
        length, wanted = chunk if isinstance(chunk, tuple) else (chunk, 1)
        assert wanted <= SLOTS
        ends = range(start + length - wanted + 1, start + length + 1)
        starts = [start, *ends[:-1]]
        spans = [
            Span(0, a, tokens[a:b], pages, 0, SamplingParams(Sampling(), 0)) for a, b in zip(starts, ends, strict=True)
        ]
        if "state_slots" in workspace.buffers:
            (span,) = spans
            span.state_slots = ({start: index % 2} if start else {}) | {span.end: 1 - index % 2}
        runner.launch(Step(spans))
        runner.collect()
        logits = np.frombuffer(workspace.memory.read(workspace.buffers["logits"]), np.float32)
        stride = -(-vocab // 4) * 4
        rows.append(logits[: wanted * stride].reshape(wanted, stride)[:, :vocab])
        start += length
    return np.concatenate(rows)


def relative_error(found, expected):
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
