"""Handles gutters: the line numbers, file names and signs that an editor, grep or a diff puts before each line."""

import re
from collections.abc import Iterable, Iterator

from minicpm_runtime.gateway.redaction.findings import Finding, Span

_NUMBER = r"(?: {0,8}+\d{1,6}+(?:\t|→|: |\| )|(?=[\w./]{0,240}+[:-])[\w./-]{0,200}[./][A-Za-z]\w{0,40}[:-]\d{1,6}[:-])"
LINE_NUMBER = re.compile(rf'(?<![^\n\x01"]){_NUMBER}'.encode())  # a first line may open a JSON string
# Prefilters read text with its gutters, so one that spans lines allows for a gutter with these looser patterns.
GUTTER = r"(?: *\d+(?:\t|→|[:|])|[\w./-]+[:-]\d+[:-]|[+-])"
SPACE = rf"(?:\s|\n{GUTTER})"
# The prefilter for text that has gutters.
ANY_GUTTER = r'(?:^|[\n\x01"]) *\d+(?:\t|→|: |\| )|[./][A-Za-z]\w*[:-]\d+[:-]|@@|\*\*\* Add File:'

_NUMBER_IN_A_KEY = re.compile(r"(?:\r?\n|\\+n) *\d+(?:\t|\\+t|→|: ?|\| ?)".encode())
_SIGN_IN_A_KEY = re.compile(rb"(?:\r?\n|\\+n)[+-]")
_NUMBERED = re.compile(rf'([\n\x01"])({_NUMBER})'.encode())
_HUNK = re.compile(rb"(?:@@|\*\*\* Add File:)[^\n]{0,400}+\n[ +-]")


def without_gutters(text: bytes, within: Iterable[Span]) -> bytes:
    """Replaces the gutters in these spans with spaces, so that no offset changes."""
    blanked = bytearray(text)
    for start, end in within:
        blanked[start:end] = _NUMBERED.sub(lambda line: line[1] + b" " * len(line[2]), b"\n" + text[start:end])[1:]
    if _HUNK.search(blanked):
        blanked = blanked.replace(b"\n+", b"\n ").replace(b"\n-", b"\n ")
    return bytes(blanked)


def split_at_gutters(text: bytes, findings: list[Finding]) -> Iterator[Finding]:
    """Splits each private key at its gutters, or restoring the key would write them into it."""
    for start, end, kind in findings:
        if kind == "private_key":
            gutter = _SIGN_IN_A_KEY if text.endswith((b"+", b"-"), 0, start) else _NUMBER_IN_A_KEY
            for gap in gutter.finditer(text, start, end):
                if start < gap.start():
                    yield start, gap.start(), kind
                start = gap.end()
        if start < end:
            yield start, end, kind
