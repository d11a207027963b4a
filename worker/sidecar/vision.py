"""The vision model on llama-server. We check and decode the media; it slices and reads each picture."""

import base64
import io
import threading
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import NamedTuple

from cachetools import LRUCache
from PIL import Image

from minicpm_runtime.core.conversation import Media, Request, media_in
from minicpm_runtime.core.errors import ContextOverflowError, OverloadedError
from minicpm_runtime.core.events import Failed
from minicpm_runtime.worker.chat.chat_format import ChatFormat
from minicpm_runtime.worker.chat.generation import Generation
from minicpm_runtime.worker.job import Job
from minicpm_runtime.worker.model import LocalModel
from minicpm_runtime.worker.sidecar.engine import SidecarEngine
from minicpm_runtime.worker.sidecar.server import LlamaServer
from minicpm_runtime.worker.sidecar.spelling import REST_OF_PICTURE, PictureJob, Speller
from minicpm_runtime.worker.vision.attachments import Attachment, digest_of, name_of, open_attachment
from minicpm_runtime.worker.vision.layout import VIEW_SIDE, Layout
from minicpm_runtime.worker.vision.placeholders import IMAGE_PAD, Placeholders, find_run

REMEMBERED_ATTACHMENTS = 32
MAX_PREPARING = 64
PAST_THE_CACHE = 512  # tokens, since the server rounds its size up


class Picture(NamedTuple):
    data: str
    tokens: int


@dataclass(eq=False, kw_only=True)
class Pictures(Attachment):
    files: list[Picture]


class PicturePlaceholders(Placeholders):
    """One placeholder for each token that the server will make of a picture, its own markers included."""

    def _text(self, attachment: Attachment, image_ids: Iterator[int]) -> str:
        assert isinstance(attachment, Pictures)
        pads = [self._mark[IMAGE_PAD] * picture.tokens for picture in attachment.files]
        if attachment.is_video:
            return "".join(pads)
        return "\n".join(self._within("image_id", str(next(image_ids))) + each for each in pads)


class SidecarVisionModel(LocalModel):
    def __init__(self, chat: ChatFormat, engine: SidecarEngine, server: LlamaServer) -> None:
        super().__init__(chat, engine)
        self._server = server
        self._too_many_tokens = engine.cache.whole + PAST_THE_CACHE
        self._placeholders = PicturePlaceholders(chat)
        self._speller = Speller(chat.tokenizer, server.media_marker())
        self._known = LRUCache[bytes, Pictures](REMEMBERED_ATTACHMENTS)
        self._lock = threading.Lock()

    def submit(self, key: Hashable, request: Request) -> None:
        request.thinking = bool(request.thinking)  # it belongs to a separate checkpoint
        if not any(media_in(request)):
            super().submit(key, request)
        elif len(self._preparing) >= MAX_PREPARING:
            self._emit(key, Failed.from_error(OverloadedError(f"{MAX_PREPARING} requests are being read. Try again.")))
        else:
            self._preparing[key] = self._preparer.submit(self._prepare, key, request)

    def count_tokens(self, request: Request) -> int:
        request.thinking = bool(request.thinking)
        return super().count_tokens(self._fill(request)[0])

    def _prepare(self, key: Hashable, request: Request) -> Generation:
        request, attachments = self._fill(request)
        generation = Generation(self.chat, request, self.engine.context_window, partial(self._emit, key))
        pictures = [picture for each in attachments if isinstance(each, Pictures) for picture in each.files]
        generation.job = self._with_pictures(generation.job, pictures)
        return generation

    def _fill(self, request: Request) -> tuple[Request, list[Attachment]]:
        attachments, room = [], self.engine.context_window
        for number, media in enumerate(media_in(request), 1):
            attachments.append(self._attachment(media, name_of(media, number), room))
            room -= sum(attachments[-1].view_tokens)
        return self._placeholders.fill(request, attachments)

    def _attachment(self, media: Media, name: str, room: int) -> Pictures:
        digest, window = digest_of(media), self.engine.context_window
        with self._lock:
            if digest not in self._known:
                found = open_attachment(media, digest, name)
                if (tokens := sum(found.view_tokens)) > room:  # refused before any picture is decoded
                    raise ContextOverflowError(window - room + tokens, window)
                files = [_encoded(picture, layout) for picture, layout in found.pictures()]
                pictures = [Picture(data, self._measure(data)) for data in files]
                self._known[digest] = Pictures(digest, found.layouts, found.is_video, found.max_slices, files=pictures)
            return self._known[digest]

    def _measure(self, data: str) -> int:
        """The server counts a picture's tokens, without reading it, only when it refuses a prompt as too long."""
        filler = self._too_many_tokens
        prompt = {"prompt_string": self._speller.marker + IMAGE_PAD * filler, "multimodal_data": [data]}
        return self._server.refused_length(prompt) - filler

    def _with_pictures(self, job: Job, pictures: Sequence[Picture]) -> PictureJob:
        prompt, files, end = list(job.prompt), {}, 0
        for picture in pictures:
            start = find_run(prompt, self.chat.tokenizer.controls[IMAGE_PAD], picture.tokens, end)
            first, end = REST_OF_PICTURE - 1 - hash(picture.data) % 2**62, start + picture.tokens
            prompt[start:end] = [first] + [REST_OF_PICTURE] * (picture.tokens - 1)
            files[first] = picture.data
        rest = {field.name: getattr(job, field.name) for field in fields(job) if field.name != "prompt"}
        return PictureJob(prompt, **rest, pictures=files, speller=self._speller)


def _encoded(picture: Image.Image, layout: Layout) -> str:
    """No larger than its `detail` needs. The server slices whatever has a side longer than a view's."""
    if layout.rows:
        picture.thumbnail((layout.slice.width * layout.columns, layout.slice.height * layout.rows))
    else:
        picture.thumbnail((VIEW_SIDE, VIEW_SIDE))
    stream = io.BytesIO()
    picture.save(stream, "PNG", compress_level=1)
    return base64.b64encode(stream.getvalue()).decode()
