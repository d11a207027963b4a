"""An agent's session, as its headers describe it, and a bounded cache of what routes remember about sessions."""

from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import Any, Generic, TypeVar

import msgspec
from cachetools import LRUCache

V = TypeVar("V")

MAX_SESSIONS = 4096
IDLE_SECONDS = 3600.0

# `codex.X` is the field X of the JSON header x-codex-turn-metadata.
_SESSION = (
    "x-switchyard-session-id",
    "x-claude-code-session-id",
    "x-nemo-relay-session-id",
    "x-session-id",
    "codex.session_id",
    "session-id",
)
_AGENT = (
    "x-switchyard-agent-id",
    "x-claude-code-agent-id",
    "x-nemo-relay-subagent-id",
    "x-dynamo-session-id",
    "codex.thread_id",
    "thread-id",
)
_PARENT = (
    "x-switchyard-parent-agent-id",
    "x-dynamo-parent-session-id",
    "codex.parent_thread_id",
    "x-codex-parent-thread-id",
    "x-claude-code-parent-agent-id",
)
_DELEGATING_KINDS = ("collab_spawn", "thread_spawn", "review")
_TRUE, _FALSE = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


class Session:
    """Reads the session, agent and task of a request from its headers."""

    def __init__(self, headers: Mapping[str, str]) -> None:
        self._headers = headers

    def header(self, *names: str) -> str | None:
        """Returns the value of the first of these headers that is not empty."""
        for name in names:
            value = (
                self._codex.get(name.removeprefix("codex.")) if name.startswith("codex.") else self._headers.get(name)
            )
            if isinstance(value, str) and (value := value.strip()):
                return value
        return None

    @cached_property
    def id(self) -> str | None:
        return self.header(*_SESSION)

    @cached_property
    def agent(self) -> str | None:
        return self.header(*_AGENT)

    @property
    def task(self) -> str | None:
        return self.header("x-switchyard-task-id", "codex.task_id", "x-task-id")

    @cached_property
    def final(self) -> bool:
        return (self.header("x-switchyard-session-final", "x-dynamo-session-final") or "").lower() in _TRUE

    @cached_property
    def delegated(self) -> bool:
        declared = (self.header("x-switchyard-is-subagent") or "").lower()
        if declared in _FALSE:
            return False
        if kind := self.header("codex.subagent_kind", "x-openai-subagent"):
            return kind in _DELEGATING_KINDS
        spawned = self.header("codex.thread_source") == "subagent" and self.header(*_PARENT)
        return bool(declared in _TRUE or self.header("x-claude-code-agent-id") or spawned)

    @cached_property
    def key(self) -> Hashable | None:
        """The key of a sticky routing choice: the session, or one sub-agent in it."""
        if self.id is None or not self.delegated:
            return self.id
        return (self.id, self.agent) if self.agent else None

    @cached_property
    def _codex(self) -> dict[str, Any]:
        text = self._headers.get("x-codex-turn-metadata")
        try:
            return msgspec.json.decode(text, type=dict[str, Any]) if text else {}
        except (ValueError, RecursionError):
            return {}


class SessionCache(Generic[V]):
    """Keeps a value for each of the most recent keys, until it goes idle. It stores hashes, so keys may be long."""

    def __init__(self, idle_seconds: float = float("inf")) -> None:
        self._idle_seconds = idle_seconds
        self._entries = LRUCache[int, tuple[V, float]](MAX_SESSIONS)

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable | None, now: float) -> V | None:
        entry = self._entries.pop(hash(key), None)
        if entry is None or now - entry[1] > self._idle_seconds:
            return None
        self.put(key, entry[0], now)
        return entry[0]

    def put(self, key: Hashable | None, value: V, now: float) -> None:
        if key is not None:
            self._entries[hash(key)] = value, now

    def discard(self, key: Hashable | None) -> None:
        self._entries.pop(hash(key), None)
