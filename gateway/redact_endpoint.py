"""Serves /v1/redact, which shows a text as the cloud would see it, and sends nothing."""

import msgspec
from msgspec import Struct

from minicpm_runtime.core.conversation import JsonObject
from minicpm_runtime.core.errors import InvalidRequestError
from minicpm_runtime.gateway.access import Caller
from minicpm_runtime.gateway.context import RequestContext
from minicpm_runtime.gateway.routing.router import Router
from minicpm_runtime.protocols.parsing import parse


class RedactBody(Struct):
    text: str


_BODY = msgspec.json.Decoder(RedactBody)


async def show_redacted(router: Router, body: bytes, caller: Caller) -> JsonObject:
    """Masks the text under any redacted route that the caller may use: they all share one redactor."""
    text, config = parse(_BODY, body).text, router.config
    for route in caller.routes(config):
        if config.route_policy(route) == "cloud_redacted":
            return await router.redact(route, text, RequestContext(key_id=caller.key_id, own_keys=caller.own_keys))
    policies = "; ".join(f"{route.id} is {config.route_policy(route)}" for route in caller.routes(config))
    raise InvalidRequestError(f"No route has the policy cloud_redacted, so nothing is masked ({policies})")
