"""Passwords that only the sentence or the line round them gives away."""

import re
from collections.abc import Iterator

from minicpm_runtime.gateway.patterns import compile_pattern
from minicpm_runtime.gateway.redaction.detectors.values import is_path, is_reference
from minicpm_runtime.gateway.redaction.detectors.words import (
    A_PASSWORD,
    CJK_KEY,
    PASSWORD,
    PHRASE,
    is_ordinary_word,
    is_technical_term,
)
from minicpm_runtime.gateway.redaction.findings import Detector, Span, each

LOOKS_BACK = 80
LOOKS_AHEAD = 400
SEED_WORDS = 12  # a wallet's phrase has at least these, and may hold any word

_NAME = rf"{PASSWORD}|{PHRASE}|mnemonic"
_IS = r"'s| is| was| will be| should be| to| ist| lautet| est| es| é| ?是|为|は|는| -+>?| →"
_WHOSE = r"(?: (?:for|of|on|at|für|pour|de|para|от|для)(?: [^\s,;]+){1,4}?)?"
_ASIDE = r"(?: (?:now|still|just|simply|actually|currently|literally|(?:set|changed|reset) to))?"
SENTENCE = rf"(?i)(?:{_NAME})(?:{_WHOSE}(?:{_IS}){_ASIDE}[: ]*[!-~]|(?::? ?\r?\n|[ :])[: ]*[a-z])"
SETTING = rf"""(?i)(?:{_NAME}|secret)(?:: +| ?= ?)(?:[|>][-+]?\r?\n +)?[^\0- "'(\[{{]+ [^\0- #]"""
_CHINESE_NAME = f"密码|密 码|密碼|口令|{CJK_KEY}|凭证|パスワード"
CHINESE = (
    rf"""(?:{_CHINESE_NAME})(?:[^\0-~]|[ :,()"'`]){{0,12}}(?:\r?\n *)?[!-~]{{6,}}"""
    rf"""|[!-~]{{6,}} ?(?:这个|是|作为|当|做)[^\0-~]{{0,4}}(?:{_CHINESE_NAME})"""
)

_MIXED_WORD = re.compile(rb"""(?<![^\0- :,("'`)\x80-\xff])(?=[^\0- ]{0,64}\d)[\w!@#$%^&*+/.?~=-]{6,}+(?![(\[])""")
_SENTENCE = re.compile(
    rf"(?i)(?P<name>{_NAME})(?:{_WHOSE}(?P<verb>{_IS}){_ASIDE}|(?P<break>:? ?\r?\n)|[ :])[: ]*"
    r"(?P<words>[a-z][a-z-]{3,}+(?: (?!and |but |so |please|thanks)[a-z]++){0,23})(?![\w(\[=]|[.:]\w)".encode()
)
_TOLD = re.compile(
    rf"(?i)(?:{_NAME}){_WHOSE}(?! to)(?:{_IS}){_ASIDE}:? ?"
    r"(?P<value>(?=[!-~]*[a-z])(?=[!-~]*[\d@#$%^&+])[!#-&(-_a-~]{6,}?)"
    r"""(?=[.,;]?(?:[\0- "'`\x80-\xff]|\Z))""".encode()
)
_CHANGED = re.compile(rb"(?i)\b(?:set|reset|changed?|updated?) (?:\S+ ){0,3}\Z")
_AFTER_A_USER = re.compile(
    r"(?i)(?:\b(?:user(?:name)?|login|in as):? (?!and |or |name )\S+(?:,| and| with(?: the)?)? "
    r"|use the |мой )\Z".encode()
)
_BEGINS_A_LINE = re.compile(r'(?:\A|[\n\x01]|": ?")(?: *\d+(?:\t|→))?[ \t+-]*[\w.-]*\Z'.encode())
_WORD = r"""[^\0- "(){}\[\]=|`]++"""
_SETTING = re.compile(
    rf"(?i)(?:{_NAME}|secret)(?P<sign>: +| ?= ?)(?:[|>][-+]?\r?\n +)?"
    rf"""(?P<words>(?>{_WORD}(?: (?!#){_WORD}){{1,23}}))(?= +#| *(?:[\0\x01\r\n"]|\Z))""".encode()
)
# What a docstring or a program puts where a setting has its value.
_NO_VALUE = re.compile(
    rb"(?i)^(?:the|an?|if|when|whether|not|no|see|new|your|same|set|await|lambda|[-+*%/<$]+|[&!]\S+) "
    rb"|[.:,;\\]$|\w[._]\w|--|: |\b(?:pass\w*|secret|token|key|auth\w*|cred\w*|used?|user|optional|required|default"
    rb"|str|string|bytes|bool|int|none|value|must|or|else|to|for|of)\b"
)


