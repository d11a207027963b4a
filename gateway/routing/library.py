"""Routing with no daemon: decide and make the calls yourself, or have them made for you."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path

import msgspec

from minicpm_runtime.core.conversation import JsonObject, Request
from minicpm_runtime.core.errors import InvalidRequestError
from minicpm_runtime.core.events import Event
from minicpm_runtime.gateway.config.file import Config, load_config, parse_config
from minicpm_runtime.gateway.context import RequestContext
from minicpm_runtime.gateway.gate import build_redactor
from minicpm_runtime.gateway.monitoring.metrics import Metrics
from minicpm_runtime.gateway.redaction.memory import ValueMemory
from minicpm_runtime.gateway.routing.answer import Answer
from minicpm_runtime.gateway.routing.decider import Decider, Plan
from minicpm_runtime.gateway.routing.router import Router
from minicpm_runtime.gateway.settings import TargetSettings
from minicpm_runtime.gateway.target import SpanDetector, Target
from minicpm_runtime.gateway.target_pool import TargetPool
from minicpm_runtime.protocols.providers import HOSTED
from minicpm_runtime.protocols.registry import CODECS, Format
from minicpm_runtime.protocols.reply import CUT_SHORT, collect

__all__ = [
    "Answer",
    "Decider",
    "Plan",
    "RequestContext",
    "Router",
    "collect",
    "load_config",
    "open_router",
    "parse_config",
    "read_reply",
    "read_request",
    "write_request",
]


@asynccontextmanager
async def open_router(
    config: Config,
    local_targets: Mapping[str, Target] | None = None,
    routing_log: Path | None = None,
    audit_log: Path | None = None,
    detector: SpanDetector | None = None,
) -> AsyncIterator[Router]:
    """Opens a router that calls the config's clients. `local_targets` stand for the client `runtime`, by model name.

    It starts no worker. So a `cloud_redacted` route sends nothing without a `detector`, unless `[redaction]` has
    `model = "none"`.
    """
    metrics = Metrics()
    targets = TargetPool(config, local_targets or {}, metrics)
    try:
        yield Router(
            config, targets, metrics, routing_log, audit_log, build_redactor(config, ValueMemory(), detector=detector)
        )
    finally:
        await targets.close()


def read_request(body: JsonObject, format: Format = "openai_chat") -> Request:
    decoded = CODECS[format].decode_request(msgspec.json.encode(body))
    if field := "previous_response_id" if decoded.previous_id else decoded.upstream_state:
        raise InvalidRequestError(f"{field}: refers to history that is kept elsewhere; give the history itself", field)
    if refusal := decoded.passthrough_only:
        raise refusal
    if decoded.n > 1:
        raise InvalidRequestError("n: a request here has one reply; route it once for each", "n")
    return decoded.request


def write_request(target: TargetSettings, request: Request, format: Format = "openai_chat") -> JsonObject:
    codec = CODECS[format]
    body = codec.encode_request(request, HOSTED, []) | {"model": target.id}
    codec.apply_settings(body, target.extra_body, target.reasoning_effort)
    return msgspec.json.decode(msgspec.json.encode(body), type=JsonObject)


def read_reply(body: JsonObject, request: Request, format: Format = "openai_chat") -> list[Event]:
    """Reads a whole reply into events, as `Decider.decide` wants them from its `call`."""
    reader = CODECS[format].reader(request)
    return [*reader.whole(msgspec.json.encode(body)), reader.end or CUT_SHORT]
