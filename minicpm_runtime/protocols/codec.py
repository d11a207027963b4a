"""What a protocol is: pure functions and state machines between its bytes and the neutral conversation and events."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import msgspec
from msgspec import Struct

from minicpm_runtime.core.conversation import JsonObject, Request
from minicpm_runtime.core.events import Event, Failed
from minicpm_runtime.protocols.ids import RelayedIds
from minicpm_runtime.protocols.parsing import Fields
from minicpm_runtime.protocols.reader import Reader
from minicpm_runtime.protocols.reply import Reply


class Decoded(Struct):
    """A caller's request, in neutral form and as it came."""

    request: Request
    fields: Fields
    dropped: list[str]  # what the neutral form has no place for
    upstream_state: str | None = None  # a field that refers to history which only an upstream holds
    stream_usage: bool = True
    warms_cache: bool = False  # the caller wants the prompt read, and no reply
    store: bool = False
    previous_id: str | None = None
    conversation: str | None = None


class Writer(ABC):
    """Events to one caller's bytes. `relay` takes the place of `write` when the upstream speaks the same protocol."""

    def __init__(self, decoded: Decoded, ids: RelayedIds) -> None:
        self.decoded = decoded
        self._ids = ids
        self.model = "pending"

    @abstractmethod
    def whole(self, reply: Reply) -> bytes: ...

    @abstractmethod
    def write(self, events: list[Event]) -> bytes: ...

    @abstractmethod
    def heartbeat(self) -> bytes: ...

    @abstractmethod
    def relay(self, frames: bytes) -> bytes: ...

    @abstractmethod
    def relay_whole(self, body: bytes) -> bytes: ...


@dataclass(frozen=True)
class Codec:
    """The encoders append to their `list[str]` whatever they had to leave out."""

    format: str
    decode_request: Callable[[bytes], Decoded]
    encode_request: Callable[[Request, bool, list[str]], JsonObject]  # the flag allows local servers' own fields
    replay_request: Callable[[Decoded, list[str]], JsonObject]
    encode_error: Callable[[Failed], JsonObject]
    writer: Callable[[Decoded, RelayedIds], Writer]
    reader: Callable[[Request], Reader]
    required_fields: Mapping[str, object]  # with the value to send when nobody gave one

    def apply_settings(self, body: JsonObject, defaults: JsonObject, effort: str | None) -> None:
        """A target's `extra_body` and `reasoning_effort`."""
        for name, value in (*defaults.items(), *self.required_fields.items()):
            body.setdefault(name, value)
        if effort and self.format == "openai_chat":
            body["reasoning_effort"] = effort
        elif effort:
            given = msgspec.json.decode(msgspec.json.encode(body.get("reasoning")))
            body["reasoning"] = {**(given or {}), "effort": effort}
