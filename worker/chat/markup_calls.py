"""The tool call formats of MiniCPM5 and MiniCPM-V, which put XML-like tags around each parameter.

Nothing in a string is escaped, and only the schema tells the string 007 from a number.
"""

import ast
import json
import math
import re
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from minicpm_runtime.core.conversation import JsonObject
from minicpm_runtime.core.validation import resolve, violation
from minicpm_runtime.worker.chat.lark import grammar_error, json_rule, literal, search_terminal
from minicpm_runtime.worker.chat.markup_syntax import MINICPM5, MINICPM_V, MarkupSyntax
from minicpm_runtime.worker.chat.schemas import arguments_schema, scan_json, standalone
from minicpm_runtime.worker.chat.string_formats import STRING_FORMATS
from minicpm_runtime.worker.chat.tools import ParsedCall

_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}
_TYPES = ["string", "number", "boolean", "null", "array", "object"]
_UNORDERED_PARAMETERS = 64  # llguidance tracks those already written in one 64-bit word
_MAX_SUBSCHEMAS = 1024
# Counting characters up to a closing tag is costly: the lexer can run out of fuel in the middle of a call.
# Longer limits are left to OutputConstraints, which validates the call as it is generated.
_MAX_COUNTED_CHARACTERS = 128
_LONG_REPEAT = re.compile(r"\{(\d*,)?\d{4}|\)\{(\d*,)?\d{2}")  # a character 1,000 times, or a group 10 times


class MarkupCallFormat:
    openers: ClassVar[tuple[str, ...]] = ("<function", "<tool_call>")
    tags: ClassVar[tuple[str, ...]] = (*openers, "</function>", "<param", "</param>", "</tool_call>")
    markup: ClassVar[MarkupSyntax] = MINICPM5

    def adapt_prompt(
        self, messages: list[JsonObject], tools: list[JsonObject]
    ) -> tuple[list[JsonObject], list[JsonObject]]:
        return messages, tools

    def grammar(self, schemas: Mapping[str, JsonObject], parallel: bool) -> str:
        markup = self.markup
        rules = [markup.parallel_calls if parallel else "calls: block", *markup.rules]
        calls = []
        terminals: dict[str, str] = {}
        for index, (name, schema) in enumerate(schemas.items()):
            calls.append(literal(markup.function.format(name)) + f' tool{index} "</function>"')
            rules += _tool_rules(f"tool{index}", schema, markup, terminals)
        rules += [f"{name}: {body}" for body, name in terminals.items()]
        return "\n".join([*rules, f"call: {' | '.join(calls)}"])

    def parse(self, text: str, schemas: Mapping[str, JsonObject]) -> list[ParsedCall]:
        calls = []
        position = 0
        while function := self.markup.function_pattern.search(text, position):
            root = schemas[function[1]]
            declared, _, others = _parameters(root)
            values = {}
            is_closed = True
            position = function.end()
            while param := self.markup.parameter_pattern.match(text, position):
                schema = declared.get(param[1], others)
                values[param[1]], end = _parse_value(text, param.end(), schema, root, self.markup)
                position, is_closed = end or len(text), end is not None
            members = (f"{json.dumps(name, ensure_ascii=False)}: {value}" for name, value in values.items())
            closer = "}" if text.startswith("</function>", position) else ""
            calls.append(ParsedCall(function[1], "{" + ", ".join(members) + closer, ends_in_value=not is_closed))
        return calls


class VisionMarkupCallFormat(MarkupCallFormat):
    openers: ClassVar[tuple[str, ...]] = ("<tool_call>",)
    tags: ClassVar[tuple[str, ...]] = (*openers, "</tool_call>")
    markup: ClassVar[MarkupSyntax] = MINICPM_V

    def adapt_prompt(
        self, messages: list[JsonObject], tools: list[JsonObject]
    ) -> tuple[list[JsonObject], list[JsonObject]]:
        """Turns later system messages into user messages, since MiniCPM-V's template refuses them."""
        later = [message | {"role": "user"} if message["role"] == "system" else message for message in messages[1:]]
        return messages[:1] + later, tools


