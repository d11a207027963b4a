"""A WebGPU device and the kernels compiled for it, which need no optional feature."""

import time
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from threading import Lock
from typing import Self

import wgpu

from minicpm_runtime.core.errors import DeviceError
from minicpm_runtime.worker.gpu import native
from minicpm_runtime.worker.gpu.adapters import AdapterChoice
from minicpm_runtime.worker.gpu.source import render
from minicpm_runtime.worker.linux import slack_timers

MAX_WORKGROUPS = 65_535  # on one axis
# Metal silently skips a dispatch whose threads need more registers than a core has. This many always fit.
METAL_THREADS = 256
NVIDIA = 0x10DE


class KernelError(DeviceError):
    """The adapter's compiler refused a kernel."""


@dataclass(frozen=True)
class Limits:
    """The limits that kernels adapt to. The defaults are WebGPU's."""

    buffer_bytes: int = 128 << 20
    workgroup_bytes: int = 16 << 10
    workgroup_threads: int = 256

    @classmethod
    def of(cls, adapter: AdapterChoice) -> Self:
        offered = adapter.handle.limits
        threads = min(offered["max-compute-invocations-per-workgroup"], offered["max-compute-workgroup-size-x"])
        return cls(
            min(offered["max-storage-buffer-binding-size"], offered["max-buffer-size"], 1 << 31) // 256 * 256,
            offered["max-compute-workgroup-storage-size"],
            min(threads, METAL_THREADS) if adapter.info.backend == "Metal" else threads,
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

    def over(self, x: int, y: int = 1, z: int = 1) -> native.Command:
        """The command holds bare handles: it is good for as long as this object lives."""
        return native.handle(self.pipeline), native.handle(self.bind_group), x, y, z


@dataclass(frozen=True, eq=False)
class Kernel:
    device: wgpu.GPUDevice
    pipeline: wgpu.GPUComputePipeline
    layout: wgpu.GPUBindGroupLayout
    bindings: tuple[str, ...]

    def bind(self, buffers: Mapping[str, wgpu.GPUBuffer]) -> BoundKernel:
        """Takes from `buffers` those that the kernel names."""
        entries = [wgpu.BindGroupEntry(binding=i, resource=buffers[name]) for i, name in enumerate(self.bindings)]
        return BoundKernel(self.pipeline, self.device.create_bind_group(layout=self.layout, entries=entries))


class Device:
    def __init__(self, adapter: wgpu.GPUAdapter, limits: Limits, checked: bool) -> None:
        self.has_clock = wgpu.FeatureName.timestamp_query in adapter.features
        features = [wgpu.FeatureName.timestamp_query] if self.has_clock else []
        try:
            # NVIDIA's driver starts threads that would wake 130 times a second for as long as the device exists.
            with slack_timers() if adapter.info["vendor_id"] == NVIDIA else nullcontext():
                self.wgpu = adapter.request_device_sync(required_features=features, required_limits=limits.required())
        except RuntimeError as error:
            raise DeviceError(
                f"{adapter.summary} gave no device: {error}. Update its driver or name another."
            ) from error
        self.limits = limits
        self._checked = checked
        self._kernels: dict[object, Kernel] = {}
        self._compiling: dict[object, Lock] = {}

    def kernel(self, name: str, **parameters: object) -> Kernel:
        key, kernels = (name, *parameters.items()), self._kernels
        with self._compiling.setdefault(key, Lock()):
            if key not in kernels:
                try:
                    kernels[key] = self._compile(name, parameters)
                except wgpu.GPUError as error:
                    raise KernelError(
                        f"{self.wgpu.adapter.summary} could not compile the kernel {name} ({brief(error)}). "
                        "Update its driver, or name another with [runtime] adapter."
                    ) from error
        return kernels[key]

    def forget_kernels(self) -> None:
        """Frees those that nothing is bound to."""
        self._kernels = {}

    def run(self, commands: Iterable[native.Command]) -> None:
        native.submit(self.wgpu, native.finish(native.record(self.wgpu, commands)))

    def wait(self) -> None:
        native.wait(self.wgpu)

    def seconds(self, commands: Iterable[native.Command]) -> float:
        """How long the commands take: by the GPU's own clock or, where that reads nonsense, by the host's."""
        stamps = self.wgpu.create_query_set(type="timestamp", count=2)
        encoder = self.wgpu.create_command_encoder()
        compute = encoder.begin_compute_pass(
            timestamp_writes={"query_set": stamps, "beginning_of_pass_write_index": 0, "end_of_pass_write_index": 1}
        )
        native.dispatch_all(native.handle(compute), commands)
        compute.end()
        command_buffer = encoder.finish()
        submitted = time.perf_counter()
        self.wgpu.queue.submit([command_buffer])
        self.wait()  # Metal's stamps may read as zero if they are resolved any sooner
        waited = time.perf_counter() - submitted
        start, end = self._ticks(stamps)
        seconds = (end - start) * native.tick_seconds(self.wgpu)
        return seconds if 0 < seconds < waited else waited

    def _ticks(self, stamps: wgpu.GPUQuerySet) -> list[int]:
        ticks = self.wgpu.create_buffer(size=16, usage=wgpu.BufferUsage.QUERY_RESOLVE | wgpu.BufferUsage.COPY_SRC)
        encoder = self.wgpu.create_command_encoder()
        encoder.resolve_query_set(stamps, 0, 2, ticks, 0)
        self.wgpu.queue.submit([encoder.finish()])
        return memoryview(self.wgpu.queue.read_buffer(ticks)).cast("Q").tolist()

    def _compile(self, name: str, parameters: dict[str, object]) -> Kernel:
        source = render(name, parameters)
        if self._checked:
            module = self.wgpu.create_shader_module(code=source.code)
        else:
            module = native.unchecked_shader(self.wgpu, source.code)
        entries = [
            wgpu.BindGroupLayoutEntry(
                binding=index,
                visibility=wgpu.ShaderStage.COMPUTE,
                buffer={"type": "storage" if written else "read-only-storage"},
            )
            for index, written in enumerate(source.bindings.values())
        ]
        layout = self.wgpu.create_bind_group_layout(entries=entries)
        pipeline = self.wgpu.create_compute_pipeline(
            layout=self.wgpu.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": module, "entry_point": "main"},
        )
        return Kernel(self.wgpu, pipeline, layout, tuple(source.bindings))


def brief(error: Exception) -> str:
    return " ".join(str(error).split())[:200]


# Devices are kept, because drivers leak a little with each one. `cache_clear` forgets them after a loss.
shared_device = cache(Device)
