"""Decodes image files as a viewer shows them: upright, in 8-bit RGB, and on white where they are transparent."""

import io
import math
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import closing, suppress

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from minicpm_runtime.worker.vision.layout import MediaError, Size
from minicpm_runtime.worker.vision.media_file import (
    MAX_FRAMES,
    MAX_PIXELS,
    MediaFile,
    check_pages,
    checked_size,
    optional_decoder,
    reduction_factor,
)

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # Pillow reads more, some through other programs
_HEIF_SIGNATURE = re.compile(rb"....ftyp(he[iv][cxms]|m[is]f1)", re.DOTALL)
_BAND_PIXELS = 1 << 20  # converted to RGB at a time
MAX_ANIMATION_PIXELS = 4_000_000_000  # over all frames: each is drawn on the one before, so none can be skipped
_PAGED = ("TIFF", "HEIF")
_ANIMATED = ("GIF", "WEBP", "PNG", "AVIF")  # the further pictures of a JPEG are previews, depth or gain maps
_UPRIGHT = 1
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)
_PNG_METADATA = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")

PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 16 << 20)  # editors leave megabytes of history


class _EofTrackingFile(io.BytesIO):
    hit_eof = False

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        self.hit_eof |= bool(size) and not data
        return data


def open_image(data: bytes) -> MediaFile | None:
    """Opens an image file, or returns None if the bytes are not one."""
    try:
        image = _open(file := _EofTrackingFile(data))
    except UnidentifiedImageError:
        return None
    with closing(image):
        checked_size(*image.size)
        count = getattr(image, "n_frames", 1) if image.format in _PAGED + _ANIMATED else 1
        if image.format == "GIF" and file.hit_eof:  # the file ended before its trailer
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

    def pictures(max_slices: int) -> Iterator[Image.Image]:
        with closing(_open(io.BytesIO(data))) as image:
            for index in shown:
                image.seek(index)
                yield _decode(image, data, max_slices)

    return MediaFile(sizes, pictures, is_video)


def _open(file: io.BytesIO) -> Image.Image:
    try:
        if not _HEIF_SIGNATURE.match(file.getvalue()):
            return Image.open(file, formats=FORMATS)
        with suppress(UnidentifiedImageError):  # some AVIF files have HEIF's signature
            return Image.open(file, formats=["AVIF"])
        with optional_decoder("pi-heif", "a HEIC image"):
            import pi_heif
        pi_heif.register_heif_opener()
        return Image.open(file, formats=["HEIF"])
    except Image.DecompressionBombError as error:
        raise MediaError(f"has more than the limit of {MAX_PIXELS:,} pixels") from error


def _frames(image: Image.Image, indexes: list[int]) -> Iterator[Image.Image]:
    for index in indexes:
        image.seek(index)
        checked_size(*image.size)
        yield image


def _orientation(image: Image.Image, data: bytes) -> int:
    """Returns the EXIF orientation. `exif_transpose` is avoided, since it fails on the odd tags that cameras leave."""
    # Pillow turns a TIFF itself, and would decode a whole PNG to look for an orientation after its pixels.
    if image.format == "TIFF" or (image.format == "PNG" and not any(tag in data for tag in _PNG_METADATA)):
        return _UPRIGHT
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, _UPRIGHT))
    except (SyntaxError, ValueError, TypeError, struct.error):  # viewers pass over metadata that they cannot read
        return _UPRIGHT


def _upright_size(image: Image.Image, data: bytes) -> Size:
    return Size(image.height, image.width) if _orientation(image, data) in _SIDEWAYS_ORIENTATIONS else Size(*image.size)


def _decode(image: Image.Image, data: bytes, max_slices: int) -> Image.Image:
    """Decodes the current frame to an upright RGB copy, which is reduced if it is far larger than its slices."""
    if (factor := reduction_factor(*image.size, max_slices)) > 1:
        drafted_from = image.width
        image.draft(None, (image.width // factor, image.height // factor))  # JPEG decodes at 1/2, 1/4 or 1/8
        factor = max(1, factor * image.width // drafted_from)
    image.load()  # before reading EXIF, whose handler would swallow an error in the pixels
    to_8_bit = _grey_scaler(image) if image.mode.startswith(("I", "F")) else None
    width, height = image.size
    picture = Image.new("RGB", (math.ceil(width / factor), math.ceil(height / factor)), None)
    for box in _bands(image, factor):
        band = to_8_bit(image.crop(box)) if to_8_bit else image.crop(box)
        picture.paste(_on_white(band).reduce(factor), (0, box[1] // factor))
    transpose = _EXIF_TRANSPOSES.get(_orientation(image, data))
    return picture if transpose is None else picture.transpose(transpose)


def _bands(image: Image.Image, row_multiple: int = 1) -> list[tuple[int, int, int, int]]:
    """Returns the boxes of horizontal bands that cover an image."""
    rows = row_multiple * math.ceil(_BAND_PIXELS / (image.width * row_multiple))
    return [(0, top, image.width, min(top + rows, image.height)) for top in range(0, image.height, rows)]


def _on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image.convert("RGB")
    coloured = image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(coloured, mask=coloured)
    return white


def _grey_scaler(image: Image.Image) -> Callable[[Image.Image], Image.Image]:
    """Returns a function that scales a band of this 16-bit or 32-bit grey image to 8 bits, where Pillow would clip."""
    if image.mode.startswith("I;16"):
        # A TIFF may say that zero is white, which Pillow heeds only up to 8 bits.
        inverted = image.format == "TIFF" and image.getexif().get(ExifTags.Base.PhotometricInterpretation) == 0

        def shift(band: Image.Image) -> Image.Image:
            values = np.asarray(band)
            grey = ((~values if inverted else values) >> 8).astype(np.uint8)
            grey[values == image.info.get("transparency", -1)] = 255
            return Image.fromarray(grey)

        return shift

    def finite(band: Image.Image) -> NDArray[np.float32]:
        return np.nan_to_num(np.asarray(band, np.float32), posinf=0, neginf=0)

    # 32-bit greys have no agreed range, so the image's own is stretched.
    extremes = [(values.min(), values.max()) for values in map(finite, map(image.crop, _bands(image)))]
    low, scale = np.min(extremes), 255 / (np.ptp(extremes) or 1)
    return lambda band: Image.fromarray(np.rint((finite(band) - low) * scale).astype(np.uint8))
