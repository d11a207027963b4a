"""A second reading of text, with its escapes, invisible characters and look-alikes undone."""

import html
import json
import re
import unicodedata
from bisect import bisect_right
from functools import cached_property, lru_cache
from itertools import accumulate

from minicpm_runtime.gateway.redaction.findings import Span
from minicpm_runtime.gateway.redaction.settings import compile_pattern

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
# A whole run of backslashes is one escape, so that JSON nested to any depth reads the same.
_ESCAPED = rf"""\\\\*(?:u001[bB]{_COLOUR}|{_SURROGATE}u{_HEX}{{4}}|x{_HEX}{{2}}|[nrt"'/@])?"""
_DISGUISE = re.compile(f"({_ESCAPED}|{_ENCODED}|{_CHARACTERS})".encode())
_FIRST_OF_A_LINE = compile_pattern(rf"\\|{_ENCODED}|{_CHARACTERS}", latin1=True)
_LOOK_ALIKES = str.maketrans("‐‑‒–—―−‘’“”", "-------''\"\"", "\u034f" + "".join(map(chr, range(0xFE00, 0xFE10))))
_LETTERS = {b"n": b"\n", b"r": b"\r", b"t": b"\t", b"": b"\\"}
_LONGEST_CACHED = 32


class Joined:
    """Many texts as one, so that a pattern runs once over them all."""

    SEPARATOR = b"\n\0\n"

    def __init__(self, parts: list[bytes]) -> None:
        self.parts = parts
        self.text = self.SEPARATOR.join(parts)

    @cached_property
    def _starts(self) -> list[int]:
        return list(accumulate((len(part) + len(self.SEPARATOR) for part in self.parts), initial=0))

    def locate(self, start: int, end: int) -> list[tuple[int, int, int]]:
        """Each part that a span touches, as its index and the span within it."""
        located, index = [], bisect_right(self._starts, start) - 1
        while index < len(self.parts) and (offset := self._starts[index]) < end:
            first, last = max(start - offset, 0), min(end - offset, len(self.parts[index]))
            if first < last:
                located.append((index, first, last))
            index += 1
        return located


class PlainReading:
    """Only the lines that would change, so that ordinary text is scanned once."""

    def __init__(self, source: bytes) -> None:
        self._line_starts: list[int] = []
        lines, end = [], 0
        while match := _FIRST_OF_A_LINE.search(source, end):
            start = source.rfind(b"\n", 0, match.start()) + 1
            end = source.find(b"\n", match.end())
            end = len(source) if end < 0 else end
            self._line_starts.append(start)
            lines.append(source[start:end])
        self._lines = Joined(lines)
        self._written = _DISGUISE.split(self._lines.text)  # every other piece is a disguise
        self._read = _read(self._written)
        self.text = b"".join(self._read)

    @cached_property
    def _offsets(self) -> tuple[list[int], list[int]]:
        return list(accumulate(map(len, self._read), initial=0)), list(accumulate(map(len, self._written), initial=0))

    def in_source(self, start: int, end: int) -> list[Span]:
        read, written = self._offsets
        first, last = bisect_right(read, start) - 1, bisect_right(read, end - 1) - 1
        start = written[first] + (0 if first % 2 else start - read[first])
        end = written[last + 1] if last % 2 else written[last] + end - read[last]
        starts = self._line_starts
        return [(starts[line] + left, starts[line] + right) for line, left, right in self._lines.locate(start, end)]


def plainly(value: bytes) -> bytes:
    return b"".join(_read(_DISGUISE.split(value)))


def _read(written: list[bytes]) -> list[bytes]:
    read = written.copy()
    read[1::2] = [_meaning(piece[-_LONGEST_CACHED:]) for piece in written[1::2]]
    return read


@lru_cache(maxsize=8192)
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
        return _LETTERS.get(escape, escape)
    if len(character) != 1 or unicodedata.category(character) in ("Cf", "Cs"):
        return b""
    plain = str(unicodedata.decimal(character, "")) or unicodedata.normalize("NFKC", character).translate(_LOOK_ALIKES)
    return (plain if plain.isascii() else character).encode()
