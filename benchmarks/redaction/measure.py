"""Measures redaction: `python benchmarks/redaction/measure.py [cases] [recall] [false-positives] [cost] [--show]`."""

import statistics
import sys
import time
from collections import Counter
from itertools import count, islice

import msgspec
from cases import OPERATORS, cases, left_of
from workloads import WORKLOADS, code, sources

from minicpm_runtime.conversation import Message, Request, Text, Tool, ToolCall, ToolResult
from minicpm_runtime.gateway.protocols.chat import CHAT
from minicpm_runtime.gateway.redaction.memory import Memory
from minicpm_runtime.gateway.redaction.redactor import Redactor
from minicpm_runtime.gateway.redaction.scanner import Scan
from minicpm_runtime.gateway.redaction.settings import RedactionSettings

SHOW = "--show" in sys.argv
ROUNDS = 5
FILLINGS = 10
SETTINGS = RedactionSettings()
REDACTOR = Redactor(SETTINGS, key=b"a key for measuring")
SCANNER = REDACTOR.scanner


def findings(text):
    scan = Scan([("", text)], set())
    scan.look(SCANNER.find)
    return scan.findings().get(0, [])


def recall_by_case():
    """Each case is filled ten times, and counts when none of its secrets is left, with no help from another case."""
    redactor = Redactor(RedactionSettings(**OPERATORS), key=b"a key for measuring")
    for name in ("seen", "unseen"):
        found, total = Counter(), Counter()
        for kind, pieces in (case for seed in range(FILLINGS) for case in cases(name, seed)):
            redactor.memory = Memory()
            request = redactor.redact(Request("model", [Message("user", [Text("".join(pieces))])])).request
            left = left_of(pieces, request.messages[0].parts[0].text)
            total.update((kind, "all"))
            found.update(() if left else (kind, "all"))
            if SHOW and left:
                print(f"  missed {kind}: {''.join(pieces)[:120]!r}")
        for kind in total:
            print(f"{name:7} {kind:20} {total[kind] // FILLINGS:4} cases {found[kind] / total[kind]:7.1%}")


def recall():
    """A value counts only when all of it is masked, with no help from an earlier sighting."""
    from samples import samples

    found, total = Counter(), Counter()
    for kind, before, value, after in samples():
        start = len(before.encode())
        end = start + len(value.encode())
        hit = any(first <= start and end <= last for first, last, _ in findings(before + value + after))
        total[kind] += 1
        found[kind] += hit
        if SHOW and not hit:
            print(f"  missed {kind}: {(before + value + after)[:120]!r}")
    for kind in total:
        print(f"{kind:40} {found[kind]:5}/{total[kind]:<5} {found[kind] / total[kind]:7.1%}")


def false_positives():
    """Every mask in published code is counted, though the addresses are mostly real ones."""
    masks, packages, size, files, touched = Counter(), set(), 0, 0, 0
    for package, text in sources(0 if "--tuning-half" in sys.argv else 1):
        data, found = text.encode(), findings(text)
        packages.add(package)
        size, files, touched = size + len(data), files + 1, touched + any(kind != "email" for _, _, kind in found)
        for start, end, kind in found:
            masks[kind] += 1
            if SHOW:
                print(
                    f"  {kind}: {data[max(start - 30, 0) : start]!r} {data[start:end][:50]!r} {data[end : end + 8]!r}"
                )
    print(f"{len(packages)} packages, {files} files, {size / 1e6:.1f} MB; {touched} files have a mask but for e-mail")
    for kind, number in masks.most_common():
        print(f"{kind:16} {number:5} {number / size * 1e6:6.2f} a MB")


def agent_request(text, number, piece=4000):
    """Twenty tools, and a history of files read in pieces, with a few secrets among them."""
    path = {"type": "object", "properties": {"path": {"type": "string", "description": "Where the file is."}}}
    tools = [Tool(f"tool_{index}", f"Does job {index} on a file of the project.", path) for index in range(20)]
    opening = f"DB_PASSWORD=hunter-{number}-two\nMail dev{number}@example.test or ring +1 202 555 0143."
    messages = [Message("user", [Text(opening)])]
    for start in range(0, len(text), piece):
        messages.append(Message("assistant", [ToolCall(f"call_{start}", "tool_0", f'{{"path":"src/{start}.py"}}')]))
        messages.append(Message("tool", [ToolResult(f"call_{start}", [Text(text[start : start + piece])])]))
    return Request("model", messages, tools)


def milliseconds(request, afresh=True):
    """Of this process's CPU, to mask and then to check the outgoing bytes."""
    if afresh:
        REDACTOR.memory = Memory()
        SCANNER.judged.clear()
    started = time.process_time()
    redacted = REDACTOR.redact(request)
    masking = time.process_time() - started
    body = msgspec.json.encode(CHAT.encode_request(redacted.request, False, []))
    started = time.process_time()
    redacted.check(body)
    return (masking + time.process_time() - started) * 1000


def cost():
    """Other work on the machine only ever adds, so the best round counts. No round repeats another's text."""
    seeds = count()
    print(f"{'ms':42} {'100 KB':>8} {'again':>8} {'1 MB':>8}")
    rows = [(name, text_of, 4000) for name, text_of in WORKLOADS.items()]
    for name, text_of, piece in [*rows, ("Source code in one piece", code, 1_000_000)]:
        small = [medians(text_of, 100_000, piece, islice(seeds, 9)) for _ in range(ROUNDS)]
        large = [medians(text_of, 1_000_000, piece, islice(seeds, 1)) for _ in range(ROUNDS)]
        print(f"{name:42} {min(small)[0]:8.1f} {min(again for _, again in small):8.1f} {min(large)[0]:8.0f}")


def medians(text_of, size, piece, seeds):
    """For requests that are new, and for the same again, as the history of a next turn is."""
    requests = [agent_request(text_of(size, seed), seed, piece) for seed in seeds]
    times = [(milliseconds(request), milliseconds(request, afresh=False)) for request in requests]
    return [statistics.median(column) for column in zip(*times, strict=True)]


if __name__ == "__main__":
    parts = {"cases": recall_by_case, "recall": recall, "false-positives": false_positives, "cost": cost}
    for part in [name for name in sys.argv if name in parts] or parts:
        parts[part]()
