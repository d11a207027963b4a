"""Classifies a tool call by what it does: change something, look at something, or plan."""

import re
from dataclasses import field
from functools import cache
from typing import Any, Literal

import msgspec

from minicpm_runtime.core.conversation import ToolCall
from minicpm_runtime.gateway.patterns import compile_pattern
from minicpm_runtime.gateway.settings import Mistakes, Name, Table

Kind = Literal["observe", "mutate", "plan", "new"]

_NAMES: dict[Kind, str] = {
    "mutate": "write create_file new_file write_file edit multiedit notebookedit str_replace "
    "str_replace_based_edit_tool apply_patch text_editor patch",
    "observe": "read view read_file search_files",
    "plan": "todowrite todo_write todo update_plan",
}
_BUILT_IN = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_SHELLS = {"bash", "shell", "shell_command", "local_shell_call", "terminal", "exec_command"}

# A program's name stands at the start of a command, after any variables, wrapper or folder.
_START = r"(?:^|[;&|(\n])\s*(?:(?:\w+=\S*|sudo|xargs|npx|uv run|python3? -m)\s+)*(?:\S*/)?"
_ARGUMENTS = r"(?:\s[^;&|\n]*)?\s"
_GIT = r"git\s+(?:-c\s+\S+\s+|--no-pager\s+)*"
_END = r"(?:[\s;&|)]|$)"
_NOT_A_WRITE = re.compile(rb"""'[^']*+'?|"(?:[^"\\]++|\\.)*"?|>&\d|>>?\s?/dev/null|[-=]>""")  # never backtracks
_FORMATS = rf"{_START}(?:black|ruff format|cargo fmt){_END}"
_WRITES = (
    rf">|<<|{_START}(?:tee|cp|mv|rm|mkdir|touch|install|patch|apply_patch"
    rf"|{_GIT}(?:apply|am|restore)|(?:sed|perl){_ARGUMENTS}(?:-[a-z]?i|--in-place)\S*|g?awk{_ARGUMENTS}-i\s+inplace"
    rf"|(?:prettier|gofmt|ruff){_ARGUMENTS}(?:-w|--write|--fix)){_END}"
)
_SCRIPT_WRITES = r"(?s)\b(?:python[\d.]*|node)\b.*(?:\.write(?:_text|_bytes|lines)?|(?:write|append)file(?:sync)?)\("
_READS = (
    rf"{_START}(?:cat|ls|grep|rg|find|head|tail|wc|pwd|tree|stat|file|du|df|which|diff|nl|less|more|jq|ps|env|sed"
    rf"|readlink|realpath|{_GIT}(?:status|diff|log|show|branch|blame|ls-files|grep|rev-parse|remote)){_END}"
)
_INNER_SHELL = re.compile(rb"""\A[\w/]{0,20}sh -l?c ['"]?""")


class ToolSemantics(Table):
    """The operator's own tools, beside the built-in names."""

    observe: list[Name] = field(default_factory=list)
    mutate: list[Name] = field(default_factory=list)
    plan: list[Name] = field(default_factory=list)
    new: list[Name] = field(default_factory=list)

    def mistakes(self) -> Mistakes:
        seen = set()
        for kind, name in self._entries():
            if name in _BUILT_IN or name in _SHELLS:
                yield kind, f"{name} is a built-in name, whose meaning is fixed; remove it"
            elif name in seen:
                yield kind, f"{name} is listed twice; keep one"
            seen.add(name)

    def kinds(self) -> dict[str, Kind]:
        return {name: kind for kind, name in self._entries()} | _BUILT_IN

    def _entries(self) -> list[tuple[Kind, str]]:
        kinds: tuple[Kind, ...] = ("observe", "mutate", "plan", "new")
        return [(kind, name.lower()) for kind in kinds for name in getattr(self, kind)]


def kind_of(call: ToolCall, kinds: dict[str, Kind] = _BUILT_IN) -> Kind | None:
    name = call.name.lower()
    if name not in _SHELLS:
        return kinds.get(name) or kinds.get(f"{call.namespace}__{name}".lower())
    command = _INNER_SHELL.sub(b"", lowered(_command(call)), count=1)
    bare = _NOT_A_WRITE.sub(b" ", command)
    if pattern(_WRITES).search(bare) or pattern(_SCRIPT_WRITES).search(command):
        return "mutate"
    if pattern(_FORMATS).search(bare) and b"--check" not in bare and b"--diff" not in bare:
        return "mutate"
    return "observe" if pattern(_READS).search(bare) else None


def lowered(text: str) -> bytes:
    return text.encode(errors="replace").lower()


@cache
def pattern(source: str) -> Any:
    """Compiles a pattern for `lowered` text, on first use. RE2 takes linear time whatever a tool printed."""
    return compile_pattern(source)


def _command(call: ToolCall) -> str:
    try:
        arguments = msgspec.json.decode(call.arguments, type=dict[str, Any])
    except (ValueError, RecursionError):
        return call.arguments if call.freeform else ""
    command = arguments.get("command") or arguments.get("cmd") or arguments.get("input") or ""
    return " ".join(map(str, command)) if isinstance(command, list) else str(command)
