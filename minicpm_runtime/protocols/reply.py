"""Collects a stream of events into a whole reply."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from minicpm_runtime.core.conversation import Reasoning, Text, ToolCall
from minicpm_runtime.core.events import (
    Choice,
    Event,
    Failed,
    Finished,
    PromptLogprobs,
    ReasoningDelta,
    ReasoningSignature,
    TextDelta,
    TokenLogprob,
    ToolCallDelta,
    ToolCallStart,
)

ReplyPart = Reasoning | Text | ToolCall
CUT_SHORT = Failed.of_upstream("The reply stopped before its end")


class Reply(Struct):
    parts: list[ReplyPart]
    end: Finished | Failed
    logprobs: list[TokenLogprob] = []
    prompt_logprobs: list[TokenLogprob] = []
    choices: dict[int, list[Event]] = {}  # in place of the parts, if several replies were asked for

    @property
    def text(self) -> str:
        return "".join([part.text for part in self.parts if isinstance(part, Text)])

    @property
    def reasoning(self) -> str:
        return "".join([part.text for part in self.parts if isinstance(part, Reasoning)])

    @property
    def calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]

    @property
    def finished(self) -> Finished:
        assert isinstance(self.end, Finished)
        return self.end


def part_opened_by(event: Event, current: ReplyPart | None) -> ReplyPart | None:
    """Returns the new, empty part that an event begins, or None if it continues the current one."""
    if isinstance(event, TextDelta):
        return None if isinstance(current, Text) and event.phase in (None, current.phase) else Text("", event.phase)
    if isinstance(event, ReasoningDelta | ReasoningSignature):
        return None if isinstance(current, Reasoning) and current.signature is None else Reasoning("")
    if isinstance(event, ToolCallStart):
        return ToolCall(event.id, event.name, "", event.namespace, event.freeform)
    return None


def filled(part: ReplyPart, pieces: list[str]) -> ReplyPart:
    """Returns the part with these pieces as its text or arguments."""
    content = "".join(pieces)
    return replace(part, arguments=content) if isinstance(part, ToolCall) else replace(part, text=content)


def collect(events: Iterable[Event]) -> Reply:
    reply = Reply([], CUT_SHORT)
    current: ReplyPart | None = None
    pieces: list[list[str]] = []
    for event in events:
        if opened := part_opened_by(event, current):
            current = opened
            reply.parts.append(opened)
            pieces.append([])
        if isinstance(event, TextDelta):
            pieces[-1].append(event.text)
            reply.logprobs += event.logprobs or ()
        elif isinstance(event, Finished | Failed):
            reply.end = event
        elif isinstance(event, ReasoningDelta):
            pieces[-1].append(event.text)
        elif isinstance(event, ToolCallDelta):
            pieces[-1].append(event.arguments)
        elif isinstance(event, ReasoningSignature) and isinstance(current, Reasoning):
            reply.parts[-1] = current = replace(current, signature=event.signature)
        elif isinstance(event, PromptLogprobs):
            reply.prompt_logprobs = event.logprobs
        elif isinstance(event, Choice):
            reply.choices.setdefault(event.index, []).extend(event.events)
    reply.parts = list(map(filled, reply.parts, pieces))
    return reply
