"""Makes the content parts of messages from images, documents and video."""

import base64
import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from PIL import ExifTags, Image, ImageSequence

from minicpm_runtime.core.conversation import FRAME_LIST, JsonObject

Content = str | os.PathLike[str] | bytes | Image.Image  # a path, a file's bytes, or a picture


def image(content: Content, /, *, detail: str | None = None) -> JsonObject:
    """Makes a content part from an image or a PDF. A path is read at once, in the caller's process."""
    return _part("image_url", f"data:{_image_type(data := _bytes(content))};base64,{_base64(data)}", detail)


def video(content: Content | Sequence[Content], /, *, detail: str | None = None) -> JsonObject:
    """Makes a content part from a video file, an animation, or a list of frames in order."""
    if isinstance(content, str | os.PathLike | bytes):
        return _part("video_url", f"data:video/mp4;base64,{_base64(_bytes(content))}", detail)
    frames = ImageSequence.Iterator(content) if isinstance(content, Image.Image) else content
    return _part("video_url", FRAME_LIST + ",".join(_base64(_bytes(frame)) for frame in frames), detail)


def as_media(value: object) -> JsonObject | None:
    """Returns a tool's return value as a content part if it is an image or a video, and otherwise None."""
    if isinstance(value, Image.Image):
        return image(value)
    if isinstance(value, Mapping) and value.get("type") in ("image_url", "video_url") and value["type"] in value:
        return dict(value)
    return None


def _part(kind: str, url: str, detail: str | None) -> JsonObject:
    return {"type": kind, kind: {"url": url} | ({"detail": detail} if detail else {})}


def _bytes(content: Content) -> bytes:
    if isinstance(content, bytes):
        return content
    if not isinstance(content, Image.Image):
        return Path(content).expanduser().read_bytes()
    content.load()  # loading rotates a TIFF upright and removes its orientation tag
    stream, exif = io.BytesIO(), Image.Exif()
    if orientation := content.getexif().get(ExifTags.Base.Orientation):  # other tags describe the file it came from
        exif[ExifTags.Base.Orientation] = orientation
    format = "PNG" if content.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16") else "TIFF"
    content.save(stream, format, compress_level=1, compression="raw", exif=exif)
    return stream.getvalue()


def _image_type(data: bytes) -> str:
    """Returns an image's media type, which a cloud model behind the daemon needs. Local models ignore it."""
    known = {b"\x89PNG": "image/png", b"\xff\xd8": "image/jpeg", b"GIF8": "image/gif", b"RIFF": "image/webp"}
    return next((name for start, name in known.items() if data.startswith(start)), "application/octet-stream")


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
