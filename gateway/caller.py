"""Who is asking. It stays off the neutral request, so that no worker, log or store can come to hold a credential."""

from collections.abc import Mapping
from contextvars import ContextVar

from msgspec import Struct

from minicpm_runtime.protocols.codec import Codec, Decoded


class Caller(Struct):
    codec: Codec
    decoded: Decoded
    headers: Mapping[str, str]
    gateway_key: str

    def forwardable(self, names: tuple[str, ...]) -> dict[str, str]:
        values = ((name, self.headers.get(name)) for name in names)
        return {
            name: value for name, value in values if value and value.isprintable() and self.gateway_key not in value
        }


current_caller: ContextVar[Caller | None] = ContextVar("current_caller", default=None)
