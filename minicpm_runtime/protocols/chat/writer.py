"""Writes events as a Chat reply."""

import re
import time

import msgspec

from minicpm_runtime.core.conversation import JsonObject, Reasoning, ToolCall
from minicpm_runtime.core.events import (
    Event,
    Failed,
    Finished,
    FinishReason,
    ReasoningDelta,
    ReasoningSignature,
    TextDelta,
    TokenLogprob,
    ToolCallDelta,
    ToolCallStart,
)
from minicpm_runtime.protocols import sse
from minicpm_runtime.protocols.chat.reasoning import encode_detail, encode_extra_content
from minicpm_runtime.protocols.codec import DecodedRequest, ReplyWriter
from minicpm_runtime.protocols.ids import RelayedIds, random_id
from minicpm_runtime.protocols.openai_common import encode_logprobs, openai_error
from minicpm_runtime.protocols.parsing import FIELDS
from minicpm_runtime.protocols.reply import Reply

REASONS: dict[FinishReason, str] = {
    "tool_calls": "tool_calls",
    "max_tokens": "length",
    "context": "length",
    "repetition": "length",
    "paused": "length",
    "refusal": "content_filter",
}
NO_CHOICES = re.compile(rb'"choices": ?\[\]')


class ChatWriter(ReplyWriter):
    def __init__(self, decoded: DecodedRequest, ids: RelayedIds) -> None:
        super().__init__(decoded, ids)
        self._envelope: JsonObject | None = None
        self._call_index = -1
        self._freeform = False
        self._thought: list[str] = []  # the reasoning that the next signature covers
        self._details = 0
        self._next_call_fields: JsonObject = {}

    def _new_envelope(self, kind: str) -> JsonObject:
        return {"id": f"chatcmpl-{random_id()}", "object": kind, "created": int(time.time()), "model": self.model}

    def whole(self, reply: Reply) -> bytes:
        message: JsonObject = {"role": "assistant", "content": reply.text, "refusal": None}
        if reasoning := reply.reasoning:
            message["reasoning_content"] = reasoning
        if reply.calls:
            message["content"] = message["content"] or None
        for part in reply.parts:
            if isinstance(part, ToolCall):
                message.setdefault("tool_calls", []).append(
                    self._call(part.id, part.name, part.arguments, part.freeform)
                )
            elif isinstance(part, Reasoning) and part.signature and (detail := self._detail(part)):
                message.setdefault("reasoning_details", []).append(detail)
        choice = {
            "index": 0,
            "message": message,
            "logprobs": _logprobs(reply.logprobs),
            **_finish_fields(reply.finished),
        }
        return msgspec.json.encode(
            self._new_envelope("chat.completion") | {"choices": [choice]} | _usage(reply.finished)
        )

    def write(self, events: list[Event]) -> bytes:
        frames = []
        for event in events:
            if isinstance(event, TextDelta):
                frames.append(self._chunk({"content": event.text}, _logprobs(event.logprobs)))
            elif isinstance(event, ReasoningDelta):
                self._thought.append(event.text)
                frames.append(self._chunk({"reasoning_content": event.text}))
            elif isinstance(event, ReasoningSignature):
                if detail := self._detail(Reasoning("".join(self._thought), event.signature)):
                    frames.append(self._chunk({"reasoning_details": [detail]}))
                self._thought = []
            elif isinstance(event, ToolCallStart):
                self._call_index += 1
                self._freeform = event.freeform
                frames.append(self._call_chunk(self._call(event.id, event.name, "", event.freeform)))
            elif isinstance(event, ToolCallDelta):
                kind, field = ("custom", "input") if self._freeform else ("function", "arguments")
                frames.append(self._call_chunk({kind: {field: event.arguments}}))
            elif isinstance(event, Finished):
                frames.append(self._chunk({}, end=event))
                if self.decoded.stream_usage:
                    frames.append(sse.data_frame({**(self._envelope or {}), "choices": [], **_usage(event)}))
                frames.append(b"data: [DONE]\n\n")
            elif isinstance(event, Failed):
                frames.append(sse.data_frame(openai_error(event)))
        return b"".join(frames)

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

    def _call_chunk(self, call: JsonObject) -> bytes:
        return self._chunk({"tool_calls": [{"index": self._call_index, **call}]})

    def _chunk(self, delta: JsonObject, logprobs: JsonObject | None = None, end: Finished | None = None) -> bytes:
        opening = b""
        if self._envelope is None:
            self._envelope = self._new_envelope("chat.completion.chunk")
            opening = self._chunk({"role": "assistant", "content": ""})
        choice = {"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": None}
        return opening + sse.data_frame(
            {**self._envelope, "choices": [choice | _finish_fields(end) if end else choice]}
        )

    def heartbeat(self) -> bytes:
        return b": keep-alive\n\n"

    def relay(self, frames: bytes) -> bytes:
        # We always ask for usage, but a caller who did not would trip on a chunk with no choices.
        last = -1 if self.decoded.stream_usage else frames.rfind(b'"choices"')
        if last >= 0 and NO_CHOICES.match(frames, last):
            before = frames.rfind(b"\n\n", 0, last)
            frames = frames[: before + 2 if before >= 0 else 0] + frames[frames.index(b"\n\n", last) + 2 :]
        return sse.with_model(frames, self.model)

    def relay_whole(self, body: bytes) -> bytes:
        return msgspec.json.encode({**FIELDS.decode(body), "model": self.model})


def _finish_fields(end: Finished) -> JsonObject:
    """Returns Chat's finish reason, with the exact one under OpenRouter's name and the stop string under vLLM's."""
    ending = {"finish_reason": REASONS.get(end.reason, "stop"), "native_finish_reason": end.reason}
    return ending | {"stop_reason": end.stop_string} if end.stop_string else ending


def _logprobs(logprobs: list[TokenLogprob] | None) -> JsonObject | None:
    return {"content": encode_logprobs(logprobs), "refusal": None} if logprobs else None


def _usage(end: Finished) -> JsonObject:
    usage = {
        "prompt_tokens": end.usage.prompt_tokens,
        "completion_tokens": end.usage.completion_tokens,
        "total_tokens": end.usage.prompt_tokens + end.usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": end.usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": end.usage.reasoning_tokens},
    }
    return {"usage": usage, "runtime_timings": end.timings} if end.timings else {"usage": usage}
