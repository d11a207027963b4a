"""Writes events as a Chat reply."""

import re

import msgspec

from minicpm_runtime.core.conversation import JsonObject, Reasoning, ToolCall
from minicpm_runtime.core.events import (
    Event,
    Finished,
    ReasoningDelta,
    ReasoningSignature,
    TextDelta,
    TokenLogprob,
    ToolCallDelta,
    ToolCallStart,
)
from minicpm_runtime.protocols import sse
from minicpm_runtime.protocols.chat.reasoning import encode_detail, encode_extra_content
from minicpm_runtime.protocols.choices import ChoicesWriter, finish_fields
from minicpm_runtime.protocols.codec import DecodedRequest
from minicpm_runtime.protocols.ids import RelayedIds
from minicpm_runtime.protocols.openai_common import encode_logprobs
from minicpm_runtime.protocols.parsing import FIELDS
from minicpm_runtime.protocols.reply import Reply

NO_CHOICES = re.compile(rb'"choices": ?\[\]')


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, decoded: DecodedRequest, ids: RelayedIds) -> None:
        super().__init__(decoded, ids)
        self._messages: dict[int, _MessageEncoder] = {}  # of each streamed choice that has begun

    def _whole_choice(self, index: int, reply: Reply) -> JsonObject:
        choice = {"index": index, "message": _MessageEncoder().whole(reply), "logprobs": _logprobs(reply.logprobs)}
        return choice | finish_fields(reply.finished)

    def _streamed_choices(self, index: int, event: Event) -> list[JsonObject]:
        blank: JsonObject = {"index": index, "delta": {}, "logprobs": None, "finish_reason": None}
        choices = []
        if index not in self._messages:
            self._messages[index] = _MessageEncoder()
            choices.append(blank | {"delta": {"role": "assistant", "content": ""}})
        if isinstance(event, TextDelta):
            choices.append(blank | {"delta": {"content": event.text}, "logprobs": _logprobs(event.logprobs)})
        elif isinstance(event, Finished):
            choices.append(blank | finish_fields(event))
        elif delta := self._messages[index].delta(event):
            choices.append(blank | {"delta": delta})
        return choices

    def relay(self, frames: bytes) -> bytes:
        # We always ask for usage, but a caller who did not would trip on a chunk with no choices.
        last = -1 if self.decoded.stream_usage else frames.rfind(b'"choices"')
        if last >= 0 and NO_CHOICES.match(frames, last):
            before = frames.rfind(b"\n\n", 0, last)
            frames = frames[: before + 2 if before >= 0 else 0] + frames[frames.index(b"\n\n", last) + 2 :]
        return sse.with_model(frames, self.model)

    def relay_whole(self, body: bytes) -> bytes:
        return msgspec.json.encode({**FIELDS.decode(body), "model": self.model})


class _MessageEncoder:
    """Encodes the message of one choice."""

    def __init__(self) -> None:
        self._call_index = -1
        self._freeform = False
        self._thought: list[str] = []  # the reasoning that the next signature covers
        self._details = 0
        self._next_call_fields: JsonObject = {}

    def whole(self, reply: Reply) -> JsonObject:
        message: JsonObject = {"role": "assistant", "content": reply.text, "refusal": None}
        if reasoning := reply.reasoning:
            message["reasoning_content"] = reasoning
        if reply.calls:
            message["content"] = message["content"] or None
        for part in reply.parts:
            if isinstance(part, ToolCall):
                call = self._call(part.id, part.name, part.arguments, part.freeform)
                message.setdefault("tool_calls", []).append(call)
            elif isinstance(part, Reasoning) and part.signature and (detail := self._detail(part)):
                message.setdefault("reasoning_details", []).append(detail)
        return message

    def delta(self, event: Event) -> JsonObject | None:
        """Encodes a piece of reasoning or of a call."""
        if isinstance(event, ReasoningDelta):
            self._thought.append(event.text)
            return {"reasoning_content": event.text}
        if isinstance(event, ReasoningSignature):
            detail, self._thought = self._detail(Reasoning("".join(self._thought), event.signature)), []
            return detail and {"reasoning_details": [detail]}
        if isinstance(event, ToolCallStart):
            self._call_index += 1
            self._freeform = event.freeform
            return {"tool_calls": [{"index": self._call_index, **self._call(event.id, event.name, "", event.freeform)}]}
        if isinstance(event, ToolCallDelta):
            kind, field = ("custom", "input") if self._freeform else ("function", "arguments")
            return {"tool_calls": [{"index": self._call_index, kind: {field: event.arguments}}]}
        return None

    def _detail(self, reasoning: Reasoning) -> JsonObject | None:
        """Encodes signed reasoning, or returns None if its signature is one that goes on the next call."""
        if fields := encode_extra_content(reasoning.signature):
            self._next_call_fields = fields
            return None
        self._details += 1
        return encode_detail(reasoning, self._details - 1)

    def _call(self, call_id: str, name: str, arguments: str, freeform: bool) -> JsonObject:
        kind, field = ("custom", "input") if freeform else ("function", "arguments")
        fields, self._next_call_fields = self._next_call_fields, {}
        return {"id": call_id, "type": kind, kind: {"name": name, field: arguments}, **fields}


def _logprobs(logprobs: list[TokenLogprob] | None) -> JsonObject | None:
    return {"content": encode_logprobs(logprobs), "refusal": None} if logprobs else None
