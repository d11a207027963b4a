"""Makes ids unique and legal. Some upstreams count from 0 in each reply, and clients merge what shares an id."""

import hashlib
import os
import re
from collections import Counter
from functools import cached_property

import msgspec
from cachetools import LRUCache

from minicpm_runtime.core.conversation import Request, ToolCall

LEGAL_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
ID_FIELD = re.compile(rb'("(?:id|call_id)": ?)("(?:[^"\\]|\\.)*")')
RESPONSES_FRAME = re.compile(rb'"type": ?"response\.([\w.]+)"')
REPEAT_SUFFIX = "_minicpm-"
REMEMBERED_IDS = 16_384


def random_id() -> str:
    return os.urandom(12).hex()


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def upstream_id(relayed_id: str) -> str:
    """Returns the id as the upstream issued it, without the suffix that `RelayedIds` may have added."""
    return relayed_id.partition(REPEAT_SUFFIX)[0]


class RelayedIds:
    """Remembers the ids of the messages and items that upstreams sent, to give a repeated one a suffix."""

    def __init__(self) -> None:
        self._seen = LRUCache[int, None](REMEMBERED_IDS)

    def claim(self, wanted: bytes) -> bytes:
        """Returns the id to give the caller. Both ids are JSON strings, quotes included."""
        repeated = hash(wanted) in self._seen and wanted.endswith(b'"')
        self._seen[hash(wanted)] = None
        return wanted[:-1] + f'{REPEAT_SUFFIX}{random_id()}"'.encode() if repeated else wanted


def legal_id(call_id: str) -> str:
    return call_id if LEGAL_ID.fullmatch(call_id) else f"call_{digest(call_id)}"


class CallIds:
    """Keeps call ids legal, and unique across the conversation."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._given: dict[bytes, list[str]] = {}  # by the upstream's id as JSON, which several calls may share
        self._mentions: Counter[tuple[bytes, bytes]] = Counter()

    @cached_property
    def _taken(self) -> set[str]:
        return {part.id for message in self._request.messages for part in message.parts if isinstance(part, ToolCall)}

    def claim(self, wanted: str) -> str:
        usable = wanted not in self._taken and LEGAL_ID.fullmatch(wanted)
        call_id = wanted if usable else f"call_{random_id()}"
        self._taken.add(call_id)
        self._given.setdefault(msgspec.json.encode(wanted), []).append(call_id)
        return call_id

    def rewrite(self, data: bytes) -> bytes:
        """Puts the claimed ids into the upstream's own bytes. Call it on each piece after reading that piece."""
        if not any(wanted in data for wanted in self._given):
            return data
        return b"".join(map(self._rewrite_line, data.splitlines(keepends=True)))

    def _rewrite_line(self, line: bytes) -> bytes:
        """Replaces the nth mention of an id by the nth id claimed for it.

        Mentions are counted for each kind of frame, since Responses lists its calls in three: added, done, completed.
        """
        kind = RESPONSES_FRAME.search(line)

        def substitute(field: re.Match[bytes]) -> bytes:
            if not (given := self._given.get(field[2])):
                return field[0]
            place = kind[1] if kind else b"", field[0]
            self._mentions[place] += 1
            return field[1] + msgspec.json.encode(given[min(self._mentions[place], len(given)) - 1])

        return ID_FIELD.sub(substitute, line)
