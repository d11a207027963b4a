"""What an editor, grep or a diff puts before each line, and so between a name and a value on the next one."""

import re

_NUMBER = r"(?: {0,8}\d{1,6}(?:\t|→|: |\| )|[\w./-]{0,200}[./][A-Za-z]\w{0,40}[:-]\d{1,6}[:-])"
LINE_NUMBER = re.compile(rf'(?<![^\n\x01"]){_NUMBER}'.encode())  # a first line may open a JSON string
# Loosely, for landmarks, which are sought in the text as it is shown.
GUTTER = r"(?: *\d+(?:\t|→|[:|])|[\w./-]+[:-]\d+[:-]|[+-])"
SPACE = rf"(?:\s|\n{GUTTER})"

_BEGINS_A_LINE = re.compile(rf"\n{_NUMBER}".encode())
_NUMBERED = re.compile(rf'([\n\x01"])({_NUMBER})'.encode())  # many times faster than looking behind
_HUNK = re.compile(rb"(?:@@|\*\*\* Add File:)[^\n]{0,400}+\n[ +-]")


def without_gutters(text: bytes) -> bytes:
    """Spaces take their place, so that no offset changes."""
    if _BEGINS_A_LINE.search(text):
        pieces = _NUMBERED.split(b"\n" + text)
        pieces[2::3] = [b" " * len(gutter) for gutter in pieces[2::3]]
        text = b"".join(pieces)[1:]
    if (b"@" in text or b"*** Add" in text) and _HUNK.search(text):
        text = text.replace(b"\n+", b"\n ").replace(b"\n-", b"\n ")
    return text
