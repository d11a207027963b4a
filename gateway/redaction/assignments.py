"""Secrets known by the name that they are given to, in code, config files, commands, headers and prose."""

import re
from functools import lru_cache
from typing import Literal

from minicpm_runtime.gateway.redaction.findings import Detector, Span
from minicpm_runtime.gateway.redaction.settings import compile_pattern

FIELD_QUOTE = b"\x01"  # stands round a JSON string that is scanned behind its key, and so may hold any other quote
BLANK = b"\x02"  # covers a placeholder, which is no secret whatever it is given to

_PASSWORD = (
    "pass(?:word|wd|phrase|code|wort)|kennwort|contraseña|mot de passe|senha|пароль|密码|密碼|口令|パスワード|비밀번호"
)
_WORD = f"{_PASSWORD}|secret|pass|pwd?|psk|token|key|auth|authorization|credentials?|cookie|sig|sessionid|密钥|令牌"
_SUFFIX = r"(?:[_.-]?(?:\d{1,2}|prod|production|dev|staging|test|live|value|hash|base|b64|new|old|confirm|admin|root))?"
_QUOTE = r"""\\*["'`]"""
_TYPE = r": *(?:str|string|String|&str|bytes|SecretStr|Optional\[str\]|str \| None) *="
_ASSIGNS = rf"(?:{_QUOTE})?\]?\**[ \t]*(?:{_TYPE}|:=|=>|\?=|===?|=|:\**|：)|>|(?:{_QUOTE})?\s+value[:=]"
_SAID = rf"{_PASSWORD}|secret|--[\w-]*token|api[ _-]?key|(?-i:_TOKEN|IDENTIFIED BY)"
_LOOSELY = rf"(?:{_SAID})(?:(?: for \S{{1,30}}| \(\w+\))(?: is|:)| is| was| to|是|为|[ \t])|token is|password\("
_AS_ARGUMENT = rf"(?-i:_(?:PASSWORD|SECRET|TOKEN|KEY)){_QUOTE},"
CANDIDATE = rf"(?i)(?:(?:{_WORD}){_SUFFIX}(?:{_ASSIGNS})|{_LOOSELY}[:：]?|{_AS_ARGUMENT}|\bbearer )[ \t]*"
IN_A_COMMAND = r"""\b(?:mysql\w*(?: [\w.=-]+){0,8} -p|sshpass -p ?)['"]?(?P<value>[^\0- '"$<\\][^\0- '"\\]{2,})"""

