"""A Chat upstream's reply to events."""

import re
from io import BytesIO
from typing import Any

import msgspec
from msgspec import Struct, field

from minicpm_runtime.core.conversation import JsonObject, Request
from minicpm_runtime.core.events import FinishReason, ReasoningDelta, TextDelta, Timings, Usage
from minicpm_runtime.protocols import logprobs
from minicpm_runtime.protocols.failures import read_error
from minicpm_runtime.protocols.reader import Reader
from minicpm_runtime.protocols.tools import is_json_object
from minicpm_runtime.protocols.usage import ChatUsage

REASONS: dict[str, FinishReason] = {"length": "max_tokens", "content_filter": "refusal"}
EXACT_REASONS: dict[str | None, FinishReason] = {"context": "context", "repetition": "repetition"}


class Invocation(Struct):
    name: str | None = None
    arguments: str | JsonObject | None = None
    input: str | None = None


class CallPiece(Struct):
    index: int | None = None
    id: str | None = None
    function: Invocation | None = None
    custom: Invocation | None = None


class ContentPart(Struct):
    text: str = ""


class Delta(Struct, gc=False):
    content: str | list[ContentPart] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: list[CallPiece] | None = None


class Logprobs(Struct):
    content: list[logprobs.WireLogprob] | None = None


class Choice(Struct, gc=False):
    index: int | None = None
    delta: Delta | None = None
    logprobs: Logprobs | None = None
    finish_reason: str | None = None
    message: Delta | None = None
    native_finish_reason: str | None = None
    stop_reason: str | int | None = None  # the stop string or token


class Chunk(Struct, gc=False):
    choices: tuple[Choice, ...] | None = None
    usage: ChatUsage | None = None
    error: Any = None
    runtime_timings: Timings | None = None


class Call(Struct):
    id: str
    upstream_id: str | None
    name: str = ""
    freeform: bool = False
    pieces: list[str] = field(default_factory=list)


CHUNK = msgspec.json.Decoder(Chunk)
# Text that is whole by itself: joining frames must not mend a character that is cut between two.
WHOLE_TEXT = rb"""(?![\x80-\xbf]) [^"\\\n]* (?: \\(?:[^u\n] | u(?![dD][89a-fA-F])[0-9a-fA-F]{4}) [^"\\\n]* ){0,20}"""
# Frames of one choice that differ only in their text. No other object, such as a call or logprobs, fits the pattern.
TEXT_RUN = re.compile(
    rb"""(?P<head>data:[ ]?\{ [^\n{}]* \[\{ [^\n{}]* "delta":\{"(?:content|reasoning_content|reasoning)":") TEXT
         (?P<tail>"\} [^\n{]* \n\n)
         (?: (?P=head) TEXT (?P=tail) )+""".replace(b"TEXT", WHOLE_TEXT),
    re.VERBOSE,
)


