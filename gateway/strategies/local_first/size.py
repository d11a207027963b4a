"""How many tokens a request takes."""

from collections.abc import Iterable

import msgspec

from minicpm_runtime.core.conversation import Media, Part, Request, ToolCall, ToolResult
from minicpm_runtime.gateway.strategies.base import Call, Steps

BYTES_PER_TOKEN = 4
FRAME_TOKENS = 4  # round each part
MEDIA_TOKENS = 1000


def estimate_text(text: str) -> int:
    return (len(text) if text.isascii() else len(text.encode())) // BYTES_PER_TOKEN + FRAME_TOKENS


def estimate_parts(parts: Iterable[Part]) -> int:
    return sum(map(_estimate_part, parts))


def estimate(request: Request) -> int:
    tools = len(msgspec.json.encode(request.tools)) // BYTES_PER_TOKEN
    return tools + estimate_parts(part for message in request.messages for part in message.parts)


def size_of(request: Request) -> int:
    """In bytes, roughly."""
    return estimate(request) * BYTES_PER_TOKEN


def count(request: Request, target: str) -> Steps[int]:
    """Exactly where the target can count, and by the estimate where it cannot."""
    reply = yield Call((target,), request, counts=True)
    return estimate(request) if reply.failure else reply.usage.prompt_tokens


def _estimate_part(part: Part) -> int:
    if isinstance(part, ToolResult):
        return FRAME_TOKENS + estimate_parts(part.parts)
    if isinstance(part, ToolCall):
        return estimate_text(part.name) + estimate_text(part.arguments)
    return MEDIA_TOKENS if isinstance(part, Media) else estimate_text(part.text)
