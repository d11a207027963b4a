"""Serves a request by its route: answers it, explains the decision, counts its tokens or compacts it."""

import asyncio
from collections.abc import Hashable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import msgspec

from minicpm_runtime.core.conversation import JsonObject, Message, Request, Text
from minicpm_runtime.core.errors import InvalidRequestError, MiniCPMError
from minicpm_runtime.core.events import Event, Failed
from minicpm_runtime.core.wire import Tokens
from minicpm_runtime.gateway.config.file import Config
from minicpm_runtime.gateway.context import RequestContext
from minicpm_runtime.gateway.documents import DocumentReader
from minicpm_runtime.gateway.gate import Gate, build_redactor
from minicpm_runtime.gateway.monitoring.activity import Activity, finishing
from minicpm_runtime.gateway.monitoring.metrics import Metrics
from minicpm_runtime.gateway.monitoring.routing_log import RoutingLog
from minicpm_runtime.gateway.policy.audit import AuditLog
from minicpm_runtime.gateway.redaction.memory import ValueMemory
from minicpm_runtime.gateway.routing.answer import Answer
from minicpm_runtime.gateway.routing.catalogue import describe_models, describe_target
from minicpm_runtime.gateway.routing.choices import Choices
from minicpm_runtime.gateway.routing.decider import Decider
from minicpm_runtime.gateway.routing.dispatcher import Dispatcher
from minicpm_runtime.gateway.strategies.base import Decision, Route
from minicpm_runtime.gateway.strategies.history import without_earlier_media
from minicpm_runtime.gateway.strategies.local_first.compression import Compressed, compact
from minicpm_runtime.gateway.target_pool import TargetPool
from minicpm_runtime.protocols.codec import DecodedRequest
from minicpm_runtime.protocols.embeddings import EmbeddingRequest

if TYPE_CHECKING:
    from minicpm_runtime.gateway.redaction.redactor import Redactor

CLAUDE_FAMILIES = ("opus", "sonnet", "haiku")  # the order in which Switchyard prefers them for counting tokens


