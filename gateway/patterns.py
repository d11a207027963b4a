"""Compiles RE2 patterns, which take linear time on any text. The library is large, so it loads on first use."""

import re
import sys
from typing import Any

AUTOMATON_BYTES = 32 << 20  # a ceiling: RE2 builds its states as the text needs them

# A regular expression with another language's delimiters, such as /abc/i or r"abc".
_DELIMITED = re.compile(r"""/(?:\\.|[^/\\])+/[dgimsuvxy]*|r(["']).+\1""")


def match_end(pattern: re.Pattern[bytes], text: bytes, start: int, limit: int = sys.maxsize) -> int:
    """Returns where the pattern's match at `start` ends, or `start` if it does not match there."""
    match = pattern.match(text, start, limit)
    return match.end() if match else start


def re2_options() -> Any:
    import re2

    options = re2.Options()
    options.log_errors = False
    options.max_mem = AUTOMATON_BYTES
    return options


def compile_pattern(pattern: str) -> Any:
    """Compiles a pattern for searching UTF-8 bytes, in which RE2 needs no offsets converted."""
    import re2

    return re2.compile(pattern.encode(), re2_options())


def fault_in(pattern: str) -> str | None:
    """Says what is wrong with a pattern from the config, without quoting it, since it may be private."""
    import re2

    if "\b" in pattern:
        return "holds a backspace, which is what TOML makes of \\b in double quotes; write it in 'single quotes'"
    if _DELIMITED.fullmatch(pattern):
        return (
            'has delimiters, as in /.../i or r"...", which would be matched as text; remove them and write a flag as'
            " (?i) at the start, or write [/] if you mean a leading slash"
        )
    try:
        compile_pattern(pattern)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace").partition(":")[0]
        if "too large" in cause:
            return "is too large for RE2; write + in place of a high count such as {1,1000}"
        return f"is not an RE2 pattern ({cause}); RE2 has no lookaround and no backreferences"
    return None
