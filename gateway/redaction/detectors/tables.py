"""Values known by the heading of their column: in CSV, TSV, Markdown, HTML, a command's output, or SQL."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice

from minicpm_runtime.gateway.patterns import compile_pattern
from minicpm_runtime.gateway.redaction.detectors import personal, phones, sql, words
from minicpm_runtime.gateway.redaction.detectors.rows import CELLS, LONE_CELL, Row, filled, html_rows, lines, row_at
from minicpm_runtime.gateway.redaction.detectors.values import LONGEST_JUDGED, is_random_key, is_reference
from minicpm_runtime.gateway.redaction.findings import BLANK, Detector, Finding, Kind, Span, each, end_of
from minicpm_runtime.gateway.redaction.gutters import GUTTER, LINE_NUMBER

_NUMBER = re.compile(rb"\+?\(?\d(?:[ ()./-]{0,2}\d){5,22}")
_QUANTITY = re.compile(rb"-?\d*\.\d+(?:e[-+]?\d+)?|\d{3}|\d{1,3}(?:[.,]\d{1,2})? ?%")
_KEY = re.compile(rb"[\w+/=.-]{16,}")
Test = Callable[[bytes], object]
Column = tuple[Kind, Test]
Table = tuple[list[bytes], Iterator[Row]]  # headings and rows
_CARD_HEADINGS = [*personal.CARD_LABELS, r"\bcard"]
# How a heading ends, what its column then holds, and which of the cells are such values.
COLUMNS: tuple[tuple[str, Kind, Test], ...] = (
    (
        rf"(?:{words.PASSWORD}|{words.PHRASE}|{words.KEY}|{words.TOKEN}|secret|(?:\b|_)(?:pass|pwd?))(?:[ _]?hash)?",
        "assignment",
        lambda cell: len(cell) >= 3 and not is_reference(cell) and not _QUANTITY.fullmatch(cell),
    ),
    (
        f"token|key|credentials?|{words.CJK_KEY}",
        "assignment",
        lambda cell: _KEY.fullmatch(cell) and is_random_key(cell),
    ),
    (r"\b(?:pin|cv[cv]2?)", "assignment", re.compile(rb"\d{3,8}\Z").match),
    ("|".join(_CARD_HEADINGS), "card", _NUMBER.fullmatch),
    ("|".join(personal.BANK_LABELS), "bank", _NUMBER.fullmatch),
    ("|".join(phones.LABELS), "phone", _NUMBER.match),
)
_ASIDE = r"(?: ?\([^\0-\x08\n(),;=]+\))?"  # as in `Password (old)`
_DATE_OR_AMOUNT = re.compile(rb"(?:19|20)\d\d-\d\d-\d\d(?:[ T]\d\d:.*)?|[\d,]+\.\d\d")
_HEADINGS = [(re.compile(f"(?ai)(?:{name}){_ASIDE}\\Z"), kind, test) for name, kind, test in COLUMNS]

_NAMED = "|".join(name for name, _, _ in COLUMNS)
_WORDS = rf"(?:[^\0-\x08\n\r=(){{}}\[\]<>:]{_ASIDE})*"
_BETWEEN = r"""["'*`]*(?: ?[,;\t|│]|  )"""
_NOT_LAST = rf"""(?:{_NAMED}){_ASIDE}(?:{_BETWEEN}{_WORDS}[^\0- ,=(){{}}\[\]<>:]{_ASIDE}|["'*`]* *[|│])"""
_LAST = rf"""(?:[,;\t|│]|  )[\w\x{{80}}-\x{{10ffff}} "'*`-]*(?:{_NAMED}){_ASIDE}["'*`]*"""
_RARE = [*each(f"{words.PASSWORD}|{words.CJK_KEY}|secret|credentials?"), words.PHRASE]
_RARE += [*_CARD_HEADINGS, *personal.BANK_LABELS, *phones.LABELS]
_COMMON = r"(?:key|token|\bpin|\bcv[cv]2?|(?:\b|_)pwd?|(?:[^\w ]|_|^|[^ ] )pass)"
_MORE_HEADINGS = rf"(?: ?[,;\t]|  )(?:(?:[^\n=(){{}}:\xe3]|\xe3[^\x80]){_ASIDE})*"  # with no Chinese full stop
_AFTER_A_HEADING = rf"""(?:[ _]?hash)?{_ASIDE}["'*`]*(?:{_MORE_HEADINGS}\n| *[|│]| ?\r*\n)"""
_CUES = [*(heading + _AFTER_A_HEADING for heading in (*_RARE, _COMMON)), "  pass  "]
HEADER = rf"(?i)(?:{_NOT_LAST}|{_LAST})[ ,;\t]*\r*\n"
SQL_HEADER = rf"""(?i)\([\w\s,"`]*(?:{_NAMED})["`]?(?:\s*,[\w\s,"`]*)?\)\s*(?:values\b|from stdin;\r?\n)"""
LONE_HEADER = rf"(?i)(?:{_NAMED}) +\|?\r?\n *\+?-{{3,}}\+?\r?\n"
HTML_HEADER = rf"(?i)<th[^<>]*>[^<>]*(?:{_NAMED})\s*</th>"

_SQL_HEADER = compile_pattern(SQL_HEADER)
_LINE_START = re.compile(rb"""(?:.*(?:\x01|:\s*"|: ))?""")  # a table may begin in a JSON string, or after a colon
_WORDS_OF_A_HEADING = re.compile(rb"""[*`]*(?:#|[\w\x80-\xff][\w\x80-\xff ./#'-]{0,40}(?: ?\([^()]*\))?)[*`]*\s*""")
_CODE_OR_PROSE = re.compile(
    rb"\b(?:def|return|import|self|if|the|is)\b|\b[rfb]'|\spass\Z|^(?:#|\.\.\.)  \s*[a-z]|"
    rb"\xe3\x80|[\x80-\xff]{31}|, .*[,;]\Z"
)
LONGEST_HEADER = 2000
OVERLAPPING_TABLES = 4


@lru_cache(maxsize=1024)
def _column(heading: bytes) -> Column | None:
    plain = heading.strip(b" \t\r\n\"'*`").decode(errors="replace").lower()
    column = next(((kind, test) for name, kind, test in _HEADINGS if name.search(plain)), None)
    if column is None or not plain.endswith(")"):
        return column
    kind, test = column  # an aside may make it a column about the thing, as in `Password (last changed)`
    return kind, lambda cell: test(cell) and not _DATE_OR_AMOUNT.fullmatch(cell)


def _cells_under(columns: dict[int, Column], row: Row) -> Iterator[Finding]:
    for index, (kind, test) in columns.items():
        if index < len(row):
            group = "bare" if (cell := row[index])["quoted"] is None else "quoted"
            value = (written := cell[group]).rstrip().strip(b"`")
            if value.strip(BLANK) and test(value[:LONGEST_JUDGED]):
                start = cell.start(group) + written.index(value)
                yield start, start + len(value), kind


def _delimited(text: bytes, start: int, end: int) -> Table | None:
    earliest = max(start - LONGEST_HEADER, 0)
    line = text.rfind(b"\n", earliest, start) + 1 or earliest
    if LINE_NUMBER.match(text, end) and LINE_NUMBER.search(text, line, end):
        return None  # it is read without them, or they would be masked with its first column
    first = end_of(_LINE_START, text, line, start)
    header = text[first:end].strip()
    if (delimiter := next((delimiter for delimiter in CELLS if delimiter in header), None)) is None:
        return None
    headings = [cell["quoted"] or cell["bare"] or b"" for cell in row_at(CELLS[delimiter], text, first)]
    named = [heading for heading in headings if heading.strip()]
    if len(named) > 1 and all(map(_WORDS_OF_A_HEADING.fullmatch, named[1:])) and not _CODE_OR_PROSE.search(header):
        if delimiter == b"  ":
            is_indexed = filled(row_at(CELLS[delimiter], text, end)) == len(named) + 1  # by pandas
            headings = [b""] * is_indexed + named
        return headings, lines(CELLS[delimiter], text, end)
    return None


def _one_column(text: bytes, start: int, end: int) -> Table:
    """As a database's client prints it, under a rule."""
    return [text[start:end].partition(b"\n")[0].rstrip(b" |\r")], lines(LONE_CELL, text, end, fewest_cells=1)


def _statement(text: bytes, start: int, end: int) -> Table:
    headings = text[start + 1 : text.rindex(b")", start, end)].split(b",")
    if text.endswith(b"\n", start, end):  # COPY
        return headings, lines(CELLS[b"\t"], text, end)
    following = _SQL_HEADER.search(text, end)  # where a statement that was cut short ends at the latest
    return headings, sql.tuples(text, end, following.start() if following else len(text), len(headings))


def _html(text: bytes, start: int, _: int) -> Table | None:
    earliest = max(start - LONGEST_HEADER, 0)
    if (opening := text[earliest:start].lower().rfind(b"<tr")) < 0:
        return None
    rows = html_rows(text, earliest + opening)
    return [cell["quoted"] for cell in next(rows, ())], rows


@dataclass(frozen=True, eq=False)
class Tables(Detector):
    read: Callable[[bytes, int, int], Table | None] = _delimited
    reach: int = 0  # how far a header may begin before its landmark's line

    def find(self, text: bytes, within: Iterable[Span]) -> Iterator[Finding]:
        """A row may look like a header, and a header like a row, so a few tables are read over the same lines."""
        ends = [0] * OVERLAPPING_TABLES
        headers = (self.pattern.finditer(text, first - self.reach, last) for first, last in within)
        for header in chain.from_iterable(headers):
            if ends[0] > header.start() or not (table := self.read(text, *header.span())):
                continue
            headings, rows = table
            columns = {index: column for index, heading in enumerate(headings) if (column := _column(heading[-60:]))}
            first_rows = list(islice(rows, 2 if columns else 0))
            if not any(len(headings) in (len(row), filled(row)) for row in first_rows):
                continue
            for row in chain(first_rows, rows):
                ends[0] = row[-1].end()
                yield from _cells_under(columns, row)
            ends.sort()


DETECTORS = (
    Tables("assignment", compile_pattern(HEADER), cues=_CUES),
    Tables(
        "assignment",
        _SQL_HEADER,
        cues=[r"[^.\w]values\s*[\n(]", "from stdin;"],
        read=_statement,
        reach=1 << 14,
    ),
    Tables("assignment", compile_pattern(LONE_HEADER), landmarks=[rf" \|?\r?\n{GUTTER}? *\+?---"], read=_one_column),
    Tables("assignment", compile_pattern(HTML_HEADER), cues=["</th>"], read=_html),
)
