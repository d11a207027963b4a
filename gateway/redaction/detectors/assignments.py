"""Finds secrets by the name that they are assigned to, in code, config files, commands, headers and prose."""

import re
import string
from collections.abc import Iterator
from functools import lru_cache

from minicpm_runtime.gateway.patterns import match_end
from minicpm_runtime.gateway.redaction.detectors.base import PatternDetector, text_before
from minicpm_runtime.gateway.redaction.detectors.keywords import ANY_PASSWORD, KEY, PASSWORD, PHRASE, TOKEN
from minicpm_runtime.gateway.redaction.detectors.values import (
    SAMPLE_BYTES,
    Strength,
    bare_is_secret,
    is_path,
    is_reference,
    is_setting,
    quoted_is_secret,
)
from minicpm_runtime.gateway.redaction.findings import BLANK, FIELD_QUOTE, Span
from minicpm_runtime.gateway.redaction.gutters import SPACE

# A strong name makes any value a candidate. All of _PROSE_NAME is here too, or `api_key = x` would be read as prose.
_STRONG_NAME = (
    rf"{PASSWORD}|{PHRASE}|{KEY}|secret(?:string)?|(?:--[\w-]*|_)?token|pass|pwd?|psk|authorization|cookie|sessionid"
    "|mnemonic|密钥|秘钥|令牌"
)
_WEAK_NAME = (
    "key(?:-data|_id)?|auth|credentials?|sig|sas|hmac|signature|salt|pepper|session(?:_id)?|sid|secret_id|ticket"
    r"|verifier|(?:github|gitlab|gh|devops)_pat|[?&](?:appid|ak)|sonar\.login|keymaterial|remember_?me|otp_seed"
    "|(?:[?&]|(?:auth|authorization|device|access|recovery|invite)_?)code"
)
_WORD = f"{_STRONG_NAME}|{_WEAK_NAME}"
_SUFFIX = r"(?:[_.-]?(?:\d{1,2}|prod|production|dev|staging|test|live|value|hash|base|b64|new|old|confirm|admin|root))?"
_QUALIFIED = r"(?:password|secret|api_?key|(?-i:_TOKEN|_KEY|_PASS))(?:_[a-z\d]+){1,3}"  # DB_PASSWORD_READONLY
_QUOTE = r"""\\*["'`]"""
_TYPE_NAME = r"str|string\??|&str|bytes|SecretStr|(?:Optional|Final)(?:\[str\])?|str \| None"
_TYPE = rf"(?:: *(?:{_TYPE_NAME})|string|\[\d*\]) *="
_VALUE_FOLLOWS = (
    rf"(?:{_QUOTE})?(?:>|,?(?:{SPACE}+(?:[+~] )?|{SPACE}*{_QUOTE})value(?:{_QUOTE})? *[:=])"
    rf"|</(?:key|name)>{SPACE}*<(?:string|value)>"
)
_ASSIGNS = rf"(?:{_QUOTE})?\]?\**[ \t]*(?:{_TYPE}|:=|<-|=>|\?=|===?|=|:(?:: |\**)|：)|{_VALUE_FOLLOWS}"
_PROSE_NAME = rf"{PASSWORD}|secret|--[\w-]*token|api[ _-]?key|(?-i:_TOKEN|IDENTIFIED BY)"
_IS = " is| was| to| ist| lautet| est| es| é|是|为|は|는"
_IN_PROSE = rf"(?:{_PROSE_NAME})(?:(?: for \S{{1,30}}| \(\w+\))(?: is|:)|{_IS}| +\||[ \t])|token is|password\("
_VARIABLE = "(?-i:_(?:PASSWORD|SECRET|TOKEN|KEY|SALT))|password|api[_-]?key"
_AS_ARGUMENT = rf"(?:{_VARIABLE})(?:{_VALUE_FOLLOWS}|{_QUOTE},| (?:\|\||\?\?))"
_NAMED = rf"(?:(?:{_STRONG_NAME}){_SUFFIX}|{_QUALIFIED})(?:{_ASSIGNS})"
CANDIDATE = rf"(?i)(?:{_NAMED}|{_AS_ARGUMENT}|(?:{_IN_PROSE})[:：]?|\bbearer )[ \t]*"
_WEAKLY_NAMED = rf"(?i:(?:{_WEAK_NAME}){_SUFFIX}(?:{_ASSIGNS})[ \t]*)"
# Data is full of weak names such as `key`, so their value is a candidate only if it mixes cases, or letters and digits.
_CLASS_CHANGE = r"""[^\s"'&,]*(?:[a-z][A-Z\d]|\d[A-Za-z]|[A-Z]\d)"""
WEAK_CANDIDATE = rf"""{_WEAKLY_NAMED}(?:[\w:]+[ (]|[|>(\[][-+]?{SPACE}*)?[bur@]?[\\"'`]*(?:{_CLASS_CHANGE}){{2}}"""

