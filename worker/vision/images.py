"""Image files, as a viewer would show them: upright, in 8-bit RGB, and on white where they are transparent."""

import io
import struct
from collections.abc import Iterator

import numpy as np
import pi_heif
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from minicpm_runtime.worker.vision.layout import MediaError, Size
from minicpm_runtime.worker.vision.reel import MAX_FRAMES, MAX_PIXELS, Reel, check_pages, checked_size

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "HEIF")  # Pillow reads more, some through other programs
MAX_ANIMATION_PIXELS = 4_000_000_000  # over all frames: each is drawn on the one before, so none can be skipped
_PAGED = ("TIFF", "HEIF")
_ANIMATED = ("GIF", "WEBP", "PNG")  # the further pictures of a JPEG are previews, depth or gain maps
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)
_PNG_METADATA = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")

pi_heif.register_heif_opener()
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 16 << 20)  # editors leave megabytes of history


class _File(io.BytesIO):
    ran_out = False

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        self.ran_out |= bool(size) and not data
        return data


def read_image(data: bytes) -> Reel | None:
    """None if this is no image."""
    try:
        image = _open(file := _File(data))
    except UnidentifiedImageError:
        return None
    with image:
        checked_size(*image.size)
        count = getattr(image, "n_frames", 1) if image.format in _PAGED + _ANIMATED else 1
        if image.format == "GIF" and file.ran_out:  # it states no count, so only its end mark shows it to be whole
            raise MediaError("is damaged: the GIF is cut short")
        is_video = count > 1 and image.format in _ANIMATED
        if is_video:
            if count * image.width * image.height > MAX_ANIMATION_PIXELS:
                raise MediaError(f"has {count:,} frames, with more than the limit of {MAX_ANIMATION_PIXELS:,} pixels")
            shown = np.linspace(0, count - 1, min(count, MAX_FRAMES), dtype=int).tolist()
            sizes = [_upright_size(image, data)] * len(shown)
        else:
            check_pages(count)
            shown = list(range(count))
            sizes = [_upright_size(page, data) for page in _frames(image, shown)]

    def pictures() -> Iterator[Image.Image]:
        with _open(io.BytesIO(data)) as image:
            for frame in _frames(image, shown):
                frame.load()  # first, so that damage to its pixels is never taken for odd metadata
                turn = _TURNS.get(_orientation(frame, data))
                yield _as_rgb(frame) if turn is None else _as_rgb(frame).transpose(turn)

    return Reel(sizes, pictures, is_video)


def _open(file: io.BytesIO) -> Image.Image:
    try:
        return Image.open(file, formats=FORMATS)
    except Image.DecompressionBombError as error:
        raise MediaError(f"has more than the limit of {MAX_PIXELS:,} pixels") from error


def _frames(image: Image.Image, indexes: list[int]) -> Iterator[Image.Image]:
    for index in indexes:
        image.seek(index)
        checked_size(*image.size)
        yield image


def _orientation(image: Image.Image, data: bytes) -> int:
    """Not by `exif_transpose`, which writes every tag anew and fails on the odd ones that cameras leave."""
    # Pillow turns a TIFF itself, and would decode a whole PNG to look for an orientation after its pixels.
    if image.format == "TIFF" or (image.format == "PNG" and not any(tag in data for tag in _PNG_METADATA)):
        return 1
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, TypeError, struct.error):  # viewers pass over metadata that they cannot read
        return 1


def _upright_size(image: Image.Image, data: bytes) -> Size:
    return Size(image.height, image.width) if _orientation(image, data) in _SIDEWAYS else Size(*image.size)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _as_8_bit(image)
    if image.has_transparency_data:
        coloured = image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(coloured, mask=coloured)
        return image
    return image.convert("RGB")  # a copy, which outlives the file and its next frame


def _as_8_bit(image: Image.Image) -> Image.Image:
    """Pillow would clip deep greys at 255. Those of 32 bits have no agreed range, so theirs is stretched."""
    values = np.asarray(image)
    if image.mode.startswith("I;16"):
        grey = (values >> 8).astype(np.uint8)
        if image.format == "TIFF" and image.getexif().get(ExifTags.Base.PhotometricInterpretation) == 0:
            grey = ~grey  # zero is white, which Pillow heeds only up to 8 bits
        grey[values == image.info.get("transparency", -1)] = 255
        return Image.fromarray(grey)
    finite = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
    return Image.fromarray(np.rint((finite - finite.min()) * (255 / (np.ptp(finite) or 1))).astype(np.uint8))
