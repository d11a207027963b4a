"""Shows that time grows linearly with the text: `python benchmarks/redaction/growth.py [patterns] [functions]`.

`patterns` runs every pattern that the gateway, protocols and core compile, with the methods that the source calls on
it. `functions` runs the whole redactor and the other functions that read long text. The texts are long runs of each
kind of character, alone and after each keyword, and each keyword repeated. To save time, all are tried at a small size
first, and the slowest go on to 100 KB and 1 MB. The exit status is 1 if any grows faster than linearly.
"""

import importlib
import json
import linecache
import re
import string
import sys
import time
from collections import defaultdict
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path
from unittest.mock import patch

import re2

import minicpm_runtime

PACKAGE = Path(minicpm_runtime.__file__).parent
SOURCES = [path for layer in ("gateway", "protocols", "core") for path in sorted((PACKAGE / layer).rglob("*.py"))]
RUNS = [
    *"aA1 \t\n\r\\\"'`.,:;-_/=@#$%&*+<>([{|\0é中",
    *("\r\n", "\n ", "a ", "a1", "aB3", "a.", "a,", "a/", "1 ", "- ", "\\n", "%41", "\u200b"),
]
REPEATED_WITH = ["", " ", "\n", "x9-Qz7w\n"]
TRIAL_BYTES, SMALL_BYTES, LARGE_BYTES = 6_000, 100_000, 1_000_000
# Time grows as size to this power: 1 if linear, 2 if quadratic. Caches and fresh memory add a little at each new size.
HIGHEST_EXPONENT = 1.5
CONFIRMING_BYTES = 4_000_000  # tried only when the step to 1 MB looks too steep
NOISE_SECONDS = 0.02
TOO_SLOW_SECONDS = 1.5  # after this, no larger size is tried

# These patterns could backtrack on long text, and are never given any.
SHORT_TEXT_ONLY = {
    "assignments._LATER_NAME",  # 80 bytes
    "assignments._OTHER_PASS",  # 120 bytes
    "prose._BEGINS_A_LINE",  # 80 bytes
    "operator._TOKEN",  # a pattern in the config
}


