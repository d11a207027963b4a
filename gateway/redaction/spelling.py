"""Reads text plainly: with its escapes, invisible characters and look-alikes undone."""

import html
import io
import json
import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import accumulate, islice
from typing import NamedTuple

from minicpm_runtime.gateway.patterns import compile_pattern
from minicpm_runtime.gateway.redaction.findings import MAX_VALUES, Finding, Span, end_of, limit_values

WINDOW_BYTES = 4096
SEAM_BYTES = 400  # no candidate of several lines is longer, nor one of several words in a very long line

# A disguise is replaced in place, filled out to its own length with bytes that UTF-8 never holds.
PADDING = b"\xff"  # before the character that a disguise stands for
NOTHING = b"\xfe"  # where it stands for none

# Soft hyphen and odd spaces; digits of Arabic and Indic scripts; zero-width marks, dashes and quotes; full-width forms.
_CHARACTERS = (
    r"\xc2[\xa0\xad]|\xcd\x8f|\xd9[\xa0-\xa9]|\xdb[\xb0-\xb9]|\xe0[\xa5\xa7][\xa6-\xaf]|\xe1\xa0\x8e"
    r"|\xe2\x80[\x80-\x95\x98\x99\x9c\x9d\xaa-\xaf]|\xe2\x81[\x9f-\xa9]|\xe2\x88\x92|\xe3\x80\x80"
    r"|\xef\xb8[\x80-\x8f]|\xef\xbb\xbf|\xef\xbc[\x81-\xbf]|\xef\xbd[\x80-\x9e]|\xf3\xa0[\x80\x81][\x80-\xbf]"
)
_HEX = "[0-9a-fA-F]"
_COLOUR = r"\[[\d;]{0,20}[mK]"
_SURROGATE = rf"(?:u[dD][89abAB]{_HEX}{{2}}\\{{1,8}})?"
_ENCODED = rf"%(?:25)?{_HEX}{{2}}|&(?:#\d{{2,5}}|#x{_HEX}{{2,4}}|quot|apos|amp|lt|gt|nbsp|commat);|\x1b{_COLOUR}"
# A run of backslashes is one escape, so that JSON nested within JSON reads the same.
_ESCAPED = rf"""\\\\{{0,63}}(?:u001[bB]{_COLOUR}|{_SURROGATE}u{_HEX}{{4}}|x{_HEX}{{2}}|['/@\xff])?"""
_DISGUISE = re.compile(f"({_ESCAPED}|{_ENCODED}|{_CHARACTERS})".encode())
_ANY_DISGUISE = compile_pattern(rf"\\|{_ENCODED}|{_CHARACTERS}", latin1=True)
_FIRST_BYTES = b"\\%&\x1b\xc2\xcd\xd9\xdb\xe0\xe1\xe2\xe3\xef\xf3"  # a byte is sought many times faster than a pattern
# These come by the thousand, and are replaced much faster than they are matched.
_ESCAPED_LINE_END = rb"\n", PADDING + b"\n"
_COMMON = {
    r"\"": '"',
    r"\r": "\r",
    r"\t": "\t",
    "%20": " ",
    "，": ",",
    "’": "'",
    "“": '"',
    "”": '"',
    "—": "-",
}
_REPLACEMENTS = [(old.encode(), new.encode().rjust(len(old.encode()), PADDING)) for old, new in _COMMON.items()]
_LOOK_ALIKES = str.maketrans("‐‑‒–—―−‘’“”", "-------''\"\"", "\u034f" + "".join(map(chr, range(0xFE00, 0xFE10))))
_LONE_RETURN = re.compile(rb"\r(?![\r\xfe\xff]{0,16}\n)")  # the line end of Excel's "Macintosh" files
_PAUSE = re.compile(rb"[\n ,]")
_FILLERS = PADDING + NOTHING
_PAST_NOTHING = re.compile(NOTHING + b"*")


class View(NamedTuple):
    text: bytes
    windows: dict[int, Span]  # by number, which is the same in each view of a text

    def spans(self, numbers: Iterable[int] | None = None) -> list[Span]:
        """What these windows cover, or all of them."""
        spans: list[Span] = []
        for start, end in filter(None, map(self.windows.get, numbers or self.windows)):
            spans.append((spans.pop()[0] if spans and start < spans[-1][1] else start, end))
        return spans


