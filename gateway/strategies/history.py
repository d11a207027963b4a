"""Reads a request's messages, and makes edited copies of it."""

from collections.abc import Iterator
from typing import TypeVar

from msgspec.structs import replace

from minicpm_runtime.core.conversation import (
    Media,
    Message,
    Request,
    Text,
    ToolCall,
    ToolResult,
    media_in,
    with_media_replaced,
)

P = TypeVar("P")


def with_messages(request: Request, messages: list[Message]) -> Request:
    return replace(request, messages=messages)


def without_media(request: Request) -> Request:
    def kept(parts: list[P]) -> list[P]:
        return [
            replace(p, parts=kept(p.parts)) if isinstance(p, ToolResult) else p for p in parts if type(p) is not Media
        ]

    return with_messages(request, [Message(message.role, kept(message.parts)) for message in request.messages])


def without_earlier_media(request: Request, has_vision: bool) -> Request:
    """Puts a marker in place of each attachment, unless the latest turn has one.

    That turn begins at the model's last reply. With no vision model an attachment never gets a reply, so there the
    user's next message begins a turn too.
    """
    messages = request.messages
    # A final assistant message is one to continue, and not a reply.
    replied = max((index for index, message in enumerate(messages[:-1]) if message.role == "assistant"), default=0)
    spoke = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
    latest = replied if has_vision else max(replied, spoke)
    if any(media_in(with_messages(request, messages[latest:]))) or not any(media_in(request)):
        return request
    return with_media_replaced(request, lambda media: Text(f"[An earlier {media.kind} is not shown.]"))


def with_system_prompt(request: Request, prompt: str | None) -> Request:
    """Puts the prompt at the start of the first system message, since the Messages API has only one."""
    if not prompt:
        return request
    messages = request.messages
    if messages and messages[0].role == "system":
        return with_messages(request, [Message("system", [Text(prompt), *messages[0].parts]), *messages[1:]])
    return with_messages(request, [Message("system", [Text(prompt)]), *messages])


def with_note(request: Request, note: str | None) -> Request:
    """Appends a note to the last message if that is the user's, and otherwise as a new user message."""
    if not note:
        return request
    messages = request.messages
    if messages and messages[-1].role == "user":
        return with_messages(request, [*messages[:-1], Message("user", [*messages[-1].parts, Text(note)])])
    return with_messages(request, [*messages, Message("user", [Text(note)])])


def cut_points(messages: list[Message]) -> list[int]:
    """Returns the indexes at which the kept messages may begin, none of them between a tool call and its result."""
    first = next((index for index, message in enumerate(messages) if message.role != "system"), len(messages))
    called = {part.id for message in messages for part in message.parts if type(part) is ToolCall}
    cuts, awaited = [], set[str]()
    for index in range(len(messages) - 1, first, -1):
        message = messages[index]
        awaited |= called & {part.call_id for part in message.parts if type(part) is ToolResult}
        awaited -= {part.id for part in message.parts if type(part) is ToolCall}
        if not awaited and message.role in ("user", "assistant"):
            cuts.append(index)
    return cuts[::-1]


def text_of(message: Message | ToolResult) -> str:
    return "\n".join(part.text for part in message.parts if type(part) is Text)


def user_messages(request: Request) -> list[Message]:
    """Returns the user's messages without their tool results."""
    said = ([part for part in m.parts if isinstance(part, Text | Media)] for m in request.messages if m.role == "user")
    return [Message("user", list(parts)) for parts in said if parts]


def user_spoke_last(request: Request) -> bool:
    last = next((message for message in reversed(request.messages) if message.role != "system"), None)
    return last is not None and last.role == "user" and any(type(part) is not ToolResult for part in last.parts)


def newest_first(request: Request, kind: type[P]) -> Iterator[P]:
    return (part for message in reversed(request.messages) for part in reversed(message.parts) if type(part) is kind)
