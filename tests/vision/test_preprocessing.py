"""Slices, token counts and pixels, beside published figures and transformers' processor."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from minicpm_runtime.worker.vision.layout import Detail, Layout, MediaError, Size
from minicpm_runtime.worker.vision.patches import _resized, to_patches
from support.sight import picture, reference_processor


@pytest.mark.parametrize(
    ("size", "max_slices", "grid", "overview", "piece", "tokens"),
    [
        ((1, 1), 9, (0, 0), (448, 448), None, 64),
        ((224, 224), 9, (0, 0), (448, 448), None, 64),
        ((448, 448), 9, (0, 0), (448, 448), None, 64),
        ((300, 200), 9, (0, 0), (560, 392), None, 70),
        ((1000, 100), 9, (0, 0), (1400, 168), None, 75),
        ((4000, 30), 9, (0, 0), (5040, 56), None, 90),
        ((449, 449), 9, (2, 1), (448, 448), (616, 336), 196),
        ((600, 600), 9, (2, 1), (448, 448), (616, 336), 196),
        ((640, 480), 9, (1, 2), (504, 392), (392, 560), 203),
        ((1084, 820), 9, (2, 3), (504, 392), (392, 504), 441),
        ((1280, 720), 9, (2, 3), (616, 336), (504, 392), 444),
        ((1280, 720), 1, (0, 0), (616, 336), None, 66),
        ((1444, 1116), 9, (3, 3), (504, 392), (504, 392), 630),
        ((1920, 1080), 9, (2, 4), (616, 336), (448, 448), 578),
        ((2480, 3508), 9, (4, 2), (392, 560), (504, 392), 574),
        ((2480, 3508), 36, (7, 5), (392, 560), (448, 448), 2310),
    ],
)
def test_known_layouts(size, max_slices, grid, overview, piece, tokens):
    layout = Layout.of(Size(*size), Detail(max_slices))
    assert (layout.rows, layout.columns) == grid
    assert (layout.overview, layout.slice if layout.rows else None) == (overview, piece)
    assert sum(layout.view_tokens) == tokens


def test_4x_keeps_the_views_of_16x():
    assert Layout.of(Size(300, 200), Detail.parse("9@4x", False)).view_tokens == [280]


def test_any_size_is_laid_out_as_the_reference_does():
    reference, random = reference_processor(), np.random.default_rng(0)
    for _ in range(1000):
        width, height = np.exp(random.uniform(2.2, 9, 2)).astype(int).tolist()
        max_slices = int(random.integers(1, 37))
        layout = Layout.of(Size(width, height), Detail(max_slices))
        grid = reference.get_sliced_grid((height, width), max_slices, 448)
        assert [layout.rows, layout.columns] == (grid or [0, 0])
        assert layout.overview[::-1] == reference.find_best_resize((height, width), 448, 14, "16x", True)
        if grid:
            whole = reference.get_refine_size((height, width), grid, 448, 14, "16x", True)
            assert (layout.slice.height * layout.rows, layout.slice.width * layout.columns) == whole


@pytest.mark.parametrize("size", [(1100, 800), (800, 1100), (1, 1), (6000, 20)])
def test_every_pixel_equals_the_references(size):
    image = picture(*size)
    with ThreadPoolExecutor() as helper:
        views = to_patches(image, Layout.of(Size(*size), Detail(9)), helper)
    expected = reference_processor()([image], return_tensors="np")
    patches = np.rint((expected["pixel_values"][0] + 1) * 127.5).astype(np.uint8).reshape(3, 14, -1, 14)
    counts = np.prod(expected["target_sizes"], axis=1)
    assert [len(view) for view in views] == counts.tolist()
    for view, theirs in zip(views, np.split(patches.transpose(2, 1, 3, 0), counts.cumsum()), strict=False):
        assert sorted(map(np.ndarray.tobytes, view["pixels"])) == sorted(map(np.ndarray.tobytes, theirs))


def test_resizing_in_strips_gives_pillows_own_bytes():
    random = np.random.default_rng(0)
    with ThreadPoolExecutor() as helpers:
        for _ in range(40):
            width, height, *size = random.integers(400, 700, 4).tolist()
            image = Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8))
            assert np.array_equal(_resized(image, Size(*size), helpers), image.resize(size, Image.Resampling.BICUBIC))


@pytest.mark.parametrize("size", [(50_000, 1), (1, 50_000), (300_000, 1), (2000, 1)])
def test_a_sliver_is_refused(size):
    with pytest.raises(MediaError, match="times the other"):
        Layout.of(Size(*size), Detail(9))


def test_detail_sets_the_slice_count():
    found = [Detail.parse(detail, False) for detail in (None, "auto", "low", "high", "original", "4")]
    assert found == [Detail(9), Detail(9), Detail(1), Detail(36), Detail(36, 4), Detail(4)]
    assert Detail.parse(None, True) == Detail(1)
    for detail in ("37", "0", "sharp", "9@2x"):
        with pytest.raises(MediaError, match="has the detail"):
            Detail.parse(detail, False)
