"""A request's media as attachments: known by content, laid out from their headers, and remembered once read."""

import base64
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from minicpm_runtime.core.conversation import FRAME_LIST, Media
from minicpm_runtime.core.errors import InvalidRequestError
from minicpm_runtime.worker.vision.images import read_image
from minicpm_runtime.worker.vision.layout import Detail, Layout, MediaError
from minicpm_runtime.worker.vision.reel import MAX_FRAMES, Reel, optional_decoder

MAX_FILE_BYTES = 256 << 20
_PDF_SIGNATURE_WITHIN = 1024  # bytes from the start
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


@dataclass(eq=False)
class Attachment:
    digest: bytes
    layouts: list[Layout]  # one for each image, page or frame
    is_video: bool
    max_slices: int
    reel: Reel | None = None  # until it has been read
    name: str = ""
    rows: list[NDArray[np.float32]] = field(default_factory=list)  # for each view read so far

    @property
    def view_tokens(self) -> list[int]:
        return [tokens for layout in self.layouts for tokens in layout.view_tokens]

    @property
    def held_bytes(self) -> int:
        return sum(rows.nbytes for rows in self.rows)

    def pictures(self) -> Iterator[tuple[Image.Image, Layout]]:
        """Decodes each image, page or frame in turn."""
        assert self.reel
        with blame(self.name):
            yield from zip(self.reel.pictures(self.max_slices), self.layouts, strict=True)


def digest_of(media: Media) -> bytes:
    digest = hashlib.sha256(repr((media.kind, media.detail)).encode())
    digest.update(media.url.encode(errors="surrogatepass"))
    return digest.digest()


def name_of(media: Media, number: int) -> str:
    return f"Attachment {number} ({media.kind}{f' {media.filename[:80]!r}' if media.filename else ''})"


def survey(media: Media, digest: bytes, name: str) -> Attachment:
    with blame(name):
        files = _files(media)
        reel = _frame_list(files) if media.url.startswith(FRAME_LIST) else _reel(files[0], media)
        detail = Detail.parse(media.detail, reel.is_video)
        return Attachment(
            digest, [Layout.of(size, detail) for size in reel.sizes], reel.is_video, detail.max_slices, reel, name
        )


@contextmanager
def blame(name: str) -> Iterator[None]:
    try:
        yield
    except MediaError as error:
        raise InvalidRequestError(f"{name} {error}.", "messages") from error
    except Exception as error:  # a damaged file can provoke any exception in its decoder
        reason = str(getattr(error, "strerror", None) or error).rstrip(". \n")[:120]
        raise InvalidRequestError(f"{name} is damaged or of an unknown format: {reason}.", "messages") from error


def _files(media: Media) -> list[bytes]:
    if media.kind == "audio":
        raise MediaError("cannot be heard: this model takes images, PDFs and video")
    header, _, payload = media.url.partition(",")
    if not header.startswith("data:"):
        raise MediaError("is given by address or file id, and none is ever fetched. Send its bytes in a data: URL")
    if not header.endswith(";base64"):
        raise MediaError("must be in base64")
    if len(payload) > MAX_FILE_BYTES * 4 // 3:
        raise MediaError(f"is larger than the limit of {MAX_FILE_BYTES >> 20} MB")
    most = MAX_FRAMES if media.url.startswith(FRAME_LIST) else 1
    if (count := payload.count(",") + 1) > most:
        raise MediaError(f"holds {count:,} files with commas between, and the limit is {most}")
    return [base64.b64decode(file.encode().translate(_URL_SAFE) + b"==") for file in payload.split(",")]


def _reel(data: bytes, media: Media) -> Reel:
    """Clients mislabel files, so the bytes decide. PDFium and FFmpeg are loaded only when they are needed."""
    if reel := read_image(data):
        return reel
    if b"%PDF-" in data[:_PDF_SIGNATURE_WITHIN]:
        with optional_decoder("pypdfium2", "a PDF"):
            from minicpm_runtime.worker.vision.documents import read_pdf
        return read_pdf(data, Detail.parse(media.detail, is_video=False).max_slices)
    if media.kind != "video" and not media.url.startswith("data:video/"):
        raise MediaError("is damaged, or is not a PNG, JPEG, WebP, GIF, BMP, TIFF, AVIF, HEIC or PDF file")
    with optional_decoder("av", "a video"):
        from minicpm_runtime.worker.vision.videos import read_video
    return read_video(data)


def _frame_list(files: list[bytes]) -> Reel:
    reels = []
    for number, data in enumerate(files, 1):
        reel = read_image(data)
        if reel is None or len(reel.sizes) > 1:
            raise MediaError(f"has a frame, number {number}, that is not a still image")
        reels.append(reel)
    sizes = [reel.sizes[0] for reel in reels]
    return Reel(sizes, lambda slices: chain.from_iterable(reel.pictures(slices) for reel in reels), is_video=True)