def _is_a_seed(words: list[bytes]) -> bool:
    return len(words) >= SEED_WORDS and b"the" not in words and all(word.isalpha() for word in words)


def _gives_a_value(said: re.Match[bytes], before: bytes, after: bytes) -> bool:
    if said["verb"] == b" to":
        return _CHANGED.search(before) is not None
    if said["verb"] or not said["name"].isascii():
        return True
    if before[-1:] in b"\n\x01" and after in b"\r\n\x01" and b" " not in said["words"]:
        return True
    return not said["break"] and _AFTER_A_USER.search(before) is not None


def _sentence(text: bytes, start: int, _: int) -> Iterator[Span]:
    """As in `my password is bluegiraffe`, but not `my password is wrong`."""
    if told := _TOLD.match(text, start, start + LOOKS_AHEAD):
        if _may_be_one(told["value"]):
            yield told.span("value")
    elif said := _SENTENCE.match(text, start, start + LOOKS_AHEAD):
        before, after = text[max(start - LOOKS_BACK, 0) : start], text[said.end() : said.end() + 1]
        if _gives_a_value(said, before, after):
            yield from _words_said(said)


def _words_said(said: re.Match[bytes]) -> Iterator[Span]:
    words, first = said["words"].split(), said.start("words")
    ordinary = sum(map(is_ordinary_word, words))
    if _is_a_seed(words) or (len(words) >= 3 and ordinary <= len(words) // 4 and b"the" not in words):
        yield said.span("words")
    elif not is_ordinary_word(words[0]):
        yield said.span("words") if b"phrase" in said["name"] else (first, first + len(words[0]))


def _may_be_one(value: bytes) -> bool:
    return not (is_technical_term(value) or is_reference(value) or is_path(value))


def _among_chinese(text: bytes, start: int, end: int) -> Iterator[Span]:
    """There a word in ASCII stands out, whatever the sentence says."""
    word = _MIXED_WORD.search(text, start, end)
    if word and _may_be_one(word[0]):
        yield word.span()


def _setting(text: bytes, start: int, _: int) -> Iterator[Span]:
    """A value of several words, which YAML and INI files need not quote."""
    setting = _SETTING.match(text, start, start + LOOKS_AHEAD)
    if not setting or not _BEGINS_A_LINE.search(text, max(start - LOOKS_BACK, 0), start):
        return
    words = setting["words"].split()
    if setting["sign"] == b"=" and len(words) < 4 and not setting[0].startswith(b"passphrase"):
        return  # more likely a variable, and then a command
    if _is_a_seed(words) or not (_NO_VALUE.search(setting["words"]) or all(map(is_ordinary_word, words))):
        yield setting.span("words")


DETECTORS = (
    Detector("assignment", compile_pattern(SENTENCE), _sentence, cues=A_PASSWORD),
    Detector("assignment", compile_pattern(SETTING), _setting, cues=[*A_PASSWORD, "secret ?[:=]"]),
    Detector("assignment", compile_pattern(CHINESE), _among_chinese, cues=each(_CHINESE_NAME)),
)
