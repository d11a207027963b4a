"""A reply's decoded text, sorted into reasoning, answer and tool calls as it arrives."""

from collections.abc import Callable

from minicpm_runtime.conversation import Message, Reasoning, Text, ToolCall
from minicpm_runtime.events import Event, ReasoningDelta, TextDelta, TokenLogprob, ToolCallDelta, ToolCallStart
from minicpm_runtime.worker.chat.reply_rules import ReplyRules
from minicpm_runtime.worker.chat.scanner import NewlineTrimmer, Scanner


class Reply:
    def __init__(
        self, emit: Callable[[Event], None], rules: ReplyRules, stop: list[str], opener: str | None, trim_start: bool
    ) -> None:
        """`opener` is text that starts a call, where no control token does."""
        self._emit = emit
        self._rules = rules
        self._opener = opener
        self._scanner = Scanner([*stop, opener or ""])
        self._reasoning_trimmer = NewlineTrimmer(leading=True, trailing=True)
        self._text_trimmer = NewlineTrimmer(leading=trim_start, trailing=bool(rules.toolbox.callable))
        self._reasoning: list[str] = []
        self._text: list[str] = []
        self._open_call: list[str] = []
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
        return any(piece.strip() for piece in self._open_call)

    def add_reasoning(self, piece: str) -> None:
        if piece := self._reasoning_trimmer.feed(piece):
            self._reasoning.append(piece)
            self._emit(ReasoningDelta(piece))

    def add_text(self, piece: str, opens_call: Callable[[str], bool]) -> None:
        """`opens_call` is offered everything from an opener on, and says whether it has taken that as a call."""
        while piece:
            self.has_text = True
            safe, found, piece = self._scanner.feed(piece)
            self._show(self._text_trimmer.feed(safe))
            if found is None:
                return
            if found != self._opener:
                self.stop_string = found
                return
            if opens_call(found + piece):
                return
            self._show(self._text_trimmer.feed(found))

    def begin_calls(self) -> None:
        self._show(self._text_trimmer.feed(self._scanner.flush()))
        self._text_trimmer.flush()
        self.logprobs = []

    def add_call_text(self, piece: str, is_complete: bool) -> None:
        """A call is held until it is complete, so that one which is cut short is never delivered."""
        self._open_call.append(piece)
        if not is_complete:
            return
        text, self._open_call = "".join(self._open_call), []
        for call in self._rules.read_calls(text):
            self.calls.append(call)
            self._emit(ToolCallStart(call.id, call.name, call.namespace, call.freeform))
            self._emit(ToolCallDelta(call.arguments))

    def close(self) -> None:
        self._show(self._text_trimmer.feed(self._scanner.flush()) + self._text_trimmer.flush())

    def _show(self, text: str) -> None:
        if not text:
            return
        self._text.append(text)
        if self.logprobs:
            self._emit(TextDelta(text, self.logprobs))
            self.logprobs = []
        else:
            self._emit(TextDelta(text))
