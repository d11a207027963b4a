"""Which adapter to run on, and how much memory it has."""

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import psutil
import wgpu

from minicpm_runtime.core.engine_options import AdapterInfo
from minicpm_runtime.core.errors import DeviceError
from minicpm_runtime.worker.gpu.webgpu.implementation import Implementation, MatrixCores
from minicpm_runtime.worker.gpu.webgpu.wgpu_native import Wgpu

Description = Mapping[str, Any]

KINDS = ("DiscreteGPU", "IntegratedGPU", "VirtualGPU", "Unknown", "CPU")  # best first
BACKENDS = ("Metal", "Vulkan", "D3D12")  # where one card has two: Vulkan on a Mac is a layer over Metal
DRIVER_ADVICE = (
    "Install your GPU's Vulkan driver; on Debian or Ubuntu, `sudo apt-get install mesa-vulkan-drivers` covers AMD, "
    "Intel and a slow software adapter."
    if sys.platform == "linux"
    else "Update the system and its graphics driver."
)


@dataclass(frozen=True)
class Adapter:
    """A GPU, as one WebGPU implementation sees it."""

    webgpu: Implementation
    handle: wgpu.GPUAdapter
    info: AdapterInfo = field(compare=False)
    matrix_cores: MatrixCores | None = None

    @property
    def name(self) -> str:
        return self.info.name

    def because(self, reason: str) -> "Adapter":
        """Returns a copy that records why this implementation was chosen."""
        return replace(self, info=msgspec.structs.replace(self.info, webgpu_reason=reason))


def choose_adapter(wanted: str | None = None) -> Adapter:
    """Returns the best adapter among those that `wanted` names, on wgpu, whose list is the one that users see."""
    owner, webgpu, handles = _wgpu_adapters()
    if owner != os.getpid():
        raise DeviceError("The GPU cannot be used after a fork. Start this process with the 'spawn' method instead.")
    handle = handles[pick([handle.info for handle in handles], wanted)]
    name, backend = _identity(handle)
    kind = handle.info["adapter_type"]
    return Adapter(webgpu, handle, AdapterInfo(name, backend, kind, kind == "CPU", _memory_bytes(handle.info), "wgpu"))


def on_dawn(adapter: Adapter) -> Adapter:
    """Returns the same GPU on Dawn. Raises DeviceError if Dawn is absent or does not list it."""
    advice = 'Set webgpu to "auto" or "wgpu".'
    try:
        dawn, handles = _dawn_adapters()
    except ImportError as error:
        raise DeviceError(f"Dawn's package, wgpudawn, cannot be imported ({error}). {advice}") from error
    # Two cards of one model differ only in their order, which both implementations take from the driver.
    alike, alike_on_dawn = (
        [each for each in listed if _identity(each) == _identity(adapter.handle)]
        for listed in (_wgpu_adapters()[2], handles)
    )
    if len(alike_on_dawn) != len(alike):
        raise DeviceError(f"Dawn refuses the driver of this adapter. {advice}")
    handle = alike_on_dawn[alike.index(adapter.handle)]
    return Adapter(dawn, handle, msgspec.structs.replace(adapter.info, webgpu="dawn"), dawn.matrix_cores(handle))


def _identity(handle: wgpu.GPUAdapter) -> tuple[str, str]:
    return handle.info["device"], handle.info["backend_type"]


def pick(adapters: Sequence[Description], wanted: str | None) -> int:
    """The index of the best adapter among those that `wanted` names."""
    if not adapters:
        raise DeviceError(f"No WebGPU adapter was found. {DRIVER_ADVICE}")
    if wanted and wanted.isdecimal() and int(wanted) < len(adapters):
        return int(wanted)
    labels = [f"{adapter['device']} ({adapter['backend_type']})" for adapter in adapters]
    matches = [index for index, label in enumerate(labels) if (wanted or "").lower() in label.lower()]
    if not matches:
        listed = "; ".join(f"{index}: {label}" for index, label in enumerate(labels))
        raise DeviceError(f"No adapter matches {wanted!r}. Give an index or part of a name from: {listed}.")
    return min(
        matches,
        key=lambda index: (
            KINDS.index(adapters[index]["adapter_type"]),
            BACKENDS.index(adapters[index]["backend_type"]),
        ),
    )


@cache
def _wgpu_adapters() -> tuple[int, Implementation, list[wgpu.GPUAdapter]]:
    webgpu = Wgpu()
    return os.getpid(), webgpu, [handle for handle in webgpu.adapters() if handle.info["backend_type"] in BACKENDS]


@cache
def _dawn_adapters() -> tuple[Implementation, Sequence[wgpu.GPUAdapter]]:
    from minicpm_runtime.worker.gpu.webgpu.dawn import Dawn  # its package is optional

    dawn = Dawn()
    return dawn, dawn.adapters()


def _memory_bytes(adapter: Description) -> int | None:
    """Asks the system for an adapter's memory, which WebGPU does not report."""
    if adapter["adapter_type"] in ("CPU", "IntegratedGPU"):
        return int(psutil.virtual_memory().total) // 2
    return _nvidia_memory(adapter["device"]) or _amd_memory(adapter["device_id"])


@cache
def _nvidia_memory(name: str) -> int | None:
    if "nvidia" not in name.lower() or not (program := shutil.which("nvidia-smi")):
        return None
    query = [program, "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
    for line in subprocess.run(query, capture_output=True, text=True, check=False).stdout.splitlines():
        card, _, mebibytes = line.rpartition(", ")
        if card == name and mebibytes.isdigit():
            return int(mebibytes) << 20
    return None


def _amd_memory(device_id: int) -> int | None:
    for total in Path("/sys/class/drm").glob("card*/device/mem_info_vram_total"):
        if int((total.parent / "device").read_text(), 16) == device_id:
            return int(total.read_text())
    return None
