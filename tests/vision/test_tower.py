"""The tower's embeddings beside transformers', from the same picture and the same weights."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from minicpm_runtime.core.engine_options import EngineOptions
from minicpm_runtime.core.errors import ModelFileError
from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.formats.projector import PUBLISHED, ProjectorConfig, is_matrix
from minicpm_runtime.worker.gpu.device import Limits, shared_device
from minicpm_runtime.worker.gpu.hardware import Hardware
from minicpm_runtime.worker.gpu.memory import Memory
from minicpm_runtime.worker.gpu.tuning import SoftwareTuning, Tuning
from minicpm_runtime.worker.gpu.vision_tower import VisionTower
from minicpm_runtime.worker.vision.layout import Detail, Layout, Size
from minicpm_runtime.worker.vision.patches import to_patches
from standin.projector import write_random_projector, write_standin_projector
from support.sight import TINY_PROJECTOR, picture, reference_embeddings, reference_vision


@contextmanager
def loaded(path, tuning, limits=None):
    memory = Memory(shared_device(Hardware.detect(EngineOptions()).adapter, limits or Limits(), True))
    yield VisionTower(memory, tuning, GgufFile.open(path), lambda _: None), reference_vision(path)
    memory.close()


def assert_matches(towers, size, max_slices=9, patches_per_token=16, tolerance=3e-4):
    tower, reference = towers
    image = picture(*size)
    with ThreadPoolExecutor(1) as helper:
        views = to_patches(image, Layout.of(Size(*size), Detail(max_slices, patches_per_token)), helper)
    encoding = tower.encode(views, patches_per_token)
    with pytest.raises(StopIteration) as end:
        while True:
            next(encoding)
    expected = reference_embeddings(reference, image, max_slices, f"{patches_per_token}x")
    assert expected.std() > 0.3
    np.testing.assert_allclose(np.concatenate(end.value.value), expected, atol=tolerance, rtol=0)


@pytest.fixture(scope="module", params=[Tuning, pytest.param(SoftwareTuning, marks=pytest.mark.slow)])
def tiny(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("tower") / "mmproj.gguf"
    write_random_projector(path, TINY_PROJECTOR)
    with loaded(path, request.param()) as towers:
        yield towers


@pytest.mark.parametrize("size", [(1000, 100), (449, 600)], ids=["wide", "tall and sliced"])
def test_embeddings_match_transformers(tiny, size):
    assert_matches(tiny, size)


def test_4x_skips_the_window_merger(tiny):
    assert_matches(tiny, (300, 200), patches_per_token=4)


@pytest.mark.slow
@pytest.mark.parametrize("size", [(1, 1), (448, 448), (1920, 1080), (6000, 20), (20, 6000)])
def test_more_shapes_match_transformers(tiny, size):
    assert_matches(tiny, size)


@pytest.mark.slow
@pytest.mark.parametrize("patches_per_token", [16, 4])
def test_the_published_widths_match_transformers(tmp_path, patches_per_token):
    """On a GPU the whole tower runs; on a CPU, two of its blocks."""
    adapter = Hardware.detect(EngineOptions()).adapter
    software = adapter.info.software
    write_standin_projector(tmp_path / "mmproj.gguf", layers=2 if software else None)
    limits = Limits() if software else Limits.of(adapter)
    tolerance = 2e-2 if limits.matrix_cores else 3e-4  # matrix cores take f16 operands
    with loaded(tmp_path / "mmproj.gguf", Tuning(), limits) as towers:
        assert_matches(towers, (300, 200) if software else (448, 448), 9, patches_per_token, tolerance)


def test_the_full_layout_adds_up_to_the_published_file():
    shapes = PUBLISHED.tensor_shapes()
    sizes = [np.prod(shape) * (2 if is_matrix(name, shape) else 4) for name, shape in shapes.items()]
    assert len(shapes) == 459
    assert sum(np.prod(shape) for shape in shapes.values()) == 548_266_416
    assert 26_624 + sum(-(-size // 32) * 32 for size in sizes) == 1_108_746_944


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"clip.projector_type": "merger"}, "clip.projector_type is 'merger'"),
        ({"clip.vision.projector.scale_factor": 2}, "scale_factor is 2"),
        ({"clip.vision.wa_layer_indexes": [2]}, "not one of its blocks"),
        ({"clip.vision.block_count": 3}, "v.blk.2.ln1.weight is missing"),
        ({"clip.vision.block_count": 1}, "unknown tensor"),
        ({"clip.vision.feed_forward_length": 48}, "has the shape"),
        ({"clip.vision.attention.head_count": 0}, "not a positive whole number"),
    ],
)
def test_a_projector_of_another_kind_is_refused_by_name(tmp_path, change, reason):
    write_random_projector(tmp_path / "mmproj.gguf", TINY_PROJECTOR)
    file = GgufFile.open(tmp_path / "mmproj.gguf")
    with pytest.raises(ModelFileError, match=reason):
        ProjectorConfig.from_gguf(replace(file, metadata=file.metadata | change))
