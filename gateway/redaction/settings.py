"""The `[redaction]` table: what the operator adds to the built-in detectors, and exempts from them."""

import unicodedata
from dataclasses import field
from typing import Any

import re2

from minicpm_runtime.gateway.config_tables import Mistakes, Prose, Table

SHORTEST_LITERAL = 2
AUTOMATON_BYTES = 32 << 20  # a ceiling: RE2 builds its states as the text needs them


class RedactionSettings(Table):
    patterns: list[Prose] = field(default_factory=list)
    literals: list[Prose] = field(default_factory=list)
    allow: list[Prose] = field(default_factory=list)
    phone_regions: list[str] = field(default_factory=lambda: ["US", "CN", "GB", "DE", "FR", "IN", "JP"])

    def mistakes(self) -> Mistakes:
        # No message repeats a value: these are the very things to be kept private.
        for index, pattern in enumerate(self.patterns):
            if advice := _pattern_mistake(pattern):
                yield f"patterns[{index}]", advice
        for index, literal in enumerate(self.literals):
            if len(literal.strip()) < SHORTEST_LITERAL:
                yield f"literals[{index}]", "is one character, which would be masked inside every word; remove it"
        if self.phone_regions != RedactionSettings().phone_regions:
            from phonenumbers import SUPPORTED_REGIONS  # slow to import

            for index, region in enumerate(self.phone_regions):
                if region.upper() not in SUPPORTED_REGIONS:
                    yield f"phone_regions[{index}]", 'is not a region; use two-letter codes such as "US" or "GB"'

    def compiled(self) -> list[Any]:
        """The literals are one more pattern, which ignores case, spacing and how accents are composed."""
        spellings = {unicodedata.normalize(form, literal) for literal in self.literals for form in ("NFC", "NFD")}
        phrases = [r"\s+".join(map(re2.escape, text.split())) for text in sorted(spellings, key=len, reverse=True)]
        literals = [f"(?i){'|'.join(phrases)}"] if phrases else []
        return [compile_pattern(pattern) for pattern in (*self.patterns, *literals)]


def compile_pattern(pattern: str, latin1: bool = False) -> Any:
    """For UTF-8 bytes, in which RE2 needs no offsets converted. `^` and `$` match at each line."""
    options = re2.Options()
    options.log_errors = False
    options.max_mem = AUTOMATON_BYTES
    if latin1:  # the pattern names single bytes
        options.encoding = re2.Options.Encoding.LATIN1
    return re2.compile(f"(?m){pattern}".encode(), options)


def _pattern_mistake(pattern: str) -> str | None:
    if "\b" in pattern:
        return "holds a backspace, which is what TOML makes of \\b in double quotes; write it in 'single quotes'"
    try:
        compiled = compile_pattern(pattern)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace").partition(":")[0]
        return f"is not an RE2 pattern ({cause}); RE2 has no lookaround and no backreferences"
    return "matches empty text; make it need at least one character" if compiled.fullmatch(b"") else None
