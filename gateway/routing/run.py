"""One request's model calls: dead targets skipped, fallback until something is visible, and each call recorded."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Mapping, Sequence
from time import perf_counter

from msgspec import Struct

from minicpm_runtime.core.conversation import Request
from minicpm_runtime.core.errors import TIMED_OUT, ContextOverflowError, InvalidRequestError, MiniCPMError
from minicpm_runtime.core.events import Delta, Event, Failed, Finished, Prefill, Usage
from minicpm_runtime.gateway.context import RequestContext
from minicpm_runtime.gateway.gate import Gate, Purpose
from minicpm_runtime.gateway.monitoring.metrics import CLASSIFIER, Metrics
from minicpm_runtime.gateway.monitoring.routing_log import RoutingLog
from minicpm_runtime.gateway.routing.catalogue import window_of
from minicpm_runtime.gateway.settings import TargetSettings
from minicpm_runtime.gateway.strategies.base import Call, Reply, Route, Surroundings, TargetState, another_may_answer
from minicpm_runtime.gateway.strategies.history import with_system_prompt
from minicpm_runtime.gateway.target import Target
from minicpm_runtime.protocols.reply import CUT_SHORT

_LATE = Failed(504, TIMED_OUT, "the model did not answer in time")


class Fleet(Struct):
    """What all requests share."""

    targets: Mapping[str, Target]
    settings: Mapping[str, TargetSettings]
    metrics: Metrics
    log: RoutingLog | None
    gate: Gate
    answering: Counter[str]  # by target
    formats: Mapping[str, str]  # of the HTTP targets


class Run(Surroundings):
    def __init__(self, fleet: Fleet, route: Route, context: RequestContext) -> None:
        self.rehearsal = context.dry_run
        self.context = context
        self.fleet = fleet
        self.route = route
        self.session = context.session
        self.started = perf_counter()
        self.target = ""  # the one called last
        self.detours = ""  # the targets passed over on the way to it
        self.sent_to: list[str] = []  # the models outside the trust boundary that were called
        self._consulted: list[tuple[Reply, float]] = []

    @property
    def id(self) -> str:
        return self.context.id

    def state(self, target: str) -> TargetState:
        fleet = self.fleet
        window = window_of(fleet.settings[target], fleet.targets[target])
        return TargetState(fleet.targets[target].healthy, window, fleet.answering[target])

    def elapsed_ms(self) -> float:
        return (perf_counter() - self.started) * 1000

    def living(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if self.fleet.targets[name].healthy]

    def able_to_continue(self, names: Sequence[str], request: Request) -> Sequence[str]:
        """History that an upstream holds is reached only by the caller's own body, sent there unedited."""
        caller = self.context
        if caller.decoded is None or caller.codec is None or not (field := caller.decoded.upstream_state):
            return names
        if self.route.data_policy:
            why = "which a route with a data policy cannot see"
        elif request is caller.decoded.request and (able := self._passing_through(names, caller.codec.format)):
            return able
        else:
            why = "and this request would not pass through to an upstream of its own protocol unedited"
        raise InvalidRequestError(
            f"{field}: refers to history that an upstream holds, {why}; send the history itself", field
        )

    def check_history(self, request: Request) -> None:
        """Before any judge is paid."""
        if self.context.decoded and self.context.decoded.upstream_state:
            self.able_to_continue(self.route.reachable_targets, request)

    def _passing_through(self, names: Sequence[str], protocol: str) -> list[str]:
        formats, settings = self.fleet.formats, self.fleet.settings
        return [name for name in names if formats.get(name) == protocol and not settings[name].system_prompt]

    async def batches(
        self, names: Sequence[str], request: Request, consulting: Call | None = None
    ) -> AsyncGenerator[list[Event], None]:
        """The events of exactly one of these targets."""
        judging = consulting is not None and consulting.judge
        try:
            names = names if judging else self.able_to_continue(names, request)
        except InvalidRequestError as error:
            self.target = names[0]
            yield [Failed.from_error(error)]
            return
        candidates = self._candidates(names) if len(names) > 1 else names
        for name in candidates:
            self.target, last = name, name == candidates[-1]
            started = perf_counter()
            prompt = None if judging else self.fleet.settings[name].system_prompt
            # While nobody reads along, even a late failure leaves room for the next target.
            whole = not last and (consulting is not None or not request.stream)
            held: list[list[Event]] = []
            visible = False
            ending: list[Event] = [CUT_SHORT]
            events = None
            self.fleet.answering[name] += 1
            try:
                purpose: Purpose = "control" if consulting else "answer"
                events = await self.fleet.gate.generate(self, name, with_system_prompt(request, prompt), purpose)
                self._note_departure(name)
                async for batch in events:
                    if batch and type(batch[0]) is Prefill:
                        batch = [event for event in batch if type(event) is not Prefill]
                    if not batch:
                        continue
                    if isinstance(batch[-1], (Finished, Failed)):
                        ending = batch
                        break
                    if whole:
                        held.append(batch)
                    else:
                        visible = True
                        yield batch
            except MiniCPMError as error:
                ending = [Failed.from_error(error)]
            finally:
                self.fleet.answering[name] -= 1
                if events:
                    await events.aclose()
            end = ending[-1]
            if events and self.route.data_policy:
                self.fleet.gate.record_result(self, name, end)
            self._record_call(name, request, end, (perf_counter() - started) * 1000, consulting)
            if type(end) is Failed and not last and another_may_answer(end):
                shown = visible or (not whole and any(isinstance(event, Delta) for event in ending))
                if not shown:
                    self._pass_over(name, end)
                    continue
            for batch in held:
                yield batch
            yield ending
            return

    async def consult(self, call: Call) -> Reply:
        if call.masks:
            return await self._mask(call.request)
        if call.dispensable and not self.living(call.targets):
            return Reply(call.targets[0], [[Failed(503, "unavailable", "the target is down")]])
        if call.counts:
            return Reply(call.targets[0], [[await self._count(call.targets[0], call.request)]])
        started, detours = perf_counter(), self.detours
        try:
            async with asyncio.timeout(call.timeout):
                batches = [batch async for batch in self.batches(call.targets, call.request, call)]
        except TimeoutError:
            batches = [[_LATE]]
        if call.judge:
            self.detours = detours
        reply = Reply(self.target, batches)
        self._consulted.append((reply, (perf_counter() - started) * 1000))
        return reply

    def record_consultations(self, answer: Reply | None) -> None:
        """Only the decision tells a draft that became the answer from one that was thrown away."""
        for reply, duration_ms in self._consulted:
            model, end = self.fleet.settings[reply.target].id, reply.batches[-1][-1]
            if type(end) is Finished:
                self._record_reply(model, end, duration_ms, answered=reply is answer)
        self._consulted.clear()

    async def _mask(self, request: Request) -> Reply:
        try:
            return Reply("", [[Finished("stop", Usage())]], await self.fleet.gate.redact(self, request))
        except MiniCPMError as error:
            return Reply("", [[Failed.from_error(error)]])

    async def _count(self, name: str, request: Request) -> Finished | Failed:
        try:
            request = with_system_prompt(request, self.fleet.settings[name].system_prompt)
            return Finished("stop", Usage(await self.fleet.gate.count_tokens(self, name, request)))
        except MiniCPMError as error:
            return Failed.from_error(error)

    def _note_departure(self, name: str) -> None:
        if self.fleet.gate.crosses(self.route, name) and (model := self.fleet.settings[name].id) not in self.sent_to:
            self.sent_to.append(model)

    def _candidates(self, names: Sequence[str]) -> Sequence[str]:
        living = self.living(names) or names
        for name in names[: names.index(living[0])]:
            self._pass_over(name, None)
        return living

    def _pass_over(self, name: str, failure: Failed | None) -> None:
        overflowed = failure is not None and failure.code == ContextOverflowError.code
        self.fleet.metrics.count("routing_fallbacks_total", "context_window" if overflowed else "unavailable")
        why = "is down" if failure is None else "overflowed" if overflowed else f"failed with {failure.status}"
        self.detours += f"; {self.fleet.settings[name].id} {why}"

    def _record_call(
        self, name: str, request: Request, end: Event, duration_ms: float, consulting: Call | None
    ) -> None:
        metrics, model = self.fleet.metrics, self.fleet.settings[name].id
        judging = consulting is not None and consulting.judge
        metrics.model_call(self.route.algorithm, model, "ok" if type(end) is Finished else "error", duration_ms)
        if type(end) is not Finished:
            metrics.count(f"{CLASSIFIER if judging else ''}errors_total", model)
            return
        if consulting is None:
            self._record_reply(model, end, duration_ms, answered=True)
        if metrics.prefixes and not judging:
            cacheable = round(end.usage.prompt_tokens * metrics.prefixes.share_seen(model, request))
            metrics.count("cacheable_tokens_total", model, amount=cacheable)

    def _record_reply(self, model: str, end: Finished, duration_ms: float, answered: bool) -> None:
        self.fleet.metrics.model_reply(model, end, duration_ms, answered)
        if self.fleet.log:
            self.fleet.log.write(self.route, self.session, model, "" if answered else "classifier", end.usage)
