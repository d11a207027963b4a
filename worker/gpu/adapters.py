"""Which adapter to run on, and how much memory it has."""

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

from minicpm_runtime.core.engine_options import AdapterInfo
from minicpm_runtime.core.errors import DeviceError
from minicpm_runtime.worker.gpu import quick_types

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
class AdapterChoice:
    handle: wgpu.GPUAdapter
    info: AdapterInfo


def choose_adapter(wanted: str | None = None) -> AdapterChoice:
    owner, adapters = _enumerate()
    if owner != os.getpid():
        raise DeviceError("The GPU cannot be used after a fork. Start this process with the 'spawn' method instead.")
    adapter = adapters[pick([adapter.info for adapter in adapters], wanted)]
    found = adapter.info
    kind = found["adapter_type"]
    info = AdapterInfo(found["device"], found["backend_type"], kind, kind == "CPU", _memory_bytes(found))
    return AdapterChoice(adapter, info)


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
def _enumerate() -> tuple[int, list[wgpu.GPUAdapter]]:
    quick_types.install()
    # OpenGL and Mesa's layer for sorting devices both look for a display, and complain where there is none.
    os.environ.setdefault("NODEVICE_SELECT", "1")
    with suppress(RuntimeError):  # raised where the host program has set wgpu up already
        set_instance_extras(backends=["Primary"], flags=["DiscardHalLabels"])
    adapters = wgpu.gpu.enumerate_adapters_sync()
    return os.getpid(), [adapter for adapter in adapters if adapter.info["backend_type"] in BACKENDS]


def _memory_bytes(adapter: Description) -> int | None:
    """WebGPU does not say, so the system is asked."""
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