_WEAK_ASSIGNMENT = re.compile(_WEAKLY_NAMED.encode())
_NAME_BYTES = (string.ascii_letters + string.digits + "_-").encode()
_NAME = re.compile(f"(?i)(?P<word>{_WORD}|identified by|bearer|_[A-Z]+){_SUFFIX}(?![A-Za-z])".encode())
_LATER_NAME = re.compile(f"(?i)(?:{_WORD}){_SUFFIX}(?!\\w)".encode())
_QUALIFIER = re.compile(rb"(?:_[A-Za-z\d]+)*")
_DESCRIPTIVE_SUFFIX = re.compile(
    rb"(?i)_(?:ids?|names?|file|path|dir|ur[il]|arn|env|var|field|header|type|prefix|pattern|regex|re|format|hasher"
    rb"|algorithm|version|len|length|size|expiry|ttl|timeout|error|label)$"
)
_SURELY_SECRET = re.compile(
    f"(?:{PASSWORD}|secret(?:_?string)?|密钥|秘钥|令牌|identified by|(?<![a-z])(?:pass|pwd?|psk)"
    f"|(?:db|user|admin)(?:pass|pwd?)|{PHRASE}|{KEY}|{TOKEN})$".encode()
)
# The start of a line, with any gutter and the dotted prefix of a name.
_LINE_START = re.compile(r"(?:\A|[\n\x01])(?: *\d+(?:\t|→|: ?|\| ?)|[\w./-]+:(?:\d+:)?|[+-])?(?:[\w-]+\.)*\Z".encode())
# Names such as `forward_pass`, in which "pass" is no password.
_OTHER_PASS = re.compile(rb"(?:first|second|single|multi|one|two|forward|backward|graph|pre|post|custom|_to)\w*pass$")
_MASKED = re.compile(rb"""\x02++(?![^\n\r])|(["'\x01])\x02++\1""")
_OPENING = re.compile(rb"""(?:[bur]|@)?(\\*)("{3}|'{3}|["'`\x01])""")
_SCHEME = re.compile(rb"(?i)(?:bearer|basic|token|bot|api-?key|splunk|ssws|oauth|ntlm|negotiate) +")
_COOKIES = re.compile(rb"(?i)cookie\W{0,3}:")
_COOKIE_LIST = re.compile(rb"""[\w.-]{1,64}=[^\0- "'\\;{$]++(?:; ?[\w.-]++=[^\0- "'\\;]*+)*""")
# Between a name and its value may come YAML's block signs and tags, a list's opening, or a call that wraps a string.
_BEFORE_THE_VALUE = re.compile(
    rb"""[|>][-+]?\r?\n +|(?:!!\w+|&[a-z][\w-]*) (?=\S{6})|(?:\[\s*|\(?\r?\n +)(?=["'][^\0\n"']+["'](?!:))"""
    rb"""|(?:new )?(?:String::from|String|SecretStr|Secret|Some|str|[\w.]*(?:fromhex|b64decode)|bytes|\[\]byte)"""
    rb"""\((?=\\*["'])"""
)
_APP_PASSWORD = re.compile(rb"[a-z]{4}(?: [a-z]{4}){3}(?![\w ])")  # as mail providers issue them
# An unquoted value ends at a space, at a quote that closes something, at the next parameter, or where CJK text resumes.
_BARE = re.compile(
    rb"""(?>(?:\w++|(?!\\*["'`](?:[\s,;:)\]}\x01]|\\+[nr]|$)|[&;,][A-Za-z_][\w ]{1,30}=|</)"""
    rb"""(?:\\++|[^\0- \xe3-\xe9\xef])){1,1024})+"""  # in atomic batches, which bounds the memory of `re`
    rb"""|[\xe4-\xe9](?:(?!\xe3\x80|\xef\xbc)[^\0- ])+"""
)
_ESCAPED_LINE_END = re.compile(rb"\\[nr]")
_QUOTED_BEFORE = re.compile(rb"""(?:["']|\\[nr])[^\n]*\Z""")
_OPENERS = {b")": b"(", b"]": b"[", b"}": b"{"}
LOOKBEHIND_BYTES = 200
LONGEST_QUOTED = 8192
LONGEST_STEM = 40  # the part of a name before its keyword
LONGEST_CANDIDATE = 80
SHORTEST_VALUE = 3


