"""`advisor`: a stronger model reviews the executor's turn, and may send it back once with advice."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from minicpm_runtime.core.conversation import Message, Request, Sampling, Text, ToolCall, ToolResult
from minicpm_runtime.core.events import Failed
from minicpm_runtime.gateway.patterns import compile_pattern, fault_in
from minicpm_runtime.gateway.session import SessionCache
from minicpm_runtime.gateway.settings import Count, Mistakes, Positive, TargetName
from minicpm_runtime.gateway.strategies.base import Decision, Route, RoutingInput, Strategy
from minicpm_runtime.gateway.strategies.effects import AskJudge, BufferAnswer, BufferedReply, Effects
from minicpm_runtime.gateway.strategies.history import newest_first, with_messages
from minicpm_runtime.gateway.strategies.prompts import REDO_FEEDBACK, REVIEWER
from minicpm_runtime.gateway.strategies.transcript import entry, render

MAX_FAILED_REVIEWS = 3
_VERDICT = re.compile(r"\W{0,20}(?:(?:final )?verdict\W{1,10})?(APPROVE|REDO)\b[\s*_`:.,\]-]*", re.IGNORECASE)


class ReviewBudget(Struct):
    """What a session has used of its reviews."""

    reviews: int = 0
    failures: int = 0
    stall_reviewed: bool = False


class AdvisorRoute(Route):
    algorithm: ClassVar[str] = "advisor_gate"

    executor_target: TargetName
    advisor_target: TargetName
    gate_trigger: Literal["no_tool_call", "pattern"] = "no_tool_call"
    gate_trigger_pattern: str | None = None
    max_reviews: Positive = 1
    gate_stall_turns: Count = 0
    gate_min_tool_results: Count = 0
    advisor_max_tokens: Positive = 2048
    advisor_temperature: float | None = None
    transcript_max_chars: Annotated[int, Meta(ge=256)] = 200_000
    fail_open: bool = True
    reviewer_system_prompt: str | None = None
    redo_feedback_prefix: str = REDO_FEEDBACK

    def mistakes(self) -> Mistakes:
        if self.gate_trigger == "pattern" and not self.gate_trigger_pattern:
            yield "gate_trigger_pattern", 'is required with gate_trigger = "pattern"; add a regular expression'
        elif self.gate_trigger != "pattern" and self.gate_trigger_pattern is not None:
            yield "gate_trigger_pattern", 'has no effect; set gate_trigger = "pattern", or remove it'
        if self.gate_trigger_pattern and (fault := fault_in(self.gate_trigger_pattern)):
            yield "gate_trigger_pattern", fault

    @property
    def answer_targets(self) -> Sequence[str]:
        return (self.executor_target,)

    @property
    def judge_targets(self) -> Sequence[str]:
        return (self.advisor_target,)

    @property
    def buffered_target(self) -> str:
        return self.executor_target

    def strategy(self) -> Strategy:
        budgets = SessionCache[ReviewBudget]()
        pattern = compile_pattern(self.gate_trigger_pattern) if self.gate_trigger_pattern else None

        def decide(inputs: RoutingInput) -> Decision | Effects[Decision]:
            scope = inputs.session.header("proxy_x_session_id") or inputs.session.id or ""
            budget = budgets.get(scope, inputs.now) or ReviewBudget()
            budgets.put(scope, budget, inputs.now)
            if scope and inputs.session.final:
                budgets.discard(scope)
            if self._is_spent(budget):
                return Decision(self.answer_targets, "no reviews left", inputs.request)
            return self._answer_and_review(inputs, budget, pattern)

        return decide

    def _answer_and_review(self, inputs: RoutingInput, budget: ReviewBudget, pattern: Any) -> Effects[Decision]:
        request, executor = inputs.request, self.answer_targets
        answer = yield from BufferAnswer(self.executor_target, request)
        # The session's other requests may have spent the budget meanwhile.
        trigger = None if answer.failure or self._is_spent(budget) else self._trigger(request, answer, budget, pattern)
        if trigger is None:
            return Decision(executor, "not reviewed", request, answer)

        review, verdict = yield from self._review(inputs, answer, budget, trigger)
        if verdict is None:
            if review.failure and not self.fail_open:
                cause = f"the advisor failed with status {review.failure.status}"
                failure = Failed.of_upstream(f"{cause}, and this route has fail_open = false")
                return Decision(executor, "the review failed", request, refusal=failure)
            budget.failures += 1
            return Decision(executor, "the review failed", request, answer)
        if verdict[1].upper() == "APPROVE":
            return Decision(executor, "the advisor approved", request, answer)
        return self._redo(inputs, answer, advice=verdict.string[verdict.end() :] or verdict[1])

    def _review(
        self, inputs: RoutingInput, answer: BufferedReply, budget: ReviewBudget, trigger: str
    ) -> Effects[tuple[BufferedReply, re.Match[str] | None]]:
        """Asks the advisor about an answer. Returns its reply, and the match of APPROVE or REDO that starts it."""
        budget.reviews += 1
        budget.stall_reviewed |= trigger == "stall"
        verdict = None
        try:
            review = yield from AskJudge(self.judge_targets, self._review_request(inputs.request, answer))
            verdict = None if review.failure else _VERDICT.match(review.text.strip())
        finally:
            if verdict is None:  # refunded, also when the caller leaves meanwhile
                budget.reviews -= 1
                budget.stall_reviewed &= trigger != "stall"
        if review.failure:
            inputs.metrics.count("advisor_gate_consult_failures_total", review.failure_label)
        else:
            inputs.metrics.count(
                "advisor_gate_reviews_total", verdict[1].lower() if verdict else "unparseable", trigger
            )
        return review, verdict

    def _redo(self, inputs: RoutingInput, answer: BufferedReply, advice: str) -> Decision:
        inputs.metrics.count("advisor_gate_discarded_turns_total")
        inputs.metrics.count("advisor_gate_discarded_tokens_total", "input", amount=answer.usage.prompt_tokens)
        inputs.metrics.count("advisor_gate_discarded_tokens_total", "output", amount=answer.usage.completion_tokens)
        # The discarded answer's tool calls never ran, so they cannot stay in the history.
        discarded = Message("assistant", [Text(answer.text or "(a turn with no text)")])
        feedback = Message("user", [Text(self.redo_feedback_prefix + advice)])
        request = with_messages(inputs.request, [*inputs.request.messages, discarded, feedback])
        return Decision(self.answer_targets, "redone on the advisor's advice", request)

    def _is_spent(self, budget: ReviewBudget) -> bool:
        return budget.reviews >= self.max_reviews or budget.failures >= MAX_FAILED_REVIEWS

    def _trigger(self, request: Request, answer: BufferedReply, budget: ReviewBudget, pattern: Any) -> str | None:
        """Names the rule under which this answer is reviewed, or returns None."""
        if pattern is not None:
            triggered = pattern.search(answer.text.encode())
        else:
            results = sum(1 for _ in newest_first(request, ToolResult))
            triggered = results >= self.gate_min_tool_results and ToolCall not in map(type, answer.message.parts)
        if triggered:
            return self.gate_trigger
        turns = sum(message.role == "assistant" for message in request.messages)
        return "stall" if 0 < self.gate_stall_turns <= turns and not budget.stall_reviewed else None

    def _review_request(self, request: Request, answer: BufferedReply) -> Request:
        limit = self.transcript_max_chars
        transcript = render(
            list(map(entry, request.messages)), [entry(answer.message)], limit, opening_limit=limit // 4
        )
        messages = [
            Message("system", [Text(self.reviewer_system_prompt or REVIEWER)]),
            Message("user", [Text(transcript)]),
        ]
        sampling = Sampling(temperature=self.advisor_temperature)
        return Request(request.model, messages, max_tokens=self.advisor_max_tokens, sampling=sampling)
