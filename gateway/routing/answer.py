"""The life of one answer: decide, stream the chosen target's reply, and decide again if the strategy takes over."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing

from minicpm_runtime.core.conversation import Request
from minicpm_runtime.core.errors import MiniCPMError
from minicpm_runtime.core.events import Batches, Event, Failed, Finished, Usage
from minicpm_runtime.gateway.monitoring.activity import PENDING
from minicpm_runtime.gateway.policy.audit import AuditLog
from minicpm_runtime.gateway.routing.dispatcher import Dispatcher
from minicpm_runtime.gateway.strategies.base import Decision
from minicpm_runtime.gateway.strategies.truncation import truncated

TRUNCATED = "x-minicpm-truncated"
AUDIT_ID = "x-minicpm-audit-id"
REDACTIONS = "x-minicpm-redactions"

Decide = Callable[[Request], Awaitable[Decision]]


class Answer:
    """A routed reply. Reading `events` runs the request, and the other fields are final once the first batch comes."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        request: Request,
        decide: Decide,
        audit: AuditLog | None,
    ) -> None:
        self._dispatcher = dispatcher
        self._request = request
        self._audit = audit if dispatcher.route.data_policy else None
        self.activity = dispatcher.activity
        self.model = PENDING
        self.rationale = PENDING
        self.target: str | None = None
        self.decision: Decision | None = None
        self.prompt_usage = Usage()
        self.headers = {AUDIT_ID: dispatcher.context.id} if self._audit else {}
        self.events = self._with_activity(decide)

    async def _with_activity(self, decide: Decide) -> Batches:
        """Yields the reply, and keeps the request's row in the activity list up to date."""
        activity, metrics = self._dispatcher.activity, self._dispatcher.metrics
        metrics.activity.append(activity)
        outcome = "cancelled"
        try:
            async with aclosing(self._with_takeover(decide)) as batches:
                async for batch in batches:
                    if isinstance(end := batch[-1], Finished):
                        outcome, activity.usage, activity.timings = "ok", activity.usage or end.usage, end.timings
                        metrics.observe(self._dispatcher.elapsed_ms(), "total_latency_ms", self.model)
                        if self.target:
                            self._dispatcher.gate.record_answer(
                                self._dispatcher.route, activity, self.target, end.usage
                            )
                    elif isinstance(end, Failed):
                        outcome = end.code
                    yield batch
        finally:
            activity.finish(outcome)

    async def _with_takeover(self, decide: Decide) -> Batches:
        """Yields the reply. If it fails before any output, the strategy may take over with a new decision."""
        decision = await self._await_decision(decide(self._request))
        while True:
            async with aclosing(self._reply_to(decision)) as batches:
                first = await anext(batches)
                end = first[-1]
                if isinstance(end, Failed) and decision.on_failure and (effects := decision.on_failure(end)):
                    decision = await self._await_decision(self._dispatcher.run(effects))
                    continue
                if isinstance(end, Failed) and self._truncate(end):
                    decision = await self._await_decision(decide(self._request))
                    continue
                self._commit(decision, end)
                yield first
                async for batch in batches:
                    if isinstance(batch[-1], Failed) and decision.on_broken_stream:
                        decision.on_broken_stream()
                    yield batch
                return

    def _truncate(self, failure: Failed) -> bool:
        """Leaves out the oldest turns after an overflow, if the caller allows that. Says whether it did."""
        decoded = self._dispatcher.context.decoded
        if not (decoded and decoded.truncates and (shorter := truncated(self._request, failure))):
            return False
        self._request = shorter
        self.headers[TRUNCATED] = f"messages={len(decoded.request.messages) - len(shorter.messages)}"
        return True

    async def _await_decision(self, deciding: Awaitable[Decision]) -> Decision:
        """Awaits a decision and audits it. An error becomes a refusal."""
        try:
            decision = await deciding
        except MiniCPMError as error:
            decision = Decision.refuse(Failed.from_error(error), f"refused: {error.code}", self._request)
        dispatcher, route = self._dispatcher, self._dispatcher.route
        activity = dispatcher.activity
        activity.model, activity.rationale = decision.model(route, dispatcher.targets.settings), decision.rationale
        if self._audit:
            self._audit.write(
                "decision",
                id=dispatcher.context.id,
                route=route.id,
                policy=route.data_policy,
                model=activity.model,
                rationale=decision.rationale,
            )
        return decision

    async def _reply_to(self, decision: Decision) -> Batches:
        dispatcher = self._dispatcher
        if decision.refusal:
            dispatcher.last_target = None
            yield [decision.refusal]
        elif decision.reply:
            dispatcher.last_target = decision.reply.target
            for batch in decision.reply.batches:
                yield batch
        else:
            async with aclosing(dispatcher.stream(decision.targets, decision.request)) as batches:
                async for batch in batches:
                    if released := decision.validator.feed(batch) if decision.validator else batch:
                        yield released

    def _commit(self, decision: Decision, last_event: Event) -> None:
        """Settles who answers and why, just before the caller sees the first batch."""
        dispatcher, activity = self._dispatcher, self._dispatcher.activity
        self.decision, self.target, self.prompt_usage = decision, dispatcher.last_target, dispatcher.prompt_usage
        self.model = activity.model = dispatcher.targets.settings[self.target].id if self.target else activity.model
        self.rationale = activity.rationale = "; ".join([decision.rationale, *decision.remarks, *dispatcher.skipped])
        self.headers |= decision.headers
        if activity.redactions:
            self.headers[REDACTIONS] = ", ".join(f"{kind}={count}" for kind, count in activity.redactions.items())
        if not isinstance(last_event, Failed):
            dispatcher.metrics.observe(dispatcher.elapsed_ms(), "time_to_first_token_ms", self.model)
