"""Whether a value looks like a secret, or like code, prose or a stand-in for one."""

import re
from typing import Literal

_REFERENCE = re.compile(
    rb"""(?x) \$\{.*|\$\(.*|\$[A-Z_][A-Z_\d]*|\$[a-z_]+|.*\{\{.*|\{[\w.\[\]'"()!:]*\}|%\(?\w*\)?s|%\w+%|<[^<>]*>|<[a-z]+
    |(?i: (.)\1*|\W{0,3}|.*(?:\*{3}|x{5}|\.{3})|your[_\ -][a-z_\ -]+|\[?redacted\]?|none|null|nil|true|false
    |undefined|empty|required|optional|str|string\??|bytes|int|bool|boolean|any|object|password|passwd|pass|secret|token)"""
)
_NAMES_A_SECRET = re.compile(rb"(?i)(?<!com)pass(?!ion)|secret|token|(?<![md]on|tur|hoc|mic|his)key|pwd|auth|cred")
_IDENTIFIER = re.compile(rb"[*&!$@:]{0,2}[A-Za-z_]\w*(?:(?:\.|::|->|\?\.)[A-Za-z_]\w*)*")
_CALL = re.compile(rb"""[(\[{]*(?:[A-Za-z_][a-z_.]*(?:[A-Z][a-z_.]+)*\d{0,3}[\w.]{0,1}|[A-Z_.]+|\w+\.[\w.]+)?[(\[{]""")
_PHRASE = re.compile(rb"[A-Za-z_.:/ ,'()-]+")
_PATH = re.compile(rb"(?:~|\.{0,2})(?:/[a-z_.-][\w.-]*)+/?|https?://[^@?]*")
_CHANGES_OF_CLASS = re.compile(rb"[a-z](?=[A-Z\d])|\d(?=[A-Za-z])|[A-Z](?=\d)")
_SEPARATED_WORDS = re.compile(rb"(?:[A-Za-z]{2,}\d{0,3}|\d{1,4})(?:[-_./:]+(?:[A-Z]?[a-z]+\d{0,3}|[A-Z]+|\d{1,4})){2,}")
_PIECES = re.compile(rb"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_WORD = re.compile(rb"(?i)[^aeiouy\d]{0,3}(?:[aeiouy]++[^aeiouy\d]{0,3}+)+")
_DIGIT = re.compile(rb"\d")
_LETTERS = re.compile(rb"[A-Za-z]{2}")
_MORE_WORDS = re.compile(rb" +[A-Za-z(|`]")
_CAMEL_CASE = re.compile(rb"[A-Z][a-z]+\d*[A-Z][a-z]")
_TYPE_ENDS = re.compile(rb"[,);]| [=|]")
_UNLIKE_CODE = re.compile(rb"[!@#$^~?]|^[A-Z][a-z]+\(\d{2,}\)$")
LIKE_A_KEY = re.compile(rb"(?<![\w+.-])[\w+-][\w+/-]{19,}+=*+(?![.(]\w)")
HEXADECIMAL = b"0123456789abcdef-"  # as in a hash or a UUID
SAMPLE_BYTES = 128

# How surely a name is a secret's. "variable" is a sure name in a place where no code can stand, and "qualified" is one
# with more words after it.
Strength = Literal["variable", "sure", "qualified", "token", "maybe"]

# What is said of a password, as against what one is.
_ORDINARY = """
    about above absent again almost already also always an and another any as at available back bad bcrypt been being
    below best blank both broken built by bytes can case changed chosen clear common complex correct correctly default
    different does done due easy either else empty enough equal ever exactly expired fake false field fields file fine
    first for forgotten found from given gone good great hard hash here hidden how in incorrect indeed input insecure
    inside instead int invalid is it its just kept key known last left less like long longer lost low made manager match
    mine more much must needed neither never new next nil no none not nothing now null number odd of off often ok okay
    old on one only or ours out over part password passwords plain plaintext policy prefix present private prompt
    protected public put random read ready really reset right run safe same secret secure seen sent set short shown
    simple something still stolen str string strong such sure taken text than that the their then there therefore these
    this token too true unique unknown unsafe unset up used usual valid very via visible weak weird what when where
    which while will with without worse written wrong yours
    argument attribute authentication automatically column form keyword method option parameter property variable
    falsch richtig leer ungültig abgelaufen nicht erforderlich zu incorrecte invalide requis vide trop incorrecta
    obligatoria
"""
_ORDINARY_WORDS = frozenset(_ORDINARY.encode().split())
_ORDINARY_ENDING = re.compile(rb"[a-z-]{3,8}(?:[^e]ed|ing|ly|[ai]ble|[st]ive|nal|[ao]ry|tion|ment|less|ic|ous|[ae]nt)")
_TECHNICAL = re.compile(
    rb"(?i)(?:hmac|sha|md|aes|des|rsa|pbkdf|argon|blake|pkcs|base|b|utf|latin|iso|cp|rfc|pep|cve|x|oauth|tls|ssl|ipv|http"
    rb"|u?int|float|win|python|py|urllib|boto|ed|curve|secp|[ehr]s|v|s|ec|k|ntlmv?|socks|krb|fido|i|gh|issue|scram-sha)"
    rb"[-#]?\d+(?:[a-z]{0,7}\d?)(?:-\w+)*|\d+-?(?:bits?|bytes?|char\w*|digits?|days?|st|nd|rd|th|fa|password)|0x\w+"
    rb"|\d{4}-\d\d-\d\dT\d+|(?-i:[A-Z]{2,}-\d+)|(?:user|host|server|node|db|test|arg|line|step|file|name|value|app)-?\d{1,2}"
    rb"|(?:new|old)?password\d"
)


def looks_random(value: bytes) -> bool:
    changes = len(_CHANGES_OF_CLASS.findall(value))
    needed = max(2, len(value) // 12) if _DIGIT.search(value) else max(4, len(value) // 7)
    return len(value) >= 12 and changes >= needed and not _SEPARATED_WORDS.fullmatch(value)


def is_random_key(value: bytes) -> bool:
    """With little else to go on: so not a name that code has made of words."""
    sample = value[:SAMPLE_BYTES]
    return looks_random(sample) and (not sample.strip(HEXADECIMAL) or not _is_made_of_words(sample))


def is_noise(value: bytes) -> bool:
    """With nothing else to go on: in base 62 or 64, a run of one class of character is about two long."""
    sample = value[:SAMPLE_BYTES]
    pieces = _PIECES.findall(sample)
    in_words = sum(len(piece) for piece in pieces if len(piece) > 3 and _WORD.fullmatch(piece))
    return sum(map(len, pieces)) < 3.4 * len(pieces) and in_words < 0.4 * len(sample) and len(sample) < 4 * len(pieces)


def names_a_secret(value: bytes) -> bool:
    return _NAMES_A_SECRET.search(value) is not None


def is_reference(value: bytes) -> bool:
    """A variable, a template's slot or a stand-in, which says where the secret is and not what it is."""
    return _REFERENCE.fullmatch(value[:SAMPLE_BYTES]) is not None


def is_path(value: bytes) -> bool:
    return _PATH.fullmatch(value) is not None


def _is_argument(between: bytes) -> bool:
    """The value only follows the name, as a call's next argument, a fallback or a table's next cell."""
    return (b"," in between and b"value" not in between.lower()) or b"|" in between or b"??" in between


def _qualified_is_secret(value: bytes, may_be_code: bool) -> bool:
    if may_be_code:
        return is_random_key(value)
    is_mixed = _DIGIT.search(value) and _LETTERS.search(value) and not names_a_secret(value)
    return b" " not in value and not _CALL.match(value) and (looks_random(value) or bool(len(value) >= 8 and is_mixed))


def quoted_is_secret(value: bytes, strength: Strength, between: bytes) -> bool:
    if strength == "qualified":
        return _qualified_is_secret(value, may_be_code=False)
    if value.startswith((b" ", b", ", b") ", b"); ", b"), ")):  # the quote closed a string, as in "password=" + given
        return False
    if _is_argument(between) and strength == "variable" and value.isalpha() and value.islower():
        return not names_a_secret(value)
    if strength in ("token", "maybe") or _is_argument(between):
        return _stands_out(value, strength)
    if not _PHRASE.fullmatch(value):
        return bool(between.strip()) or b" " not in value
    if b" " in value:
        is_label = value.endswith((b".", b":", b": ")) or (value[:1].isupper() and names_a_secret(value))
        return bool(between.strip()) and not is_label
    is_name = b"_" in value or b"." in value or value.lower().startswith(b"x-")
    return strength == "variable" or not (is_name and names_a_secret(value))


def bare_is_secret(value: bytes, strength: Strength, between: bytes, after: bytes) -> bool:
    if strength == "qualified":
        return _qualified_is_secret(value, may_be_code=between.startswith(b" "))
    if strength == "variable" and not _is_argument(between):
        return True
    if value.startswith((b"=", b">", b"`", b"--", b"%(")) or _is_code(value, strength, between, after):
        return False
    has_digit, identifier = _DIGIT.search(value), _IDENTIFIER.fullmatch(value)
    in_code = after.startswith((b",", b")", b";", b"}", b"]", b":")) or between.startswith(b" =")
    if identifier and (b"." in value or value[:1] in b"*&$:") and not looks_random(value):
        return bool(strength == "sure" and has_digit and not in_code and not value.startswith((b"self.", b"this.")))
    if strength != "sure":
        return _stands_out(value, strength) and not (identifier and in_code and not looks_random(value))
    if not (b"=" in between or b":" in between or b">" in between or "：".encode() in between):
        return len(value) >= 6 and bool(has_digit or looks_random(value) or _UNLIKE_CODE.search(value))
    if not _PHRASE.fullmatch(value):
        return not (identifier and in_code and names_a_secret(value) and len(_DIGIT.findall(value)) == 1)
    is_variable = identifier and (in_code or (b"=" in between and b"_" in value and names_a_secret(value)))
    is_prose = between != b"=" and (_MORE_WORDS.match(after) or after.startswith(b".") or between == b":")
    is_type = identifier and b":" in between and value[:1].isupper() and names_a_secret(value)
    return looks_random(value) or not (is_variable or is_prose or is_type)


def is_setting(value: bytes, after: bytes) -> bool:
    """`password = value`, unindented and alone on its line, is far more often an INI file's than a program's."""
    is_dotted_or_called = b"." in value or b'"' in value or b"'" in value or value.endswith((b")", b"]", b"(", b"["))
    return after in b"\r\n\x01" and not is_dotted_or_called


def _is_code(value: bytes, strength: Strength, between: bytes, after: bytes) -> bool:
    """A call, a subscript, or the name of a type or an attribute."""
    if strength == "sure" and _UNLIKE_CODE.search(value) and b"'" not in value and b'"' not in value:
        return False
    name = _IDENTIFIER.match(value)
    if name is None or not _is_made_of_words(name[0]) or between == b"=":
        return _CALL.match(value) is not None and not (strength == "sure" and _is_unclosed_noise(value))
    if name.end() < len(value):
        return value[name.end()] in b"(["
    is_compound = b"." in value or _CAMEL_CASE.search(value) is not None
    return is_compound and (strength != "sure" or between.startswith(b" =") or _TYPE_ENDS.match(after) is not None)


def _is_made_of_words(name: bytes) -> bool:
    """Random letters change case every two or so. Names in code do so at each word."""
    pieces = _PIECES.findall(name)
    return len(name) >= 3.5 * len(pieces) and any(len(piece) > 2 and piece[-1:].islower() for piece in pieces)


def _is_unclosed_noise(value: bytes) -> bool:
    return value[-1:].isalnum() and len(_CHANGES_OF_CLASS.findall(value)) >= 2 and not _is_made_of_words(value)


def _stands_out(value: bytes, strength: Strength) -> bool:
    """Names such as `key` and `token` are mostly not secrets', so the value has to look the part."""
    if b" " in value and b"=" not in value:
        return False
    if strength == "maybe":
        return len(value) >= 16 and looks_random(value)
    mixed = _DIGIT.search(value) and not value.isdigit() and value[:1].isalnum() and not names_a_secret(value)
    return looks_random(value) or bool(len(value) >= 8 and mixed and not _SEPARATED_WORDS.fullmatch(value))


def is_ordinary_word(word: bytes) -> bool:
    return (word := word.lower()) in _ORDINARY_WORDS or _ORDINARY_ENDING.fullmatch(word) is not None


def is_technical_term(word: bytes) -> bool:
    """Such as `sha256` or `32-byte`, which mix letters and digits as a password does."""
    return _TECHNICAL.fullmatch(word) is not None
