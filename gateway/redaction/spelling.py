"""Normalizes text for the detectors, and maps their findings back to the text as it was written.

Normalizing undoes escapes, entities, invisible characters and look-alikes. Each is replaced in place and padded to its
old length, so that an offset in the normalized text can be mapped back by counting the padding before it.
"""

import html.entities
import io
import json
import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import accumulate, islice
from typing import NamedTuple

from minicpm_runtime.gateway.patterns import match_end
from minicpm_runtime.gateway.redaction.findings import MAX_VALUES, Finding, Span, check_value_count

WINDOW_BYTES = 4096  # the prefilter picks detectors for each window of about this size
OVERLAP_BYTES = 400  # between windows; no candidate that spans several lines or words is longer
MAX_MAIL_LINE_BYTES = 76

# UTF-8 never holds these two bytes.
PADDING = b"\xff"  # comes before the character that an escape stands for
NOTHING = b"\xfe"  # fills an escape that stands for no character

# Soft hyphen and odd spaces; digits of Arabic and Indic scripts; zero-width marks, dashes and quotes; full-width forms.
_CHARACTERS = (
    r"\xc2[\xa0\xad]|\xcd\x8f|\xd9[\xa0-\xa9]|\xdb[\xb0-\xb9]|\xe0[\xa5\xa7][\xa6-\xaf]|\xe1\xa0\x8e"
    r"|\xe2\x80[\x80-\x95\x98\x99\x9c\x9d\xaa-\xaf]|\xe2\x81[\x9f-\xa9]|\xe2\x88\x92|\xe3\x80\x80"
    r"|\xef\xb8[\x80-\x8f]|\xef\xbb\xbf|\xef\xbc[\x81-\xbf]|\xef\xbd[\x80-\x9e]|\xf3\xa0[\x80\x81][\x80-\xbf]"
)
_HEX = "[0-9a-fA-F]"
_COLOUR = r"\[[\d;]{0,20}[mK]"
_SURROGATE = rf"(?:u[dD][89abAB]{_HEX}{{2}}\\{{1,8}})?"
_ENCODED = rf"%(?:25)?{_HEX}{{2}}|&(?:#\d{{2,6}}|#[xX]{_HEX}{{2,5}}|[A-Za-z][A-Za-z\d]{{1,30}});|\x1b{_COLOUR}"
# One character as its bytes of UTF-8: in octal as git writes file names, or in hexadecimal as Python writes bytes.
_UTF8_BYTES = rf"3[0-6][0-7](?:\\{{1,8}}2[0-7]{{2}}){{1,3}}|x[c-fC-F]{_HEX}(?:\\{{1,8}}x[89abAB]{_HEX}){{1,3}}"
# A run of backslashes is one escape, so that JSON nested within JSON reads the same.
_BACKSLASHED = rf"""\\\\{{0,63}}(?:u001[bB]{_COLOUR}|{_SURROGATE}u{_HEX}{{4}}|{_UTF8_BYTES}|x{_HEX}{{2}}|['/@\xff])?"""
_ESCAPE = re.compile(f"({_BACKSLASHED}|{_ENCODED}|{_CHARACTERS})".encode())
_FIRST_BYTES = b"\\%&\x1b\xc2\xcd\xd9\xdb\xe0\xe1\xe2\xe3\xef\xf3"  # of all escapes; much faster to seek than _ESCAPE
# These escapes come by the thousand, and are replaced much faster than they are matched.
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
_NUL = re.compile(rb"\xff*+\0")
_NUL_SPACED = re.compile(rb"\0(?:\xff{0,8}+[^\0\xff]\xff{0,8}+\0){3,4096}")  # UTF-16 that was read a byte at a time
_SOFT_BREAK = re.compile(rb"=(?:\\r|\r)?\xff?\n")
_QUOTED_PRINTABLE = re.compile(rb"%s|=(?P<byte>[0-9A-E][0-9A-F]|F[0-4])" % _SOFT_BREAK.pattern)
_WRAPPED_PROSE = re.compile(rb"(?=.{72,75}\Z)(?:\S+ ){4,}\S{0,20}")  # a full line of mail, and no key that ends in `=`
_WORD_END = re.compile(rb"[\n ,]")
_FILLERS = PADDING + NOTHING
_NOTHINGS = re.compile(NOTHING + b"*")


