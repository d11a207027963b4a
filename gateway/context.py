"""Who sent a request, and how. It is passed beside the neutral request, so that no worker or store holds a header."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from minicpm_runtime.gateway.session import Session
from minicpm_runtime.protocols.codec import Codec, DecodedRequest
from minicpm_runtime.protocols.ids import random_id

OWNER = "owner"


@dataclass(frozen=True, kw_only=True)
class RequestContext:
    """Describes the caller of one request. The defaults suit a library caller, who has no HTTP request."""

    id: str = field(default_factory=random_id)  # names the request in the audit log and the activity list
    key_id: str = OWNER  # of the API key that the caller showed
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)  # case-insensitive, or in lower case
    own_keys: tuple[str, ...] = field(default=(), repr=False)  # the gateway's keys, which never go upstream
    codec: Codec | None = None  # the caller's protocol
    decoded: DecodedRequest | None = field(default=None, repr=False)  # the caller's body
    dry_run: bool = False  # the caller wants the routing decision alone

    @cached_property
    def session(self) -> Session:
        return Session(self.headers)

    def forwardable_headers(self, names: tuple[str, ...]) -> dict[str, str]:
        """Returns those of the named headers that are printable and hold none of the gateway's keys."""
        values = ((name, self.headers.get(name)) for name in names)
        return {
            name: value
            for name, value in values
            if value and value.isprintable() and not any(key in value for key in self.own_keys)
        }
