"""Computes how an image is split into views, and how many tokens each view takes. It touches no pixels."""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple, Self

from minicpm_runtime.formats.projector import MAX_VIEW_PATCHES, PATCH

VIEW_SIDE = 448  # pixels; a view is the overview of an image or one slice of it
SIDE_MULTIPLE = 4 * PATCH  # of a view's sides, at 16x and 4x alike, as in transformers 5.7
MAX_SLICES = 36
MAX_ASPECT = 1000
DEFAULT_SLICES = 9
_DETAIL = re.compile(r"([1-9][0-9]?)(?:@(4|16)x)?")
_NAMED_DETAILS = {"low": "1", "medium": "9", "high": "36", "original": "36@4x"}


class MediaError(Exception):
    """A fault in an attachment. The message continues a sentence that begins with the attachment's name."""


class Size(NamedTuple):
    width: int
    height: int

    @property
    def patches(self) -> int:
        return self.width * self.height // PATCH**2


@dataclass(frozen=True, slots=True)
class Detail:
    """A parsed `detail` setting: the most slices, and how many patches merge into one token."""

    max_slices: int
    patches_per_token: int = 16

    @classmethod
    def parse(cls, detail: str | None, is_video: bool) -> Self:
        if detail is None or detail == "auto":
            return cls(1 if is_video else DEFAULT_SLICES)
        found = _DETAIL.fullmatch(_NAMED_DETAILS.get(detail, detail))
        if not found or int(found[1]) > MAX_SLICES:
            raise MediaError(
                f"has the detail {detail!r:.40}. Use auto, {', '.join(_NAMED_DETAILS)}, "
                f"or a slice count up to {MAX_SLICES}, such as '9' or '9@4x'"
            )
        return cls(int(found[1]), int(found[2] or 16))


@dataclass(frozen=True, slots=True)
class Layout:
    """An image's views: an overview, and then `rows` by `columns` slices if it is large enough for any."""

    overview: Size
    slice: Size
    rows: int
    columns: int
    patches_per_token: int

    @classmethod
    def of(cls, size: Size, detail: Detail) -> Self:
        width, height = size
        if min(size) < 1:
            raise MediaError("has no pixels")
        overview = slice_size = _fit(width, height)
        rows, columns = _grid(size, detail.max_slices)
        if rows:
            slice_size = _fit(_round_to_multiple(width, columns) / columns, _round_to_multiple(height, rows) / rows)
        if max(overview.patches, slice_size.patches) > MAX_VIEW_PATCHES or max(size) > MAX_ASPECT * min(size):
            raise MediaError(
                f"is {width} x {height} pixels, and one side may be at most {MAX_ASPECT:,} times the other"
            )
        return cls(overview, slice_size, rows, columns, detail.patches_per_token)

    @property
    def view_tokens(self) -> list[int]:
        views = [self.overview] + [self.slice] * (self.rows * self.columns)
        return [view.patches // self.patches_per_token for view in views]


def _round_to_multiple(length: int, multiple: int) -> int:
    return max(round(length / multiple) * multiple, multiple)


def _fit(width: float, height: float) -> Size:
    """Returns a size with this aspect ratio and about the area of a square view."""
    aspect = width / height
    fitted_height = int(VIEW_SIDE / math.sqrt(aspect))
    return Size(
        _round_to_multiple(int(fitted_height * aspect), SIDE_MULTIPLE), _round_to_multiple(fitted_height, SIDE_MULTIPLE)
    )


def _grid(size: Size, max_slices: int) -> tuple[int, int]:
    """Returns the rows and columns of slices that are nearest to the image's shape. A tie goes to more rows."""
    wanted = min(math.ceil(size.width * size.height / VIEW_SIDE**2), max_slices)
    if wanted <= 1:
        return 0, 0
    counts = [count for count in (wanted - 1, wanted, wanted + 1) if 1 < count <= max_slices]
    grids = [(rows, count // rows) for count in counts for rows in range(1, count + 1) if count % rows == 0]
    shape = math.log(size.width / size.height)
    return min(grids, key=lambda grid: (abs(shape - math.log(grid[1] / grid[0])), -grid[0]))
