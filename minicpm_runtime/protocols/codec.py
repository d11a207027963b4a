"""The interface of a protocol: pure functions and state machines between its bytes and the neutral types."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import msgspec
from msgspec import Struct

from minicpm_runtime.core.conversation import JsonObject, Request
from minicpm_runtime.core.errors import InvalidRequestError
from minicpm_runtime.core.events import Event, Failed
from minicpm_runtime.protocols.unsupported import REMEDIES
from minicpm_runtime.protocols.ids import RelayedIds
from minicpm_runtime.protocols.parsing import Fields
from minicpm_runtime.protocols.reader import Reader
from minicpm_runtime.protocols.reply import Reply


PASSTHROUGH_ONLY = (
    "works only on a route with no data policy that passes the request unedited to an upstream of its own protocol"
)


class Decoded(Struct):
    """A caller's request, both in neutral form and as the fields that were sent."""

    request: Request
    fields: Fields
    dropped: list[str]  # the names of the fields and blocks that the neutral request cannot hold
    upstream_state: str | None = None  # a field that refers to history which only an upstream holds
    stream_usage: bool = True
    warms_cache: bool = False  # the caller wants a prefill and no reply
    store: bool = False
    previous_id: str | None = None
    conversation: str | None = None

    @property
    def passthrough_only(self) -> InvalidRequestError | None:
        """The error to give unless the caller's own body goes to an upstream, or None if any model can answer."""
        if field := self.upstream_state:
            cause = f"refers to history that an upstream holds, which {PASSTHROUGH_ONLY}"
            return InvalidRequestError(f"{field}: {cause}; send the history itself", field)
        for field in self.dropped:
            if field in REMEDIES:
                return InvalidRequestError(f"{field}: this {PASSTHROUGH_ONLY}; {REMEDIES[field]}", field)
        return None


class Writer(ABC):
    """Writes one reply in the caller's protocol."""

    def __init__(self, decoded: Decoded, ids: RelayedIds) -> None:
        self.decoded = decoded
        self._ids = ids
        self.model = "pending"

    @abstractmethod
    def whole(self, reply: Reply) -> bytes:
        """Encodes a reply that is not streamed."""

    @abstractmethod
    def write(self, events: list[Event]) -> bytes:
        """Encodes the next events of a stream."""

    @abstractmethod
    def heartbeat(self) -> bytes:
        """Returns a frame that keeps a silent stream open."""

    @abstractmethod
    def relay(self, frames: bytes) -> bytes:
        """Passes on frames from an upstream of the same protocol, in place of `write`."""

    @abstractmethod
    def relay_whole(self, body: bytes) -> bytes:
        """Passes on a body from an upstream of the same protocol, in place of `whole`."""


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
        """Adds a target's `extra_body` and `reasoning_effort` to a request's body."""
        for name, value in (*defaults.items(), *self.required_fields.items()):
            body.setdefault(name, value)
        if effort and self.format == "openai_chat":
            body["reasoning_effort"] = effort
        elif effort:
            given = msgspec.json.decode(msgspec.json.encode(body.get("reasoning")))
            body["reasoning"] = {**(given or {}), "effort": effort}
