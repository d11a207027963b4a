"""Renders a conversation as text for a judge, one line to a message, quoted so that no text can pose as a line."""

import json
from collections.abc import Sequence

from minicpm_runtime.core.conversation import Media, Message, Part, Text, ToolCall, ToolResult

ELLIPSIS = " [...] "
Entry = tuple[str, str]  # a role and its text


def entry(message: Message, limit: int | None = None) -> Entry:
    text = _flatten(message.parts)
    return message.role, text if limit is None else shorten(text, limit)


def render(opening: list[Entry], rest: list[Entry], limit: int, opening_limit: int) -> str:
    """Renders all entries if they fit in `limit` characters, else the first of `opening` and the last of `rest`."""
    whole = "\n".join(line(*entry) for entry in (*opening, *rest))
    if len(whole) <= limit:
        return whole
    head = _leading(opening, opening_limit)
    tail = _leading([*opening[len(head) :], *rest][::-1], limit - len(ELLIPSIS) - sum(len(each) + 1 for each in head))
    return "\n".join([*head, ELLIPSIS.strip(), *reversed(tail)])


def _leading(entries: list[Entry], room: int) -> list[str]:
    """Returns the lines that fit in `room` characters. The first that does not fit is shortened, and is the last."""
    lines = []
    for role, text in entries:
        quoted, chars = line(role, text), min(len(text), room)
        whole = len(quoted) < room
        while len(quoted) >= room and chars > len(ELLIPSIS):  # quoting can lengthen a text several times over
            quoted = line(role, shorten(text, chars))
            chars = chars * room // len(quoted) - 1
        if len(quoted) < room:
            lines.append(quoted)
        if not whole:
            break
        room -= len(quoted) + 1
    return lines


def line(role: str, text: str) -> str:
    """Renders one entry, with its text quoted as a JSON string."""
    quoted = json.dumps(text, ensure_ascii=False)
    for line_break in "\x85\u2028\u2029":  # JSON lets these through
        quoted = quoted.replace(line_break, f"\\u{ord(line_break):04x}")
    return f"{role}: {quoted}"


def shorten(text: str, limit: int) -> str:
    """Cuts out the middle of a long text, keeping twice as much of its start as of its end."""
    if len(text) <= limit:
        return text
    room = limit - len(ELLIPSIS)
    return text[: room - room // 3] + ELLIPSIS + text[len(text) - room // 3 :]


def _flatten(parts: Sequence[Part]) -> str:
    return "\n".join(filter(None, map(_describe, parts)))


def _describe(part: Part) -> str:
    match part:
        case Text():
            return part.text
        case Media():
            return f"({part.kind})"
        case ToolCall():
            return f"(calls {part.name} with {part.arguments})"
        case ToolResult():
            return ("(failed) " if part.is_error else "") + _flatten(part.parts)
    return ""
