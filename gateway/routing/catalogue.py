"""Describes routes for /v1/models, and targets for /v1/decision."""

from collections.abc import Mapping, Sequence
from urllib.parse import urlsplit

from minicpm_runtime.core.conversation import JsonObject
from minicpm_runtime.gateway.config.file import Config
from minicpm_runtime.gateway.strategies.base import Route
from minicpm_runtime.gateway.target_pool import TargetPool
from minicpm_runtime.protocols.registry import CODECS


def describe_models(
    config: Config, targets: TargetPool, routes: list[Route] | None = None, workers: Sequence[JsonObject] = ()
) -> JsonObject:
    """Lists `routes`, which begin with the caller's default, or else all routes. Many clients pick the first.

    `workers` are the statuses of our own workers, which say what their models can do.
    """
    local = {status.get("model"): _worker_capabilities(status) for status in workers}
    routes = config.routes_default_first if routes is None else routes
    first, last = (routes[0].id, routes[-1].id) if routes else (None, None)
    return {
        "object": "list",
        "data": [_describe_route(route, config, targets, local) for route in routes],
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


def _worker_capabilities(status: JsonObject) -> JsonObject:
    before_loading = {"vision": True} if status["role"] == "vision" else {}
    return {"tool_calling": True, **(status.get("capabilities") or before_loading)}


def _describe_route(
    route: Route, config: Config, targets: TargetPool, local: Mapping[str | None, JsonObject]
) -> JsonObject:
    def capability(name: str) -> bool | None:
        """Returns what the route declares, or else what its models are known to do."""
        models = [config.targets[target] for target in route.answer_targets]
        known = [local.get(model.id, {}).get(name) if model.local else None for model in models]
        declared: bool | None = getattr(route, name)
        return declared if declared is not None else any(known) or (None if None in known or not known else False)

    windows = {name: targets.state(name).context_window for name in route.answer_targets}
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
            **{name: capability(name) for name in ("tool_calling", "reasoning", "vision")},
            "context_window": window,
            "supported_inbound_formats": [codec.public_name for codec in CODECS.values()],
        },
    }
