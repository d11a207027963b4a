"""The real scheduler and prefix cache, with a script in place of the GPU."""

import itertools
from copy import copy
from functools import cache
from importlib import resources

import numpy as np

from minicpm_runtime.core.engine_options import AdapterInfo, MemoryStats
from minicpm_runtime.worker.chat.chat_format import ChatFormat
from minicpm_runtime.worker.job import Logprobs
from minicpm_runtime.worker.kv_cache import PageCache
from minicpm_runtime.worker.model import LocalModel
from minicpm_runtime.worker.scheduler import Scheduler
from minicpm_runtime.worker.step import SampledToken
from standin.vocabulary import vocabulary_metadata


@cache
def standin_template():
    return resources.files("standin").joinpath("template.jinja").read_text("utf-8")


def standin_metadata(template=None, vocabulary=1024):
    return vocabulary_metadata(vocabulary) | {"tokenizer.chat_template": template or standin_template()}


def scripted_model(replies, *, window=8192, template=None, profile=None, vocabulary=1024):
    """`replies` is a list, taken one a request, or a function of the prompt's text.

    A reply is text, in which tags become control tokens, or a list of token ids. A stop token follows it.
    """
    chat = ChatFormat(standin_metadata(template, vocabulary), profile)
    return LocalModel(chat, ScriptedEngine(chat, replies, window))


class ScriptedEngine(Scheduler):
    """Gives each job one token a step. `jobs` holds all that were submitted, and `choices` how each token was drawn."""

    adapter = AdapterInfo("script", "none", "cpu", True, None)

    def __init__(self, chat, replies, window, step_seconds=None):
        super().__init__(PageCache(1 << 14, lambda pages: True), window, None, step_seconds)
        self.context_window = window
        self.jobs, self.choices = [], []
        self._chat = chat
        self._next_reply = replies if callable(replies) else lambda _, queue=iter(replies): next(queue)  # noqa: B008
        self._scripts = {}

    def submit(self, job):
        reply = self._next_reply(self._chat.tokenizer.decode(list(job.prompt)))
        tokens = self._chat.template.encode(self._chat.template.mark(reply)) if isinstance(reply, str) else reply
        self._scripts[job] = Script(self._chat, tokens)
        self.jobs.append(job)
        super().submit(job)

    def step(self):
        if not (step := self.schedule(lambda position: 512, lambda *_: 1)):
            return
        sequences = {sequence.slot: sequence for sequence in self._running}
        spans = [span for span in step.spans if span.sampling_params]
        self.update_from_output([sample for span in spans for sample in self._choose(sequences[span.slot], span)])

    def _choose(self, sequence, span):
        choice, script = span.sampling_params, self._scripts[sequence.job]
        self.choices.append(choice)
        for drafted in range(span.num_draft_tokens + 1):
            tokens = sequence.tokens + span.tokens[1 : 1 + drafted] if drafted else sequence.tokens
            token = script.next_token(tokens, len(sequence.job.prompt), choice.allowed)
            top = [(token, -0.25), *((100 + rank, -2.0 - rank) for rank in range(19))][: choice.top_logprobs]
            yield SampledToken(token, None if choice.top_logprobs is None else Logprobs(-0.25, top))
            script = copy(script)  # which does not follow a guess for good

    def memory(self):
        return MemoryStats(0, 0, 0)

    def close(self):
        pass


class Script:
    """A model that wants to write certain tokens, and comes as near to them as masks and forced tokens allow."""

    def __init__(self, chat, tokens):
        self._piece, self._size = chat.tokenizer.piece, chat.tokenizer.size
        self._stop = chat.tokenizer.controls.get("<|im_end|>", chat.tokenizer.eos)
        self._think = chat.think
        pieces = [self._piece(token) for token in tokens]
        self._text = b"".join(pieces)
        self._token_at = dict(zip(itertools.accumulate(map(len, pieces), initial=0), tokens, strict=False))
        self._position = self._seen = 0

    def next_token(self, tokens, prompt_length, mask):
        for token in tokens[prompt_length + self._seen :]:
            self._follow(token)
        self._seen = len(tokens) - prompt_length
        wanted = self._token_at.get(self._position, self._stop if self._position == len(self._text) else None)
        if wanted is not None and mask is None:
            return wanted
        allowed = range(self._size)
        if mask is not None:
            allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()
        if wanted in allowed:
            return wanted
        fitting = [token for token in allowed if self._text.startswith(self._piece(token), self._position)]
        if fitting:
            return max(fitting, key=lambda token: len(self._piece(token)))
        return self._stop if self._stop in allowed else allowed[0]

    def _follow(self, token):
        piece = self._piece(token)
        if self._text.startswith(piece, self._position):
            self._position += len(piece)
        elif self._think and token == self._think.close and piece in self._text[self._position :]:
            self._position = self._text.index(piece, self._position) + len(piece)
