"""Describes routes for /v1/models, and targets for /v1/decision."""

from urllib.parse import urlsplit

from minicpm_runtime.core.conversation import JsonObject
from minicpm_runtime.gateway.config.file import Config
from minicpm_runtime.gateway.strategies.base import Route
from minicpm_runtime.gateway.target_pool import TargetPool
from minicpm_runtime.protocols.registry import CODECS


def describe_models(config: Config, targets: TargetPool, routes: list[Route] | None = None) -> JsonObject:
    """Lists `routes`, which begin with the caller's default, or else all routes. Many clients pick the first."""
    routes = config.routes_default_first if routes is None else routes
    first, last = (routes[0].id, routes[-1].id) if routes else (None, None)
    return {
        "object": "list",
        "data": [_describe_route(route, config, targets) for route in routes],
        "models": [],  # Codex fails on a reply without it
        "first_id": first,
        "last_id": last,
        "has_more": False,
        "default_model": first,
        "model_pool": sorted(route.id for route in routes),
    }


def describe_target(config: Config, name: str) -> JsonObject:
    target = config.targets[name]
    client: JsonObject = {"format": "runtime", "base_url": None}
    if not target.local:
        settings = config.clients[target.llm_client]
        url = urlsplit(settings.base_url)  # a key can hide in the user part or the query
        client = {
            "format": settings.format,
            "base_url": url._replace(netloc=url.netloc.rpartition("@")[2], query="").geturl(),
        }
    return {"target": name, "model": target.id, "llm_client": client, "extra_body": target.extra_body}


def _describe_route(route: Route, config: Config, targets: TargetPool) -> JsonObject:
    windows = {name: targets.state(name).window for name in route.answer_targets}
    window = route.context_window or route.advertised_window({name: size for name, size in windows.items() if size})
    return {
        "id": route.id,
        "object": "model",
        "type": "model",
        "created": 0,
        "created_at": "1970-01-01T00:00:00Z",
        "owned_by": "minicpm-runtime",
        "display_name": route.id,
        "policy": config.route_policy(route),
        "description": config.summarise(route).description,
        "context_length": window,
        "max_model_len": window,
        "capabilities": {
            "streaming": True,
            "tool_calling": route.tool_calling,
            "reasoning": route.reasoning,
            "vision": route.vision,
            "context_window": window,
            "supported_inbound_formats": [codec.public_name for codec in CODECS.values()],
        },
    }
