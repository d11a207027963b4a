"""Loads a model, from its name or address to its weights on the GPU."""

import queue
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, TypedDict, get_args

from minicpm_runtime.core.engine_options import EngineOptions, WebGpuChoice
from minicpm_runtime.core.errors import DeviceError, InvalidRequestError, ModelFileError
from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.library.device_thread import DeviceThread, LoadedModel
from minicpm_runtime.library.errors import LoadCancelledError
from minicpm_runtime.library.options import refuse_unknown
from minicpm_runtime.library.signals import POLL_SECONDS, Signal, SignalLike
from minicpm_runtime.manifests import LIBRARY_DEFAULT
from minicpm_runtime.store.locate import locate
from minicpm_runtime.store.sources import Source

Status = Literal["init", "config", "support", "tokenizer", "weights", "ready"]

# The overall fraction at the end of each stage of "weights". A skipped stage gives its share to the next.
_STAGE_ENDS = {"wait": 0.0, "download": 0.8, "convert": 0.9, "verify": 0.92, "upload": 1.0}


@dataclass(frozen=True)
class LoadProgress:
    status: Status
    fraction: float | None = None  # of all the work on the weights; it never goes back
    loaded: int | None = None  # bytes, within the stage
    total: int | None = None
    message: str | None = None  # the stage: wait, download, convert, verify or upload


@dataclass(frozen=True)
class Availability:
    ok: bool
    reason: str | None = None

    def __bool__(self) -> bool:
        return self.ok


class LoadOptions(TypedDict, total=False):
    file: str | None
    mmproj: str | Path | None
    revision: str | None
    access_token: str | None
    sha256: str | None
    cache: bool
    max_length: int | None
    gpu_memory_mb: int | None
    adapter: str | None
    drafts: bool
    webgpu: WebGpuChoice
    on_progress: Callable[[LoadProgress], object] | None
    signal: SignalLike | None


def check_availability(name: str | Path | None, options: LoadOptions) -> Availability:
    try:
        source = _locate(name, options)
        engine_options = _engine_options(source, options)
        _check_support(None, None, engine_options)  # a machine with no GPU is told so even offline
        _check_support(*_headers(source, options), engine_options)
    except (DeviceError, ModelFileError, InvalidRequestError) as refusal:
        return Availability(False, str(refusal))
    except Exception:  # the check itself failed, so the load gets to report the real error
        pass
    return Availability(True)


def load(name: str | Path | None, options: LoadOptions) -> LoadedModel:
    refuse_unknown(options, LoadOptions)
    progress = _Progress(options.get("on_progress"), Signal(options.get("signal")))
    progress.report(LoadProgress("init"))
    source = _locate(name, options)
    engine_options = _engine_options(source, options)
    progress.report(LoadProgress("config"))
    headers = _headers(source, options)
    progress.report(LoadProgress("support"))
    _check_support(*headers, engine_options)
    progress.report(LoadProgress("tokenizer"))
    with ExitStack() as cleanup:
        folder = None if options.get("cache", True) else Path(cleanup.enter_context(TemporaryDirectory()))
        path = source.fetch(progress.weights, folder)
        return _upload(path, options.get("mmproj") or source.mmproj, source, engine_options, progress)


def _headers(source: Source, options: LoadOptions) -> tuple[GgufFile | None, GgufFile | None]:
    mmproj = options.get("mmproj")
    return source.header(), GgufFile.open(mmproj) if mmproj else source.projector_header()


def _check_support(header: GgufFile | None, projector: GgufFile | None, options: EngineOptions) -> None:
    from minicpm_runtime.worker.engine import check_fit  # the GPU driver is loaded only when it is needed
    from minicpm_runtime.worker.gpu.hardware import Hardware
    from minicpm_runtime.worker.gpu.vision_workspace import reserved_for

    def check() -> None:
        limits = Hardware.detect(options).limits
        if header:
            check_fit(header, options, reserved_for(projector, header, limits) if projector else 0)

    DeviceThread.get().call(check).result()


def _locate(name: str | Path | None, options: LoadOptions) -> Source:
    return locate(
        name or LIBRARY_DEFAULT,
        file=options.get("file"),
        revision=options.get("revision"),
        token=options.get("access_token"),
        sha256=options.get("sha256"),
    )


def _engine_options(source: Source, options: LoadOptions) -> EngineOptions:
    for name in ("max_length", "gpu_memory_mb"):
        value = options.get(name)
        if value is not None and (not isinstance(value, int) or value < 1):
            raise InvalidRequestError(f"{name} must be a whole number of at least 1, not {value!r}", name)
    if (webgpu := options.get("webgpu", "auto")) not in get_args(WebGpuChoice):
        raise InvalidRequestError(f'webgpu must be "auto", "wgpu" or "dawn", not {webgpu!r}', "webgpu")
    return EngineOptions(
        webgpu=webgpu,
        adapter=options.get("adapter"),
        gpu_memory_mb=options.get("gpu_memory_mb"),
        max_context=options.get("max_length"),
        checked_shaders=not source.trusted or bool(options.get("mmproj")),
        drafts=bool(options.get("drafts", True)),
    )


class _Progress:
    """Reports progress in the caller's thread, and checks for a cancel at each report."""

    def __init__(self, callback: Callable[[LoadProgress], object] | None, signal: Signal) -> None:
        self._callback = callback
        self.signal = signal
        self._stage = ""
        self._stage_start = self._fraction = 0.0

    def stop_if_cancelled(self) -> None:
        if self.signal.is_set():
            raise LoadCancelledError("the load was cancelled")

    def report(self, progress: LoadProgress) -> None:
        self.stop_if_cancelled()
        if self._callback:
            self._callback(progress)

    def weights(self, stage: str, loaded: int, total: int) -> None:
        if stage != self._stage:
            self._stage, self._stage_start = stage, self._fraction
        share = (_STAGE_ENDS[stage] - self._stage_start) * loaded / total if total else 0.0
        self._fraction = min(max(self._fraction, self._stage_start + share), 1.0)
        self.report(LoadProgress("weights", self._fraction, loaded, total, stage))


def _upload(
    path: Path, projector: str | Path | None, source: Source, options: EngineOptions, progress: _Progress
) -> LoadedModel:
    from minicpm_runtime.worker.loader import load_local_model  # the GPU driver is loaded only when it is needed

    thread = DeviceThread.get()
    uploaded: queue.SimpleQueue[tuple[int, int]] = queue.SimpleQueue()

    def on_progress(loaded: int, total: int) -> None:
        progress.stop_if_cancelled()
        uploaded.put((loaded, total))

    loading = thread.call(
        lambda: LoadedModel(thread, load_local_model(path, source.profile, options, on_progress, projector))
    )
    try:
        while not (loading.done() and uploaded.empty()):
            try:
                step = uploaded.get(timeout=POLL_SECONDS)
            except queue.Empty:
                continue
            progress.weights("upload", *step)
        model = loading.result()
        progress.report(LoadProgress("ready", 1.0))
        return model
    except BaseException:
        progress.signal.set()
        if loading.exception() is None:
            thread.call(loading.result().close).result()
        raise
