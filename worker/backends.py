"""Chooses a worker's backend, WebGPU or llama.cpp, and loads its model.

Imports stand inside the functions so that the slow ones run while the GPU's driver loads on another thread.
"""

from __future__ import annotations

from concurrent.futures import wait
from functools import partial
from typing import TYPE_CHECKING, Protocol

from minicpm_runtime.core.engine_options import AdapterInfo, EngineOptions, OnProgress
from minicpm_runtime.core.errors import DeviceError
from minicpm_runtime.core.logs import log
from minicpm_runtime.core.specs import WorkerSpec, wanted_backend
from minicpm_runtime.store.progress import Progress
from minicpm_runtime.worker.background import in_background

if TYPE_CHECKING:
    from minicpm_runtime.formats.gguf_file import GgufFile
    from minicpm_runtime.store.model_dir import StoredModel
    from minicpm_runtime.worker.encoders.detector import Detector
    from minicpm_runtime.worker.encoders.embedder import Embedder
    from minicpm_runtime.worker.gpu.hardware import Hardware
    from minicpm_runtime.worker.model import LocalModel


class Backend(Protocol):
    """A way to run a model: our WebGPU kernels, or a llama.cpp server."""

    adapter: AdapterInfo

    def self_test(self) -> None:
        """Raises DeviceError if the device computes a wrong result."""

    def check_fit(self, header: GgufFile) -> int:
        """Returns the context window that the model would get. Raises DeviceError if it does not fit."""

    def load(self, stored: StoredModel, on_progress: OnProgress) -> LocalModel: ...


def choose_backend(spec: WorkerSpec) -> Backend:
    """Returns WebGPU, unless that finds no GPU, no adapter or backend was named, and llama.cpp is installed."""
    wanted = wanted_backend()
    if wanted == "llama.cpp":
        from minicpm_runtime.worker.sidecar.backend import SidecarBackend

        return SidecarBackend(spec)
    from minicpm_runtime.worker.gpu.device import load_driver

    log.debug("wgpu imported")
    driver = in_background(partial(load_driver, spec.options))
    from minicpm_runtime.worker.sidecar.backend import INSTALL_ADVICE, SidecarBackend, find_llama_server
    from minicpm_runtime.worker.webgpu_backend import WebGpuBackend

    log.debug("engine imported")
    wait([driver])
    log.debug("driver loaded")
    if wanted or spec.options.adapter:
        return WebGpuBackend(spec)
    try:
        webgpu = WebGpuBackend(spec)
    except DeviceError as error:
        if not find_llama_server():
            raise DeviceError(f"{error} Or, to run on the CPU, {INSTALL_ADVICE}.") from error
    else:
        if not (webgpu.adapter.software and find_llama_server()):
            return webgpu
    return SidecarBackend(spec)


def fitting_window(backend: Backend, name: str) -> int | None:
    """Checks a model's fit before its download. Returns its context window, or None if its header cannot be had."""
    from minicpm_runtime.store.remote_sources import peek_header  # slow to import, and a stored model starts without it

    header = peek_header(name)
    return backend.check_fit(header) if header else None


def load_model(spec: WorkerSpec, progress: Progress) -> LocalModel:
    """Verifies and loads the worker's model. A vision model is downloaded here, on its first use."""
    backend = choose_backend(spec)
    _warn_if_slow(backend)
    from minicpm_runtime.store.store import Store

    store, name = Store(), spec.placement.model
    if spec.placement.role == "vision" and not store.is_stored(name):
        fitting_window(backend, name)
        store.ensure(name, progress)
    stored = store.verify(name, progress)
    model = backend.load(stored, partial(progress, "upload"))
    model.digest = store.digests.sha256(stored.path, progress)
    return model


def encoder_hardware(options: EngineOptions) -> Hardware:
    """Returns the tested adapter for an encoder. Encoders always run on WebGPU, whichever backend serves text."""
    from minicpm_runtime.worker.gpu.hardware import Hardware

    hardware = Hardware.detect(options)
    hardware.open(options.checked_shaders)
    return hardware


def load_placed_encoder(spec: WorkerSpec, progress: Progress) -> Detector | Embedder:
    """Verifies and loads the worker's encoder. An embedding model is downloaded here, on its first use."""
    from minicpm_runtime.store.store import Store
    from minicpm_runtime.worker.encoders.loader import load_encoder

    with spec.placement.explaining_failure():
        encoder_hardware(spec.options)  # a faulty adapter is refused before any download
        stored = Store().ensure(spec.placement.model, progress)
        return load_encoder(stored.path, spec.options, partial(progress, "upload"))


def _warn_if_slow(backend: Backend) -> None:
    from minicpm_runtime.worker.sidecar.backend import INSTALL_ADVICE

    if backend.adapter.software:
        log.warning(
            f"{backend.adapter.name} is a software adapter: the model runs on the CPU, and slowly. "
            f"If this machine has a GPU, install its driver; if not, {INSTALL_ADVICE}, which is far quicker."
        )
    elif backend.adapter.backend == "llama.cpp" and not wanted_backend():
        log.warning("No GPU was found, so llama.cpp runs the model on the CPU.")
