"""Writes events as a Responses reply."""

import time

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
    TokenLogprob,
    ToolCallDelta,
    Usage,
)
from minicpm_runtime.protocols import signatures, sse
from minicpm_runtime.protocols.codec import DecodedRequest, ReplyWriter
from minicpm_runtime.protocols.failures import OVERFLOW
from minicpm_runtime.protocols.ids import RelayedIds, random_id
from minicpm_runtime.protocols.openai_common import encode_logprobs
from minicpm_runtime.protocols.parsing import FIELDS, NULL
from minicpm_runtime.protocols.reply import Reply, ReplyPart, filled, part_opened_by
from minicpm_runtime.protocols.responses.echoed import echoed_settings, with_defaults
from minicpm_runtime.protocols.responses.items import OUR_ID_MARK, call_item, summary
from minicpm_runtime.protocols.responses.relayed import RelayedItems

INCOMPLETE: dict[FinishReason, str] = {
    "max_tokens": "max_output_tokens",
    "context": "max_output_tokens",
    "repetition": "max_output_tokens",
    "paused": "max_output_tokens",
    "refusal": "content_filter",
}
ID_PREFIXES = {Text: "msg", Reasoning: "rs", ToolCall: "fc"}
FINAL_FRAMES = ("response.completed", "response.incomplete")
TEXT = msgspec.json.Decoder(str)


class ResponsesWriter(ReplyWriter):
    """Writes one response. Its id is ours even when it is relayed, because the gateway stores the history."""

    def __init__(self, decoded: DecodedRequest, ids: RelayedIds) -> None:
        super().__init__(decoded, ids)
        self.id = f"resp_{random_id()}"
        self.final: bytes | None = None  # the finished response, for the store
        self.output: list[JsonObject | Raw] = []
        self.extra_fields: JsonObject = {}
        self._created_at = int(time.time())
        self._sequence = 0
        self._frames: list[bytes] = []
        self._part: ReplyPart | None = None
        self._item_id = ""
        self._pieces: list[str] = []
        self._logprobs: list[TokenLogprob] = []
        self._relayed = RelayedItems(ids)
        self._settings = echoed_settings(decoded.fields)

    def _identity(self) -> JsonObject:
        return {"id": self.id, "model": self.model, "previous_response_id": self.decoded.previous_id}

    def _response(self, end: Finished | Failed | None) -> JsonObject:
        response = self._identity() | {
            "object": "response",
            "created_at": self._created_at,
            "completed_at": None,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self.output if end else [],
            "usage": None,
        }
        response |= self._settings
        if isinstance(end, Failed):
            response |= {"status": "failed", "error": {"code": _error_code(end), "message": end.message}}
        elif end and end.reason in INCOMPLETE:
            response |= {"status": "incomplete", "incomplete_details": {"reason": INCOMPLETE[end.reason]}}
        elif end:
            response |= {"status": "completed", "completed_at": int(time.time())}
        if isinstance(end, Finished):
            response["usage"] = wire_usage(end.usage)
        return response | self.extra_fields

    def whole(self, reply: Reply) -> bytes:
        for part in reply.parts:
            cut = part is reply.parts[-1] and reply.finished.reason in INCOMPLETE
            self.output.append(_item(part, _new_item_id(part), reply.logprobs, "incomplete" if cut else "completed"))
        self.final = msgspec.json.encode(self._response(reply.end))
        return self.final

    def write(self, events: list[Event]) -> bytes:
        self._begin()
        for event in events:
            if opened := part_opened_by(event, self._part):
                self._close("completed")
                self._open(opened)
            if isinstance(event, TextDelta):
                self._logprobs += event.logprobs or ()
                self._delta("output_text", event.text, content_index=0, logprobs=encode_logprobs(event.logprobs or []))
            elif isinstance(event, ReasoningDelta):
                if not self._pieces:
                    self._item_frame("reasoning_summary_part.added", summary_index=0, part=_summary_part(""))
                self._delta("reasoning_summary_text", event.text, summary_index=0)
            elif isinstance(event, ReasoningSignature) and isinstance(self._part, Reasoning):
                self._part = replace(self._part, signature=event.signature)
            elif isinstance(event, ToolCallDelta) and isinstance(self._part, ToolCall):
                self._delta(_arguments_stream(self._part), event.arguments)
            elif isinstance(event, Finished):
                self._close("incomplete" if event.reason in INCOMPLETE else "completed")
                response = self._response(event)
                self.final = msgspec.json.encode(response)
                self._frame(response["status"], response=Raw(self.final))
            elif isinstance(event, Failed):
                self._frame("failed", response=self._response(event))
        return self._take()

    def heartbeat(self) -> bytes:
        if not self._begin():
            self._frame("in_progress", response=self._response(None))
        return self._take()

    def _begin(self) -> bool:
        if self._sequence:
            return False
        response = Raw(msgspec.json.encode(self._response(None)))
        self._frame("created", response=response)
        self._frame("in_progress", response=response)
        return True

    def _open(self, part: ReplyPart) -> None:
        self._part, self._item_id, self._pieces, self._logprobs = part, _new_item_id(part), [], []
        item = _item(part, self._item_id, [], "in_progress")
        if isinstance(part, Text):
            self._frame("output_item.added", output_index=len(self.output), item=item | {"content": []})
            self._item_frame("content_part.added", content_index=0, part=item["content"][0])
        else:
            self._frame("output_item.added", output_index=len(self.output), item=item)

    def _close(self, status: str) -> None:
        if self._part is None:
            return
        part = filled(self._part, self._pieces)
        item = _item(part, self._item_id, self._logprobs, status)
        if isinstance(part, Text):
            content = item["content"][0]
            self._item_frame("output_text.done", content_index=0, text=part.text, logprobs=content["logprobs"])
            self._item_frame("content_part.done", content_index=0, part=content)
        elif isinstance(part, ToolCall):
            whole = {"input": part.arguments} if part.freeform else {"name": part.name, "arguments": part.arguments}
            self._item_frame(f"{_arguments_stream(part)}.done", **whole)
        elif self._pieces:
            self._item_frame("reasoning_summary_text.done", summary_index=0, text=part.text)
            self._item_frame("reasoning_summary_part.done", summary_index=0, part=_summary_part(part.text))
        self._frame("output_item.done", output_index=len(self.output), item=item)
        self.output.append(item)

    def _delta(self, stream: str, piece: str, **fields: object) -> None:
        self._pieces.append(piece)
        self._item_frame(f"{stream}.delta", delta=piece, **fields)

    def _item_frame(self, kind: str, **fields: object) -> None:
        self._frame(kind, item_id=self._item_id, output_index=len(self.output), **fields)

    def _frame(self, kind: str, **fields: object) -> None:
        self._add_numbered({"type": f"response.{kind}", **fields})

    def _add_numbered(self, frame: JsonObject) -> None:
        frame["sequence_number"] = self._sequence
        self._sequence += 1
        self._frames.append(sse.event_frame(frame))
        if frame["type"] in (*FINAL_FRAMES, "response.failed"):
            self._frames.append(sse.DONE)

    def _take(self) -> bytes:
        frames, self._frames = self._frames, []
        return b"".join(frames)

    def relay(self, frames: bytes) -> bytes:
        """Passes on an upstream's frames, renumbered, since our heartbeats fall among them."""
        for fields in FIELDS.decode_lines(sse.payloads(frames)[0]):
            frame: JsonObject = fields
            kind = frame["type"] = TEXT.decode(fields["type"])
            if kind == "response.created" and self._sequence:
                continue
            self._relayed.fix_frame(frame)
            if kind == "response.output_item.done":
                self.output.append(frame["item"])
            elif "response" in fields:
                response = self._with_our_ids(fields["response"])
                frame["response"] = Raw(response)
                self.final = response if kind in FINAL_FRAMES else None
            if kind.isprintable():
                self._add_numbered(frame)
        return self._take()

    def relay_whole(self, body: bytes) -> bytes:
        self.final = self._with_our_ids(body)
        return self.final

    def _with_our_ids(self, response: bytes | Raw) -> bytes:
        """Gives a response our ids, and the fields that Open Responses requires but most servers leave out."""
        given = FIELDS.decode(response)
        fields = with_defaults(given, self._response(None))
        if fields["usage"]:
            fields["usage"] = with_defaults(FIELDS.decode(fields["usage"]), wire_usage(Usage()))
        output = self._relayed.output(given.get("output", NULL))
        return msgspec.json.encode({**fields, **self._identity(), "output": output})


