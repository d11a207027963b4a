"""What a decoder finds in a file, and the limits that every decoder keeps."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from PIL import Image

from minicpm_runtime.worker.vision.layout import MediaError, Size

MAX_PIXELS = 80_000_000
MAX_PAGES = 100
MAX_FRAMES = 128  # that the model is shown of one video


@dataclass(frozen=True)
class Reel:
    """Sizes come from headers, so that a request can be counted and refused before any picture takes memory."""

    sizes: list[Size]  # as shown, after any rotation
    pictures: Callable[[], Iterator[Image.Image]]  # in RGB, one for each size
    is_video: bool = False


def checked_size(width: int, height: int) -> Size:
    if width * height > MAX_PIXELS:
        raise MediaError(f"holds a picture of {width} x {height} pixels, and the limit is {MAX_PIXELS:,} pixels")
    return Size(width, height)


def check_pages(count: int) -> None:
    if not 1 <= count <= MAX_PAGES:
        raise MediaError(f"has {count:,} pages, and must have from 1 to {MAX_PAGES}. Send it in parts")
