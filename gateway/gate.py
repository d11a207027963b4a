"""Every routed call passes here. It alone turns a route's policy into a verdict."""

from collections.abc import AsyncGenerator, Mapping
from typing import TYPE_CHECKING, Literal, Protocol, cast

from minicpm_runtime.core.conversation import JsonObject, Request
from minicpm_runtime.core.events import Event, Failed, Finished, Usage
from minicpm_runtime.gateway.config.file import Config
from minicpm_runtime.gateway.context import RequestContext
from minicpm_runtime.gateway.policy.audit import AuditLog
from minicpm_runtime.gateway.policy.verdict import LOOSEST, PolicyError, Verdict, scanning
from minicpm_runtime.gateway.strategies.base import Route
from minicpm_runtime.gateway.strategies.local_first.size import size_of
from minicpm_runtime.gateway.target import Target

if TYPE_CHECKING:
    from minicpm_runtime.gateway.redaction.redactor import Redacted, Redactor
    from minicpm_runtime.gateway.upstream.target import Upstream

Purpose = Literal["answer", "control", "count", "compact"]


class Errand(Protocol):
    """The request on whose behalf a call is made."""

    route: Route
    rehearsal: bool
    context: RequestContext

    @property
    def id(self) -> str: ...


def build_redactor(config: Config, own_key: str | None = None) -> "Redactor | None":
    if "cloud_redacted" not in config.policies:
        return None
    from minicpm_runtime.gateway.redaction.redactor import Redactor  # its detectors are slow to load

    keys = [key for key in (own_key, *(client.api_key for client in config.clients.values())) if key]
    return Redactor(config.redaction, known=keys)


class Gate:
    def __init__(
        self,
        config: Config,
        targets: Mapping[str, Target],
        audit: AuditLog | None = None,
        redactor: "Redactor | None" = None,
    ) -> None:
        self.audit = audit
        self._config = config
        self._targets = targets
        self._redactor = redactor
        self._trusted = {name for name in config.targets if config.trusts(name)}

    async def generate(
        self, errand: Errand, name: str, request: Request, purpose: Purpose
    ) -> AsyncGenerator[list[Event], None]:
        if not self.crosses(errand.route, name):
            if self._config.targets[name].local or not hasattr(self._targets[name], "client"):
                return self._targets[name].generate(request)
            return self._upstream(name).generate(request, None, errand.context)
        verdict, redacted = await self._clear(errand, name, request, purpose)
        if redacted is None:
            return self._upstream(name).generate(request, verdict, errand.context)
        return redacted.restore(self._upstream(name).generate(redacted.request, verdict, errand.context))

    async def count_tokens(self, errand: Errand, name: str, request: Request) -> int:
        if not self.crosses(errand.route, name):
            if self._config.targets[name].local or not hasattr(self._targets[name], "client"):
                return await self._targets[name].count_tokens(request)
            return await self._upstream(name).count_tokens(request, None, errand.context)
        verdict, redacted = await self._clear(errand, name, request, "count")
        return await self._upstream(name).count_tokens(
            redacted.request if redacted else request, verdict, errand.context
        )

    async def compact(self, errand: Errand, name: str, request: Request) -> bytes:
        verdict = None
        if self.crosses(errand.route, name):
            verdict, _ = await self._clear(errand, name, request, "compact")
        return await self._upstream(name).compact(request, verdict, errand.context)

    async def preview(self, errand: Errand, name: str, request: Request) -> JsonObject:
        """The body that `generate` would send, without sending it."""
        verdict, redacted = await self._verdict(errand, name, request)
        sent = redacted.request if redacted else request
        body = await scanning(size_of(sent), lambda: self._upstream(name).preview(sent, verdict, errand.context))
        return {"target": name, "body": body, "redactions": dict(redacted.counts) if redacted else {}}

    async def redact(self, errand: Errand, request: Request) -> "Redacted | None":
        if (redactor := self._redactor) is None or errand.route.data_policy != "cloud_redacted":
            return None
        return await scanning(size_of(request), lambda: redactor.redact(request, errand.context))

    def crosses(self, route: Route, name: str) -> bool:
        """A policy's strong target counts as the cloud even on a trusted client, unless it is one of our workers."""
        if self._config.targets[name].local:
            return False
        return name not in self._trusted or (route.data_policy is not None and name not in route.local_targets)

    def record_decision(self, errand: Errand, model: str, rationale: str) -> None:
        if self.audit:
            route = errand.route
            self.audit.note(
                "decision", id=errand.id, route=route.id, policy=route.data_policy, model=model, rationale=rationale
            )

    def record_result(self, errand: Errand, name: str, end: Event) -> None:
        if self.audit and self.crosses(errand.route, name):
            usage = end.usage if isinstance(end, Finished) else Usage()
            self.audit.note(
                "cloud_result",
                id=errand.id,
                model=self._config.targets[name].id,
                status=end.status if isinstance(end, Failed) else 200,
                prompt_tokens=usage.prompt_tokens,
                completion_tokens=usage.completion_tokens,
            )

    async def _verdict(self, errand: Errand, name: str, request: Request) -> tuple[Verdict, "Redacted | None"]:
        policy, client = errand.route.data_policy or LOOSEST, self._upstream(name).client
        if redacted := await self.redact(errand, request):
            return Verdict(policy, client, redacted.request, redacted.check), redacted
        return Verdict(policy, client, request), None

    async def _clear(
        self, errand: Errand, name: str, request: Request, purpose: Purpose
    ) -> tuple[Verdict, "Redacted | None"]:
        route = errand.route
        if errand.rehearsal and route.data_policy:
            raise PolicyError("/v1/decision sends nothing to the cloud.")
        verdict, redacted = await self._verdict(errand, name, request)
        if self.audit and route.data_policy:
            self.audit.require(
                "cloud_call",
                id=errand.id,
                route=route.id,
                policy=route.data_policy,
                target=name,
                model=self._config.targets[name].id,
                purpose=purpose,
                redactions=dict(redacted.counts) if redacted else {},
            )
        return verdict, redacted

    def _upstream(self, name: str) -> "Upstream":
        return cast("Upstream", self._targets[name])