def _new_item_id(part: ReplyPart) -> str:
    return f"{ID_PREFIXES[type(part)]}{OUR_ID_MARK}{random_id()}"


def _arguments_stream(call: ToolCall) -> str:
    return "custom_tool_call_input" if call.freeform else "function_call_arguments"


def _summary_part(text: str) -> JsonObject:
    return {"type": "summary_text", "text": text}


def _item(part: ReplyPart, item_id: str, logprobs: list[TokenLogprob], status: str) -> JsonObject:
    if isinstance(part, ToolCall):
        return {"id": item_id, **call_item(part), "status": status}
    if isinstance(part, Text):
        content = {"type": "output_text", "text": part.text, "annotations": [], "logprobs": encode_logprobs(logprobs)}
        message = {"id": item_id, "type": "message", "role": "assistant", "status": status, "content": [content]}
        return message | {"phase": part.phase} if part.phase else message
    item = {"id": item_id, "type": "reasoning", "summary": summary(part.text)}
    # Even OpenAI's own signature is wrapped: it holds the upstream's item id, which is not this one.
    return item | {"encrypted_content": signatures.OUR_MARK + part.signature} if part.signature else item


def _error_code(failure: Failed) -> str:
    if failure.code == OVERFLOW:
        return OVERFLOW
    return {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(failure.status, "server_error")


def wire_usage(usage: Usage) -> JsonObject:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {
            "cached_tokens": usage.cached_tokens,
            "cache_write_tokens": usage.cache_creation_tokens,
        },
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