class View(NamedTuple):
    """A text, normalized or as written, and the windows of it that are to be searched."""

    text: bytes
    windows: dict[int, Span]  # by number, which is the same in each view of a text

    def spans(self, numbers: Iterable[int] | None = None) -> list[Span]:
        """Returns what these windows cover, or all windows, with overlapping ones joined."""
        spans: list[Span] = []
        for start, end in filter(None, map(self.windows.get, numbers or self.windows)):
            spans.append((spans.pop()[0] if spans and start < spans[-1][1] else start, end))
        return spans


class NormalizedText:
    """A text with its normalized view, in overlapping windows."""

    def __init__(self, source: bytes) -> None:
        self.source = source
        self._source_view = None
        pieces = [_with_line_feeds(_padded(piece)) for piece in _split(_with_lines_decoded(source))]
        self._padded, windows = b"".join(pieces), _windows(pieces)
        if PADDING not in self._padded and NOTHING not in self._padded:
            self.view = View(self._padded, windows)
            return
        pieces = [piece.replace(PADDING, b"").replace(NOTHING, b"") for piece in pieces]
        self.view = View(b"".join(pieces), _windows(pieces))
        changed = {number: _changed_lines(self._padded, *span) for number, span in windows.items()}
        self._source_view = View(source, {number: span for number, span in changed.items() if span})

    def find(self, search: Callable[[View], Iterable[Finding]]) -> list[Finding]:
        """Searches the normalized view, and the changed lines as written: a `%41` may be part of a secret."""
        found = _limited(search(self.view))
        if self._source_view is None:
            return found
        found = self.map_to_source(found)
        # As written, `\nkim@...` seems to begin with the n. If both views find a value, the normalized one is right.
        ends = {end for _, end, _ in found}
        return found + [
            (start, end, kind)
            for start, end, kind in _limited(search(self._source_view))
            if end not in ends or self.source[start - 1] not in b"\\%"
        ]

    def map_to_source(self, findings: list[Finding]) -> list[Finding]:
        """Converts offsets in the normalized view to offsets in the text as it was written."""
        padded, places, place, read = self._padded, {}, 0, 0
        for offset in sorted({offset for found in findings for offset in found[:2]}):
            ahead, read = offset - read, offset
            while ahead:
                passed, place = place, place + ahead
                ahead = padded.count(PADDING, passed, place) + padded.count(NOTHING, passed, place)
            places[offset] = place
        return [(match_end(_NOTHINGS, padded, places[start]), places[end], kind) for start, end, kind in findings]


def _limited(findings: Iterable[Finding]) -> list[Finding]:
    found = list(islice(findings, MAX_VALUES + 1))
    check_value_count(len(found))
    return found


def _split(text: bytes) -> list[bytes]:
    """Splits a text into long pieces, with the short piece that their windows share between each two."""
    pieces: list[bytes] = []
    start = 0
    while (overlap := _break_after(text, start + WINDOW_BYTES)) and (
        end := _break_after(text, overlap + OVERLAP_BYTES)
    ):
        pieces += text[start:overlap], text[overlap:end]
        start = end
    return [*pieces, text[start:]]


def _break_after(text: bytes, position: int) -> int:
    """Returns the next end of a line or, in a very long line, of a word. Returns 0 if there is none."""
    if line_end := text.find(b"\n", position, position + WINDOW_BYTES) + 1:
        return line_end
    return word_end.end() if (word_end := _WORD_END.search(text, position)) else 0


def _windows(pieces: list[bytes]) -> dict[int, Span]:
    """Returns the span of each long piece together with the short pieces on both sides of it."""
    if len(pieces) == 1:
        return {0: (0, len(pieces[0]))}
    cuts = [0, *accumulate(map(len, pieces), initial=0)]
    return dict(enumerate(zip(cuts[::2], [*cuts[3::2], cuts[-1]], strict=False)))


