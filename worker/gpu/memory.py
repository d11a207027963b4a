"""Allocates one model's GPU buffers within its budget."""

import math
from contextlib import suppress

import numpy as np
import wgpu
from numpy.typing import NDArray

from minicpm_runtime.core.errors import DeviceError
from minicpm_runtime.worker.gpu.device import Device

STORAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
READBACK = wgpu.BufferUsage.MAP_READ | wgpu.BufferUsage.COPY_DST


class OutOfMemoryError(DeviceError):
    """The budget or the driver refused a buffer."""


class Memory:
    """Owns a model's buffers, counts their bytes, and refuses any that would pass the budget."""

    def __init__(self, device: Device, budget_bytes: float = math.inf) -> None:
        self.device = device
        self._budget_bytes = budget_bytes
        self.held_bytes = self.peak_bytes = 0
        self._buffers: set[wgpu.GPUBuffer] = set()
        self._outgrown: list[wgpu.GPUBuffer] = []

    @property
    def available_bytes(self) -> float:
        return self._budget_bytes - self.held_bytes

    def allocate(self, size: int, usage: int = STORAGE) -> wgpu.GPUBuffer:
        if size > self.available_bytes:
            raise OutOfMemoryError(
                f"The model needs more than its {self._budget_bytes / 2**20:,.0f} MB of GPU memory. Choose a smaller "
                "model or quantisation, or, if the GPU has more, say so with [runtime] gpu_memory_mb."
            )
        try:
            buffer = self.device.handle.create_buffer(size=size, usage=usage)
        except self.device.webgpu.error as error:
            raise OutOfMemoryError(
                f"The GPU refused {size >> 20:,} MB more after {self.held_bytes >> 20:,} MB. "
                "Close other programs that use it, or choose a smaller model or quantisation."
            ) from error
        self._buffers.add(buffer)
        self.held_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.held_bytes)
        return buffer

    def upload(self, data: NDArray[np.generic]) -> wgpu.GPUBuffer:
        buffer = self.allocate(data.nbytes)
        self.write(buffer, 0, np.ascontiguousarray(data))
        return buffer

    def write(self, buffer: wgpu.GPUBuffer, offset: int, data: NDArray[np.generic] | bytes | bytearray) -> None:
        """Queues a write, which takes effect after the work already submitted and before the next."""
        self.device.handle.queue.write_buffer(buffer, offset, memoryview(data).cast("B"))  # type: ignore[arg-type]

    def read(self, buffer: wgpu.GPUBuffer) -> memoryview:
        return memoryview(self.device.handle.queue.read_buffer(buffer))

    def enlarge(self, buffer: wgpu.GPUBuffer, size: int) -> wgpu.GPUBuffer:
        """Returns a larger copy of a buffer. Waits for the GPU only if memory is short. Call `drop_outgrown` after."""
        larger = self._allocate_beside_outgrown(size)
        encoder = self.device.handle.create_command_encoder()
        encoder.copy_buffer_to_buffer(buffer, 0, larger, 0, buffer.size)
        self.device.handle.queue.submit([encoder.finish()])
        self._outgrown.append(buffer)
        return larger

    def drop_outgrown(self) -> None:
        while self._outgrown:
            self._destroy(self._outgrown.pop())

    def free(self, buffer: wgpu.GPUBuffer) -> None:
        self._destroy(buffer)
        self.device.wait()  # the memory goes back only once the work that uses it is seen to be done

    def close(self) -> None:
        for buffer in list(self._buffers):
            self.free(buffer)

    def _allocate_beside_outgrown(self, size: int) -> wgpu.GPUBuffer:
        with suppress(OutOfMemoryError):
            return self.allocate(size)
        self.drop_outgrown()
        self.device.wait()
        return self.allocate(size)

    def _destroy(self, buffer: wgpu.GPUBuffer) -> None:
        self._buffers.remove(buffer)
        self.held_bytes -= buffer.size
        buffer.destroy()
