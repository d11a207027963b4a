"""The gate that every routed model call passes. It alone turns a route's data policy into a verdict.

A call that leaves the trust boundary takes three steps:

1. `_authorise` masks the request if the policy says so, and issues the verdict. `local_only` never gets one.
2. `_record_exchange` writes the call to the audit log, the activity list and the metrics, before anything is sent.
3. `UpstreamClient.send` checks the verdict against the final bytes, and sends them.
"""

from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from http import HTTPStatus
from typing import TYPE_CHECKING, Literal

from msgspec.structs import replace

from minicpm_runtime.core.conversation import JsonObject, Message, Request, Text, media_in
from minicpm_runtime.core.errors import MiniCPMError, RequestFailedError
from minicpm_runtime.core.events import Batches, Failed, Finished, Usage
from minicpm_runtime.gateway.config.file import Config
from minicpm_runtime.gateway.context import RequestContext
from minicpm_runtime.gateway.monitoring.activity import Activity
from minicpm_runtime.gateway.monitoring.ledger import Totals
from minicpm_runtime.gateway.monitoring.metrics import CLIENT_LEFT, Metrics
from minicpm_runtime.gateway.policy.audit import AuditLog
from minicpm_runtime.gateway.policy.verdict import LOOSEST, PolicyError, Verdict, run_scan
from minicpm_runtime.gateway.redaction.memory import ValueMemory
from minicpm_runtime.gateway.strategies.base import Route
from minicpm_runtime.gateway.strategies.token_estimate import estimate_bytes
from minicpm_runtime.gateway.target import SpanDetector
from minicpm_runtime.gateway.target_pool import TargetPool
from minicpm_runtime.protocols.embeddings import EmbeddingRequest
from minicpm_runtime.protocols.reader import ReplyReader

if TYPE_CHECKING:
    from minicpm_runtime.gateway.redaction.redactor import Redacted, Redactor

Purpose = Literal["answer", "draft", "control", "count", "compact", "embed"]
# An answer that is held back for review. Its name in the stored logs has nothing to do with speculative decoding.
BUFFERED: Purpose = "draft"


def build_redactor(
    config: Config, memory: ValueMemory, own_key: str | None = None, detector: SpanDetector | None = None
) -> "Redactor | None":
    """Returns a redactor that also masks the gateway's own keys, or None if no route redacts."""
    if "cloud_redacted" not in config.policies:
        return None
    from minicpm_runtime.gateway.redaction.redactor import Redactor  # its detectors are slow to load

    keys = [key for key in (own_key, *(client.api_key for client in config.clients.values())) if key]
    return Redactor(config.redaction, memory, own_keys=keys, detector=detector)


@dataclass
class ModelCall:
    """One call to a target, made for a caller's request."""

    context: RequestContext
    route: Route
    activity: Activity
    target: str
    purpose: Purpose
    usage: Usage | None = None  # what the target has reported, even for replies that are never delivered

    def add_usage(self, usage: Usage) -> None:
        self.usage = usage + self.usage if self.usage else usage


@dataclass(frozen=True)
class Authorised:
    """A request as it may be sent."""

    request: Request
    verdict: Verdict | None = None  # None inside the trust boundary
    redacted: "Redacted | None" = None

    @property
    def redactions(self) -> dict[str, int]:
        return dict(self.redacted.counts.items()) if self.redacted else {}


@dataclass
class CallResult:
    """How one HTTP exchange ended. It starts as the result of a call that was abandoned."""

    status: int = CLIENT_LEFT
    usage: Usage | None = None
    readers: list[ReplyReader] = field(default_factory=list)  # of each reply that began, since a retry may follow one

    @property
    def billed_usage(self) -> Usage | None:
        """All that the upstream reported, in replies that broke off or were abandoned too."""
        return sum((reader.usage for reader in self.readers), Usage()) if self.readers else self.usage

    @property
    def is_fully_reported(self) -> bool:
        """Whether the upstream has given its final token count, or refused the call and so has none to give."""
        if self.readers:
            return all(isinstance(reader.end, Finished) and reader.usage.prompt_tokens for reader in self.readers)
        return self.status not in (CLIENT_LEFT, HTTPStatus.GATEWAY_TIMEOUT)


