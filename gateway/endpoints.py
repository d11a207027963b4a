"""What each path does, under one config."""

from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Literal

import msgspec
from aiohttp import web
from msgspec import Raw, Struct

from minicpm_runtime.core.errors import InvalidRequestError, RequestFailedError
from minicpm_runtime.core.events import Finished
from minicpm_runtime.gateway import compaction, fallback_proxy
from minicpm_runtime.gateway.bodies import Bodies
from minicpm_runtime.gateway.config.file import Config
from minicpm_runtime.gateway.context import RequestContext
from minicpm_runtime.gateway.delivery import JSON, Delivery, json_response, who_and_why
from minicpm_runtime.gateway.gate import build_redactor
from minicpm_runtime.gateway.monitoring.metrics import Metrics
from minicpm_runtime.gateway.monitoring.stats import summarise
from minicpm_runtime.gateway.policy.verdict import LOOSEST, Policy, check_continuation
from minicpm_runtime.gateway.routing.router import Router
from minicpm_runtime.gateway.stored_responses import StoredResponses, Turn
from minicpm_runtime.gateway.target import Workers
from minicpm_runtime.gateway.target_pool import TargetPool
from minicpm_runtime.gateway.upstream.client import UpstreamClient
from minicpm_runtime.protocols.chat import CHAT
from minicpm_runtime.protocols.codec import Codec, Decoded
from minicpm_runtime.protocols.ids import RelayedIds
from minicpm_runtime.protocols.messages import MESSAGES
from minicpm_runtime.protocols.parsing import parse
from minicpm_runtime.protocols.registry import CODECS
from minicpm_runtime.protocols.reply import collect
from minicpm_runtime.protocols.responses import RESPONSES, codex
from minicpm_runtime.protocols.responses.writer import ResponsesWriter

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]
PROMETHEUS = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}


class DecisionBody(Struct):
    input_format: Literal["openai_chat", "openai_responses", "anthropic_messages"]
    request: Raw


DECISION = msgspec.json.Decoder(DecisionBody)


class Shared(Struct):
    """What outlives a reload of the config."""

    workers: Workers
    key: str
    metrics: Metrics
    bodies: Bodies
    stored: StoredResponses
    routing_log: Path | None
    audit_log: Path | None
    ids: RelayedIds = msgspec.field(default_factory=RelayedIds)


