"""Finds secrets by their look alone: random text, and passwords such as `Winter2024!`."""

import re
from collections.abc import Iterator

from minicpm_runtime.gateway.patterns import match_end
from minicpm_runtime.gateway.redaction.detectors.base import PatternDetector
from minicpm_runtime.gateway.redaction.detectors.values import (
    LIKE_A_KEY,
    is_noise,
    is_path,
    is_random_key,
    is_technical_term,
)
from minicpm_runtime.gateway.redaction.findings import Span

SHORTEST_RANDOM = 30  # most ids are shorter, and most keys longer
# How much text is read for a name that shows a value to be no secret.
PUBLIC_NAME_BYTES, CALL_NAME_BYTES, NAME_SUFFIX_BYTES = 20, 40, 8
# These changes of case and class make up a quarter of random text, and little of code.
_RARE_TRIGRAM = r"(?:[a-z][A-Z][A-Z\d]|[A-Z\d][a-z][A-Z]|[A-Z]\d[a-z]|[a-z]\d[A-Z])"
_TWO_RARE_TRIGRAMS = rf"{_RARE_TRIGRAM}[\w+/-]*{_RARE_TRIGRAM}"
RANDOM = rf"[\w+/-]*{_TWO_RARE_TRIGRAMS}[\w+/-]*"
ARGUMENT = r"""\((?:[^()\n]*, ?)?b?["'](?:0x)?[\da-f]{32,64}["']"""
WORD_AND_NUMBER = r"\b[A-Z][a-z]{2}[A-Za-z]*(?:\d\d+[!@#$]+|[@!$]\d{3,4}[!@#$]*)"  # Winter2024! and Admin@123
# Whatever it is called, an environment variable or a header of one's own that holds random text is likely a key.
VARIABLE = r"""(?:\b[A-Z][A-Z\d_]{2,}=|\bX-[\w-]+: )["']?[\w+/-]{20}"""

_VARIABLE = re.compile(rb"""(?P<name>[\w-]+)(?:=|: )["']?""")
_NO_KEYS_NAME = re.compile(rb"(?i)(?:ID|SHA\d*|HASH|SUM|DIGEST|COMMIT|REV|REF|VERSION|TAG|NAME|PATH|DIR|MODEL|IMAGE)\Z")
_PUBLIC = re.compile(
    rb"(?i)(?:(?:\b|_)ids?|(?-i:I[Dd]s?)|sha\d*|md5|\bh1|hash|sum|digest|integrity|fingerprint|etag|nonce|cursor"
    rb'|"next|[?&"]after|\b(?:next_?)?page_?token'
    rb"|pub(?:lic)?[ _-]?key|ssh-\w+|/d|/folders)\W{1,6}\Z"
)
_HASH_OR_SYMBOL = re.compile(rb"sha\d+-|_+Z[NSTL\d]")
_IN_A_PATH = re.compile(rb"(?<=\w\.)[a-z]+/|/?/?[a-z][a-z\d_-]{2,}/|(?<=:)(?:\d+|/)/")
_SEGMENT = re.compile(rb"[^/]{%d,}" % SHORTEST_RANDOM)
_REST_OF_BASE64 = re.compile(rb"(?:(?:\r?\n[A-Za-z\d+/]{60,76}(?![^\r\n])){2,}(?:\r?\n[A-Za-z\d+/]+=)?)?=*")
_HEXADECIMAL = re.compile(rb"(?:0x)?[\da-f]{32,}")
_ABOUT_HASHES = re.compile(rb"(?i)hash|sha|md5|digest|sum|commit|checkout|rev|id\b|assert|expect|equal")
_ENDS_A_WORD = re.compile(rb"[^\w{(]|\Z")


def _random(text: bytes, start: int, end: int) -> Iterator[Span]:
    if end - start < SHORTEST_RANDOM or _HASH_OR_SYMBOL.match(text, start):
        return
    in_a_path = _IN_A_PATH.match(text, start, end)
    for first, last in [part.span() for part in _SEGMENT.finditer(text, start, end)] if in_a_path else [(start, end)]:
        word = text[first:last]
        if not word.islower() and is_noise(word) and not _PUBLIC.search(text, max(first - PUBLIC_NAME_BYTES, 0), first):
            yield first, match_end(_REST_OF_BASE64, text, last)


def _word_and_number(text: bytes, start: int, end: int) -> Iterator[Span]:
    if _ENDS_A_WORD.match(text, end) and not is_technical_term(text[start:end].rstrip(b"!@#$")):
        yield start, end


def _variable(text: bytes, start: int, end: int) -> Iterator[Span]:
    variable = _VARIABLE.match(text, start, end)
    if variable and not _NO_KEYS_NAME.search(variable["name"][-NAME_SUFFIX_BYTES:]):
        key = LIKE_A_KEY.match(text, variable.end())
        if key and is_random_key(key[0]) and not is_path(key[0]):
            yield key.span()


def _arguments(text: bytes, start: int, end: int) -> Iterator[Span]:
    """Yields long hexadecimal arguments of a call, which are mostly keys unless the call is about hashes."""
    if not _ABOUT_HASHES.search(text, max(start - CALL_NAME_BYTES, 0), end):
        yield from (key.span() for key in _HEXADECIMAL.finditer(text, start, end) if is_random_key(key[0]))


DETECTORS = (
    PatternDetector("random", ARGUMENT, _arguments, prefilter=r"""(?:\(|, ?)b?["'](?:0x)?[\da-f]{8}"""),
    PatternDetector("assignment", VARIABLE, _variable, prefilter=r"""[A-Z\d]_*=["']?[\w+/-]|\bX-"""),
    PatternDetector("random", RANDOM, _random, prefilter=_TWO_RARE_TRIGRAMS),
    PatternDetector("assignment", WORD_AND_NUMBER, _word_and_number, prefilter=r"[A-Za-z](?:\d\d+[!@#$]|[@!$]\d\d\d)"),
)
