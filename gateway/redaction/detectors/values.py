"""Decides whether a value looks like a secret, or like code, prose or a reference to a secret."""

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
SAMPLE_BYTES = 128  # only this much of a value is checked
SHORTEST_RANDOM = 12
SHORTEST_WEAKLY_NAMED = 16
SHORTEST_MIXED = 8  # of letters and digits
SHORTEST_IN_PROSE = 6
# A piece is a run of one class of character. In base 62 or 64 it is about two long, and in a name it is a word.
LONGEST_MEAN_PIECE_OF_NOISE = 3.4
SHORTEST_MEAN_PIECE_OF_WORDS = 3.5
MOST_WORDS_IN_NOISE = 0.4  # as a share of its length

# How surely a name is a secret's, surest first:
#   variable   a sure name where no code can stand, as in `DB_PASSWORD=`
#   sure       `password`, `api_key`
#   qualified  a sure name with more words after it, as in `password_readonly`
#   token      `token`, `authorization`
#   maybe      `key`, `sig`
Strength = Literal["variable", "sure", "qualified", "token", "maybe"]

# Words that describe a password, as in "the password is wrong", and so are not taken for one.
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
    """Says whether a value changes between letters, cases and digits as often as generated text does."""
    changes = len(_CHANGES_OF_CLASS.findall(value))
    needed = max(2, len(value) // 12) if _DIGIT.search(value) else max(4, len(value) // 7)
    return len(value) >= SHORTEST_RANDOM and changes >= needed and not _SEPARATED_WORDS.fullmatch(value)


def is_random_key(value: bytes) -> bool:
    """Says whether a value looks random and is not an identifier made of words."""
    sample = value[:SAMPLE_BYTES]
    return looks_random(sample) and (not sample.strip(HEXADECIMAL) or not _is_made_of_words(sample))


def is_noise(value: bytes) -> bool:
    """Applies the strictest test of randomness, for a value that nothing names."""
    sample = value[:SAMPLE_BYTES]
    pieces = _PIECES.findall(sample)
    in_words = sum(len(piece) for piece in pieces if len(piece) > 3 and _WORD.fullmatch(piece))
    has_short_pieces = sum(map(len, pieces)) < LONGEST_MEAN_PIECE_OF_NOISE * len(pieces)
    return has_short_pieces and in_words < MOST_WORDS_IN_NOISE * len(sample) and len(sample) < 4 * len(pieces)


def names_a_secret(value: bytes) -> bool:
    return _NAMES_A_SECRET.search(value) is not None


def is_reference(value: bytes) -> bool:
    """Says whether a value only points to a secret, as a variable, a template's slot or `<your key>` does."""
    return _REFERENCE.fullmatch(value[:SAMPLE_BYTES]) is not None


def is_path(value: bytes) -> bool:
    return _PATH.fullmatch(value) is not None


def _is_argument(separator: bytes) -> bool:
    """Says whether a value merely follows its name, as a call's next argument, a fallback or a table's next cell."""
    return (b"," in separator and b"value" not in separator.lower()) or b"|" in separator or b"??" in separator


def _qualified_is_secret(value: bytes, may_be_code: bool) -> bool:
    if may_be_code:
        return is_random_key(value)
    is_mixed = _DIGIT.search(value) and _LETTERS.search(value) and not names_a_secret(value)
    return (
        b" " not in value
        and not _CALL.match(value)
        and (looks_random(value) or bool(len(value) >= SHORTEST_MIXED and is_mixed))
    )


def quoted_is_secret(value: bytes, strength: Strength, separator: bytes) -> bool:
    """Decides on a quoted value, given its name's strength and the separator between the two."""
    if strength == "qualified":
        return _qualified_is_secret(value, may_be_code=False)
    if value.startswith((b" ", b", ", b") ", b"); ", b"), ")):  # the quote closed a string, as in "password=" + given
        return False
    if _is_argument(separator) and strength == "variable" and value.isalpha() and value.islower():
        return not names_a_secret(value)
    if strength in ("token", "maybe") or _is_argument(separator):
        return _looks_like_a_token(value, strength)
    if not _PHRASE.fullmatch(value):
        return bool(separator.strip()) or b" " not in value
    if b" " in value:
        is_label = value.endswith((b".", b":", b": ")) or (value[:1].isupper() and names_a_secret(value))
        return bool(separator.strip()) and not is_label
    is_name = b"_" in value or b"." in value or value.lower().startswith(b"x-")
    return strength == "variable" or not (is_name and names_a_secret(value))


def bare_is_secret(value: bytes, strength: Strength, separator: bytes, after: bytes) -> bool:
    """Decides on an unquoted value, which may be code. `after` is the text that follows it."""
    if strength == "qualified":
        return _qualified_is_secret(value, may_be_code=separator.startswith(b" "))
    if strength == "variable" and not _is_argument(separator):
        return True
    if value.startswith((b"=", b">", b"`", b"--", b"%(")) or _is_code(value, strength, separator, after):
        return False
    has_digit, identifier = _DIGIT.search(value), _IDENTIFIER.fullmatch(value)
    in_code = after.startswith((b",", b")", b";", b"}", b"]", b":")) or separator.startswith(b" =")
    if identifier and (b"." in value or value[:1] in b"*&$:") and not looks_random(value):
        return bool(strength == "sure" and has_digit and not in_code and not value.startswith((b"self.", b"this.")))
    if strength != "sure":
        return _looks_like_a_token(value, strength) and not (identifier and in_code and not looks_random(value))
    if not (b"=" in separator or b":" in separator or b">" in separator or "：".encode() in separator):
        return len(value) >= SHORTEST_IN_PROSE and bool(has_digit or looks_random(value) or _UNLIKE_CODE.search(value))
    if not _PHRASE.fullmatch(value):
        return not (identifier and in_code and names_a_secret(value) and len(_DIGIT.findall(value)) == 1)
    is_variable = identifier and (in_code or (b"=" in separator and b"_" in value and names_a_secret(value)))
    is_prose = separator != b"=" and (_MORE_WORDS.match(after) or after.startswith(b".") or separator == b":")
    is_type = identifier and b":" in separator and value[:1].isupper() and names_a_secret(value)
    return looks_random(value) or not (is_variable or is_prose or is_type)


def is_setting(value: bytes, after: bytes) -> bool:
    """Says whether a value ends its line as in an INI file, and has no dots, quotes or calls as code would."""
    is_dotted_or_called = b"." in value or b'"' in value or b"'" in value or value.endswith((b")", b"]", b"(", b"["))
    return after in b"\r\n\x01" and not is_dotted_or_called


def _is_code(value: bytes, strength: Strength, separator: bytes, after: bytes) -> bool:
    """Says whether a value is a call, a subscript, or the name of a type or an attribute."""
    if strength == "sure" and _UNLIKE_CODE.search(value) and b"'" not in value and b'"' not in value:
        return False
    name = _IDENTIFIER.match(value)
    if name is None or not _is_made_of_words(name[0]) or separator == b"=":
        return _CALL.match(value) is not None and not (strength == "sure" and _is_unclosed_noise(value))
    if name.end() < len(value):
        return value[name.end()] in b"(["
    is_compound = b"." in value or _CAMEL_CASE.search(value) is not None
    return is_compound and (strength != "sure" or separator.startswith(b" =") or _TYPE_ENDS.match(after) is not None)


def _is_made_of_words(name: bytes) -> bool:
    """Says whether a name changes case at each word, as code does, and not every two letters or so."""
    pieces = _PIECES.findall(name)
    return len(name) >= SHORTEST_MEAN_PIECE_OF_WORDS * len(pieces) and any(
        len(piece) > 2 and piece[-1:].islower() for piece in pieces
    )


def _is_unclosed_noise(value: bytes) -> bool:
    return value[-1:].isalnum() and len(_CHANGES_OF_CLASS.findall(value)) >= 2 and not _is_made_of_words(value)


def _looks_like_a_token(value: bytes, strength: Strength) -> bool:
    """Applies the stricter test for values of names such as `key` and `token`, which are mostly not secret."""
    if b" " in value and b"=" not in value:
        return False
    if strength == "maybe":
        return len(value) >= SHORTEST_WEAKLY_NAMED and looks_random(value)
    mixed = _DIGIT.search(value) and not value.isdigit() and value[:1].isalnum() and not names_a_secret(value)
    return looks_random(value) or bool(len(value) >= SHORTEST_MIXED and mixed and not _SEPARATED_WORDS.fullmatch(value))


def is_ordinary_word(word: bytes) -> bool:
    return (word := word.lower()) in _ORDINARY_WORDS or _ORDINARY_ENDING.fullmatch(word) is not None


def is_technical_term(word: bytes) -> bool:
    """Says whether a word is a term such as `sha256` or `32-byte`, which mixes letters and digits as passwords do."""
    return _TECHNICAL.fullmatch(word) is not None
