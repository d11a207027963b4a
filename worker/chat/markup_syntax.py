"""The tags in which MiniCPM5 and MiniCPM-V write tool calls."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from minicpm_runtime.worker.chat.lark import ANYTHING, literal


@dataclass(frozen=True)
class Quoting:
    """One way to write a parameter's value, up to and with its closing tag."""

    opener: str
    closer: str
    terminal: str  # for the text that may stand between them

    def around(self, rule: str) -> str:
        return f"{literal(self.opener) if self.opener else ''} {rule} {literal(self.closer)}".strip()


@dataclass(frozen=True)
class MarkupSyntax:
    """One model's tool call tags, with the Lark rules for them."""

    function: str  # opening tags, with {} for the name
    parameter: str
    quotings: tuple[Quoting, ...]  # the one with no opener last
    rules: tuple[str, ...]  # the quotings' terminals, and `block`: one `call` with what surrounds it
    parallel_calls: str  # the rule for `calls` when there may be more than one

    @cached_property
    def function_pattern(self) -> re.Pattern[str]:
        return _pattern(self.function)

    @cached_property
    def parameter_pattern(self) -> re.Pattern[str]:
        return _pattern(self.parameter)

    @property
    def any_parameter(self) -> str:
        before, after = map(literal, self.parameter.split("{}"))
        return rf"({before} /[A-Za-z_][A-Za-z0-9_.\-]{{0,63}}/ {after})"

    def can_name(self, parameter: str) -> bool:
        return self.parameter.split("{}")[1] not in parameter

    def quoted_forms(self, value: str) -> Iterator[str]:
        """Yields each quoting of a value that parses back to the same value."""
        for quoting in self.quotings:
            quoted = quoting.opener + value + quoting.closer
            if quoting.closer.rstrip() not in value and self.quoting_at(quoted, 0) is quoting:
                yield quoted

    def quoting_at(self, text: str, start: int) -> Quoting | None:
        """Returns the quoting that begins at `start`, or None while too little text follows to tell."""
        for quoting in self.quotings:
            if text.startswith(quoting.opener, start):
                return quoting
            if quoting.opener.startswith(text[start : start + len(quoting.opener)]):
                break
        return None


def _pattern(tag: str) -> re.Pattern[str]:
    return re.compile("(.*?)".join(map(re.escape, tag.split("{}"))), re.DOTALL)


MINICPM5 = MarkupSyntax(
    function='<function name="{}">',
    parameter='<param name="{}">',
    quotings=(Quoting("<![CDATA[", "]]></param>", "WRAPPED"), Quoting("", "</param>", "BARE")),
    rules=(
        r'block: ("<tool_call>" "\n"?)? call',  # the 1B sometimes wraps its calls
        rf"BARE: {ANYTHING} & ~/(?s:.*)<\/param>(?s:.*)/ & ~/<!\[CDATA\[(?s:.*)/",
        rf"WRAPPED: {ANYTHING} & ~/(?s:.*)\]\]><\/param>(?s:.*)/",
    ),
    parallel_calls=r'calls: block ("\n"? "</tool_call>"? "\n"? block)* "\n"? "</tool_call>"?',
)

MINICPM_V = MarkupSyntax(
    function="<function={}>\n",
    parameter="<parameter={}>\n",
    quotings=(Quoting("", "\n</parameter>\n", "BARE"),),
    rules=(
        r'block: "<tool_call>" "\n" call "\n" "</tool_call>"',
        rf"BARE: {ANYTHING} & ~/(?s:.*)\n<\/parameter>(?s:.*)/",
    ),
    parallel_calls=r'calls: block ("\n"? block)* "\n"?',
)