@lru_cache(maxsize=4096)
def _classify_name(stem: bytes, candidate: bytes) -> tuple[Strength | None, bytes]:
    """Returns how surely a name is a secret's, or None if it is not, and the separator before its value."""
    word, rest = (found["word"], candidate[found.end() :]) if (found := _NAME.match(candidate)) else (b"", candidate)
    name = re.sub(rb"(?<=[a-z])(?=[A-Z])", b"_", stem + word).decode().lower().encode()
    separator = _QUALIFIER.sub(b"", rest, count=1)
    is_sure = _SURELY_SECRET.search(name.replace(b"pass_word", b"password")) and not _OTHER_PASS.search(name)
    if qualifier := rest.removesuffix(separator):
        if (later := _LATER_NAME.search(candidate, len(word))) and later.end() == len(candidate) - len(separator):
            return _classify_name(stem + candidate[: later.start()], candidate[later.start() :])  # SECRET_KEY
        return None if _DESCRIPTIVE_SUFFIX.search(qualifier) else "qualified" if is_sure else "maybe", separator
    if name in (b"page_token", b"next_page_token") and not word.isupper():  # a cursor
        return None, separator
    if separator == b"=" and word.isupper() and (is_sure or word.endswith((b"TOKEN", b"MNEMONIC"))):
        return "variable", separator
    if is_sure:
        return "variable" if word == b"_PASSWORD" else "sure", separator  # define('DB_PASSWORD', ...)
    return "token" if name.endswith((b"token", b"authorization", b"bearer", b"sessionid")) else "maybe", separator


def _assignment(text: bytes, start: int, end: int) -> Iterator[Span]:
    """Yields the value after a candidate name, if it looks like a secret."""
    if _MASKED.match(text, end):
        return
    before = text_before(text, start, LONGEST_STEM)
    stem = before[len(before.rstrip(_NAME_BYTES)) :]
    strength, separator = _classify_name(stem, text[start : min(end, start + LONGEST_CANDIDATE)])
    is_in_a_url = separator == b":" and (text.startswith(b"//", end) or before.endswith(b"://" + stem))
    if strength is None or is_in_a_url:
        return
    end = match_end(_BEFORE_THE_VALUE, text, end)
    opening = _OPENING.match(text, end)
    first = opening.end() if opening else end
    if scheme := _SCHEME.match(text, first):
        strength, first = "token", scheme.end()
    if _COOKIES.match(text, start) and (cookies := _COOKIE_LIST.match(text, first)):
        yield cookies.span()
    elif opening and (last := _closing_quote(text, first, opening)) is not None:
        if (value := _sample(text, first, last)) and quoted_is_secret(value, strength, separator):
            yield first, last
    else:
        yield from _unquoted(text, start - len(stem), first, strength, separator)


