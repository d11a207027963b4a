"""Finds the tool loop that a request belongs to: the turns that follow from one prompt of the user's."""

from itertools import groupby

from msgspec import Struct

from minicpm_runtime.core.conversation import Request, ToolResult
from minicpm_runtime.gateway.strategies.history import text_of


class ToolLoop(Struct, frozen=True):
    prompt: str  # the user's words that began it
    has_results: bool  # False on its first turn


def current_loop(request: Request) -> ToolLoop:
    """Returns the request's tool loop. Text beside a tool result, such as an agent's reminder, begins no new one."""
    has_results = False
    for is_reply, group in groupby(reversed(request.messages), key=lambda message: message.role == "assistant"):
        turn = [] if is_reply else [*group]
        if any(type(part) is ToolResult for message in turn for part in message.parts):
            has_results = True
        elif prompts := [message for message in turn if message.role == "user"]:
            return ToolLoop(text_of(prompts[0]), has_results)
    return ToolLoop("", has_results)
