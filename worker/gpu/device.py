"""A WebGPU device and the kernels compiled for it."""

import time
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from threading import Lock
from typing import Self

import wgpu

from minicpm_runtime.core.engine_options import EngineOptions
from minicpm_runtime.core.errors import DeviceError
from minicpm_runtime.worker.gpu.adapters import Adapter, choose_adapter, on_dawn
from minicpm_runtime.worker.gpu.source import render
from minicpm_runtime.worker.gpu.webgpu.implementation import Command, MatrixCores, Poll, handle
from minicpm_runtime.worker.linux import slack_timers

MAX_WORKGROUPS = 65_535  # on one axis
# Metal silently skips a dispatch whose threads need more registers than a core has. This many always fit.
METAL_THREADS = 256
NVIDIA = 0x10DE  # its PCI vendor id
TIMESTAMPS = "timestamp-query"


class KernelError(DeviceError):
    """The adapter's compiler refused a kernel."""


@dataclass(frozen=True)
class Limits:
    """The limits that kernels adapt to. The defaults are WebGPU's."""

    buffer_bytes: int = 128 << 20
    workgroup_bytes: int = 16 << 10
    workgroup_threads: int = 256
    matrix_cores: MatrixCores | None = None

    @classmethod
    def of(cls, adapter: Adapter) -> Self:
        offered = adapter.handle.limits
        threads = min(offered["max-compute-invocations-per-workgroup"], offered["max-compute-workgroup-size-x"])
        return cls(
            min(offered["max-storage-buffer-binding-size"], offered["max-buffer-size"], 1 << 31) // 256 * 256,
            offered["max-compute-workgroup-storage-size"],
            min(threads, METAL_THREADS) if adapter.info.backend == "Metal" else threads,
            adapter.matrix_cores,
        )

    def required(self) -> dict[str, int | None]:
        # wgpu-py fills in what is left out from the adapter, so the defaults that the kernels keep to are named too.
        return {
            "max-buffer-size": self.buffer_bytes,
            "max-storage-buffer-binding-size": self.buffer_bytes,
            "max-compute-workgroup-storage-size": self.workgroup_bytes,
            "max-compute-invocations-per-workgroup": self.workgroup_threads,
            "max-compute-workgroup-size-x": self.workgroup_threads,
            "max-compute-workgroups-per-dimension": MAX_WORKGROUPS,
            "max-storage-buffers-per-shader-stage": 8,
        }


@dataclass(frozen=True, eq=False)
class BoundKernel:
    pipeline: wgpu.GPUComputePipeline
    bind_group: wgpu.GPUBindGroup

    def command(self, x: int, y: int = 1, z: int = 1) -> Command:
        """Returns a dispatch over x by y by z workgroups. It holds bare handles, so this object must outlive it."""
        return handle(self.pipeline), handle(self.bind_group), x, y, z


@dataclass(frozen=True, eq=False)
class Kernel:
    device: wgpu.GPUDevice
    pipeline: wgpu.GPUComputePipeline
    layout: wgpu.GPUBindGroupLayout
    bindings: tuple[str, ...]

    def bind(self, buffers: Mapping[str, wgpu.GPUBuffer]) -> BoundKernel:
        """Takes from `buffers` those that the kernel names."""
        entries = [{"binding": index, "resource": buffers[name]} for index, name in enumerate(self.bindings)]
        return BoundKernel(self.pipeline, self.device.create_bind_group(layout=self.layout, entries=entries))


