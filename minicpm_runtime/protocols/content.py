"""Rules about messages and attachments that hold in every protocol."""

import re
from collections.abc import Sequence
from typing import get_args

from minicpm_runtime.core.conversation import Media, Message, Part, ReasoningDisplay, Text
from minicpm_runtime.core.errors import InvalidRequestError

BILLING_HEADER = "x-anthropic-billing-header:"
TOKEN_NOTE = re.compile(r"<total_tokens>[^<]*</total_tokens>\s*")
OPENAI_SUMMARIES = ("auto", "concise", "detailed")
OPENAI_FILE = "openai-file:"
ANTHROPIC_FILE = "anthropic-file:"


def merge_system_messages(messages: list[Message], field: str) -> list[Message]:
    """Joins the opening system messages into one, and leaves later ones where they are."""
    merged: list[Message] = []
    for message in messages:
        if message.role != "system":
            merged.append(message)
        elif parts := _without_client_notes(message.parts):
            if len(merged) == 1 and merged[0].role == "system":
                merged[0] = Message("system", [*merged[0].parts, *parts])
            else:
                merged.append(Message("system", parts))
    if not merged:
        raise InvalidRequestError(f"{field}: at least one message is required", field)
    return merged


def _without_client_notes(parts: list[Part]) -> list[Part]:
    """Removes the notes that clients change on every turn, which would defeat the prefix cache."""
    kept: list[Part] = []
    for part in parts:
        if not isinstance(part, Text):
            kept.append(part)
            continue
        text = part.text.partition("\n")[2].lstrip("\n") if part.text.startswith(BILLING_HEADER) else part.text
        note = text.rfind("<total_tokens>")
        if note >= 0 and TOKEN_NOTE.fullmatch(text, note):
            text = text[:note].rstrip()
        if text:
            kept.append(part if text == part.text else Text(text))
    return kept


def joined_text(parts: Sequence[Part], separator: str = "\n\n") -> str:
    return separator.join([part.text for part in parts if isinstance(part, Text)])


def data_url(media_type: str, base64: str) -> str:
    return base64 if base64.startswith("data:") else f"data:{media_type};base64,{base64}"


def split_data_url(url: str) -> tuple[str, str]:
    """Returns a data: URL's media type and its base64 text."""
    header, _, base64 = url.partition(",")
    if not header.endswith(";base64"):
        raise InvalidRequestError("A data: URL must hold base64", "messages")
    return header.removeprefix("data:").partition(";")[0], base64


def unsupported_media(media: Media, protocol: str) -> InvalidRequestError:
    """Makes the error for an attachment that a protocol cannot carry; an answer without it would be wrong."""
    form = "" if media.url.startswith("data:") else " given by address or file id"
    return InvalidRequestError(
        f"This model is reached through {protocol}, which takes no {media.kind}{form}", "messages"
    )


def thinking_for_effort(effort: str | None) -> bool | None:
    """Says whether a reasoning effort turns thinking on, or None if no effort was given."""
    return None if effort is None else effort not in ("none", "minimal")


def read_display(value: str | None, field: str, dropped: list[str]) -> ReasoningDisplay | None:
    """Returns how a caller wants reasoning shown, and reports a way that we do not know."""
    known: ReasoningDisplay | None = next((each for each in get_args(ReasoningDisplay) if each == value), None)
    dropped += [field] if value and not known else []
    return known


def display_field(display: ReasoningDisplay) -> str:
    """Returns the name under which the caller asked for this."""
    return "reasoning.summary" if display in OPENAI_SUMMARIES else "thinking.display"
