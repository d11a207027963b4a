from dataclasses import replace

import pytest
from msgspec import structs

from minicpm_runtime.core.errors import DeviceError
from minicpm_runtime.worker.gpu.adapters import choose_adapter, pick
from minicpm_runtime.worker.gpu.device import Limits
from minicpm_runtime.worker.gpu.webgpu import cffi_types


def adapter(name, kind, backend):
    return {"device": name, "adapter_type": kind, "backend_type": backend}


LAPTOP = [
    adapter("llvmpipe", "CPU", "Vulkan"),
    adapter("Intel Iris", "IntegratedGPU", "Vulkan"),
    adapter("GeForce 4060", "DiscreteGPU", "D3D12"),
    adapter("GeForce 4060", "DiscreteGPU", "Vulkan"),
]


@pytest.mark.parametrize(("wanted", "index"), [(None, 3), ("intel", 1), ("0", 0), ("d3d12", 2), ("4060", 3)])
def test_the_best_adapter_is_chosen_among_those_named(wanted, index):
    assert pick(LAPTOP, wanted) == index


def test_a_mac_uses_metal():
    assert pick([adapter("Apple M4", "IntegratedGPU", backend) for backend in ("Vulkan", "Metal")], None) == 1


def test_metal_gets_no_more_threads_than_any_kernel_can_have():
    found = choose_adapter()
    assert Limits.of(replace(found, info=structs.replace(found.info, backend="Metal"))).workgroup_threads == 256


def test_no_adapter_says_what_to_install():
    with pytest.raises(DeviceError, match="driver"):
        pick([], None)


def test_an_unknown_name_lists_the_adapters():
    with pytest.raises(DeviceError, match=r"1: Intel Iris \(Vulkan\)"):
        pick(LAPTOP, "radeon")


@pytest.mark.parametrize("declaration", ["WGPULimits *", "WGPUAdapter[]", "WGPUBufferMapCallback", "uint8_t *"])
def test_types_looked_up_equal_those_that_cffi_parses(declaration):
    assert cffi_types.parse_quickly(declaration) == cffi_types.parse_slowly(declaration)
