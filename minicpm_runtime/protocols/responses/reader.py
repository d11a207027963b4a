"""Reads a Responses upstream's reply into events."""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
from msgspec import Struct

from minicpm_runtime.core.conversation import JsonObject, Phase, Request
from minicpm_runtime.core.events import (
    Event,
    FinishReason,
    ReasoningDelta,
    ReasoningSignature,
    TextDelta,
    Usage,
)
from minicpm_runtime.protocols.failures import read_error
from minicpm_runtime.protocols.openai_common import ResponsesUsage, WireLogprob, decode_logprobs
from minicpm_runtime.protocols.reader import ReplyReader
from minicpm_runtime.protocols.responses.items import Item

CALLS = ("function_call", "custom_tool_call")
ARGUMENT_DELTAS = ("response.function_call_arguments.delta", "response.custom_tool_call_input.delta")
REASONING_DELTAS = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")
ENDINGS = ("response.completed", "response.incomplete", "response.failed")


class OutputItem(Item):
    def __post_init__(self) -> None:
        """Requires no field, since an item that has only just been added may lack any."""


class Incomplete(Struct):
    reason: str | None = None


class Response(Struct):
    status: str | None = None
    output: list[OutputItem] | None = None
    usage: ResponsesUsage | None = None
    incomplete_details: Incomplete | None = None
    error: Any = None


class Frame(Struct):
    type: str = "error"
    delta: str | JsonObject | None = None
    output_index: int | None = None
    summary_index: int = 0
    logprobs: list[WireLogprob] | None = None
    item: OutputItem | None = None
    response: Response | None = None
    error: Any = None
    code: Any = None
    message: Any = None


RESPONSE = msgspec.json.Decoder(Response)
FRAME = msgspec.json.Decoder(Frame)


class ResponsesReader(ReplyReader):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.cut_at(request.stop)  # Responses takes no stop strings
        self._text: Callable[[str], Event] = TextDelta
        self._phase: Phase | None = None
        self._refused = False
        self._item_had_deltas = False
        self._started: set[str | None] = set()  # some upstreams end all their items together, after the last one
        self._current: str | None = None
        self._call_index: int | None = None
        self._waiting: list[Frame] = []  # frames of later items that came before the open call was done

    def _read_whole(self, body: bytes) -> None:
        response = RESPONSE.decode(body)
        if response.output is None and not response.error:
            raise ValueError("it holds no output")
        self._complete(response)

    def _read_payloads(self, payloads: bytes) -> None:
        for frame in FRAME.decode_lines(payloads):
            self._read_frame(frame)
            if self.end:
                return

    def _read_frame(self, frame: Frame) -> None:
        kind, delta = frame.type, frame.delta
        if self._call_index is not None and frame.output_index not in (self._call_index, None):
            self._waiting.append(frame)
        elif isinstance(delta, str):
            self._read_delta(kind, delta, frame.logprobs)
        elif kind == "response.output_item.added" and frame.item:
            self._start_item(frame.item)
            self._call_index = frame.output_index if frame.item.type in CALLS else None
        elif kind == "response.output_item.done" and frame.item:
            self._end_item(frame.item)
            self._read_waiting()
        elif kind == "response.reasoning_summary_part.added" and frame.summary_index:
            self._add(ReasoningDelta, "\n\n")
        elif kind in ENDINGS and frame.response:
            while self._waiting:
                self._read_waiting()
            self._complete(frame.response)
        elif kind == "error":
            self.end = read_error(frame.error or {"code": frame.code, "message": frame.message})

    def _read_waiting(self) -> None:
        self._call_index = None
        waiting, self._waiting = self._waiting, []
        for frame in waiting:
            self._read_frame(frame)

    def _read_delta(self, kind: str, delta: str, logprobs: list[WireLogprob] | None) -> None:
        if kind == "response.output_text.delta":
            self._add_text(delta, logprobs)
        elif kind in ARGUMENT_DELTAS:
            self._add_arguments(delta)
        elif kind in REASONING_DELTAS:
            self._add(ReasoningDelta, delta)
        elif kind == "response.refusal.delta":
            self._refused = True
            self._add(self._text, delta)
        self._item_had_deltas = True

    def _add_text(self, text: str, logprobs: list[WireLogprob] | None) -> None:
        if logprobs:
            self._emit(TextDelta(text, decode_logprobs(logprobs), self._phase))
        else:
            self._add(self._text, text)

    def _start_item(self, item: Item) -> None:
        self._end_call()
        self._item_had_deltas = False
        self._current = item.call_id or item.id
        self._started.add(self._current)
        self._phase = item.known_phase()
        self._text = partial(TextDelta, phase=self._phase)
        if item.type in CALLS:
            call = item.call()
            self._start_call(self._ids.claim(call.id), call.name, call.namespace, call.freeform)
        elif item.type not in ("message", "reasoning"):
            self.saw_foreign_output = True

    def _end_item(self, item: Item) -> None:
        """Ends an item, and reads its final form if it came with no deltas."""
        key = item.call_id or item.id
        if key not in self._started and (item.type in CALLS or not self._item_had_deltas):
            self._start_item(item)
        if key != self._current:
            return
        if not self._item_had_deltas:
            self._read_item(item)
        if item.type == "reasoning" and (signature := item.signature()):
            self._emit(ReasoningSignature(signature))
        self._end_call()
        self._item_had_deltas = False

    def _read_item(self, item: Item) -> None:
        if item.type in CALLS:
            self._add_arguments(item.call().arguments)
        elif item.type == "reasoning":
            self._add(ReasoningDelta, item.reasoning().text)
        elif item.type == "message" and isinstance(item.content, list):
            for part in item.content:
                self._refused |= part.type == "refusal"
                self._add_text(part.text or part.refusal or "", part.logprobs)

    def _complete(self, response: Response) -> None:
        self.usage = response.usage.neutral() if response.usage else Usage()
        if response.error or response.status in ("failed", "cancelled"):
            self.end = read_error(response.error)
            return
        if not self._started and not self._item_had_deltas:
            for item in response.output or ():
                self._start_item(item)
                self._end_item(item)
        reason: FinishReason = "refusal" if self._refused else "stop"
        if response.status == "incomplete":
            filtered = response.incomplete_details and response.incomplete_details.reason == "content_filter"
            reason = "refusal" if filtered else "max_tokens"
        self._finish(reason)
