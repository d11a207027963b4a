"""Small lexers that find the quoted regions of file formats, shell scripts, patches and free text.

Each pattern here reads text once: its repeats are possessive or atomic, and a closing quote is optional.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from minicpm_runtime.gateway.redaction import quoting as q
from minicpm_runtime.gateway.redaction.placeholders import PLACEHOLDER
from minicpm_runtime.gateway.redaction.quoting import Quoting
from minicpm_runtime.gateway.redaction.regions import Region, Syntax, repeated


def _quoted(name: str, quote: str, multiline: bool = False) -> str:
    """A pattern for a string with backslash escapes, whose inside is the group `name`."""
    line_end = "" if multiline else r"\n"
    inside = repeated(rf"[^{quote}\\{line_end}]++|\\[\s\S]")
    return rf"{quote}(?P<{name}>{inside})(?:{quote}|\\\Z)?"


def _triple_quoted(name: str, quote: str) -> str:
    inside = repeated(rf"[^{quote}\\]++|\\[\s\S]|{quote}(?!{quote * 2})")
    return rf"{quote * 3}(?P<{name}>{inside})(?:{quote * 3})?"


def _doubling_quoted(name: str, quote: str) -> str:
    """A pattern for a string in which a quote is written twice."""
    inside = repeated(f"[^{quote}]++|{quote * 2}")
    return f"{quote}(?P<{name}>{inside}){quote}?"


def _is_whole(text: str) -> bool:
    """Whether a placeholder is all of an unquoted value, so that quotes can be put around it."""
    return bool(PLACEHOLDER.fullmatch(text.strip()))


_DOUBLE, _SINGLE, _BACKTICK = _quoted("double", '"'), _quoted("single", "'"), _quoted("backtick", "`", multiline=True)
_TRIPLES = _triple_quoted("triple_double", '"') + "|" + _triple_quoted("triple_single", "'")
_DOUBLED_SINGLE = _doubling_quoted("single", "'")
_MULTILINE_DOUBLE = _quoted("double", '"', multiline=True)
_UP_TO_COMMENT = repeated(r"\S++|[ \t]++(?!#)")
_HASH_COMMENT = r"(?<!\S)#[^\n]*+"
_C_COMMENT = r"(?<!:)//[^\n]*+|/\*" + repeated(r"[^*]++|\*(?!/)")
_LINE_START = r"^(?:[ ]{0,8}+\d{1,6}+[\t→])?"  # past the line number that an editor's tool puts first


def _lexer(pattern: str, **quotings: Quoting) -> Syntax:
    """Makes a lexer in which each named group of the pattern is a region with the quoting of that name."""
    tokens = re.compile(pattern)

    def regions(text: str) -> Iterator[Region]:
        for token in tokens.finditer(text):
            if name := token.lastgroup:
                yield Region(*token.span(name), (quotings[name],), free_text)

    return regions


json_text = _lexer(_DOUBLE, double=q.JSON_STRING)
_c_like = _lexer(
    f"{_C_COMMENT}|{_DOUBLE}|{_SINGLE}|{_BACKTICK}", double=q.DOUBLE_QUOTED, single=q.SINGLE_QUOTED, backtick=q.TEMPLATE
)
_go = _lexer(
    f"{_C_COMMENT}|{_DOUBLE}|{_SINGLE}|`(?P<raw>[^`]*+)`?",
    double=q.DOUBLE_QUOTED,
    single=q.SINGLE_QUOTED,
    raw=q.RAW_MULTILINE,
)
_interpolating = _lexer(
    f"{_C_COMMENT}|{_HASH_COMMENT}|{_DOUBLE}|{_SINGLE}", double=q.INTERPOLATED, single=q.VERBATIM_SINGLE
)
_toml = _lexer(
    rf"{_HASH_COMMENT}|{_TRIPLES}|{_DOUBLE}|'(?P<single>[^'\n]*+)'?",
    triple_double=q.TOML_STRING,
    triple_single=q.RAW_MULTILINE,
    double=q.TOML_STRING,
    single=q.RAW_STRING,
)
_sql = _lexer(rf"--[^\n]*+|{_DOUBLED_SINGLE}", single=q.SQL_STRING)
_yaml_strings = _lexer(f"{_DOUBLE}|{_DOUBLED_SINGLE}", double=q.YAML_DOUBLE, single=q.YAML_SINGLE)


def verbatim(text: str) -> Iterator[Region]:
    """Text in which nothing is escaped, such as a PEM file."""
    yield from ()


_XML = re.compile(r"<!\[CDATA\[" + repeated(r"[^\]]++|\](?!\]>)") + r"|<(?P<tag>[^<>]*+)>?|(?P<text>[^<]++)")


def _xml(text: str) -> Iterator[Region]:
    for token in _XML.finditer(text):
        if name := token.lastgroup:
            yield Region(*token.span(name), (q.XML_ATTRIBUTE if name == "tag" else q.XML_TEXT,))


_PYTHON = re.compile(rf"#[^\n]*+|(?P<prefix>\b[rRfFbB]{{1,2}}+)?(?:{_TRIPLES}|{_DOUBLE}|{_SINGLE})")


def _python(text: str) -> Iterator[Region]:
    for token in _PYTHON.finditer(text):
        if name := token.lastgroup:
            prefix = (token["prefix"] or "").lower()
            if name.startswith("triple"):
                layer = q.RAW_MULTILINE if "r" in prefix else q.MULTILINE
            else:
                layer = q.RAW_STRING if "r" in prefix else q.DOUBLE_QUOTED if name == "double" else q.SINGLE_QUOTED
            yield Region(*token.span(name), (layer, q.FORMAT_STRING) if "f" in prefix else (layer,), free_text)


_DOTENV = re.compile(
    rf"{_LINE_START}[\w. \t-]++=[ \t]*+(?:{_MULTILINE_DOUBLE}"
    rf"|'(?P<single>[^']*+)'?|(?P<bare>{_UP_TO_COMMENT}))",
    re.MULTILINE,
)


def _dotenv(text: str) -> Iterator[Region]:
    for line in _DOTENV.finditer(text):
        name = line.lastgroup or "bare"
        bare = q.DOTENV_VALUE if _is_whole(line[name]) else q.DOTENV_PART
        yield Region(*line.span(name), ({"double": q.DOTENV_DOUBLE, "single": q.DOTENV_SINGLE}.get(name, bare),))


_CSV = re.compile(_doubling_quoted("quoted", '"') + r"|(?P<bare>[^,\r\n]++)")


def _csv(text: str) -> Iterator[Region]:
    for cell in _CSV.finditer(text):
        name = cell.lastgroup or "bare"
        bare = q.CSV_FIELD if _is_whole(cell[name]) else q.CSV_PART
        yield Region(*cell.span(name), (q.CSV_QUOTED if name == "quoted" else bare,))


_YAML_LINE = re.compile(
    rf"""{_LINE_START}(?P<body>(?P<indent>[ ]*+){repeated("-[ ]++")}"""
    r"""(?:(?P<key>[\w./-]++|"[^"\n]*+"):(?:[ ]++|$))?"""
    rf"(?P<value>{_UP_TO_COMMENT})[^\n]*+)",
    re.MULTILINE,
)


_YAML_SCRIPT_KEYS = ("run", "script", "command", "entrypoint")  # of CI jobs and containers


def _yaml(text: str) -> Iterator[Region]:
    block_indent = None  # of the line that opened a block scalar
    script = None
    for line in _YAML_LINE.finditer(text):
        indent, value = line["indent"], line["value"]
        if block_indent is not None and (len(indent) > block_indent or not line["body"].strip()):
            yield Region(*line.span("body"), (q.line_prefix(indent),), script)
            continue
        script = shell if line["key"] in _YAML_SCRIPT_KEYS else None
        block_indent = len(indent) if value.startswith(("|", ">")) else None
        if _is_whole(value):
            yield Region(*line.span("value"), (q.YAML_SCALAR,))
        elif PLACEHOLDER.match(value):
            yield Region(*line.span("value"), (q.UNKNOWN,))
        elif value.startswith(('"', "'", "[", "{")):
            yield Region(line.start("value"), line.end(), (), _yaml_flow)
        else:
            yield Region(*line.span("value"), (q.YAML_PART,), script)


def _yaml_flow(text: str) -> Iterator[Region]:
    position = 0
    for string in _yaml_strings(text):
        yield from (Region(position, string.start, (q.UNKNOWN,)), string)
        position = string.end
    yield Region(position, len(text), (q.UNKNOWN,))


def _throughout(layer: Quoting, inner: Syntax | None = None) -> Syntax:
    """Makes the syntax of a file that has one quoting from start to end."""
    return lambda text: [Region(0, len(text), (layer,), inner)]


_compose = _throughout(q.COMPOSE_VALUE, _yaml)
_MAKEFILE_LINE = re.compile(rf"{_LINE_START}(?:\t(?P<recipe>[^\n]*+)|(?P<other>[^\n]*+))", re.MULTILINE)


def _makefile(text: str) -> Iterator[Region]:
    """A recipe goes to a shell. How a variable will be used cannot be told."""
    for line in _MAKEFILE_LINE.finditer(text):
        if line["recipe"]:
            yield Region(*line.span("recipe"), (q.MAKEFILE,), shell)
        else:
            yield Region(*line.span(), (q.MAKEFILE, q.UNKNOWN))


def _package_json(text: str) -> Iterator[Region]:
    """Finds the strings of a package.json, and reads those of several words as shell scripts."""
    for string in json_text(text):
        yield string._replace(inner=shell) if " " in text[string.start : string.end] else string


_PATCH_START = re.compile(r"\s*+(?:\*\*\* Begin Patch|diff --git |--- [^\n]*+\n\+\+\+ )")
_PATCH_LINE = re.compile(
    r"^(?:(?:\*\*\* (?:Add|Update) File:|\+\+\+) (?P<path>[^\t\n]*+)|(?P<sign>[-+ ])(?P<body>[^\n]*+))", re.MULTILINE
)


def _patch(text: str) -> Iterator[Region]:
    syntax: Syntax = free_text
    for line in _PATCH_LINE.finditer(text):
        if line["sign"]:
            yield Region(*line.span("body"), (q.line_prefix(line["sign"]),), syntax)
        else:
            syntax = syntax_of_file(line["path"].strip()) or free_text


_FENCED_LINES = repeated(r"(?![ \t]*+```)(?:[^\n]*+\n|[^\n]++)")
_FREE_TEXT = re.compile(
    rf"^[ \t]*+```(?P<language>[^\s`]*+)[^\n`]*+\n(?P<fenced>{_FENCED_LINES})(?:[ \t]*+```)?"
    rf"|^(?P<indent>[ ]++)(?P<indented>{PLACEHOLDER.pattern})"
    rf"|{_LINE_START}[A-Z][A-Z\d_]*+=(?P<variable>[^\s\"']++)(?!\S)"
    r"|<[A-Za-z][\w:.-]*+(?P<tag>[ ][^<>\n\"]*+(?<==)\"[^<>\n]*+)(?=>)|(?<=>)(?P<element>[^<>\n]++)(?=</)"
    rf"|{_DOUBLE}|(?<!\w){_SINGLE}",
    re.MULTILINE,
)
_FREE_TEXT_QUOTINGS = {
    "variable": q.MAYBE_DOTENV,
    "tag": q.XML_ATTRIBUTE,
    "element": q.XML_TEXT,
    "single": q.UNKNOWN_SINGLE,
}
_BEFORE_A_LITERAL = tuple(":=(,[{\n→")
_LONGEST_GAP = 80  # characters of white space between such punctuation and the literal


def free_text(text: str) -> Iterator[Region]:
    """Text of no known format: prose, a command's output, or a file that has no telling name."""
    if _PATCH_START.match(text) or text.startswith("#!/bin/"):
        yield Region(0, len(text), (), shell if text.startswith("#!") else _patch)
        return
    for token in _FREE_TEXT.finditer(text):
        name = token.lastgroup or ""
        start, end = token.span(name)
        if name == "fenced":
            yield Region(start, end, (), _BY_EXTENSION.get(token["language"].lower(), free_text))
        elif name == "indented":
            yield Region(start, end, (q.line_prefix(token["indent"]),))
        elif token[0].endswith(token[name]) and name in ("double", "single"):
            yield Region(start, end, (), free_text)  # a quote that never closes quotes nothing
        elif name == "double":
            before = text[max(token.start() - _LONGEST_GAP, 0) : token.start()].rstrip(" \t")
            is_literal = not before or before.endswith(_BEFORE_A_LITERAL)
            yield Region(start, end, (q.STRING_LITERAL if is_literal else q.UNKNOWN_DOUBLE,), free_text)
        else:
            yield Region(start, end, (_FREE_TEXT_QUOTINGS[name],))


_WORD_PIECE = r"""[^\s'"\\;|&<>$]++|\\.|\$(?!')"""
_SHELL_TOKEN = re.compile(
    rf"""{_HASH_COMMENT}|<<<|<<-?[ ]*+(?P<tag>['"\\]?\w++)['"]?|(?P<separator>[\n;|&])|\\\n|(?P<redirect>>++)"""
    rf"""|\${_quoted("ansi", "'", multiline=True)}|'(?P<single>[^']*+)'?|{_MULTILINE_DOUBLE}"""
    rf"|(?P<word>(?={_WORD_PIECE}){repeated(_WORD_PIECE)})"
)
_SHELL_QUOTINGS = {"ansi": q.SINGLE_QUOTED, "single": q.SHELL_SINGLE, "double": q.SHELL_DOUBLE, "word": q.SHELL_WORD}
_SCRIPT_FLAGS = ("-c", "-lc", "-e", "--eval", "--command", "--execute")


@dataclass
class _Command:
    """One simple command of a shell script."""

    tokens: list[re.Match[str]] = field(default_factory=list)
    program: str = ""  # the last word that names a program whose arguments have rules of their own
    output: Syntax | None = None  # of the file that it writes

    def add(self, token: re.Match[str]) -> None:
        word = token[token.lastgroup or 0]
        if self.tokens and (self.tokens[-1].lastgroup == "redirect" or self.tokens[-1][0] == "tee"):
            self.output = self.output or syntax_of_file(word)
        elif token.lastgroup == "word" and word in (*_INTERPRETERS, "echo", "printf", "sed", "awk", "ssh"):
            self.program = word
        self.tokens.append(token)

    def regions(self) -> Iterator[Region]:
        previous = ""
        for token in self.tokens:
            if (name := token.lastgroup or "") in _SHELL_QUOTINGS:
                layers: tuple[Quoting, ...] = (_SHELL_QUOTINGS[name],)
                inner = (self.output if self.program in ("echo", "printf") else None) or free_text
                if name == "double" and ("$(" in token[name] or "`" in token[name]):
                    layers = (q.UNKNOWN,)  # the quoting starts anew inside a command substitution
                elif previous in _SCRIPT_FLAGS and self.program in _INTERPRETERS:
                    inner = _INTERPRETERS[self.program]
                elif self.program == "ssh" and " " in token[name]:
                    inner = shell
                elif self.program == "echo":
                    layers += (q.ECHO_ARGUMENT,)
                elif self.program in ("sed", "awk"):
                    layers += (q.SED_SCRIPT,)
                elif previous == "printf":
                    layers += (q.PRINTF_FORMAT,)
                yield Region(*token.span(name), layers, inner)
            previous = token[0]


def shell(text: str) -> Iterator[Region]:
    """A POSIX shell script or command line."""
    position, command, here_documents = 0, _Command(), list[tuple[str, _Command]]()
    while token := _SHELL_TOKEN.search(text, position):
        position = token.end()
        if token["double"] and token["double"].count("$(") > token["double"].count(")"):
            yield from command.regions()  # a substitution with quotes inside, whose end this lexer cannot find
            yield Region(token.start(), len(text), (q.UNKNOWN,))
            return
        if token["tag"]:
            here_documents.append((token["tag"], command))
        elif not token["separator"]:
            command.add(token)
        else:
            yield from command.regions()
            command = _Command()
        if token["separator"] == "\n":
            for tag, reader in here_documents:
                name = tag.lstrip("'\"\\")
                closing = re.compile(rf"^\t*+{name}$", re.MULTILINE).search(text, position)
                end, after = closing.span() if closing else (len(text), len(text))
                inner = _INTERPRETERS.get(reader.program) or reader.output or free_text
                yield Region(position, end, (q.HERE_DOCUMENT,) if name == tag else (), inner)
                position = after
            here_documents.clear()
    yield from command.regions()


def _by_name(names: Mapping[str, Syntax]) -> dict[str, Syntax]:
    return {name: syntax for group, syntax in names.items() for name in group.split()}


_INTERPRETERS = _by_name({"sh bash zsh": shell, "psql mysql sqlite3": _sql, "python python3": _python, "node": _c_like})
_BY_EXTENSION = _by_name(  # and by the language of a Markdown code block
    {
        "json jsonl ipynb": json_text,
        "js jsx mjs cjs ts tsx jsonc json5 java c h cc cpp cs swift javascript typescript": _c_like,
        "go": _go,
        "php rb kt kts ruby kotlin": _interpolating,
        "py python": _python,
        "toml": _toml,
        "sql": _sql,
        "xml svg plist csproj": _xml,
        "yml yaml": _yaml,
        "env dotenv": _dotenv,
        "csv": _csv,
        "sh bash zsh shell bashrc zshrc profile envrc": shell,
        "patch diff": _patch,
        "pem key": verbatim,
        "properties": _throughout(q.PROPERTIES),
        "pgpass": _throughout(q.PGPASS),
    }
)
_BY_STEM = _by_name({"dockerfile containerfile procfile": shell, "makefile": _makefile})


def syntax_of_file(path: str) -> Syntax | None:
    """Returns the syntax that a file's name implies, if it implies one."""
    name = PurePosixPath(path.replace("\\", "/")).name.lower()
    if name == "package.json":
        return _package_json
    syntax = _BY_EXTENSION.get(name.rpartition(".")[2]) if "." in name else None
    syntax = syntax or _BY_STEM.get(name.partition(".")[0])
    if syntax is None and name.startswith(".env."):
        return _dotenv
    return _compose if syntax is _yaml and "compose" in name else syntax
