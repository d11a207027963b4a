"""How each format writes a value: the escapes of JSON, XML, YAML, `.env`, shell, source code and URLs.

Supporting one more way of quoting takes an entry here, and a rule in syntax.py that says where it applies.
"""

import html
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from urllib.parse import quote, unquote

Convert = Callable[[str], str]


class QuotingError(ValueError):
    """The value cannot be written in this place, or read from it, with certainty."""


@dataclass(frozen=True)
class Quoting:
    """One layer of escaping. Two layers with the same name accept each other's spellings."""

    name: str  # completes "The value cannot be written in ..."
    encode: Convert = field(default=str, compare=False)
    decode: Convert = field(default=str, compare=False)


def encode(value: str, layers: Sequence[Quoting]) -> str:
    """Writes a value inside these layers, which are listed outermost first."""
    for layer in reversed(layers):
        try:
            value = layer.encode(value)
        except QuotingError:
            raise QuotingError(layer.name) from None
    return value


_PLAIN = re.compile(r"[\w@.+:/=,%-]*+")
_ESCAPE = re.compile(r"\\u[dD][89abAB]\w\w\\u\w{4}|\\u[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2}|\\.", re.DOTALL)
_ENTITY = re.compile(r"&#?\w{1,32}+;")
_CONTROLS = {"\n": "\\n", "\r": "\\r", "\t": "\\t", "\b": "\\b", "\f": "\\f"}
_UNESCAPED = {escape: control for control, escape in _CONTROLS.items()} | {f"\\{c}": c for c in "\\\"'/$`#"}


def is_plain(value: str) -> bool:
    """Whether the value has no character that a shell or a string literal gives a meaning to."""
    return bool(_PLAIN.fullmatch(value))


def _refusing(pattern: str, then: Convert = str) -> Convert:
    forbidden = re.compile(pattern)

    def convert(text: str) -> str:
        if forbidden.search(text):
            raise QuotingError
        return then(text)

    return convert


def _replacing(name: str, escapes: Mapping[str, str], refused: str | None = None) -> Quoting:
    """A quoting that replaces single characters, and has no other escapes."""
    table, characters = str.maketrans(dict(escapes)), {escape: character for character, escape in escapes.items()}
    escape = re.compile("|".join(map(re.escape, characters)))

    def write(value: str) -> str:
        return value.translate(table)

    def read(text: str) -> str:
        return escape.sub(lambda found: characters[found[0]], text)

    return Quoting(name, _refusing(refused, write) if refused else write, read)


def _backslashed(characters: str) -> dict[str, str]:
    return {character: f"\\{character}" for character in f"\\{characters}"}


def _c_string(name: str, escapes: Mapping[str, str]) -> Quoting:
    """A quoting that also reads the escapes common to C, JSON, Python and JavaScript."""
    table = str.maketrans(dict(escapes))
    return Quoting(name, lambda value: value.translate(table), _read_c_escapes)


def _read_c_escapes(text: str) -> str:
    def meaning(escape: re.Match[str]) -> str:
        if len(escape[0]) == len("\\n"):
            return _UNESCAPED.get(escape[0], escape[0])
        try:
            return str(json.loads('"' + escape[0].replace("\\x", "\\u00") + '"').encode().decode())
        except ValueError:  # half of a surrogate pair
            raise QuotingError from None

    return _ESCAPE.sub(meaning, text)


def _in_json_string(value: str) -> str:
    return json.dumps(value, ensure_ascii=False)[1:-1]


def line_prefix(prefix: str) -> Quoting:
    """Each further line of the value starts with this indentation, or with this sign of a patch."""
    return Quoting(
        f"lines that start with {prefix!r}",
        lambda value: value.replace("\n", f"\n{prefix}"),
        lambda text: text.replace(f"\n{prefix}", "\n"),
    )


def _percent_encoding(name: str, safe: str) -> Quoting:
    def read(text: str) -> str:
        try:
            return unquote(text, errors="strict")
        except UnicodeDecodeError:
            raise QuotingError from None

    return Quoting(name, lambda value: quote(value, safe), read)


def _read_entities(text: str) -> str:
    return _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)


def _as_shell_word(value: str) -> str:
    return value if is_plain(value) else f"'{SHELL_SINGLE.encode(value)}'"


def _as_dotenv_value(value: str) -> str:
    if is_plain(value):
        return value
    try:
        return f"'{DOTENV_SINGLE.encode(value)}'"
    except QuotingError:
        return f'"{DOTENV_DOUBLE.encode(value)}"'


def _as_yaml_scalar(value: str) -> str:
    is_text = not (_ENDS_YAML_SCALAR.search(value) or _YAML_INDICATOR.match(value) or _YAML_TYPED.fullmatch(value))
    return value if is_text or _DECIMAL.fullmatch(value) else f'"{_in_json_string(value)}"'


def _as_csv_field(value: str) -> str:
    return f'"{CSV_QUOTED.encode(value)}"' if _ENDS_CSV_FIELD.search(value) else value


_NOT_PLAIN = r"[^\w@.+:/=,%-]"
_ENDS_CSV_FIELD = re.compile(r'[",\r\n]')
_ENDS_YAML_SCALAR = re.compile(r":\s|\s#|[\r\n\t]|[:\s]\Z")
_YAML_INDICATOR = re.compile(r"""[-?:,\[\]{}#&*!|>'"%@`\s]""")
_YAML_TYPED = re.compile(r"(?i:true|false|yes|no|on|off|null|~|=|<<|[+.\d][\d.:_+eox-]*+|0[xb][\da-f_]++)")
_DECIMAL = re.compile(r"[1-9]\d*+")

