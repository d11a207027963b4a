"""A reply's decoded text, sorted into reasoning, answer and tool calls as it arrives."""

from collections.abc import Callable

from msgspec.structs import replace

from minicpm_runtime.core.conversation import Message, Reasoning, Text, ToolCall
from minicpm_runtime.core.errors import InvalidOutputError
from minicpm_runtime.core.events import Event, ReasoningDelta, TextDelta, TokenLogprob, ToolCallDelta, ToolCallStart
from minicpm_runtime.worker.chat.reply_rules import ReplyRules
from minicpm_runtime.worker.chat.scanner import NewlineTrimmer, Scanner


class Reply:
    def __init__(
        self,
        emit: Callable[[Event], None],
        rules: ReplyRules,
        stop: list[str],
        trim_start: bool,
        opener: str | None,
        opens_call: Callable[[str], bool],
    ) -> None:
        """`opener` is text that starts a call, where no control token does.

        `opens_call` is offered everything from an opener on, and says whether it has taken that as a call.
        """
        self._emit = emit
        self._rules = rules
        self._opener = opener
        self._opens_call = opens_call
        self._scanner = Scanner([*stop, opener or ""])
        self._reasoning_trimmer = NewlineTrimmer(leading=True, trailing=True)
        self._text_trimmer = NewlineTrimmer(leading=trim_start, trailing=bool(rules.toolbox.callable))
        self._reasoning: list[str] = []
        self._text: list[str] = []
        self.open_call = ""
        self._begun: list[ToolCall] = []  # of the open call's text, as far as the caller has seen them
        self._next_look = 0
        self.has_text = False  # shown or held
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
        return bool(self.open_call.strip())

    def add_reasoning(self, piece: str) -> None:
        if piece := self._reasoning_trimmer.feed(piece):
            self._reasoning.append(piece)
            self._emit(ReasoningDelta(piece))

    def add_text(self, piece: str) -> None:
        while piece:
            self.has_text = True
            safe, found, piece = self._scanner.feed(piece)
            self._show(self._text_trimmer.feed(safe))
            if found is None:
                return
            if found != self._opener:
                self.stop_string = found
                return
            if self._opens_call(found + piece):
                return
            self._show(self._text_trimmer.feed(found))

    def begin_calls(self) -> None:
        self._show(self._text_trimmer.feed(self._scanner.flush()))
        self._text_trimmer.flush()
        self.logprobs = []

    def add_call_text(self, piece: str, is_complete: bool) -> None:
        """Unless its tool is eager, a call is held until it is complete: one that is cut short is never delivered."""
        self.open_call += piece
        if is_complete:
            self._show_calls(self._rules.read_calls(self.open_call))
            self.calls += self._begun
            self.open_call, self._begun, self._next_look = "", [], 0
        elif self._rules.streams_calls and len(self.open_call) >= self._next_look:
            self._next_look = len(self.open_call) * 101 // 100  # each look reads it all
            self._show_calls(self._rules.begun_calls(self.open_call))

    def close(self) -> None:
        self._show(self._text_trimmer.feed(self._scanner.flush()) + self._text_trimmer.flush())

    def _show_calls(self, calls: list[ToolCall]) -> None:
        for index, call in enumerate(calls):
            if index == len(self._begun):
                self._begun.append(replace(call, arguments=""))
                self._emit(ToolCallStart(call.id, call.name, call.namespace, call.freeform))
            shown = self._begun[index]
            if not call.arguments.startswith(shown.arguments):
                raise InvalidOutputError(f"The model's call to {call.name!r} can be read in two ways. Try again.")
            if more := call.arguments[len(shown.arguments) :]:
                shown.arguments = call.arguments
                self._emit(ToolCallDelta(more))

    def _show(self, text: str) -> None:
        if not text:
            return
        self._text.append(text)
        if self.logprobs:
            self._emit(TextDelta(text, self.logprobs))
            self.logprobs = []
        else:
            self._emit(TextDelta(text))
