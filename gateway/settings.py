"""The config's `[runtime]`, `[llm_clients]` and `[targets]` tables, and what all tables share."""

import ipaddress
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NewType, dataclass_transform

from msgspec import Meta

from minicpm_runtime.core.engine_options import WebGpuChoice
from minicpm_runtime.core.events import Usage
from minicpm_runtime.protocols.codec import Codec
from minicpm_runtime.protocols.family import is_http_url
from minicpm_runtime.protocols.providers import PROVIDERS, Provider, find_provider
from minicpm_runtime.protocols.registry import CODECS, Format

RUNTIME_CLIENT = "runtime"

# The reader checks these against the file's own tables.
TargetName = NewType("TargetName", str)
ClientName = NewType("ClientName", str)
Name = NewType("Name", str)  # not empty, no surrounding whitespace
Prose = NewType("Prose", str)  # not blank

if TYPE_CHECKING:
    ProviderName = str
else:
    ProviderName = Literal[*PROVIDERS]

Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Price = Annotated[float, Meta(ge=0, le=1e9)]  # of a million tokens
Mistakes = Iterator[tuple[str, str]]  # a key of the table, and what to do about it

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[][\w.:-]+/?", re.ASCII | re.IGNORECASE)
_VARIABLE_NAME = re.compile(r"[A-Z][A-Z0-9]{0,15}(_[A-Z0-9]{1,15})*")  # surely a name, and not a key


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(field,))
class Table:
    """A table of the config file. Each subclass is a frozen dataclass, whose fields are the table's keys."""

    ignores_unknown_keys: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        dataclass(cls, frozen=True, kw_only=True)

    def mistakes(self) -> Mistakes:
        """Faults that the types of single keys do not show."""
        yield from ()


class RuntimeSettings(Table):
    default_route: Name | None = None
    adapter: Name | None = None
    adapters: list[Name] = field(default_factory=list)  # a text worker on each
    gpu_memory_mb: Positive | None = None
    max_context: Positive | None = None
    drafts: bool = True
    webgpu: WebGpuChoice = "auto"
    vision_idle_seconds: Annotated[float, Meta(gt=0)] = 300
    allowed_hosts: list[Name] = field(default_factory=list)
    allowed_origins: list[Name] = field(default_factory=list)

    def mistakes(self) -> Mistakes:
        if self.adapter and self.adapters:
            yield "adapters", "stands in place of adapter; remove one of them"
        if not all(map(_ORIGIN.fullmatch, self.allowed_origins)):
            example = 'such as "app://obsidian.md" or "http://localhost:3000"'
            yield "allowed_origins", f"each must be a scheme and a host, with no path or wildcard, {example}"


class ClientSettings(Table):
    format: Format
    base_url: Name
    provider: ProviderName | None = None
    api_key_env: Name | None = None
    forward_auth: bool = False
    extra_headers: dict[str, str] = field(default_factory=dict)
    max_retries: Annotated[int, Meta(ge=0, le=10)] = 2
    timeout_ms: Positive | None = None
    use_legacy_max_tokens: bool = False
    trusted: bool = False

    @property
    def api_key(self) -> str | None:
        return os.environ.get(self.api_key_env, "").strip() if self.api_key_env else None

    @property
    def codec(self) -> Codec:
        return CODECS[self.format]

    @property
    def rules(self) -> Provider:
        """The row of the provider table that applies to this client."""
        return find_provider(self.provider, self.base_url, self.format, self.trusted)

    def mistakes(self) -> Mistakes:
        # No message repeats a value here: people paste keys into all of these.
        if not is_http_url(self.base_url):
            yield "base_url", 'must be a whole http(s) URL, such as "https://api.example.com/v1"'
        if self.api_key_env and self.forward_auth:
            yield "forward_auth", "sends the caller's credential, so remove either it or api_key_env"
        elif self.api_key_env and not self.api_key:
            if _VARIABLE_NAME.fullmatch(self.api_key_env):
                yield "api_key_env", f"the variable {self.api_key_env} is unset or blank; export it first"
            else:
                yield "api_key_env", "names no variable that is set; give the variable's bare name, not the key"
        elif self.api_key and not self.api_key.isprintable():
            yield "api_key_env", "the variable holds a line break or control character; export the key alone"
        for name, value in self.extra_headers.items():
            if not _HEADER_NAME.fullmatch(name) or not value.isprintable():
                yield "extra_headers", "a name or value has characters that an HTTP header cannot carry; remove them"
            elif name.lower() in self._own_headers():
                yield f"extra_headers.{name}", "is set from api_key_env or forward_auth; remove it"

    def _own_headers(self) -> set[str]:
        family = self.codec.family
        return {family.key_header, *family.fixed_headers, *(family.reserved_headers if self.forward_auth else ())}


class Prices(Table):
    """What a million tokens cost. Tokens read from or written to a cache cost as `input`, unless priced apart."""

    input: Price
    output: Price
    cache_read: Price | None = None
    cache_write: Price | None = None

    def cost(self, usage: Usage) -> Decimal:
        """Returns the exact cost, by the prices' decimal digits rather than their binary approximations."""
        items = (
            (max(usage.prompt_tokens - usage.cached_tokens - usage.cache_creation_tokens, 0), self.input),
            (usage.cached_tokens, self.input if self.cache_read is None else self.cache_read),
            (usage.cache_creation_tokens, self.input if self.cache_write is None else self.cache_write),
            (usage.completion_tokens, self.output),
        )
        return sum((tokens * Decimal(str(price)) for tokens, price in items), Decimal(0)) / 1_000_000


class TargetSettings(Table):
    id: Name
    llm_client: ClientName
    extra_body: dict[str, Any] = field(default_factory=dict)
    omit_fields: list[Name] = field(default_factory=list)
    system_prompt: str | None = None
    reasoning_effort: Prose | None = None
    context_window: Positive | None = None
    prices: Prices | None = None

    @property
    def local(self) -> bool:
        return self.llm_client == RUNTIME_CLIENT


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
