"""MiniCPM-V's own tool markup, read and constrained as the text model's is."""

import json

import pytest

from minicpm_runtime.core.conversation import Message, Tool, ToolCall
from minicpm_runtime.core.events import ToolCallDelta
from minicpm_runtime.core.profile import Profile
from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.worker.chat.chat_format import ChatFormat
from minicpm_runtime.worker.model import LocalModel
from support.replies import ask, request, result, say, tool
from support.scripted_engine import ScriptedEngine

TEXT = {"type": "string"}
CLICK = tool("click", x={"type": "integer"}, button={"enum": ["left", "right"]})


@pytest.fixture(scope="module")
def chat(pair):
    return ChatFormat(GgufFile.open(pair[0]).metadata, Profile())


def reply_to(chat, written, **fields):
    return ask(LocalModel(chat, ScriptedEngine(chat, [written], 8192)), thinking=False, **fields)


def call(name, /, **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (TEXT, "007"),
        (TEXT, ""),
        (TEXT, "\n  two\nlines </parameter> <![CDATA[ & é\n"),
        ({"type": "integer"}, 7),
        ({"type": "boolean"}, True),
        ({"type": ["string", "null"]}, None),
        ({"type": "array", "items": TEXT}, ["a", "é\n"]),
        ({"type": "object", "properties": {"on": {"type": "boolean"}}}, {"on": False}),
    ],
)
def test_what_the_template_writes_is_read_back(chat, schema, value):
    history = [say("user", "Go"), Message("assistant", [ToolCall("1", "set", json.dumps({"to": value}))])]
    rendered = chat.tokenizer.decode(chat.prompt(request([*history, result("1", "ok")])).tokens)
    written = rendered[rendered.index("<tool_call>") :].partition("<|im_end|>")[0]
    answer = reply_to(chat, written, tools=[tool("set", to=schema)])
    assert answer.calls == [("set", {"to": value})] and answer.end.reason == "tool_calls"


def test_prose_may_come_before_several_calls(chat):
    written = f"I will click.\n\n{call('click', button='left', x=1)}\n{call('click', x=2, button='right')}"
    answer = reply_to(chat, written, tools=[CLICK])
    assert answer.text == "I will click."
    assert answer.calls == [("click", {"button": "left", "x": 1}), ("click", {"x": 2, "button": "right"})]
    assert len(reply_to(chat, written, tools=[CLICK], parallel_tool_calls=False).calls) == 1


@pytest.mark.parametrize("written", [call("clock", button="middle"), call("click"), "No call."])
def test_a_call_that_would_break_its_schema_is_steered(chat, written):
    choose = tool("click", button={"enum": ["left", "right"]})
    [(name, arguments)] = reply_to(chat, written, tools=[choose], tool_choice="required").calls
    assert name == "click" and arguments in ({"button": "left"}, {"button": "right"})


def test_an_eager_tool_streams_its_arguments(chat):
    write = Tool("write", "", tool("write", text=TEXT).parameters, eager=True)
    answer = reply_to(chat, call("write", text="one\ntwo <b>\nthree"), tools=[write], stream=True)
    pieces = [event.arguments for event in answer.events if isinstance(event, ToolCallDelta)]
    assert len(pieces) > 3 and json.loads("".join(pieces)) == {"text": "one\ntwo <b>\nthree"}


def test_a_late_system_message_is_kept(chat):
    prompt = chat.prompt(request([say("user", "Hi"), say("system", "Be brief."), say("user", "Go")]))
    assert "<|im_start|>user\nBe brief.<|im_end|>" in chat.tokenizer.decode(prompt.tokens)
