"""Serves /v1/embeddings. Its `model` names a local embedding model, or a route that has a target for embeddings."""

from collections.abc import Mapping

from aiohttp import web
from msgspec.structs import replace

from minicpm_runtime.core.errors import InvalidRequestError, RequestFailedError
from minicpm_runtime.core.events import Usage
from minicpm_runtime.gateway.access import Caller
from minicpm_runtime.gateway.context import RequestContext
from minicpm_runtime.gateway.delivery import JSON, routing_headers
from minicpm_runtime.gateway.monitoring.activity import Activity, finishing
from minicpm_runtime.gateway.routing.answer import AUDIT_ID
from minicpm_runtime.gateway.routing.router import Router
from minicpm_runtime.gateway.target import Embedder
from minicpm_runtime.protocols.chat import CHAT
from minicpm_runtime.protocols.embeddings import EmbeddingRequest, encode_reply


class EmbeddingService:
    """Answers with exactly the model that was asked for. There is no fallback, since two models' vectors do not mix."""

    def __init__(self, router: Router, embedders: Mapping[str, Embedder]) -> None:
        self._router = router
        self._config = router.config
        self._embedders = embedders

    def knows(self, model: str) -> bool:
        return model in self._embedders or self._config.find_route(model) is not None

    async def embed(self, request: EmbeddingRequest, http: web.BaseRequest, caller: Caller) -> web.Response:
        context = RequestContext(key_id=caller.key_id, headers=http.headers, own_keys=caller.own_keys, codec=CHAT)
        if not self.knows(request.model):
            message = f"model {request.model[:200]!r} is not served here; {self._advice}"
            raise RequestFailedError(404, "model_not_found", message, "model")
        if request.model in self._embedders and request.model not in self._config.routes:
            return await self._embed_locally(request, request.model, context)  # nothing leaves, so any key will do
        route = caller.route(self._config, request.model)
        if name := route.embedder:
            target, request = self._config.targets[name], replace(request, model=route.id)
            if target.local and target.id in self._embedders:
                return await self._embed_locally(request, target.id, context)
            if not target.local and self._config.clients[target.llm_client].codec.family is CHAT.family:
                body, rationale = await self._router.embed(request, name, context)
                audit_id = {AUDIT_ID: context.id} if route.data_policy else {}
                return web.Response(body=body, headers=JSON | routing_headers(target.id, rationale) | audit_id)
        raise InvalidRequestError(f"model {route.id!r} makes no embeddings; {self._advice}", "model")

    async def _embed_locally(self, request: EmbeddingRequest, model: str, context: RequestContext) -> web.Response:
        texts, rationale = request.texts(), "local embeddings"
        row = Activity(
            id=context.id,
            key_id=context.key_id,
            operation="embed",
            route=request.model,
            model=model,
            rationale=rationale,
        )
        self._router.metrics.activity.append(row)
        with finishing(row):
            embeddings = await self._embedders[model].embed([*texts])
            row.usage = Usage(prompt_tokens=sum(embeddings.tokens))
            body = encode_reply(request, model, embeddings)
        return web.Response(body=body, headers=JSON | routing_headers(model, rationale))

    @property
    def _advice(self) -> str:
        return f"the local embedding models are: {', '.join(sorted(self._embedders)) or 'none'}"