def _unquoted(text: bytes, name: int, first: int, strength: Strength, separator: bytes) -> Iterator[Span]:
    last = _bare_end(text, name, first, first + SAMPLE_BYTES)
    if not (value := _sample(text, first, last)):
        return
    if strength in ("variable", "sure") and separator.strip() and (groups := _APP_PASSWORD.match(text, first)):
        yield groups.span()
        return
    if strength == "sure" and separator == b" = " and is_setting(value, text[last : last + 1]):
        strength = "variable" if _starts_line(text, name) else strength
    if bare_is_secret(value, strength, separator, text[last : last + 8]):
        yield first, _bare_end(text, name, first, len(text)) if last - first > SAMPLE_BYTES // 2 else last


def _sample(text: bytes, first: int, last: int) -> bytes | None:
    """Returns the start of a value for checking, or None if it is too short, a reference or a path."""
    value = text[first : min(last, first + SAMPLE_BYTES)].replace(BLANK, b"")
    return None if len(value.strip(b"`")) < SHORTEST_VALUE or is_reference(value) or is_path(value) else value


def _starts_line(text: bytes, name: int) -> bool:
    return _LINE_START.search(text_before(text, name, LOOKBEHIND_BYTES)) is not None


def _closing_quote(text: bytes, position: int, opening: re.Match[bytes]) -> int | None:
    """Returns where a quoted value ends: at a quote that is escaped as deeply as the one that opened it."""
    depth, quote = len(opening[1]), opening[2]
    if quote == FIELD_QUOTE:
        found = text.find(quote, position)
        return found if found >= 0 else None
    first, limit = position, position + LONGEST_QUOTED
    while (found := text.find(quote, position, limit)) >= 0:
        piece = text[position:found]
        if b"\0" in piece or (len(quote) == 1 and b"\n" in piece):
            return None
        if (len(piece) - len(piece.rstrip(b"\\"))) % (2 * depth + 2) == depth:
            return max(found - depth, first)
        position = found + 1
    return None


def _bare_end(text: bytes, name: int, first: int, limit: int) -> int:
    """Returns where an unquoted value ends, without the punctuation that follows it."""
    if not (bare := _BARE.match(text, first, limit)):
        return first
    value = bare[0]
    # Inside a string, \n ends the line. Elsewhere it is two characters of the secret.
    if (escape := _ESCAPED_LINE_END.search(value)) and _QUOTED_BEFORE.search(text_before(text, name, LOOKBEHIND_BYTES)):
        value = value[: escape.start()].rstrip(b"\\")
    end = len(value.rstrip(b",;.:)]}"))
    is_balanced = (opener := _OPENERS.get(value[end : end + 1])) and opener in value
    return first + end + bool(is_balanced)


def _weak_assignment(text: bytes, start: int, _: int) -> Iterator[Span]:
    return _assignment(text, start, match_end(_WEAK_ASSIGNMENT, text, start))


_KEYWORDS = (
    f"{ANY_PASSWORD}|secret|psk|authorization|cookie|sessionid|密钥|秘钥|令牌|identified by|bearer |{KEY}"
    rf"|(?:token|pass|pwd?){_SUFFIX}(?:{_ASSIGNS})|(?-i:_(?:TOKEN|KEY|PASS|SALT))|--[\w-]*token|token is"
)
DETECTORS = (
    PatternDetector("assignment", CANDIDATE, _assignment, prefilter=_KEYWORDS),
    PatternDetector("assignment", WEAK_CANDIDATE, _weak_assignment),
)
