"""Reads a Chat upstream's reply into events."""

from typing import Any

import msgspec
from msgspec import Struct, field

from minicpm_runtime.core.conversation import JsonObject, Reasoning, Request
from minicpm_runtime.core.events import Failed, FinishReason, ReasoningDelta, ReasoningSignature, TextDelta, Timings
from minicpm_runtime.protocols.chat.reasoning import ExtraContent, ReasoningDetail, ThinkingText, decode_thinking_part
from minicpm_runtime.protocols.chat.repair import ChatRepair
from minicpm_runtime.protocols.failures import read_error
from minicpm_runtime.protocols.openai_common import ChatUsage, WireLogprob, decode_logprobs
from minicpm_runtime.protocols.reader import ReplyReader
from minicpm_runtime.protocols.tools import is_json_object

REASONS: dict[str, FinishReason] = {"length": "max_tokens", "content_filter": "refusal", "model_length": "context"}
FAILURES = ("error", "insufficient_system_resource")
NATIVE_REASONS: dict[str | None, FinishReason] = {"context": "context", "repetition": "repetition", "paused": "paused"}


class FunctionDelta(Struct):
    name: str | None = None
    arguments: str | JsonObject | None = None
    input: str | None = None


class ToolCallChunk(Struct):
    index: int | None = None
    id: str | None = None
    function: FunctionDelta | None = None
    custom: FunctionDelta | None = None
    extra_content: ExtraContent | None = None


class ContentPart(Struct):
    text: str = ""
    thinking: list[ThinkingText] | str | None = None
    signature: str | None = None


class Delta(Struct):
    content: str | list[ContentPart] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[ReasoningDetail] | None = None
    refusal: str | None = None
    tool_calls: list[ToolCallChunk] | None = None


class Logprobs(Struct):
    content: list[WireLogprob] | None = None


class Choice(Struct):
    index: int | None = None
    delta: Delta | None = None
    logprobs: Logprobs | None = None
    finish_reason: str | None = None
    message: Delta | None = None
    native_finish_reason: str | None = None
    stop_reason: str | int | None = None  # the stop string or token


class Chunk(Struct):
    choices: tuple[Choice, ...] | None = None
    usage: ChatUsage | None = None
    error: Any = None
    runtime_timings: Timings | None = None


class PendingCall(Struct):
    id: str
    upstream_id: str | None
    position: int
    name: str = ""
    freeform: bool = False
    pieces: list[str] = field(default_factory=list)


CHUNK = msgspec.json.Decoder(Chunk)