_NAME_BEFORE = re.compile(rb"[\w-]{0,40}")
_NAME = re.compile(
    f"(?i)(?:{_WORD}|--[\\w-]*token|api[ _-]?key|identified by|bearer|_[A-Z]+)(?={_SUFFIX}(?![A-Za-z]))".encode()
)
_SURELY_SECRET = re.compile(
    f"(?:{_PASSWORD}|secret|密钥|令牌|identified by|(?<![a-z])(?:pass|pwd?|psk)|(?:db|user|admin)(?:pass|pwd?)"
    "|(?:api|access|secret|private|auth|licen[sc]e|encryption|signing|master|account|app|subscription)[ _-]?key"
    "|(?:api|access|secret|private|auth|refresh|bearer|session|bot)[_-]?token)$".encode()
)
_PASSES = re.compile(rb"(?:first|second|single|multi|one|two|forward|backward|graph|pre|post|custom|_to)\w*pass$")
_OPENING = re.compile(rb"""(?:[bur]|@)?(\\*)("{3}|'{3}|["'`\x01])""")
_SCHEME = re.compile(rb"(?i)(?:bearer|basic|token|bot|apikey) +")
_COOKIES = re.compile(rb"(?i)cookie\W{0,3}:")
_COOKIE_LIST = re.compile(rb"""[\w.-]{1,64}=[^\0- "'\\;{$]++(?:; ?[\w.-]++=[^\0- "'\\;]*+)*+""")
_BLOCK = re.compile(rb"[|>][-+]?\r?\n +")
# An unquoted value ends at a space, at a quote that closes something, at the next parameter, or where CJK text resumes.
_BARE = re.compile(
    rb"""(?:(?!\\*["'`](?:[\s,;:)\]}\x01]|\\+[nr]|$)|[&;,][A-Za-z_][\w ]{1,30}=|</)[^\0- \xe3-\xe9\xef])++"""
    rb"""|[\xe4-\xe9](?:(?!\xe3\x80|\xef\xbc)[^\0- ])++"""
)
_ESCAPED_LINE_END = re.compile(rb"\\[nr]")
_QUOTED_BEFORE = re.compile(rb"""(?:["']|\\[nr])[^\n]*\Z""")
_REFERENCE = re.compile(
    rb"""(?x) \$\{.*|\$\(.*|\$[A-Z_][A-Z_\d]*|\$[a-z_]+|.*\{\{.*|\{[\w.\[\]'"()!:]*\}|%\(?\w*\)?s|%\w+%|<[^<>]*>|<[a-z]+
    |(?i: (.)\1*|\W{0,3}|.*(?:\*{3}|x{5}|\.{3})|your[_\ -][a-z_\ -]+|\[?redacted\]?|none|null|nil|true|false
    |undefined|empty|required|optional|str|string|bytes|int|bool|boolean|any|object|password|passwd|pass|secret|token)"""
)
_NAMES_A_SECRET = re.compile(rb"(?i)pass|secret|token|key|pwd|auth|cred")
_IDENTIFIER = re.compile(rb"[*&!$@:]{0,2}[A-Za-z_]\w*(?:(?:\.|::|->|\?\.)[A-Za-z_]\w*)*")
_CALL = re.compile(rb"""[(\[{]*(?:[A-Za-z_][a-z_.]*(?:[A-Z][a-z_.]+)*\d{0,3}[\w.]{0,1}|[A-Z_.]+|\w+\.[\w.]+)?[(\[{]""")
_PHRASE = re.compile(rb"[A-Za-z_.:/ ,'()-]+")
_PATH = re.compile(rb"(?:~|\.{0,2})(?:/[a-z_.-][\w.-]*)+/?|https?://[^@?]*")
_CHANGES_OF_CLASS = re.compile(rb"[a-z](?=[A-Z\d])|\d(?=[A-Za-z])|[A-Z](?=\d)")
_SEPARATED_WORDS = re.compile(rb"(?:[A-Za-z]{2,}\d{0,3}|\d{1,4})(?:[-_./:]+(?:[A-Z]?[a-z]+\d{0,3}|[A-Z]+|\d{1,4})){2,}")
_PIECES = re.compile(rb"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_DIGIT = re.compile(rb"\d")
_MORE_WORDS = re.compile(rb" +[A-Za-z(|`]")
_CAMEL_CASE = re.compile(rb"[A-Z][a-z]+\d*[A-Z][a-z]")
_TYPE_ENDS = re.compile(rb"[,);]| [=|]")
_OPENERS = {b")": b"(", b"]": b"[", b"}": b"{"}
_UNLIKE_CODE = re.compile(rb"[!@#$^~?]|^[A-Z][a-z]+\(\d{2,}\)$")
LOOKS_BACK = 200
LONGEST_JUDGED = 128
LONGEST_QUOTED = 8192

Strength = Literal["variable", "sure", "token", "maybe"]  # the first is a sure name in the environment: NAME=value


def looks_random(value: bytes) -> bool:
    changes = len(_CHANGES_OF_CLASS.findall(value))
    needed = max(2, len(value) // 12) if _DIGIT.search(value) else max(4, len(value) // 7)
    return len(value) >= 12 and changes >= needed and not _SEPARATED_WORDS.fullmatch(value)


def _is_made_of_words(name: bytes) -> bool:
    """Random letters change case every two or so. Names in code do so at each word."""
    pieces = _PIECES.findall(name)
    return len(name) >= 3.5 * len(pieces) and any(len(piece) > 2 and piece[-1:].islower() for piece in pieces)


def is_reference(value: bytes) -> bool:
    """A variable, a template's slot or a stand-in, which says where the secret is and not what it is."""
    return _REFERENCE.fullmatch(value[:LONGEST_JUDGED]) is not None


@lru_cache(maxsize=4096)
def _meaning(reversed_stem: bytes, candidate: bytes) -> tuple[Strength, bytes]:
    """How surely the name is a secret's, and what stands between it and the value."""
    word = found[0] if (found := _NAME.match(candidate)) else b""
    name = re.sub(rb"(?<=[a-z])(?=[A-Z])", b"_", reversed_stem[::-1] + word).decode().lower().encode()
    between = candidate[len(word) :]
    is_sure = _SURELY_SECRET.search(name.replace(b"pass_word", b"password")) and not _PASSES.search(name)
    if between == b"=" and word.isupper() and (is_sure or word == b"TOKEN"):
        return "variable", between
    if is_sure:
        return "sure", between
    return "token" if name.endswith((b"token", b"authorization", b"bearer", b"sessionid")) else "maybe", between


def _assignment(text: bytes, start: int, end: int) -> Span | None:
    stem = _NAME_BEFORE.match(text[max(start - 40, 0) : start][::-1])
    assert stem
    strength, between = _meaning(stem[0], text[start : min(end, start + 80)])
    if block := _BLOCK.match(text, end):
        end = block.end()
    opening = _OPENING.match(text, end)
    first = opening.end() if opening else end
    if scheme := _SCHEME.match(text, first):
        strength, first = "token", scheme.end()
    if _COOKIES.match(text, start) and (cookies := _COOKIE_LIST.match(text, first)):
        return cookies.span()
    last = _closing(text, first, opening) if opening else None
    quoted = last is not None
    if last is None:
        last = _bare_end(text, start, first, first + LONGEST_JUDGED)
    value = text[first : min(last, first + LONGEST_JUDGED)].replace(BLANK, b"")
    if len(value.strip(b"`")) < 3 or is_reference(value) or _PATH.fullmatch(value):
        return None
    if quoted:
        return (first, last) if _quoted_is_secret(value, strength, between) else None
    if strength != "variable" and not _bare_is_secret(value, strength, between, text[last : last + 8]):
        return None
    return first, _bare_end(text, start, first, len(text)) if last - first > LONGEST_JUDGED // 2 else last


def _closing(text: bytes, position: int, opening: re.Match[bytes]) -> int | None:
    """A quote closes the value when it is escaped as deeply as the one that opened it."""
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
    if not (bare := _BARE.match(text, first, limit)):
        return first
    value = bare[0]
    # Inside a string, \n ends the line. Elsewhere it is two characters of the secret.
    if (escape := _ESCAPED_LINE_END.search(value)) and _QUOTED_BEFORE.search(text[max(name - LOOKS_BACK, 0) : name]):
        value = value[: escape.start()].rstrip(b"\\")
    end = len(value.rstrip(b",;.:)]}"))
    is_balanced = (opener := _OPENERS.get(value[end : end + 1])) and opener in value
    return first + end + bool(is_balanced)


def _quoted_is_secret(value: bytes, strength: Strength, between: bytes) -> bool:
    if value.startswith((b" ", b", ", b") ", b"); ", b"), ")):  # the quote closed a string, as in "password=" + given
        return False
    if strength in ("token", "maybe") or b"," in between:
        return _stands_out(value, strength)
    if not _PHRASE.fullmatch(value):
        return bool(between.strip()) or b" " not in value
    if b" " in value:
        is_label = value.endswith((b".", b":", b": ")) or (value[:1].isupper() and _NAMES_A_SECRET.search(value))
        return bool(between.strip()) and not is_label
    is_name = b"_" in value or b"." in value or value.lower().startswith(b"x-")
    return strength == "variable" or not (is_name and _NAMES_A_SECRET.search(value))


def _bare_is_secret(value: bytes, strength: Strength, between: bytes, after: bytes) -> bool:
    if value.startswith((b"=", b">", b"`", b"--", b"%(")) or _is_code(value, strength, between, after):
        return False
    has_digit, identifier = _DIGIT.search(value), _IDENTIFIER.fullmatch(value)
    in_code = after.startswith((b",", b")", b";", b"}", b"]", b":")) or between.startswith(b" =")
    if identifier and (b"." in value or value[:1] in b"*&$:") and not looks_random(value):
        return bool(strength == "sure" and has_digit and not in_code and not value.startswith((b"self.", b"this.")))
    if strength != "sure":
        return _stands_out(value, strength) and not (identifier and in_code and not looks_random(value))
    if not (b"=" in between or b":" in between or b">" in between or "：".encode() in between):
        return len(value) >= 6 and bool(has_digit or looks_random(value))
    if not _PHRASE.fullmatch(value):
        return not (identifier and in_code and _NAMES_A_SECRET.search(value) and len(_DIGIT.findall(value)) == 1)
    is_variable = identifier and (in_code or (b"=" in between and b"_" in value and _NAMES_A_SECRET.search(value)))
    is_prose = between != b"=" and (_MORE_WORDS.match(after) or after.startswith(b".") or between == b":")
    is_type = identifier and b":" in between and value[:1].isupper() and _NAMES_A_SECRET.search(value)
    return looks_random(value) or not (is_variable or is_prose or is_type)


def _is_code(value: bytes, strength: Strength, between: bytes, after: bytes) -> bool:
    """A call, a subscript, or the name of a type or an attribute."""
    if strength == "sure" and _UNLIKE_CODE.search(value) and b"'" not in value and b'"' not in value:
        return False
    name = _IDENTIFIER.match(value)
    if name is None or not _is_made_of_words(name[0]) or between == b"=":
        return _CALL.match(value) is not None
    if name.end() < len(value):
        return value[name.end()] in b"(["
    is_compound = b"." in value or _CAMEL_CASE.search(value) is not None
    return is_compound and (strength != "sure" or between.startswith(b" =") or _TYPE_ENDS.match(after) is not None)


def _stands_out(value: bytes, strength: Strength) -> bool:
    """Names such as `key` and `token` are mostly not secrets', so the value has to look the part."""
    if b" " in value and b"=" not in value:
        return False
    if strength == "maybe":
        return len(value) >= 16 and looks_random(value)
    mixed = _DIGIT.search(value) and not value.isdigit() and value[:1].isalnum() and not _NAMES_A_SECRET.search(value)
    return looks_random(value) or bool(len(value) >= 8 and mixed and not _SEPARATED_WORDS.fullmatch(value))


DETECTORS = (
    Detector("assignment", compile_pattern(CANDIDATE), _assignment),
    Detector("assignment", compile_pattern(IN_A_COMMAND)),
)
