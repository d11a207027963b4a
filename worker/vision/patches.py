"""A picture's views as the bytes that the vision tower reads."""

from concurrent.futures import Executor

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from minicpm_runtime.worker.files.projector import PATCH, POSITION_SIDE
from minicpm_runtime.worker.vision.layout import PATCH_RECORD, Layout, Size

Patches = NDArray[np.void]


def cut(picture: Image.Image, layout: Layout, helper: Executor) -> list[Patches]:
    """The overview, and then the slices row by row. Pillow resizes without the GIL, so `helper` takes a share."""
    overview = helper.submit(_resized, picture, layout.overview)
    slices = []
    if layout.rows:
        whole = _resized(picture, Size(layout.slice.width * layout.columns, layout.slice.height * layout.rows))
        slices = [piece for band in np.vsplit(whole, layout.rows) for piece in np.hsplit(band, layout.columns)]
    return [_patches(view, layout.patches_per_token) for view in (overview.result(), *slices)]


def _resized(picture: Image.Image, size: Size) -> NDArray[np.uint8]:
    return np.asarray(picture.resize(size, Image.Resampling.BICUBIC))


def _patches(view: NDArray[np.uint8], patches_per_token: int) -> Patches:
    rows, columns = view.shape[0] // PATCH, view.shape[1] // PATCH
    row, column = np.divmod(_merging_order(rows, columns, patches_per_token), columns)
    patches = np.empty(rows * columns, PATCH_RECORD)
    patches["pixels"] = view.reshape(rows, PATCH, columns, 3 * PATCH)[row, :, column]
    patches["position"] = POSITION_SIDE * row // rows * POSITION_SIDE + POSITION_SIDE * column // columns
    return patches


def _merging_order(rows: int, columns: int, patches_per_token: int) -> NDArray[np.intp]:
    """Attention is blind to order, so patches go in one where each merger joins four neighbours in memory."""
    windows = 2 if patches_per_token == 16 else 1  # along a token's side
    grid = np.arange(rows * columns).reshape(-1, windows, 2, columns // (2 * windows), windows, 2)
    return grid.transpose(0, 3, 1, 4, 2, 5).ravel()
