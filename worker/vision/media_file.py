"""What every decoder returns, and the limits that they all enforce."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from PIL import Image

from minicpm_runtime.worker.vision.layout import SIDE_MULTIPLE, VIEW_SIDE, MediaError, Size

MAX_PIXELS = 80_000_000
MAX_FULL_SIZE_PIXELS = 16 << 20  # up to here, a picture is resized exactly as the reference processor does it
_REDUCING_GAP = 1.5  # a larger one is shrunk to no less than this many times the side that its slices need
MAX_PAGES = 100
MAX_FRAMES = 128  # sampled from one video


@dataclass(frozen=True)
class MediaFile:
    """An opened image, document or video.

    Sizes come from headers, so that a request can be counted and refused before any picture takes memory.
    """

    sizes: list[Size]  # as shown, after any rotation
    pictures: Callable[[int], Iterator[Image.Image]]  # takes max_slices, and decodes each to RGB
    is_video: bool = False


def checked_size(width: int, height: int) -> Size:
    if width * height > MAX_PIXELS:
        raise MediaError(f"holds a picture of {width} x {height} pixels, and the limit is {MAX_PIXELS:,} pixels")
    return Size(width, height)


def reduction_factor(width: int, height: int, max_slices: int) -> int:
    """Returns the whole factor by which a decoder shrinks a large picture, so that it is never copied at full size."""
    if width * height <= MAX_FULL_SIZE_PIXELS:
        return 1
    surplus = math.sqrt(width * height / max_slices) / VIEW_SIDE
    return max(1, min(int(surplus / _REDUCING_GAP), min(width, height) // SIDE_MULTIPLE))


@contextmanager
def optional_decoder(package: str, kind: str) -> Iterator[None]:
    """Wraps the import of a decoder from the `media` extra, and says how to install it if it is missing."""
    try:
        yield
    except ImportError as error:
        raise MediaError(
            f"is {kind}, and its decoder ({package}) is not installed. Add the extra minicpm-runtime[media]: "
            'in the checkout, run `scripts/setup media` or `pip install ".[media]"`'
        ) from error


def check_pages(count: int) -> None:
    if not 1 <= count <= MAX_PAGES:
        raise MediaError(f"has {count:,} pages, and must have from 1 to {MAX_PAGES}. Send it in parts")
