"""Estimates the size of a request without a tokenizer."""

from collections.abc import Iterable

import msgspec

from minicpm_runtime.core.conversation import Media, Part, Request, ToolCall, ToolResult
from minicpm_runtime.gateway.strategies.effects import CountTokens, Effects

BYTES_PER_TOKEN = 4
FRAME_TOKENS = 4  # for the template's markup round each part
MEDIA_TOKENS = 1000


def estimate_text(text: str) -> int:
    return len(text.encode()) // BYTES_PER_TOKEN + FRAME_TOKENS


def estimate_parts(parts: Iterable[Part]) -> int:
    return sum(map(_estimate_part, parts))


def estimate_tokens(request: Request) -> int:
    tools = len(msgspec.json.encode(request.tools)) // BYTES_PER_TOKEN
    return tools + estimate_parts(part for message in request.messages for part in message.parts)


def estimate_bytes(request: Request) -> int:
    return estimate_tokens(request) * BYTES_PER_TOKEN


def count_tokens(request: Request, target: str) -> Effects[int]:
    """Returns the target's own count, or the estimate if it cannot count."""
    tokens = yield from CountTokens(target, request)
    return estimate_tokens(request) if tokens is None else tokens


def _estimate_part(part: Part) -> int:
    if isinstance(part, ToolResult):
        return FRAME_TOKENS + estimate_parts(part.parts)
    if isinstance(part, ToolCall):
        return estimate_text(part.name) + estimate_text(part.arguments)
    return MEDIA_TOKENS if isinstance(part, Media) else estimate_text(part.text)
