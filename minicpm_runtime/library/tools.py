"""Tools: how they are described to the model, and how one call is run."""

import asyncio
import inspect
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from minicpm_runtime.core.conversation import JsonObject
from minicpm_runtime.library.background import BackgroundLoop, unless_cancelled
from minicpm_runtime.library.media import as_media
from minicpm_runtime.library.signals import Signal
from minicpm_runtime.library.typed_function import TypedFunction
from minicpm_runtime.library.waiting import Wait, Waiting

_LOOP = BackgroundLoop("tools")


@dataclass(frozen=True)
class ToolContext:
    signal: Signal  # set once the run is cancelled
    call: JsonObject


@dataclass(frozen=True)
class ToolOutput:
    """A tool's result. The model sees `content` and `media`; `details` reaches only the tool_end event."""

    content: str
    details: Any = None
    is_error: bool = False
    media: Sequence[JsonObject] = ()  # parts made by `image` and `video`


@dataclass(frozen=True, kw_only=True)
class Tool:
    """A tool with a schema written by hand.

    `execute`, plain or async, takes `(arguments)`, `(arguments, context)` or `(arguments, signal, call)`.
    """

    name: str
    description: str = ""
    parameters: JsonObject = field(default_factory=lambda: {"type": "object", "properties": {}})
    execute: Callable[..., Any]

    def __post_init__(self) -> None:
        if not callable(self.execute):
            raise TypeError(f"tool {self.name}: execute must be a function")

    @classmethod
    def from_function(cls, function: Callable[..., Any]) -> "Tool":
        typed = TypedFunction(function, ToolContext)
        return cls(name=typed.name, description=typed.description, parameters=typed.parameters, execute=typed)

    @property
    def definition(self) -> JsonObject:
        """The tool in the form that chat templates take."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


ToolLike = Tool | Mapping[str, Any] | Callable[..., Any]


def tools_by_name(tools: Iterable[ToolLike]) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for given in tools:
        tool = as_tool(given)
        if tool.name in named:
            raise ValueError(f"two tools are named {tool.name!r}; names must be unique")
        named[tool.name] = tool
    return named


def as_tool(given: ToolLike) -> Tool:
    if isinstance(given, Tool):
        return given
    if callable(given):
        return Tool.from_function(given)
    if isinstance(given, Mapping) and {"name", "execute"} <= given.keys():
        return Tool(**given)
    raise TypeError("an agent's tool is a function, a Tool, or a dict of name, description, parameters and execute")


def run_tool(tool: Tool, context: ToolContext) -> Waiting[ToolOutput]:
    """Runs one call. A plain tool runs in the caller's thread, unless that would block an event loop."""

    def blocking() -> object:
        returned = _execute(tool, context)
        if inspect.isawaitable(returned):
            return _LOOP.run(unless_cancelled(returned, context.signal))
        return returned

    async def without_blocking() -> object:
        returned = await asyncio.to_thread(_execute, tool, context)
        return await returned if inspect.isawaitable(returned) else returned

    try:
        return _as_output((yield from Wait(blocking, lambda: unless_cancelled(without_blocking(), context.signal))))
    except Exception as error:
        # A KeyError's text is the key alone, which tells the model nothing.
        message = repr(error) if isinstance(error, KeyError) else str(error) or type(error).__name__
        return ToolOutput(_as_text(message), details=error, is_error=True)


def _execute(tool: Tool, context: ToolContext) -> object:
    if context.signal.is_set():  # a wait is retried after Ctrl-C, and the tool must not run twice
        return None
    # A copy, so that a tool that changes its arguments does not change the conversation.
    arguments = msgspec.to_builtins(context.call["function"]["arguments"])
    for given in ((arguments, context), (arguments,)):
        if _accepts(tool.execute, given):
            return tool.execute(*given)
    return tool.execute(arguments, signal=context.signal, call=context.call)


def _accepts(function: Callable[..., Any], given: tuple[object, ...]) -> bool:
    try:
        inspect.signature(function).bind(*given)
    except TypeError:
        return False
    return True


def _as_output(returned: object) -> ToolOutput:
    if isinstance(returned, ToolOutput):
        return ToolOutput(_as_text(returned.content), returned.details, returned.is_error, returned.media)
    items = returned if isinstance(returned, list | tuple) else [returned]
    parts = list(map(as_media, items))
    if any(parts):
        texts = [_as_text(item) for item, part in zip(items, parts, strict=True) if not part]
        return ToolOutput("\n".join(texts), media=list(filter(None, parts)))
    if isinstance(returned, Mapping) and returned and returned.keys() <= {"content", "details"}:
        return ToolOutput(_as_text(returned.get("content")), returned.get("details"))
    return ToolOutput(_as_text(returned))


def _as_text(value: object) -> str:
    if value is not None and not isinstance(value, str):
        value = json.dumps(msgspec.to_builtins(value, enc_hook=str), ensure_ascii=False, separators=(",", ":"))
    # File names can hold lone surrogates, which no prompt can.
    return (value or "").encode(errors="backslashreplace").decode()
