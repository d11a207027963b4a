"""The interface of a protocol: pure functions and state machines between its bytes and the neutral types."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import msgspec
from msgspec import Struct

from minicpm_runtime.core.conversation import JsonObject, Request
from minicpm_runtime.core.errors import InvalidRequestError
from minicpm_runtime.core.events import Event, Failed, Usage
from minicpm_runtime.protocols.family import ApiFamily
from minicpm_runtime.protocols.ids import RelayedIds
from minicpm_runtime.protocols.parsing import Fields
from minicpm_runtime.protocols.providers import Provider
from minicpm_runtime.protocols.reader import ReplyReader
from minicpm_runtime.protocols.reply import Reply
from minicpm_runtime.protocols.unsupported import REMEDIES
from minicpm_runtime.protocols.workarounds import Workaround

PASSTHROUGH_ONLY = "Only an upstream of the same protocol can take it, unedited, on a route with no data policy"


class DecodedRequest(Struct):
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
    n: int = 1  # choices for each prompt
    other_prompts: list[Request] = []  # after `request`, in a batch
    truncates: bool = False  # the oldest turns may be left out of a request that is too long

    @property
    def passthrough_only(self) -> InvalidRequestError | None:
        """The error to give unless the caller's own body goes to an upstream, or None if any model can answer."""
        if name := self.upstream_state:
            advice = "refers to history that an upstream holds; send the history itself"
        elif name := next((name for name in self.dropped if name in REMEDIES), None):
            advice = f"this model cannot honour it; {REMEDIES[name]}"
        else:
            return None
        return InvalidRequestError(f"{name}: {advice}. {PASSTHROUGH_ONLY}", name)


class ReplyWriter(ABC):
    """Writes one reply in the caller's protocol."""

    def __init__(self, decoded: DecodedRequest, ids: RelayedIds) -> None:
        self.decoded = decoded
        self._ids = ids
        self.model = "pending"
        self.prompt_usage = Usage()  # where that is known before the reply ends

    @abstractmethod
    def whole(self, reply: Reply) -> bytes:
        """Encodes a reply that is not streamed."""

    @abstractmethod
    def write(self, events: list[Event]) -> bytes:
        """Encodes the next events of a stream."""

    @abstractmethod
    def heartbeat(self) -> bytes:
        """Returns a frame that keeps a silent stream open."""

    def relay(self, frames: bytes) -> bytes:
        """Passes on frames from an upstream of the same protocol, in place of `write`."""
        return frames

    def relay_whole(self, body: bytes) -> bytes:
        """Passes on a body from an upstream of the same protocol, in place of `whole`."""
        return body


@dataclass(frozen=True, kw_only=True)
class TokenCounting:
    """A protocol's endpoint that counts a prompt's tokens, and answers with `input_tokens`."""

    path: str
    request_fields: tuple[str, ...]  # it refuses a request's other fields
    reply_fields: JsonObject = field(default_factory=dict)  # sent beside the count

    def trim(self, body: JsonObject) -> JsonObject:
        return {name: value for name, value in body.items() if name in self.request_fields}

    def write_count(self, count: int) -> JsonObject:
        return self.reply_fields | {"input_tokens": count}

    def read_count(self, body: bytes) -> int:
        try:
            return msgspec.json.decode(body, type=_TokenCount).input_tokens
        except ValueError:
            raise Failed.of_upstream("The upstream gave no token count").to_error() from None


class _TokenCount(Struct):
    input_tokens: int


@dataclass(frozen=True, kw_only=True, eq=False)
class Codec:
    """Everything that the gateway knows about one protocol, toward callers and toward upstreams."""

    format: str  # its name in the config
    public_name: str  # its name in /v1/models
    family: ApiFamily
    path: str
    compact_path: str | None = None
    counting: TokenCounting | None = None

    # Toward callers:
    decode_request: Callable[[bytes], DecodedRequest]
    writer: Callable[[DecodedRequest, RelayedIds], ReplyWriter]
    encode_error: Callable[[Failed], JsonObject]

    # Toward upstreams. Each `list[str]` is `dropped`, to which they add the names of the fields that they leave out.
    encode_request: Callable[[Request, Provider, list[str]], JsonObject]
    replay_request: Callable[[DecodedRequest, list[str]], JsonObject]  # the caller's own body, for the same protocol
    can_replay: Callable[[Request, Provider], bool] = lambda request, provider: True  # else it is encoded afresh
    workarounds: Mapping[str, Workaround]  # by the name of what a provider does not support
    reader: Callable[[Request], ReplyReader]
    set_effort: Callable[[JsonObject, str], None] | None = None  # None if a target may not have `reasoning_effort`
    required_fields: Mapping[str, object] = field(default_factory=dict)  # with the value to send if none was given
    legacy_names: Mapping[str, str] = field(default_factory=dict)  # what `use_legacy_max_tokens` renames

    def apply_settings(self, body: JsonObject, defaults: JsonObject, effort: str | None, legacy: bool = False) -> None:
        """Applies the config's `extra_body`, `reasoning_effort` and `use_legacy_max_tokens` to a request's body."""
        for name, old_name in self.legacy_names.items():
            if legacy and name in body:
                body[old_name] = body.pop(name)
        for name, value in (*defaults.items(), *self.required_fields.items()):
            body.setdefault(name, value)
        if effort and self.set_effort:
            self.set_effort(body, effort)
