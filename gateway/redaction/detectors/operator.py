"""Finds the patterns and literals that the operator listed under `[redaction]`."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import re2

from minicpm_runtime.gateway.patterns import compile_pattern
from minicpm_runtime.gateway.redaction.findings import FIELD_QUOTE, Finding, Span
from minicpm_runtime.gateway.redaction.spelling import normalize

# A shorter literal, with its words joined or its accents dropped, would be found inside many ordinary words.
SHORTEST_LOOSE_LITERAL = 7
PHRASES_PER_PATTERN = 250  # with thousands, RE2 gives up its automaton for a method that is hundreds of times slower
LONGEST_CHARACTER = 4  # in bytes of UTF-8

_CJK = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_WORD_BREAK = re.compile(
    rf"\s+|(?<=[^\W\d_])[_.·-](?=[^\W_])|(?<=\d)[_.-](?=[^\W\d_])|(?<=[a-z])(?=[A-Z])"
    rf"|(?<=[{_CJK}])(?=\w)|(?<=\w)(?=[{_CJK}])"
)
_ACCENTS = dict.fromkeys(range(0x300, 0x370))
# Between two words may come a line break inside a comment or a quoted string, or what joins words in names and URLs.
_WRAP = r"""["'+\\ ]*\r?\n[\s#/*>;%!"'+-]*"""
_JOINER = r"[\s_+.*/\\·・-]"
# An operator's pattern is read in these tokens: quoted text, a character class, or an escape.
_TOKEN = re.compile(r"\\Q.*?(?:\\E|\Z)|\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^]\\])*\]|\\.", re.DOTALL)
_CLASSES = {r"\w": r"\pL\pM\pN\p{Pc}", r"\W": r"\pC\pS\pZ\p{Pd}\p{Pe}\p{Pf}\p{Pi}\p{Po}\p{Ps}"}


class OperatorDetector:
    """Finds one of the operator's patterns, with `\\w` and `\\b` understood in every script.

    RE2's `\\b` knows only ASCII, which suits an id inside Chinese text but misses `\\bÖzil`. So other text is searched
    a second time, with an empty group in place of each `\\b`, and those places are checked here.
    """

    prefilter = None
    multiline = True

    def __init__(self, pattern: str) -> None:
        self._pattern = compile_pattern(for_all_scripts(pattern))
        self._marked = compile_pattern(for_all_scripts(pattern, mark_boundaries=True))

    def find(self, text: bytes, within: Sequence[Span]) -> Iterator[Finding]:
        # With FIELD_QUOTE as a line feed, `^` and `$` also hold at the ends of a JSON string.
        for variant in {text, text.replace(FIELD_QUOTE, b"\n")}:
            for span in within:
                yield from _findings(self._pattern, variant, span)
                if self._marked.groups > self._pattern.groups and not variant.isascii():
                    yield from _findings(self._marked, variant, span)


def _findings(pattern: Any, text: bytes, within: Span) -> Iterator[Finding]:
    value = pattern.groupindex.get(b"value", 0)
    boundaries = [index for name, index in pattern.groupindex.items() if name.startswith(b"boundary_")]
    for match in pattern.finditer(text, *within):
        if all(_is_word_boundary(text, place) for place in map(match.start, boundaries) if place >= 0):
            start, end = match.span(value if match.start(value) >= 0 else 0)
            if start < end:
                yield start, end, "operator"


def _is_word_boundary(text: bytes, position: int) -> bool:
    """Says whether a word begins or ends here. It may beside any CJK character, since those scripts use no spaces."""
    before = text[max(position - LONGEST_CHARACTER, 0) : position].decode(errors="ignore")[-1:]
    after = text[position : position + LONGEST_CHARACTER].decode(errors="ignore")[:1]
    return len(re.findall(r"\w", before + after)) == 1 or re.search(f"[{_CJK}]", before + after) is not None


def for_all_scripts(pattern: str, mark_boundaries: bool = False) -> str:
    """Rewrites `\\w` and `\\W` to know the letters of every script, and if asked, each `\\b` as an empty group."""

    def rewrite(token: re.Match[str]) -> str:
        if token[0].startswith("["):
            return re.sub(r"\\.", lambda escape: _CLASSES.get(escape[0], escape[0]), token[0])
        if token[0] == r"\b" and mark_boundaries:
            return f"(?P<boundary_{token.start()}>)"
        return f"[{_CLASSES[token[0]]}]" if token[0] in _CLASSES else token[0]

    return "(?m)" + _TOKEN.sub(rewrite, pattern)


def _literal_patterns(literal: str) -> Iterator[str]:
    """Yields patterns for the ways to write a literal: however its words are joined, and with or without accents."""
    is_long = len(literal.encode()) >= SHORTEST_LOOSE_LITERAL
    composed, decomposed = (unicodedata.normalize(form, literal) for form in ("NFC", "NFD"))
    spellings = [composed, decomposed, normalize(composed.encode()).decode(errors="replace")]
    if is_long:
        spellings.append(decomposed.translate(_ACCENTS))
    for spelling in spellings:
        words = _WORD_BREAK.split(spelling.strip())
        is_joinable = is_long or " " not in literal
        yield f"(?:{_WRAP}|{_JOINER}{'*' if is_joinable else '+'})".join(re2.escape(word) for word in words if word)


def detectors(patterns: Iterable[str], literals: Iterable[str]) -> list[OperatorDetector]:
    # Longest first, so that a literal is not cut short by another that it begins with.
    by_length = sorted(literals, key=len, reverse=True)
    phrases = list(dict.fromkeys(phrase for literal in by_length for phrase in _literal_patterns(literal) if phrase))
    batches = (phrases[first : first + PHRASES_PER_PATTERN] for first in range(0, len(phrases), PHRASES_PER_PATTERN))
    return [OperatorDetector(pattern) for pattern in (*patterns, *("(?i)" + "|".join(batch) for batch in batches))]
