"""Pieces of llguidance's Lark dialect."""

import json
import re
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, regex_to_lark

from minicpm_runtime.core.conversation import JsonObject

ANYTHING = "/(?s:.*)/"
LIMITS = LLParserLimits(
    initial_lexer_fuel=10_000_000, step_lexer_fuel=20_000_000, precompute_large_lexemes=False, verbose_errors=False
)

# Free whitespace would let a model pad for ever, and leaves no token to skip ahead over.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_REGEX_PARTS = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def json_rule(schema: JsonObject) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _JSON_STYLE})


@lru_cache(maxsize=1024)
def fault_in(grammar: str) -> str:
    """Why llguidance cannot compile a grammar, or nothing."""
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=LIMITS)
    return messages[0] if failed else ""


def search_terminal(pattern: str) -> str | None:
    """Text in which a JSON Schema pattern is found. None if Lark cannot say it, as with an anchor inside a group."""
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
    return None if fault_in(f"start: {terminal}") else terminal
