import pytest

from minicpm_runtime.core.engine_options import EngineOptions
from minicpm_runtime.worker.gpu.device import Limits, shared_device
from minicpm_runtime.worker.gpu.hardware import Hardware
from minicpm_runtime.worker.gpu.memory import Memory
from support.standins import tiny_model


@pytest.fixture
def memory():
    """On a device with WebGPU's default limits."""
    memory = Memory(shared_device(Hardware.detect(EngineOptions()).adapter, Limits(), True))
    yield memory
    memory.close()


@pytest.fixture
def roomy_memory():
    """On a device with the adapter's own limits and no bounds checks, as the daemon has."""
    hardware = Hardware.detect(EngineOptions())
    memory = Memory(shared_device(hardware.adapter, hardware.limits, False))
    yield memory
    memory.close()


@pytest.fixture
def mma_memory(matrix_adapter):
    """On a Dawn device with matrix cores."""
    memory = Memory(shared_device(matrix_adapter, Limits.of(matrix_adapter), True))
    yield memory
    memory.close()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("tiny") / "model.gguf", "Q4_K_M")
