"""Texts of a given size, of the kinds that agents send. Each takes the size in bytes and a seed."""

import csv
import io
import json
import sysconfig
import zlib
from functools import cache
from pathlib import Path

from faker import Faker

ENGLISH, CHINESE = Faker("en_US"), Faker("zh_CN")


def sources(half=1):
    """The installed packages' Python files. The detectors were tuned on half 0."""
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


WORKLOADS = {
    "Source code": code,
    "Source code with line numbers": numbered,
    "Source code inside JSON strings": lambda size, seed: json.dumps(code(size, seed))[:size],
    "A server log": repeated(log_line),
    "JSON": repeated(json_row),
    "English prose": repeated(lambda _: f"{ENGLISH.paragraph()} “{ENGLISH.sentence()}” It’s so — {ENGLISH.word()}.\n"),
    "Chinese prose": repeated(lambda _: f"{CHINESE.sentence()[:-1]}，{CHINESE.sentence()[:-1]}。\n"),
    "Code and a `.env` of 60 lines": among_code("", setting, 60),
    "Code and 50 contacts": among_code("name,email,phone,city\r\n", contact, 50),
    "An address and a password on every line": repeated(lambda n: f"user{n}@example.test password=pw-{n}x\n"),
}
