"""Makes one request's model calls: those that its strategy asks for, and the one that answers."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass
from time import perf_counter
from typing import Any, TypeVar

from minicpm_runtime.core.conversation import Request
from minicpm_runtime.core.errors import TIMED_OUT, ContextOverflowError, InvalidRequestError, MiniCPMError
from minicpm_runtime.core.events import Batches, Delta, Event, Failed, Finished, Prefill, Usage
from minicpm_runtime.core.logs import log
from minicpm_runtime.gateway.context import RequestContext
from minicpm_runtime.gateway.gate import BUFFERED, Gate, ModelCall, Purpose
from minicpm_runtime.gateway.monitoring.activity import Activity
from minicpm_runtime.gateway.monitoring.metrics import CLASSIFIER, Metrics
from minicpm_runtime.gateway.monitoring.routing_log import RoutingLog
from minicpm_runtime.gateway.strategies.base import Decision, Route, allows_fallback
from minicpm_runtime.gateway.strategies.deferral_rule import read_rule
from minicpm_runtime.gateway.strategies.effects import (
    AskJudge,
    BufferAnswer,
    BufferedReply,
    ControlCall,
    CountTokens,
    Effect,
    Effects,
    ReadRule,
    Redact,
)
from minicpm_runtime.gateway.strategies.history import with_system_prompt
from minicpm_runtime.gateway.target_pool import TargetPool
from minicpm_runtime.protocols.reply import CUT_SHORT

T = TypeVar("T")

TOO_SLOW = Failed(504, TIMED_OUT, "the model did not answer in time")
DOWN = Failed(503, "unavailable", "the target is down")


@dataclass
class Dispatcher:
    """Sends a request's calls through the gate, falls back between targets, and records each call in the metrics."""

    gate: Gate
    targets: TargetPool
    metrics: Metrics
    routing_log: RoutingLog | None
    context: RequestContext
    route: Route
    activity: Activity

    def __post_init__(self) -> None:
        self.last_target: str | None = None
        self.prompt_usage = Usage()  # of the latest reply from a local model, which knows it from the start
        self.skipped: list[str] = []  # for the rationale: each target that fallback went past, and why
        self._started = perf_counter()
        self._unlogged: list[tuple[ModelCall, Event, float]] = []  # buffered and control calls, until the decision

    def elapsed_ms(self) -> float:
        return (perf_counter() - self._started) * 1000

    def new_call(self, target: str, purpose: Purpose) -> ModelCall:
        return ModelCall(self.context, self.route, self.activity, target, purpose)

    def with_target_prompt(self, target: str, request: Request) -> Request:
        return with_system_prompt(request, self.targets.settings[target].system_prompt)

    async def run(self, effects: Effects[T]) -> T:
        """Carries out a strategy's effects, and returns its result. An effect's error is raised inside the strategy."""
        buffered_was_kept = False
        try:
            effect = next(effects)
            while True:
                try:
                    result = await self._perform(effect)
                except MiniCPMError as error:
                    effect = effects.throw(error)
                else:
                    effect = effects.send(result)
        except StopIteration as done:
            outcome: T = done.value
            buffered_was_kept = isinstance(outcome, Decision) and outcome.reply is not None
            return outcome
        finally:
            effects.close()
            for call, end, duration_ms in self._unlogged:
                self.log_usage(call, end, duration_ms, is_answer=buffered_was_kept and call.purpose == BUFFERED)
            self._unlogged.clear()

    async def stream(self, targets: Sequence[str], request: Request, purpose: Purpose = "answer") -> Batches:
        """Yields the reply of exactly one of the targets. The next is tried only while the caller has seen nothing."""
        try:
            candidates = self._skip_dead(targets if purpose == "control" else self.eligible(targets, request))
        except InvalidRequestError as error:
            self.last_target = targets[0]
            yield [Failed.from_error(error)]
            return
        for target in candidates:
            self.last_target, has_fallback = target, target != candidates[-1]
            # If nobody reads the reply as it comes, holding it back lets even a late failure fall back.
            hold_back = has_fallback and (purpose != "answer" or not request.stream)
            held: list[list[Event]] = []
            delivered = False
            async with aclosing(self._call(self.new_call(target, purpose), request)) as batches:
                async for batch in batches:
                    if isinstance(batch[-1], Finished | Failed):
                        break
                    if hold_back:
                        held.append(batch)
                    else:
                        delivered = True
                        yield batch
            delivered = delivered or (not hold_back and any(isinstance(event, Delta) for event in batch))
            if isinstance(end := batch[-1], Failed) and has_fallback and allows_fallback(end) and not delivered:
                self._note_skipped(target, end)
                continue
            for each in (*held, batch):
                yield each
            return

    def eligible(self, targets: Sequence[str], request: Request) -> Sequence[str]:
        """Returns the targets that can serve the request, and raises if none can.

        A body with a field that the neutral request cannot honour must reach an upstream of its protocol unedited.
        """
        codec, decoded = self.context.codec, self.context.decoded
        if decoded is None or not (refusal := decoded.passthrough_only):
            return targets
        native = [name for name in targets if self.targets.codec(name) is codec]
        unedited = [name for name in native if not self.targets.settings[name].system_prompt]
        if unedited and request == decoded.request and not self.route.data_policy:
            return unedited
        raise refusal

    def log_usage(self, call: ModelCall, end: Event | None, duration_ms: float, is_answer: bool) -> None:
        """Counts a call's tokens in the stats and the routing log, whether or not its reply was delivered."""
        model = self.targets.settings[call.target].id
        if isinstance(end, Finished):
            self.metrics.model_reply(model, end, duration_ms, is_answer)
        if call.usage:
            self.metrics.model_usage(model, call.usage, is_answer)
            if self.routing_log:
                tier = "" if is_answer else "classifier"  # as in Switchyard's routing log
                self.routing_log.write(
                    self.route.id, self.route.algorithm, self.context.session, model, tier, call.usage
                )

    async def _perform(self, effect: Effect[Any]) -> object:
        match effect:
            case AskJudge(targets) if not any(self.targets.state(name).healthy for name in targets):
                return BufferedReply(targets[0], [[DOWN]])
            case ControlCall(targets, request, timeout_seconds):
                skipped = self.skipped.copy()
                reply = await self._buffered(targets, request, "control", timeout_seconds)
                self.skipped = skipped  # the rationale tells of answering targets alone
                return reply
            case BufferAnswer(target, request):
                return await self._buffered([target], request, BUFFERED, None)
            case CountTokens(target, request):
                try:
                    return await self.gate.count_tokens(
                        self.new_call(target, "count"), self.with_target_prompt(target, request)
                    )
                except MiniCPMError:
                    return None
            case ReadRule(digest):
                try:
                    return read_rule(digest)
                except MiniCPMError as error:
                    log.warning("the classifier decides alone", cause=str(error))
                    return None
            case Redact(request, stays_local):
                return await self.gate.redact(self.context, self.route, request, stays_local)
        raise TypeError(f"unknown effect {type(effect).__name__}")

    async def _buffered(
        self, targets: Sequence[str], request: Request, purpose: Purpose, timeout_seconds: float | None
    ) -> BufferedReply:
        try:
            async with asyncio.timeout(timeout_seconds):
                batches = [batch async for batch in self.stream(targets, request, purpose)]
        except TimeoutError:
            batches = [[TOO_SLOW]]
        return BufferedReply(self.last_target, batches)

    async def _call(self, call: ModelCall, request: Request) -> Batches:
        """Yields one target's reply, without its prefill progress. The last batch ends in Finished or Failed."""
        sent = request if call.purpose == "control" else self.with_target_prompt(call.target, request)
        started = perf_counter()
        last: list[Event] = [CUT_SHORT]
        if call.purpose != "control":
            self.prompt_usage = Usage()
        self.targets.in_flight[call.target] += 1
        try:
            async with aclosing(await self.gate.generate(call, sent)) as batches:
                async for batch in batches:
                    if batch and isinstance(prefill := batch[0], Prefill):
                        if call.purpose != "control":
                            self.prompt_usage = Usage(prefill.total, prefill.cached)
                        batch = [event for event in batch if not isinstance(event, Prefill)]
                    if batch and isinstance(batch[-1], Finished | Failed):
                        last = batch
                        break
                    if batch:
                        yield batch
        except MiniCPMError as error:
            last = [Failed.from_error(error)]
        finally:
            self.targets.in_flight[call.target] -= 1
        self._record_call(call, request, last[-1], (perf_counter() - started) * 1000)
        yield last

    def _skip_dead(self, targets: Sequence[str]) -> Sequence[str]:
        """Returns the targets that are up, or all of them if none is."""
        alive = [name for name in targets if self.targets.state(name).healthy] or targets
        for name in targets[: targets.index(alive[0])]:
            self._note_skipped(name, None)
        return alive

    def _note_skipped(self, target: str, failure: Failed | None) -> None:
        overflowed = failure is not None and failure.code == ContextOverflowError.code
        self.metrics.count("routing_fallbacks_total", "context_window" if overflowed else "unavailable")
        why = "is down" if failure is None else "overflowed" if overflowed else f"failed with {failure.status}"
        self.skipped.append(f"{self.targets.settings[target].id} {why}")

    def _record_call(self, call: ModelCall, request: Request, end: Event, duration_ms: float) -> None:
        metrics, model = self.metrics, self.targets.settings[call.target].id
        metrics.model_call(self.route.algorithm, model, "ok" if isinstance(end, Finished) else "error", duration_ms)
        if not isinstance(end, Finished):
            metrics.count(f"{CLASSIFIER if call.purpose == 'control' else ''}errors_total", model)
        elif metrics.prefixes and call.purpose != "control":
            cacheable = round(end.usage.prompt_tokens * metrics.prefixes.share_seen(model, request))
            metrics.count("cacheable_tokens_total", model, amount=cacheable)
        if call.purpose == "answer":
            self.activity.usage = call.usage
            self.log_usage(call, end, duration_ms, is_answer=True)
        else:  # only the decision tells whether a buffered answer is delivered
            self._unlogged.append((call, end, duration_ms))
