"""Builds texts and requests of the kinds that agents send. Each builder takes the size in bytes and a seed."""

import csv
import io
import json
import random
import sysconfig
import zlib
from functools import cache
from pathlib import Path

import msgspec
from faker import Faker
from msgspec.structs import replace

from minicpm_runtime.core.conversation import Message, Request, Text, Tool, ToolCall, ToolResult
from minicpm_runtime.protocols.chat import CHAT
from minicpm_runtime.protocols.providers import HOSTED

ENGLISH, CHINESE = Faker("en_US"), Faker("zh_CN")
EXCERPT_CHARS = 3000


def sources(half=1):
    """Yields half of the installed packages' Python files. The detectors were tuned on half 0."""
    root = Path(sysconfig.get_path("purelib"))
    for path in sorted(root.rglob("*.py")):
        package = path.relative_to(root).parts[0]
        if zlib.crc32(package.encode()) % 2 == half and package not in ("faker", "phonenumbers", "stdnum"):
            yield package, path.read_text("utf-8", "replace")


@cache
def all_code():
    return "".join(text for index, (_, text) in enumerate(sources()) if index % 4 == 0)


def code(size, seed):
    start = seed * 1_700_000 % (len(all_code()) - size)
    return all_code()[start : start + size]


def numbered(size, seed):
    return "".join(f"{number:6}\t{line}\n" for number, line in enumerate(code(size, seed).split("\n"), 1))[:size]


def repeated(line):
    def text(size, seed):
        Faker.seed(seed)
        lines, length = [], 0
        while length < size:
            lines.append(line(len(lines)))
            length += len(lines[-1].encode())
        return "".join(lines)

    return text


def log_line(number):
    request = f"GET /{ENGLISH.uri_path()}?q={ENGLISH.word()}%20{ENGLISH.word()}"
    return f"{ENGLISH.iso8601()} INFO {ENGLISH.ipv4()} {request} 200 {number % 97}.{number % 10} ms {ENGLISH.uuid4()}\n"


def json_row(number):
    row = {"id": number, "key": ENGLISH.slug(), "title": ENGLISH.sentence(), "url": ENGLISH.uri()}
    return json.dumps(row | {"created": int(ENGLISH.unix_time()), "sha": ENGLISH.sha1()}) + ",\n"


def contact(_):
    csv.writer(row := io.StringIO()).writerow([ENGLISH.name(), ENGLISH.email(), ENGLISH.phone_number(), ENGLISH.city()])
    return row.getvalue()


def setting(number):
    name = ENGLISH.word().upper()
    return f"{name}_PASSWORD={ENGLISH.password()}\n" if number % 3 == 0 else f"{name}_HOST={ENGLISH.hostname()}\n"


