"""The handler of each HTTP path, under one config."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import get_args

import msgspec
from aiohttp import web
from msgspec import Raw, Struct
from msgspec.structs import replace

from minicpm_runtime.core.conversation import JsonObject
from minicpm_runtime.core.errors import InvalidRequestError, RequestFailedError
from minicpm_runtime.core.events import Finished
from minicpm_runtime.gateway import compaction, fallback_proxy
from minicpm_runtime.gateway.access import Caller
from minicpm_runtime.gateway.bodies import BodyReader
from minicpm_runtime.gateway.config.file import Config
from minicpm_runtime.gateway.context import RequestContext
from minicpm_runtime.gateway.delivery import JSON, Delivery, json_response, routing_headers
from minicpm_runtime.gateway.embeddings import EmbeddingService
from minicpm_runtime.gateway.gate import build_redactor
from minicpm_runtime.gateway.monitoring.ledger import summarise_ledger
from minicpm_runtime.gateway.monitoring.metrics import Metrics
from minicpm_runtime.gateway.monitoring.prometheus import exposition, ledger_exposition
from minicpm_runtime.gateway.monitoring.stats import summarise
from minicpm_runtime.gateway.policy.verdict import LOOSEST, Policy, check_continuation
from minicpm_runtime.gateway.redact_endpoint import show_redacted
from minicpm_runtime.gateway.redaction.memory import ValueMemory
from minicpm_runtime.gateway.routing.catalogue import describe_models
from minicpm_runtime.gateway.routing.router import Router
from minicpm_runtime.gateway.stored_responses import ExpandedRequest, StoredResponses
from minicpm_runtime.gateway.strategies.base import Route
from minicpm_runtime.gateway.target import Workers
from minicpm_runtime.gateway.target_pool import TargetPool
from minicpm_runtime.gateway.upstream.client import UpstreamClient
from minicpm_runtime.protocols import embeddings, tokenize
from minicpm_runtime.protocols.codec import Codec, DecodedRequest, TokenCounting
from minicpm_runtime.protocols.completions import COMPLETIONS
from minicpm_runtime.protocols.ids import RelayedIds
from minicpm_runtime.protocols.parsing import parse
from minicpm_runtime.protocols.registry import CODECS, Format
from minicpm_runtime.protocols.reply import collect
from minicpm_runtime.protocols.responses import RESPONSES, codex
from minicpm_runtime.protocols.responses.writer import ResponsesWriter

Handler = Callable[[web.BaseRequest, Caller], Awaitable[web.StreamResponse]]
PROMETHEUS_HEADERS = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
HISTORY_POLICY_HEADER = "x-minicpm-history-policy"  # the caller's history may go only to a route at least this strict


class DecisionBody(Struct):
    input_format: Format
    request: Raw


class NamedModel(Struct):
    model: str | None = None


DECISION = msgspec.json.Decoder(DecisionBody)
NAMED_MODEL = msgspec.json.Decoder(NamedModel)


class SharedState(Struct):
    """The state that outlives a reload of the config."""

    workers: Workers
    key: str
    metrics: Metrics
    bodies: BodyReader
    stored: StoredResponses
    value_memory: ValueMemory
    routing_log: Path | None
    audit_log: Path | None
    ids: RelayedIds = msgspec.field(default_factory=RelayedIds)


class Endpoints:
    def __init__(self, config: Config, shared: SharedState) -> None:
        self._shared = shared
        self._config = config
        self._read_body = shared.bodies.read_json
        self._targets = TargetPool(config, shared.workers.targets, shared.metrics, shared.workers.embedders)
        redactor = build_redactor(config, shared.value_memory, shared.key, shared.workers.detector)
        self._router = Router(config, self._targets, shared.metrics, shared.routing_log, shared.audit_log, redactor)
        self._embeddings = EmbeddingService(self._router, shared.workers.embedders)
        self._fallback = config.fallback_client and UpstreamClient(config.fallback_client, shared.metrics)
        self._paths: dict[str, dict[str, Handler]] = {
            **{codec.path: {"POST": partial(self._complete, codec)} for codec in CODECS.values()},
            **{
                codec.counting.path: {"POST": partial(self._count_tokens, codec, codec.counting)}
                for codec in CODECS.values()
                if codec.counting
            },
            RESPONSES.path: {"POST": self._create_response},  # in place of `_complete`, since responses are stored
            COMPLETIONS.path: {"POST": self._or_fallback(partial(self._complete, COMPLETIONS))},
            **{path: {"POST": self._or_fallback(self._tokenize)} for path in tokenize.PATHS},
            "/v1/responses/compact": {"POST": self._compact},
            embeddings.PATH: {"POST": self._embed},
            "/v1/redact": {"POST": self._redact},
            "/v1/decision": {"POST": self._decision},
            "/v1/models": {"GET": self._models},
            "/v1/status": {"GET": self._status},
            "/v1/activity": {"GET": self._activity},
            "/v1/stats": {"GET": self._stats},
            "/v1/stats/reset": {"POST": self._reset_stats},
            "/v1/routing/session-stats": {"GET": self._session_stats},
            "/metrics": {"GET": self._metrics},
            "/v1/erase": {"POST": self._erase},
        }
        self._prefixes: dict[str, dict[str, Handler]] = {
            "/v1/models/": {"GET": self._model},
            "/v1/responses/": {"GET": self._stored_response, "DELETE": self._delete_response},
        }

    def handler(self, method: str, path: str) -> Handler:
        methods = self._paths.get(path) or self._paths.get(path.rstrip("/"))
        methods = methods or next((found for start, found in self._prefixes.items() if path.startswith(start)), {})
        if handler := methods.get("GET" if method == "HEAD" else method):
            return handler
        if self._fallback and path.startswith("/") and path not in self._paths:
            return partial(self._forward, self._fallback)
        if methods:
            raise RequestFailedError(405, "method_not_allowed", f"This path takes {' or '.join(methods)}")
        advice = "docs/http-api.md lists those that there are"
        if {f"/v1{path}", path.removeprefix("/v1")} & self._paths.keys():
            advice = "An OpenAI client's base URL ends in /v1, and an Anthropic client's does not"
        raise RequestFailedError(404, "not_found", f"There is no endpoint {path[:200]!r}. {advice}")

    async def close(self) -> None:
        await self._targets.close()
        if self._fallback:
            await self._fallback.close()

    def health(self, http: web.BaseRequest) -> web.Response:
        """Answers /health, which needs no key."""
        if http.method not in ("GET", "HEAD"):
            raise RequestFailedError(405, "method_not_allowed", "This path takes GET")
        if self._shared.workers.ready:
            return json_response({"status": "ok"})
        return web.Response(status=503, body=b'{"status":"unavailable"}', headers=JSON)

    async def _admit(
        self, http: web.BaseRequest, caller: Caller, codec: Codec, body: bytes
    ) -> tuple[ExpandedRequest, RequestContext]:
        """Decodes a request, and checks that the caller's key and its history may both use the route.

        Every endpoint that takes a conversation starts here. The request's `model` becomes the route's own id.
        """
        decoded = codec.decode_request(body)
        route = caller.route(self._config, decoded.request.model)
        if decoded.request.model != route.id:
            decoded = replace(decoded, request=replace(decoded.request, model=route.id))
        expanded = ExpandedRequest(decoded, caller.key_id)
        if codec is RESPONSES:
            expanded = await asyncio.to_thread(self._shared.stored.expand, decoded, caller.key_id)
        for history_policy in (expanded.policy, _declared_history_policy(http)):
            check_continuation(history_policy, self._config.route_policy(route), route.id)
        context = RequestContext(
            key_id=caller.key_id, headers=http.headers, own_keys=caller.own_keys, codec=codec, decoded=expanded.decoded
        )
        return expanded, context

    def _route_policy(self, decoded: DecodedRequest) -> Policy:
        return self._config.route_policy(self._config.routes[decoded.request.model])

    async def _complete(self, codec: Codec, http: web.BaseRequest, caller: Caller) -> web.StreamResponse:
        admitted, context = await self._admit(http, caller, codec, await self._read_body(http))
        decoded = admitted.decoded
        is_single = decoded.n == 1 and not decoded.other_prompts
        answer = self._router.answer(decoded.request, context) if is_single else self._router.choices(decoded, context)
        return await Delivery(http, codec, codec.writer(decoded, self._shared.ids), answer).run()

    async def _tokenize(self, http: web.BaseRequest, caller: Caller) -> web.Response:
        admitted, context = await self._admit(http, caller, tokenize.TOKENIZE, body := await self._read_body(http))
        tokens, window = await self._router.tokenize(admitted.decoded.request, context)
        return json_response(tokenize.encode_reply(body, tokens, window))

    def _or_fallback(self, handler: Handler) -> Handler:
        """Leaves a request whose model is no route to `fallback_client`, if there is one."""

        async def handle(http: web.BaseRequest, caller: Caller) -> web.StreamResponse:
            if self._fallback:
                model = parse(NAMED_MODEL, await self._read_body(http)).model
                if not self._config.find_route(model or ""):
                    return await self._forward(self._fallback, http, caller)
            return await handler(http, caller)

        return handle

    async def _create_response(self, http: web.BaseRequest, caller: Caller) -> web.StreamResponse:
        async def save() -> None:
            policy = self._route_policy(decoded)
            await asyncio.to_thread(self._shared.stored.save, admitted, writer, answer.target, policy)

        admitted, context = await self._admit(http, caller, RESPONSES, await self._read_body(http))
        decoded = admitted.decoded
        answer = self._router.answer(decoded.request, context, admitted.pinned_target(decoded.request.model))
        writer = ResponsesWriter(decoded, self._shared.ids)
        if codex.can_compact(decoded.request, http.headers):
            answer.events = codex.overflow_as_full_window(answer.events, writer)
        return await Delivery(http, RESPONSES, writer, answer, save).run()

    async def _forward(self, client: UpstreamClient, http: web.BaseRequest, caller: Caller) -> web.StreamResponse:
        caller.require_owner()  # the fallback client is no route, so no route key opens it
        return await fallback_proxy.forward(http, await self._shared.bodies.read(http), client, caller.own_keys)

    async def _count_tokens(
        self, codec: Codec, counting: TokenCounting, http: web.BaseRequest, caller: Caller
    ) -> web.Response:
        admitted, context = await self._admit(http, caller, codec, await self._read_body(http))
        return json_response(counting.write_count(await self._router.count_tokens(admitted.decoded.request, context)))

    async def _compact(self, http: web.BaseRequest, caller: Caller) -> web.Response:
        admitted, context = await self._admit(http, caller, RESPONSES, await self._read_body(http))
        decoded = admitted.decoded
        result = await self._router.compact(decoded.request, context)
        if isinstance(result, bytes):
            return web.Response(body=result, headers=JSON)
        response = json_response(compaction.response(decoded, result, self._route_policy(decoded)))
        if result:
            response.headers.update(routing_headers(result.model, "compaction") | result.headers)
        return response

    async def _embed(self, http: web.BaseRequest, caller: Caller) -> web.StreamResponse:
        body = await self._read_body(http)
        if self._fallback and caller.is_owner and not self._embeddings.knows(embeddings.model_in(body)):
            return await fallback_proxy.forward(http, body, self._fallback, caller.own_keys)
        return await self._embeddings.embed(embeddings.decode_request(body), http, caller)

    async def _redact(self, http: web.BaseRequest, caller: Caller) -> web.Response:
        return json_response(await show_redacted(self._router, await self._read_body(http), caller))

    async def _decision(self, http: web.BaseRequest, caller: Caller) -> web.Response:
        body = parse(DECISION, await self._read_body(http))
        codec = CODECS[body.input_format]
        admitted, context = await self._admit(http, caller, codec, bytes(body.request))
        decoded = admitted.decoded
        explanation, events = await self._router.explain(decoded.request, context)
        if events and isinstance(events[-1], Finished):
            writer = codec.writer(decoded, self._shared.ids)
            writer.model = explanation["selected"]["model"] if explanation["selected"] else decoded.request.model
            explanation["response"] = Raw(writer.whole(collect(events)))
        return json_response(explanation)

    async def _stored_response(self, http: web.BaseRequest, caller: Caller) -> web.Response:
        response_id = http.path.removeprefix("/v1/responses/")
        body = await asyncio.to_thread(self._shared.stored.body, response_id, caller.key_id)
        return web.Response(body=body, headers=JSON)

    async def _delete_response(self, http: web.BaseRequest, caller: Caller) -> web.Response:
        response_id = http.path.removeprefix("/v1/responses/")
        await asyncio.to_thread(self._shared.stored.delete, response_id, caller.key_id)
        return json_response({"id": response_id, "object": "response.deleted", "deleted": True})

    async def _erase(self, http: web.BaseRequest, caller: Caller) -> web.Response:
        caller.require_owner()
        await asyncio.to_thread(self._shared.stored.database.erase)
        await asyncio.to_thread(self._shared.value_memory.erase)
        return json_response({"status": "erased"})

    async def _models(self, http: web.BaseRequest, caller: Caller) -> web.Response:
        return json_response(self._describe(caller.routes(self._config)))

    async def _model(self, http: web.BaseRequest, caller: Caller) -> web.Response:
        route = caller.route(self._config, http.path.removeprefix("/v1/models/"))
        return json_response(self._describe([route])["data"][0])

    def _describe(self, routes: list[Route]) -> JsonObject:
        return describe_models(self._config, self._targets, routes, self._shared.workers.status())

    async def _status(self, http: web.BaseRequest, caller: Caller) -> web.Response:
        workers, state = self._shared.workers, self._targets.state
        reachable = {name for route in caller.routes(self._config) for name in route.reachable_targets}
        targets = [
            {"name": name, "model": target.id, "local": target.local, "healthy": state(name).healthy}
            for name, target in self._config.targets.items()
            if caller.is_owner or name in reachable
        ]
        return json_response({"ready": workers.ready, "workers": workers.status(), "targets": targets})

    async def _activity(self, http: web.BaseRequest, caller: Caller) -> web.Response:
        rows = [row for row in self._shared.metrics.activity if caller.is_owner or row.key_id == caller.key_id]
        return json_response({"requests": rows})

    async def _stats(self, http: web.BaseRequest, caller: Caller) -> web.Response:
        caller.require_owner()
        savings = await asyncio.to_thread(summarise_ledger, self._shared.metrics.ledger)
        return json_response(summarise(self._shared.metrics) | {"savings": savings})

    async def _reset_stats(self, http: web.BaseRequest, caller: Caller) -> web.Response:
        caller.require_owner()
        self._shared.metrics.reset()
        return json_response({"status": "reset"})

    async def _session_stats(self, http: web.BaseRequest, caller: Caller) -> web.Response:
        caller.require_owner()
        if not (session_id := http.query.get("session_id")):
            raise InvalidRequestError("session_id: this query parameter is required", "session_id")
        if (stats := await self._router.session_stats(session_id)) is None:
            raise RequestFailedError(
                404, "not_found", "The routing log has no such session, or --routing-log-file is off"
            )
        return json_response(stats)

    async def _metrics(self, http: web.BaseRequest, caller: Caller) -> web.Response:
        caller.require_owner()
        stored = await asyncio.to_thread(ledger_exposition, self._shared.metrics.ledger)
        return web.Response(body=exposition(self._shared.metrics) + stored, headers=PROMETHEUS_HEADERS)


def _declared_history_policy(http: web.BaseRequest) -> Policy:
    declared = http.headers.get(HISTORY_POLICY_HEADER, LOOSEST)
    try:
        policy: Policy = msgspec.convert(declared, Policy)
    except msgspec.ValidationError:
        raise InvalidRequestError(f"{HISTORY_POLICY_HEADER} must be one of {', '.join(get_args(Policy))}") from None
    return policy