class ChatReader(Reader):
    """Chat lets calls interleave with each other and with text, so what follows an unfinished call waits for it."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._reason: FinishReason | None = None
        self._stop_string: str | None = None
        self._usage = Usage()
        self._timings: Timings | None = None
        self._calls: dict[int | None, Call] = {}
        self._open: Call | None = None
        self._waiting: list[Call | TextDelta | ReasoningDelta] = []

    def _read_whole(self, body: bytes) -> None:
        chunk = CHUNK.decode(body)
        if not chunk.error and not (chunk.choices and chunk.choices[0].message):
            raise ValueError("it holds no message")
        self._read_chunk(chunk)
        if self.end is None:
            self._complete()

    def _condensed(self, frames: bytes) -> bytes:
        second = frames.find(b"\n\n") + 2  # a reply's first frame is unlike the rest
        if not (run := TEXT_RUN.match(frames, second)):
            return frames
        text = slice(len(run["head"]), 1 - len(run["tail"]))  # of a frame's line; a blank line has none
        texts = [line[text] for line in BytesIO(run[0])]
        return b"".join([frames[:second], run["head"], *texts, run["tail"], frames[run.end() :]])

    def _read_payloads(self, payloads: bytes) -> None:
        texts: list[str] = []  # nearly every chunk is text alone, and a run of them is read without a call
        for chunk in CHUNK.decode_lines(payloads):
            if (choices := chunk.choices) and len(choices) == 1 and not (chunk.usage or chunk.error or self._open):
                choice = choices[0]
                if (delta := choice.delta) and not (choice.index or choice.logprobs or choice.finish_reason):
                    more = delta.tool_calls or delta.reasoning_content or delta.reasoning or delta.refusal
                    if type(text := delta.content) is str and not more:
                        texts.append(text)
                        continue
            self._add(TextDelta, "".join(texts))
            texts.clear()
            self._read_chunk(chunk)
            if self.end:
                return
        self._add(TextDelta, "".join(texts))

    def _read_end(self, announced: bool) -> None:
        if announced or self._reason:
            self._complete()
        else:
            super()._read_end(announced)

    def _read_chunk(self, chunk: Chunk) -> None:
        if chunk.error:
            self.end = read_error(chunk.error)
            return
        for choice in chunk.choices or ():
            if choice.index:
                continue
            if delta := choice.delta or choice.message:
                self._read_delta(delta, choice)
            if choice.finish_reason == "error":
                self.end = read_error(None)
            elif choice.finish_reason:
                self._stop_string = choice.stop_reason if isinstance(choice.stop_reason, str) else None
                exact = "stop_string" if self._stop_string else EXACT_REASONS.get(choice.native_finish_reason)
                self._reason = self._reason or exact or REASONS.get(choice.finish_reason, "stop")
        if chunk.usage:
            self._usage, self._timings = chunk.usage.neutral(), chunk.runtime_timings

    def _read_delta(self, delta: Delta, choice: Choice) -> None:
        if reasoning := delta.reasoning_content or delta.reasoning:
            if self._open:
                self._waiting.append(ReasoningDelta(reasoning))
            else:
                self._add(ReasoningDelta, reasoning)
        if delta.refusal:
            self._reason = "refusal"
        if text := delta.content or delta.refusal:
            text = text if isinstance(text, str) else "".join([part.text for part in text])
            scores = (
                logprobs.from_wire(choice.logprobs.content) if choice.logprobs and choice.logprobs.content else None
            )
            if self._open:
                self._waiting.append(TextDelta(text, scores))
            elif scores:
                self._emit(TextDelta(text, scores))
            else:
                self._add(TextDelta, text)
        for position, piece in enumerate(delta.tool_calls or ()):
            self._read_call(position if piece.index is None or choice.message else piece.index, piece)

    def _read_call(self, index: int, piece: CallPiece) -> None:
        invocation = piece.function or piece.custom or Invocation()
        call = self._calls.get(index)
        # Some upstreams give every call index 0, and only a new id with a name marks the next one.
        is_new = call is None or bool(piece.id and invocation.name and piece.id != call.upstream_id)
        if call is None or is_new:
            call = self._calls[index] = Call(self._ids.claim(piece.id or ""), piece.id, freeform=bool(piece.custom))
            self._called = True
            self._waiting.append(call)
        call.name = call.name or invocation.name or ""
        arguments = invocation.input or invocation.arguments or ""
        call.pieces.append(arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode())
        if call is self._open:
            self._add_arguments(call.pieces[-1])
        elif call.name and (self._open is None or (is_new and is_json_object("".join(self._open.pieces)))):
            self._release(until_call=True)

    def _release(self, until_call: bool) -> None:
        released = 0
        for item in self._waiting:
            released += 1
            if not isinstance(item, Call):
                self._end_call()
                self._emit(item)
                continue
            self._open = item
            self._start_call(item.id, item.name, freeform=item.freeform)
            self._add_arguments("".join(item.pieces))
            if until_call:
                break
        del self._waiting[:released]

    def _complete(self) -> None:
        self._release(until_call=False)
        self._finish(self._reason or "stop", self._usage, self._stop_string).timings = self._timings
