"""Opens a request's media: identifies each by its content, and lays it out from its header."""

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
from minicpm_runtime.worker.vision.images import open_image
from minicpm_runtime.worker.vision.layout import Detail, Layout, MediaError
from minicpm_runtime.worker.vision.media_file import MAX_FRAMES, MediaFile, optional_decoder

MAX_FILE_BYTES = 256 << 20
_PDF_SIGNATURE_WITHIN = 1024  # bytes from the start
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


@dataclass(eq=False)
class Attachment:
    """One image, document or video of a request, with its layout and, once encoded, its embeddings."""

    digest: bytes
    layouts: list[Layout]  # one for each image, page or frame
    is_video: bool
    max_slices: int
    file: MediaFile | None = None  # dropped once every view is encoded
    name: str = ""
    embeddings: list[NDArray[np.float32]] = field(default_factory=list)  # of each view encoded so far

    @property
    def view_tokens(self) -> list[int]:
        return [tokens for layout in self.layouts for tokens in layout.view_tokens]

    @property
    def embedding_bytes(self) -> int:
        return sum(rows.nbytes for rows in self.embeddings)

    def pictures(self) -> Iterator[tuple[Image.Image, Layout]]:
        """Decodes each image, page or frame in turn."""
        assert self.file
        with decoding_errors(self.name):
            yield from zip(self.file.pictures(self.max_slices), self.layouts, strict=True)


def digest_of(media: Media) -> bytes:
    digest = hashlib.sha256(repr((media.kind, media.detail)).encode())
    digest.update(media.url.encode(errors="surrogatepass"))
    return digest.digest()


def name_of(media: Media, number: int) -> str:
    """Returns how error messages refer to an attachment."""
    return f"Attachment {number} ({media.kind}{f' {media.filename[:80]!r}' if media.filename else ''})"


def open_attachment(media: Media, digest: bytes, name: str) -> Attachment:
    """Reads an attachment's header and checks its limits. Its pictures are decoded later, by `pictures`."""
    with decoding_errors(name):
        contents = _decode_base64(media)
        file = _open_frame_list(contents) if media.url.startswith(FRAME_LIST) else _open_file(contents[0], media)
        detail = Detail.parse(media.detail, file.is_video)
        layouts = [Layout.of(size, detail) for size in file.sizes]
        return Attachment(digest, layouts, file.is_video, detail.max_slices, file, name)


@contextmanager
def decoding_errors(name: str) -> Iterator[None]:
    """Turns any error from a decoder into a 400 that names the attachment."""
    try:
        yield
    except MediaError as error:
        raise InvalidRequestError(f"{name} {error}.", "messages") from error
    except Exception as error:  # a damaged file can provoke any exception in its decoder
        reason = str(getattr(error, "strerror", None) or error).rstrip(". \n")[:120]
        raise InvalidRequestError(f"{name} is damaged or of an unknown format: {reason}.", "messages") from error


def _decode_base64(media: Media) -> list[bytes]:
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
    return [base64.b64decode(part.encode().translate(_URL_SAFE) + b"==") for part in payload.split(",")]


def _open_file(data: bytes, media: Media) -> MediaFile:
    """Picks the decoder by the bytes, since clients mislabel files. PDFium and FFmpeg are imported on demand."""
    if file := open_image(data):
        return file
    if b"%PDF-" in data[:_PDF_SIGNATURE_WITHIN]:
        with optional_decoder("pypdfium2", "a PDF"):
            from minicpm_runtime.worker.vision.documents import open_pdf
        return open_pdf(data, Detail.parse(media.detail, is_video=False).max_slices)
    if media.kind != "video" and not media.url.startswith("data:video/"):
        raise MediaError("is damaged, or is not a PNG, JPEG, WebP, GIF, BMP, TIFF, AVIF, HEIC or PDF file")
    with optional_decoder("av", "a video"):
        from minicpm_runtime.worker.vision.videos import open_video
    return open_video(data)


def _open_frame_list(contents: list[bytes]) -> MediaFile:
    frames = []
    for number, data in enumerate(contents, 1):
        file = open_image(data)
        if file is None or len(file.sizes) > 1:
            raise MediaError(f"has a frame, number {number}, that is not a still image")
        frames.append(file)
    sizes = [file.sizes[0] for file in frames]
    return MediaFile(sizes, lambda slices: chain.from_iterable(file.pictures(slices) for file in frames), is_video=True)
