"""Finds values by the heading of their column: in CSV, TSV, Markdown, HTML, a command's output, or SQL."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice

from minicpm_runtime.gateway.patterns import compile_pattern, match_end
from minicpm_runtime.gateway.redaction.detectors import keywords, personal, phones, sql
from minicpm_runtime.gateway.redaction.detectors.base import PatternDetector
from minicpm_runtime.gateway.redaction.detectors.rows import CELLS, LONE_CELL, Row, filled, html_rows, lines, row_at
from minicpm_runtime.gateway.redaction.detectors.values import SAMPLE_BYTES, is_random_key, is_reference
from minicpm_runtime.gateway.redaction.findings import BLANK, Finding, Kind, Span
from minicpm_runtime.gateway.redaction.gutters import GUTTER, LINE_NUMBER

_NUMBER = re.compile(rb"\+?\(?\d(?:[ ()./-]{0,2}\d){5,22}")
_QUANTITY = re.compile(rb"-?\d*\.\d+(?:e[-+]?\d+)?|\d{3}|\d{1,3}(?:[.,]\d{1,2})? ?%")
_KEY = re.compile(rb"[\w+/=.-]{16,}")
CellTest = Callable[[bytes], object]
Column = tuple[Kind, CellTest]
Table = tuple[list[bytes], Iterator[Row]]  # headings and rows
TableReader = Callable[[bytes, int, int], Table | None]  # takes the text and the span of a header
_CARD_HEADINGS = rf"{personal.CARD_LABELS}|\bcard"
# How a heading ends, what its column then holds, and which of the cells are such values.
COLUMNS: tuple[tuple[str, Kind, CellTest], ...] = (
    (
        f"(?:{keywords.PASSWORD}|{keywords.PHRASE}|{keywords.KEY}|{keywords.TOKEN}|secret"
        r"|(?:\b|_)(?:pass|pwd?))(?:[ _]?hash)?",
        "assignment",
        lambda cell: len(cell) >= 3 and not is_reference(cell) and not _QUANTITY.fullmatch(cell),
    ),
    (
        f"token|key|credentials?|{keywords.CJK_KEY}",
        "assignment",
        lambda cell: _KEY.fullmatch(cell) and is_random_key(cell),
    ),
    (r"\b(?:pin|cv[cv]2?)", "assignment", re.compile(rb"\d{3,8}\Z").match),
    (_CARD_HEADINGS, "card", _NUMBER.fullmatch),
    (personal.BANK_LABELS, "bank", _NUMBER.fullmatch),
    (phones.LABELS, "phone", _NUMBER.match),
)
_NOTE = r"(?: ?\([^\0-\x08\n(),;=]+\))?"  # as in `Password (old)`
_DATE_OR_AMOUNT = re.compile(rb"(?:19|20)\d\d-\d\d-\d\d(?:[ T]\d\d:.*)?|[\d,]+\.\d\d")
_HEADINGS = [(re.compile(f"(?ai)(?:{name}){_NOTE}\\Z"), kind, test) for name, kind, test in COLUMNS]

_NAMED = "|".join(name for name, _, _ in COLUMNS)
_WORDS = rf"(?:[^\0-\x08\n\r=(){{}}\[\]<>:]{_NOTE})*"
_BETWEEN = r"""["'*`]*(?: ?[,;\t|│]|  )"""
_NOT_LAST = rf"""(?:{_NAMED}){_NOTE}(?:{_BETWEEN}{_WORDS}[^\0- ,=(){{}}\[\]<>:]{_NOTE}|["'*`]* *[|│])"""
_LAST = rf"""(?:[,;\t|│]|  )[\w\x{{80}}-\x{{10ffff}} "'*`-]*(?:{_NAMED}){_NOTE}["'*`]*"""
_RARE_HEADING = (
    f"{keywords.PASSWORD}|{keywords.CJK_KEY}|secret|credentials?|{keywords.PHRASE}"
    f"|{_CARD_HEADINGS}|{personal.BANK_LABELS}|{phones.LABELS}"
)
_COMMON_HEADING = r"(?:key|token|\bpin|\bcv[cv]2?|(?:\b|_)pwd?|(?:[^\w ]|_|^|[^ ] )pass)"
_MORE_HEADINGS = r"(?: ?[,;\t]|  )[^\n=(){}:]*[\n(]"
_AFTER_A_HEADING = rf"""(?:[ _]?hash)?{_NOTE}["'*`]*(?:{_MORE_HEADINGS}| *[|│]| ?\r*\n)"""
_ANY_HEADER = f"(?i)(?:{_RARE_HEADING}|{_COMMON_HEADING}){_AFTER_A_HEADING}|  pass  "
HEADER = rf"(?i)(?:{_NOT_LAST}|{_LAST})[ ,;\t]*\r*\n"
SQL_HEADER = rf"""(?i)\([\w\s,"`]*(?:{_NAMED})["`]?(?:\s*,[\w\s,"`]*)?\)\s*(?:values\b|from stdin;\r?\n)"""
LONE_HEADER = rf"(?i)(?:{_NAMED}) +\|?\r?\n *\+?-{{3,}}\+?\r?\n"
HTML_HEADER = rf"(?i)<th[^<>]*>[^<>]*(?:{_NAMED})\s*</th>"

_SQL_HEADER = compile_pattern(SQL_HEADER)
_LINE_START = re.compile(rb"""(?:.*(?:\x01|:\s*"|: ))?""")  # a table may begin in a JSON string, or after a colon
_WORDS_OF_A_HEADING = re.compile(rb"""[*`]*(?:#|[\w\x80-\xff][\w\x80-\xff ./#'-]{0,40}(?: ?\([^()]*\))?)[*`]*\s*""")
_CODE_OR_PROSE = re.compile(
    rb"(?s)\b(?:def|return|import|self|if|the|is)\b|\b[rfb]'|\spass\Z|^(?:#|\.\.\.)  \s*[a-z]|"
    rb"\xe3\x80|[\x80-\xff]{31}|\A(?>.*?, ).*[,;]\Z"
)
LONGEST_HEADING = 60
LONGEST_HEADER = 2000
LONGEST_SQL_HEADER = 1 << 14
OVERLAPPING_TABLES = 4


@lru_cache(maxsize=1024)
def _column(heading: bytes) -> Column | None:
    """Returns the kind of value under a heading and the test for its cells, or None if it is not sensitive."""
    plain = heading.strip(b" \t\r\n\"'*`").decode(errors="replace").lower()
    column = next(((kind, test) for name, kind, test in _HEADINGS if name.search(plain)), None)
    if column is None or not plain.endswith(")"):
        return column
    kind, test = column  # a note can make it a column about the secret, as in `Password (last changed)`
    return kind, lambda cell: test(cell) and not _DATE_OR_AMOUNT.fullmatch(cell)


def _cells_under(columns: dict[int, Column], row: Row) -> Iterator[Finding]:
    for index, (kind, test) in columns.items():
        if index < len(row):
            group = "bare" if (cell := row[index])["quoted"] is None else "quoted"
            value = (written := cell[group]).rstrip().strip(b"`")
            if value.strip(BLANK) and test(value[:SAMPLE_BYTES]):
                start = cell.start(group) + written.index(value)
                yield start, start + len(value), kind


def _delimited(text: bytes, start: int, end: int) -> Table | None:
    """Reads a table whose cells are parted by commas, tabs, bars or spaces, unless its header is code or prose."""
    earliest = max(start - LONGEST_HEADER, 0)
    line = text.rfind(b"\n", earliest, start) + 1 or earliest
    if LINE_NUMBER.match(text, end) and LINE_NUMBER.search(text, line, end):
        return None  # this table is read once its line numbers are blanked, or they would join its first column
    first = match_end(_LINE_START, text, line, start)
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
    """Reads a table of one column with a rule under its heading, as a database client prints it."""
    return [text[start:end].partition(b"\n")[0].rstrip(b" |\r")], lines(LONE_CELL, text, end, fewest_cells=1)


def _statement(text: bytes, start: int, end: int) -> Table:
    """Reads the rows of an SQL `INSERT` or `COPY`."""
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


class TableDetector(PatternDetector):
    """Finds a header with its pattern, has `read` split the table into cells, and masks those in sensitive columns."""

    def __init__(self, header: str, read: TableReader, prefilter: str, reach: int = 0) -> None:
        super().__init__("assignment", header, prefilter=prefilter)
        self._read = read
        self._reach = reach  # how far before the prefilter's match a header may begin

    def find(self, text: bytes, within: Sequence[Span]) -> Iterator[Finding]:
        # A row may look like a header, so a few tables may share lines. These are the ends of the last few.
        ends = [0] * OVERLAPPING_TABLES
        headers = (self.pattern.finditer(text, first - self._reach, last) for first, last in within)
        for header in chain.from_iterable(headers):
            if ends[0] > header.start() or not (table := self._read(text, *header.span())):
                continue
            headings, rows = table
            tails = (heading[-LONGEST_HEADING:] for heading in headings)
            columns = {index: column for index, column in enumerate(map(_column, tails)) if column}
            first_rows = list(islice(rows, 2 if columns else 0))
            if not any(len(headings) in (len(row), filled(row)) for row in first_rows):
                continue
            for row in chain(first_rows, rows):
                ends[0] = row[-1].end()
                yield from _cells_under(columns, row)
            ends.sort()


DETECTORS = (
    TableDetector(HEADER, _delimited, _ANY_HEADER),
    TableDetector(SQL_HEADER, _statement, r"(?i)[^.\w]values\s*[\n(]|from stdin;", reach=LONGEST_SQL_HEADER),
    TableDetector(LONE_HEADER, _one_column, rf" \|?\r?\n{GUTTER}? *\+?---"),
    TableDetector(HTML_HEADER, _html, "(?i)</th>"),
)
