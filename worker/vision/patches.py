"""Resizes a picture to its views, and splits each into the patches that the vision tower reads."""

import math
from concurrent.futures import Executor

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from minicpm_runtime.formats.projector import PATCH, PATCH_RECORD, POSITION_SIDE, Patches
from minicpm_runtime.worker.vision.layout import VIEW_SIDE, Layout, Size

RESIZE_THREADS = 6
_MAX_STRIP = 256  # rows or columns; each thread holds a copy of its strip
_FILTER = Image.Resampling.BICUBIC


def to_patches(picture: Image.Image, layout: Layout, pool: Executor) -> list[Patches]:
    """Returns the patches of each view: the overview, and then the slices row by row."""
    views = [_resized(picture, layout.overview, pool)]
    if layout.rows:
        size = Size(layout.slice.width * layout.columns, layout.slice.height * layout.rows)
        bands = np.vsplit(_resized(picture, size, pool), layout.rows)
        views += [piece for band in bands for piece in np.hsplit(band, layout.columns)]
    return [_patches(view, layout.patches_per_token) for view in views]


def _resized(picture: Image.Image, size: Size, pool: Executor) -> NDArray[np.uint8]:
    """Resizes on several threads, with the same result as Pillow: one pass across and one down, each in strips."""
    width, height = picture.size
    may_go_down_first = height - size.height > max(0, 2 * (width - size.width))  # newer Pillow may then swap the passes
    if may_go_down_first or height > 100 * width or width * height <= VIEW_SIDE**2:
        return np.asarray(picture.resize(size, _FILTER))
    across = Image.new("RGB", (size.width, height), None)
    resized = np.empty((size.height, size.width, 3), np.uint8)

    def resize_rows(top: int, bottom: int) -> None:
        across.paste(picture.crop((0, top, width, bottom)).resize((size.width, bottom - top), _FILTER), (0, top))

    def resize_columns(left: int, right: int) -> None:
        strip = across.crop((left, 0, right, height)).resize((right - left, size.height), _FILTER)
        resized[:, left:right] = np.asarray(strip)

    for resize_strip, length in (resize_rows, height), (resize_columns, size.width):
        edges = [*range(0, length, min(math.ceil(length / RESIZE_THREADS), _MAX_STRIP)), length]
        list(pool.map(resize_strip, edges, edges[1:]))
    return resized


def _patches(view: NDArray[np.uint8], patches_per_token: int) -> Patches:
    rows, columns = view.shape[0] // PATCH, view.shape[1] // PATCH
    row, column = np.divmod(_merging_order(rows, columns, patches_per_token), columns)
    patches = np.empty(rows * columns, PATCH_RECORD)
    patches["pixels"] = view.reshape(rows, PATCH, columns, 3 * PATCH)[row, :, column]
    patches["position"] = POSITION_SIDE * row // rows * POSITION_SIDE + POSITION_SIDE * column // columns
    return patches


def _merging_order(rows: int, columns: int, patches_per_token: int) -> NDArray[np.intp]:
    """Orders patches so that the four that each merger joins are adjacent in memory. Attention ignores order."""
    windows = 2 if patches_per_token == 16 else 1  # along a token's side
    grid = np.arange(rows * columns).reshape(-1, windows, 2, columns // (2 * windows), windows, 2)
    return grid.transpose(0, 3, 1, 4, 2, 5).ravel()
