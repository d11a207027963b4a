"""One request as an engine job: it follows the reply's tokens through thinking, answer and calls, and steers them."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

from minicpm_runtime.core.conversation import Request
from minicpm_runtime.core.errors import ContextOverflowError, InvalidOutputError, MiniCPMError
from minicpm_runtime.core.events import Event, Failed, Finished, FinishReason, Prefill, Timings, Usage
from minicpm_runtime.worker.chat.chat_format import ChatFormat, continues_reply, wants_thinking
from minicpm_runtime.worker.chat.constrained import Constrained
from minicpm_runtime.worker.chat.constraint import Constraint
from minicpm_runtime.worker.chat.loop_guard import ANSWER_LOOP, REASONING_LOOP
from minicpm_runtime.worker.chat.reply import Reply
from minicpm_runtime.worker.chat.reply_rules import ReplyRules
from minicpm_runtime.worker.chat.sampling import check_settings, resolve_sampling
from minicpm_runtime.worker.chat.written import Written
from minicpm_runtime.worker.job import Ending, Job, Logprobs, Steer


class Generation:
    """Each phase is a method that takes the next token. Returning None lets the engine keep its steps in flight."""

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
        self._rules = ReplyRules(request, chat.calls, chat.grammars, check_calls)
        room = min(request.max_tokens or window, window - len(self._prompt.tokens))
        self._written = Written(chat.tokenizer, room, request.loop_guard and not request.ignore_eos)

        toolbox = self._rules.toolbox
        openers = chat.opener_ids
        may_call = bool(toolbox.callable) and not request.ignore_eos
        self._openers = openers if may_call else []
        self._stop_ids = frozenset() if request.ignore_eos else chat.stop_ids
        banned = openers if toolbox.tools and not toolbox.callable else []
        self._sampling = resolve_sampling(request.sampling, chat.profile, wants_thinking(request), banned)
        self._think = None if request.ignore_eos else chat.think
        text_opener = chat.calls.openers[0] if may_call and not openers and not self._rules.binds_whole_answer else None
        trim_start = self._think is not None and not continues_reply(request)
        self._reply = Reply(emit, self._rules, request.stop, trim_start, text_opener, self._opens_call)
        self._constrained: Constrained | None = None
        self._outcome: FinishReason | MiniCPMError | None = None
        if self._rules.binds_whole_answer:
            self._rules.prepare()

    def prepare_calls(self) -> None:
        """Like the constructor, this may run on any thread. The rest is for the engine's."""
        if self._rules.toolbox.callable and not self._request.ignore_eos:
            with suppress(Exception):  # it is met again, and reported, if the model begins a call
                self._rules.prepare()

    @cached_property
    def job(self) -> Job:
        if self._rules.binds_whole_answer:
            self._constrain(self._rules.start())
        think, open_turn = self._think, self._prompt.open_turn
        sampling, also_allowed = self._sampling.answer, []
        self._phase: Callable[[int, Logprobs | None], Steer | None] = self._answer
        if think and think.close not in open_turn:
            if think.open in open_turn:
                self._phase, sampling = self._reasoning, self._sampling.reasoning
            elif wants_thinking(self._request) is not False:
                self._phase, also_allowed = self._undecided, [think.open]
        in_reasoning = self._phase == self._reasoning
        allowed = self._constrained.mask(*also_allowed) if self._constrained and not in_reasoning else None
        prompt, asked = self._prompt.tokens, self._request
        return Job(prompt, self, sampling, asked.max_tokens, asked.top_logprobs, allowed, transient=asked.transient)

    def on_start(self, cached_tokens: int) -> None:
        self._started_at = time.perf_counter()
        self._usage.cached_tokens = cached_tokens

    def on_prefill(self, done: int, total: int) -> None:
        self._emit(Prefill(done, total))

    def on_token(self, token: int, logprobs: Logprobs | None) -> Steer | None:
        if not self._first_token_at:
            self._first_token_at = time.perf_counter()
        try:
            return self._phase(token, logprobs)
        except MiniCPMError as error:
            return self._stop(error)
        except Exception as error:  # one strange schema or reply must not end the other requests in the batch
            return self._stop(InvalidOutputError(f"The reply could not be followed ({type(error).__name__})."))

    def on_end(self, ending: Ending) -> None:
        outcome = self._outcome or ("stop" if ending == "stopped" else ending)
        if isinstance(outcome, MiniCPMError):
            self.on_error(outcome)
            return
        self._reply.close()
        self._usage.completion_tokens = len(self._written.tokens)
        self._emit(Finished(outcome, self._usage, self._reply.stop_string, self._timings()))
        if outcome != "stop_string" and self._is_well_formed():
            written = [token for token in self._written.tokens if token not in self._stop_ids]
            self._chat.remember(self._prompt, self._reply.message, written)

    def on_error(self, error: MiniCPMError) -> None:
        self._emit(Failed.from_error(error))

    def _undecided(self, token: int, logprobs: Logprobs | None) -> Steer | None:
        assert self._think
        if token == self._think.open:
            self._written.tokens.append(token)
            self._phase = self._reasoning
            sampling = self._sampling
            return None if sampling.reasoning is sampling.answer else Steer(sampling=sampling.reasoning)
        if self._chat.tokenizer.piece(token).strip(b"\n"):
            self._phase = self._answer
        return self._answer(token, logprobs)

    def _reasoning(self, token: int, logprobs: Logprobs | None) -> Steer | None:
        think = self._think
        assert think
        if token == think.close:
            self._written.tokens.append(token)
            return self._begin_answer(think.after_close if self._constrained else [])
        if token in self._stop_ids:
            return self._begin_answer([think.close, *think.after_close], retract=True)
        self._reply.add_reasoning(self._written.add(token))
        self._usage.reasoning_tokens += 1
        if self._usage.reasoning_tokens == self._request.thinking_budget or self._written.is_looping(REASONING_LOOP):
            return self._begin_answer([*think.before_close, think.close, *think.after_close])
        return None

    def _begin_answer(self, forced: list[int], retract: bool = False) -> Steer | None:
        forced = forced[: self._written.room]
        self._written.begin_answer(forced)
        self._phase = self._answer
        sampling = None if self._sampling.reasoning is self._sampling.answer else self._sampling.answer
        if self._constrained:
            return self._constrained.advance(forced, sampling, retract)
        return Steer(forced=forced, sampling=sampling, retract=retract) if forced or sampling else None

    def _answer(self, token: int, logprobs: Logprobs | None) -> Steer | None:
        if self._constrained:
            return self._constrained.on_token(token, logprobs)
        written = self._written
        if token in self._stop_ids:
            written.tokens.append(token)
            return self._stop("stop")
        if token in self._openers:
            written.drop_begun_character()
            self._opens_call(written.add(token))
        else:
            if logprobs:
                self._reply.logprobs.append(written.describe(token, logprobs))
            self._reply.add_text(written.add(token))
        if self._constrained:  # the token began a call
            return self._constrained.advance()
        if self._reply.stop_string is not None:
            return self._stop("stop_string")
        return self._stop("repetition") if written.is_looping(ANSWER_LOOP) else None

    def _opens_call(self, text: str) -> bool:
        constraint = self._rules.start()
        if not constraint.accept_text(text):
            return False
        self._constrain(constraint).begin_calls(text)
        return True

    def _constrain(self, constraint: Constraint) -> Constrained:
        self._constrained = Constrained(constraint, self._chat, self._rules, self._written, self._reply, self._stop)
        return self._constrained

    def _stop(self, outcome: FinishReason | MiniCPMError) -> Steer:
        self._outcome = outcome
        return Steer(stop=True)

    def _is_well_formed(self) -> bool:
        """Whether the tokens written make a turn that says the same as the reply's message."""
        if self._request.ignore_eos or continues_reply(self._request) or self._written.begun_character:
            return False
        return bool(self._written.tokens) and self._phase != self._reasoning and not self._reply.is_inside_call

    def _timings(self) -> Timings:
        now, tokens = time.perf_counter(), self._usage.completion_tokens
        first = self._first_token_at or now
        return Timings(
            queue_ms=(self._started_at - self._submitted_at) * 1000,
            ttft_ms=(first - self._submitted_at) * 1000,
            decode_ms=(now - first) * 1000,
            tokens_per_second=(tokens - 1) / (now - first) if tokens > 1 else 0.0,
        )
