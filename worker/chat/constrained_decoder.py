"""Constrained decoding: holds JSON output, or everything from the first tool call on, to a grammar."""

from collections.abc import Callable, Sequence

import numpy as np

from minicpm_runtime.core.conversation import Sampling
from minicpm_runtime.core.errors import InvalidOutputError
from minicpm_runtime.core.events import FinishReason
from minicpm_runtime.worker.chat.chat_format import ChatFormat
from minicpm_runtime.worker.chat.detokenizer import Detokenizer
from minicpm_runtime.worker.chat.grammar import GrammarMatcher
from minicpm_runtime.worker.chat.loop_guard import ANSWER_LOOP
from minicpm_runtime.worker.chat.output_constraints import OutputConstraints
from minicpm_runtime.worker.chat.output_parser import OutputParser
from minicpm_runtime.worker.chat.partial_json import PrefixViolation
from minicpm_runtime.worker.job import Logprobs, Steer, TokenMask

_MAX_REJECTIONS = 64  # of tokens in one reply; past this, only the finished value is validated


class ConstrainedDecoder:
    """Checks each sampled token against the grammar, and gives the engine token masks and forced tokens.

    Where most tokens are allowed, as inside a long string, no mask is computed and the engine runs ahead. A forbidden
    token is then retracted and sampled again under a mask. A model that has strayed once often does again, so the
    engine keeps that mask and runs ahead under it, for as long as the grammar's own mask stays equal to it.
    """

    def __init__(
        self,
        matcher: GrammarMatcher,
        chat: ChatFormat,
        constraints: OutputConstraints,
        detokenizer: Detokenizer,
        parser: OutputParser,
        stop: Callable[[FinishReason], Steer],
    ) -> None:
        self._matcher = matcher
        self._chat = chat
        self._constraints = constraints
        self._detokenizer = detokenizer
        self._parser = parser
        self._stop = stop
        self._in_calls = False
        self._output = ""  # the JSON so far, including what the parser holds back for stop strings
        self._masked = False  # whether the next token is drawn under a mask
        self._is_narrow = False  # whether most of the vocabulary is forbidden, so that every token needs a mask
        self._kept_mask: TokenMask | None = None  # the mask that the engine runs ahead under
        self._rejected: list[int] = []  # tokens that the grammar allows here and the schema does not
        self._rejections = 0

    def begin_calls(self, opening: str) -> None:
        """Takes over a call that the model began by itself, whose opening the grammar has already accepted."""
        self._in_calls = self._is_narrow = True
        self._parser.begin_calls()
        self._parser.add_call_text(opening, is_complete=False)

    def on_token(self, token: int, logprobs: Logprobs | None) -> Steer | None:
        matcher, ends_turn = self._matcher, token in self._chat.stop_ids
        if ends_turn and matcher.is_accepting:
            self._detokenizer.tokens.append(token)
            return self._finish()
        if ends_turn or not matcher.accept(token):
            if self._masked:
                raise InvalidOutputError("The model chose a token that its grammar forbids.")
            mask = self.mask()
            self._kept_mask = None if self._is_narrow else mask
            return Steer(retract=True, allowed=mask, keep_mask=not self._is_narrow)
        if self._constraints.validates_incrementally and (violation := self._violation(token)):
            matcher.rollback()
            return self._reject(token, violation)
        self._rejected.clear()
        if logprobs and not self._in_calls:
            self._parser.logprobs.append(self._detokenizer.token_logprob(token, logprobs))
        self._add_text(self._detokenizer.append(token))
        return self._stop("repetition") if self._detokenizer.is_looping(ANSWER_LOOP) else self.advance()

    def advance(
        self, forced: Sequence[int] = (), sampling: Sampling | None = None, retract: bool = False
    ) -> Steer | None:
        """Appends the tokens that the grammar forces, and returns what the engine must do next, if anything."""
        self._masked = False
        if self._constraints.jump_forward and (
            skipped := self._matcher.consume_forced_tokens(self._detokenizer.remaining_tokens)
        ):
            self._add_text("".join(map(self._detokenizer.append, skipped)))
            forced = [*forced, *skipped]
        if self._parser.stop_string is not None:
            return self._stop("stop_string")
        if self._matcher.is_terminated:
            return self._finish()
        mask_changed = self._kept_mask is not None and not np.array_equal(self._kept_mask, self._matcher.mask())
        if forced or sampling or retract or self._is_narrow or mask_changed:
            return Steer(forced=forced, allowed=self.mask(), sampling=sampling, retract=retract)
        return None

    def mask(self, *also: int) -> TokenMask:
        """Returns the mask for the next token, which also allows the tokens in `also`."""
        mask = self._matcher.mask(*also)
        self._masked, self._kept_mask = True, None
        self._is_narrow = int(np.bitwise_count(mask).sum()) < self._chat.tokenizer.size // 2
        return mask

    def _starts_call(self, text: str) -> bool:
        return text.startswith("<") and not self._parser.has_text  # JSON never starts with "<"

    def _add_text(self, piece: str) -> None:
        if not self._in_calls and self._starts_call(piece):
            self._in_calls = True
            self._parser.begin_calls()
        if self._in_calls:
            self._parser.add_call_text(piece, self._matcher.is_accepting)
        else:
            self._output += piece
            self._parser.add_text(piece)

    def _violation(self, token: int) -> PrefixViolation | None:
        """Checks the token, and the text that it forces, against the schema keywords that the grammar lacks."""
        forced = self._matcher.forced_bytes()
        text = (self._detokenizer.pending_bytes + self._chat.tokenizer.piece(token) + forced).decode(errors="replace")
        number_ended = text[-1:].isdigit() and not forced and not self._matcher.allows_any("0123456789.")
        if self._in_calls or self._starts_call(text):
            return self._constraints.call_violation(self._parser.pending_call_text + text, number_ended)
        return self._constraints.output_violation(self._output + text, number_ended)

    def _reject(self, token: int, violation: PrefixViolation) -> Steer:
        """Retracts a token that breaks the schema, and masks it out for the next attempt."""
        self._rejected.append(token)
        self._rejections += 1
        allowed = np.unpackbits(self.mask().view(np.uint8), bitorder="little")
        allowed[self._rejected] = 0
        if violation == "too long":
            allowed[~np.isin(np.arange(len(allowed)), self._chat.string_closers)] = 0
        if self._rejections > _MAX_REJECTIONS or not allowed.any():
            self._constraints.validates_incrementally = False  # validating the finished value reports the violation
            return Steer(retract=True, allowed=self.mask())
        return Steer(retract=True, allowed=np.packbits(allowed, bitorder="little").view(np.uint32))

    def _finish(self) -> Steer:
        if self._in_calls:
            return self._stop("tool_calls")
        self._constraints.check_output(self._output)
        return self._stop("stop")
