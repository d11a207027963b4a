"""RE2 patterns, which take linear time on any text. The library is large, so it loads only where it is needed."""

from typing import Any

AUTOMATON_BYTES = 32 << 20  # a ceiling: RE2 builds its states as the text needs them


def compile_pattern(pattern: str, latin1: bool = False) -> Any:
    """For UTF-8 bytes, in which RE2 needs no offsets converted."""
    import re2

    options = re2.Options()
    options.log_errors = False
    options.max_mem = AUTOMATON_BYTES
    if latin1:  # the pattern names single bytes
        options.encoding = re2.Options.Encoding.LATIN1
    return re2.compile(pattern.encode(), options)


def fault_in(pattern: str) -> str | None:
    """The advice does not quote the pattern, which may be the very thing to keep private."""
    import re2

    if "\b" in pattern:
        return "holds a backspace, which is what TOML makes of \\b in double quotes; write it in 'single quotes'"
    try:
        compile_pattern(pattern)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace").partition(":")[0]
        return f"is not an RE2 pattern ({cause}); RE2 has no lookaround and no backreferences"
    return None
