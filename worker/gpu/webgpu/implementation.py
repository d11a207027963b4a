"""The interface to a WebGPU implementation, and the calls that are the same in both.

wgpu and Dawn have one Python API, and one C API under it. Steps are encoded through the C API, because the Python one
takes longer than the GPU takes to run them.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import wgpu

from minicpm_runtime.core.engine_options import WebGpuName

Handle = Any  # an object of the C API
Command = tuple[Handle, Handle, int, int, int]  # one dispatch: pipeline, bind group and workgroup counts
Poll = Callable[[bool], None]  # runs the callbacks of finished work; given true, it first waits for that work


class MatrixCores(NamedTuple):
    """The subgroup matrices that an adapter multiplies in hardware, with f16 inputs and f32 sums."""

    fragment: int  # the side of a square matrix
    subgroup_size: int
    must_pin_subgroup_size: bool = False  # whether the driver would otherwise choose one for each kernel

    def parameters(self) -> dict[str, object]:
        """Returns the template parameters of wgsl/mma_common.wgsl."""
        pinned = self.must_pin_subgroup_size
        return {"FRAGMENT": self.fragment, "SUBGROUP_SIZE": self.subgroup_size, "pin_subgroup_size": pinned}


def handle(resource: wgpu.GPUObjectBase) -> Handle:
    return resource._internal


class Implementation(ABC):
    """One library that implements WebGPU."""

    name: WebGpuName
    error: type[Exception]  # the base of the errors that it raises
    frees_unsubmitted = True  # whether a command buffer that never ran can be released without a leak
    records_at_submit = False  # whether it records the driver's commands in `submit`, rather than in `finish`
    ffi: Any
    lib: Any  # the C API
    checked_lib: Any  # the same functions, raising an error where the device reports one

    def __init__(self) -> None:
        # Mesa's layer for sorting devices looks for a display, and complains where there is none.
        os.environ.setdefault("NODEVICE_SELECT", "1")

    @abstractmethod
    def adapters(self) -> Sequence[wgpu.GPUAdapter]: ...

    def matrix_cores(self, adapter: wgpu.GPUAdapter) -> MatrixCores | None:
        return None

    @abstractmethod
    def request_device(
        self, adapter: wgpu.GPUAdapter, features: list[str], limits: dict[str, int | None], bounds_checks: bool
    ) -> wgpu.GPUDevice:
        """Opens a device. Without `bounds_checks`, the host must check every index that a kernel will use."""

    def shader_module(self, device: wgpu.GPUDevice, code: str, bounds_checks: bool) -> wgpu.GPUShaderModule:
        return device.create_shader_module(code=code)

    @abstractmethod
    def submit(self, device: wgpu.GPUDevice, command_buffer: Handle) -> Poll:
        """Starts the work, and returns the way to wait for it without waiting for later submissions."""

    @abstractmethod
    def wait_idle(self, device: wgpu.GPUDevice) -> None:
        """Blocks until all submitted work is done."""

    @abstractmethod
    def check_alive(self, device: wgpu.GPUDevice, writable: wgpu.GPUBuffer) -> None:
        """Raises if the device is known to be lost. `writable` is any buffer that may be copied to."""

    def seconds_per_tick(self, device: wgpu.GPUDevice) -> float:
        """The unit of the device's timestamps."""
        return 1e-9

    def encode(
        self, device: wgpu.GPUDevice, commands: Iterable[Command], copy: tuple[Handle, Handle, int] | None = None
    ) -> Handle:
        """Returns an encoder that holds one compute pass, then one copy: source, destination and size."""
        ffi, lib = self.ffi, self.lib
        encoder = self.checked_lib.wgpuDeviceCreateCommandEncoder(handle(device), ffi.NULL)
        compute_pass = lib.wgpuCommandEncoderBeginComputePass(encoder, ffi.NULL)
        self.dispatch_all(compute_pass, commands)
        lib.wgpuComputePassEncoderEnd(compute_pass)
        lib.wgpuComputePassEncoderRelease(compute_pass)
        if copy:
            lib.wgpuCommandEncoderCopyBufferToBuffer(encoder, copy[0], 0, copy[1], 0, copy[2])
        return ffi.gc(encoder, lib.wgpuCommandEncoderRelease)

    def dispatch_all(self, compute_pass: Handle, commands: Iterable[Command]) -> None:
        set_pipeline = self.lib.wgpuComputePassEncoderSetPipeline
        set_bind_group = self.lib.wgpuComputePassEncoderSetBindGroup
        dispatch = self.lib.wgpuComputePassEncoderDispatchWorkgroups
        null = self.ffi.NULL
        for pipeline, bind_group, x, y, z in commands:
            set_pipeline(compute_pass, pipeline)
            set_bind_group(compute_pass, 0, bind_group, 0, null)
            dispatch(compute_pass, x, y, z)

    def finish(self, encoder: Handle) -> Handle:
        """Turns an encoder into a command buffer, without holding the GIL."""
        command_buffer = self.checked_lib.wgpuCommandEncoderFinish(encoder, self.ffi.NULL)
        return self.ffi.gc(command_buffer, self.lib.wgpuCommandBufferRelease)