def _parameters(root: JsonObject) -> tuple[JsonObject, list[str], Any]:
    """Returns each named parameter's schema, the required names, and the schema of any other parameter."""
    shapes = [shape for shape in _branches(root, root) if shape["type"] == "object"] or [{}]
    required = [name for name in shapes[0].get("required", ()) if all(name in s.get("required", ()) for s in shapes)]
    others = arguments_schema(shapes[0]).get("additionalProperties", True)
    choices: dict[str, list[Any]] = {}
    for shape in shapes:
        for name, schema in shape.get("properties", {}).items():
            choices.setdefault(name, []).append(schema)
    declared = {name: {"anyOf": schemas} for name, schemas in choices.items()}
    return declared | {name: others for name in required if name not in declared}, required, others


def _branches(schema: Any, root: JsonObject) -> list[JsonObject]:
    """Expands a schema to alternatives of one type each. Where `allOf` repeats a keyword, the last one is kept."""
    branches: list[JsonObject] = []
    pending: deque[tuple[JsonObject, Any]] = deque([({}, schema)])
    for _ in range(_MAX_SUBSCHEMAS):  # references may form a cycle
        if not pending:
            break
        outer, inner = pending.popleft()
        if inner is False:
            continue
        rest = _merged(outer, inner if isinstance(inner, dict) else {})
        if "$ref" in rest:
            pending.append((rest, resolve(root, rest.pop("$ref"))))
        elif options := rest.pop("anyOf", None) or rest.pop("oneOf", None):
            pending += [(rest, option) for option in options]
        elif members := rest.pop("allOf", None):
            pending.append((rest | {"allOf": members[1:]}, members[0]))
        else:
            branches += [rest | {"type": kind} for kind in _types(rest)]
    # With too many to list, any value may be written, and the finished call is validated against the schema.
    return [{"type": kind} for kind in _TYPES] if pending else branches


def _merged(outer: JsonObject, inner: JsonObject) -> JsonObject:
    merged = outer | inner
    for keyword in outer.keys() & inner.keys() & {"properties", "required", "allOf"}:
        first, second = outer[keyword], inner[keyword]
        merged[keyword] = first | second if keyword == "properties" else first + second
    return merged


def _types(schema: JsonObject) -> list[str]:
    kinds = schema.get("type", _TYPES)
    kinds = [kinds] if isinstance(kinds, str) else kinds
    if (values := _listed_values(schema)) is None:
        return list(kinds)
    return [kind for kind in kinds if any(violation({"type": kind}, value) is None for value in values)]


def _listed_values(schema: JsonObject) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def _tool_rules(rule: str, root: JsonObject, markup: MarkupSyntax, terminals: dict[str, str]) -> Iterator[str]:
    """Yields the Lark rules for one tool's parameters, which come in any order and each at most once."""
    declared, required, others = _parameters(root)
    writable = filter(markup.can_name, declared)
    values = {name: _value_rule(declared[name], root, markup, terminals) for name in writable}
    names = sorted(filter(values.get, values), key=lambda name: name not in required)
    openers = [literal(markup.parameter.format(name)) for name in names]
    steps, ordered = [], []
    for bit, (name, opener) in enumerate(zip(names, openers, strict=True)):
        yield f"{rule}_{bit}: {opener} ({values[name]})"
        if bit < _UNORDERED_PARAMETERS:
            steps.append(f"{rule}_{bit} {rule}_rest::set_bit({bit}) %if bit_clear({bit})")
        else:
            ordered.append(f"{rule}_{bit}" + ("" if name in required else "?"))
    if other_value := _value_rule(others, root, markup, terminals):
        yield " & ~".join([f"{rule.upper()}_OTHER: {markup.any_parameter}", *openers])
        ordered.append(f"({rule.upper()}_OTHER ({other_value}))*")
    if steps:
        needed = sum(name in required for name in names[:_UNORDERED_PARAMETERS])
        yield f"{rule}_rest::_: " + "\n  | ".join([f'"" %if is_ones([0:{needed}])' if needed else '""', *steps])
        ordered.insert(0, f"{rule}_rest::0x0")
    yield f"{rule}: {' '.join(ordered) or literal('')}"