# All these read JSON's escapes, but each has further ones that the others would refuse.
JSON_STRING = Quoting("a JSON string", _in_json_string, _read_c_escapes)
TOML_STRING = replace(JSON_STRING, name="a TOML string")
YAML_DOUBLE = replace(JSON_STRING, name="double quotes in YAML")
DOUBLE_QUOTED = replace(JSON_STRING, name="a double-quoted string")
STRING_LITERAL = replace(JSON_STRING, name="a string literal of an unknown language")

# Other string literals in source code
SINGLE_QUOTED = _c_string("a single-quoted string", _backslashed("'") | _CONTROLS)
MULTILINE = _c_string("a multi-line string", _backslashed("\"'") | {"\r": "\\r"})
TEMPLATE = _c_string("a template literal", _backslashed("`$") | {"\r": "\\r"})
INTERPOLATED = Quoting(
    "a string that expands variables",
    _refusing(r"#[{@$]", lambda value: _in_json_string(value).replace("$", "\\$")),
    _read_c_escapes,
)
VERBATIM_SINGLE = _replacing("a single-quoted string of PHP or Ruby", _backslashed("'"))
FORMAT_STRING = _replacing("a format string", {"{": "{{", "}": "}}"})
RAW_STRING = Quoting("a raw string", _refusing(r"""["'`\r\n]|\\\Z"""))
RAW_MULTILINE = Quoting("a raw multi-line string", _refusing(r"""["'`\r]|\\\Z"""))
SQL_STRING = _replacing("an SQL string", {"'": "''"})

# Shell
SHELL_SINGLE = _replacing("single quotes in a shell", {"'": "'\\''"})
SHELL_DOUBLE = _replacing("double quotes in a shell", _backslashed('"$`'))
SHELL_WORD = Quoting("a shell word", _as_shell_word, lambda text: re.sub(r"\\(.)", r"\1", text))
HERE_DOCUMENT = _replacing("a here-document", _backslashed("$`"))
ECHO_ARGUMENT = Quoting("an argument of echo, which may read its backslashes", _refusing(r"\\"))
PRINTF_FORMAT = _replacing("the format of printf", _backslashed("") | {"%": "%%"})
SED_SCRIPT = Quoting("a script of sed or awk", _refusing(rf"{_NOT_PLAIN}|/"))

# The readers of `.env` files disagree on `$`, `#` and backslashes, so only what they all read alike is written.
DOTENV_SINGLE = Quoting("single quotes in a .env file", _refusing(r"'|\\\\|\\\Z|\$\{"))
DOTENV_DOUBLE = Quoting(
    "double quotes in a .env file",
    _refusing(r"[$`]|\\\Z", _replacing("", _backslashed('"')).encode),
    _read_c_escapes,
)
DOTENV_VALUE = Quoting("an unquoted value of a .env file", _as_dotenv_value)
DOTENV_PART = Quoting(DOTENV_VALUE.name, _refusing(_NOT_PLAIN))
MAYBE_DOTENV = Quoting(DOTENV_VALUE.name)  # a line of unknown text that looks like one of a .env file

# YAML, XML and CSV
YAML_SCALAR = Quoting("an unquoted YAML value", _as_yaml_scalar)
YAML_PART = Quoting("part of an unquoted YAML value", _refusing(rf"{_ENDS_YAML_SCALAR.pattern}|\A[\s#]"))
YAML_SINGLE = _replacing("single quotes in YAML", {"'": "''"}, refused=r"[\r\n]")
COMPOSE_VALUE = _replacing("a Compose file", {"$": "$$"})
XML_TEXT = Quoting("XML text", lambda value: html.escape(value, quote=False), _read_entities)
XML_ATTRIBUTE = Quoting("an XML attribute", lambda value: html.escape(value).replace("\n", "&#10;"), _read_entities)
CSV_QUOTED = _replacing("a quoted CSV field", {'"': '""'})
CSV_FIELD = Quoting("an unquoted CSV field", _as_csv_field)
CSV_PART = Quoting("part of an unquoted CSV field", _refusing(_ENDS_CSV_FIELD.pattern))

# Other files
MAKEFILE = replace(COMPOSE_VALUE, name="a Makefile")
PROPERTIES = Quoting("a .properties file", _replacing("", _backslashed("") | _CONTROLS).encode, _read_c_escapes)
PGPASS = _replacing("a .pgpass file", _backslashed(":"), refused=r"[\r\n]")

# URLs
URL_USERINFO = _percent_encoding("the user or password of a URL", safe="")
URL_PATH = _percent_encoding("the path of a URL", safe="@:+=,")
URL_QUERY = _percent_encoding("the query of a URL", safe="@:/,")

# Places whose rules cannot be told
UNKNOWN = Quoting("a place whose quoting is unclear", _refusing(_NOT_PLAIN))
UNKNOWN_DOUBLE = Quoting("double quotes of an unknown language", _refusing(r'["\\$`]'))
UNKNOWN_SINGLE = Quoting("single quotes of an unknown language", _refusing(r"['\\\n]"), _refusing(r"\\['\\]|''"))
