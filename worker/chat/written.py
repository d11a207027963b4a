"""The tokens of a reply so far, and the text that each one adds."""

import codecs
from array import array

from minicpm_runtime.core.events import TokenLogprob
from minicpm_runtime.formats.tokenizer import Tokenizer
from minicpm_runtime.worker.chat.loop_guard import CHECK_INTERVAL, LoopLimit
from minicpm_runtime.worker.job import Logprobs

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Written:
    def __init__(self, tokenizer: Tokenizer, limit: int, loop_guard: bool) -> None:
        self.tokens = array("I")
        self._piece = tokenizer.piece
        self._limit = limit
        self._decoder = _Utf8Decoder("replace")
        self._answer_start = 0
        self._next_loop_check = CHECK_INTERVAL if loop_guard else limit + 1

    @property
    def room(self) -> int:
        return self._limit - len(self.tokens)

    @property
    def begun_character(self) -> bytes:
        return self._decoder.getstate()[0]

    def add(self, token: int) -> str:
        self.tokens.append(token)
        return self._decoder.decode(self._piece(token))

    def drop_begun_character(self) -> None:
        self._decoder.reset()

    def begin_answer(self, forced: list[int]) -> None:
        self.tokens.extend(forced)
        self._answer_start = len(self.tokens)
        self.drop_begun_character()

    def is_looping(self, limit: LoopLimit) -> bool:
        if len(self.tokens) < self._next_loop_check:
            return False
        self._next_loop_check = len(self.tokens) + CHECK_INTERVAL
        return limit.is_reached(self.tokens, self._answer_start)

    def describe(self, token: int, logprobs: Logprobs) -> TokenLogprob:
        top = [(self._piece(other), value) for other, value in logprobs.top]
        return TokenLogprob(self._piece(token), logprobs.chosen, top)