def _value_rule(schema: Any, root: JsonObject, markup: MarkupSyntax, terminals: dict[str, str]) -> str:
    """Returns the rule for a value and its closing tag, or nothing if no value fits.

    Each distinct kind of string is added to `terminals`, which maps its body to its name.
    """
    branches = _branches(schema, root)
    options = []
    texts = [branch for branch in branches if branch["type"] == "string"]
    if strings := [form for branch in texts for form in _string_forms(branch, markup)]:
        options.append(terminals.setdefault(" | ".join(strings), f"STRING{len(terminals)}"))
    if typed := [branch for branch in branches if branch["type"] != "string"]:
        whole = standalone({"anyOf": typed}, root)
        if not grammar_error(f"start: {json_rule(whole)}"):
            # The template prints Python's constants, so the model has learned those.
            constants = [literal(text) for text, value in _PYTHON_CONSTANTS.items() if not violation(whole, value)]
            value = f"({' | '.join([json_rule(whole), *constants])})"
            options += [quoting.around(value) for quoting in markup.quotings]
    return " | ".join(options)


def _string_forms(schema: JsonObject, markup: MarkupSyntax) -> Iterator[str]:
    """Yields a terminal for each way to write a string that fits the schema."""
    if (values := _listed_values(schema)) is not None:
        for value in values:
            if isinstance(value, str) and not violation(schema, value):
                yield from map(literal, markup.quoted_forms(value))
        return
    if schema.keys() & {"minLength", "maxLength", "pattern"} and grammar_error(f"start: {json_rule(schema)}"):
        return  # no string fits
    limits = [f"/({STRING_FORMATS[schema['format']]})/"] if schema.get("format") in STRING_FORMATS else []
    shortest = min(int(schema.get("minLength", 0)), _MAX_COUNTED_CHARACTERS)
    longest = int(schema["maxLength"]) if schema.get("maxLength", math.inf) <= _MAX_COUNTED_CHARACTERS else ""
    if shortest or longest != "":
        limits.append(f"/(?s:.{{{shortest},{longest}}})/")
    pattern = schema.get("pattern")
    if pattern and not _LONG_REPEAT.search(pattern) and (terminal := search_terminal(pattern)):
        limits.append(terminal)
    for quoting in markup.quotings:
        yield quoting.around(f"({' & '.join([quoting.terminal, *limits])})")


def _parse_value(text: str, start: int, schema: Any, root: JsonObject, markup: MarkupSyntax) -> tuple[str, int | None]:
    """Returns a parameter's value as JSON text, and the position after its closing tag.

    For an unfinished value it returns the part that cannot change any more, and None.
    """
    quoting = markup.quoting_at(text, start)
    if quoting is None:
        return "", None
    start, closer = start + len(quoting.opener), quoting.closer
    end = text.find(closer, start)
    branches = _branches(schema, root)
    typed = [branch for branch in branches if branch["type"] != "string"]
    if typed and end >= 0 and (found := _parse_literal(text, start, end, closer)):
        value, source, after = found
        if len(typed) == len(branches) or not violation(standalone({"anyOf": typed}, root), value):
            return source, after + len(closer)
    if len(typed) == len(branches):
        return _partial_json_text(text[start:]), None
    if end >= 0:
        return json.dumps(text[start:end], ensure_ascii=False), end + len(closer)
    if typed:
        return "", None  # until it ends, a string cannot be told from another type
    held_back = next(length for length in reversed(range(len(closer))) if text.endswith(closer[:length], start))
    return json.dumps(text[start : len(text) - held_back], ensure_ascii=False).removesuffix('"'), None


def _partial_json_text(source: str) -> str:
    try:
        return source[: scan_json(source)[1]]
    except ValueError:
        return "" if source[:1].isupper() else source  # True, False and None are rewritten as JSON once complete


def _parse_literal(text: str, start: int, first_closer: int, closer: str) -> tuple[Any, str, int] | None:
    """Parses JSON (whose strings may hold the closing tag) or a Python literal, to its value, JSON text and end."""
    try:
        value, end = scan_json(text, start)
        if text.startswith(closer, end):
            return value, text[start:end], end
    except (ValueError, RecursionError):
        pass
    source = text[start:first_closer]
    if source not in _PYTHON_CONSTANTS and not source.startswith(("[", "{")):
        return None
    try:
        as_json = json.dumps(ast.literal_eval(source), ensure_ascii=False, allow_nan=False)
        as_json.encode()  # an escape can spell a lone surrogate, which no protocol can carry
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    return json.loads(as_json), as_json, first_closer
