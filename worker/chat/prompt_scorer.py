"""Gives the log-probability of each token of a prompt, for `echo` with `logprobs`."""

import math
from collections.abc import Callable
from dataclasses import replace

from minicpm_runtime.core.conversation import RawPrompt
from minicpm_runtime.core.errors import MiniCPMError
from minicpm_runtime.core.events import Event, PromptLogprobs
from minicpm_runtime.formats.tokenizer import Tokenizer
from minicpm_runtime.worker.chat.detokenizer import token_logprob
from minicpm_runtime.worker.job import Ending, Job, Logprobs, Steer, token_mask

UNKNOWN = Logprobs(math.nan, [])


class PromptScorer:
    """Runs a job by teacher forcing: each token of its prompt is sampled under a mask that allows no other.

    A prefill computes only its last token's logits, so this takes a decode step for each token instead.
    """

    def __init__(self, job: Job, raw: RawPrompt, tokenizer: Tokenizer, emit: Callable[[Event], None]) -> None:
        self._inner = job
        self._tokenizer = tokenizer
        self._emit = emit
        self._scored = [token_logprob(tokenizer, job.prompt[0], UNKNOWN)]
        is_callers = not isinstance(raw.prompt, str) or raw.prompt.startswith(tokenizer.decode([job.prompt[0]]))
        self._skipped = int(job.prompt[0] == tokenizer.bos and not is_callers)  # a BOS that we added is not echoed
        self.job = replace(
            job,
            prompt=job.prompt[:1],
            listener=self,
            max_tokens=job.max_tokens and job.max_tokens + len(job.prompt) - 1,
            top_logprobs=job.top_logprobs or 0,
            allowed=self._next_step().allowed if len(job.prompt) > 1 else job.allowed,
        )

    def on_start(self, cached_tokens: int) -> None:
        self._inner.listener.on_start(cached_tokens)
        if len(self._inner.prompt) == 1:
            self._next_step()

    def on_prefill(self, done: int, total: int) -> None:
        self._inner.listener.on_prefill(done, total)

    def on_token(self, token: int, logprobs: Logprobs | None) -> Steer | None:
        if len(self._scored) == len(self._inner.prompt):
            return self._inner.listener.on_token(token, logprobs)
        self._scored.append(token_logprob(self._tokenizer, token, logprobs or UNKNOWN))
        return self._next_step()

    def on_end(self, ending: Ending) -> None:
        self._inner.listener.on_end(ending)

    def on_error(self, error: MiniCPMError) -> None:
        self._inner.listener.on_error(error)

    def _next_step(self) -> Steer:
        """Forces the prompt's next token, or after the last one reports them all."""
        prompt, done = self._inner.prompt, len(self._scored)
        if done < len(prompt):
            return Steer(allowed=token_mask([prompt[done]], self._tokenizer.size))
        self._emit(PromptLogprobs(self._scored[self._skipped :]))
        return Steer(allowed=self._inner.allowed)
