"""Tokens kept turn by turn, so that a long conversation pays only for what is new in it."""

import threading
from array import array
from collections import OrderedDict
from dataclasses import dataclass

from minicpm_runtime.worker.chat.template import ChatTemplate

_CAPACITY = 16 << 20  # characters and tokens together
_ENTRY_COST = 200

_Key = str | tuple[int, str]  # a turn's marked text; for a reply, also the hash of the turns before it


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: list[int]
    history_hash: int  # of the closed turns
    open_turn: list[int]  # the tokens after them, which the reply continues


class TurnCache:
    """Turns end at a control token, so each one has the same tokens wherever it stands."""

    def __init__(self, template: ChatTemplate, end_of_turn: int) -> None:
        self._template = template
        self._end_of_turn = end_of_turn
        self._separator = template.mark_of(end_of_turn)
        self._entries: OrderedDict[_Key, array[int]] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def encode(self, marked: str) -> Prompt:
        turns = marked.split(self._separator)
        known: list[array[int] | None] = []
        history_hash = 0
        with self._lock:
            for turn in turns[:-1]:
                known.append(self._get((history_hash, turn)) or self._get(turn))
                history_hash = hash((history_hash, turn))
            known.append(self._get(turns[-1]))
        missing = [turn for turn, tokens in zip(turns, known, strict=True) if tokens is None]
        fresh = dict(zip(missing, self._template.encode_all(missing), strict=True))
        whole = array("I")
        for turn, tokens in zip(turns, known, strict=True):
            open_turn = self._put(turn, fresh[turn]) if tokens is None else tokens
            whole += open_turn
            whole.append(self._end_of_turn)
        whole.pop()
        return Prompt(whole.tolist(), history_hash, open_turn.tolist())

    def remember_reply(self, prompt: Prompt, written: list[int], marked: str) -> None:
        """`marked` ends with the reply as a closed turn. When that turn follows this prompt, it is `written`."""
        *closed, _ = marked.split(self._separator)
        if closed:
            self._put((prompt.history_hash, closed[-1]), prompt.open_turn + written)

    def _get(self, key: _Key) -> "array[int] | None":
        tokens = self._entries.get(key)
        if tokens is not None:
            self._entries.move_to_end(key)
        return tokens

    def _put(self, key: _Key, tokens: list[int]) -> "array[int]":
        entry = array("I", tokens)
        with self._lock:
            if (replaced := self._entries.pop(key, None)) is not None:
                self._size -= _cost(key, replaced)
            self._entries[key] = entry
            self._size += _cost(key, entry)
            while self._size > _CAPACITY:
                self._size -= _cost(*self._entries.popitem(last=False))
        return entry


def _cost(key: _Key, tokens: "array[int]") -> int:
    return _ENTRY_COST + len(tokens) + len(key if isinstance(key, str) else key[1])
