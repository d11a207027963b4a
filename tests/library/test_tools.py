import asyncio
import enum
import socket
import threading
from dataclasses import dataclass
from datetime import date
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import pytest
from msgspec import Meta

from minicpm_runtime import Agent, Tool, ToolContext, ToolOutput
from support.played_model import PlayedModel, calls, says


class Size(enum.Enum):
    SMALL = "small"
    LARGE = "large"


@dataclass
class Parcel:
    size: Size
    inside: "Parcel | None" = None


def call_once(style, tool, arguments=None):
    name = tool["name"] if isinstance(tool, dict) else tool.__name__
    run = Agent(PlayedModel(calls((name, arguments or {})), says("Done")), tools=[tool]).run("Go")
    (end,) = [event for event in style.read(run) if event.type == "tool_end"]
    return end


def test_the_schema_comes_from_the_signature_and_docstring():
    def get_weather(
        city: str, unit: Literal["celsius", "fahrenheit"] = "celsius", days: Annotated[int, Meta(ge=1)] = 1
    ):
        """Current weather.

        Covers any city.

        Args:
            city: Its English name.
        Returns:
            A forecast.
        """

    assert Tool.from_function(get_weather).definition["function"] == {
        "name": "get_weather",
        "description": "Current weather.\n\nCovers any city.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "Its English name."},
                "unit": {"enum": ["celsius", "fahrenheit"], "default": "celsius"},
                "days": {"type": "integer", "minimum": 1, "default": 1},
            },
            "required": ["city"],
            "additionalProperties": False,
        },
    }


@pytest.mark.parametrize("section", [":param city: Where.", "Parameters\n----------\ncity : str\n    Where."])
def test_other_docstring_styles_are_read(section):
    def find(city: "str"):
        pass

    find.__doc__ = f"Find it.\n\n{section}"
    tool = Tool.from_function(find)
    assert (tool.description, tool.parameters["properties"]["city"]["description"]) == ("Find it.", "Where.")


def test_arguments_arrive_as_their_annotated_types(style):
    received = []

    def send(parcel: Parcel, /, on: date, label: Path, context: ToolContext, *, tags: tuple[str, ...] = ("new",)):
        received.extend([parcel, on, label, tags, context.call["id"]])

    parcel = {"size": "large", "inside": {"size": "small"}}
    end = call_once(style, send, {"parcel": parcel, "on": "2027-01-02", "label": "a/b"})
    assert not end.is_error
    assert received == [Parcel(Size.LARGE, Parcel(Size.SMALL)), date(2027, 1, 2), Path("a/b"), ("new",), "call_0"]
    assert "context" not in Tool.from_function(send).parameters["properties"]


def test_a_value_that_only_python_can_refuse_goes_back_to_the_model(style):
    def book(on: date):
        raise AssertionError

    assert "Invalid RFC3339" in call_once(style, book, {"on": "tomorrow"}).message["content"]


def test_methods_and_partials_hide_what_is_already_bound():
    class Notes:
        def search(self, query: str, secret: str):
            """Search the notes."""
            return f"{query} {secret}"

    assert list(Tool.from_function(Notes().search).parameters["properties"]) == ["query", "secret"]
    tool = Tool.from_function(partial(Notes().search, secret="s3"))
    assert (tool.name, tool.description) == ("search", "Search the notes.")
    assert list(tool.parameters["properties"]) == ["query"]
    assert tool.execute({"query": "q"}, None) == "q s3"


def test_functions_that_cannot_be_described_are_refused():
    def listen(on: socket.socket):
        pass

    with pytest.raises(TypeError, match="tool listen: socket has no JSON form"):
        Tool.from_function(listen)
    with pytest.raises(TypeError, match="lambda"):
        Tool.from_function(lambda: None)


@pytest.mark.parametrize(
    ("returned", "content", "details"),
    [
        ("text", "text", None),
        (None, "", None),
        ({"content": "seen", "details": {"rows": 3}}, "seen", {"rows": 3}),
        (ToolOutput("seen", details=[1]), "seen", [1]),
        ({"city": "北京", "content": 1}, '{"city":"北京","content":1}', None),
        (Parcel(Size.SMALL), '{"size":"small","inside":null}', None),
        (0, "0", None),
    ],
)
def test_what_a_tool_returns_becomes_text(style, returned, content, details):
    end = call_once(style, {"name": "give", "execute": lambda arguments: returned})
    assert (end.message["content"], end.details, end.is_error) == (content, details, False)
    assert "details" not in end.message


def test_execute_gets_the_arguments_and_the_call(style):
    async def execute(arguments, context):
        arguments["items"].append("changed")
        return f"{context.call['function']['name']} {context.signal.is_set()}"

    parameters = {"type": "object", "properties": {"items": {"type": "array"}}}
    tool = {"name": "pack", "description": "Pack.", "parameters": parameters, "execute": execute}
    end = call_once(style, tool, {"items": ["a"]})
    assert end.message["content"] == "pack False"
    assert end.call["function"]["arguments"] == {"items": ["a"]}


def test_execute_can_take_the_signal_and_call_by_name(style):
    tool = {"name": "look", "execute": lambda arguments, *, signal, call: [signal.is_set(), call["id"]]}
    assert call_once(style, tool).message["content"] == '[false,"call_0"]'


def test_a_file_name_that_is_not_utf_8_does_not_ruin_the_conversation(style):
    name = b"caf\xe9.txt".decode(errors="surrogateescape")
    for returned in (name, [name]):
        end = call_once(style, {"name": "list", "execute": partial(lambda value, arguments: value, returned)})
        assert "caf\\udce9.txt" in end.message["content"] and not end.is_error


def test_a_plain_tool_runs_in_the_callers_thread():
    def where():
        return threading.get_ident()

    result = Agent(PlayedModel(calls(("where", {})), says(".")), tools=[where]).run("Go").result()
    assert result.messages[2]["content"] == str(threading.get_ident())


async def test_under_asyncio_async_tools_share_the_loop_and_plain_ones_do_not_block_it():
    loop = asyncio.get_running_loop()

    async def same_loop():
        return asyncio.get_running_loop() is loop

    def needs_the_loop():
        return asyncio.run_coroutine_threadsafe(same_loop(), loop).result(30)

    model = PlayedModel(calls(("same_loop", {}), ("needs_the_loop", {})), says("."))
    result = await Agent(model, tools=[same_loop, needs_the_loop]).run("Go")
    assert [message["content"] for message in result.messages[2:4]] == ["true", "true"]


def test_a_tool_can_run_another_agent(style):
    def delegate(task: str):
        return Agent(PlayedModel(says(f"did {task}"))).run(task).result().content

    assert call_once(style, delegate, {"task": "it"}).message["content"] == "did it"
