"""Repairs a Chat reply that is passed through, where it departs from the protocol in a way that breaks clients."""

import re
from collections import deque

import msgspec

from minicpm_runtime.core.conversation import JsonObject
from minicpm_runtime.protocols import sse

DONE = b"data: [DONE]"
FINISH_REASON = re.compile(rb'"finish_reason": ?"')


class ChatRepair:
    """Follows a reader, which says what call each piece of a call belongs to. Sound frames keep their bytes."""

    def __init__(self) -> None:
        self.pieces: deque[tuple[int, str]] = deque()  # the position and id of the call, for each piece not yet seen
        self._has_arguments: dict[int, bool] = {}  # by the position of each call so far
        self._envelope: JsonObject | None = None
        self._finished = False

    def whole(self, body: bytes) -> bytes:
        reply = msgspec.json.decode(body)
        return msgspec.json.encode(reply) if self._repair(reply, "message") else body

    def frames(self, frames: bytes, ended: bool) -> bytes:
        """Repairs the next frames of a stream. Once it has `ended`, they close with a finish reason and [DONE]."""
        if self._envelope and not (self.pieces or self._has_arguments or ended or FINISH_REASON.search(frames)):
            return frames
        before, done, after = (b"\n" + frames).partition(b"\n" + DONE)
        repaired = b"\n\n".join(map(self._frame, (before + done[:1])[1:].split(b"\n\n")))
        if ended and not self._finished and self._envelope:
            last = self._envelope | {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}
            self._repair(last, "delta")
            repaired += sse.data_frame(last)
        if done:
            return repaired + DONE + after
        return repaired + DONE + b"\n\n" if ended and b"data:[DONE]" not in frames else repaired

    def _frame(self, frame: bytes) -> bytes:
        try:
            chunk = msgspec.json.decode(sse.payloads(frame + b"\n")[0])
        except ValueError:  # a comment
            return frame
        return sse.data_frame(chunk).rstrip() if self._repair(chunk, "delta") else frame

    def _repair(self, chunk: JsonObject, field: str) -> bool:
        """Repairs the first choice in place, and says whether that changed it."""
        choices = [choice for choice in chunk.get("choices") or () if not choice.get("index")]
        before = msgspec.json.encode(choices)
        for choice in choices:
            delta = choice.get(field) or {}
            if self._envelope is None:
                self._envelope = {name: chunk[name] for name in ("id", "object", "created", "model") if name in chunk}
                delta["role"] = delta.get("role") or "assistant"
            for piece in delta.get("tool_calls") or ():
                self._repair_call(piece, streamed=field == "delta")
            if choice.get("finish_reason") or field == "message":
                self._finish(choice, delta)
            if delta:
                choice[field] = delta
        return msgspec.json.encode(choices) != before

    def _repair_call(self, piece: JsonObject, streamed: bool) -> None:
        if not self.pieces:
            return
        position, call_id = self.pieces.popleft()
        if position not in self._has_arguments:
            piece["id"] = piece.get("id") or call_id
            piece["type"] = piece.get("type") or ("custom" if piece.get("custom") else "function")
            self._has_arguments[position] = bool(piece.get("custom"))
        function = piece.get("function") or {}
        if isinstance(function.get("arguments"), dict):
            function["arguments"] = msgspec.json.encode(function["arguments"]).decode()
        if streamed:
            piece["index"] = position
        else:
            function["arguments"] = function.get("arguments") or "{}"
        self._has_arguments[position] |= bool(function.get("arguments"))

    def _finish(self, choice: JsonObject, delta: JsonObject) -> None:
        if choice.get("finish_reason") in ("stop", None):
            choice["finish_reason"] = "tool_calls" if self._has_arguments else "stop"
        for position, has_arguments in self._has_arguments.items():
            if not has_arguments and not self._finished:
                empty = {"index": position, "function": {"arguments": "{}"}}
                delta["tool_calls"] = [*(delta.get("tool_calls") or ()), empty]
        self._finished = True
