"""Helpers for writing grammars in llguidance's dialect of Lark, and the limits on their size."""

import json
import re
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, regex_to_lark

from minicpm_runtime.core.conversation import JsonObject

ANYTHING = "/(?s:.*)/"
MAX_PARSER_ITEMS = 16_000  # alternatives open at one point of the output; an optional property takes four
LIMITS = LLParserLimits(
    max_items_in_row=MAX_PARSER_ITEMS,
    step_max_items=1_000_000,
    initial_lexer_fuel=10_000_000,
    step_lexer_fuel=20_000_000,
    precompute_large_lexemes=False,
    verbose_errors=False,
)
# What llguidance says when a grammar passes one of its limits, and what that means for the schema's author.
_LIMIT_MESSAGES = {
    "Current row has|[Tt]oo many items": (
        f"it passes the limit of about {MAX_PARSER_ITEMS // 4:,} optional properties or alternatives in one place"
    ),
    "too large|too big": "it passes the limit of 50,000 subschemas, counting every combination under allOf",
    "recursion limit|too deep": "it passes the limit of about 60 levels of nesting",
    "fuel|[Tt]oo many (states|expressions)": "its patterns or lengths pass the limit on the size of a regex",
    "symbols.len": "its grammar passes the limit of 65,000 symbols",
    "panic": "the grammar compiler cannot handle this combination of keywords",
}
_MAX_ERROR_CHARACTERS = 200

# Free whitespace would let a model pad for ever, and would leave no forced tokens to jump over.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_REGEX_PARTS = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def json_rule(schema: JsonObject) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _JSON_STYLE})


@lru_cache(maxsize=1024)
def grammar_error(grammar: str) -> str:
    """Returns why llguidance cannot compile a grammar, or an empty string if it can."""
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=LIMITS)
    return explain_error(messages[0]) if failed else ""


def explain_error(error: str) -> str:
    """Turns an error from llguidance into one line, which names the limit if the grammar passed one."""
    line = error.partition("\n")[0]
    return next(
        (plain for said, plain in _LIMIT_MESSAGES.items() if re.search(said, line)), line[:_MAX_ERROR_CHARACTERS]
    )


def search_terminal(pattern: str) -> str | None:
    """Returns a terminal for text that contains a match of a JSON Schema pattern, or None if Lark cannot express it."""
    alternatives: list[list[str]] = [[]]
    depth = 0
    for part in _REGEX_PARTS.findall(pattern):
        depth += (part == "(") - (part == ")")
        if part == "|" and depth == 0:
            alternatives.append([])
        else:
            alternatives[-1].append(part)
    for parts in alternatives:
        parts[:] = parts[1:] if parts[:1] == ["^"] else ["(?s:.*)", *parts]
        parts[:] = parts[:-1] if parts[-1:] == ["$"] else [*parts, "(?s:.*)"]
    terminal = f"/({regex_to_lark('|'.join(map(''.join, alternatives)), 'dw')})/"
    return None if grammar_error(f"start: {terminal}") else terminal