class Gate:
    """Calls targets under the data policy of the route that asks."""

    def __init__(
        self, config: Config, targets: TargetPool, metrics: Metrics, audit: AuditLog | None, redactor: "Redactor | None"
    ) -> None:
        self._config = config
        self._targets = targets
        self._metrics = metrics
        self._audit = audit
        self._redactor = redactor

    async def generate(self, call: ModelCall, request: Request) -> Batches:
        """Returns the target's reply, with any masked values restored."""
        if call.target in self._targets.workers:
            return self._check_local_reply(call, self._generate_on_worker(call, request))
        authorised = await self._authorise(call, request)
        send = partial(self._generate_upstream, call, authorised)
        if redacted := authorised.redacted:
            return redacted.restore(send(redacted.request), send)
        return self._check_local_reply(call, send(request))

    async def count_tokens(self, call: ModelCall, request: Request) -> int:
        if call.target in self._targets.workers:
            return await self._targets.workers[call.target].count_tokens(request)
        upstream, authorised = self._targets.upstreams[call.target], await self._authorise(call, request)
        with self._record_exchange(call, authorised) as result:
            tokens = await upstream.count_tokens(authorised.request, call.context, authorised.verdict)
            result.status = 200
        return tokens

    async def compact(self, call: ModelCall, request: Request) -> bytes:
        """Returns the body of a Responses upstream's own compaction."""
        upstream, authorised = self._targets.upstreams[call.target], await self._authorise(call, request)
        with self._record_exchange(call, authorised) as result:
            body, result.usage = await upstream.compact(authorised.request, call.context, authorised.verdict)
            result.status = 200
        return body

    async def embed(self, call: ModelCall, request: EmbeddingRequest) -> bytes:
        """Returns the body of an upstream's embeddings. Under `cloud_redacted` they are those of the masked texts."""
        texts = request.texts() if self._must_mask(call) else []  # token ids cannot be scanned, and are refused
        authorised = await self._authorise(call, Request(request.model, [Message("user", [*map(Text, texts)])]))
        if authorised.redacted:
            request = replace(request, input=[*authorised.redacted.texts()])
        upstream = self._targets.upstreams[call.target]
        with self._record_exchange(call, authorised) as result:
            body, result.usage = await upstream.embed(request, call.context, authorised.verdict)
            result.status = 200
        return body

    async def preview(self, call: ModelCall, request: Request) -> JsonObject:
        """Describes what `generate` would send to an upstream, and sends nothing."""
        upstream, authorised = self._targets.upstreams[call.target], await self._authorise(call, request)
        body = await upstream.preview(authorised.request, call.context, authorised.verdict)
        return {"target": call.target, "body": body, "redactions": authorised.redactions}

    async def redact(
        self, context: RequestContext, route: Route, request: Request, stays_local: bool = False
    ) -> "Redacted | None":
        """Masks a request if the route's policy is `cloud_redacted`, and otherwise returns None.

        With `stays_local` the privacy model is skipped. The pattern detectors still run, so that its secrets are
        remembered for later turns.
        """
        if self._redactor is None or route.data_policy != "cloud_redacted":
            return None
        model_findings = {} if stays_local else await self._redactor.ask_model(request)
        return await run_scan(estimate_bytes(request), partial(self._redactor.redact, request, context, model_findings))

    def record_answer(self, route: Route, activity: Activity, target: str, usage: Usage) -> None:
        """Enters a finished answer in the ledger. A local one saved what the cheapest cloud target would have cost."""
        amounts = Totals(cloud_answers=1)
        if not self._config.crosses_boundary(route, target):
            costs = [prices.cost(usage) for prices in self._config.cloud_prices(route)]
            amounts = Totals(local_answers=1, estimated_saving=min(costs, default=Decimal(0)))
        self._metrics.ledger.add(route.id, activity.key_id, amounts)

    async def _authorise(self, call: ModelCall, request: Request) -> Authorised:
        """Applies the route's policy to a call to an upstream. Raises if the policy forbids it."""
        if not self._config.crosses_boundary(call.route, call.target):
            return Authorised(request)
        policy = call.route.data_policy or LOOSEST
        if policy == "cloud_redacted" and (media := next(iter(media_in(request)), None)):
            cause = f"The request has an attachment ({media.kind}) that cannot be masked, so {policy} does not send it."
            raise RequestFailedError(400, "unsupported_capability", cause)
        client = self._targets.upstreams[call.target].client.settings
        if self._redactor and self._must_mask(call) and call.purpose != "embed":
            request = self._redactor.with_instruction(request)
        if redacted := await self.redact(call.context, call.route, request):
            return Authorised(redacted.request, Verdict(policy, client, redacted.check), redacted)
        return Authorised(request, Verdict(policy, client))

    def _must_mask(self, call: ModelCall) -> bool:
        return call.route.data_policy == "cloud_redacted" and self._config.crosses_boundary(call.route, call.target)

    def _check_local_reply(self, call: ModelCall, batches: Batches) -> Batches:
        """On a redacted route, has the redactor check and remember a reply from a worker or a trusted server.

        A later turn may take that reply to the cloud. The check raises if a call in it holds a placeholder.
        """
        if self._redactor is None or call.route.data_policy != "cloud_redacted":
            return batches
        return self._redactor.check_local_reply(batches, call.context)

    async def _generate_on_worker(self, call: ModelCall, request: Request) -> Batches:
        async with aclosing(self._targets.workers[call.target].generate(request)) as batches:
            async for batch in batches:
                if batch and isinstance(end := batch[-1], Finished):
                    call.add_usage(end.usage)
                yield batch

    async def _generate_upstream(self, call: ModelCall, authorised: Authorised, request: Request) -> Batches:
        """Makes one recorded exchange. Under `cloud_redacted`, `request` must be masked already."""
        upstream = self._targets.upstreams[call.target]
        with self._record_exchange(call, authorised) as result:
            batches = upstream.generate(request, call.context, authorised.verdict, result.readers.append)
            async with aclosing(batches):
                async for batch in batches:
                    if isinstance(end := batch[-1], Finished):
                        result.status = 200
                    elif isinstance(end, Failed):
                        result.status = end.status
                    yield batch

    @contextmanager
    def _record_exchange(self, call: ModelCall, authorised: Authorised) -> Iterator[CallResult]:
        """Records a call to an upstream twice: before it is sent, and when it ends, in success or not."""
        result = CallResult()
        if authorised.verdict:
            self._record_departure(call, authorised)
        try:
            yield result
        except MiniCPMError as error:
            result.status = error.status
            raise
        finally:
            if usage := result.billed_usage:
                call.add_usage(usage)
            if authorised.verdict:
                self._record_result(call, result.status, usage or Usage())
                self._record_bill(call, usage or Usage(), result.is_fully_reported)

    def _record_departure(self, call: ModelCall, authorised: Authorised) -> None:
        route, model = call.route, self._config.targets[call.target].id
        if route.data_policy and call.context.dry_run:
            raise PolicyError("/v1/decision sends nothing to the cloud.")
        if route.data_policy and self._audit:
            self._audit.write_or_refuse(
                "cloud_call",
                id=call.context.id,
                route=route.id,
                policy=route.data_policy,
                target=call.target,
                model=model,
                purpose=call.purpose,
                redactions=authorised.redactions,
            )
        self._metrics.cloud_call(call.activity, model, call.purpose)
        self._metrics.ledger.add(route.id, call.context.key_id, Totals(cloud_calls=1))
        if call.purpose == "answer":
            call.activity.redactions = authorised.redactions

    def _record_bill(self, call: ModelCall, usage: Usage, is_fully_reported: bool) -> None:
        prices = self._config.targets[call.target].prices
        amounts = Totals(
            reported_calls=int(is_fully_reported),
            unpriced_calls=int(prices is None),
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.cached_tokens,
            cache_creation_tokens=usage.cache_creation_tokens,
            completion_tokens=usage.completion_tokens,
            spend=prices.cost(usage) if prices else Decimal(0),
        )
        self._metrics.ledger.add(call.route.id, call.context.key_id, amounts)

    def _record_result(self, call: ModelCall, status: int, usage: Usage) -> None:
        model = self._config.targets[call.target].id
        self._metrics.cloud_usage(call.activity, model, usage)
        if call.route.data_policy and self._audit:
            self._audit.write(
                "cloud_result",
                id=call.context.id,
                model=model,
                status=status,
                prompt_tokens=usage.prompt_tokens,
                completion_tokens=usage.completion_tokens,
            )
