"""Caches a conversation's tokens turn by turn, so that only its new turns are tokenised."""

import threading
from array import array
from dataclasses import dataclass

from cachetools import LRUCache

from minicpm_runtime.core.errors import ContextOverflowError
from minicpm_runtime.formats.chat_template import ChatTemplate
from minicpm_runtime.formats.tokenizer import TokenLimitError

_CAPACITY = 16 << 20  # characters and tokens together
_ENTRY_COST = 200  # an entry's own overhead, in the same unit

_Key = str | tuple[int, str]  # a turn's marked text; for a reply, also the hash of the turns before it


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: list[int]
    history_hash: int  # of the closed turns
    open_turn: list[int]  # the tokens after them, which the reply continues


@dataclass(frozen=True, slots=True)
class _Entry:
    tokens: "array[int]"
    cost: int


class TokenizationCache:
    """Maps a turn's rendered text to its tokens. Turns end at a control token, so each can be tokenised alone."""

    def __init__(self, template: ChatTemplate, end_of_turn: int) -> None:
        self._template = template
        self._end_of_turn = end_of_turn
        self._separator = template.mark_of(end_of_turn)
        self._entries = LRUCache[_Key, _Entry](_CAPACITY, getsizeof=lambda entry: entry.cost)
        self._lock = threading.Lock()

    def encode(self, marked: str, window: int | None) -> Prompt:
        """Tokenises a rendered prompt. One far past `window` is refused early, with an estimated count."""
        turns = marked.split(self._separator)
        known: list[_Entry | None] = []
        history_hash = 0
        with self._lock:
            for turn in turns[:-1]:
                known.append(self._entries.get((history_hash, turn)) or self._entries.get(turn))
                history_hash = hash((history_hash, turn))
            known.append(self._entries.get(turns[-1]))
        missing = [turn for turn, entry in zip(turns, known, strict=True) if entry is None]
        try:
            fresh = dict(zip(missing, self._template.encode_all(missing, window), strict=True))
        except TokenLimitError as error:
            cached = sum(len(entry.tokens) for entry in known if entry)
            raise ContextOverflowError(cached + error.estimated_tokens, window or 0) from None
        whole = array("I")
        for turn, entry in zip(turns, known, strict=True):
            open_turn = (entry or self._put(turn, fresh[turn])).tokens
            whole += open_turn
            whole.append(self._end_of_turn)
        whole.pop()
        return Prompt(whole.tolist(), history_hash, open_turn.tolist())

    def remember_reply(self, prompt: Prompt, generated: list[int], marked: str) -> None:
        """Records that after this prompt, the last closed turn of `marked` has the tokens `generated`."""
        *closed, _ = marked.split(self._separator)
        if closed:
            self._put((prompt.history_hash, closed[-1]), prompt.open_turn + generated)

    def _put(self, key: _Key, tokens: list[int]) -> _Entry:
        text = key if isinstance(key, str) else key[1]
        entry = _Entry(array("I", tokens), _ENTRY_COST + len(tokens) + len(text))
        if entry.cost <= _CAPACITY:
            with self._lock:
                self._entries[key] = entry
        return entry
