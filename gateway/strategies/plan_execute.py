"""`plan_execute`: the capable model plans, and the efficient one takes over after the first change."""

from typing import ClassVar

from minicpm_runtime.core.conversation import Message, Part, Reasoning, Request, Text, ToolCall
from minicpm_runtime.gateway.session import SessionCache
from minicpm_runtime.gateway.settings import Prose
from minicpm_runtime.gateway.strategies.base import Decision, Route, RoutingInput, Strategy
from minicpm_runtime.gateway.strategies.history import newest_first, with_messages, with_note, with_system_prompt
from minicpm_runtime.gateway.strategies.prompts import PLANNING
from minicpm_runtime.gateway.strategies.stage import TierSettings
from minicpm_runtime.gateway.strategies.tool_kinds import kind_of


class PlanExecuteRoute(TierSettings, Route):
    algorithm: ClassVar[str] = "plan_execute"

    planning_prompt: Prose | None = None
    handoff_prompt: Prose | None = None
    planner_reasoning_as_text: bool = False

    def strategy(self) -> Strategy:
        executing = SessionCache[bool]()

        def decide(inputs: RoutingInput) -> Decision:
            key, request = inputs.session.key, inputs.request
            if executing.get(key, inputs.now):
                decision = Decision((self.efficient_target,), "executing", request)
            elif any(kind_of(call) == "mutate" for call in newest_first(request, ToolCall)):
                executing.put(key, True, inputs.now)
                decision = Decision((self.efficient_target,), "handoff after the first change", self._handoff(request))
            else:
                planning = with_system_prompt(request, self.planning_prompt or PLANNING)
                decision = Decision((self.capable_target,), "planning", planning)
            if inputs.session.final:
                executing.discard(key)
            return decision

        return decide

    def _handoff(self, request: Request) -> Request:
        if self.planner_reasoning_as_text:
            messages = (Message(message.role, _reasoning_as_text(message.parts)) for message in request.messages)
            request = with_messages(request, [message for message in messages if message.parts])
        return with_note(request, self.handoff_prompt)


def _reasoning_as_text(parts: list[Part]) -> list[Part]:
    readable = (part for part in parts if type(part) is not Reasoning or part.text)
    return [Text(part.text) if type(part) is Reasoning else part for part in readable]
