"""Measures redaction: `python benchmarks/redaction/measure.py [cases] [recall] [false-positives] [cost] [--show]`."""

import statistics
import sys
import time
from collections import Counter, defaultdict
from itertools import count, islice, product

from cases import OPERATORS, cases, left_of
from workloads import WORKLOADS, body_of, sources

from minicpm_runtime.core.conversation import Message, Request, Text
from minicpm_runtime.gateway.redaction.memory import ValueMemory
from minicpm_runtime.gateway.redaction.redactor import Redactor
from minicpm_runtime.gateway.redaction.scanner import Scan
from minicpm_runtime.gateway.redaction.settings import RedactionSettings

SHOW = "--show" in sys.argv
ROUNDS = 5
FILLINGS = 10
SETTINGS = RedactionSettings()
REDACTOR = Redactor(SETTINGS, ValueMemory(), key=b"a key for measuring")
SCANNER = REDACTOR.scanner


def findings(text):
    scan = Scan([("", text)], set())
    scan.run(SCANNER.find)
    return scan.findings().get(0, [])


def redact_afresh(redactor, text):
    """Masks a text with no help from the values or findings of earlier ones."""
    redactor.memory = ValueMemory()
    redactor.scanner.cache.clear()
    return redactor.redact(Request("model", [Message("user", [Text(text)])])).request.messages[0].parts[0].text


def recall_by_case():
    """Prints the share of cases in which no secret is left. Each case is filled ten times."""
    redactor = Redactor(RedactionSettings(**OPERATORS), ValueMemory(), key=b"a key for measuring")
    for name in ("seen", "unseen"):
        found, total = Counter(), Counter()
        for kind, pieces in (case for seed in range(FILLINGS) for case in cases(name, seed)):
            left = left_of(pieces, redact_afresh(redactor, "".join(pieces)))
            total.update((kind, "all"))
            found.update(() if left else (kind, "all"))
            if SHOW and left:
                print(f"  missed {kind}: {''.join(pieces)[:120]!r}")
        for kind in total:
            print(f"{name:7} {kind:20} {total[kind] // FILLINGS:4} cases {found[kind] / total[kind]:7.1%}")


def recall():
    """Prints the share of generated values that are masked whole."""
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
    """Counts every mask in the installed packages' code, though the addresses there are mostly real ones."""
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


def milliseconds(request, afresh=True):
    """Returns the CPU time to mask a request and check its outgoing bytes."""
    if afresh:
        REDACTOR.memory = ValueMemory()
        SCANNER.cache.clear()
    started = time.process_time()
    redacted = REDACTOR.redact(request)
    masking = time.process_time() - started
    body = body_of(redacted.request)
    started = time.process_time()
    redacted.check(body)
    return (masking + time.process_time() - started) * 1000


def cost():
    """Prints each workload's best round, since other work on the machine only adds time. No text is used twice."""
    seeds, small, large = count(), defaultdict(list), defaultdict(list)
    for _, (name, request_of) in product(range(ROUNDS), WORKLOADS.items()):
        small[name].append(medians(request_of, 100_000, islice(seeds, 9)))
        large[name].append(medians(request_of, 1_000_000, islice(seeds, 1)))
    print(f"{'ms':42} {'100 KB':>8} {'again':>8} {'1 MB':>8}")
    for name, rounds in small.items():
        first, again = map(min, zip(*rounds, strict=True))
        print(f"{name:42} {first:8.1f} {again:8.1f} {min(large[name])[0]:8.0f}")


def medians(request_of, size, seeds):
    """Returns the median time for new requests, and for the same ones again, as on a next turn."""
    requests = [request_of(size, seed) for seed in seeds]
    times = [(milliseconds(request), milliseconds(request, afresh=False)) for request in requests]
    return [statistics.median(column) for column in zip(*times, strict=True)]


if __name__ == "__main__":
    parts = {"cases": recall_by_case, "recall": recall, "false-positives": false_positives, "cost": cost}
    for part in [name for name in sys.argv if name in parts] or parts:
        parts[part]()
