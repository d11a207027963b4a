"""Finds passwords, keys and codes by the words around them: in a sentence, or near a keyword in any layout."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

from minicpm_runtime.gateway.patterns import match_end
from minicpm_runtime.gateway.redaction.detectors.base import PatternDetector, text_before
from minicpm_runtime.gateway.redaction.detectors.keywords import ANY_PASSWORD, CJK_KEY, PASSWORD, PHRASE
from minicpm_runtime.gateway.redaction.detectors.values import (
    HEXADECIMAL,
    LIKE_A_KEY,
    is_noise,
    is_ordinary_word,
    is_path,
    is_random_key,
    is_reference,
    is_technical_term,
    looks_random,
)
from minicpm_runtime.gateway.redaction.findings import Span

LOOKBEHIND_BYTES = 80
LOOKAHEAD_BYTES = 400
LONGEST_INTRODUCTION = 16  # such as `username: `
SEED_WORDS = 12  # a wallet's phrase has at least these, and may hold any word

_NAME = rf"{PASSWORD}|{PHRASE}|mnemonic"
_IS = r"'s| is| was| will be| should be| to| ist| lautet| est| es| é| ?是|为|は|는| -{1,8}>?| →"
_WHOSE = r"(?: (?:for|of|on|at|für|pour|de|para|от|для)(?: [^\s,;]+){1,4}?)?"
_ADVERB = r"(?: (?:now|still|just|simply|actually|currently|literally|(?:set|changed|reset) to))?"
SENTENCE = rf"(?i)(?:{_NAME})(?:{_WHOSE}(?:{_IS}){_ADVERB}[: ]*[!-~]|(?::? ?\r?\n|[ :])[: ]*[a-z])"
SETTING = rf"""(?i)(?:{_NAME}|secret)(?:: +| ?= ?)(?:[|>][-+]?\r?\n +)?[^\0- "'(\[{{]+ [^\0- #]"""
_CHINESE_NAME = f"密码|密 码|密碼|口令|{CJK_KEY}|凭证|パスワード"
CHINESE = (
    rf"""(?:{_CHINESE_NAME})(?:[^\0-~]|[ :,()"'`]){{0,12}}(?:\r?\n *)?[!-~]{{6,}}"""
    rf"""|[!-~]{{6,}} ?(?:这个|是|作为|当|做)[^\0-~]{{0,4}}(?:{_CHINESE_NAME})"""
)

_MIXED_WORD = re.compile(rb"""(?<![^\0- :,("'`)\x80-\xff])(?=[^\0- ]{0,64}\d)[\w!@#$%^&*+/.?~=-]{6,}+(?![(\[])""")
_STATED_WORDS = re.compile(
    rf"(?i)(?P<name>{_NAME})(?:{_WHOSE}(?P<verb>{_IS}){_ADVERB}|(?P<break>:? ?\r?\n)|[ :])[: ]*"
    r"(?P<words>[a-z][a-z-]{3,}+(?: (?!and |but |so |please|thanks)[a-z]++){0,23})(?![\w(\[=]|[.:]\w)".encode()
)
_STATED_VALUE = re.compile(
    rf"(?i)(?:{_NAME}){_WHOSE}(?! to)(?:{_IS}){_ADVERB}:? ?"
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

REACH_BYTES = 80  # the most between a keyword and its value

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
# These words only hint at a password on their line or the next, so a value there must look very much like one.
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
_WORD_AND_NUMBER = re.compile(rb"[A-Za-z]{4,}(?:-[A-Za-z]+)*[_-]?(?:\d{3,6}|\d+[!@#$]+|(?<=[_-])\d\d)")
_THIS_LINE_OR_A_LONE_NEXT = re.compile(rb"""[^\n\0]{0,80}(?:\n *(?:send )?\S{8,44}(?!\S))?""")
_INTRODUCES_ANOTHER_THING = re.compile(
    rb"""(?i)(?:\b(?:for|on|at|in|of|from|by|via|see|user(?:name)?|host|server|account|database|id|commit|version)"""
    rb"""["']?[:= ]+["'`]?|\w/\w+/|//)\Z"""
)


def _is_a_seed(words: list[bytes]) -> bool:
    return len(words) >= SEED_WORDS and b"the" not in words and all(word.isalpha() for word in words)


def _gives_a_value(said: re.Match[bytes], before: bytes, after: bytes) -> bool:
    """Says whether a sentence states a password, and does not merely speak of one."""
    if said["verb"] == b" to":
        return _CHANGED.search(before) is not None
    if said["verb"] or not said["name"].isascii():
        return True
    if before[-1:] in b"\n\x01" and after in b"\r\n\x01" and b" " not in said["words"]:
        return True
    return not said["break"] and _AFTER_A_USER.search(before) is not None


def _sentence(text: bytes, start: int, _: int) -> Iterator[Span]:
    """Yields the password in `my password is bluegiraffe`, and nothing for `my password is wrong`."""
    if stated := _STATED_VALUE.match(text, start, start + LOOKAHEAD_BYTES):
        if _may_be_a_password(stated["value"]):
            yield stated.span("value")
    elif said := _STATED_WORDS.match(text, start, start + LOOKAHEAD_BYTES):
        before, after = text_before(text, start, LOOKBEHIND_BYTES), text[said.end() : said.end() + 1]
        if _gives_a_value(said, before, after):
            yield from _password_words(said)


def _password_words(said: re.Match[bytes]) -> Iterator[Span]:
    words, first = said["words"].split(), said.start("words")
    ordinary = sum(map(is_ordinary_word, words))
    if _is_a_seed(words) or (len(words) >= 3 and ordinary <= len(words) // 4 and b"the" not in words):
        yield said.span("words")
    elif not is_ordinary_word(words[0]):
        yield said.span("words") if b"phrase" in said["name"] else (first, first + len(words[0]))


def _may_be_a_password(value: bytes) -> bool:
    return not (is_technical_term(value) or is_reference(value) or is_path(value))


def _among_chinese(text: bytes, start: int, end: int) -> Iterator[Span]:
    """Yields an ASCII word with a digit near a Chinese keyword, where it stands out whatever the sentence says."""
    word = _MIXED_WORD.search(text, start, end)
    if word and _may_be_a_password(word[0]):
        yield word.span()


def _setting(text: bytes, start: int, _: int) -> Iterator[Span]:
    """Yields an unquoted value of several words, as YAML and INI files allow."""
    setting = _SETTING.match(text, start, start + LOOKAHEAD_BYTES)
    if not setting or not _BEGINS_A_LINE.search(text, max(start - LOOKBEHIND_BYTES, 0), start):
        return
    words = setting["words"].split()
    if setting["sign"] == b"=" and len(words) < 4 and not setting[0].startswith(b"passphrase"):
        return  # more likely a variable, and then a command
    if _is_a_seed(words) or not (_NO_VALUE.search(setting["words"]) or all(map(is_ordinary_word, words))):
        yield setting.span("words")


def _span_after(word: re.Pattern[bytes], reach: int, text: bytes, start: int, end: int) -> Span:
    """Returns the span from the keyword to the end of the candidate's line."""
    mention, line_end = word.search(text, max(start, end - reach), end), text.find(b"\n", end, end + REACH_BYTES)
    return (mention.end(), end + REACH_BYTES if line_end < 0 else line_end) if mention else (end, end)


def _span_before(text: bytes, start: int, end: int) -> Span:
    """Returns the span of the word in which the candidate begins."""
    earliest = max(start - REACH_BYTES, 0)
    return text.rfind(b" ", earliest, start) + 1 or earliest, text.index(b" ", start, end)


def _values_like(shape: re.Pattern[bytes], text: bytes, within: Span) -> Iterator[Span]:
    """Yields the words of this shape, except those introduced as something else, such as a user or a host."""
    for found in shape.finditer(text, *within):
        if not _INTRODUCES_ANOTHER_THING.search(text, max(found.start() - LONGEST_INTRODUCTION, 0), found.start()):
            yield found.start(), max(found.end(), match_end(shape, text, found.start()))


def _password(where: Callable[[bytes, int, int], Span], text: bytes, start: int, end: int) -> Iterator[Span]:
    for first, last in _values_like(_LIKE_A_PASSWORD, text, where(text, start, end)):
        if not (is_technical_term(text[first:last]) or is_reference(text[first:last])):
            yield first, last
            return


def _hinted(text: bytes, _: int, end: int) -> Iterator[Span]:
    """Yields the generated or word-and-number passwords that follow one of the HINTS."""
    for first, last in _values_like(
        _MUCH_LIKE_A_PASSWORD, text, (end, match_end(_THIS_LINE_OR_A_LONE_NEXT, text, end))
    ):
        value = text[first:last]
        is_generated = looks_random(value) and is_noise(value) and value.strip(HEXADECIMAL)
        if (is_generated or _WORD_AND_NUMBER.fullmatch(value)) and not is_technical_term(value):
            yield first, last


def _key(where: Callable[[bytes, int, int], Span], text: bytes, start: int, end: int) -> Iterator[Span]:
    for first, last in islice(_values_like(LIKE_A_KEY, text, where(text, start, end)), 1):
        if is_random_key(text[first:last]) and not is_path(text[first:last]):
            yield first, last


_ANY_LOGIN = (
    rf"{ANY_PASSWORD}|\bpwd?\b|the pass\b|(?-i:PASS)\b|, pass |\bcreds|\bcredentials|login[ :]|log in |sign ?in "
)
_ANY_MIXED_WORD = r"(?i)\d[a-z]+[_+/-]*[a-z]*\d|[a-z]\d\d+[a-z]"
_after_password, _after_key = (
    partial(_span_after, _PASSWORD_WORD, REACH_BYTES),
    partial(_span_after, _KEY_WORD, 2 * REACH_BYTES),
)
DETECTORS = (
    PatternDetector("assignment", SENTENCE, _sentence, prefilter=ANY_PASSWORD),
    PatternDetector("assignment", SETTING, _setting, prefilter=f"{ANY_PASSWORD}|secret ?[:=]"),
    PatternDetector("assignment", CHINESE, _among_chinese, prefilter=f"(?i){_CHINESE_NAME}"),
    PatternDetector("assignment", AFTER_PASSWORD, partial(_password, _after_password), prefilter=_ANY_LOGIN),
    PatternDetector("assignment", BEFORE_PASSWORD, partial(_password, _span_before), prefilter=_ANY_LOGIN),
    PatternDetector("assignment", f"(?i){HINTS}", _hinted),
    PatternDetector("assignment", AFTER_KEY, partial(_key, _after_key), prefilter=_ANY_MIXED_WORD),
    PatternDetector(
        "assignment", BEFORE_KEY, partial(_key, _span_before), prefilter=r"(?i)\d\S* (?:is|as|for|in|into) "
    ),
    PatternDetector("assignment", PIN, prefilter=r"(?i)\b(?:pin|otp)(?:\b|_?code|_?number)"),
    *(PatternDetector("assignment", pattern, prefilter=f"(?i){CODES}") for pattern in (CODE, CODE_FIRST)),
)
