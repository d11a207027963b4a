"""A loaded vision model: a LocalModel that encodes a request's media before it submits the request."""

from collections.abc import Hashable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from minicpm_runtime.core.conversation import Request, media_in
from minicpm_runtime.core.errors import DeviceError, DeviceLostError, MiniCPMError
from minicpm_runtime.core.events import Event, Failed, Finished, Usage
from minicpm_runtime.worker.chat.chat_format import ChatFormat
from minicpm_runtime.worker.chat.generation import Generation
from minicpm_runtime.worker.engine import Engine
from minicpm_runtime.worker.gpu.device import KernelError, shared_device, short_message
from minicpm_runtime.worker.gpu.vision_tower import VisionTower
from minicpm_runtime.worker.model import IDLE_WAIT_SECONDS, MAX_PENDING_MEDIA_REQUESTS, LocalModel
from minicpm_runtime.worker.vision.attachments import Attachment
from minicpm_runtime.worker.vision.encoder import MediaEncoder, Task
from minicpm_runtime.worker.vision.placeholders import MediaPlaceholders, with_thinking_off_by_default


@dataclass
class PendingRequest:
    """A request whose media are being encoded."""

    task: Task[Generation]
    awaited: Future[Any] | None = None


class VisionModel(LocalModel):
    reads_media = True

    def __init__(self, chat: ChatFormat, engine: Engine, tower: VisionTower) -> None:
        super().__init__(chat, engine)
        self._placeholders = MediaPlaceholders(chat)
        self._encoder = MediaEncoder(tower)
        self._device_errors: tuple[type[Exception], ...] = (engine.runner.device.webgpu.error, DeviceLostError)
        if engine.adapter.webgpu == "dawn":  # the tower compiles on first use, and the next worker would be on wgpu
            self._device_errors += (KernelError,)
        self._pending: dict[Hashable, PendingRequest] = {}

    @property
    def busy(self) -> bool:
        return bool(self._pending) or super().busy

    def submit(self, request_id: Hashable, request: Request) -> None:
        request = with_thinking_off_by_default(request)
        if not any(media_in(request)):
            super().submit(request_id, request)
        elif len(self._pending) >= MAX_PENDING_MEDIA_REQUESTS:
            self._refuse_as_overloaded(request_id, MAX_PENDING_MEDIA_REQUESTS)
        else:
            self._pending[request_id] = PendingRequest(self._encode(request_id, request))

    def cancel(self, request_id: Hashable) -> None:
        if request_id in self._pending:
            self._end_pending(request_id, Finished("cancelled", Usage()))
        super().cancel(request_id)

    def step(self) -> list[tuple[Any, Event]]:
        try:
            self._advance_pending()
            return super().step()
        except DeviceLostError as error:
            self._fail_pending(error)
            raise

    def count_tokens(self, request: Request) -> int:
        attachments = self._encoder.open_attachments(list(media_in(request)))
        return super().count_tokens(self._placeholders.fill(with_thinking_off_by_default(request), attachments)[0])

    def close(self) -> None:
        self._fail_pending(DeviceError("The model has been unloaded."))
        self._encoder.close()
        super().close()

    def _encode(self, request_id: Hashable, request: Request) -> Task[Generation]:
        generation, attachments = yield from self._encoder.in_header_pool(lambda: self._prepare(request_id, request))
        yield from self._encoder.encode(attachments)
        embeddings = self._placeholders.embeddings(generation.job.prompt, attachments)
        generation.job = replace(generation.job, embeddings=embeddings)
        return generation

    def _prepare(self, request_id: Hashable, request: Request) -> tuple[Generation, list[Attachment]]:
        """Opens the media and builds the prompt, so that a request past a limit is refused before any decoding."""
        attachments = self._encoder.open_attachments(list(media_in(request)))
        request, attachments = self._placeholders.fill(request, attachments)
        return self._new_generation(request_id, request), attachments

    def _advance_pending(self) -> None:
        awaited = [pending.awaited for pending in self._pending.values() if pending.awaited]
        if awaited and len(awaited) == len(self._pending) and not super().busy:
            wait(awaited, IDLE_WAIT_SECONDS, FIRST_COMPLETED)
        for request_id, pending in list(self._pending.items()):
            if pending.awaited is None or pending.awaited.done():
                self._advance(request_id, pending)

    def _advance(self, request_id: Hashable, pending: PendingRequest) -> None:
        try:
            pending.awaited = next(pending.task)
        except StopIteration as end:
            generation = end.value
            del self._pending[request_id]
            self._start(request_id, lambda: generation)
        except self._device_errors as error:
            shared_device.cache_clear()
            with suppress(DeviceLostError):
                self.engine.step()  # lets the engine fail its own jobs
            cause = f"The GPU device was lost while it read an image. Load the model again. ({short_message(error)})"
            raise DeviceLostError(cause) from error
        except Exception as error:
            self._end_pending(request_id, Failed.from_error(self._as_user_error(error)))

    def _fail_pending(self, error: MiniCPMError) -> None:
        for request_id in list(self._pending):
            self._end_pending(request_id, Failed.from_error(error))

    def _end_pending(self, request_id: Hashable, event: Finished | Failed) -> None:
        self._pending.pop(request_id).task.close()
        self._emit(request_id, event)
