"""Values that look like a password or a key, and stand near the word for one, in whatever layout."""

import re
from collections.abc import Callable, Iterator
from functools import partial

from minicpm_runtime.gateway.patterns import compile_pattern
from minicpm_runtime.gateway.redaction.detectors.values import is_path, is_random_key, is_reference
from minicpm_runtime.gateway.redaction.detectors.words import PASSWORD, is_technical_term
from minicpm_runtime.gateway.redaction.findings import Detector, Span, end_of

REACH = 80  # bytes between the word and the value

_LOGIN = r"\b(?:pwd?|the pass|(?-i:PASS)|cred(?:ential)?s|(?:log|sign) ?in (?:with|as|using|is))\b|\blogin:|, pass "
_KEY = (
    r"(?:(?:\b|api|access|auth)(?:key|token|secret|bearer|credential|recovery[ _]code|reset[_-]password)s?"
    r"|secret_id|wandb login|following password|wallet|\baccounts)\b"
)
_MIXED = r"(?:[\w+/-]*(?:[a-z]\d|\d[a-z])){2}"
_A_MIXED_WORD = r"[a-z]\d+[a-z]"
# No part may run on past a digit, or each candidate would read to the end of a long line.
AFTER_PASSWORD = (
    rf"(?i)(?:(?:{PASSWORD})(?:[^\w\n=:]|:\r?\n|: [^\d\s]* )|{_LOGIN})"
    r"(?:[^\n=\d]*[:>]\r?\n)?[^\n\d]*(?:[a-z!@#$%^&*_-]\d|\d+[a-z]+\d)"
)
AFTER_KEY = rf"""(?i){_KEY}(?:\r?\n|[a-z '"`*\[\]():=>/_-]*(?:(?:\d?:|\.?\r?\n)\s*[`"']*)?){_MIXED}"""
_IS_THE = r"(?i)\d\S* (?:is|as|for|into) (?:\w+ ){1,2}"
BEFORE_PASSWORD, BEFORE_KEY = rf"{_IS_THE}(?:{PASSWORD}|{_LOGIN})", rf"{_IS_THE}{_KEY}"
# Whatever it is called, an environment variable or a header of one's own that holds random text is likely a key.
VARIABLE = r"""(?:\b[A-Z][A-Z\d_]{2,}=|\bX-[\w-]+: )["']?[\w+/-]{20}"""
PIN = r"""(?i)\b(?:pin|otp)(?:[ _]?(?:code|number))?["']?(?: is|:) *["'\x01]?(?P<value>\d{4,8})\b"""
CARD_CODE = (
    r"""(?i)(?:\b(?:cv[cv]2?|security code)|passcode|安全码)["']?(?: is|是)?[:= ]+["'\x01]?(?P<value>\d{3,8})\b"""
)

_PASSWORD_WORD = re.compile(f"(?i){PASSWORD}|{_LOGIN}".encode())
_KEY_WORD = re.compile(f"(?i){_KEY}".encode())
_LIKE_A_PASSWORD = re.compile(
    rb"""(?:(?<![^\s"'`>:/=])|(?<=CDATA\[))(?=[^\s\d]*\d)(?=[^\sA-Za-z]*[A-Za-z])"""
    rb"""(?:[A-Za-z\d][A-Za-z\d!@#$%^&*+?~-]{5,63}+|[A-Za-z]{3,20}_\d{2,8})(?=[.,;)]*(?:[\s\0\x01"'`<\x80-\xff]|]]>|\Z))"""
)
_LIKE_A_KEY = re.compile(rb"(?<![\w+.-])[\w+-][\w+/-]{19,}+=*+(?![.(]\w)")
_INTRODUCES_ANOTHER_THING = re.compile(
    rb"""(?i)(?:\b(?:for|on|at|in|of|from|by|via|see|user(?:name)?|host|server|account|database|id|commit|version)"""
    rb"""["']?[:= ]+["'`]?|\w/\w+/|//)\Z"""
)
_VARIABLE = re.compile(rb"""(?P<name>[\w-]+)(?:=|: )["']?""")
_NO_KEYS_NAME = re.compile(rb"(?i)(?:ID|SHA\d*|HASH|SUM|DIGEST|COMMIT|REV|REF|VERSION|TAG|NAME|PATH|DIR|MODEL|IMAGE)\Z")


def _after(word: re.Pattern[bytes], reach: int, text: bytes, start: int, end: int) -> Span:
    """From the word to the end of the candidate's line."""
    mention, line_end = word.search(text, max(start, end - reach), end), text.find(b"\n", end, end + REACH)
    return (mention.end(), end + REACH if line_end < 0 else line_end) if mention else (end, end)


def _before(text: bytes, start: int, end: int) -> Span:
    """The word in which the candidate begins."""
    earliest = max(start - REACH, 0)
    return text.rfind(b" ", earliest, start) + 1 or earliest, text.index(b" ", start, end)


def _shaped(shape: re.Pattern[bytes], text: bytes, within: Span) -> Iterator[Span]:
    for found in shape.finditer(text, *within):
        if not _INTRODUCES_ANOTHER_THING.search(text, max(found.start() - 16, 0), found.start()):
            yield found.start(), max(found.end(), end_of(shape, text, found.start()))


def _password(where: Callable[[bytes, int, int], Span], text: bytes, start: int, end: int) -> Iterator[Span]:
    for first, last in _shaped(_LIKE_A_PASSWORD, text, where(text, start, end)):
        if not (is_technical_term(text[first:last]) or is_reference(text[first:last])):
            yield first, last
            return


def _key(where: Callable[[bytes, int, int], Span], text: bytes, start: int, end: int) -> Iterator[Span]:
    if span := next(_shaped(_LIKE_A_KEY, text, where(text, start, end)), None):
        yield from _if_a_key(text, *span)


def _if_a_key(text: bytes, first: int, last: int) -> Iterator[Span]:
    if is_random_key(text[first:last]) and not is_path(text[first:last]):
        yield first, last


def _variable(text: bytes, start: int, end: int) -> Iterator[Span]:
    variable = _VARIABLE.match(text, start, end)
    if variable and not _NO_KEYS_NAME.search(variable["name"][-8:]):
        yield from _if_a_key(text, variable.end(), end_of(_LIKE_A_KEY, text, variable.end()))


DETECTORS = (
    *(
        Detector("assignment", compile_pattern(pattern), judge, landmarks=landmarks)
        for pattern, judge, landmarks in (
            (AFTER_PASSWORD, partial(_password, partial(_after, _PASSWORD_WORD, REACH)), (f"{PASSWORD}|{_LOGIN}",)),
            (BEFORE_PASSWORD, partial(_password, _before), (f"{PASSWORD}|{_LOGIN}",)),
            (AFTER_KEY, partial(_key, partial(_after, _KEY_WORD, 2 * REACH)), (_KEY, _A_MIXED_WORD)),
            (BEFORE_KEY, partial(_key, _before), (_KEY, _A_MIXED_WORD)),
        )
    ),
    Detector("assignment", compile_pattern(VARIABLE), _variable, landmarks=(r"""(?-i:[A-Z\d]=["']?[\w+/-]|\bX-)""",)),
    Detector("assignment", compile_pattern(PIN)),
    Detector("assignment", compile_pattern(CARD_CODE)),
)
