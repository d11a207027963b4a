"""Brings one submission's results to the host, without waiting for later submissions."""

from collections.abc import Iterable

import wgpu

from minicpm_runtime.core.errors import DeviceLostError
from minicpm_runtime.worker.gpu.device import Device
from minicpm_runtime.worker.gpu.webgpu.implementation import Command, Handle, Poll, handle


class Readback:
    """Copies `source` to the mappable `buffer` after some commands, and reads that once they have run."""

    _poll: Poll

    def __init__(self, device: Device, source: wgpu.GPUBuffer, buffer: wgpu.GPUBuffer) -> None:
        self._webgpu = device.webgpu
        self._device = device.handle
        self._source = source
        self._buffer = buffer
        self._map_status: list[int] = []
        statuses, ffi = self._map_status, self._webgpu.ffi
        self._on_mapped = ffi.callback("WGPUBufferMapCallback", lambda status, *_: statuses.append(status))
        self._callback_info = ffi.new(
            "WGPUBufferMapCallbackInfo *",
            {"mode": self._webgpu.lib.WGPUCallbackMode_AllowProcessEvents, "callback": self._on_mapped},
        )

    def encode(self, commands: Iterable[Command]) -> Handle:
        copy = handle(self._source), handle(self._buffer), self._buffer.size
        return self._webgpu.encode(self._device, commands, copy)

    def submit(self, command_buffers: Iterable[Handle]) -> None:
        """Submits the command buffers one by one. The last must come from `encode`."""
        webgpu = self._webgpu
        for command_buffer in command_buffers:
            self._poll = webgpu.submit(self._device, command_buffer)
        self._map_status.clear()
        webgpu.checked_lib.wgpuBufferMapAsync(
            handle(self._buffer), webgpu.lib.WGPUMapMode_Read, 0, self._buffer.size, self._callback_info[0]
        )

    @property
    def ready(self) -> bool:
        if not self._map_status:
            self._poll(False)
        return bool(self._map_status)

    def read(self) -> bytes:
        lib, buffer, size = self._webgpu.lib, handle(self._buffer), self._buffer.size
        while not self._map_status:
            self._poll(True)
        if self._map_status[0] != lib.WGPUMapAsyncStatus_Success:
            raise DeviceLostError("The GPU device was lost while it was working.")
        self._webgpu.check_alive(self._device, self._source)
        data: bytes = self._webgpu.ffi.buffer(lib.wgpuBufferGetConstMappedRange(buffer, 0, size), size)[:]
        lib.wgpuBufferUnmap(buffer)
        return data
