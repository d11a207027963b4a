"""The calls that go straight to wgpu-native: its Python API is too slow for them, or does not offer them."""

from collections.abc import Iterable
from typing import Any

import wgpu
from wgpu.backends.wgpu_native._api import GPUShaderModule, libf, to_c_string_view
from wgpu.backends.wgpu_native._ffi import ffi, lib, lib_version_info

from minicpm_runtime.core.errors import DeviceLostError

Handle = Any
Command = tuple[Handle, Handle, int, int, int]  # pipeline, bind group and workgroup counts

# wgpu-native frees a command buffer only if a flag in it says that it was submitted, so each unused one would leak.
# No call sets that flag alone. Its place is known for this release on 64 bits, and a test fails on any that leaks.
SUBMITTED_FLAG_OFFSET = 16 if lib_version_info == (29, 0, 1, 1) and ffi.sizeof("void *") == 8 else None


def handle(resource: wgpu.GPUObjectBase) -> Handle:
    return resource._internal


def unchecked_shader(device: wgpu.GPUDevice, code: str) -> wgpu.GPUShaderModule:
    """A module without bounds checks or loop limits. The host must have checked every index that it will use."""
    text = to_c_string_view(code)
    source = ffi.new("WGPUShaderSourceWGSL *", {"chain": {"sType": lib.WGPUSType_ShaderSourceWGSL}, "code": text})
    descriptor = ffi.new("WGPUShaderModuleDescriptor *", {"nextInChain": ffi.cast("WGPUChainedStruct *", source)})
    return GPUShaderModule("", libf.wgpuDeviceCreateShaderModuleTrusted(handle(device), descriptor, 0), device)


def dispatch_all(compute_pass: Handle, commands: Iterable[Command]) -> None:
    set_pipeline = lib.wgpuComputePassEncoderSetPipeline
    set_bind_group = lib.wgpuComputePassEncoderSetBindGroup
    dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups
    null = ffi.NULL
    for pipeline, bind_group, x, y, z in commands:
        set_pipeline(compute_pass, pipeline)
        set_bind_group(compute_pass, 0, bind_group, 0, null)
        dispatch(compute_pass, x, y, z)


def record(
    device: wgpu.GPUDevice, commands: Iterable[Command], copy: tuple[Handle, Handle, int] | None = None
) -> Handle:
    """An encoder that holds one compute pass, then one copy: source, destination and size."""
    encoder = ffi.gc(libf.wgpuDeviceCreateCommandEncoder(handle(device), ffi.NULL), lib.wgpuCommandEncoderRelease)
    compute = lib.wgpuCommandEncoderBeginComputePass(encoder, ffi.NULL)
    dispatch_all(compute, commands)
    lib.wgpuComputePassEncoderEnd(compute)
    lib.wgpuComputePassEncoderRelease(compute)
    if copy:
        lib.wgpuCommandEncoderCopyBufferToBuffer(encoder, copy[0], 0, copy[1], 0, copy[2])
    return encoder


def finish(encoder: Handle) -> Handle:
    """The command buffer. wgpu does most of its work here, without the GIL."""
    command_buffer = libf.wgpuCommandEncoderFinish(encoder, ffi.NULL)
    if SUBMITTED_FLAG_OFFSET:
        ffi.cast("uint8_t *", command_buffer)[SUBMITTED_FLAG_OFFSET] = 1
    return ffi.gc(command_buffer, lib.wgpuCommandBufferRelease)


def submit(device: wgpu.GPUDevice, command_buffer: Handle) -> int:
    index: int = libf.wgpuQueueSubmitForIndex(handle(device.queue), 1, [command_buffer])
    return index


def wait(device: wgpu.GPUDevice, submission: int | None = None) -> None:
    """Blocks until that submission is done, or all of them."""
    lib.wgpuDevicePoll(handle(device), True, ffi.NULL if submission is None else [submission])


def tick_seconds(device: wgpu.GPUDevice) -> float:
    return 1e-9 * float(lib.wgpuQueueGetTimestampPeriod(handle(device.queue)))


class Readback:
    """A buffer that brings one submission's results to the host, without waiting for later submissions."""

    def __init__(self, device: wgpu.GPUDevice, source: wgpu.GPUBuffer, buffer: wgpu.GPUBuffer) -> None:
        self._device = device
        self._source = source
        self._buffer = buffer
        self._size = buffer.size
        self._submission = 0
        self._status: list[int] = []
        statuses = self._status
        self._callback = ffi.callback("WGPUBufferMapCallback", lambda status, *_: statuses.append(status))
        self._callback_info = ffi.new(
            "WGPUBufferMapCallbackInfo *",
            {"mode": lib.WGPUCallbackMode_AllowProcessEvents, "callback": self._callback},
        )

    def record(self, commands: Iterable[Command]) -> Handle:
        return record(self._device, commands, (handle(self._source), handle(self._buffer), self._size))

    def launch(self, command_buffer: Handle) -> None:
        self._submission = submit(self._device, command_buffer)
        self._status.clear()
        libf.wgpuBufferMapAsync(handle(self._buffer), lib.WGPUMapMode_Read, 0, self._size, self._callback_info[0])

    @property
    def ready(self) -> bool:
        if not self._status:
            lib.wgpuDevicePoll(handle(self._device), False, ffi.NULL)
        return bool(self._status)

    def read(self) -> bytes:
        while not self._status:
            wait(self._device, self._submission)
        if self._status[0] != lib.WGPUMapAsyncStatus_Success:
            raise DeviceLostError("The GPU device was lost while it was working.")
        target = handle(self._buffer)
        # On a device known to be lost, asking for the mapping aborts the process, while an empty write raises.
        libf.wgpuQueueWriteBuffer(handle(self._device.queue), handle(self._source), 0, b"", 0)
        data: bytes = ffi.buffer(lib.wgpuBufferGetConstMappedRange(target, 0, self._size), self._size)[:]
        lib.wgpuBufferUnmap(target)
        return data
