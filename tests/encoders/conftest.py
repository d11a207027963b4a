from dataclasses import replace

import pytest

from minicpm_runtime.core.engine_options import EngineOptions
from minicpm_runtime.worker.gpu.adapters import choose_adapter
from minicpm_runtime.worker.gpu.hardware import Hardware
from minicpm_runtime.worker.gpu.tuning import SoftwareTuning, Tuning

TUNINGS = {"software": SoftwareTuning(), "f32": Tuning(int8_dots=False), "int8": Tuning()}


class OnlyExpertsOnCores(SoftwareTuning):
    """A software driver takes minutes to compile the large tiles of the other linear layers."""

    experts = Tuning.experts


@pytest.fixture(params=[*TUNINGS, pytest.param("matrix cores", marks=pytest.mark.slow)])
def kernels(request):
    """The name of a family of linear kernels, and hardware that uses it."""
    if request.param in TUNINGS:
        return request.param, replace(Hardware.of(choose_adapter(None)), tuning=TUNINGS[request.param])
    tuning = OnlyExpertsOnCores() if request.getfixturevalue("matrix_adapter").info.software else Tuning()
    return request.param, replace(Hardware.detect(EngineOptions()), tuning=tuning)
