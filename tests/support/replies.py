"""Asks a LocalModel, and gathers its events."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from minicpm_runtime.core.conversation import Message, Reasoning, Request, Text, Tool, ToolResult
from minicpm_runtime.core.events import Failed, Finished, ReasoningDelta, TextDelta
from minicpm_runtime.protocols.reply import collect

SHARED = Path(__file__).parents[3] / "shared" / "models" / "text"
PLAIN_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def shared_text(name):
    path = SHARED / name
    return path.read_text("utf-8") if path.exists() else pytest.skip(f"{name} is not here")


def say(role, text):
    return Message(role, [Text(text)])


def result(call_id, text, **fields):
    return Message("tool", [ToolResult(call_id, [Text(text)], **fields)])


def tool(name, /, **properties):
    return Tool(name, "", {"type": "object", "properties": properties, "required": list(properties)})


def request(messages="Hello", **fields):
    return Request("model", [say("user", messages)] if isinstance(messages, str) else messages, **fields)


@dataclass
class Answer:
    events: list

    @property
    def end(self):
        return self.events[-1]

    @property
    def text(self):
        return "".join(event.text for event in self.events if isinstance(event, TextDelta))

    @property
    def reasoning(self):
        return "".join(event.text for event in self.events if isinstance(event, ReasoningDelta))

    @property
    def tool_calls(self):
        return collect(self.events).calls

    @property
    def calls(self):
        return [(call.name, json.loads(call.arguments)) for call in self.tool_calls]

    @property
    def message(self):
        return Message("assistant", [Reasoning(self.reasoning), Text(self.text), *self.tool_calls])


def ask_all(model, requests):
    answers = [Answer([]) for _ in requests]
    for key, each in enumerate(requests):
        model.submit(key, each)
    while model.busy:
        for key, event in model.step():
            answers[key].events.append(event)
    for answer in answers:
        assert [event for event in answer.events if isinstance(event, Finished | Failed)] == [answer.end]
    return answers


def ask(model, messages="Hello", **fields):
    return ask_all(model, [request(messages, **fields)])[0]