class Reading:
    """A text in windows, each of which shares a seam with the next."""

    def __init__(self, source: bytes) -> None:
        self.source = source
        self._written = None
        pieces = [_with_line_feeds(_padded(piece)) for piece in _cut(source.replace(*_ESCAPED_LINE_END))]
        self._padded, windows = b"".join(pieces), _windows(pieces)
        if PADDING not in self._padded and NOTHING not in self._padded:
            self.plain = View(self._padded, windows)
            return
        pieces = [piece.replace(PADDING, b"").replace(NOTHING, b"") for piece in pieces]
        self.plain = View(b"".join(pieces), _windows(pieces))
        changed = {number: _changed_lines(self._padded, *span) for number, span in windows.items()}
        self._written = View(source, {number: span for number, span in changed.items() if span})

    def find(self, search: Callable[[View], Iterable[Finding]]) -> list[Finding]:
        """The lines that change are read as written too: a backslash or a `%41` may be part of a secret."""
        plain = _limited(search(self.plain))
        if self._written is None:
            return plain
        plain = plain and self._in_source(plain)
        # Read as written, `\nkim@...` begins with the n. The plain reading knows better.
        ends = {end for _, end, _ in plain}
        return plain + [
            (start, end, kind)
            for start, end, kind in _limited(search(self._written))
            if end not in ends or self.source[start - 1] not in b"\\%"
        ]

    def _in_source(self, findings: list[Finding]) -> list[Finding]:
        padded, places, place, read = self._padded, {}, 0, 0
        for offset in sorted({offset for found in findings for offset in found[:2]}):
            ahead, read = offset - read, offset
            while ahead:
                passed, place = place, place + ahead
                ahead = padded.count(PADDING, passed, place) + padded.count(NOTHING, passed, place)
            places[offset] = place
        return [(end_of(_PAST_NOTHING, padded, places[start]), places[end], kind) for start, end, kind in findings]


def _limited(findings: Iterable[Finding]) -> list[Finding]:
    found = list(islice(findings, MAX_VALUES + 1))
    limit_values(len(found))
    return found


def _cut(text: bytes) -> list[bytes]:
    """Into long pieces with a seam between each two."""
    pieces: list[bytes] = []
    start = 0
    while (seam := _break_after(text, start + WINDOW_BYTES)) and (end := _break_after(text, seam + SEAM_BYTES)):
        pieces += text[start:seam], text[seam:end]
        start = end
    return [*pieces, text[start:]]


def _break_after(text: bytes, position: int) -> int:
    """A line's end or, in a very long line, a word's. 0 if there is none."""
    if line_end := text.find(b"\n", position, position + WINDOW_BYTES) + 1:
        return line_end
    return pause.end() if (pause := _PAUSE.search(text, position)) else 0


def _windows(pieces: list[bytes]) -> dict[int, Span]:
    if len(pieces) == 1:
        return {0: (0, len(pieces[0]))}
    cuts = [0, *accumulate(map(len, pieces), initial=0)]
    return dict(enumerate(zip(cuts[::2], [*cuts[3::2], cuts[-1]], strict=False)))


def _changed_lines(padded: bytes, start: int, end: int) -> Span | None:
    firsts = [first for filler in _FILLERS if (first := padded.find(filler, start, end)) >= 0]
    if not firsts:
        return None
    last = padded.find(b"\n", max(padded.rfind(filler, start, end) for filler in _FILLERS) + 2, end)
    return padded.rfind(b"\n", start, min(firsts)) + 1 or start, end if last < 0 else last + 1


def plainly(value: bytes) -> bytes:
    if _DISGUISE.search(value):
        value = _padded(value.replace(*_ESCAPED_LINE_END)).translate(None, _FILLERS)
    return _with_line_feeds(value)


def _with_line_feeds(text: bytes) -> bytes:
    return _LONE_RETURN.sub(b"\n", text) if b"\r" in text else text


def _padded(text: bytes) -> bytes:
    for old, new in _REPLACEMENTS:
        if old[0] in text:
            text = text.replace(old, new)
    starts = [start for start in map(text.find, _FIRST_BYTES) if start >= 0]
    if not starts or not (first := _ANY_DISGUISE.search(text, min(starts))):
        return text
    pieces = _DISGUISE.split(text[first.start() :])
    pieces[1::2] = map(_padded_meaning, pieces[1::2])
    (rest := io.BytesIO()).writelines(pieces)  # `join` would take 80 bytes for each
    return text[: first.start()] + rest.getvalue()


@lru_cache(maxsize=8192)
def _padded_meaning(disguise: bytes) -> bytes:
    meaning = _meaning(disguise)[: len(disguise)]
    return meaning.rjust(len(disguise), PADDING if meaning else NOTHING)


def _meaning(disguise: bytes) -> bytes:
    if disguise.startswith(b"%"):
        return bytes.fromhex(disguise[-2:].decode())
    escape = disguise.replace(b"\\", b"")
    if escape.lower().startswith((b"\x1b", b"u001b[")):
        return b""
    if escape == disguise:
        character = html.unescape(disguise.decode())
    elif escape.startswith((b"u", b"x")):
        character = json.loads(b'"%s"' % escape.replace(b"x", b"u00").replace(b"u", b"\\u"))
    else:
        return escape or b"\\"
    if len(character) != 1 or unicodedata.category(character) in ("Cf", "Cs"):
        return b""
    plain = str(unicodedata.decimal(character, "")) or unicodedata.normalize("NFKC", character).translate(_LOOK_ALIKES)
    return (plain if plain.isascii() else character).encode()
