"""Loads a model file onto the WebGPU engine. Importing this loads wgpu."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from minicpm_runtime.core.engine_options import EngineOptions, OnProgress
from minicpm_runtime.core.profile import Profile
from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.worker.background import in_background
from minicpm_runtime.worker.chat.chat_format import ChatFormat
from minicpm_runtime.worker.engine import Engine
from minicpm_runtime.worker.gpu.hardware import Hardware, load_with_fallback
from minicpm_runtime.worker.gpu.vision_workspace import reserved_for
from minicpm_runtime.worker.model import LocalModel

log = logging.getLogger(__name__)


def load_local_model(
    file: GgufFile | str | os.PathLike[str],
    profile: Profile,
    options: EngineOptions,
    on_progress: OnProgress = lambda done, total: None,
    projector: str | os.PathLike[str] | None = None,
) -> LocalModel:
    """Loads a text model or, given its projector, a vision model. The tokenizer is built while the weights upload."""
    gguf = file if isinstance(file, GgufFile) else GgufFile.open(file)

    def build_chat_format() -> ChatFormat:
        chat = ChatFormat(gguf.metadata, profile)
        log.debug("tokenizer built")
        return chat

    chat = in_background(build_chat_format)
    if projector:
        load = partial(_load_vision_model, gguf, GgufFile.open(projector), chat.result, options, on_progress)
        return load_with_fallback(options, load)
    with ExitStack() as on_failure:
        engine = load_with_fallback(options, partial(Engine.load, gguf, options, on_progress))
        on_failure.callback(engine.close)
        model = LocalModel(chat.result(), engine)
        on_failure.pop_all()
    return model


def _load_vision_model(
    file: GgufFile,
    projector: GgufFile,
    chat: Callable[[], ChatFormat],
    options: EngineOptions,
    on_progress: OnProgress,
    hardware: Hardware,
) -> LocalModel:
    from minicpm_runtime.worker.gpu.vision_tower import VisionTower  # a text model starts without these
    from minicpm_runtime.worker.vision.model import VisionModel

    projector_bytes = sum(tensor.size for tensor in projector.tensors.values())
    reserved = reserved_for(projector, file, hardware.limits)
    loaded = total = 0

    def on_engine_progress(done: int, weight_bytes: int) -> None:
        nonlocal loaded, total
        loaded, total = done, weight_bytes + projector_bytes
        on_progress(loaded, total)

    def on_tower_bytes(count: int) -> None:
        nonlocal loaded
        loaded += count
        on_progress(min(loaded, total), total)

    with ExitStack() as on_failure:
        engine = Engine.load(file, options, on_engine_progress, hardware, reserved_bytes=reserved)
        on_failure.callback(engine.close)
        tower = VisionTower(engine.runner.workspace.memory, hardware.tuning, projector, on_tower_bytes)
        model = VisionModel(chat(), engine, tower)
        on_failure.pop_all()
    return model
