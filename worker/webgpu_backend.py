"""The backend that runs our own kernels, within the worker's share of the adapter's memory."""

from contextlib import suppress

from msgspec.structs import replace

from minicpm_runtime.core.engine_options import EngineOptions, OnProgress
from minicpm_runtime.core.errors import DeviceError
from minicpm_runtime.core.logs import log
from minicpm_runtime.core.specs import WorkerSpec
from minicpm_runtime.formats.architectures import config_class
from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.formats.projector import PUBLISHED
from minicpm_runtime.store.model_dir import StoredModel
from minicpm_runtime.worker.gpu.hardware import Hardware
from minicpm_runtime.worker.gpu.vision_workspace import tower_bytes
from minicpm_runtime.worker.loader import load_local_model
from minicpm_runtime.worker.model import LocalModel

AGENT_WINDOW = 32_768  # a text worker leaves memory for vision only if it keeps a context window this long
_FULL_FRACTION = 0.99  # counts as all of the memory, since shares are rounded down


class WebGpuBackend:
    def __init__(self, spec: WorkerSpec) -> None:
        self._spec = spec
        self._hardware = Hardware.detect(spec.options)
        self.adapter = self._hardware.adapter.info

    def self_test(self) -> None:
        self._hardware.open(self._spec.options.checked_shaders)

    def check_fit(self, header: GgufFile) -> int:
        """Returns the context window. Only a manifest model is checked, so any projector is the published one."""
        reserved = tower_bytes(PUBLISHED, self._hardware.limits) if config_class(header).has_projector else 0
        return self._hardware.budget(header, self._options_for_share(header), reserved).config.context_window

    def load(self, stored: StoredModel, on_progress: OnProgress) -> LocalModel:
        file = GgufFile.open(stored.path)
        log.debug("header read")
        return load_local_model(file, stored.profile, self._options_for_share(file), on_progress, stored.mmproj)

    def _options_for_share(self, header: GgufFile) -> EngineOptions:
        """Returns the options with this worker's memory limit. It is fixed at load, as the KV cache never shrinks."""
        spec, placement = self._spec, self._spec.placement
        whole = self._hardware.budget(header, spec.options)

        # Where the adapter's memory is only assumed, a model must not be refused for the detector's sake.
        known = spec.options.gpu_memory_mb or self.adapter.memory_bytes
        total = whole.total_bytes - (placement.reserved_bytes if known else 0)

        def options_without(reserved_bytes: int) -> EngineOptions:
            return replace(spec.options, gpu_memory_mb=max(1, int((total - reserved_bytes) * placement.share) >> 20))

        if spec.taken_bytes and spec.taken_bytes >= _FULL_FRACTION * total:
            raise DeviceError(
                f"the text model needs all {total >> 20:,} MB of GPU memory on {self.adapter.name}. Choose "
                "a smaller one or a lower max_context or, if the GPU has more, say so with [runtime] gpu_memory_mb."
            )
        with suppress(DeviceError):
            with_spare = options_without(spec.taken_bytes + placement.spare_bytes)
            window = self._hardware.budget(header, with_spare).config.context_window
            if window >= min(whole.config.context_window, AGENT_WINDOW):
                return with_spare
        return options_without(spec.taken_bytes)
