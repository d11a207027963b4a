"""Values that look like a password or a key, and stand near the word for one, in whatever layout."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

from minicpm_runtime.gateway.patterns import compile_pattern
from minicpm_runtime.gateway.redaction.detectors.values import (
    HEXADECIMAL,
    LIKE_A_KEY,
    is_noise,
    is_path,
    is_random_key,
    is_reference,
    looks_random,
)
from minicpm_runtime.gateway.redaction.detectors.words import A_PASSWORD, PASSWORD, is_technical_term
from minicpm_runtime.gateway.redaction.findings import Detector, Span, each, end_of

REACH = 80  # bytes between the word and the value

_LOGIN = r"\b(?:pwd?|the pass|(?-i:PASS)|cred(?:ential)?s|(?:log|sign) ?in (?:with|as|using|is))\b|\blogin:|, pass "
_KEY_WORDS = "key|token|secret|bearer|credential|recovery[ _]code|reset[_-]password"
_KEY_HINTS = r"secret_id|wandb login|following password|wallet|\baccounts"
_KEY = rf"(?:(?:\b|api|api_|access|auth)(?:{_KEY_WORDS})s?|{_KEY_HINTS})\b"
_MIXED = r"(?:[\w+/-]*(?:[a-z]\d|\d[a-z])){2}"
# No part may run on past a digit, or each candidate would read to the end of a long line.
AFTER_PASSWORD = (
    rf"(?i)(?:(?:{PASSWORD})(?:[^\w\n=:]|:\r?\n|: [^\d\s]* )|{_LOGIN})"
    r"(?:[^\n=\d]*[:>]\r?\n)?[^\n\d]*(?:[a-z!@#$%^&*_-]\d|\d+[a-z]+\d)"
)
_MORE_WORDS = r"""[a-z '"`*\[\]():=>/_\x{4e00}-\x{9fff}-]*"""
AFTER_KEY = rf"""(?i){_KEY}(?:\r?\n|{_MORE_WORDS}(?:(?:\d?:|\.?\r?\n)\s*[`"']*)?){_MIXED}"""
_IS_THE = r"(?i)\d\S* (?:is|as|for|in|into) (?:\w+ ){1,2}"
BEFORE_PASSWORD, BEFORE_KEY = rf"{_IS_THE}(?:{PASSWORD}|{_LOGIN})", rf"{_IS_THE}{_KEY}"
# These only hint at a password, on their line or the next, so it has to look much like one.
HINTS = (
    r"""assw(?:or)?d[^=]|_pass\b|\.pass\b|\$pass\b|pass["']|pw[ =]|p/w\b|_auth[=:]|\.auth\(|> auth |credential"""
    r"""|wifi|T:WPA|/user:|superuser|'root',|"root",|'admin',|"admin",|-u admin|-u root|protected with|identified by"""
    r"|basic[:a]|secrets?\b|账号|帐号|登录"
)
PIN = r"""(?i)\b(?:pin|otp)(?:[ _]?(?:code|number)|码)?["']?(?: is|是|为| ?[:=])[: ]*["'\x01]?(?P<value>\d{4,8})\b"""
CODES = "cvv2?|cvc2?|security code|verification code|passcode|安全码|验证码"
CODE = rf"""(?i)(?:{CODES})码?["']?(?: is|是|为)?[:=> 【]*["'\x01]?(?P<value>\d{{3,8}})\b"""
CODE_FIRST = rf"(?i)\b(?P<value>\d{{4,8}})(?: is your (?:\w+ )?| ?是[^\0-~]{{0,8}})(?:{CODES})"

_PASSWORD_WORD = re.compile(f"(?i){PASSWORD}|{_LOGIN}".encode())
_KEY_WORD = re.compile(f"(?i){_KEY}".encode())
_LIKE_A_PASSWORD = re.compile(
    rb"""(?:(?<![^\s"'`>:/=])|(?<=CDATA\[))(?=[^\s\d]*\d)(?=[^\sA-Za-z]*[A-Za-z])"""
    rb"""(?:[A-Za-z\d][A-Za-z\d!@#$%^&*+?~-]{5,63}+|[A-Za-z]{3,20}_\d{2,8})(?=[.,;)]*(?:[\s\0\x01"'`<\x80-\xff]|]]>|\Z))"""
)
_MUCH_LIKE_A_PASSWORD = re.compile(rb"(?<![\w./-])(?=[\w-]*\d)[A-Za-z\d][\w-]{7,39}+[!@#$]*+(?![.(/]\w|[(\w=-])")
_COINED = re.compile(rb"[A-Za-z]{4,}(?:-[A-Za-z]+)*[_-]?(?:\d{3,6}|\d+[!@#$]+|(?<=[_-])\d\d)")
_THIS_LINE_OR_A_LONE_NEXT = re.compile(rb"""[^\n\0]{0,80}(?:\n *(?:send )?\S{8,44}(?!\S))?""")
_INTRODUCES_ANOTHER_THING = re.compile(
    rb"""(?i)(?:\b(?:for|on|at|in|of|from|by|via|see|user(?:name)?|host|server|account|database|id|commit|version)"""
    rb"""["']?[:= ]+["'`]?|\w/\w+/|//)\Z"""
)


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


def _hinted(text: bytes, _: int, end: int) -> Iterator[Span]:
    for first, last in _shaped(_MUCH_LIKE_A_PASSWORD, text, (end, end_of(_THIS_LINE_OR_A_LONE_NEXT, text, end))):
        value = text[first:last]
        is_generated = looks_random(value) and is_noise(value) and value.strip(HEXADECIMAL)
        if (is_generated or _COINED.fullmatch(value)) and not is_technical_term(value):
            yield first, last


def _key(where: Callable[[bytes, int, int], Span], text: bytes, start: int, end: int) -> Iterator[Span]:
    for first, last in islice(_shaped(LIKE_A_KEY, text, where(text, start, end)), 1):
        if is_random_key(text[first:last]) and not is_path(text[first:last]):
            yield first, last


_A_LOGIN = (
    *A_PASSWORD,
    *each(r"\bpwd?\b|the pass\b|(?-i:PASS)\b|, pass |\bcreds|\bcredentials|login[ :]|log in |signin |sign in "),
)
_A_MIXED_WORD = r"(?i)\d[a-z]+[_+/-]*[a-z]*\d|[a-z]\d\d+[a-z]"
_after_password, _after_key = partial(_after, _PASSWORD_WORD, REACH), partial(_after, _KEY_WORD, 2 * REACH)
DETECTORS = (
    Detector("assignment", compile_pattern(AFTER_PASSWORD), partial(_password, _after_password), cues=_A_LOGIN),
    Detector("assignment", compile_pattern(BEFORE_PASSWORD), partial(_password, _before), cues=_A_LOGIN),
    Detector("assignment", compile_pattern(f"(?i){HINTS}"), _hinted, cues=[rf"(?:{HINTS})[^\n\d]*\n?[^\n\d]*\d"]),
    Detector("assignment", compile_pattern(AFTER_KEY), partial(_key, _after_key), landmarks=[_A_MIXED_WORD]),
    Detector("assignment", compile_pattern(BEFORE_KEY), partial(_key, _before), cues=[BEFORE_KEY]),
    Detector("assignment", compile_pattern(PIN), cues=[r"\b(?:pin|otp)(?:\b|_?code|_?number)"]),
    *(Detector("assignment", compile_pattern(pattern), cues=each(CODES)) for pattern in (CODE, CODE_FIRST)),
)