def text_of(keyword, unit, size):
    """Returns a long run that ends in another character, since a pattern backtracks most when it fails late."""
    return keyword + unit * (size // len(unit.encode())) + "~"


def seconds(function, keyword, unit, size):
    text = text_of(keyword, unit, size)
    started = time.process_time()
    function(text)
    return time.process_time() - started


def worst_growth(function, keywords, finalists):
    """Returns (is superlinear, seconds at 1 MB, seconds at 100 KB, keyword, unit) for the slowest texts."""
    runs = product(["", *keywords], RUNS)
    repeats = (("", keyword + gap) for keyword, gap in product(keywords, REPEATED_WITH))
    results = []
    for shapes in (runs, repeats):
        for shape in sorted(shapes, key=lambda shape: -seconds(function, *shape, TRIAL_BYTES))[:finalists]:
            small = seconds(function, *shape, SMALL_BYTES)
            large = seconds(function, *shape, LARGE_BYTES) if small < TOO_SLOW_SECONDS else float("inf")
            is_superlinear = large > max(NOISE_SECONDS, small * (LARGE_BYTES / SMALL_BYTES) ** HIGHEST_EXPONENT)
            if is_superlinear and large < TOO_SLOW_SECONDS:
                allowed = large * (CONFIRMING_BYTES / LARGE_BYTES) ** HIGHEST_EXPONENT
                is_superlinear = seconds(function, *shape, CONFIRMING_BYTES) > allowed
            results.append((is_superlinear, large, small, *shape))
    return sorted(results, reverse=True)


def compiled_patterns():
    """Imports the three layers, and returns each pattern that they compile, with its file and the name it is given."""
    found = {}

    def recording(compile_pattern, *arguments, **options):
        pattern, frame = compile_pattern(*arguments, **options), sys._getframe(1)
        if Path(frame.f_code.co_filename) in SOURCES:
            line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
            found.setdefault(pattern, (Path(frame.f_code.co_filename), line.split()[0]))
        return pattern

    with (
        patch("re.compile", partial(recording, re.compile)),
        patch("re2.compile", partial(recording, re2.compile)),
    ):
        for path in SOURCES:
            if path.stem != "__main__":
                importlib.import_module(".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts))
    return found


def keywords_of(pattern):
    """Returns, for each unbounded repeat in a pattern, a short text that takes a match as far as that repeat."""
    source = pattern.pattern if isinstance(pattern.pattern, str) else pattern.pattern.decode(errors="replace")
    if not isinstance(pattern, re.Pattern):  # into Python's syntax
        source = re.sub(r"\\x\{(\w+)\}", lambda code: chr(int(code[1], 16)), source).replace(r"\z", r"\Z")
    keywords = []

    def extended(text, items):
        for operation, argument in items:
            if operation.name.endswith("_REPEAT"):
                fewest, most, body = argument
                keywords.extend([text] if most == re._parser.MAXREPEAT else [])
                text += extended(text, body)[len(text) :] * fewest
            elif operation.name == "BRANCH":
                text = min([extended(text, branch) for branch in argument[1]], key=len)
            elif operation.name in ("SUBPATTERN", "ATOMIC_GROUP"):
                text = extended(text, argument[-1] if operation.name == "SUBPATTERN" else argument)
            elif operation.name == "LITERAL":
                text += chr(argument)
            elif operation.name in ("IN", "ANY", "NOT_LITERAL"):
                one = re._compiler.compile(re._parser.SubPattern(items.state, [(operation, argument)]))
                text += next(filter(one.match, string.printable), "中")
        return text

    keywords.append(extended("", re._parser.parse(source, getattr(pattern, "flags", 0) & re.VERBOSE)))
    return list(dict.fromkeys(filter(None, keywords)))


def apply(pattern, methods, text):
    text = text if isinstance(pattern.pattern, str) else text.encode()
    for method in methods:
        if method == "finditer":
            sum(1 for _ in pattern.finditer(text))
        else:
            getattr(pattern, method)(text)


def patterns():
    """Yields a name, a function of a text, and its keywords. A pattern that is only passed on is tried with `match`."""
    calls = defaultdict(set)
    for path in SOURCES:
        source = path.read_text("utf-8")
        for name, method in re.findall(r"(\w+)\.(\w*match|search|sub|split|findall|finditer)\b", source):
            scope = path if name.startswith("_") else None
            calls[scope, name].add(method if method.endswith(("match", "search")) else "finditer")
    for pattern, (path, name) in compiled_patterns().items():
        if f"{path.stem}.{name}" not in SHORT_TEXT_ONLY:
            methods = calls[path, name] or calls[None, name] if name.isupper() else None
            methods = (methods or {"match"}) if isinstance(pattern, re.Pattern) else {"finditer"}
            yield f"{path.stem}.{name}", partial(apply, pattern, methods), keywords_of(pattern)


def functions():
    # Imported late, so that compiled_patterns sees these modules load.
    from cases import OPERATORS, cases
    from measure import redact_afresh

    from minicpm_runtime.core.conversation import Message, Request, Text, ToolCall, ToolResult
    from minicpm_runtime.core.validation import violation
    from minicpm_runtime.gateway.redaction.findings import RedactionError
    from minicpm_runtime.gateway.redaction.memory import ValueMemory
    from minicpm_runtime.gateway.redaction.redactor import Redactor
    from minicpm_runtime.gateway.redaction.settings import RedactionSettings
    from minicpm_runtime.gateway.strategies.signals import read_signals

    def redact(text):
        with suppress(RedactionError):  # too many values
            redact_afresh(redactor, text)

    # The text before a secret leads deep into the detectors that find it. One is kept for each set of detectors.
    redactor, keywords = Redactor(RedactionSettings(**OPERATORS), ValueMemory(), b"a key"), {}
    for _, pieces in cases("seen"):
        text = "".join(pieces).encode()
        finders = [each for each in redactor.scanner.detectors if any(each.find(text, [(0, len(text))]))]
        keywords.setdefault(tuple(finders), pieces[0][-200:] or "key ")
    yield "the redactor", redact, [*keywords.values(), "Password:", "kind: Secret\ndata:\n", "Project"]

    redacted = redactor.redact(Request("model", [Message("user", [Text("password=Hx7$kL2x")])]))
    mask = redacted.request.messages[0].parts[0].text.removeprefix("password=")
    openings = [f"```{language}\n{mask} " for language in ("sh", "yaml", "env", "py", "js", "xml", "csv", "diff")]
    keywords = [mask, f"https://{mask}", f'"{mask}', f"```sh\ncat <<A\n{mask}", *openings]
    yield "restoring", lambda text: redacted.restore_text(text + mask), keywords

    def route(text):
        call, result = ToolCall("call", "bash", json.dumps({"command": text})), ToolResult("call", [Text(text)], True)
        passed = ToolResult("call", [Text(f"{text} passed")])
        request = Request("model", [Message("assistant", [call]), Message("tool", [result, result, passed])])
        return read_signals(request, window=3, kinds={}).tests_passed

    yield "routing signals", route, ["sed ", "git -c ", "python ", "a=b ", "TypeError:", "panic: ", "exit code"]

    def validate(text):
        nested = r"^(\w+\s?)+$"
        schema = {"patternProperties": {nested: {}}, "additionalProperties": {"pattern": nested}}
        violation(schema, {text: text})
        violation({"uniqueItems": True}, [{"id": number} for number in range(len(text) // 20)])

    yield "schema validation", validate, []


def main():
    parts = {"patterns": (patterns, 1), "functions": (functions, 4)}
    failed = False
    print(f"{'ms of CPU, on the slowest text':36} {'100 KB':>8} {'1 MB':>8}")
    for subjects, finalists in [parts[name] for name in parts if name in sys.argv] or parts.values():
        for name, function, keywords in subjects():
            results = worst_growth(function, keywords, finalists)
            for is_superlinear, large, small, keyword, unit in [each for each in results if each[0]] or results[:1]:
                text = f"{keyword!r} + {unit!r} * n{'  NOT LINEAR' * is_superlinear}"
                print(f"{name:36} {small * 1e3:8.1f} {large * 1e3:8.1f}  {text}", flush=True)
                failed |= is_superlinear
    sys.exit(failed)


if __name__ == "__main__":
    main()
