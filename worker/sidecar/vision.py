"""The vision model on llama-server. We check and decode the media, and the server slices and encodes each picture."""

import base64
import io
import threading
from collections.abc import Hashable, Sequence
from dataclasses import fields
from typing import NamedTuple

from cachetools import LRUCache
from PIL import Image

from minicpm_runtime.core.conversation import Media, Request, media_in
from minicpm_runtime.core.errors import ContextOverflowError
from minicpm_runtime.worker.chat.chat_format import ChatFormat
from minicpm_runtime.worker.chat.generation import Generation
from minicpm_runtime.worker.job import Job
from minicpm_runtime.worker.model import MAX_PENDING_MEDIA_REQUESTS, LocalModel
from minicpm_runtime.worker.sidecar.engine import SidecarEngine
from minicpm_runtime.worker.sidecar.multimodal import PICTURE_CONTINUATION, MultimodalJob, PromptStringBuilder
from minicpm_runtime.worker.sidecar.server import LlamaServer
from minicpm_runtime.worker.vision.attachments import Attachment, digest_of, name_of, open_attachment
from minicpm_runtime.worker.vision.layout import VIEW_SIDE, Layout
from minicpm_runtime.worker.vision.placeholders import (
    IMAGE_PAD,
    MediaPlaceholders,
    find_run,
    with_thinking_off_by_default,
)

CACHED_ATTACHMENTS = 32
CONTEXT_ROUNDING_TOKENS = 512  # the server rounds its context size up by less than this


class Picture(NamedTuple):
    data: str  # a PNG file in base64
    tokens: int  # that the server makes of it, its own markers included


class SidecarVisionModel(LocalModel):
    reads_media = True

    def __init__(self, chat: ChatFormat, engine: SidecarEngine, server: LlamaServer) -> None:
        super().__init__(chat, engine)
        self._server = server
        self._too_many_tokens = engine.cache.total + CONTEXT_ROUNDING_TOKENS
        self._placeholders = MediaPlaceholders(chat)
        self._prompt_builder = PromptStringBuilder(chat.tokenizer, server.media_marker())
        self._cache = LRUCache[bytes, tuple[Attachment, list[Picture]]](CACHED_ATTACHMENTS)
        self._lock = threading.Lock()

    def submit(self, request_id: Hashable, request: Request) -> None:
        request = with_thinking_off_by_default(request)
        if not any(media_in(request)):
            super().submit(request_id, request)
        elif len(self._preparing) >= MAX_PENDING_MEDIA_REQUESTS:
            self._refuse_as_overloaded(request_id, MAX_PENDING_MEDIA_REQUESTS)
        else:
            self._preparing[request_id] = self._preparer.submit(self._prepare, request_id, request)

    def count_tokens(self, request: Request) -> int:
        request = with_thinking_off_by_default(request)
        return super().count_tokens(self._fill(request)[0])

    def _prepare(self, request_id: Hashable, request: Request) -> Generation:
        request, pictures = self._fill(request)
        generation = self._new_generation(request_id, request)
        generation.job = self._with_pictures(generation.job, pictures)
        return generation

    def _fill(self, request: Request) -> tuple[Request, list[Picture]]:
        """Replaces a request's media with placeholders, and returns their pictures in prompt order too."""
        attachments, pictures, room = [], {}, self.engine.context_window
        for number, media in enumerate(media_in(request), 1):
            attachment, decoded = self._decode(media, name_of(media, number), room)
            attachments.append(attachment)
            pictures[attachment] = decoded
            room -= sum(attachment.view_tokens)
        pad = self.chat.template.mark(IMAGE_PAD)
        request, ordered = self._placeholders.fill(
            request, attachments, lambda attachment: [pad * picture.tokens for picture in pictures[attachment]]
        )
        return request, [picture for attachment in ordered for picture in pictures[attachment]]

    def _decode(self, media: Media, name: str, room: int) -> tuple[Attachment, list[Picture]]:
        digest, window = digest_of(media), self.engine.context_window
        with self._lock:
            if digest not in self._cache:
                attachment = open_attachment(media, digest, name)
                if (tokens := sum(attachment.view_tokens)) > room:  # refused before any picture is decoded
                    raise ContextOverflowError(window - room + tokens, window)
                files = [_to_png_base64(picture, layout) for picture, layout in attachment.pictures()]
                attachment.file = None  # or the cache would keep the original's bytes
                self._cache[digest] = attachment, [Picture(data, self._count_picture_tokens(data)) for data in files]
            return self._cache[digest]

    def _count_picture_tokens(self, data: str) -> int:
        """Counts a picture's tokens by overflowing the context, the only way to get a count without encoding it."""
        filler = self._too_many_tokens
        prompt = {"prompt_string": self._prompt_builder.marker + IMAGE_PAD * filler, "multimodal_data": [data]}
        return self._server.prompt_length_from_refusal(prompt) - filler

    def _with_pictures(self, job: Job, pictures: Sequence[Picture]) -> MultimodalJob:
        """Replaces each picture's placeholders with ids from its content, so that slots match only equal pictures."""
        prompt, files, end = list(job.prompt), {}, 0
        for picture in pictures:
            start = find_run(prompt, self.chat.tokenizer.controls[IMAGE_PAD], picture.tokens, end)
            first, end = PICTURE_CONTINUATION - 1 - hash(picture.data) % 2**62, start + picture.tokens
            prompt[start:end] = [first] + [PICTURE_CONTINUATION] * (picture.tokens - 1)
            files[first] = picture.data
        rest = {field.name: getattr(job, field.name) for field in fields(job) if field.name != "prompt"}
        return MultimodalJob(prompt, **rest, pictures=files, prompt_builder=self._prompt_builder)


def _to_png_base64(picture: Image.Image, layout: Layout) -> str:
    """Shrinks a picture to what its `detail` needs, since the server slices anything larger than one view."""
    if layout.rows:
        picture.thumbnail((layout.slice.width * layout.columns, layout.slice.height * layout.rows))
    else:
        picture.thumbnail((VIEW_SIDE, VIEW_SIDE))
    stream = io.BytesIO()
    picture.save(stream, "PNG", compress_level=1)
    return base64.b64encode(stream.getvalue()).decode()
