"""Chooses which of a request's strings the privacy model reads.

Given one word and no context, the model often takes it for a name: `path`, `mode`, `uri`, `go`. A mask there would
break a tool's schema or hide a whole prompt. The patterns and the memory of values still read every string.
"""

import re

from msgspec.structs import replace

from minicpm_runtime.core.conversation import Request, ToolCall, ToolResult
from minicpm_runtime.gateway.redaction.strings import ID, Field, fields_of

_IDENTIFIER = re.compile(r"[\w$.-]+", re.ASCII)
_KEYWORD = re.compile(r"[a-z_-]+")
_ARGUMENT_KEY = re.compile(r'"([a-z_$-][A-Za-z_$-]*)"\s*:')
_SHORT_WORD = re.compile(r"[a-z]{1,4}")


def fields_for_model(request: Request, fields: list[Field]) -> list[Field]:
    """Returns the request's fields, without call ids, the vocabulary of its tools, and short words that stand alone."""
    unread = _schema_words(request) | {(ID, request.cache_key or "")}
    for part in (part for message in request.messages for part in message.parts):
        if isinstance(part, ToolCall):
            unread |= {(ID, part.id), ("", part.name), *(("", key) for key in _ARGUMENT_KEY.findall(part.arguments))}
        elif isinstance(part, ToolResult):
            unread.add((ID, part.call_id))
    return [
        (name, text)
        for name, text in fields
        if text.strip() and (name, text) not in unread and (name or not _SHORT_WORD.fullmatch(text.strip()))
    ]


def _schema_words(request: Request) -> set[Field]:
    """Returns the names and keys in tools, schemas and settings, and the lower-case words that they list as values."""
    definitions = fields_of(replace(request, messages=[], stop=[]))
    return {(name, text) for name, text in definitions if (_KEYWORD if name else _IDENTIFIER).fullmatch(text)}