class Router:
    """Routes requests under one config."""

    def __init__(
        self,
        config: Config,
        targets: TargetPool,
        metrics: Metrics | None = None,
        routing_log: Path | None = None,
        audit_log: Path | None = None,
        redactor: "Redactor | None" = None,
    ) -> None:
        self.config = config
        self.metrics = metrics or Metrics()
        self._targets = targets
        self._decider = Decider(config, self.metrics)
        self._audit = AuditLog(audit_log) if audit_log and config.policies else None
        self._routing_log = RoutingLog(routing_log) if routing_log else None
        redactor = redactor or build_redactor(config, ValueMemory())
        self._gate = Gate(config, targets, self.metrics, self._audit, redactor)
        self._documents = DocumentReader()
        self._session_locks: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()

    def answer(self, request: Request, context: RequestContext | None = None, pinned: str | None = None) -> Answer:
        """Returns an answer, which runs as it is read.

        If the request continues a stored response, `pinned` names the target that wrote it.
        """
        dispatcher = self._dispatcher(self._decider.admit(request), context or RequestContext(), "answer")
        return Answer(dispatcher, request, partial(self._decide, dispatcher, pinned=pinned), self._audit)

    def choices(self, decoded: DecodedRequest, context: RequestContext) -> Choices:
        """Starts `n` answers to each of a request's prompts. Each has a row of its own in the logs."""
        route, numbers = self.route(decoded.request.model), count(1)
        fields = {name: value for name, value in decoded.fields.items() if name != "n"}

        def choice_context() -> RequestContext:
            one_choice = msgspec.structs.replace(decoded, fields=fields, n=1)
            return replace(context, id=f"{context.id}-{next(numbers)}", decoded=one_choice)

        def repeat(first: Answer, offset: int) -> Answer:
            """Returns a further choice from the target that gave `first`, without deciding again."""
            assert first.decision
            if first.target is None:  # the route answered by itself
                return self.answer(first.decision.request, choice_context())
            request, validator = _with_seed_offset(first.decision.request, offset), first.decision.validator
            targets, rationale = (first.target,), first.rationale

            async def decide(request: Request) -> Decision:
                return Decision(targets, rationale, request, validator=validator and validator.fresh())

            return Answer(self._dispatcher(route, choice_context(), "answer"), request, decide, self._audit)

        # Under a policy every choice is validated, so no upstream may write several in one reply.
        may_relay_n = not route.data_policy
        others = [msgspec.structs.replace(request, model=route.id) for request in decoded.other_prompts]
        answer = self.answer(decoded.request, context if may_relay_n else choice_context())
        return Choices(
            [answer, *(self.answer(each, choice_context()) for each in others)], decoded.n, repeat, may_relay_n
        )

    async def tokenize(self, request: Request, context: RequestContext) -> tuple[Tokens, int | None]:
        """Returns the tokens and the window of the route's local model. Nothing is sent anywhere."""
        dispatcher = self._dispatcher(self.route(request.model), context, "count")
        name = self._first_worker(dispatcher.route, "/tokenize", "model")
        request = dispatcher.with_target_prompt(name, await self._read_attachments(dispatcher, request))
        return await self._targets.workers[name].tokenize(request), self._targets.state(name).context_window

    async def explain(self, request: Request, context: RequestContext) -> tuple[JsonObject, list[Event] | None]:
        """Describes the decision, and gives the answer too if deciding produced one. Judges do run."""
        dispatcher = self._dispatcher(self._decider.admit(request), replace(context, dry_run=True), "decision")
        with finishing(dispatcher.activity):
            decision = await self._decide(dispatcher, request, None)
        names = [*decision.targets, *filter(None, [decision.takeover_target])]
        targets = [describe_target(self.config, name) for name in names]
        selected = targets[0] if targets else None
        explanation: JsonObject = {"selected": selected, "fallbacks": targets[1:], "rationale": decision.rationale}
        if dispatcher.route.data_policy:
            explanation |= await self._explain_policy(dispatcher, request, names, decision.refusal)
        return explanation, decision.reply.events if decision.reply else None

    async def count_tokens(self, request: Request, context: RequestContext) -> int:
        """Asks the first target that can count: a local one, else one of the caller's protocol. No judge runs."""
        route, upstreams = self.route(request.model), self._targets.upstreams
        dispatcher = self._dispatcher(route, context, "count")
        request = await self._read_attachments(dispatcher, request)
        eligible = dispatcher.eligible(route.counting_targets(request), request)
        for name in sorted(eligible, key=partial(self._counting_order, context)):
            if name not in upstreams or upstreams[name].counts_tokens:
                with finishing(dispatcher.activity):
                    return await self._gate.count_tokens(dispatcher.new_call(name, "count"), request)
        raise InvalidRequestError(f"model {route.id!r} has no target that counts tokens", "model")

    async def compact(self, request: Request, context: RequestContext) -> bytes | Compressed | None:
        """Returns a Responses upstream's own compaction, or else a local model's. Under a policy it is always local."""
        route = self.route(request.model)
        dispatcher = self._dispatcher(route, context, "compact")
        request = await self._read_attachments(dispatcher, request)
        eligible = dispatcher.eligible(route.reachable_targets, request)
        native = [name for name in eligible if (codec := self._targets.codec(name)) and codec.compact_path]
        if native and not route.data_policy:
            call = dispatcher.new_call(native[0], "compact")
            with finishing(dispatcher.activity):
                body = await self._gate.compact(call, request)
            dispatcher.activity.usage = call.usage
            dispatcher.log_usage(call, None, dispatcher.elapsed_ms(), is_answer=True)
            return body
        if local := route.local_targets or [name for name in eligible if name in self._targets.workers]:
            inputs = self._decider.routing_input(request, context, self._targets.state)
            return await dispatcher.run(compact(inputs, route, local[0]))
        raise InvalidRequestError(f"model {route.id!r} has no local or Responses model to compact with", "model")

    async def embed(self, request: EmbeddingRequest, target: str, context: RequestContext) -> tuple[bytes, str]:
        """Returns the body of an upstream's embeddings, and the rationale."""
        route = self.route(request.model)
        dispatcher = self._dispatcher(route, context, "embed")
        call, activity = dispatcher.new_call(target, "embed"), dispatcher.activity
        policy = self.config.route_policy(route) if self.config.crosses_boundary(route, target) else "trusted"
        activity.model, activity.rationale = self.config.targets[target].id, f"upstream embeddings; {policy}"
        self.metrics.activity.append(activity)
        with finishing(activity):
            body = await self._gate.embed(call, request)
        activity.usage = call.usage
        dispatcher.log_usage(call, None, dispatcher.elapsed_ms(), is_answer=True)
        return body, activity.rationale

    async def redact(self, route: Route, text: str, context: RequestContext) -> JsonObject:
        """Describes a user's message as this `cloud_redacted` route would send it."""
        redacted = await self._gate.redact(context, route, Request(route.id, [Message("user", [Text(text)])]))
        assert redacted
        return {"text": redacted.texts()[0], "redactions": dict(redacted.counts)}

    def route(self, model: str) -> Route:
        return self._decider.route(model)

    def models(self) -> JsonObject:
        return describe_models(self.config, self._targets)

    async def session_stats(self, session_id: str) -> JsonObject | None:
        return await asyncio.to_thread(self._routing_log.session_stats, session_id) if self._routing_log else None

    def _dispatcher(self, route: Route, context: RequestContext, operation: str) -> Dispatcher:
        activity = Activity(
            id=context.id, key_id=context.key_id, operation=operation, route=route.id, policy=route.data_policy
        )
        return Dispatcher(self._gate, self._targets, self.metrics, self._routing_log, context, route, activity)

    async def _read_attachments(self, dispatcher: Dispatcher, request: Request) -> Request:
        """Turns documents into text, and on a redacted route earlier attachments into markers, which may leave."""
        route, targets = dispatcher.route, dispatcher.route.reachable_targets
        # Hosted models read a PDF's figures too, and a caller who speaks their protocol knows what else they read.
        hosted = not route.data_policy and all(map(self._takes_files, targets))
        if not (hosted and all(self._targets.codec(name) is dispatcher.context.codec for name in targets)):
            request = await self._documents.as_text(request, keep_pdfs=hosted)
        if self.config.route_policy(route) == "cloud_redacted" and dispatcher.activity.operation != "compact":
            return without_earlier_media(request, route.has_vision)
        return request

    def _takes_files(self, target: str) -> bool:
        return not self.config.trusts(target) and self._targets.upstreams[target].client.settings.rules.takes_files

    async def _decide(self, dispatcher: Dispatcher, request: Request, pinned: str | None) -> Decision:
        metrics, route, algorithm = self.metrics, dispatcher.route, dispatcher.route.algorithm
        request = await self._read_attachments(dispatcher, request)
        dispatcher.eligible(route.reachable_targets, request)  # refuses before any judge is paid for
        if request.raw and request.raw.needs_worker:
            field = "echo" if isinstance(request.raw.prompt, str) else "prompt"
            feature = "echo with logprobs" if field == "echo" else "a prompt of token ids"
            return Decision((self._first_worker(route, feature, field),), f"local for {feature}", request)
        # A stored response never widens a route: only the route's own targets can be pinned.
        if pinned and route.follows_stored_response and pinned in route.reachable_targets:
            return Decision((pinned,), "continues a stored response", request)
        outcome = "error"
        metrics.in_flight[algorithm] += 1
        try:
            decision = await self._run_strategy(dispatcher, request)
            outcome = "ok"
        finally:
            elapsed_ms = dispatcher.elapsed_ms()
            metrics.in_flight[algorithm] -= 1
            metrics.count("runs_total", algorithm, outcome)
            metrics.observe(elapsed_ms, "run_duration_ms", algorithm, outcome)
        metrics.observe(elapsed_ms, "routing_overhead_ms", algorithm)
        metrics.count("decisions_total", algorithm, decision.model(route, self.config.targets))
        return decision

    def _first_worker(self, route: Route, feature: str, field: str) -> str:
        if name := next((name for name in route.answer_targets if name in self._targets.workers), None):
            return name
        raise InvalidRequestError(f"{field}: {route.id!r} has no model on `runtime`, as {feature} needs", field)

    async def _run_strategy(self, dispatcher: Dispatcher, request: Request) -> Decision:
        context = dispatcher.context
        deciding_route, strategy = self._decider.strategy_for(dispatcher.route, context)
        effects = strategy(self._decider.routing_input(request, context, self._targets.state))
        if isinstance(effects, Decision):
            return effects
        lock: AbstractAsyncContextManager[None] = nullcontext()
        if deciding_route.serialises_sessions and context.session.key:
            key = dispatcher.route.id, context.key_id, context.session.key
            lock = self._session_locks.setdefault(key, asyncio.Lock())
        async with lock:
            return await dispatcher.run(effects)

    async def _explain_policy(
        self, dispatcher: Dispatcher, request: Request, targets: list[str], failure: Failed | None
    ) -> JsonObject:
        sent, request = None, await self._read_attachments(dispatcher, request)
        for name in (name for name in targets if self.config.crosses_boundary(dispatcher.route, name)):
            try:
                sent = await self._gate.preview(
                    dispatcher.new_call(name, "answer"), dispatcher.with_target_prompt(name, request)
                )
            except MiniCPMError as error:
                failure = Failed.from_error(error)
        refusal = failure and {"status": failure.status, "code": failure.code, "message": failure.message}
        return {"policy": dispatcher.route.data_policy, "cloud_request": sent, "refusal": refusal}

    def _counting_order(self, context: RequestContext, name: str) -> tuple[bool, ...]:
        target = self.config.targets[name]
        native = target.local or self._targets.codec(name) is context.codec
        return not target.local, not native, *(family not in target.id.lower() for family in CLAUDE_FAMILIES)


def _with_seed_offset(request: Request, offset: int) -> Request:
    """Gives a choice a seed of its own, or all would be the same."""
    if (seed := request.sampling.seed) is None:
        return request
    return msgspec.structs.replace(request, sampling=msgspec.structs.replace(request.sampling, seed=seed ^ offset))
