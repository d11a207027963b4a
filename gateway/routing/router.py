"""Answers a request by its route: drives the strategy, makes its calls, and says who answered and why."""

import asyncio
from collections.abc import AsyncGenerator, Hashable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import cast
from weakref import WeakValueDictionary

from minicpm_runtime.conversation import JsonObject, Request
from minicpm_runtime.errors import InvalidRequestError, MiniCPMError
from minicpm_runtime.events import Event, Failed, Finished
from minicpm_runtime.gateway.caller import current_caller
from minicpm_runtime.gateway.config import Config
from minicpm_runtime.gateway.metrics import Metrics
from minicpm_runtime.gateway.routing.catalogue import describe_models, describe_target
from minicpm_runtime.gateway.routing.decider import Decider
from minicpm_runtime.gateway.routing.run import Fleet, Run
from minicpm_runtime.gateway.routing.session import Session
from minicpm_runtime.gateway.routing.strategy import Decision, Reply, Route, Steps
from minicpm_runtime.gateway.routing_log import RoutingLog
from minicpm_runtime.gateway.target import Target

PENDING = "pending"
_NO_HEADERS: Mapping[str, str] = {}


class Answer:
    """Nothing comes from `events` until routing and fallback are over; the other fields are then final."""

    events: AsyncGenerator[list[Event], None]
    model = PENDING
    rationale = PENDING
    target: str | None = None


class Router:
    def __init__(
        self,
        config: Config,
        targets: Mapping[str, Target],
        metrics: Metrics | None = None,
        routing_log: Path | None = None,
    ) -> None:
        self.config = config
        self.metrics = metrics or Metrics()
        self._decider = Decider(config, self.metrics)
        self._fleet = Fleet(targets, config.targets, self.metrics, RoutingLog(routing_log) if routing_log else None)
        self._turns: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()

    def answer(self, request: Request, headers: Mapping[str, str] = _NO_HEADERS, pinned: str | None = None) -> Answer:
        """`headers` are case-insensitive or lower-case. `pinned` is the target of the response being continued."""
        answer = Answer()
        run = Run(self._fleet, self._decider.admit(request), Session(headers))
        answer.events = self._answer(answer, run, request, pinned)
        return answer

    async def explain(
        self, request: Request, headers: Mapping[str, str] = _NO_HEADERS
    ) -> tuple[JsonObject, list[Event] | None]:
        """The decision alone, and the answer if deciding produced one. Judges do run."""
        decision = await self._decide(Run(self._fleet, self._decider.admit(request), Session(headers)), request, None)
        targets = [describe_target(self.config, name) for name in decision.targets]
        selected = targets[0] if targets else None
        explanation = {"selected": selected, "fallbacks": targets[1:], "rationale": decision.rationale}
        return explanation, decision.reply.events if decision.reply else None

    async def count_tokens(self, request: Request, headers: Mapping[str, str] = _NO_HEADERS) -> int:
        """By the first target that can count, local ones and then the caller's protocol first. No judge runs."""
        route = self._decider.route(request.model)
        for name in sorted(route.counting_targets(request), key=self._counting_order):
            target = self._fleet.targets[name]
            if getattr(target, "counts_tokens", True):
                return await target.count_tokens(request)
        raise InvalidRequestError(f"model {route.id!r} has no target that counts tokens", "model")

    def models(self) -> JsonObject:
        return describe_models(self.config, self._fleet.targets)

    def answer_targets(self, model: str) -> list[str]:
        return self._decider.route(model).reachable_targets

    async def session_stats(self, session_id: str) -> JsonObject | None:
        log = self._fleet.log
        return await asyncio.to_thread(log.session_stats, session_id) if log else None

    def close(self) -> None:
        if self._fleet.log:
            self._fleet.log.close()

    async def _answer(
        self, answer: Answer, run: Run, request: Request, pinned: str | None
    ) -> AsyncGenerator[list[Event], None]:
        try:
            decision = await self._decide(run, request, pinned)
        except MiniCPMError as error:
            answer.model, answer.rationale = "none", f"refused: {error.code}"
            yield [Failed.from_error(error)]
            return
        batches = _replay(run, decision.reply) if decision.reply else run.batches(decision.targets, decision.request)
        try:
            async for batch in batches:
                last = type(batch[-1])
                if answer.target is None:
                    answer.target, answer.model = run.target, self._model(run.route, run.target)
                    answer.rationale = decision.rationale + run.detours
                    if last is not Failed:
                        self.metrics.observe(run.elapsed_ms(), "time_to_first_token_ms", answer.model)
                if last is Finished:
                    self.metrics.observe(run.elapsed_ms(), "total_latency_ms", answer.model)
                yield batch
        finally:
            await batches.aclose()

    async def _decide(self, run: Run, request: Request, pinned: str | None) -> Decision:
        metrics, route, algorithm, outcome = self.metrics, run.route, run.route.algorithm, "error"
        # A stored response never widens a route: only the route's own targets can be pinned.
        if pinned and route.follows_stored_response and pinned in route.reachable_targets:
            return Decision((pinned,), "continues a stored response", request)
        metrics.in_flight[algorithm] += 1
        try:
            decision, takes_turns = self._decider.begin(route, request, run.session)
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
        chosen = self._model(route, decision.targets[0] if decision.targets else "")
        metrics.counters["decisions_total", algorithm, chosen] += 1
        return decision

    def _model(self, route: Route, target: str) -> str:
        return self.config.targets[target].id if target else route.id

    def _counting_order(self, name: str) -> tuple[bool, ...]:
        target, caller = self.config.targets[name], current_caller.get()
        native = target.local or (
            caller is not None and self.config.clients[target.llm_client].format == caller.codec.format
        )
        return (
            not target.local,
            not native,
            *(family not in target.id.lower() for family in ("opus", "sonnet", "haiku")),
        )


async def _consult(run: Run, steps: Steps[Decision]) -> Decision:
    decision: Decision | None = None
    try:
        call = next(steps)
        while True:
            call = steps.send(await run.consult(call))
    except StopIteration as done:
        decision = cast(Decision, done.value)
        return decision
    finally:
        steps.close()
        run.record_consultations(decision.reply if decision else None)


async def _replay(run: Run, reply: Reply) -> AsyncGenerator[list[Event], None]:
    run.target = reply.target
    for batch in reply.batches:
        yield batch
