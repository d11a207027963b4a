"""Dawn, the implementation that reaches matrix cores. Its Python package is an alpha, and may be absent."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from tempfile import TemporaryFile

import wgpu
import wgpudawn
from wgpudawn.backends.dawn import extras
from wgpudawn.backends.dawn._api import libf
from wgpudawn.backends.dawn._ffi import ffi, lib
from wgpudawn.backends.dawn._helpers import get_wgpu_instance

from minicpm_runtime.core.errors import DeviceLostError
from minicpm_runtime.worker.gpu.webgpu.implementation import Handle, Implementation, MatrixCores, Poll, handle

MATRIX_FEATURES = {"shader-f16", "subgroups", "chromium-experimental-subgroup-matrix"}
SUBGROUP_SIZE_CONTROL = "subgroup-size-control"
THREAD_SAFETY = "implicit-device-synchronization"
MATRIX_TOGGLES = ["allow_unsafe_apis", "vulkan_enable_f16_on_nvidia", "use_vulkan_memory_model"]
NO_CHECKS = [
    "skip_validation",
    "disable_robustness",
    "disable_workgroup_init",
    "disable_polyfills_on_integer_div_and_mod",
]
DRIVER_CHECKS = [
    "vulkan_use_buffer_robust_access_2",
    "vulkan_use_image_robust_access_2",
    "vulkan_use_cooperative_matrix_robust_access",
]
STDERR = 2
DAWN_WARNING = re.compile(rb"^Warning: .*\n(?:(?: .*)?\n)*", re.MULTILINE)
WAIT_NANOSECONDS = 10**9  # of one wait, which is repeated until the work is done


class Dawn(Implementation):
    name = "dawn"
    error = wgpudawn.GPUError
    records_at_submit = True
    ffi, lib, checked_lib = ffi, lib, libf

    def __init__(self) -> None:
        super().__init__()
        with suppress(RuntimeError):  # raised where the host program has set Dawn up already
            extras.set_instance_extras(backends=["Primary"], enable_toggles=MATRIX_TOGGLES)
        self._instance = get_wgpu_instance()
        self._adapters = _enumerate_adapters()
        self._on_work_done = ffi.callback("WGPUQueueWorkDoneCallback", lambda *_: None)
        self._callback_info = ffi.new(
            "WGPUQueueWorkDoneCallbackInfo *",
            {"mode": lib.WGPUCallbackMode_AllowProcessEvents, "callback": self._on_work_done},
        )

    def adapters(self) -> Sequence[wgpu.GPUAdapter]:
        return self._adapters

    def matrix_cores(self, adapter: wgpu.GPUAdapter) -> MatrixCores | None:
        if not MATRIX_FEATURES.issubset(adapter.features):
            return None
        sizes = [
            config["m"]
            for config in extras.get_adapter_properties(adapter)["subgroup_matrix_configs"]
            if (config["component_type"], config["result_component_type"]) == ("f16", "f32")
            and config["m"] == config["n"] == config["k"] in (8, 16)
        ]
        info = ffi.new("WGPUAdapterInfo *")
        lib.wgpuAdapterGetInfo(handle(adapter), info)
        lib.wgpuAdapterInfoFreeMembers(info[0])
        size_varies = info.subgroupMinSize != info.subgroupMaxSize
        if not sizes or (size_varies and SUBGROUP_SIZE_CONTROL not in adapter.features):
            return None
        if info.subgroupMaxSize // max(sizes) not in (1, 2, 4):  # threads for each row of a softmax
            return None
        return MatrixCores(max(sizes), info.subgroupMaxSize, size_varies)

    def request_device(
        self, adapter: wgpu.GPUAdapter, features: list[str], limits: dict[str, int | None], bounds_checks: bool
    ) -> wgpu.GPUDevice:
        optional = {*MATRIX_FEATURES, SUBGROUP_SIZE_CONTROL} & adapter.features
        device: wgpu.GPUDevice = extras.request_device_sync(
            _enumerate_adapters()[self._adapters.index(adapter)],  # a handle gives only one device
            required_features=[*features, *optional, THREAD_SAFETY],
            required_limits=limits,
            enable_toggles=[] if bounds_checks else NO_CHECKS,
            disable_toggles=[
                "timestamp_quantization",
                "enable_spirv_validation",
                *([] if bounds_checks else DRIVER_CHECKS),
            ],
        )
        return device

    def submit(self, device: wgpu.GPUDevice, command_buffer: Handle) -> Poll:
        libf.wgpuQueueSubmit(handle(device.queue), 1, [command_buffer])
        return self._work_done(device)

    def wait_idle(self, device: wgpu.GPUDevice) -> None:
        with suppress(self.error):  # a lost device has nothing to wait for
            self._work_done(device)(True)

    def check_alive(self, device: wgpu.GPUDevice, writable: wgpu.GPUBuffer) -> None:
        lost = ffi.new("WGPUFutureWaitInfo *", {"future": lib.wgpuDeviceGetLostFuture(handle(device))})
        lib.wgpuInstanceWaitAny(self._instance, 1, lost, 0)
        if lost.completed:
            raise DeviceLostError("The GPU device was lost.")

    def _work_done(self, device: wgpu.GPUDevice) -> Poll:
        future = libf.wgpuQueueOnSubmittedWorkDone(handle(device.queue), self._callback_info[0])
        return partial(self._poll, ffi.new("WGPUFutureWaitInfo *", {"future": future}))

    def _poll(self, work: Handle, wait: bool) -> None:
        while (
            wait and lib.wgpuInstanceWaitAny(self._instance, 1, work, WAIT_NANOSECONDS) == lib.WGPUWaitStatus_TimedOut
        ):
            pass
        lib.wgpuInstanceProcessEvents(self._instance)


def _enumerate_adapters() -> list[wgpu.GPUAdapter]:
    with _without_dawn_warnings():
        return list(wgpudawn.gpu._enumerate_all_adapters())  # the public list shows two cards of one model as one


@contextmanager
def _without_dawn_warnings() -> Iterator[None]:
    """Drops what Dawn prints about each driver that it passes over, and lets any other output through."""
    with TemporaryFile() as captured, os.fdopen(os.dup(STDERR), "wb") as stderr:
        os.dup2(captured.fileno(), STDERR)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), STDERR)
            captured.seek(0)
            stderr.write(DAWN_WARNING.sub(b"", captured.read()))
