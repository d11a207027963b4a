"""Image files, as a viewer would show them: upright, in 8-bit RGB, and on white where they are transparent."""

import io
from collections.abc import Iterator

import numpy as np
import pi_heif
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from minicpm_runtime.worker.vision.layout import MediaError, Size
from minicpm_runtime.worker.vision.reel import MAX_FRAMES, MAX_PIXELS, Reel, check_pages, checked_size

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "HEIF")  # Pillow reads more, some through other programs
MAX_ANIMATION_PIXELS = 4_000_000_000  # over all frames: each is drawn on the one before, so none can be skipped
_PAGED = ("TIFF", "HEIF")
_ANIMATED = ("GIF", "WEBP", "PNG")  # the further pictures of a JPEG are previews, depth or gain maps
_SIDEWAYS = (5, 6, 7, 8)
_PNG_METADATA = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")

pi_heif.register_heif_opener()


def read_image(data: bytes) -> Reel | None:
    """None if this is no image."""
    try:
        image = _open(data)
    except UnidentifiedImageError:
        return None
    with image:
        checked_size(*image.size)
        count = getattr(image, "n_frames", 1) if image.format in _PAGED + _ANIMATED else 1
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
        with _open(data) as image:
            for frame in _frames(image, shown):
                yield _as_rgb(ImageOps.exif_transpose(frame))

    return Reel(sizes, pictures, is_video)


def _open(data: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(data), formats=FORMATS)
    except Image.DecompressionBombError as error:
        raise MediaError(f"has more than the limit of {MAX_PIXELS:,} pixels") from error


def _frames(image: Image.Image, indexes: list[int]) -> Iterator[Image.Image]:
    for index in indexes:
        image.seek(index)
        checked_size(*image.size)
        yield image


def _upright_size(image: Image.Image, data: bytes) -> Size:
    # Pillow turns a TIFF itself, and would decode a whole PNG to look for an orientation after its pixels.
    if image.format == "TIFF" or (image.format == "PNG" and not any(tag in data for tag in _PNG_METADATA)):
        return Size(*image.size)
    sideways = image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS
    return Size(image.height, image.width) if sideways else Size(*image.size)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _as_8_bit(image)
    if image.has_transparency_data:
        coloured = image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(coloured, mask=coloured)
    return image if image.mode == "RGB" else image.convert("RGB")


def _as_8_bit(image: Image.Image) -> Image.Image:
    """Pillow would clip deep greys at 255. Those of 32 bits have no agreed range, so theirs is stretched."""
    values = np.asarray(image)
    if image.mode.startswith("I;16"):
        grey = (values >> 8).astype(np.uint8)
        grey[values == image.info.get("transparency", -1)] = 255
        return Image.fromarray(grey)
    finite = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
    return Image.fromarray(np.rint((finite - finite.min()) * (255 / (np.ptp(finite) or 1))).astype(np.uint8))
