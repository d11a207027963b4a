"""`llm_classifier` in escalation mode: weak answers until a judge has seen it struggle often enough."""

from typing import Annotated, Literal

import msgspec

from minicpm_runtime.core.conversation import Message, Text
from minicpm_runtime.gateway.session import IDLE_SECONDS, Memory
from minicpm_runtime.gateway.settings import Positive, Table
from minicpm_runtime.gateway.strategies.base import (
    Call,
    Decision,
    Steps,
    Strategy,
    Turn,
    another_may_answer,
    preferring,
)
from minicpm_runtime.gateway.strategies.capability import WeakOrStrongRoute
from minicpm_runtime.gateway.strategies.judge import Judge, JudgeKeys, NoVerdict
from minicpm_runtime.gateway.strategies.prompts import ESCALATION
from minicpm_runtime.gateway.strategies.transcript import entry, render

_SYSTEM_CHARS, _TASK_CHARS, _TOTAL_CHARS = 1000, 4000, 18000
_SCHEMA = {
    "type": "object",
    "properties": {"escalate": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["escalate", "reason"],
    "additionalProperties": False,
}


class _Verdict(msgspec.Struct):
    escalate: bool
    reason: str = ""


_read_verdict = msgspec.json.Decoder(_Verdict).decode


class Escalation(Table):
    confirmations: Positive = 2
    recent_turn_window: Positive = 28
    window_message_chars: Annotated[int, msgspec.Meta(ge=50)] = 500

    def transcript(self, messages: list[Message]) -> str:
        """The framing of the task, then as much of the recent past as fits."""
        first_reply = next(index for index, message in enumerate(messages) if message.role == "assistant")
        framing = [entry(m, _SYSTEM_CHARS if m.role == "system" else _TASK_CHARS) for m in messages[:first_reply]]
        recent = messages[first_reply:][-self.recent_turn_window :]
        window = [entry(m, _SYSTEM_CHARS if m.role == "system" else self.window_message_chars) for m in recent]
        return render(framing, window, _TOTAL_CHARS, opening_limit=_TOTAL_CHARS * 3 // 4)


class EscalationRoute(JudgeKeys, WeakOrStrongRoute):
    escalation: Escalation
    classify_trigger: Literal["every_request"] = "every_request"
    message_hash_fallback: Literal[False] = False

    @property
    def drafting_target(self) -> str:
        return self.weak_target

    @property
    def takes_turns(self) -> bool:
        return True

    def strategy(self) -> Strategy:
        streaks = Memory[int](IDLE_SECONDS)
        return lambda turn: self._decide(turn, streaks)

    def _decide(self, turn: Turn, streaks: Memory[int]) -> Steps[Decision]:
        key, request, needed = turn.session.id, turn.request, self.escalation.confirmations
        strong_first = preferring([self.strong_target], [self.weak_target])
        streak = streaks.recall(key, turn.now) or 0
        if turn.session.final:
            streaks.forget(key)
            key = None
        if streak >= needed:
            return Decision(strong_first, "strong: the session has escalated", request)

        draft = yield Call((self.weak_target,), request, judge=False)
        if draft.failure and another_may_answer(draft.failure):
            return Decision((self.strong_target,), f"strong: weak failed with {draft.failure.status}", request)
        if draft.failure:
            return Decision((self.weak_target,), "weak: not judged", request, draft)

        transcript = Message("user", [Text(self.escalation.transcript([*request.messages, draft.message]))])
        verdict = yield from Judge(self, self.judge_targets, ESCALATION, _SCHEMA).ask(turn, [transcript], _read_verdict)
        if verdict is NoVerdict.FAILED:
            return Decision(strong_first, f"strong: {verdict.value}", request)
        if verdict is NoVerdict.UNUSABLE:
            return Decision(self.answer_targets, f"weak: {verdict.value}", request, draft)
        if key:  # the session's sub-agents may have moved it meanwhile
            streak = streaks.recall(key, turn.now) or 0
        if streak < needed:
            streak = streak + 1 if verdict.escalate else 0
        streaks.keep(key, streak, turn.now)
        if streak >= needed:
            return Decision(strong_first, f"strong: {streak} of {needed} votes to escalate", request)
        return Decision(self.answer_targets, f"weak: {streak} of {needed} votes to escalate", request, draft)
