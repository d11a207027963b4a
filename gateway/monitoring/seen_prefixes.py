"""Measures the theoretical cache hit rate: the share of each prompt that its model had been sent before."""

import os

import msgspec
from cachetools import LRUCache

from minicpm_runtime.core.conversation import Request

VARIABLE = "SWITCHYARD_THEORETICAL_CACHE"
MAX_PREFIXES = 200_000


class SeenPrefixes:
    def __init__(self) -> None:
        self._seen = LRUCache[int, None](MAX_PREFIXES)

    @classmethod
    def if_enabled(cls) -> "SeenPrefixes | None":
        """Returns an instance if the environment asks for one. It is off by default, since it reads every prompt."""
        return cls() if os.environ.get(VARIABLE, "").strip().lower() in ("1", "true", "yes", "on") else None

    def share_seen(self, model: str, request: Request) -> float:
        """Returns the share of the prompt's bytes in a prefix that was seen before, and remembers the prompt."""
        key, seen, total = hash(model), 0, 0
        for piece in map(msgspec.json.encode, (request.tools, *request.messages)):
            key, total = hash((key, piece)), total + len(piece)
            if key in self._seen:
                seen = total
            self._seen[key] = None
        return seen / total
