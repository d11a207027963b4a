"""wgpu, the implementation that always works."""

import platform
import sys
from collections.abc import Sequence
from contextlib import suppress

import wgpu
from wgpu.backends.wgpu_native._api import GPUShaderModule, libf, to_c_string_view
from wgpu.backends.wgpu_native._ffi import ffi, lib, lib_version_info
from wgpu.backends.wgpu_native.extras import set_instance_extras

from minicpm_runtime.worker.gpu.webgpu import cffi_types
from minicpm_runtime.worker.gpu.webgpu.implementation import Handle, Implementation, Poll, handle

# wgpu-native frees a command buffer only if a private flag in it says that it was submitted, and no call sets that flag
# alone. These are its byte offsets in the builds where a test has shown that setting it frees the buffer.
SUBMITTED_FLAG_OFFSETS = {((29, 0, 1, 1), "linux", "x86_64"): 16}


class Wgpu(Implementation):
    name = "wgpu"
    error = wgpu.GPUError
    ffi, lib, checked_lib = ffi, lib, libf

    def __init__(self) -> None:
        super().__init__()
        self._submitted_flag = SUBMITTED_FLAG_OFFSETS.get((lib_version_info, sys.platform, platform.machine()))
        self.frees_unsubmitted = self._submitted_flag is not None
        cffi_types.install()
        with suppress(RuntimeError):  # raised where the host program has set wgpu up already
            set_instance_extras(backends=["Primary"], flags=["DiscardHalLabels"])

    def adapters(self) -> Sequence[wgpu.GPUAdapter]:
        return list(wgpu.gpu.enumerate_adapters_sync())

    def request_device(
        self, adapter: wgpu.GPUAdapter, features: list[str], limits: dict[str, int | None], bounds_checks: bool
    ) -> wgpu.GPUDevice:
        return adapter.request_device_sync(required_features=features, required_limits=limits)

    def shader_module(self, device: wgpu.GPUDevice, code: str, bounds_checks: bool) -> wgpu.GPUShaderModule:
        if bounds_checks:
            return device.create_shader_module(code=code)
        text = to_c_string_view(code)
        source = ffi.new("WGPUShaderSourceWGSL *", {"chain": {"sType": lib.WGPUSType_ShaderSourceWGSL}, "code": text})
        descriptor = ffi.new("WGPUShaderModuleDescriptor *", {"nextInChain": ffi.cast("WGPUChainedStruct *", source)})
        return GPUShaderModule("", libf.wgpuDeviceCreateShaderModuleTrusted(handle(device), descriptor, 0), device)

    def finish(self, encoder: Handle) -> Handle:
        command_buffer = super().finish(encoder)
        if self._submitted_flag is not None:
            ffi.cast("uint8_t *", command_buffer)[self._submitted_flag] = 1
        return command_buffer

    def submit(self, device: wgpu.GPUDevice, command_buffer: Handle) -> Poll:
        index = libf.wgpuQueueSubmitForIndex(handle(device.queue), 1, [command_buffer])
        return lambda wait: lib.wgpuDevicePoll(handle(device), wait, [index] if wait else ffi.NULL)

    def wait_idle(self, device: wgpu.GPUDevice) -> None:
        lib.wgpuDevicePoll(handle(device), True, ffi.NULL)

    def check_alive(self, device: wgpu.GPUDevice, writable: wgpu.GPUBuffer) -> None:
        # Most calls on a lost device abort the process, but an empty write raises.
        libf.wgpuQueueWriteBuffer(handle(device.queue), handle(writable), 0, b"", 0)

    def seconds_per_tick(self, device: wgpu.GPUDevice) -> float:
        return 1e-9 * float(lib.wgpuQueueGetTimestampPeriod(handle(device.queue)))
