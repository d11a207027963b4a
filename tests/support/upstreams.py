"""Mock upstreams, written from the protocols' own documents. Nothing here uses the gateway's codecs."""

import asyncio
import json
from dataclasses import dataclass, field

from aiohttp import web

FORMATS = ("openai_chat", "openai_responses", "anthropic_messages")
PATHS = dict(zip(("/v1/chat/completions", "/v1/responses", "/v1/messages"), FORMATS, strict=True))
PROMPT_TOKENS, CACHED_TOKENS, OUTPUT_TOKENS = 30, 8, 12


@dataclass
class Thought:
    text: str
    seal: str = "sealed-by-the-cloud"


@dataclass
class Call:
    id: str
    name: str
    arguments: str


def pieces(text, size=4):
    return [text[start : start + size] for start in range(0, len(text), size)]


def sse(frames):
    """One bytes object a frame."""
    names = [f"event: {frame['type']}\n" if "type" in frame else "" for frame in frames]
    bodies = [frame if isinstance(frame, str) else json.dumps(frame, ensure_ascii=False) for frame in frames]
    return [f"{name}data: {body}\n\n".encode() for name, body in zip(names, bodies, strict=True)]


def chat_reply(parts, cut=False):
    """The whole reply, and the same as frames."""
    head = {"id": "chatcmpl-mock", "created": 1, "model": "dated-name", "future_field": "kept"}
    message, deltas, calls = {"role": "assistant", "content": None}, [{"role": "assistant", "content": ""}], []
    for part in parts:
        if isinstance(part, Call):
            function = {"name": part.name, "arguments": part.arguments}
            opening = {
                "index": len(calls),
                "id": part.id,
                "type": "function",
                "function": {**function, "arguments": ""},
            }
            rest = [{"index": len(calls), "function": {"arguments": piece}} for piece in pieces(part.arguments)]
            deltas += [{"tool_calls": [piece]} for piece in (opening, *rest)]
            calls.append({"id": part.id, "type": "function", "function": function})
            message["tool_calls"] = calls
        else:
            name, text = ("reasoning_content", part.text) if isinstance(part, Thought) else ("content", part)
            message[name] = (message.get(name) or "") + text
            deltas += [{name: piece} for piece in pieces(text)]
    reason = "length" if cut else "tool_calls" if calls else "stop"
    usage = {
        "prompt_tokens": PROMPT_TOKENS,
        "completion_tokens": OUTPUT_TOKENS,
        "total_tokens": PROMPT_TOKENS + OUTPUT_TOKENS,
        "prompt_tokens_details": {"cached_tokens": CACHED_TOKENS},
    }
    chunk = {**head, "object": "chat.completion.chunk"}
    frames = [{**chunk, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    frames += [{**chunk, "choices": [{"index": 0, "delta": {}, "finish_reason": reason}]}]
    frames += [{**chunk, "choices": [], "usage": usage}, "[DONE]"]
    choice = {"index": 0, "message": message, "finish_reason": reason}
    return {**head, "object": "chat.completion", "choices": [choice], "usage": usage}, frames


def messages_reply(parts, cut=False):
    blocks, frames = [], []
    for index, part in enumerate(parts):
        if isinstance(part, Call):
            block = {"type": "tool_use", "id": part.id, "name": part.name, "input": json.loads(part.arguments)}
            empty = {**block, "input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces(part.arguments)]
        elif isinstance(part, Thought):
            block = {"type": "thinking", "thinking": part.text, "signature": part.seal}
            empty = {"type": "thinking", "thinking": "", "signature": ""}
            deltas = [{"type": "thinking_delta", "thinking": piece} for piece in pieces(part.text)]
            deltas.append({"type": "signature_delta", "signature": part.seal})
        else:
            block, empty = {"type": "text", "text": part}, {"type": "text", "text": ""}
            deltas = [{"type": "text_delta", "text": piece} for piece in pieces(part)]
        blocks.append(block)
        frames.append({"type": "content_block_start", "index": index, "content_block": empty})
        frames += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        frames.append({"type": "content_block_stop", "index": index})
    called = any(isinstance(part, Call) for part in parts)
    stop = {"stop_reason": "max_tokens" if cut else "tool_use" if called else "end_turn", "stop_sequence": None}
    usage = {
        "input_tokens": PROMPT_TOKENS - CACHED_TOKENS,
        "cache_read_input_tokens": CACHED_TOKENS,
        "output_tokens": 1,
    }
    head = {"id": "msg_mock", "type": "message", "role": "assistant", "model": "dated-name", "future_field": "kept"}
    return {**head, "content": blocks, **stop, "usage": {**usage, "output_tokens": OUTPUT_TOKENS}}, [
        {"type": "message_start", "message": {**head, "content": [], "usage": usage}},
        {"type": "ping"},
        *frames,
        {"type": "message_delta", "delta": stop, "usage": {"output_tokens": OUTPUT_TOKENS}},
        {"type": "message_stop"},
    ]


def responses_item(part, item_id):
    """The item, its form when added, and the frames in between."""
    if isinstance(part, Call):
        item = {"type": "function_call", "id": item_id, "call_id": part.id, "name": part.name}
        frames = [{"type": "response.function_call_arguments.delta", "delta": text} for text in pieces(part.arguments)]
        frames.append({"type": "response.function_call_arguments.done", "arguments": part.arguments})
        return {**item, "arguments": part.arguments}, {**item, "arguments": ""}, frames
    if isinstance(part, Thought):
        item, where = {"type": "reasoning", "id": item_id, "summary": []}, {"summary_index": 0}
        frames = [
            {"type": "response.reasoning_summary_text.delta", "delta": text, **where} for text in pieces(part.text)
        ]
        summary = [{"type": "summary_text", "text": part.text}]
        return {**item, "summary": summary, "encrypted_content": part.seal}, item, frames
    item = {"type": "message", "id": item_id, "role": "assistant", "status": "completed"}
    content, where = {"type": "output_text", "text": part, "annotations": []}, {"content_index": 0, "logprobs": []}
    frames = [{"type": "response.content_part.added", "part": {**content, "text": ""}, "content_index": 0}]
    frames += [{"type": "response.output_text.delta", "delta": text, **where} for text in pieces(part)]
    frames.append({"type": "response.output_text.done", "text": part, **where})
    frames.append({"type": "response.content_part.done", "part": content, "content_index": 0})
    return {**item, "content": [content]}, {**item, "content": [], "status": "in_progress"}, frames


def responses_reply(parts, cut=False):
    head = {"id": "resp_mock", "object": "response", "created_at": 1, "model": "dated-name", "future_field": "kept"}
    head |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": [], "error": None}
    items, frames = [], [{"type": "response.created", "response": {**head, "output": [], "status": "in_progress"}}]
    for index, part in enumerate(parts):
        item, added, between = responses_item(part, f"item_{index}")
        items.append(item)
        frames.append({"type": "response.output_item.added", "output_index": index, "item": added})
        frames += [{**frame, "output_index": index, "item_id": item["id"]} for frame in between]
        frames.append({"type": "response.output_item.done", "output_index": index, "item": item})
    usage = {
        "input_tokens": PROMPT_TOKENS,
        "input_tokens_details": {"cached_tokens": CACHED_TOKENS, "cache_write_tokens": 0},
        "output_tokens": OUTPUT_TOKENS,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": PROMPT_TOKENS + OUTPUT_TOKENS,
    }
    whole = {**head, "output": items, "status": "incomplete" if cut else "completed", "usage": usage}
    whole["incomplete_details"] = {"reason": "max_output_tokens"} if cut else None
    frames.append({"type": f"response.{whole['status']}", "response": whole})
    return whole, [{**frame, "sequence_number": number} for number, frame in enumerate(frames)]


REPLIES = dict(zip(FORMATS, (chat_reply, responses_reply, messages_reply), strict=True))
STREAM_ERRORS = {
    "openai_chat": {"error": {"message": "the model died", "type": "server_error"}},
    "openai_responses": {"type": "error", "code": "server_error", "message": "the model died", "sequence_number": 99},
    "anthropic_messages": {"type": "error", "error": {"type": "api_error", "message": "the model died"}},
}


@dataclass
class Received:
    path: str
    headers: dict
    body: dict
    connection: int


@dataclass
class MockUpstream:
    """Each request takes the next entry of `script`, and the last entry repeats.

    An entry is a list of parts (str, Thought, Call), or an aiohttp handler such as `refusal(...)`.
    """

    script: list = field(default_factory=lambda: [["Hello there."]])
    received: list[Received] = field(default_factory=list)
    abandoned: asyncio.Event = field(default_factory=asyncio.Event)
    url: str = ""
    tls: object = None

    async def __aenter__(self):
        self._runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=self.tls).start()
        self.url = f"{'https' if self.tls else 'http'}://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *error):
        await self._runner.cleanup()

    @property
    def last(self):
        return self.received[-1].body

    async def _handle(self, request):
        body = json.loads(await request.content.read() or "{}")
        headers = {name.lower(): value for name, value in request.headers.items()}
        self.received.append(Received(request.path_qs, headers, body, request.transport.get_extra_info("peername")[1]))
        entry = self.script.pop(0) if len(self.script) > 1 else self.script[0]
        try:
            return await (entry if callable(entry) else answer(entry))(request, body)
        except asyncio.CancelledError:
            self.abandoned.set()
            raise


async def send_stream(request, frames, pause=0.0, hang=False):
    response = web.StreamResponse(headers={"content-type": "text/event-stream", "x-request-id": "upstream-id"})
    await response.prepare(request)
    for frame in frames:
        await response.write(frame)
        await asyncio.sleep(pause)
    if hang:
        await asyncio.Event().wait()
    return response


def answer(parts, cut=False, delay=0.0):
    async def handle(request, body):
        await asyncio.sleep(delay)
        whole, frames = REPLIES[PATHS[request.path]](parts, cut)
        if body.get("stream"):
            return await send_stream(request, sse(frames))
        return web.json_response(whole, headers={"x-request-id": "upstream-id", "x-private": "no", "set-cookie": "a=b"})

    return handle


def broken_off(text, ending):
    """Streams `text`, and then "error" (an error frame), "eof" or "hang"."""

    async def handle(request, body):
        protocol = PATHS[request.path]
        frames = sse(REPLIES[protocol]([text + " " * (-len(text) % 4) + "@@@@"])[1])
        frames = frames[: next(index for index, frame in enumerate(frames) if b"@@@@" in frame)]
        error = sse([STREAM_ERRORS[protocol]]) if ending == "error" else []
        return await send_stream(request, frames + error, hang=ending == "hang")

    return handle


def refusal(status, body=None, headers=None):
    async def handle(request, _):
        return web.json_response(body or {"error": {"message": "refused"}}, status=status, headers=headers)

    return handle
