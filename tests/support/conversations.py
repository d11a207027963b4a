"""A caller that keeps its own history, in any protocol, and sends each reply back as the official SDKs do."""

import json

from support.gateway import CHAT, MESSAGES, RESPONSES
from support.policy import PATH_SCHEMA

LONG_NAME = "mcp__a_server_with_a_long_name__" + "and_a_tool_whose_name_is_no_shorter_than_that_x"
EITHER = {"type": "object", "anyOf": [PATH_SCHEMA, {"properties": {"line": {"type": "integer"}}, "required": ["line"]}]}
TOOLS = {"read": PATH_SCHEMA, LONG_NAME: PATH_SCHEMA, "find": EITHER}
HOUR = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}


class Conversation:
    def __init__(self, protocol, model, tools=TOOLS, system="Work with care.", **settings):
        self.protocol, self.model, self.tools, self.system, self.settings = protocol, model, tools, system, settings
        self.history = []
        self.calls = []  # the id, name and arguments of each that awaits its result

    def say(self, words, role="user"):
        self.history.append({"role": role, "content": words})

    def give_results(self, text):
        ids, self.calls = [call[0] for call in self.calls], []
        if self.protocol == CHAT:
            self.history += [{"role": "tool", "tool_call_id": each, "content": text} for each in ids]
        elif self.protocol == RESPONSES:
            self.history += [{"type": "function_call_output", "call_id": each, "output": text} for each in ids]
        else:
            self.say([{"type": "tool_result", "tool_use_id": each, "content": text} for each in ids])

    def body(self, **fields):
        tools = [{"name": name, "description": "A tool."} for name in self.tools]
        schemas = list(self.tools.values())
        if self.protocol == CHAT:
            listed = [
                {"type": "function", "function": t | {"parameters": s}} for t, s in zip(tools, schemas, strict=True)
            ]
            body = {"messages": [{"role": "system", "content": self.system}, *self.history], "tools": listed}
        elif self.protocol == RESPONSES:
            listed = [t | {"type": "function", "parameters": s} for t, s in zip(tools, schemas, strict=True)]
            body = {"instructions": self.system, "input": self.history, "tools": listed, "store": False}
        else:  # with cache markers, as Claude Code sets them
            *earlier, last = self.history
            content = last["content"]
            *blocks, end = [{"type": "text", "text": content}] if isinstance(content, str) else content
            body = {
                "system": [{"type": "text", "text": self.system, **HOUR}],
                "messages": [*earlier, last | {"content": [*blocks, end | {"cache_control": {"type": "ephemeral"}}]}],
                "tools": [t | {"input_schema": s} for t, s in zip(tools, schemas, strict=True)],
                "max_tokens": 4000,
            }
        return {"model": self.model, **body, **self.settings, **fields}

    async def ask(self, callers, **fields):
        reply = await callers.post(self.protocol, self.body(**fields))
        assert reply.status == 200, reply.text
        read = {CHAT: self._read_chat, RESPONSES: self._read_responses, MESSAGES: self._read_messages}[self.protocol]
        read(reply, [frame for frame in reply.frames if frame != "[DONE]"])
        return reply

    def _read_chat(self, reply, frames):
        choices = [choice for frame in frames or [reply.json] for choice in frame["choices"]]
        message = {}
        for choice in choices:
            _accumulate(message, choice.get("message") or choice["delta"])
        calls = message.get("tool_calls", ())
        for call in calls:
            call.pop("index", None)
        self.calls = [
            (call["id"], call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls
        ]
        assert choices[-1]["finish_reason"] == ("tool_calls" if calls else "stop")
        self.history.append(message)

    def _read_responses(self, reply, frames):
        output = (frames[-1]["response"] if frames else reply.json)["output"]
        self.calls = [
            (each["call_id"], each["name"], json.loads(each["arguments"])) for each in output if "call_id" in each
        ]
        self.history += output

    def _read_messages(self, reply, frames):
        blocks = [] if frames else reply.json["content"]
        for frame in frames:
            if "content_block" in frame:
                blocks.append(frame["content_block"])
            elif frame["type"] == "content_block_delta":
                _accumulate(blocks[-1], {key: value for key, value in frame["delta"].items() if key != "type"})
        for block in blocks:
            if "partial_json" in block:
                block["input"] = json.loads(block.pop("partial_json"))
        self.calls = [(block["id"], block["name"], block["input"]) for block in blocks if block["type"] == "tool_use"]
        self.say(blocks, "assistant")


def _accumulate(whole, delta):
    for key, value in delta.items():
        if whole.get(key) is None or key in ("index", "type", "role", "format"):
            whole[key] = value
        elif isinstance(value, dict):
            _accumulate(whole[key], value)
        elif isinstance(value, list):
            for entry in value:
                if entry["index"] == len(whole[key]):
                    whole[key].append({})
                _accumulate(whole[key][entry["index"]], entry)
        elif value is not None:
            whole[key] += value
