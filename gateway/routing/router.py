"""Answers a request by its route: drives the strategy, makes its calls, and says who answered and why."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Hashable, Mapping
from contextlib import aclosing, nullcontext
from dataclasses import replace
from pathlib import Path
from time import monotonic, time
from typing import TYPE_CHECKING, cast
from weakref import WeakValueDictionary

from minicpm_runtime.core.conversation import JsonObject, Request
from minicpm_runtime.core.errors import InvalidRequestError, MiniCPMError
from minicpm_runtime.core.events import Event, Failed, Finished
from minicpm_runtime.gateway.config.file import Config
from minicpm_runtime.gateway.context import RequestContext
from minicpm_runtime.gateway.gate import Gate, build_redactor
from minicpm_runtime.gateway.monitoring.metrics import Activity, Metrics
from minicpm_runtime.gateway.monitoring.routing_log import RoutingLog
from minicpm_runtime.gateway.policy.audit import AuditLog
from minicpm_runtime.gateway.routing.catalogue import describe_models, describe_target
from minicpm_runtime.gateway.routing.decider import Decider
from minicpm_runtime.gateway.routing.run import Fleet, Run
from minicpm_runtime.gateway.strategies.base import Decision, Reply, Route, Steps, T, Turn
from minicpm_runtime.gateway.strategies.history import with_system_prompt
from minicpm_runtime.gateway.strategies.local_first.compression import Compressed, compact
from minicpm_runtime.gateway.target import Target

if TYPE_CHECKING:
    from minicpm_runtime.gateway.redaction.redactor import Redactor

AUDIT_ID = "x-minicpm-audit-id"
PENDING = "pending"
_NO_HEADERS: Mapping[str, str] = {}


class Answer:
    """Nothing comes from `events` until routing and fallback are over; the other fields are then final."""

    events: AsyncGenerator[list[Event], None]
    model = PENDING
    rationale = PENDING
    target: str | None = None
    headers: Mapping[str, str] = _NO_HEADERS


class Router:
    def __init__(
        self,
        config: Config,
        targets: Mapping[str, Target],
        metrics: Metrics | None = None,
        routing_log: Path | None = None,
        audit_log: Path | None = None,
        redactor: "Redactor | None" = None,
    ) -> None:
        self.config = config
        self.metrics = metrics or Metrics()
        self._decider = Decider(config, self.metrics)
        audit = AuditLog(audit_log) if audit_log and config.policies else None
        self._gate = Gate(config, targets, audit, redactor or build_redactor(config))
        log = RoutingLog(routing_log) if routing_log else None
        formats = {name: config.clients[t.llm_client].format for name, t in config.targets.items() if not t.local}
        self._fleet = Fleet(targets, config.targets, self.metrics, log, self._gate, Counter(), formats)
        self._turns: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()

    def answer(self, request: Request, context: RequestContext | None = None, pinned: str | None = None) -> Answer:
        """`pinned` is the target of the response being continued."""
        answer = Answer()
        run = Run(self._fleet, self._decider.admit(request), context or RequestContext())
        if run.route.data_policy and self._gate.audit:
            answer.headers = {AUDIT_ID: run.id}
        answer.events = self._answer(answer, run, request, pinned)
        return answer

    async def explain(self, request: Request, context: RequestContext) -> tuple[JsonObject, list[Event] | None]:
        """The decision alone, and the answer if deciding produced one. Judges do run."""
        run = Run(self._fleet, self._decider.admit(request), replace(context, dry_run=True))
        decision = await self._decide(run, request, None)
        names = [*decision.targets, *filter(None, [decision.reserve])]
        targets = [describe_target(self.config, name) for name in names]
        selected = targets[0] if targets else None
        explanation: JsonObject = {"selected": selected, "fallbacks": targets[1:], "rationale": decision.rationale}
        if run.route.data_policy:
            explanation |= await self._explain_policy(run, decision, request, names)
        return explanation, decision.reply.events if decision.reply else None

    async def count_tokens(self, request: Request, context: RequestContext) -> int:
        """By the first target that can count, local ones and then the caller's protocol first. No judge runs."""
        run = Run(self._fleet, self._decider.route(request.model), context)
        able = run.able_to_continue(run.route.counting_targets(request), request)
        for name in sorted(able, key=lambda name: self._counting_order(name, context)):
            if getattr(self._fleet.targets[name], "counts_tokens", True):
                return await self._gate.count_tokens(run, name, request)
        raise InvalidRequestError(f"model {run.route.id!r} has no target that counts tokens", "model")

    async def compact(self, request: Request, context: RequestContext) -> bytes | Compressed | None:
        """A Responses upstream's own reply, or else a local model's work. Under a policy it is always the latter."""
        run = Run(self._fleet, self._decider.route(request.model), context)
        route, settings = run.route, self.config.targets
        able = run.able_to_continue(route.reachable_targets, request)
        local = route.local_targets or [name for name in able if settings[name].local]
        for name in () if route.data_policy else able:
            if self._fleet.formats.get(name) == "openai_responses":
                return await self._gate.compact(run, name, request)
        if not local:
            raise InvalidRequestError(f"model {route.id!r} has no local or Responses model to compact with", "model")
        turn = Turn(request, run.session, monotonic(), settings, self.metrics, run)
        return await _consult(run, compact(turn, route, local[0]))

    def route(self, model: str) -> Route:
        return self._decider.route(model)

    def models(self) -> JsonObject:
        return describe_models(self.config, self._fleet.targets)

    async def session_stats(self, session_id: str) -> JsonObject | None:
        log = self._fleet.log
        return await asyncio.to_thread(log.session_stats, session_id) if log else None

    def close(self) -> None:
        for log in (self._fleet.log, self._gate.audit):
            if log:
                log.close()

    async def _answer(
        self, answer: Answer, run: Run, request: Request, pinned: str | None
    ) -> AsyncGenerator[list[Event], None]:
        steps: Steps[Decision] | None = None
        end: Event | None = None
        try:
            while True:
                try:
                    decision = await (_consult(run, steps) if steps else self._decide(run, request, pinned))
                except MiniCPMError as error:
                    decision = Decision.refusal(Failed.from_error(error), f"refused: {error.code}", request)
                if run.route.data_policy:
                    self._gate.record_decision(run, self._model(run.route, decision), decision.rationale)
                async with aclosing(_batches(run, decision)) as batches:
                    batch = await anext(batches)
                    end = batch[-1]
                    if type(end) is Failed and decision.otherwise and (steps := decision.otherwise(end)):
                        end = None
                        continue
                    self._settle(answer, run, decision, end)
                    while type(end) is not Finished and type(end) is not Failed:
                        yield batch
                        batch = await anext(batches)
                        end = batch[-1]
                        if type(end) is Failed and decision.on_broken:
                            decision.on_broken()
                    if type(end) is Finished:
                        self.metrics.observe(run.elapsed_ms(), "total_latency_ms", answer.model)
                    yield batch
                    return
        finally:
            self._remember(answer, run, end)

    def _remember(self, answer: Answer, run: Run, end: Event | None) -> None:
        usage, timings = (end.usage, end.timings) if type(end) is Finished else (None, None)
        outcome = "ok" if usage else end.code if type(end) is Failed else "cancelled"
        route = run.route
        decided = route.id, route.data_policy, answer.model, answer.rationale, run.sent_to
        self.metrics.activity.append(
            Activity(run.context.key_id, time(), run.elapsed_ms(), *decided, outcome, usage, timings)
        )

    def _settle(self, answer: Answer, run: Run, decision: Decision, latest: Event) -> None:
        answer.target = run.target
        answer.model = self.config.targets[run.target].id if run.target else self._model(run.route, decision)
        answer.rationale = decision.rationale + run.detours
        if decision.headers:
            answer.headers = {**answer.headers, **decision.headers}
        if type(latest) is not Failed:
            self.metrics.observe(run.elapsed_ms(), "time_to_first_token_ms", answer.model)

    async def _explain_policy(self, run: Run, decision: Decision, request: Request, names: list[str]) -> JsonObject:
        failure, sent = decision.reply and decision.reply.failure, None
        for name in (name for name in names if self._gate.crosses(run.route, name)):
            try:
                prompt = self.config.targets[name].system_prompt
                sent = await self._gate.preview(run, name, with_system_prompt(request, prompt))
            except MiniCPMError as error:
                failure = Failed.from_error(error)
        refusal = failure and {"status": failure.status, "code": failure.code, "message": failure.message}
        return {"policy": run.route.data_policy, "cloud_request": sent, "refusal": refusal}

    async def _decide(self, run: Run, request: Request, pinned: str | None) -> Decision:
        metrics, route, algorithm, outcome = self.metrics, run.route, run.route.algorithm, "error"
        run.check_history(request)
        # A stored response never widens a route: only the route's own targets can be pinned.
        if pinned and route.follows_stored_response and pinned in route.reachable_targets:
            return Decision((pinned,), "continues a stored response", request)
        metrics.in_flight[algorithm] += 1
        try:
            decision, takes_turns = self._decider.begin(route, request, run.session, run)
            if not isinstance(decision, Decision):
                key = run.session.key if takes_turns else None
                async with self._turns.setdefault((route.id, key), asyncio.Lock()) if key else nullcontext():
                    decision = await _consult(run, decision)
            outcome = "ok"
        finally:
            elapsed_ms = run.elapsed_ms()
            metrics.in_flight[algorithm] -= 1
            metrics.counters["runs_total", algorithm, outcome] += 1
            metrics.observe(elapsed_ms, "run_duration_ms", algorithm, outcome)
        metrics.observe(elapsed_ms, "routing_overhead_ms", algorithm)
        metrics.counters["decisions_total", algorithm, self._model(route, decision)] += 1
        return decision

    def _model(self, route: Route, decision: Decision) -> str:
        if decision.targets:
            return self.config.targets[decision.targets[0]].id
        return "none" if decision.reply and decision.reply.failure else route.id

    def _counting_order(self, name: str, context: RequestContext) -> tuple[bool, ...]:
        target, codec = self.config.targets[name], context.codec
        native = target.local or (codec is not None and self._fleet.formats[name] == codec.format)
        by_family = (family not in target.id.lower() for family in ("opus", "sonnet", "haiku"))
        return not target.local, not native, *by_family


async def _consult(run: Run, steps: Steps[T]) -> T:
    result: T | None = None
    try:
        call = next(steps)
        while True:
            call = steps.send(await run.consult(call))
    except StopIteration as done:
        result = cast(T, done.value)
        return result
    finally:
        steps.close()
        run.record_consultations(result.reply if isinstance(result, Decision) else None)


def _batches(run: Run, decision: Decision) -> AsyncGenerator[list[Event], None]:
    if decision.reply:
        return _replay(run, decision.reply)
    batches = run.batches(decision.targets, decision.request)
    return _screened(batches, decision.screen) if decision.screen else batches


async def _screened(
    batches: AsyncGenerator[list[Event], None], screen: Callable[[list[Event]], list[Event]]
) -> AsyncGenerator[list[Event], None]:
    async with aclosing(batches):
        async for batch in batches:
            if shown := screen(batch):
                yield shown


async def _replay(run: Run, reply: Reply) -> AsyncGenerator[list[Event], None]:
    run.target = reply.target
    for batch in reply.batches:
        yield batch
