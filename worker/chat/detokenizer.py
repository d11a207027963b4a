"""Incremental detokenisation of one reply."""

import codecs
from array import array

from minicpm_runtime.core.events import TokenLogprob
from minicpm_runtime.formats.tokenizer import Tokenizer
from minicpm_runtime.worker.chat.loop_guard import CHECK_INTERVAL_TOKENS, LoopLimit
from minicpm_runtime.worker.job import Logprobs

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Holds the tokens generated so far, and decodes each new one to text."""

    def __init__(self, tokenizer: Tokenizer, max_tokens: int, loop_guard: bool) -> None:
        self.tokens = array("I")
        self._tokenizer = tokenizer
        self._piece = tokenizer.piece
        self._max_tokens = max_tokens
        self._decoder = _Utf8Decoder("replace")
        self._answer_start = 0
        self._next_loop_check = CHECK_INTERVAL_TOKENS if loop_guard else max_tokens + 1

    @property
    def remaining_tokens(self) -> int:
        return self._max_tokens - len(self.tokens)

    @property
    def pending_bytes(self) -> bytes:
        """The bytes of a UTF-8 character that is not yet complete."""
        return self._decoder.getstate()[0]

    def append(self, token: int) -> str:
        """Adds a token, and returns the text that it completes."""
        self.tokens.append(token)
        return self._decoder.decode(self._piece(token))

    def drop_pending_bytes(self) -> None:
        self._decoder.reset()

    def begin_answer(self, forced: list[int]) -> None:
        """Adds the forced tokens that end the reasoning, and restarts loop detection after them."""
        self.tokens.extend(forced)
        self._answer_start = len(self.tokens)
        self.drop_pending_bytes()

    def is_looping(self, limit: LoopLimit) -> bool:
        if len(self.tokens) < self._next_loop_check:
            return False
        self._next_loop_check = len(self.tokens) + CHECK_INTERVAL_TOKENS
        return limit.is_reached(self.tokens, self._answer_start)

    def token_logprob(self, token: int, logprobs: Logprobs) -> TokenLogprob:
        return token_logprob(self._tokenizer, token, logprobs)


def token_logprob(tokenizer: Tokenizer, token: int, logprobs: Logprobs) -> TokenLogprob:
    top = [(tokenizer.piece(other), value) for other, value in logprobs.top]
    return TokenLogprob(tokenizer.piece(token), logprobs.chosen, top)
