"""A loaded vision model: a LocalModel whose requests have their media read before they reach the engine."""

import os
from collections.abc import Callable, Hashable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import msgspec
import wgpu

from minicpm_runtime.core.conversation import Request, media_in
from minicpm_runtime.core.engine_options import EngineOptions
from minicpm_runtime.core.errors import DeviceError, DeviceLostError, MiniCPMError, OverloadedError
from minicpm_runtime.core.events import Event, Failed, Finished, Usage
from minicpm_runtime.core.profile import Profile
from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.worker.background import in_background
from minicpm_runtime.worker.chat.chat_format import ChatFormat
from minicpm_runtime.worker.chat.generation import Generation
from minicpm_runtime.worker.engine import Engine, Hardware
from minicpm_runtime.worker.gpu.device import shared_device
from minicpm_runtime.worker.gpu.vision_tower import VisionTower
from minicpm_runtime.worker.gpu.vision_workspace import reserved_for
from minicpm_runtime.worker.model import IDLE_WAIT_SECONDS, LocalModel
from minicpm_runtime.worker.vision.attachments import Attachment
from minicpm_runtime.worker.vision.placeholders import Placeholders
from minicpm_runtime.worker.vision.reader import Reader, Task

MAX_READING = 64  # requests whose media wait for the tower


@dataclass
class Reading:
    task: Task[Generation]
    awaited: Future[Any] | None = None


class VisionModel(LocalModel):
    def __init__(self, chat: ChatFormat, engine: Engine, tower: VisionTower) -> None:
        super().__init__(chat, engine)
        self._placeholders = Placeholders(chat)
        self._reader = Reader(tower)
        self._readings: dict[Hashable, Reading] = {}

    @classmethod
    def load_pair(
        cls,
        file: GgufFile,
        projector_path: str | os.PathLike[str],
        profile: Profile,
        options: EngineOptions,
        on_progress: Callable[[int, int], None],
    ) -> Self:
        projector = GgufFile.open(projector_path)
        hardware = Hardware.detect(options)
        projector_bytes = sum(tensor.size for tensor in projector.tensors.values())
        reserved = reserved_for(projector, file, hardware.limits)
        loaded = total = 0

        def on_engine_progress(done: int, weight_bytes: int) -> None:
            nonlocal loaded, total
            loaded, total = done, weight_bytes + projector_bytes
            on_progress(loaded, total)

        def on_bytes(count: int) -> None:
            nonlocal loaded
            loaded += count
            on_progress(min(loaded, total), total)

        with ExitStack() as on_failure:
            chat = in_background(partial(ChatFormat, file.metadata, profile))
            engine = Engine.load(file, options, on_engine_progress, hardware, reserved_bytes=reserved)
            on_failure.callback(engine.close)
            tower = VisionTower(engine.runner.workspace.memory, hardware.tuning, projector, on_bytes)
            model = cls(chat.result(), engine, tower)
            on_failure.pop_all()
        return model

    @property
    def busy(self) -> bool:
        return bool(self._readings) or super().busy

    def submit(self, key: Hashable, request: Request) -> None:
        request = _with_thinking_decided(request)
        if not any(media_in(request)):
            super().submit(key, request)
        elif len(self._readings) >= MAX_READING:
            self._emit(key, Failed.from_error(OverloadedError(f"{MAX_READING} requests are being read. Try again.")))
        else:
            self._readings[key] = Reading(self._read(key, request))

    def cancel(self, key: Hashable) -> None:
        if key in self._readings:
            self._end_reading(key, Finished("cancelled", Usage()))
        super().cancel(key)

    def step(self) -> list[tuple[Any, Event]]:
        try:
            self._advance_readings()
            return super().step()
        except DeviceLostError as error:
            self._fail_readings(error)
            raise

    def count_tokens(self, request: Request) -> int:
        attachments = self._reader.survey(list(media_in(request)))
        return super().count_tokens(self._placeholders.fill(_with_thinking_decided(request), attachments)[0])

    def close(self) -> None:
        self._fail_readings(DeviceError("The model has been unloaded."))
        self._reader.close()
        super().close()

    def _read(self, key: Hashable, request: Request) -> Task[Generation]:
        generation, attachments = yield from self._reader.aside(lambda: self._prepare(key, request))
        yield from self._reader.read(attachments)
        embeddings = self._placeholders.embeddings(generation.job.prompt, attachments)
        generation.job = replace(generation.job, embeddings=embeddings)
        return generation

    def _prepare(self, key: Hashable, request: Request) -> tuple[Generation, list[Attachment]]:
        """Whatever can refuse the request from its headers does so here, before a picture is decoded."""
        request, attachments = self._placeholders.fill(request, self._reader.survey(list(media_in(request))))
        emit, window = partial(self._emit, key), self.engine.context_window
        return Generation(self.chat, request, window, emit, not self.deliver_invalid_calls), attachments

    def _advance_readings(self) -> None:
        awaited = [reading.awaited for reading in self._readings.values() if reading.awaited]
        if awaited and len(awaited) == len(self._readings) and not super().busy:
            wait(awaited, IDLE_WAIT_SECONDS, FIRST_COMPLETED)
        for key, reading in list(self._readings.items()):
            if reading.awaited is None or reading.awaited.done():
                self._advance(key, reading)

    def _advance(self, key: Hashable, reading: Reading) -> None:
        try:
            reading.awaited = next(reading.task)
        except StopIteration as end:
            generation = end.value
            del self._readings[key]
            self._start(key, lambda: generation)
        except (wgpu.GPUError, DeviceLostError) as error:
            shared_device.cache_clear()
            with suppress(DeviceLostError):
                self.engine.step()  # so that it ends its own jobs
            raise DeviceLostError("The GPU device was lost while it read an image. Load the model again.") from error
        except Exception as error:
            self._end_reading(key, Failed.from_error(self._explained(error)))

    def _fail_readings(self, error: MiniCPMError) -> None:
        for key in list(self._readings):
            self._end_reading(key, Failed.from_error(error))

    def _end_reading(self, key: Hashable, event: Finished | Failed) -> None:
        self._readings.pop(key).task.close()
        self._emit(key, event)


def _with_thinking_decided(request: Request) -> Request:
    """Thinking belongs to a separate checkpoint, and some copies of the template turn it on unless told not to."""
    return msgspec.structs.replace(request, thinking=bool(request.thinking))
