"""The part of a reply that a grammar governs: JSON output, or everything from the first call on."""

from collections.abc import Callable, Sequence

import numpy as np

from minicpm_runtime.core.conversation import Sampling
from minicpm_runtime.core.errors import InvalidOutputError
from minicpm_runtime.core.events import FinishReason
from minicpm_runtime.worker.chat.chat_format import ChatFormat
from minicpm_runtime.worker.chat.constraint import Constraint
from minicpm_runtime.worker.chat.json_prefix import Breach
from minicpm_runtime.worker.chat.loop_guard import ANSWER_LOOP
from minicpm_runtime.worker.chat.reply import Reply
from minicpm_runtime.worker.chat.reply_rules import ReplyRules
from minicpm_runtime.worker.chat.written import Written
from minicpm_runtime.worker.job import Logprobs, Steer, TokenMask

_MAX_REFUSALS = 64  # a model that keeps trying to break a rule would otherwise ramble on


class Constrained:
    def __init__(
        self,
        constraint: Constraint,
        chat: ChatFormat,
        rules: ReplyRules,
        written: Written,
        reply: Reply,
        stop: Callable[[FinishReason], Steer],
    ) -> None:
        self._constraint = constraint
        self._chat = chat
        self._rules = rules
        self._written = written
        self._reply = reply
        self._stop = stop
        self._in_calls = False
        self._output = ""  # the JSON so far, with what the reply holds back for stop strings
        self._masked = False  # whether the next token is drawn under a mask
        self._keep_masking = False
        self._refused: list[int] = []  # tokens that the grammar allows here and the schema does not
        self._refusals = 0

    def begin_calls(self, opening: str) -> None:
        """For a call that the model began by itself, and whose opening the grammar has accepted."""
        self._in_calls = self._keep_masking = True
        self._reply.begin_calls()
        self._reply.add_call_text(opening, is_complete=False)

    def on_token(self, token: int, logprobs: Logprobs | None) -> Steer | None:
        constraint, ends_turn = self._constraint, token in self._chat.stop_ids
        if ends_turn and constraint.may_end:
            self._written.tokens.append(token)
            return self._finish()
        if ends_turn or not constraint.accept(token):
            if self._masked:
                raise InvalidOutputError("The model chose a token that its grammar forbids.")
            return Steer(retract=True, allowed=self.mask())
        if self._rules.needs_watching and (broken := self._breach(token)):
            constraint.take_back()
            return self._refuse(token, broken)
        self._refused.clear()
        if logprobs and not self._in_calls:
            self._reply.logprobs.append(self._written.describe(token, logprobs))
        self._add(self._written.add(token))
        return self._stop("repetition") if self._written.is_looping(ANSWER_LOOP) else self.advance()

    def advance(
        self, forced: Sequence[int] = (), sampling: Sampling | None = None, retract: bool = False
    ) -> Steer | None:
        """Skips over forced tokens. Where nearly any token fits, it lets the engine run on and checks behind it."""
        self._masked = False
        if self._rules.skips_forced and (skipped := self._constraint.take_forced(self._written.room)):
            self._add("".join(map(self._written.add, skipped)))
            forced = [*forced, *skipped]
        if self._reply.stop_string is not None:
            return self._stop("stop_string")
        if self._constraint.has_ended:
            return self._finish()
        if forced or sampling or retract or self._keep_masking:
            return Steer(forced=forced, allowed=self.mask(), sampling=sampling, retract=retract)
        return None

    def mask(self, *also: int) -> TokenMask:
        mask = self._constraint.mask(*also)
        self._masked = True
        self._keep_masking = int(np.bitwise_count(mask).sum()) < self._chat.tokenizer.size // 2
        return mask

    def _opens_calls(self, text: str) -> bool:
        return text.startswith("<") and not self._reply.has_text  # JSON never starts so

    def _add(self, piece: str) -> None:
        if not self._in_calls and self._opens_calls(piece):
            self._in_calls = True
            self._reply.begin_calls()
        if self._in_calls:
            self._reply.add_call_text(piece, self._constraint.may_end)
        else:
            self._output += piece
            self._reply.add_text(piece)

    def _breach(self, token: int) -> Breach | None:
        """The rule beyond the grammar that this token breaks, with the text that must follow it."""
        forced = self._constraint.forced_bytes()
        text = (self._written.begun_character + self._chat.tokenizer.piece(token) + forced).decode(errors="replace")
        number_ended = text[-1:].isdigit() and not forced and not self._constraint.allows_any("0123456789.")
        if self._in_calls or self._opens_calls(text):
            return self._rules.call_breach(self._reply.open_call + text, number_ended)
        return self._rules.output_breach(self._output + text, number_ended)

    def _refuse(self, token: int, broken: Breach) -> Steer:
        self._refused.append(token)
        self._refusals += 1
        allowed = np.unpackbits(self.mask().view(np.uint8), bitorder="little")
        allowed[self._refused] = 0
        if broken == "too long":
            allowed[~np.isin(np.arange(len(allowed)), self._chat.string_closers)] = 0
        if self._refusals > _MAX_REFUSALS or not allowed.any():
            self._rules.needs_watching = False  # the check of the finished value says what is wrong
            return Steer(retract=True, allowed=self.mask())
        return Steer(retract=True, allowed=np.packbits(allowed, bitorder="little").view(np.uint32))

    def _finish(self) -> Steer:
        if self._in_calls:
            return self._stop("tool_calls")
        self._rules.check_output(self._output)
        return self._stop("stop")
