"""The part of reading an upstream's reply into events that all protocols share."""

import re
from abc import ABC, abstractmethod
from codecs import BOM_UTF8
from collections.abc import Callable
from functools import cached_property

from msgspec.structs import replace

from minicpm_runtime.core.conversation import Request, Tool
from minicpm_runtime.core.events import (
    Event,
    Failed,
    Finished,
    FinishReason,
    TextDelta,
    ToolCallDelta,
    ToolCallStart,
    Usage,
)
from minicpm_runtime.core.stop_strings import StopStringScanner
from minicpm_runtime.protocols import sse
from minicpm_runtime.protocols.ids import CallIds
from minicpm_runtime.protocols.reply import CUT_SHORT
from minicpm_runtime.protocols.tools import flat_name, freeform_input, legal_name, upstream_name

MAX_REPLY_BYTES = 64 << 20  # of a whole reply, or of one frame of a stream
TOO_LARGE = Failed.of_upstream(f"The upstream sent over {MAX_REPLY_BYTES >> 20} MiB in one piece")
ERROR_FIELD = re.compile(rb'"error": ?["{]')


class ReplyReader(ABC):
    """Reads one upstream reply into events, joining neighbouring deltas. `end` is set once the reply is over."""

    def __init__(self, request: Request) -> None:
        self.end: Finished | Failed | None = None
        self.usage = Usage()  # as far as the upstream has reported it
        self.saw_foreign_output = False  # output that has no neutral form, such as a hosted tool's call
        self.can_relay = True  # whether the upstream's own bytes suit a caller, judged by what has been read so far
        self._request = request
        self._frames = sse.FrameBuffer()
        self._last_read = b""
        self._events: list[Event] = []
        self._pieces: list[str] = []
        self._piece_kind: Callable[[str], Event] = ToolCallDelta
        self._call: ToolCallStart | None = None
        self._call_has_arguments = False
        self._freeform_pieces: list[str] | None = None
        self._has_tool_call = False
        self._stop_scanner: StopStringScanner | None = None
        self._met_stop_string: str | None = None

    @abstractmethod
    def _read_whole(self, body: bytes) -> None: ...

    @abstractmethod
    def _read_payloads(self, payloads: bytes) -> None: ...

    def _read_end(self, saw_done: bool) -> None:
        """Ends a stream that closed, or sent [DONE], without the protocol's final event."""
        self.end = CUT_SHORT

    def cut_at(self, stop: list[str]) -> None:
        """Applies stop strings that the upstream was not given. The rest of the reply is still read, for its usage."""
        if stop:
            self._stop_scanner, self.can_relay = StopStringScanner(stop), False

    def whole(self, body: bytes) -> list[Event]:
        """Reads a reply that was not streamed."""
        self._last_read = body
        return self._read(self._read_whole, body)

    def feed(self, data: bytes) -> list[Event]:
        """Reads the next bytes of a stream. Empty `data` ends it, and completes a frame that lacks its blank line."""
        self._last_read = self._frames.feed(data or b"\n\n").removeprefix(BOM_UTF8)
        payloads, done = sse.payloads(self._last_read)
        events = self._read(self._read_payloads, payloads)
        if len(self._frames) > MAX_REPLY_BYTES:
            self.end = TOO_LARGE
        if self.end is None and (done or not data):
            self._read_end(saw_done=done)
            events += self._take()
        return events

    def verbatim(self) -> bytes:
        """Returns the bytes that the last events were read from, up to any error, which we write ourselves."""
        data = self._last_read
        if isinstance(self.end, Failed):
            error = ERROR_FIELD.search(data)
            data = data[: data.rfind(b"\n\n", 0, error.start()) + 1] if error else b""
            data = data and data + b"\n"
        data = self._repaired(data) if data or self.end else data
        return self._ids.rewrite(data) if self._has_tool_call else data

    def _repaired(self, data: bytes) -> bytes:
        """Makes in the upstream's bytes the repairs that reading them made in the events."""
        return data

    def _read(self, read: Callable[[bytes], None], data: bytes) -> list[Event]:
        try:
            read(data)
        except (ValueError, RecursionError) as error:
            self.end = Failed.of_upstream(f"The upstream's reply does not follow its protocol: {error}")
        return self._take()

    def _take(self) -> list[Event]:
        """Returns the events read since the last call."""
        self._merge()
        events, self._events = self._events, []
        return self._cut_at_stop_string(events, self._stop_scanner) if self._stop_scanner else events

    def _cut_at_stop_string(self, events: list[Event], scanner: StopStringScanner) -> list[Event]:
        kept: list[Event] = []
        for event in events:
            if self._met_stop_string:
                break
            if isinstance(event, TextDelta):
                text, self._met_stop_string, _ = scanner.feed(event.text)
                kept += [replace(event, text=text)] if text or event.logprobs else []
            else:
                kept += [TextDelta(held), event] if (held := scanner.flush()) else [event]
        if self.end and (held := scanner.flush()):
            kept.append(TextDelta(held))
        if isinstance(self.end, Finished) and self._met_stop_string:
            self.end = Finished("stop_string", self.end.usage, self._met_stop_string)
        return kept

    def _add(self, kind: Callable[[str], Event], piece: str | None) -> None:
        """Adds text to the pending delta of this kind."""
        if not piece:
            return
        if kind is not self._piece_kind:
            self._merge()
            self._piece_kind = kind
        self._pieces.append(piece)

    def _emit(self, event: Event) -> None:
        self._merge()
        self._events.append(event)

    def _merge(self) -> None:
        """Joins the pending pieces into one delta."""
        if self._pieces:
            self._events.append(self._piece_kind("".join(self._pieces)))
            self._pieces.clear()

    @cached_property
    def _ids(self) -> CallIds:
        return CallIds(self._request)

    @cached_property
    def _tools(self) -> dict[tuple[str | None, str], Tool]:
        """The request's tools by each namespace and name under which an upstream may have been given them."""
        tools = self._request.tools
        shortened = {(tool.namespace, legal_name(tool.name)): tool for tool in tools}
        return shortened | {(None, name): tool for tool in tools for name in (upstream_name(tool), flat_name(tool))}

    def _start_call(self, call_id: str, name: str, namespace: str | None = None, freeform: bool = False) -> None:
        """Starts a tool call, undoing any flattening of its tool. `call_id` comes from `_ids.claim`."""
        self._end_call()
        if tool := self._tools.get((namespace, name)):
            name, namespace = tool.name, tool.namespace
            if tool.freeform and not freeform:
                freeform, self._freeform_pieces = True, []
        self._call = ToolCallStart(call_id, name, namespace, freeform)
        self._has_tool_call, self._call_has_arguments = True, False
        self._emit(self._call)

    def _add_arguments(self, piece: str | None) -> None:
        if self._call is None or not piece:
            return
        self._call_has_arguments = True
        if self._freeform_pieces is None:
            self._add(ToolCallDelta, piece)
        else:
            self._freeform_pieces.append(piece)

    def _end_call(self) -> None:
        if self._freeform_pieces is not None:
            self._add(ToolCallDelta, freeform_input("".join(self._freeform_pieces)))
        elif self._call and not self._call.freeform and not self._call_has_arguments:
            self._add(ToolCallDelta, "{}")
        self._call = self._freeform_pieces = None

    def _finish(self, reason: FinishReason, stop_string: str | None = None) -> Finished:
        self._end_call()
        self.end = Finished(
            "tool_calls" if reason == "stop" and self._has_tool_call else reason, self.usage, stop_string
        )
        return self.end
