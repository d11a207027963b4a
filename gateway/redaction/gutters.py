"""What an editor, grep or a diff puts before each line, and so between a name and a value on the next one."""

import re
from collections.abc import Iterable
from itertools import repeat

from minicpm_runtime.gateway.redaction.findings import Span

_NUMBER = r"(?: {0,8}+\d{1,6}+(?:\t|→|: |\| )|(?=[\w./]{0,240}+[:-])[\w./-]{0,200}[./][A-Za-z]\w{0,40}[:-]\d{1,6}[:-])"
LINE_NUMBER = re.compile(rf'(?<![^\n\x01"]){_NUMBER}'.encode())  # a first line may open a JSON string
# Loosely, for landmarks, which are sought in the text as it is shown.
GUTTER = r"(?: *\d+(?:\t|→|[:|])|[\w./-]+[:-]\d+[:-]|[+-])"
SPACE = rf"(?:\s|\n{GUTTER})"
SIGN = r"\n *\d+(?:\t|→|: |\| )|[./][A-Za-z]\w*[:-]\d+[:-]|@@|\*\*\* Add File:"

# A pattern that begins with one literal byte is sought many times faster.
_NUMBERED = {before: re.compile(b"(%s%s)" % (before, _NUMBER.encode())) for before in (b"\n", b'"', b"\x01")}
_TO_SPACES = bytes(byte if bytes([byte]) in _NUMBERED else ord(" ") for byte in range(256))
_HUNK = re.compile(rb"(?:@@|\*\*\* Add File:)[^\n]{0,400}+\n[ +-]")


def without_gutters(shown: bytes, numbered: Iterable[Span]) -> bytes:
    """Spaces take their place, so that no offset changes."""
    blanked = bytearray(shown)
    for start, end in numbered:
        blanked[start:end] = _without_numbers(b"\n" + shown[start:end])[1:]
    text = bytes(blanked)
    if (b"@@" in text or b"*** Add" in text) and _HUNK.search(text):
        text = text.replace(b"\n+", b"\n ").replace(b"\n-", b"\n ")
    return text


def _without_numbers(text: bytes) -> bytes:
    for before, numbered in _NUMBERED.items():
        if before in text:
            pieces = numbered.split(text)
            pieces[1::2] = map(bytes.translate, pieces[1::2], repeat(_TO_SPACES))
            text = b"".join(pieces)
    return text
