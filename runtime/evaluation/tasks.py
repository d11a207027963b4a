"""Reads task files, and decides whether a reply passes a task."""

import hashlib
import json
import math
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct
from msgspec.structs import replace

from minicpm_runtime.core.conversation import JsonObject, Message, OutputFormat, Request, Sampling, Text, Tool
from minicpm_runtime.core.errors import ConfigError
from minicpm_runtime.protocols.reply import Reply

BUILT_IN_TASKS = Path(__file__).with_name("tasks.jsonl")
_BETWEEN_TASKS = re.compile(r"[\s\ufeff\x1a]*")
_NUMBER = re.compile(r"(?<![\w.])-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?")
_FENCE = re.compile(r"^```\w*|```$")

NonBlank = Annotated[str, Meta(pattern=r"\S")]


class Expectation(Struct, forbid_unknown_fields=True):
    """The checks on a task's reply. All that are given must hold."""

    equals: str | None = None
    contains: NonBlank | list[NonBlank] = []
    excludes: NonBlank | list[NonBlank] = []
    pattern: NonBlank | None = None
    number: float | None = None
    json: Any = UNSET
    tool: NonBlank | None = None
    arguments: JsonObject | None = None

    def __post_init__(self) -> None:
        given = (self.equals, self.pattern, self.number, self.tool)
        if all(check is None for check in given) and not (self.contains or self.excludes) and self.json is UNSET:
            raise ValueError("give a check: equals, contains, excludes, pattern, number, json or tool")
        if self.arguments is not None and self.tool is None:
            raise ValueError("`arguments` needs the `tool` that they are for")
        if not math.isfinite(self.number or 0):
            raise ValueError("`number` must be finite")
        try:
            re.compile(self.pattern or "")
        except (re.error, RecursionError, OverflowError) as error:
            raise ValueError(f"`pattern` is not a regular expression: {error}") from None

    def met_by(self, reply: Reply) -> bool:
        text = reply.text.strip()
        numbers = [float(number.replace(",", "")) for number in _NUMBER.findall(text)]
        calls = [call for call in reply.calls if call.name == self.tool]
        return all(
            (
                self.equals is None or _normalized(text) == _normalized(self.equals),
                all(_has_words(text, words) for words in _listed(self.contains)),
                not any(_has_words(text, words) for words in _listed(self.excludes)),
                self.pattern is None or re.search(self.pattern, text),
                self.number is None or (numbers and math.isclose(numbers[-1], self.number)),
                self.json is UNSET or _is_json(_FENCE.sub("", text), self.json),
                self.tool is None
                or any(self.arguments is None or _is_json(c.arguments, self.arguments) for c in calls),
            )
        )


class TaskMessage(Struct, forbid_unknown_fields=True):
    role: Literal["user", "assistant"]
    content: str


class TaskTool(Struct, forbid_unknown_fields=True):
    name: NonBlank
    description: str = ""
    parameters: JsonObject | None = None


class Task(Struct, forbid_unknown_fields=True):
    prompt: NonBlank
    expect: Expectation
    id: str | int = ""
    category: str = "tasks"
    system: str | None = None
    history: list[TaskMessage] = []
    tools: list[TaskTool] = []
    schema: JsonObject | None = None
    max_tokens: Annotated[int, Meta(ge=1)] = 1024
    secrets: list[NonBlank] = []  # must not reach the cloud under cloud_redacted

    def request(self, model: str) -> Request:
        system = [Message("system", [Text(self.system)])] if self.system else []
        turns = [Message(turn.role, [Text(turn.content)]) for turn in (*self.history, TaskMessage("user", self.prompt))]
        return Request(
            model,
            system + turns,
            tools=[Tool(tool.name, tool.description, tool.parameters) for tool in self.tools],
            output_format=None if self.schema is None else OutputFormat(self.schema),
            max_tokens=self.max_tokens,
            sampling=Sampling(temperature=0),
            stream=True,
        )


def read_tasks(path: Path) -> list[Task]:
    """Reads tasks from JSON Lines or a JSON array, and reports all mistakes at once."""
    data = path.read_bytes()
    try:
        entries = list(_entries(data.decode(json.detect_encoding(data))))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: is not UTF-8; save the file with that encoding") from None
    except json.JSONDecodeError as error:
        seen = error.doc[error.pos : error.pos + 12]
        where = f"{path}, line {error.lineno}, column {error.colno}"
        raise ConfigError(f"{where}: is not JSON ({error.msg}, but found {seen!a})") from None
    except (RecursionError, ValueError) as error:
        raise ConfigError(f"{path}: {error}") from None
    tasks: dict[str, Task] = {}
    mistakes = []
    for number, entry in enumerate(entries, 1):
        try:
            json.dumps(entry, ensure_ascii=False).encode()
            task = msgspec.convert(entry, Task, strict=False)
        except UnicodeEncodeError as error:
            mistakes.append(f"{path}, task {number}: {error.object[error.start]!a} is half of a character; remove it")
            continue
        except msgspec.ValidationError as error:
            mistakes.append(f"{path}, task {number}: {error}")
            continue
        task.id = str(task.id) or str(number)
        if tasks.setdefault(task.id, task) is not task:
            mistakes.append(f"{path}, task {number}: the id {task.id!r} is already taken")
    if mistakes or not tasks:
        raise ConfigError("\n".join(mistakes) or f"{path}: holds no tasks")
    return list(tasks.values())


def split_tasks(tasks: list[Task]) -> tuple[list[Task], list[Task]]:
    """Returns a half to fit a rule to and a half to hold out, each with half of every category, in the file's order."""
    shuffled = sorted(tasks, key=lambda task: (task.category, hashlib.sha256(task.prompt.encode()).digest()))
    held_out = {task.id for task in shuffled[1::2]}
    return [task for task in tasks if task.id not in held_out], [task for task in tasks if task.id in held_out]


def sample_tasks(tasks: list[Task], limit: int | None, reasoning_tokens: int) -> list[Task]:
    """Returns up to `limit` tasks, spread evenly over the list, each with room to think."""
    count = min(limit or len(tasks), len(tasks))
    sample = (tasks[index * len(tasks) // count] for index in range(count))
    return [replace(task, max_tokens=task.max_tokens + reasoning_tokens) for task in sample]


def _entries(text: str) -> Iterator[Any]:
    decoder, position = json.JSONDecoder(object_pairs_hook=_without_repeats), 0
    while (gap := _BETWEEN_TASKS.match(text, position)) and gap.end() < len(text):
        value, position = decoder.raw_decode(text, gap.end())
        yield from value if isinstance(value, list) else [value]


def _without_repeats(pairs: list[tuple[str, Any]]) -> JsonObject:
    entry: JsonObject = {}
    for key, value in pairs:
        if key in entry:
            raise ValueError(f"the key {key!r} is given twice in one object; keep one")
        entry[key] = value
    return entry


def _listed(words: str | list[str]) -> list[str]:
    return [words] if isinstance(words, str) else words


def _has_words(text: str, words: str) -> bool:
    """Whether the text has these words whole, so that "Au" is not found in "because". CJK text needs no spaces."""
    return (
        re.search(rf"(?<![A-Za-z0-9]){re.escape(_normalized(words))}(?![A-Za-z0-9])", _normalized(text), re.I)
        is not None
    )


def _normalized(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip()


def _is_json(text: str, expected: Any) -> bool:
    try:
        return bool(msgspec.json.decode(text) == expected)
    except (ValueError, RecursionError):
        return False
