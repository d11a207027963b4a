"""Edits a request's body so that a provider which lacks a feature takes it. These edits serve every protocol.

The body may be the caller's own, whose values are still raw JSON, or one that we encoded.
"""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Raw

from minicpm_runtime.core.conversation import JsonObject, NamedTool, Request
from minicpm_runtime.protocols.content import joined_text
from minicpm_runtime.protocols.schemas import has_root_union, merge_root_union, schema_instruction
from minicpm_runtime.protocols.tools import upstream_name

Workaround = Callable[[JsonObject, Request, list[str]], None]  # edits the body, and lists what is no longer enforced

MAX_STOP_STRINGS = 4
CONTINUE = "Continue your last message from exactly where it ends. Write only the rest, and repeat none of it."


def read_field(body: JsonObject, name: str) -> Any:
    """Returns a top-level field, decoded so that it can be edited in place."""
    value = body.get(name)
    if isinstance(value, Raw) or (isinstance(value, list) and any(isinstance(each, Raw) for each in value)):
        value = body[name] = msgspec.json.decode(msgspec.json.encode(value))
    return value


def turns_of(body: JsonObject) -> list[JsonObject]:
    name = "messages" if "messages" in body else "input"
    turns = read_field(body, name) or []
    body[name] = turns = [{"role": "user", "content": turns}] if isinstance(turns, str) else turns
    return turns


def without_field(value: Any, path: str, new_name: str | None = None) -> Any:
    """Returns a copy without the field at a dotted path, or with it renamed. With no such field it returns `value`.

    A path reaches into every member of a list: `messages.name` is the name of each message.
    """
    if isinstance(value, Raw):
        if f'"{path.rpartition(".")[2]}"'.encode() not in bytes(value):
            return value
        edited = without_field(decoded := msgspec.json.decode(value), path, new_name)
        return value if edited is decoded else edited
    if isinstance(value, list):
        members = [without_field(member, path, new_name) for member in value]
        return value if all(new is old for new, old in zip(members, value, strict=True)) else members
    name, _, rest = path.partition(".")
    if not isinstance(value, dict) or name not in value:
        return value
    if rest:
        inner = without_field(value[name], rest, new_name)
        return value if inner is value[name] else value | {name: inner}
    others = {key: member for key, member in value.items() if key != name}
    return others | {new_name: value[name]} if new_name else others


def omit(body: JsonObject, path: str, new_name: str | None = None) -> bool:
    """Removes or renames a field in place, and says whether it was there."""
    edited = without_field(body, path, new_name)
    if edited is body:
        return False
    body.clear()
    body.update(edited)
    return True


def add_instruction(body: JsonObject, text: str) -> None:
    """Adds words at the very end, where they cost no cached prefix."""
    turns_of(body).append({"role": "user", "content": text})


def forces_call(request: Request) -> bool:
    return bool(request.tools) and request.tool_choice not in ("auto", "none")


def ends_in_prefill(request: Request) -> bool:
    return bool(request.messages) and request.messages[-1].role == "assistant"


def _ask_to_continue(body: JsonObject, request: Request, dropped: list[str]) -> None:
    if ends_in_prefill(request):
        add_instruction(body, CONTINUE)
        dropped.append("prefill")


def _ask_for_call(body: JsonObject, request: Request, dropped: list[str]) -> None:
    if forces_call(request) and omit(body, "tool_choice"):
        choice = request.tool_choice
        tool = f"the tool {upstream_name(choice)}" if isinstance(choice, NamedTool) else "one of the tools"
        add_instruction(body, f"Answer with a call to {tool}, and not with text.")
        dropped.append("tool_choice")


def _late_system_as_user(body: JsonObject, request: Request, dropped: list[str]) -> None:
    for turn in turns_of(body)[1:]:
        if turn.get("role") in ("system", "developer"):
            turn["role"] = "user"


def _mention_json(body: JsonObject, request: Request, dropped: list[str]) -> None:
    """Adds the word "JSON", without which JSON mode is refused. Responses does not count its `instructions`."""
    if request.output_format and request.output_format.schema is None:
        messages = [message for message in request.messages if message.role != "system" or "messages" in body]
        if not any("json" in joined_text(message.parts).lower() for message in messages):
            add_instruction(body, schema_instruction(None))


def _omit_many_stop_strings(body: JsonObject, request: Request, dropped: list[str]) -> None:
    if len(request.stop) > MAX_STOP_STRINGS:
        omit(body, "stop")


def _omit_stop_strings(body: JsonObject, request: Request, dropped: list[str]) -> None:
    """Omits stop strings without reporting them as dropped, since the gateway cuts the reply at them itself."""
    omit(body, "stop")


def _merge_root_unions(body: JsonObject, request: Request, dropped: list[str]) -> None:
    if not any(has_root_union(tool.parameters) for tool in request.tools):
        return
    for entry in read_field(body, "tools") or ():
        for tool in entry.get("tools") or [entry.get("function") or entry]:
            for name in ("parameters", "input_schema"):
                if has_root_union(tool.get(name)):
                    tool[name] = merge_root_union(tool[name])
                    dropped.append("tools.union")


def _relax_schemas(body: JsonObject, request: Request, dropped: list[str]) -> None:
    paths = ("tools", "tools.function", "tools.tools", "text.format", "response_format.json_schema")
    dropped += ["strict" for path in paths if omit(body, f"{path}.strict")]
    if "input" in body:  # Responses takes a missing `strict` for true
        for tool in read_field(body, "tools") or ():
            tool |= {"strict": False} if tool.get("type") == "function" else {}


# By the name of what the provider does not support, in the order in which they are applied.
WORKAROUNDS: dict[str, Workaround] = {
    "prefill": _ask_to_continue,
    "forced_call": _ask_for_call,
    "unprompted_json": _mention_json,
    "late_system": _late_system_as_user,
    "stop": _omit_stop_strings,
    "many_stop_strings": _omit_many_stop_strings,
    "root_unions": _merge_root_unions,
    "strict_schemas": _relax_schemas,
}
