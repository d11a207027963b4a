"""Splits the rows of a table into cells. Each cell is a match, whose value is the group `quoted` or else `bare`."""

import re
from collections.abc import Iterator

from minicpm_runtime.gateway.patterns import match_end

Row = list[re.Match[bytes]]

RUN_OF = "(?>(?>(?:%s){1,1024})*)"  # repeats a pattern in atomic batches, which bounds the memory of `re`

_HTML_ROW = re.compile(rb"(?i)(?:\s|</?(?:tr|thead|tbody)[^<>]{0,200}>){1,400}")
_HTML_CELL = re.compile(
    rb"(?i)\s*+<t[hd][^<>]{0,200}>\s*+(?:<\w+>)?(?P<quoted>[^<\0]*+)"
    rb"(?:<(?!/t[hd]>)[^<\0]*+){0,16}</t[hd]>(?P<more>(?=\s*<t[hd]))?"
)
_END_OF_A_STRING = r'"(?:[}\]]|, ?"\w+":)'  # the end of a JSON string that holds the table
_RULES_AND_BLANKS = rb"(?>(?:(?:[-=+|: ]|\xe2[\x94\x95].){3,4096}\r?\n)*)(?P<blank>(?: {0,16}\r*\n){0,4})"
_FIRST_GAP, _GAP = re.compile(_RULES_AND_BLANKS), re.compile(rb"\r*\n" + _RULES_AND_BLANKS)
LONE_CELL = re.compile(rb" *(?:\| +)?(?P<quoted>[^\0- ]++)(?: +\||(?= *[\0\x01\r\n]| *\Z))(?P<more>\|)?")


def _cell_pattern(delimiter: str) -> re.Pattern[bytes]:
    quoted = RUN_OF % r'[^"\0]++|""'
    bare = RUN_OF % rf"""[^{delimiter}"\0\x01\r\n]++|(?!{delimiter}|{_END_OF_A_STRING})[^\0\x01\r\n]"""
    value = rf'"(?P<quoted>{quoted})" *?(?={delimiter}|[\0\x01\r\n"]|\Z)|(?P<bare>{bare})'
    return re.compile(f" *(?:{value})(?P<more>{delimiter})?".encode())


CELLS = {delimiter.encode(): _cell_pattern(re.escape(delimiter)) for delimiter in ("|", "│", ",", ";", "\t", "  ")}


def row_at(cell: re.Pattern[bytes], text: bytes, position: int) -> Row:
    cells = []
    while found := cell.match(text, position):
        cells.append(found)
        position = found.end()
        if found["more"] is None:
            break
    return cells


def filled(row: Row) -> int:
    """Counts a row's cells, without the empty ones that padding leaves at its end."""
    return next((width for width in range(len(row), 0, -1) if row[width - 1][0].strip(b" \t,;")), 0)


def lines(cell: re.Pattern[bytes], text: bytes, position: int, fewest_cells: int = 2) -> Iterator[Row]:
    """Yields rows until a line has too few cells. After a blank line, a row must be as wide as the one before."""
    row: Row = []
    gap = _FIRST_GAP.match(text, position)
    while gap:
        width, row = len(row), row_at(cell, text, gap.end())
        if len(row) < fewest_cells or (gap["blank"] and not 2 <= len(row) == width):
            return
        yield row
        gap = _GAP.match(text, row[-1].end())


def html_rows(text: bytes, position: int) -> Iterator[Row]:
    while row := row_at(_HTML_CELL, text, match_end(_HTML_ROW, text, position)):
        yield row
        position = row[-1].end()