def among_code(heading, line, count):
    def text(size, seed):
        Faker.seed(seed)
        files = [heading + "".join(map(line, range(count))) for _ in range(size // 100_000)]
        return "".join(file + code(100_000 - len(file), seed + index) for index, file in enumerate(files))

    return text


def agent_request(text, number, piece=4000):
    """Returns a request with twenty tools, a few secrets, and a history in which the text is read in pieces."""
    path = {"type": "object", "properties": {"path": {"type": "string", "description": "Where the file is."}}}
    tools = [Tool(f"tool_{index}", f"Does job {index} on a file of the project.", path) for index in range(20)]
    opening = f"DB_PASSWORD=hunter-{number}-two\nMail dev{number}@example.test or ring +1 202 555 0143."
    messages = [Message("user", [Text(opening)])]
    for start in range(0, len(text), piece):
        messages.append(Message("assistant", [ToolCall(f"call_{start}", "tool_0", f'{{"path":"src/{start}.py"}}')]))
        messages.append(Message("tool", [ToolResult(f"call_{start}", [Text(text[start : start + piece])])]))
    return Request("model", messages, tools)


def as_tool_results(text_of, piece=4000):
    return lambda size, seed: agent_request(text_of(size, seed), seed, piece)


def in_one_message(text_of, space):
    """Returns a builder of requests that hold the text in one message, with the secrets spread through it."""

    def request_of(size, seed):
        text, request = text_of(size, seed), agent_request("", seed)
        secrets = f"DB_PASSWORD=hunter-{seed}-two", f"dev{seed}@example.test", "+1 202 555 0143"
        for quarter, secret in enumerate(secrets, 1):
            place = text.index(space, quarter * len(text) // 4)
            text = text[:place] + space + secret + text[place:]
        return replace(request, messages=[Message("user", [Text(text)])])

    return request_of


def body_of(request):
    return msgspec.json.encode(CHAT.encode_request(request, HOSTED, []))


def schema(nested=True):
    def member(kind):
        if kind == 0:
            return {"type": "string", "enum": ENGLISH.words(4), "description": ENGLISH.sentence()}
        if kind == 1:
            return {"type": "integer", "minimum": 0, "maximum": 2**53 - 1, "description": ENGLISH.sentence()}
        if kind == 2 and nested:
            return {"type": "array", "items": schema(nested=False), "description": ENGLISH.sentence()}
        return {"type": "string", "description": ENGLISH.paragraph()}

    members = {"_".join(ENGLISH.words(2)): member(ENGLISH.random_int(0, 5)) for _ in range(ENGLISH.random_int(2, 6))}
    return {"type": "object", "properties": members, "required": list(members)[:2], "additionalProperties": False}


def large_tools(size, seed):
    """Returns a request of which tools take two thirds, as in a coding agent's first turns."""
    Faker.seed(seed)
    request = agent_request(code(size // 3, seed), seed)
    tools = [Tool(f"tool_{index}", ENGLISH.text(1500), schema()) for index in range(size // 4100)]
    return replace(request, tools=tools)


def chat(size, seed):
    text, request = prose(size * 88 // 100, seed), agent_request("", seed)
    turns = [Text(text[start : start + 300]) for start in range(0, len(text), 300)]
    messages = [Message("user" if index % 2 else "assistant", [turn]) for index, turn in enumerate(turns)]
    return replace(request, messages=request.messages + messages)


prose = repeated(lambda _: f"{ENGLISH.paragraph()} “{ENGLISH.sentence()}” It’s so — {ENGLISH.word()}.\n")
TEXTS = {
    "Source code": code,
    "Source code with line numbers": numbered,
    "Source code inside JSON strings": lambda size, seed: json.dumps(code(size, seed))[:size],
    "A server log": repeated(log_line),
    "JSON": repeated(json_row),
    "English prose": prose,
    "Chinese prose": repeated(lambda _: f"{CHINESE.sentence()[:-1]}，{CHINESE.sentence()[:-1]}。\n"),
    "Code and a `.env` of 60 lines": among_code("", setting, 60),
    "Code and 50 contacts": among_code("name,email,phone,city\r\n", contact, 50),
    "An address and a password on every line": repeated(lambda n: f"user{n}@example.test password=pw-{n}x\n"),
}
WORKLOADS = {name: as_tool_results(text_of) for name, text_of in TEXTS.items()} | {
    "Source code in one message": in_one_message(code, "\n"),
    "JSON on one line": in_one_message(lambda size, seed: TEXTS["JSON"](size, seed).replace("\n", " "), " "),
    "Source code in 130 calls": as_tool_results(lambda size, seed: code(size * 65 // 100, seed), 500),
    "A chat of 280 turns": chat,
    "24 large tools": large_tools,
}


def code_sample(half, size):
    """Returns about `size` bytes of source code, as excerpts of 3 KB from files spread evenly over the packages."""
    by_package = {}
    for package, text in sources(half):
        if len(text) > 2 * EXCERPT_CHARS:
            by_package.setdefault(package, []).append(text)
    rng = random.Random(half)
    files = [rng.choice(by_package[package]) for package in rng.choices(sorted(by_package), k=size // EXCERPT_CHARS)]
    starts = [text.rfind("\n", 0, rng.randrange(len(text) - EXCERPT_CHARS)) + 1 for text in files]
    return [text[start : start + EXCERPT_CHARS].rpartition("\n")[0] for text, start in zip(files, starts, strict=True)]
