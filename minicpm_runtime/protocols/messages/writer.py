"""Writes events as a Messages reply."""

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from minicpm_runtime.core.conversation import JsonObject, Reasoning, Text, ToolCall
from minicpm_runtime.core.events import (
    Event,
    Failed,
    Finished,
    FinishReason,
    ReasoningDelta,
    ReasoningSignature,
    TextDelta,
    ToolCallDelta,
    Usage,
)
from minicpm_runtime.protocols import signatures, sse
from minicpm_runtime.protocols.codec import DecodedRequest, ReplyWriter
from minicpm_runtime.protocols.failures import OVERFLOW, error_type
from minicpm_runtime.protocols.ids import ID_FIELD, RelayedIds, random_id
from minicpm_runtime.protocols.messages.encode import thinking_block, tool_use_block
from minicpm_runtime.protocols.parsing import FIELDS, NULL
from minicpm_runtime.protocols.reply import Reply, ReplyPart, part_opened_by

REASONS: dict[FinishReason, str] = {
    "stop_string": "stop_sequence",
    "tool_calls": "tool_use",
    "max_tokens": "max_tokens",
    "repetition": "max_tokens",
    "context": "model_context_window_exceeded",
    "refusal": "refusal",
    "paused": "pause_turn",
}
PING = sse.event_frame({"type": "ping"})


def anthropic_error(failure: Failed) -> JsonObject:
    message = failure.message
    if failure.code == OVERFLOW and not message.startswith("prompt is too long"):
        message = f"prompt is too long: {message}"  # clients compact when they see these words
    return {"type": "error", "error": {"type": error_type(failure.status), "message": message}}


class MessagesWriter(ReplyWriter):
    def __init__(self, decoded: DecodedRequest, ids: RelayedIds) -> None:
        super().__init__(decoded, ids)
        self._started = False
        self._index = -1
        self._part: ReplyPart | None = None
        self._frames: list[JsonObject] = []

    def _message(self, content: list[JsonObject], end: Finished | None) -> JsonObject:
        head = {"id": f"msg_{random_id()}", "type": "message", "role": "assistant", "model": self.model}
        return {**head, "content": content, **_stop(end), "usage": _usage(end.usage if end else self.prompt_usage)}

    def whole(self, reply: Reply) -> bytes:
        if self.decoded.warms_cache:
            usage = replace(reply.finished.usage, completion_tokens=0, reasoning_tokens=0)
            reply = Reply([], Finished("max_tokens", usage))
        return msgspec.json.encode(self._message([_block(part) for part in reply.parts], reply.finished))

    def write(self, events: list[Event]) -> bytes:
        if not self._started:
            self._started = True
            self._frames.append({"type": "message_start", "message": self._message([], None)})
        for event in events:
            if opened := part_opened_by(event, self._part):
                self._open(opened, event)
            if isinstance(event, TextDelta):
                self._delta({"type": "text_delta", "text": event.text})
            elif isinstance(event, ReasoningDelta):
                self._delta({"type": "thinking_delta", "thinking": event.text})
            elif isinstance(event, ReasoningSignature) and isinstance(self._part, Reasoning):
                self._part = replace(self._part, signature=event.signature)
            elif isinstance(event, ToolCallDelta):
                self._delta({"type": "input_json_delta", "partial_json": event.arguments})
            elif isinstance(event, Finished):
                self._close()
                self._frames.append({"type": "message_delta", "delta": _stop(event), "usage": _usage(event.usage)})
                self._frames.append({"type": "message_stop"})
            elif isinstance(event, Failed):
                self._frames.append(anthropic_error(event))
        frames, self._frames = self._frames, []
        return b"".join([sse.event_frame(frame) for frame in frames])

    def _open(self, part: ReplyPart, event: Event) -> None:
        self._close()
        self._part = part
        self._index += 1
        if isinstance(event, ReasoningSignature) and _is_redacted(event.signature):
            block = thinking_block(Reasoning("", event.signature))
        elif isinstance(part, Reasoning):
            block = {"type": "thinking", "thinking": "", "signature": ""}
        else:
            block = _block(part)
        self._frames.append({"type": "content_block_start", "index": self._index, "content_block": block})

    def _delta(self, delta: JsonObject) -> None:
        self._frames.append({"type": "content_block_delta", "index": self._index, "delta": delta})

    def _close(self) -> None:
        if isinstance(self._part, Reasoning) and not _is_redacted(self._part.signature):
            signature = signatures.to_wire(self._part.signature, signatures.ANTHROPIC)
            self._delta({"type": "signature_delta", "signature": signature})
        if self._part is not None:
            self._frames.append({"type": "content_block_stop", "index": self._index})

    def heartbeat(self) -> bytes:
        return PING

    def relay(self, frames: bytes) -> bytes:
        started, self._started = self._started, True
        if started:
            return frames
        return ID_FIELD.sub(lambda found: found[1] + self._ids.claim(found[2]), sse.with_model(frames, self.model), 1)

    def relay_whole(self, body: bytes) -> bytes:
        fields = FIELDS.decode(body)
        message_id = Raw(self._ids.claim(bytes(fields.get("id", NULL))))
        return msgspec.json.encode({**fields, "id": message_id, "model": self.model})


def _is_redacted(signature: str | None) -> bool:
    return signatures.issued_by(signature, signatures.ANTHROPIC_REDACTED)


def _block(part: ReplyPart) -> JsonObject:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    return tool_use_block(part) if isinstance(part, ToolCall) else thinking_block(part)


def _stop(end: Finished | None) -> JsonObject:
    return {"stop_reason": end and REASONS.get(end.reason, "end_turn"), "stop_sequence": end and end.stop_string}


def _usage(usage: Usage) -> JsonObject:
    return {
        "input_tokens": max(usage.prompt_tokens - usage.cached_tokens - usage.cache_creation_tokens, 0),
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": usage.cache_creation_tokens,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