class Endpoints:
    def __init__(self, config: Config, shared: Shared) -> None:
        self._shared = shared
        self._body = shared.bodies.read_json
        self._targets = TargetPool(config, shared.workers.targets, shared.metrics)
        redactor = build_redactor(config, shared.key)
        self._router = Router(config, self._targets, shared.metrics, shared.routing_log, shared.audit_log, redactor)
        self._fallback = config.fallback_client and UpstreamClient(config.fallback_client, shared.metrics)
        self._paths: dict[str, dict[str, Handler]] = {
            "/v1/chat/completions": {"POST": partial(self._complete, CHAT)},
            "/v1/messages": {"POST": partial(self._complete, MESSAGES)},
            "/v1/responses": {"POST": self._respond},
            "/v1/messages/count_tokens": {"POST": partial(self._count_tokens, MESSAGES)},
            "/v1/responses/input_tokens": {"POST": partial(self._count_tokens, RESPONSES)},
            "/v1/responses/compact": {"POST": self._compact},
            "/v1/decision": {"POST": self._decision},
            "/v1/models": {"GET": self._models},
            "/v1/status": {"GET": self._status},
            "/v1/activity": {"GET": self._activity},
            "/v1/stats": {"GET": self._stats},
            "/v1/stats/reset": {"POST": self._reset_stats},
            "/v1/routing/session-stats": {"GET": self._session_stats},
            "/metrics": {"GET": self._metrics},
            "/health": {"GET": self._health},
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
        advice = "An OpenAI client's base URL ends in /v1, and an Anthropic client's does not"
        raise RequestFailedError(404, "not_found", f"There is no endpoint {path[:200]!r}. {advice}")

    async def close(self) -> None:
        await self._targets.close()
        if self._fallback:
            await self._fallback.close()

    def _context(self, http: web.BaseRequest, codec: Codec, decoded: Decoded) -> RequestContext:
        return RequestContext(headers=http.headers, own_keys=(self._shared.key,), codec=codec, decoded=decoded)

    def _resume(self, http: web.BaseRequest, body: bytes) -> Turn:
        """Policy comes before any stored history is used."""
        turn = self._shared.stored.resume(body)
        check_continuation(turn.policy, self._policy(turn.decoded), turn.decoded.request.model)
        return turn

    def _whole_request(self, http: web.BaseRequest, codec: Codec, body: bytes) -> Decoded:
        if codec is RESPONSES:
            return self._resume(http, body).decoded
        return codec.decode_request(body)

    def _policy(self, decoded: Decoded) -> Policy:
        return self._router.route(decoded.request.model).data_policy or LOOSEST

    async def _complete(self, codec: Codec, http: web.BaseRequest) -> web.StreamResponse:
        decoded = self._whole_request(http, codec, await self._body(http))
        answer = self._router.answer(decoded.request, self._context(http, codec, decoded))
        return await Delivery(http, codec, codec.writer(decoded, self._shared.ids), answer).run()

    async def _respond(self, http: web.BaseRequest) -> web.StreamResponse:
        def keep() -> None:
            self._shared.stored.keep(turn, writer, answer.target, self._policy(decoded))

        turn = self._resume(http, await self._body(http))
        decoded = turn.decoded
        context = self._context(http, RESPONSES, decoded)
        answer = self._router.answer(decoded.request, context, turn.pinned_target(decoded.request.model))
        writer = ResponsesWriter(decoded, self._shared.ids)
        if codex.can_compact(decoded.request, http.headers):
            answer.events = codex.overflow_as_cue(answer.events, writer)
        return await Delivery(http, RESPONSES, writer, answer, keep).run()

    async def _forward(self, client: UpstreamClient, http: web.BaseRequest) -> web.StreamResponse:
        return await fallback_proxy.forward(http, await self._shared.bodies.read(http), client, self._shared.key)

    async def _count_tokens(self, codec: Codec, http: web.BaseRequest) -> web.Response:
        decoded = self._whole_request(http, codec, await self._body(http))
        count = {"input_tokens": await self._router.count_tokens(decoded.request, self._context(http, codec, decoded))}
        return json_response({"object": "response.input_tokens", **count} if codec is RESPONSES else count)

    async def _compact(self, http: web.BaseRequest) -> web.Response:
        decoded = self._whole_request(http, RESPONSES, await self._body(http))
        result = await self._router.compact(decoded.request, self._context(http, RESPONSES, decoded))
        if isinstance(result, bytes):
            return web.Response(body=result, headers=JSON)
        response = json_response(compaction.response(decoded, result, self._policy(decoded)))
        if result:
            response.headers.update(who_and_why(result.model, "compaction") | result.headers)
        return response

    async def _decision(self, http: web.BaseRequest) -> web.Response:
        body = parse(DECISION, await self._body(http))
        codec = CODECS[body.input_format]
        decoded = self._whole_request(http, codec, bytes(body.request))
        explanation, events = await self._router.explain(decoded.request, self._context(http, codec, decoded))
        if events and isinstance(events[-1], Finished):
            writer = codec.writer(decoded, self._shared.ids)
            writer.model = explanation["selected"]["model"] if explanation["selected"] else decoded.request.model
            explanation["response"] = Raw(writer.whole(collect(events)))
        return json_response(explanation)

    async def _stored_response(self, http: web.BaseRequest) -> web.Response:
        return web.Response(
            body=self._shared.stored.get(http.path.removeprefix("/v1/responses/")).response, headers=JSON
        )

    async def _delete_response(self, http: web.BaseRequest) -> web.Response:
        response_id = http.path.removeprefix("/v1/responses/")
        self._shared.stored.remove(response_id)
        return json_response({"id": response_id, "object": "response.deleted", "deleted": True})

    async def _models(self, http: web.BaseRequest) -> web.Response:
        return json_response(self._router.models())

    async def _model(self, http: web.BaseRequest) -> web.Response:
        wanted = http.path.removeprefix("/v1/models/")
        for model in self._router.models()["data"]:
            if model["id"] == wanted:
                return json_response(model)
        raise RequestFailedError(404, "model_not_found", f"There is no model {wanted[:200]!r}; see /v1/models", "model")

    async def _health(self, http: web.BaseRequest) -> web.Response:
        if self._shared.workers.ready:
            return json_response({"status": "ok"})
        return web.Response(status=503, body=b'{"status":"unavailable"}', headers=JSON)

    async def _status(self, http: web.BaseRequest) -> web.Response:
        workers, state = self._shared.workers, self._targets.state
        targets = [
            {"name": name, "model": target.id, "local": target.local, "healthy": state(name).healthy}
            for name, target in self._targets.settings.items()
        ]
        return json_response({"ready": workers.ready, "workers": workers.status(), "targets": targets})

    async def _activity(self, http: web.BaseRequest) -> web.Response:
        return json_response({"requests": list(self._shared.metrics.activity)})

    async def _stats(self, http: web.BaseRequest) -> web.Response:
        return json_response(summarise(self._shared.metrics))

    async def _reset_stats(self, http: web.BaseRequest) -> web.Response:
        self._shared.metrics.reset()
        return json_response({"status": "reset"})

    async def _session_stats(self, http: web.BaseRequest) -> web.Response:
        if not (session_id := http.query.get("session_id")):
            raise InvalidRequestError("session_id: this query parameter is required", "session_id")
        if (stats := await self._router.session_stats(session_id)) is None:
            raise RequestFailedError(
                404, "not_found", "The routing log has no such session, or --routing-log-file is off"
            )
        return json_response(stats)

    async def _metrics(self, http: web.BaseRequest) -> web.Response:
        from minicpm_runtime.gateway.monitoring.prometheus import exposition  # by the first scrape, not at start-up

        return web.Response(body=exposition(self._shared.metrics), headers=PROMETHEUS)
