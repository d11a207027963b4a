"""A route for each data policy, over a played local model and a recording cloud."""

import asyncio
import json
import math
from dataclasses import dataclass, field

from minicpm_runtime.core.conversation import Text
from minicpm_runtime.core.events import Failed, Finished, TextDelta, TokenLogprob, ToolCallDelta, ToolCallStart, Usage
from minicpm_runtime.core.wire import Tokens
from support.gateway import CHAT, MESSAGES, RESPONSES

POLICIES = LOCAL_ONLY, ALLOWED, REDACTED = ("local_only", "cloud_allowed", "cloud_redacted")
DONE = Finished("stop", Usage(10, 0, 2))
CALLED = Finished("tool_calls", Usage(10, 0, 2))
CUT = Finished("max_tokens", Usage(10, 0, 2))
CRASHED = Failed(503, "device_lost", "the device was lost")
PATH_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
PNG = "iVBORw0KGgo="


def policy_config(url, keys="", cloud=CHAT, client="", strong="", suffix=""):
    """Each route's id is its policy, and the suffix; `plain` goes straight to the cloud."""
    routes = "".join(
        f"""
        [routes.{policy}{suffix}]
        id = "{policy}{suffix}"
        type = "capability_router"
        policy = "{policy}"
        text_target = "text{suffix}"
        strong_target = "strong{suffix}"
        {keys}"""
        for policy in POLICIES
        if policy == LOCAL_ONLY or "attempt_locally" not in keys
    )
    return f"""
        [llm_clients.cloud{suffix}]
        format = "{cloud}"
        base_url = "{url}/v1"
        max_retries = 0
        {client}
        [targets.strong{suffix}]
        id = "strong"
        llm_client = "cloud{suffix}"
        {strong}
        [targets.text{suffix}]
        id = "local"
        llm_client = "runtime"
        [targets.eyes{suffix}]
        id = "eyes"
        llm_client = "runtime"
        [routes.plain{suffix}]
        id = "plain{suffix}"
        type = "passthrough"
        target = "strong{suffix}"
        {routes}
        """


def said(*pieces, end=DONE):
    return [*([TextDelta(piece)] for piece in pieces), [end]]


def call(name="read", arguments='{"path": "a"}'):
    return [ToolCallStart("local_call", name), ToolCallDelta(arguments)]


def rated(simple, chance=0.95):
    word, rival = (b"true", b"false") if simple else (b"false", b"true")
    top = [(word, math.log(chance)), (rival, math.log(1 - chance))]
    return [[TextDelta(word.decode(), [TokenLogprob(word, top[0][1], top)]), DONE]]


async def for_ever():
    await asyncio.Event().wait()


def words_of(request):
    return "\n".join(part.text for message in request.messages for part in message.parts if isinstance(part, Text))


@dataclass
class PlayedWorker:
    """A script for each kind of request. Its entries are batches of events, or things to await."""

    rating: list = field(default_factory=lambda: rated(True))
    answer: list = field(default_factory=lambda: said("from ", "local"))
    summary: list = field(default_factory=lambda: said("The word is plum."))
    context_window: int = 8192
    healthy: bool = True
    seen: list = field(default_factory=list)

    @property
    def kinds(self):
        return [kind for kind, _ in self.seen]

    def last(self, kind):
        return next(request for seen_kind, request in reversed(self.seen) if seen_kind == kind)

    async def generate(self, request):
        words = words_of(request)
        kind = "rating" if words.startswith("Say whether") else "summary" if "You write the" in words else "answer"
        self.seen.append((kind, request))
        if (tokens := await self.count_tokens(request)) > self.context_window:
            yield [Failed(400, "context_length_exceeded", f"prompt is too long: {tokens} > {self.context_window}")]
            return
        for entry in getattr(self, kind):
            if callable(entry):
                await entry()
            else:
                yield list(entry)

    async def tokenize(self, request):
        return Tokens([0] * await self.count_tokens(request), {0: b"?"})

    async def count_tokens(self, request):
        return len(repr(request.messages)) // 4


def body_of(protocol, model, words="hi", *, system=None, tool=False, schema=None, image=False, result=None, **fields):
    """One request in any protocol. `result` is the text of an earlier call's result."""
    url = f"data:image/png;base64,{PNG}"
    build = {CHAT: _chat, RESPONSES: _responses, MESSAGES: _messages}[protocol]
    body = build(words, system, tool, schema, image and url, result) | fields
    return {"model": model} | {name: value for name, value in body.items() if value}


def _chat(words, system, tool, schema, image, result):
    picture = [{"type": "image_url", "image_url": {"url": image}}] if image else []
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": [{"type": "text", "text": words}, *picture]})
    if result:
        earlier = {
            "id": "t1",
            "type": "function",
            "function": {"name": "read", "arguments": json.dumps({"path": result})},
        }
        messages += [
            {"role": "assistant", "tool_calls": [earlier]},
            {"role": "tool", "tool_call_id": "t1", "content": result},
        ]
    return {
        "messages": messages,
        "tools": tool
        and [{"type": "function", "function": {"name": "read", "description": str(tool), "parameters": PATH_SCHEMA}}],
        "response_format": schema and {"type": "json_schema", "json_schema": {"name": "out", "schema": schema}},
    }


def _responses(words, system, tool, schema, image, result):
    picture = [{"type": "input_image", "image_url": image}] if image else []
    items = [{"role": "user", "content": [{"type": "input_text", "text": words}, *picture]}]
    if result:
        items.append(
            {"type": "function_call", "call_id": "t1", "name": "read", "arguments": json.dumps({"path": result})}
        )
        items.append({"type": "function_call_output", "call_id": "t1", "output": result})
    return {
        "input": items,
        "instructions": system,
        "tools": tool and [{"type": "function", "name": "read", "description": str(tool), "parameters": PATH_SCHEMA}],
        "text": schema and {"format": {"type": "json_schema", "name": "out", "schema": schema}},
    }


def _messages(words, system, tool, schema, image, result):
    picture = [{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}] if image else []
    messages = [{"role": "user", "content": [{"type": "text", "text": words}, *picture]}]
    if result:
        messages.append(
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "t1", "name": "read", "input": {"path": result}}],
            }
        )
        messages.append({"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t1", "content": result}]})
    return {
        "max_tokens": 100,
        "messages": messages,
        "system": system,
        "tools": tool and [{"name": "read", "description": str(tool), "input_schema": PATH_SCHEMA}],
        "output_config": schema and {"format": {"type": "json_schema", "schema": schema}},
    }


def who(reply):
    return reply.headers["x-model-router-selected-model"]


def why(reply):
    return reply.headers["x-model-router-rationale"]


def ends_in_error(reply):
    """Whether a stream that began ends as a failure, with no success ending."""
    kinds = [
        frame if frame == "[DONE]" else frame.get("type") or ("error" in frame and "error") for frame in reply.frames
    ]
    failed = bool({"error", "response.failed"} & set(kinds))
    assert not (failed and {"message_stop", "response.completed"} & set(kinds))
    return failed
