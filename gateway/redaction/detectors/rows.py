"""Splits the rows of a table into cells. Each cell is a match, whose value is the group `quoted` or else `bare`."""

import re
from collections.abc import Iterator

from minicpm_runtime.gateway.redaction.findings import end_of

Row = list[re.Match[bytes]]

_RUN_OF = "(?>(?>(?:%s){1,1024})*)"  # `re` keeps a record of each repeat, until an atomic group ends

_HTML_ROW = re.compile(rb"(?i)(?:\s|</?(?:tr|thead|tbody)[^<>]{0,200}>){1,400}")
_HTML_CELL = re.compile(
    rb"(?i)\s*<t[hd][^<>]{0,200}>\s*(?:<\w+>)?(?P<quoted>[^<\0]*+)"
    rb"(?:<(?!/t[hd]>)[^<\0]*+){0,16}</t[hd]>(?P<more>(?=\s*<t[hd]))?"
)
_END_OF_A_STRING = r'"(?:[}\]]|, ?"\w+":)'  # in which the table stands, in JSON
_RULES_AND_BLANKS = rb"(?>(?:(?:[-=+|: ]|\xe2[\x94\x95].){3,4096}\r?\n)*)(?P<blank>(?: {0,16}\r*\n){0,4})"
_FIRST_GAP, _GAP = re.compile(_RULES_AND_BLANKS), re.compile(rb"\r*\n" + _RULES_AND_BLANKS)
LONE_CELL = re.compile(rb" *(?:\| +)?(?P<quoted>[^\0- ]++)(?: +\||(?= *[\0\x01\r\n]| *\Z))(?P<more>\|)?")

_NEXT_TUPLE = re.compile(rb"(?>\s*,?\s*)\(")
_AFTER_A_STRING = r"\s{0,80}(?:[,)\]]|::|\|\|)| (?:[A-Z]{2}|as |\+)"
_NEXT_VALUE = r"\s{0,8}(?:,\s{0,8}(?:['\d-]|NULL)|\)\s{0,8}[,;])"
# Dialects differ on `\'`, and a plain reading has lost the backslash. So a string ends only where a value can.
_SQL_TEXT = _RUN_OF % rf"[^'\\\0]++|''|\\\\|\\'(?!{_NEXT_VALUE})|\\|'(?!{_AFTER_A_STRING})"
_SQL_TOKEN = re.compile(rf"""(?<!\w\w)'(?P<quoted>{_SQL_TEXT})'?|"[^"\0\n]*+"|[][(),;\0]|\Z""".encode())
_UNQUOTED = re.compile(rb"(?s)\s*(?P<bare>.*)|(?P<quoted>)")  # every cell has both groups


def _cell_pattern(delimiter: str) -> re.Pattern[bytes]:
    quoted = _RUN_OF % r'[^"\0]++|""'
    bare = _RUN_OF % rf"""[^{delimiter}"\0\x01\r\n]++|(?!{delimiter}|{_END_OF_A_STRING})[^\0\x01\r\n]"""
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


def lines(cell: re.Pattern[bytes], text: bytes, position: int, fewest_cells: int = 2) -> Iterator[Row]:
    """As far as a line with too few cells. After a blank line, a row must be as wide as the one before."""
    row: Row = []
    gap = _FIRST_GAP.match(text, position)
    while gap:
        width, row = len(row), row_at(cell, text, gap.end())
        if len(row) < fewest_cells or (gap["blank"] and not 2 <= len(row) == width):
            return
        yield row
        gap = _GAP.match(text, row[-1].end())


def html_rows(text: bytes, position: int) -> Iterator[Row]:
    while row := row_at(_HTML_CELL, text, end_of(_HTML_ROW, text, position)):
        yield row
        position = row[-1].end()


def sql_tuples(text: bytes, position: int) -> Iterator[Row]:
    while opening := _NEXT_TUPLE.match(text, position):
        row, position = _sql_tuple(text, opening.end())
        yield row


def _sql_tuple(text: bytes, start: int) -> tuple[Row, int]:
    """And where it ends. The value of an expression, such as `md5('a')` or `'a'::text`, is its first string."""
    row: Row = []
    depth, string = 0, None
    for token in _SQL_TOKEN.finditer(text, start):
        if token["quoted"] is not None:
            string = string or token
            continue
        depth += (token[0] in (b"(", b"[")) - (token[0] in (b")", b"]"))
        is_last = depth < 0 or token[0] in b";\0"
        if is_last or (depth == 0 and token[0] == b","):
            row.append(string or next(_UNQUOTED.finditer(text, start, token.start())))
            start, string = token.end(), None
        if is_last:
            break
    return row, start
