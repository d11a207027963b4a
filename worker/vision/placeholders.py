"""Puts placeholder tokens for attachments into a prompt, and finds them again to place the embeddings."""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import count

from msgspec.structs import replace

from minicpm_runtime.core.conversation import Media, Message, Part, Request, Text, ToolResult
from minicpm_runtime.core.errors import InvalidRequestError, ModelFileError
from minicpm_runtime.worker.chat.chat_format import ChatFormat
from minicpm_runtime.worker.chat.messages import template_messages
from minicpm_runtime.worker.job import PromptEmbedding
from minicpm_runtime.worker.vision.attachments import Attachment
from minicpm_runtime.worker.vision.layout import Layout

IMAGE_PAD, VIDEO_PAD = "<|image_pad|>", "<|video_pad|>"
MARKERS = (IMAGE_PAD, VIDEO_PAD, "<image>", "</image>", "<slice>", "</slice>", "<image_id>", "</image_id>")

PictureTexts = Callable[[Attachment], list[str]]  # gives the marked text for each image, page or frame


class MediaPlaceholders:
    def __init__(self, chat: ChatFormat) -> None:
        self._ids = chat.tokenizer.controls
        if missing := [marker for marker in MARKERS if marker not in self._ids]:
            raise ModelFileError(f"The model has no {missing[0]} token, so it cannot see. Use MiniCPM-V 4.6.")
        self._mark = {marker: chat.template.mark(marker) for marker in MARKERS}

    def fill(
        self, request: Request, attachments: Sequence[Attachment], picture_texts: PictureTexts | None = None
    ) -> tuple[Request, list[Attachment]]:
        """Replaces a request's media with placeholder text, and returns the attachments in prompt order too.

        That order numbers the images. It may differ from the request's, since tool results are sorted by their calls.
        """
        if any(isinstance(part, Media) for each in request.messages if each.role == "system" for part in each.parts):
            raise InvalidRequestError("A system message cannot hold media. Put them in a user message.", "messages")
        mark = self._mark[IMAGE_PAD]
        numbered = template_messages(_with_text(request, lambda index: f"{mark}{index};").messages)
        pattern = re.compile(rf"{re.escape(mark)}(\d+);")
        order = [int(index) for message in numbered for index in pattern.findall(message["content"])]
        image_ids = count()
        picture_texts = picture_texts or self._picture_texts
        texts = {index: self._text(attachments[index], picture_texts, image_ids) for index in order}
        return _with_text(request, texts.__getitem__), [attachments[index] for index in order]

    def embeddings(self, prompt: Sequence[int], attachments: Sequence[Attachment]) -> list[PromptEmbedding]:
        """Returns each view's embeddings, with the position of its placeholders in the prompt."""
        found: list[PromptEmbedding] = []
        for attachment in attachments:
            pad = self._ids[VIDEO_PAD if attachment.is_video else IMAGE_PAD]
            for view, rows in enumerate(attachment.embeddings):
                position = find_run(prompt, pad, len(rows), found[-1].end if found else 0)
                found.append(PromptEmbedding(position, hashlib.sha256(attachment.digest + b"%d" % view).digest(), rows))
        return found

    def _text(self, attachment: Attachment, picture_texts: PictureTexts, image_ids: Iterator[int]) -> str:
        if attachment.is_video:
            return "".join(picture_texts(attachment))
        return "\n".join(self._within("image_id", str(next(image_ids))) + text for text in picture_texts(attachment))

    def _picture_texts(self, attachment: Attachment) -> list[str]:
        return [self._views(layout, VIDEO_PAD if attachment.is_video else IMAGE_PAD) for layout in attachment.layouts]

    def _views(self, layout: Layout, pad: str) -> str:
        overview, *slices = layout.view_tokens
        row = "".join(self._within("slice", self._mark[pad] * tokens) for tokens in slices[: layout.columns])
        return self._within("image", self._mark[pad] * overview) + "\n".join([row] * layout.rows)

    def _within(self, tag: str, text: str) -> str:
        return self._mark[f"<{tag}>"] + text + self._mark[f"</{tag}>"]


def find_run(prompt: Sequence[int], token: int, length: int, start: int) -> int:
    """Finds `length` copies of a token in a row. It skips shorter runs, which a past reply may hold."""
    run = [token] * length
    try:
        while prompt[(start := prompt.index(token, start)) : start + length] != run:
            start += 1
    except ValueError:
        raise InvalidRequestError("The model's chat template left out an attachment.", "messages") from None
    return start


def _with_text(request: Request, text_of: Callable[[int], str]) -> Request:
    """Replaces the request's nth media part with `text_of(n)`."""
    indexes = count()

    def as_text(part: Text | Media) -> Text:
        return part if isinstance(part, Text) else Text(text_of(next(indexes)))

    def converted(part: Part) -> Part:
        if isinstance(part, ToolResult):
            return replace(part, parts=list(map(as_text, part.parts)))
        return as_text(part) if isinstance(part, Media) else part

    messages = [Message(message.role, list(map(converted, message.parts))) for message in request.messages]
    return replace(request, messages=messages)


def with_thinking_off_by_default(request: Request) -> Request:
    """Turns unset thinking off. MiniCPM-V is not trained to think, and some copies of its template default to on."""
    return replace(request, thinking=bool(request.thinking))