class Device:
    """One open device, with a cache of compiled kernels. Several threads may compile at once."""

    def __init__(self, adapter: Adapter, limits: Limits, bounds_checks: bool) -> None:
        self.adapter = adapter
        self.webgpu = adapter.webgpu
        self.limits = limits
        self.has_timestamps = TIMESTAMPS in adapter.handle.features
        features = [TIMESTAMPS] if self.has_timestamps else []
        try:
            # NVIDIA's driver starts threads that would wake 130 times a second for as long as the device exists.
            with slack_timers() if adapter.handle.info["vendor_id"] == NVIDIA else nullcontext():
                self.handle = self.webgpu.request_device(adapter.handle, features, limits.required(), bounds_checks)
        except RuntimeError as error:
            raise DeviceError(f"{adapter.name} gave no device: {error}. Update its driver or name another.") from error
        self._bounds_checks = bounds_checks
        self._kernels: dict[object, Kernel] = {}
        self._compiling: dict[object, Lock] = {}

    def kernel(self, name: str, **parameters: object) -> Kernel:
        """The kernel of wgsl/NAME.wgsl for these template parameters, compiled on first use."""
        key, kernels = (name, *parameters.items()), self._kernels
        with self._compiling.setdefault(key, Lock()):
            if key not in kernels:
                try:
                    kernels[key] = self._compile(name, parameters)
                except self.webgpu.error as error:
                    raise KernelError(
                        f"{self.adapter.name} could not compile the kernel {name} ({short_message(error)}). "
                        "Update its driver, or name another with [runtime] adapter."
                    ) from error
        return kernels[key]

    def forget_kernels(self) -> None:
        """Frees the compiled kernels that nothing is bound to."""
        self._kernels = {}

    def run(self, commands: Iterable[Command]) -> Poll:
        """Submits the commands, and returns the way to wait for them."""
        return self.webgpu.submit(self.handle, self.webgpu.finish(self.webgpu.encode(self.handle, commands)))

    def wait(self) -> None:
        """Blocks until all submitted work is done."""
        self.webgpu.wait_idle(self.handle)

    def time_commands(self, commands: Iterable[Command]) -> float:
        """Runs and times the commands: by the GPU's timestamps or, where those read nonsense, by the host's clock."""
        timestamps = self.handle.create_query_set(type="timestamp", count=2)
        encoder = self.handle.create_command_encoder()
        compute_pass = encoder.begin_compute_pass(
            timestamp_writes={"query_set": timestamps, "beginning_of_pass_write_index": 0, "end_of_pass_write_index": 1}
        )
        self.webgpu.dispatch_all(handle(compute_pass), commands)
        compute_pass.end()
        command_buffer = encoder.finish()
        submitted = time.perf_counter()
        self.handle.queue.submit([command_buffer])
        self.wait()  # Metal's timestamps may read as zero if they are resolved any sooner
        waited = time.perf_counter() - submitted
        start, end = self._read_timestamps(timestamps)
        seconds = (end - start) * self.webgpu.seconds_per_tick(self.handle)
        return seconds if 0 < seconds < waited else waited

    def _read_timestamps(self, timestamps: wgpu.GPUQuerySet) -> list[int]:
        ticks = self.handle.create_buffer(size=16, usage=wgpu.BufferUsage.QUERY_RESOLVE | wgpu.BufferUsage.COPY_SRC)
        encoder = self.handle.create_command_encoder()
        encoder.resolve_query_set(timestamps, 0, 2, ticks, 0)
        self.handle.queue.submit([encoder.finish()])
        return memoryview(self.handle.queue.read_buffer(ticks)).cast("Q").tolist()

    def _compile(self, name: str, parameters: dict[str, object]) -> Kernel:
        source = render(name, parameters)
        module = self.webgpu.shader_module(self.handle, source.code, self._bounds_checks)
        entries = [
            {
                "binding": index,
                "visibility": wgpu.ShaderStage.COMPUTE,
                "buffer": {"type": "storage" if written else "read-only-storage"},
            }
            for index, written in enumerate(source.bindings.values())
        ]
        layout = self.handle.create_bind_group_layout(entries=entries)
        pipeline = self.handle.create_compute_pipeline(
            layout=self.handle.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": module, "entry_point": "main"},
        )
        return Kernel(self.handle, pipeline, layout, tuple(source.bindings))


def short_message(error: Exception) -> str:
    return " ".join(str(error).split())[:200]


# Devices are kept, because drivers leak a little with each one. `cache_clear` forgets them after a loss.
shared_device = cache(Device)  # one device for all that a process loads with the same adapter and limits


def load_driver(options: EngineOptions) -> None:
    """Fills the caches of adapters and devices. It mostly waits without the GIL, so it can run beside slow imports."""
    adapter = choose_adapter(options.adapter)
    if options.webgpu != "wgpu" and not options.dawn_crashed and (dawn := on_dawn(adapter)).matrix_cores:
        shared_device(dawn, Limits.of(dawn), options.checked_shaders)
