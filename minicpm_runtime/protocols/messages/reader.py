"""Reads a Messages upstream's reply into events."""

import re
from typing import Any

import msgspec
from msgspec import Struct

from minicpm_runtime.core.conversation import Request
from minicpm_runtime.core.errors import InvalidOutputError
from minicpm_runtime.core.events import Failed, FinishReason, ReasoningDelta, ReasoningSignature, TextDelta, Usage
from minicpm_runtime.protocols import signatures
from minicpm_runtime.protocols.failures import read_error
from minicpm_runtime.protocols.messages.body import Block
from minicpm_runtime.protocols.reader import ReplyReader

REASONS: dict[str | None, FinishReason] = {
    "max_tokens": "max_tokens",
    "stop_sequence": "stop_string",
    "refusal": "refusal",
    "model_context_window_exceeded": "context",
    "pause_turn": "paused",
    "server_timeout": "paused",
}
BROKE_SCHEMA = Failed.from_error(InvalidOutputError("The model's reply was withheld: it does not fit its schema."))
ENDS_TURN = re.compile(rb'("stop_reason": ?)"end_turn"')


class OutputDetails(Struct):
    thinking_tokens: int | None = None


class WireUsage(Struct, omit_defaults=True):
    input_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    output_tokens: int | None = None
    output_tokens_details: OutputDetails | None = None


class WholeMessage(Struct):
    content: list[Block] | None = None
    stop_reason: str | None = None
    stop_sequence: str | None = None
    usage: WireUsage | None = None
    error: Any = None


class Delta(Struct):
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    signature: str | None = None
    stop_reason: str | None = None
    stop_sequence: str | None = None


class Frame(Struct):
    type: str = "error"
    delta: Delta | None = None
    content_block: Block | None = None
    message: WholeMessage | str | None = None
    usage: WireUsage | None = None
    error: Any = None


MESSAGE = msgspec.json.Decoder(WholeMessage)
FRAME = msgspec.json.Decoder(Frame)


class MessagesReader(ReplyReader):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._usage = WireUsage()
        self._stop = Delta()
        self._signature = ""

    def _read_whole(self, body: bytes) -> None:
        message = MESSAGE.decode(body)
        if message.error:
            self.end = read_error(message.error)
            return
        if message.content is None:
            raise ValueError("it holds no content")
        for block in message.content:
            self._start_block(block)
            self._end_block()
        self._stop = Delta(stop_reason=message.stop_reason, stop_sequence=message.stop_sequence)
        self._update_usage(message.usage)
        self._complete()

    def _read_payloads(self, payloads: bytes) -> None:
        for frame in FRAME.decode_lines(payloads):
            kind, delta = frame.type, frame.delta
            if kind == "content_block_delta" and delta:
                if delta.text:
                    self._add(TextDelta, delta.text)
                elif delta.thinking:
                    self._add(ReasoningDelta, delta.thinking)
                else:
                    self._add_arguments(delta.partial_json)
                    self._signature += delta.signature or ""
            elif kind == "content_block_start" and frame.content_block:
                self._start_block(frame.content_block)
            elif kind == "content_block_stop":
                self._end_block()
            elif kind == "message_start" and isinstance(frame.message, WholeMessage):
                self._update_usage(frame.message.usage)
            elif kind == "message_delta" and delta:
                self._stop = delta
                self._update_usage(frame.usage)
                if delta.stop_reason == "schema_enforcement_failed":  # before this frame can be relayed
                    self._complete()
                    return
            elif kind == "message_stop":
                self._complete()
                return
            elif kind == "error":
                self.end = read_error(frame.error or frame.message)
                return

    def _start_block(self, block: Block) -> None:
        if block.type == "text":
            self._add(TextDelta, block.text)
        elif block.type == "thinking":
            self._add(ReasoningDelta, block.thinking)
            self._signature = block.signature or ""
        elif block.type == "redacted_thinking":
            self._emit(ReasoningSignature(f"{signatures.ANTHROPIC_REDACTED}{block.data}"))
        elif block.type == "tool_use":
            self._start_call(self._ids.claim(block.id or ""), block.name or "")
            self._add_arguments(msgspec.json.encode(block.input).decode() if block.input else None)
        else:
            self.saw_foreign_output = True

    def _end_block(self) -> None:
        if signature := signatures.from_wire(self._signature, signatures.ANTHROPIC):
            self._emit(ReasoningSignature(signature))
        self._signature = ""
        self._end_call()

    def _update_usage(self, usage: WireUsage | None) -> None:
        """Records the running totals of tokens. A later frame leaves out those that have not changed."""
        for name in WireUsage.__struct_fields__:
            if (value := getattr(usage, name, None)) is not None:
                setattr(self._usage, name, value)
        counts = self._usage
        cached, created = counts.cache_read_input_tokens or 0, counts.cache_creation_input_tokens or 0
        thinking = counts.output_tokens_details.thinking_tokens if counts.output_tokens_details else None
        prompt = (counts.input_tokens or 0) + cached + created
        self.usage = Usage(prompt, cached, counts.output_tokens or 0, thinking or 0, created)

    def _repaired(self, data: bytes) -> bytes:
        return ENDS_TURN.sub(rb'\1"tool_use"', data) if self._has_tool_call else data

    def _complete(self) -> None:
        if self._stop.stop_reason == "schema_enforcement_failed":
            self.end = BROKE_SCHEMA
            return
        self._finish(REASONS.get(self._stop.stop_reason, "stop"), self._stop.stop_sequence)
