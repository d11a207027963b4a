"""Rules about messages that hold in every protocol."""

import re
from collections.abc import Sequence

from minicpm_runtime.core.conversation import Media, MediaKind, Message, Part, Text
from minicpm_runtime.core.errors import InvalidRequestError

BILLING_HEADER = "x-anthropic-billing-header:"
TOKEN_NOTE = re.compile(r"<total_tokens>[^<]*</total_tokens>\s*")
OPENAI_FILE = "openai-file:"
ANTHROPIC_FILE = "anthropic-file:"


def arrange(messages: list[Message], field: str) -> list[Message]:
    """Makes the opening system messages one. Later ones stay where they are."""
    arranged: list[Message] = []
    for message in messages:
        if message.role != "system":
            arranged.append(message)
        elif parts := _without_bookkeeping(message.parts):
            if len(arranged) == 1 and arranged[0].role == "system":
                arranged[0].parts += parts
            else:
                arranged.append(Message("system", parts))
    if not arranged:
        raise InvalidRequestError(f"{field}: at least one message is required", field)
    return arranged


def _without_bookkeeping(parts: list[Part]) -> list[Part]:
    """Clients put notes that change on every turn in the system text, which would defeat the prefix cache."""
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
            kept.append(Text(text))
    return kept


def joined_text(parts: Sequence[Part], separator: str = "\n\n") -> str:
    return separator.join([part.text for part in parts if isinstance(part, Text)])


def data_url(media_type: str, base64: str) -> str:
    return base64 if base64.startswith("data:") else f"data:{media_type};base64,{base64}"


def split_data_url(url: str) -> tuple[str, str]:
    """The media type and the base64."""
    header, _, base64 = url.partition(",")
    if not header.endswith(";base64"):
        raise InvalidRequestError("A data: URL must hold base64", "messages")
    return header.removeprefix("data:").partition(";")[0], base64


def openai_media(
    kind: MediaKind, url: str | None, file_id: str | None, detail: str | None = None, filename: str | None = None
) -> Media:
    return Media(kind, url or f"{OPENAI_FILE}{file_id}", detail, filename)


def unsendable(media: Media, protocol: str) -> InvalidRequestError:
    """An answer given without an attachment would be a wrong one, so this is refused and not merely reported."""
    form = "" if media.url.startswith("data:") else " given by address or file id"
    return InvalidRequestError(
        f"This model is reached through {protocol}, which takes no {media.kind}{form}", "messages"
    )


def thinks_at(effort: str | None) -> bool | None:
    return None if effort is None else effort not in ("none", "minimal")
