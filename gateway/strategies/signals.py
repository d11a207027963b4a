"""Reads how an agent's run is going from its latest tool calls and results."""

import math
from itertools import islice

from msgspec import Struct

from minicpm_runtime.core.conversation import Request, Text, ToolCall, ToolResult
from minicpm_runtime.gateway.strategies.history import newest_first, text_of
from minicpm_runtime.gateway.strategies.tool_kinds import Kind, kind_of, lowered, pattern

CRITICAL, HARD, SOFT = 1.0, 0.7, 0.3
_DEEP_RUN_MESSAGES = 8  # a shorter run is too young to count as stuck
_SIGNAL_WEIGHT = 0.5  # one full signal then scores 0.46, and two score 0.76

# All are matched against lower-case text.
_SEVERITIES = {
    CRITICAL: "out of memory|memoryerror|cannot allocate memory",
    HARD: (
        r"traceback \(most recent call last\)|connection ?refused|econnrefused|no module named"
        r"|(?:import|modulenotfound|value|syntax|filenotfound)error:|assertionerror|command not found|not found\r?\n"
        r"|timed out|timeouterror|timeout expired|deadline exceeded|no such file or directory|file does not exist"
        r"|error\[e\d+\]|error: could not compile|compilation failed"  # Rust
        r"|(?:type|reference|range)error:.*\n\s+at "  # JavaScript
        r"|panic: (?s:.*)\ngoroutine \d"  # Go
        r"|error: patch failed|patch does not apply|hunk #\d+ failed|invalid context|apply_patch verification failed"
    ),
    SOFT: r"returned non-zero|exit(?:ed with)? (?:code|status)[:= ]*0*[1-9]",
}
_DIAGNOSIS = "error|exception|fail|panic|refused|timed out|timeout|deadline|not found|no such|not exist|no module"
_INCIDENTAL = r"\S*[/\\]\S*|\d+"
_PASSING = r" passed|tests pass|test result: ok|✓ "
_FAILING = r"error:|fatal:|assertion ?failed|✗ |\b0*[1-9]\d* +(?:failed|failures?|errors?)\b"
_COMPACTED = b"session is being continued"
_DIAGNOSIS_BYTES = 400


class Signals(Struct):
    severity: float
    spinning: bool
    exploring: bool
    production: float
    repeated_failure: bool
    compacted: bool
    since_failure: list[bytes]  # the clean results that end the window

    @property
    def tests_passed(self) -> bool:
        return any(pattern(_PASSING).search(text) and not pattern(_FAILING).search(text) for text in self.since_failure)

    @property
    def score(self) -> float:
        """A score from -1 to 1, which is positive if the run is in trouble and negative if it is productive."""
        return math.tanh(_SIGNAL_WEIGHT * (self.severity / HARD + self.spinning + self.exploring - self.production))


def read_signals(request: Request, window: int, kinds: dict[str, Kind]) -> Signals:
    outputs = ((text_of(result), result.is_error) for result in newest_first(request, ToolResult))
    recent = list(islice(((text, flagged) for text, flagged in outputs if text or flagged), window))
    texts = [lowered(text) for text, _ in recent]
    severities = [max(_severity(text), HARD * flagged) for text, (_, flagged) in zip(texts, recent, strict=True)]
    failures = [text for text, severity in zip(texts, severities, strict=True) if severity >= HARD]
    since_failure = texts[: next((index for index, severity in enumerate(severities) if severity), None)]

    calls = [kind_of(call, kinds) for call in islice(newest_first(request, ToolCall), window)]
    writes, reads = calls.count("mutate"), calls.count("observe") + calls.count("plan")
    deep = sum(message.role != "system" for message in request.messages) >= _DEEP_RUN_MESSAGES
    idle = deep and not writes and "new" not in calls
    return Signals(
        severity=max(severities, default=0.0),
        spinning=idle and not reads,
        exploring=idle and reads > 0,
        production=writes / (writes + reads) if writes else 0.0,
        repeated_failure=len(failures) > 1 and len(set(map(_fingerprint, failures))) < len(failures),
        compacted=any(_COMPACTED in lowered(part.text) for part in newest_first(request, Text)),
        since_failure=since_failure,
    )


def _severity(text: bytes) -> float:
    return next((severity for severity, source in _SEVERITIES.items() if pattern(source).search(text)), 0.0)


def _fingerprint(text: bytes) -> bytes:
    """Returns the first line that says what went wrong, without the paths and numbers that vary between runs."""
    found = pattern(_DIAGNOSIS).search(text)
    start = text.rfind(b"\n", 0, found.start()) + 1 if found else 0
    diagnosis = text[start : start + _DIAGNOSIS_BYTES]
    return b" ".join(pattern(_INCIDENTAL).sub(b"", diagnosis.partition(b"\n")[0] if found else diagnosis).split())
