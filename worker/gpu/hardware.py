"""Chooses the adapter and the WebGPU implementation that an engine runs on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Self, TypeVar

from minicpm_runtime.core.engine_options import EngineOptions
from minicpm_runtime.core.errors import DeviceError, DeviceLostError
from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.worker.gpu.adapters import Adapter, choose_adapter, on_dawn
from minicpm_runtime.worker.gpu.budget import Budget, make_budget
from minicpm_runtime.worker.gpu.device import Device, KernelError, Limits, shared_device, short_message
from minicpm_runtime.worker.gpu.self_test import self_test
from minicpm_runtime.worker.gpu.tuning import Tuning, tuning_for

T = TypeVar("T")


@dataclass(frozen=True)
class Hardware:
    """The adapter that an engine runs on, with its limits and kernel tuning."""

    adapter: Adapter
    limits: Limits
    tuning: Tuning

    @classmethod
    def detect(cls, options: EngineOptions) -> Self:
        adapter = choose_adapter(options.adapter)
        if options.dawn_crashed:
            adapter = adapter.because("a worker crashed while Dawn was enabled")
        elif options.webgpu == "auto":
            adapter = _prefer_dawn(adapter, options.checked_shaders)
        else:
            adapter = (on_dawn(adapter) if options.webgpu == "dawn" else adapter).because("the webgpu setting names it")
        return cls.of(adapter)

    @classmethod
    def of(cls, adapter: Adapter) -> Self:
        return cls(adapter, Limits.of(adapter), tuning_for(adapter.info))

    def budget(self, file: GgufFile, options: EngineOptions, reserved_bytes: int = 0) -> Budget:
        return make_budget(file, options, self.adapter.info, self.limits, self.tuning, reserved_bytes)

    def open(self, bounds_checks: bool) -> Device:
        """Returns the adapter's device, once it has passed the self-test."""
        device = shared_device(self.adapter, self.limits, bounds_checks)
        self_test(device, self.tuning)
        return device


def load_with_fallback(options: EngineOptions, load: Callable[[Hardware], T]) -> T:
    """Calls `load` with the detected hardware. If Dawn fails there, and the user did not name it, wgpu gets a try."""
    hardware = Hardware.detect(options)
    try:
        return load(hardware)
    except (KernelError, DeviceLostError, hardware.adapter.webgpu.error) as error:
        if options.webgpu != "auto" or hardware.adapter.info.webgpu != "dawn":
            raise
        reason = f"Dawn failed: {short_message(error)}".split(". ")[0]
    shared_device.cache_clear()  # Dawn's device may be lost
    return load(Hardware.of(choose_adapter(options.adapter).because(reason)))


@cache
def _prefer_dawn(adapter: Adapter, bounds_checks: bool) -> Adapter:
    """Returns the adapter on Dawn if that reaches its matrix cores and computes correctly, and otherwise as it is."""
    try:
        dawn = on_dawn(adapter).because("it offers subgroup matrices")
        if not dawn.matrix_cores:
            return adapter.because("Dawn offers no subgroup matrices on this adapter")
        Hardware.of(dawn).open(bounds_checks)
    except Exception as error:  # Dawn is an alpha, and wgpu serves whatever goes wrong with it
        cause = short_message(error) if isinstance(error, DeviceError) else f"Dawn failed: {short_message(error)}"
        return adapter.because(cause.split(". ")[0])
    return dawn
