"""Runs one request as an engine job, and turns its sampled tokens into events."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from minicpm_runtime.core.conversation import Request
from minicpm_runtime.core.errors import ContextOverflowError, InvalidOutputError, InvalidRequestError, MiniCPMError
from minicpm_runtime.core.events import Event, Failed, Finished, FinishReason, Prefill, Timings, Usage
from minicpm_runtime.worker.chat.chat_format import ChatFormat, continues_final_message, wants_thinking
from minicpm_runtime.worker.chat.constrained_decoder import ConstrainedDecoder
from minicpm_runtime.worker.chat.detokenizer import Detokenizer
from minicpm_runtime.worker.chat.grammar import GrammarMatcher
from minicpm_runtime.worker.chat.loop_guard import ANSWER_LOOP, REASONING_LOOP
from minicpm_runtime.worker.chat.output_constraints import OutputConstraints
from minicpm_runtime.worker.chat.output_parser import OutputParser
from minicpm_runtime.worker.chat.prompt_scorer import PromptScorer
from minicpm_runtime.worker.chat.sampling import check_settings, resolve_sampling
from minicpm_runtime.worker.chat.scorer import Scorer
from minicpm_runtime.worker.job import Ending, Job, Logprobs, Steer, token_mask


class Generation:
    """The engine's listener for one request.

    The constructor validates the request and builds its prompt, and may run on any thread. The engine then calls
    `on_token`, which hands the token to the method for the current phase: first token, reasoning or answer. That method
    returns a Steer to stop, force or mask tokens, or None to let the engine keep its steps in flight.
    """

    def __init__(
        self, chat: ChatFormat, request: Request, window: int, emit: Callable[[Event], None], check_calls: bool = True
    ) -> None:
        self._submitted_at = self._started_at = time.perf_counter()
        self._first_token_at = 0.0
        check_settings(request, chat.tokenizer.size)
        self._chat = chat
        self._request = request
        self._emit = emit
        self._prompt = chat.prompt(request, window)
        self._usage = Usage(prompt_tokens=len(self._prompt.tokens))
        if len(self._prompt.tokens) > window:
            raise ContextOverflowError(len(self._prompt.tokens), window)
        if not self._prompt.tokens:
            raise InvalidRequestError("prompt: is empty, and this model has no token to begin with.", "prompt")
        self._constraints = OutputConstraints(request, chat.call_format, chat.grammars, check_calls)
        max_tokens = min(request.max_tokens or window, window - len(self._prompt.tokens))
        self._detokenizer = Detokenizer(chat.tokenizer, max_tokens, request.loop_guard and not request.ignore_eos)

        tool_set = self._constraints.tool_set
        openers = chat.opener_ids
        may_call = bool(tool_set.callable) and not request.ignore_eos
        self._openers = openers if may_call else []
        self._stop_ids = frozenset() if request.ignore_eos else chat.stop_ids
        banned = openers if tool_set.tools and not tool_set.callable else []
        self._sampling = resolve_sampling(request.sampling, chat.profile, wants_thinking(request), banned)
        self._think = None if request.ignore_eos or request.raw else chat.think
        scans_for_calls = may_call and not openers and not self._constraints.constrains_whole_answer
        opener = chat.call_format.openers[0] if scans_for_calls else None
        trim_start = self._think is not None and not continues_final_message(request)
        self._parser = OutputParser(emit, self._constraints, request.stop, trim_start, opener, self._try_begin_call)
        self._scorer = Scorer(request.score_tokens, emit) if request.score_tokens else None
        self._constrained: ConstrainedDecoder | None = None
        self._outcome: FinishReason | MiniCPMError | None = None
        if self._constraints.constrains_whole_answer:
            self._constraints.compile()

    def compile_call_grammar(self) -> None:
        """Compiles the tools' grammar before the model begins a call. Safe from any thread."""
        if self._constraints.tool_set.callable and not self._request.ignore_eos:
            with suppress(Exception):  # the error recurs, and is reported, if the model begins a call
                self._constraints.compile()

    @cached_property
    def job(self) -> Job:
        """The job to submit to the engine. The end of the prompt decides the first phase."""
        if self._constraints.constrains_whole_answer:
            self._start_constrained_decoding(self._constraints.new_matcher())
        think, open_turn = self._think, self._prompt.open_turn
        sampling, also_allowed = self._sampling.answer, []
        self._phase: Callable[[int, Logprobs | None], Steer | None] = self._on_answer_token
        if think and think.close not in open_turn:
            if think.open in open_turn:
                self._phase, sampling = self._on_reasoning_token, self._sampling.reasoning
            elif wants_thinking(self._request) is not False:
                self._phase, also_allowed = self._on_first_token, [think.open]
        in_reasoning = self._phase == self._on_reasoning_token
        allowed = self._constrained.mask(*also_allowed) if self._constrained and not in_reasoning else None
        prompt, request = self._prompt.tokens, self._request
        top_logprobs = (request.top_logprobs or 0) if self._scorer else request.top_logprobs
        job = Job(prompt, self, sampling, request.max_tokens, top_logprobs, allowed, cache_pool=request.cache_pool)
        if request.raw and request.raw.scored:
            return PromptScorer(job, request.raw, self._chat.tokenizer, self._emit).job
        heals = self._phase == self._on_answer_token and self._chat.needs_healing(request, self._prompt)
        return self._healed(job) if heals else job

    def _healed(self, job: Job) -> Job:
        """Token healing: the model writes the prompt's last token again, or a longer one that begins with it."""
        tokenizer, self._phase = self._chat.tokenizer, self._on_healed_token
        allowed = token_mask(tokenizer.extensions_of(job.prompt[-1]), tokenizer.size)
        return replace(job, prompt=job.prompt[:-1], allowed=allowed, max_tokens=job.max_tokens and job.max_tokens + 1)

    def on_start(self, cached_tokens: int) -> None:
        self._started_at = time.perf_counter()
        self._usage.cached_tokens = cached_tokens

    def on_prefill(self, done: int, total: int) -> None:
        held_back = self._usage.prompt_tokens - total  # the end of the prompt, which is healed or scored instead
        self._emit(Prefill(done + held_back, total + held_back, self._usage.cached_tokens))

    def on_token(self, token: int, logprobs: Logprobs | None) -> Steer | None:
        if not self._first_token_at:
            self._first_token_at = time.perf_counter()
        try:
            return self._score(self._scorer, token, logprobs) if self._scorer else self._phase(token, logprobs)
        except MiniCPMError as error:
            return self._stop(error)
        except Exception as error:  # one strange schema or reply must not end the other requests in the batch
            return self._stop(InvalidOutputError(f"The reply could not be followed ({type(error).__name__})."))

    def on_end(self, ending: Ending) -> None:
        outcome = self._outcome or ("stop" if ending == "stopped" else ending)
        if isinstance(outcome, MiniCPMError):
            self.on_error(outcome)
            return
        self._parser.close()
        if self._scorer:
            self._scorer.close()
        self._usage.completion_tokens = len(self._detokenizer.tokens)
        self._emit(Finished(outcome, self._usage, self._parser.stop_string, self._timings()))
        if outcome != "stop_string" and self._is_reusable_as_history():
            generated = [token for token in self._detokenizer.tokens if token not in self._stop_ids]
            self._chat.remember_reply(self._prompt, self._parser.message, generated)

    def on_error(self, error: MiniCPMError) -> None:
        self._emit(Failed.from_error(error))

    def _score(self, scorer: Scorer, token: int, logprobs: Logprobs | None) -> Steer | None:
        """Handles a token, and scores it unless it is retracted. The caller sees logprobs only if it asked for them."""
        phase_before = self._phase
        steer = self._phase(token, None if self._request.top_logprobs is None else logprobs)
        if logprobs and not (steer and steer.retract):
            in_reasoning = self._on_reasoning_token in (phase_before, self._phase)
            scorer.add(logprobs.chosen, in_reasoning, is_last=self._outcome in ("stop", "stop_string", "tool_calls"))
        return steer

    def _on_first_token(self, token: int, logprobs: Logprobs | None) -> Steer | None:
        """Handles the start of a reply in which the model decides whether to think."""
        assert self._think
        if token == self._think.open:
            self._detokenizer.tokens.append(token)
            self._phase = self._on_reasoning_token
            sampling = self._sampling
            return None if sampling.reasoning is sampling.answer else Steer(sampling=sampling.reasoning)
        if self._chat.tokenizer.piece(token).strip(b"\n"):
            self._phase = self._on_answer_token
        return self._on_answer_token(token, logprobs)

    def _on_healed_token(self, token: int, logprobs: Logprobs | None) -> Steer | None:
        """Handles the token that replaces a continued message's last one. Only what it adds belongs to the reply."""
        self._phase = self._on_token_after_healing
        if token == (replaced := self._prompt.tokens[-1]):
            return None
        if logprobs:
            self._parser.logprobs.append(self._detokenizer.token_logprob(token, logprobs))
        self._parser.add_text(self._detokenizer.append(token)[len(self._chat.tokenizer.piece(replaced)) :])
        return self._stop("stop_string") if self._parser.stop_string is not None else self._stop_at_max_tokens()

    def _on_token_after_healing(self, token: int, logprobs: Logprobs | None) -> Steer | None:
        steer = self._on_answer_token(token, logprobs)
        return steer if steer and (steer.stop or steer.retract) else self._stop_at_max_tokens() or steer

    def _stop_at_max_tokens(self) -> Steer | None:
        """Enforces the limit of a healed reply, whose job has room for one more token."""
        limit = self._request.max_tokens
        return self._stop("max_tokens") if limit and len(self._detokenizer.tokens) >= limit else None

    def _on_reasoning_token(self, token: int, logprobs: Logprobs | None) -> Steer | None:
        think = self._think
        assert think
        if token == think.close:
            self._detokenizer.tokens.append(token)
            return self._begin_answer(think.after_close if self._constrained else [])
        if token in self._stop_ids:
            return self._begin_answer([think.close, *think.after_close], retract=True)
        self._parser.add_reasoning(self._detokenizer.append(token))
        self._usage.reasoning_tokens += 1
        over_budget = self._usage.reasoning_tokens == self._request.thinking_budget
        if over_budget or self._detokenizer.is_looping(REASONING_LOOP):
            return self._begin_answer([*think.before_close, think.close, *think.after_close])
        return None

    def _begin_answer(self, forced: list[int], retract: bool = False) -> Steer | None:
        """Ends the reasoning. `forced` holds the closing tokens that the model did not write itself."""
        forced = forced[: self._detokenizer.remaining_tokens]
        self._detokenizer.begin_answer(forced)
        self._phase = self._on_answer_token
        sampling = None if self._sampling.reasoning is self._sampling.answer else self._sampling.answer
        if self._constrained:
            return self._constrained.advance(forced, sampling, retract)
        return Steer(forced=forced, sampling=sampling, retract=retract) if forced or sampling else None

    def _on_answer_token(self, token: int, logprobs: Logprobs | None) -> Steer | None:
        if self._constrained:
            return self._constrained.on_token(token, logprobs)
        detokenizer = self._detokenizer
        if token in self._stop_ids:
            detokenizer.tokens.append(token)
            return self._stop("stop")
        if token in self._openers:
            detokenizer.drop_pending_bytes()
            self._try_begin_call(detokenizer.append(token))
        else:
            if logprobs:
                self._parser.logprobs.append(detokenizer.token_logprob(token, logprobs))
            self._parser.add_text(detokenizer.append(token))
        if self._constrained:  # the token began a call
            return self._constrained.advance()
        if self._parser.stop_string is not None:
            return self._stop("stop_string")
        return self._stop("repetition") if detokenizer.is_looping(ANSWER_LOOP) else None

    def _try_begin_call(self, text: str) -> bool:
        """Starts constrained decoding if the grammar accepts `text` as the start of a tool call."""
        matcher = self._constraints.new_matcher()
        if not matcher.accept_text(text):
            return False
        self._start_constrained_decoding(matcher).begin_calls(text)
        return True

    def _start_constrained_decoding(self, matcher: GrammarMatcher) -> ConstrainedDecoder:
        self._constrained = ConstrainedDecoder(
            matcher, self._chat, self._constraints, self._detokenizer, self._parser, self._stop
        )
        return self._constrained

    def _stop(self, outcome: FinishReason | MiniCPMError) -> Steer:
        self._outcome = outcome
        return Steer(stop=True)

    def _is_reusable_as_history(self) -> bool:
        """Says whether the generated tokens form a complete turn with the same content as the parsed message."""
        request = self._request
        if request.ignore_eos or request.raw or continues_final_message(request) or self._detokenizer.pending_bytes:
            return False
        unfinished = self._phase == self._on_reasoning_token or self._parser.is_inside_call
        return bool(self._detokenizer.tokens) and not unfinished

    def _timings(self) -> Timings:
        now, tokens = time.perf_counter(), self._usage.completion_tokens
        first = self._first_token_at or now
        return Timings(
            queue_ms=(self._started_at - self._submitted_at) * 1000,
            ttft_ms=(first - self._submitted_at) * 1000,
            decode_ms=(now - first) * 1000,
            tokens_per_second=(tokens - 1) / (now - first) if tokens > 1 else 0.0,
        )
