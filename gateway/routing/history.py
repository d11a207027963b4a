"""Questions about a conversation, and edits that leave the caller's request as it was."""

from collections.abc import Iterator

from msgspec.structs import replace

from minicpm_runtime.conversation import Media, Message, Request, Text, ToolResult


def media_in(request: Request) -> Iterator[Media]:
    for message in request.messages:
        for part in message.parts:
            if type(part) is Media:
                yield part
            elif type(part) is ToolResult:
                yield from (inner for inner in part.parts if type(inner) is Media)


def with_messages(request: Request, messages: list[Message]) -> Request:
    return replace(request, messages=messages)


def with_system_prompt(request: Request, prompt: str | None) -> Request:
    return with_messages(request, [Message("system", [Text(prompt)]), *request.messages]) if prompt else request
