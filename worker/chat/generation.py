"""One request as an engine job: it follows the reply's tokens through thinking, answer and calls, and steers them."""

import codecs
import time
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np

from minicpm_runtime.conversation import Request, Sampling
from minicpm_runtime.errors import ContextOverflowError, InvalidOutputError, MiniCPMError
from minicpm_runtime.events import Event, Failed, Finished, FinishReason, Prefill, Timings, TokenLogprob, Usage
from minicpm_runtime.worker.chat.chat_format import ChatFormat, continues_reply, wants_thinking
from minicpm_runtime.worker.chat.constraint import Constraint
from minicpm_runtime.worker.chat.json_prefix import Breach
from minicpm_runtime.worker.chat.loop_guard import ANSWER_LOOP, CHECK_INTERVAL, REASONING_LOOP, LoopLimit
from minicpm_runtime.worker.chat.reply import Reply
from minicpm_runtime.worker.chat.reply_rules import ReplyRules
from minicpm_runtime.worker.chat.sampling import check_settings, resolve_sampling
from minicpm_runtime.worker.job import Ending, Job, Logprobs, Steer, TokenMask

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_MAX_REFUSALS = 64  # a model that keeps trying to break a rule would otherwise ramble on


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
        self._rules = ReplyRules(request, chat.calls, chat.grammars, check_calls)
        self._prompt = chat.prompt(request)
        self._usage = Usage(prompt_tokens=len(self._prompt.tokens))
        if len(self._prompt.tokens) > window:
            raise ContextOverflowError(len(self._prompt.tokens), window)
        self._room = min(request.max_tokens or window, window - len(self._prompt.tokens))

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
        self._reply = Reply(emit, self._rules, request.stop, text_opener, trim_start)

        self._written = array("I")
        self._decoder = _Utf8Decoder("replace")
        self._answer_start = 0
        self._next_loop_check = CHECK_INTERVAL if request.loop_guard and not request.ignore_eos else self._room + 1
        self._constraint: Constraint | None = None
        self._refused: list[int] = []  # tokens that the grammar allows here and the schema does not
        self._refusals = 0
        self._in_calls = False
        self._output = ""  # the JSON so far, with what the reply holds back for stop strings
        self._masked = False  # whether the next token is drawn under a mask
        self._keep_masking = False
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
            self._constraint = self._rules.start()
        think, open_turn = self._think, self._prompt.open_turn
        sampling, also_allowed = self._sampling.answer, []
        self._phase: Callable[[int, Logprobs | None], Steer | None] = self._answer
        if think and think.close not in open_turn:
            if think.open in open_turn:
                self._phase, sampling = self._reasoning, self._sampling.reasoning
            elif wants_thinking(self._request) is not False:
                self._phase, also_allowed = self._undecided, [think.open]
        allowed = self._mask(*also_allowed) if self._constraint and self._phase != self._reasoning else None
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
        self._emit(Finished(outcome, self._final_usage(), self._reply.stop_string, self._timings()))
        if outcome != "stop_string" and self._is_well_formed():
            written = [token for token in self._written if token not in self._stop_ids]
            self._chat.remember(self._prompt, self._reply.message, written)

    def on_error(self, error: MiniCPMError) -> None:
        self._emit(Failed.from_error(error))

    def _undecided(self, token: int, logprobs: Logprobs | None) -> Steer | None:
        assert self._think
        if token == self._think.open:
            self._written.append(token)
            self._phase, self._masked = self._reasoning, False
            sampling = self._sampling
            return None if sampling.reasoning is sampling.answer else Steer(sampling=sampling.reasoning)
        if self._chat.tokenizer.piece(token).strip(b"\n"):
            self._phase = self._answer
        return self._answer(token, logprobs)

    def _reasoning(self, token: int, logprobs: Logprobs | None) -> Steer | None:
        think = self._think
        assert think
        if token == think.close:
            self._written.append(token)
            return self._begin_answer(think.after_close if self._constraint else [])
        if token in self._stop_ids:
            return self._begin_answer([think.close, *think.after_close], retract=True)
        self._reply.add_reasoning(self._write(token))
        self._usage.reasoning_tokens += 1
        if self._usage.reasoning_tokens == self._request.thinking_budget or self._is_looping(REASONING_LOOP):
            return self._begin_answer([*think.before_close, think.close, *think.after_close])
        return None

    def _begin_answer(self, forced: list[int], retract: bool = False) -> Steer | None:
        forced = forced[: self._room - len(self._written)]
        self._written.extend(forced)
        self._phase, self._answer_start = self._answer, len(self._written)
        self._decoder.reset()
        sampling = None if self._sampling.reasoning is self._sampling.answer else self._sampling.answer
        if self._constraint:
            return self._follow_grammar(forced, sampling, retract)
        return Steer(forced=forced, sampling=sampling, retract=retract) if forced or sampling else None

    def _answer(self, token: int, logprobs: Logprobs | None) -> Steer | None:
        if self._constraint:
            return self._constrained(self._constraint, token, logprobs)
        if token in self._stop_ids:
            self._written.append(token)
            return self._stop("stop")
        if token in self._openers:
            self._decoder.reset()
            self._opens_call(self._write(token))
        else:
            if logprobs:
                self._reply.logprobs.append(self._describe(token, logprobs))
            self._reply.add_text(self._write(token), self._opens_call)
        if self._constraint:
            return self._follow_grammar()
        if self._reply.stop_string is not None:
            return self._stop("stop_string")
        return self._stop("repetition") if self._is_looping(ANSWER_LOOP) else None

    def _opens_call(self, text: str) -> bool:
        constraint = self._rules.start()
        if not constraint.accept_text(text):
            return False
        self._constraint, self._in_calls, self._keep_masking = constraint, True, True
        self._reply.begin_calls()
        self._reply.add_call_text(text, is_complete=False)
        return True

    def _constrained(self, constraint: Constraint, token: int, logprobs: Logprobs | None) -> Steer | None:
        if token in self._stop_ids and constraint.may_end:
            self._written.append(token)
            return self._stop_at_grammar_end()
        if token in self._stop_ids or not constraint.accept(token):
            if self._masked:
                raise InvalidOutputError("The model chose a token that its grammar forbids.")
            return Steer(retract=True, allowed=self._mask())
        if self._rules.needs_watching and (broken := self._breach(constraint, token)):
            constraint.take_back()
            return self._refuse(token, broken)
        self._masked = False
        self._refused.clear()
        if logprobs and not self._in_calls:
            self._reply.logprobs.append(self._describe(token, logprobs))
        self._add_constrained(self._write(token), constraint.may_end)
        return self._stop("repetition") if self._is_looping(ANSWER_LOOP) else self._follow_grammar()

    def _breach(self, constraint: Constraint, token: int) -> Breach | None:
        """The rule beyond the grammar that this token breaks, with the text that must follow it."""
        forced = constraint.forced_bytes()
        text = (self._decoder.getstate()[0] + self._chat.tokenizer.piece(token) + forced).decode(errors="replace")
        number_ended = text[-1:].isdigit() and not forced and not constraint.allows_any("0123456789.")
        if self._in_calls or (text.startswith("<") and not self._reply.has_text):
            return self._rules.call_breach(self._reply.open_call + text, number_ended)
        return self._rules.output_breach(self._output + text, number_ended)

    def _refuse(self, token: int, broken: Breach) -> Steer:
        self._refused.append(token)
        self._refusals += 1
        allowed = np.unpackbits(self._mask().view(np.uint8), bitorder="little")
        allowed[self._refused] = 0
        if broken == "too long":
            allowed[~np.isin(np.arange(len(allowed)), self._chat.string_closers)] = 0
        if self._refusals > _MAX_REFUSALS or not allowed.any():
            self._rules.needs_watching = False  # the check of the finished value says what is wrong
            return Steer(retract=True, allowed=self._mask())
        return Steer(retract=True, allowed=np.packbits(allowed, bitorder="little").view(np.uint32))

    def _add_constrained(self, piece: str, may_end: bool) -> None:
        if not self._in_calls and piece.startswith("<") and not self._reply.has_text:  # JSON never starts so
            self._in_calls = True
            self._reply.begin_calls()
        if self._in_calls:
            self._reply.add_call_text(piece, may_end)
        else:
            self._output += piece
            self._reply.add_text(piece, self._opens_call)

    def _follow_grammar(
        self, forced: Sequence[int] = (), sampling: Sampling | None = None, retract: bool = False
    ) -> Steer | None:
        """Skips over forced tokens. Where nearly any token fits, it lets the engine run on and checks behind it."""
        constraint = self._constraint
        assert constraint
        if self._request.top_logprobs is None:  # a token that is not sampled has no log-probability
            skipped = constraint.take_forced(self._room - len(self._written))
            if skipped:
                self._add_constrained("".join(map(self._write, skipped)), constraint.may_end)
                forced = [*forced, *skipped]
        if self._reply.stop_string is not None:
            return self._stop("stop_string")
        if constraint.has_ended:
            return self._stop_at_grammar_end()
        if forced or sampling or retract or self._keep_masking:
            return Steer(forced=forced, allowed=self._mask(), sampling=sampling, retract=retract)
        return None

    def _mask(self, *also: int) -> TokenMask:
        assert self._constraint
        mask = self._constraint.mask(*also)
        self._masked = True
        self._keep_masking = int(np.bitwise_count(mask).sum()) < self._chat.tokenizer.size // 2
        return mask

    def _stop_at_grammar_end(self) -> Steer:
        if self._in_calls:
            return self._stop("tool_calls")
        self._rules.check_output(self._output)
        return self._stop("stop")

    def _stop(self, outcome: FinishReason | MiniCPMError) -> Steer:
        self._outcome = outcome
        return Steer(stop=True)

    def _write(self, token: int) -> str:
        self._written.append(token)
        return self._decoder.decode(self._chat.tokenizer.piece(token))

    def _is_looping(self, limit: LoopLimit) -> bool:
        if len(self._written) < self._next_loop_check:
            return False
        self._next_loop_check = len(self._written) + CHECK_INTERVAL
        return limit.is_reached(self._written, self._answer_start)

    def _is_well_formed(self) -> bool:
        """Whether the tokens written make a turn that says the same as the reply's message."""
        if self._request.ignore_eos or continues_reply(self._request) or self._decoder.getstate()[0]:
            return False
        return bool(self._written) and self._phase != self._reasoning and not self._reply.is_inside_call

    def _describe(self, token: int, logprobs: Logprobs) -> TokenLogprob:
        piece = self._chat.tokenizer.piece
        return TokenLogprob(piece(token), logprobs.chosen, [(piece(other), value) for other, value in logprobs.top])

    def _final_usage(self) -> Usage:
        self._usage.completion_tokens = len(self._written)
        return self._usage

    def _timings(self) -> Timings:
        now = time.perf_counter()
        first = self._first_token_at or now
        return Timings(
            queue_ms=(self._started_at - self._submitted_at) * 1000,
            ttft_ms=(first - self._submitted_at) * 1000,
            decode_ms=(now - first) * 1000,
            tokens_per_second=(len(self._written) - 1) / (now - first) if len(self._written) > 1 else 0.0,
        )
