"""Sorts a reply's text into reasoning, answer and tool call events as it arrives."""

from collections.abc import Callable

from msgspec.structs import replace

from minicpm_runtime.core.conversation import Message, Reasoning, Text, ToolCall
from minicpm_runtime.core.errors import InvalidOutputError
from minicpm_runtime.core.events import Event, ReasoningDelta, TextDelta, TokenLogprob, ToolCallDelta, ToolCallStart
from minicpm_runtime.core.stop_strings import StopStringScanner
from minicpm_runtime.worker.chat.newline_trimmer import NewlineTrimmer
from minicpm_runtime.worker.chat.output_constraints import OutputConstraints

_REPARSE_GROWTH = 1.01  # each parse reads the whole call, so a streamed call is parsed again only once it has grown


class OutputParser:
    """Emits the events of one reply, and collects its message.

    `opener` is the text that starts a tool call in a model with no control token for it. `try_begin_call` is given the
    text from an opener on, and returns whether that begins a call.
    """

    def __init__(
        self,
        emit: Callable[[Event], None],
        constraints: OutputConstraints,
        stop: list[str],
        trim_start: bool,
        opener: str | None,
        try_begin_call: Callable[[str], bool],
    ) -> None:
        self._emit = emit
        self._constraints = constraints
        self._opener = opener
        self._try_begin_call = try_begin_call
        self._scanner = StopStringScanner([*stop, opener or ""])
        self._reasoning_trimmer = NewlineTrimmer(leading=True, trailing=True)
        self._text_trimmer = NewlineTrimmer(leading=trim_start, trailing=bool(constraints.tool_set.callable))
        self._reasoning: list[str] = []
        self._text: list[str] = []
        self.pending_call_text = ""
        self._streamed_calls: list[ToolCall] = []  # what has been emitted of the pending calls
        self._next_parse_at = 0
        self.has_text = False  # emitted or held back
        self.calls: list[ToolCall] = []
        self.logprobs: list[TokenLogprob] = []  # of the text that is still held back
        self.stop_string: str | None = None

    @property
    def text(self) -> str:
        return "".join(self._text)

    @property
    def message(self) -> Message:
        return Message("assistant", [Reasoning("".join(self._reasoning)), Text(self.text), *self.calls])

    @property
    def is_inside_call(self) -> bool:
        return bool(self.pending_call_text.strip())

    def add_reasoning(self, piece: str) -> None:
        if piece := self._reasoning_trimmer.feed(piece):
            self._reasoning.append(piece)
            self._emit(ReasoningDelta(piece))

    def add_text(self, piece: str) -> None:
        """Emits answer text up to any stop string or tool call, and holds back what may be the start of one."""
        while piece:
            self.has_text = True
            safe, found, piece = self._scanner.feed(piece)
            self._emit_text(self._text_trimmer.feed(safe))
            if found is None:
                return
            if found != self._opener:
                self.stop_string = found
                return
            if self._try_begin_call(found + piece):
                return
            self._emit_text(self._text_trimmer.feed(found))

    def begin_calls(self) -> None:
        self._emit_text(self._text_trimmer.feed(self._scanner.flush()))
        self._text_trimmer.flush()
        self.logprobs = []

    def add_call_text(self, piece: str, is_complete: bool) -> None:
        """Adds text to the pending call. Unless its tool streams eagerly, a call is emitted only once complete."""
        self.pending_call_text += piece
        if is_complete:
            self._emit_calls(self._constraints.complete_calls(self.pending_call_text))
            self.calls += self._streamed_calls
            self.pending_call_text, self._streamed_calls, self._next_parse_at = "", [], 0
        elif self._constraints.streams_calls and len(self.pending_call_text) >= self._next_parse_at:
            self._next_parse_at = int(len(self.pending_call_text) * _REPARSE_GROWTH)
            self._emit_calls(self._constraints.partial_calls(self.pending_call_text))

    def close(self) -> None:
        self._emit_text(self._text_trimmer.feed(self._scanner.flush()) + self._text_trimmer.flush())

    def _emit_calls(self, calls: list[ToolCall]) -> None:
        """Emits whatever part of these calls has not been emitted yet."""
        for index, call in enumerate(calls):
            if index == len(self._streamed_calls):
                self._streamed_calls.append(replace(call, arguments=""))
                self._emit(ToolCallStart(call.id, call.name, call.namespace, call.freeform))
            streamed = self._streamed_calls[index]
            if not call.arguments.startswith(streamed.arguments):
                raise InvalidOutputError(f"The model's call to {call.name!r} can be read in two ways. Try again.")
            if more := call.arguments[len(streamed.arguments) :]:
                self._streamed_calls[index] = replace(streamed, arguments=call.arguments)
                self._emit(ToolCallDelta(more))

    def _emit_text(self, text: str) -> None:
        if not text:
            return
        self._text.append(text)
        if self.logprobs:
            self._emit(TextDelta(text, self.logprobs))
            self.logprobs = []
        else:
            self._emit(TextDelta(text))