class ChatReader(ReplyReader):
    """Reads Chat chunks. Calls may interleave with each other and with text, so later output waits for an open call."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._reason: FinishReason | None = None
        self._stop_string: str | None = None
        self._timings: Timings | None = None
        self._calls: dict[int | None, PendingCall] = {}
        self._open_call: PendingCall | None = None
        self._waiting: list[PendingCall | TextDelta | ReasoningDelta | ReasoningSignature] = []
        self._call_count = 0
        self._signature: str | None = None  # of the reasoning that is being read, whose last piece may hold a new one
        self._detail: tuple[str, int | None] | None = None  # the type and index of that reasoning
        self._repair = ChatRepair()
        self._streamed = False

    def _repaired(self, data: bytes) -> bytes:
        if isinstance(self.end, Failed):
            return data
        return self._repair.frames(data, self.end is not None) if self._streamed else self._repair.whole(data)

    def _read_whole(self, body: bytes) -> None:
        chunk = CHUNK.decode(body)
        if not chunk.error and not (chunk.choices and chunk.choices[0].message):
            raise ValueError("it holds no message")
        self._read_chunk(chunk)
        if self.end is None:
            self._complete()

    def _read_payloads(self, payloads: bytes) -> None:
        self._streamed = True
        for chunk in CHUNK.decode_lines(payloads):
            self._read_chunk(chunk)
            if self.end:
                return

    def _read_end(self, saw_done: bool) -> None:
        if saw_done or self._reason:
            self._complete()
        else:
            super()._read_end(saw_done)

    def _read_chunk(self, chunk: Chunk) -> None:
        if chunk.error:
            self.end = read_error(chunk.error)
            return
        for choice in chunk.choices or ():
            if choice.index:
                continue
            if delta := choice.delta or choice.message:
                self._read_delta(delta, choice)
            if choice.finish_reason in FAILURES:
                self.end = read_error(None)
            elif choice.finish_reason:
                self._stop_string = choice.stop_reason if isinstance(choice.stop_reason, str) else None
                exact = "stop_string" if self._stop_string else NATIVE_REASONS.get(choice.native_finish_reason)
                self._reason = self._reason or exact or REASONS.get(choice.finish_reason, "stop")
        if chunk.usage:
            self.usage, self._timings = chunk.usage.neutral(), chunk.runtime_timings

    def _read_delta(self, delta: Delta, choice: Choice) -> None:
        self._read_reasoning(delta)
        if delta.refusal:
            self._reason = "refusal"
        content = delta.content or delta.refusal or ""
        if text := content if isinstance(content, str) else "".join([part.text for part in content]):
            self._end_reasoning()
            logprobs = decode_logprobs(choice.logprobs.content) if choice.logprobs else None
            if self._open_call:
                self._waiting.append(TextDelta(text, logprobs))
            elif logprobs:
                self._emit(TextDelta(text, logprobs))
            else:
                self._add(TextDelta, text)
        for position, piece in enumerate(delta.tool_calls or ()):
            self._read_call(position if piece.index is None or choice.message else piece.index, piece)

    def _read_reasoning(self, delta: Delta) -> None:
        details = delta.reasoning_details or ()
        if not any(detail.text or detail.summary for detail in details):  # else the details repeat the plain text
            self._add_reasoning(delta.reasoning_content or delta.reasoning)
        for detail in details:
            if self._detail not in (None, (detail.type, detail.index)):
                self._end_reasoning()
            self._detail = detail.type, detail.index
            self._add_signed(detail.neutral(), is_last=bool(detail.signature or detail.data))
        if isinstance(delta.content, list):
            self.can_relay = False  # clients expect a string
            for part in delta.content:
                if part.thinking is not None:
                    self._add_signed(decode_thinking_part(part.thinking, part.signature), is_last=bool(part.signature))

    def _add_reasoning(self, text: str | None) -> None:
        if text and self._open_call:
            self._waiting.append(ReasoningDelta(text))
        else:
            self._add(ReasoningDelta, text)

    def _add_signed(self, piece: Reasoning, is_last: bool) -> None:
        self._add_reasoning(piece.text)
        self._signature = piece.signature
        if is_last:
            self._end_reasoning()

    def _end_reasoning(self) -> None:
        if self._signature:
            (self._waiting.append if self._open_call else self._emit)(ReasoningSignature(self._signature))
        self._signature = self._detail = None

    def _read_call(self, index: int, piece: ToolCallChunk) -> None:
        self._end_reasoning()
        if signature := piece.extra_content and piece.extra_content.signature():
            self._add_signed(Reasoning("", signature), is_last=True)
        function = piece.function or piece.custom or FunctionDelta()
        call = self._calls.get(index)
        # Some upstreams give every call index 0, and only a new id with a name marks the next one.
        is_new = call is None or bool(piece.id and function.name and piece.id != call.upstream_id)
        if call is None or is_new:
            call = self._calls[index] = PendingCall(
                self._ids.claim(piece.id or ""), piece.id, self._call_count, freeform=bool(piece.custom)
            )
            self._has_tool_call = True
            self._call_count += 1
            self._waiting.append(call)
        self._repair.pieces.append((call.position, call.id))
        call.name = call.name or function.name or ""
        arguments = function.input or function.arguments or ""
        call.pieces.append(arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode())
        if call is self._open_call:
            self._add_arguments(call.pieces[-1])
        elif call.name and (self._open_call is None or (is_new and is_json_object("".join(self._open_call.pieces)))):
            self._emit_waiting(until_call=True)

    def _emit_waiting(self, until_call: bool) -> None:
        """Emits the output that was waiting: all of it, or only as far as the next call, which is then open."""
        emitted = 0
        for item in self._waiting:
            emitted += 1
            if not isinstance(item, PendingCall):
                self._end_call()
                self._emit(item)
                continue
            self._open_call = item
            self._start_call(item.id, item.name, freeform=item.freeform)
            self._add_arguments("".join(item.pieces))
            if until_call:
                break
        del self._waiting[:emitted]

    def _complete(self) -> None:
        self._end_reasoning()
        self._emit_waiting(until_call=False)
        self._finish(self._reason or "stop", self._stop_string).timings = self._timings