def _changed_lines(padded: bytes, start: int, end: int) -> Span | None:
    """Returns the span from the first to the last line of a window that normalizing changed."""
    firsts = [first for filler in _FILLERS if (first := padded.find(filler, start, end)) >= 0]
    if not firsts:
        return None
    last = padded.find(b"\n", max(padded.rfind(filler, start, end) for filler in _FILLERS) + 2, end)
    return padded.rfind(b"\n", start, min(firsts)) + 1 or start, end if last < 0 else last + 1


def normalize(value: bytes) -> bytes:
    """Returns a value as the detectors read it."""
    if _ESCAPE.search(value) or b"\0" in value:
        value = _padded(value.replace(*_ESCAPED_LINE_END)).translate(None, _FILLERS)
    return _with_line_feeds(value)


def _with_lines_decoded(text: bytes) -> bytes:
    """Undoes escaped line ends, and then quoted-printable if the text shows that it is in that encoding."""
    text = text.replace(*_ESCAPED_LINE_END)
    is_quoted_printable = b"quoted-printable" in text or any(
        _WRAPPED_PROSE.fullmatch(text[max(end.start() - MAX_MAIL_LINE_BYTES, 0) : end.start()].rpartition(b"\n")[2])
        for end in _SOFT_BREAK.finditer(text)
    )
    return _QUOTED_PRINTABLE.sub(_padded_byte, text) if is_quoted_printable else text


def _padded_byte(escape: re.Match[bytes]) -> bytes:
    byte = bytes.fromhex(escape["byte"].decode()) if escape["byte"] else b""
    return byte.rjust(len(escape[0]), PADDING if byte else NOTHING)


def _without_nuls(spaced: re.Match[bytes]) -> bytes:
    return _NUL.sub(lambda nul: NOTHING * len(nul[0]), spaced[0])


def _with_line_feeds(text: bytes) -> bytes:
    return _LONE_RETURN.sub(b"\n", text) if b"\r" in text else text


def _padded(text: bytes) -> bytes:
    """Replaces each escape with its character, padded to the same length."""
    for old, new in _REPLACEMENTS:
        if old[0] in text:
            text = text.replace(old, new)
    if any(byte in text for byte in _FIRST_BYTES):
        pieces = _ESCAPE.split(text)
        pieces[1::2] = map(_padded_character, pieces[1::2])
        (joined := io.BytesIO()).writelines(pieces)  # `join` would take 80 bytes of memory for each piece
        text = joined.getvalue()
    return _NUL_SPACED.sub(_without_nuls, text)


@lru_cache(maxsize=8192)
def _padded_character(escape: bytes) -> bytes:
    character = _unescaped(escape)[: len(escape)]
    return character.rjust(len(escape), PADDING if character else NOTHING)


def _unescaped(escape: bytes) -> bytes:
    """Returns the character that an escape stands for, as ASCII if it has a look-alike there, or b"" if invisible."""
    if escape.startswith(b"%"):
        return bytes.fromhex(escape[-2:].decode())
    body = escape.replace(b"\\", b"")
    if body.lower().startswith((b"\x1b", b"u001b[")):
        return b""
    if escape.startswith(b"&") and escape[1:2] != b"#":
        character = html.entities.html5.get(escape[1:].decode(), "")
        if len(character) != 1:
            return escape
    elif body == escape:
        character = html.unescape(escape.decode())
    elif body.startswith(b"3") or body.count(b"x") > 1:
        return bytes(int(code, 8) if code[:1] != b"x" else int(code[1:], 16) for code in escape.split(b"\\") if code)
    elif body.startswith((b"u", b"x")):
        character = json.loads(b'"%s"' % body.replace(b"x", b"u00").replace(b"u", b"\\u"))
    else:
        return body or b"\\"
    if len(character) != 1 or unicodedata.category(character) in ("Cf", "Cs"):
        return b""
    plain = str(unicodedata.decimal(character, "")) or unicodedata.normalize("NFKC", character).translate(_LOOK_ALIKES)
    return (plain if plain.isascii() else character).encode()
