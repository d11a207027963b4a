"""`llm_classifier` in escalation mode: weak answers until a judge has seen it struggle often enough."""

from typing import Annotated, Literal

import msgspec

from minicpm_runtime.core.conversation import Message, Text
from minicpm_runtime.gateway.session import IDLE_SECONDS, SessionCache
from minicpm_runtime.gateway.settings import Positive, Table
from minicpm_runtime.gateway.strategies.base import Decision, RoutingInput, Strategy, allows_fallback, with_fallbacks
from minicpm_runtime.gateway.strategies.capability import WeakOrStrongRoute
from minicpm_runtime.gateway.strategies.effects import BufferAnswer, Effects
from minicpm_runtime.gateway.strategies.judge import Judge, JudgeFailure, JudgeSettings
from minicpm_runtime.gateway.strategies.prompts import ESCALATION
from minicpm_runtime.gateway.strategies.transcript import entry, render

_SYSTEM_CHARS = 1000  # the judge's share of each system message
_TASK_CHARS = 4000  # and of each user message before the first reply
_TOTAL_CHARS = 18000
_OPENING_CHARS = _TOTAL_CHARS * 3 // 4
_SCHEMA = {
    "type": "object",
    "properties": {"escalate": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["escalate", "reason"],
    "additionalProperties": False,
}


class EscalationVerdict(msgspec.Struct):
    escalate: bool
    reason: str = ""


_read_verdict = msgspec.json.Decoder(EscalationVerdict).decode


class EscalationSettings(Table):
    confirmations: Positive = 2
    recent_turn_window: Positive = 28
    window_message_chars: Annotated[int, msgspec.Meta(ge=50)] = 500

    def transcript(self, messages: list[Message]) -> str:
        """Renders the messages that set the task, and then as many recent ones as fit."""
        first_reply = next(index for index, message in enumerate(messages) if message.role == "assistant")
        framing = [entry(m, _SYSTEM_CHARS if m.role == "system" else _TASK_CHARS) for m in messages[:first_reply]]
        recent = messages[first_reply:][-self.recent_turn_window :]
        window = [entry(m, _SYSTEM_CHARS if m.role == "system" else self.window_message_chars) for m in recent]
        return render(framing, window, _TOTAL_CHARS, opening_limit=_OPENING_CHARS)


class EscalationRoute(JudgeSettings, WeakOrStrongRoute):
    escalation: EscalationSettings
    classify_trigger: Literal["every_request"] = "every_request"
    message_hash_fallback: Literal[False] = False

    @property
    def buffered_target(self) -> str:
        return self.weak_target

    @property
    def serialises_sessions(self) -> bool:
        return True

    def strategy(self) -> Strategy:
        streaks = SessionCache[int](IDLE_SECONDS)
        return lambda inputs: self._decide(inputs, streaks)

    def _decide(self, inputs: RoutingInput, streaks: SessionCache[int]) -> Effects[Decision]:
        key, request, needed = inputs.session.id, inputs.request, self.escalation.confirmations
        strong_first = with_fallbacks([self.strong_target], [self.weak_target])
        streak = streaks.get(key, inputs.now) or 0
        if inputs.session.final:
            streaks.discard(key)
            key = None
        if streak >= needed:
            return Decision(strong_first, "strong: the session has escalated", request)

        if not inputs.state_of(self.weak_target).healthy:
            return Decision((self.strong_target,), "strong: weak is down", request)
        answer = yield from BufferAnswer(self.weak_target, request)
        if answer.failure and allows_fallback(answer.failure):
            return Decision((self.strong_target,), f"strong: weak failed with {answer.failure.status}", request)
        if answer.failure:
            return Decision((self.weak_target,), "weak: not judged", request, answer)

        transcript = Message("user", [Text(self.escalation.transcript([*request.messages, answer.message]))])
        verdict = yield from Judge(self, self.judge_targets, ESCALATION, _SCHEMA).ask(
            inputs, [transcript], _read_verdict
        )
        if verdict is JudgeFailure.FAILED:
            return Decision(strong_first, f"strong: {verdict.value}", request)
        if verdict is JudgeFailure.UNUSABLE:
            return Decision(self.answer_targets, f"weak: {verdict.value}", request, answer)
        if key:  # the session's sub-agents may have moved it meanwhile
            streak = streaks.get(key, inputs.now) or 0
        if streak < needed:
            streak = streak + 1 if verdict.escalate else 0
        streaks.put(key, streak, inputs.now)
        if streak >= needed:
            return Decision(strong_first, f"strong: {streak} of {needed} votes to escalate", request)
        return Decision(self.answer_targets, f"weak: {streak} of {needed} votes to escalate", request, answer)
