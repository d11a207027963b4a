"""Splits the tuples of an `INSERT` into cells, in whichever dialect gives each of them a value for every column."""

import re
from collections.abc import Iterator

from minicpm_runtime.gateway.redaction.detectors.rows import RUN_OF, Row

_COMMENT = r"--[^\n\0]*+|/\*[^*\0]{0,200}+\*/"
_AFTER_A_STRING = r"(?=[\s,)\]:|+/-])"
_OTHER_STRING = r'"[^"\0\n]*+"|\$\w*+\$[^$\0]*+\$\w*+\$'
_NEXT_TUPLE = re.compile((RUN_OF % rf"[\s,]|\\[nrt]|{_COMMENT}" + r"\(").encode())
_END_OF_A_TUPLE = re.compile(rb"(?=\)\s*(?:,\s*\(|;)|\n[ \t]*\(|\0|\Z)")
_PARAMETER = r"""[:@][A-Za-z_]\w*+|'" ?[+.].*[+.] ?"'"""  # a bound parameter, or text that a program splices in
_LITERAL = r"\w*+ ?'(?P<quoted>.*)'(?:::[\w ]++)?"
_CELL = re.compile(rf"(?s)\s*+(?:(?:{_PARAMETER})\s*+\Z)?(?:{_LITERAL}\s*+\Z|(?P<bare>.*))".encode())


def _tokens(in_a_string: str, after_it: str) -> re.Pattern[bytes]:
    """Returns the tokenizer of a dialect, given what its strings may hold and what follows their closing quote."""
    string = f"'{RUN_OF % in_a_string}(?:'{after_it}|(?P<unclosed>))"
    return re.compile(rf"{string}|{_OTHER_STRING}|{_COMMENT}|[][(),;\0]|\Z".encode())


def _unescaped(after_it: str) -> re.Pattern[bytes]:
    """Returns a tokenizer for normalized text, where `\\'` has lost its backslash, so what follows ends a string."""
    return _tokens(rf"[^'\0]++|'(?!{after_it}|[;+ \\]*+\r?\n)", f"(?={after_it})")


_DIALECTS = (
    _tokens(r"[^'\\\0]++|''|\\.", _AFTER_A_STRING),  # MySQL's
    _tokens(r"[^'\\\0]++|''|\\{4}|\\\\'|\\", _AFTER_A_STRING),  # the same inside a JSON string
    _tokens(r"[^'\0]++|''", _AFTER_A_STRING),
    _unescaped(r",\S|\)[,;]"),  # as a dump is written, with no spaces
    _unescaped(r"\s*+[,)]"),
)
_CUT_SHORT = _tokens(r"[^'\\\0\n]++|''|\\(?!n)", "")


def tuples(text: bytes, position: int, end: int, width: int) -> Iterator[Row]:
    """Yields each tuple as a row. The dialect that failed longest ago is tried first, and none reads text twice."""
    failed_at = dict.fromkeys(_DIALECTS, 0)
    while opening := _NEXT_TUPLE.match(text, position, end):
        start = opening.end()
        for dialect in sorted((each for each in _DIALECTS if failed_at[each] <= start), key=failed_at.__getitem__):
            row, last = _read(dialect, text, start, end, width)
            if last[0] == b")" and len(row) == width:
                position = last.end()
                break
            failed_at[dialect] = last.end()
        else:
            limit = next(_END_OF_A_TUPLE.finditer(text, start, end)).start()
            row, _ = _read(_CUT_SHORT, text, start, limit, width)
            position = limit + 1
            row += [*_CELL.finditer(text, limit, limit)] * (width - len(row))
        yield row


def _read(tokens: re.Pattern[bytes], text: bytes, start: int, end: int, width: int) -> tuple[Row, re.Match[bytes]]:
    """Returns at most `width` cells, and the token that ended the last."""
    row: Row = []
    depth = 0
    for token in tokens.finditer(text, start, end):
        is_unclosed = token["unclosed"] is not None
        depth += (token[0] in (b"(", b"[")) - (token[0] in (b")", b"]"))
        is_last = is_unclosed or depth < 0 or token[0] in (b";", b"\0", b"")
        if is_last or (depth == 0 and token[0] == b","):
            row.append(next(_CELL.finditer(text, start, token.end() if is_unclosed else token.start())))
            start = token.end()
        if is_last or len(row) == width:
            break
    return row, token
