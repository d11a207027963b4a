"""Encodes media to embeddings. Thread pools decode and resize; the engine's thread runs the vision tower."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from cachetools import LRUCache

from minicpm_runtime.core.conversation import Media
from minicpm_runtime.core.errors import InvalidRequestError
from minicpm_runtime.formats.projector import Patches
from minicpm_runtime.worker.background import ThreadPool
from minicpm_runtime.worker.gpu.vision_tower import ViewRows, VisionTower
from minicpm_runtime.worker.vision.attachments import Attachment, digest_of, name_of, open_attachment
from minicpm_runtime.worker.vision.patches import RESIZE_THREADS, to_patches

MAX_VISUAL_TOKENS = 65_536  # in one request
CACHE_BYTES = 512 << 20  # twice what one request can hold

T = TypeVar("T")
# A coroutine that the engine's thread advances between steps. It yields the future it waits for, or None to pause.
Task = Generator[Future[Any] | None, None, T]
Batch = list[tuple[Attachment, Patches]]


def result_of(future: Future[T]) -> Task[T]:
    """Waits for a future inside a Task, and cancels it if the Task is closed."""
    try:
        yield future
        return future.result()
    finally:
        future.cancel()


class MediaEncoder:
    """Opens and encodes attachments, and caches their embeddings by content."""

    def __init__(self, tower: VisionTower) -> None:
        self._tower = tower
        self._cache = LRUCache[bytes, Attachment](CACHE_BYTES, getsizeof=lambda entry: entry.embedding_bytes)
        self._lock = threading.Lock()
        self._tower_queue: deque[Batch] = deque()
        # Separate pools, so that decoding a long video never delays a request whose pictures are cached.
        self._header_pool, self._decode_pool = ThreadPool(2, "media-header"), ThreadPool(2, "decode")
        self._resize_pool = ThreadPool(RESIZE_THREADS, "resize")

    def open_attachments(self, media: Sequence[Media]) -> list[Attachment]:
        """Returns an attachment for each part, the cached one if its content is known. Safe from any thread."""
        known: dict[bytes, Attachment] = {}
        attachments, tokens = [], 0
        for number, item in enumerate(media, 1):
            digest, name = digest_of(item), name_of(item, number)
            with self._lock:
                found = known.get(digest) or self._cache.get(digest)
            known[digest] = found or open_attachment(item, digest, name)
            attachments.append(known[digest])
            tokens += sum(known[digest].view_tokens)
            if tokens > MAX_VISUAL_TOKENS:
                raise InvalidRequestError(
                    f"prompt is too long: {tokens} tokens > {MAX_VISUAL_TOKENS} maximum for images, pages and frames, "
                    f"which {name} passes. Send fewer, or lower their detail.",
                    "messages",
                )
        return attachments

    def in_header_pool(self, work: Callable[[], T]) -> Task[T]:
        """Runs work that opens attachments, off the engine's thread."""
        return result_of(self._header_pool.submit(work))

    def encode(self, attachments: Iterable[Attachment]) -> Task[None]:
        """Fills in each attachment's embeddings. Decoding stays one batch ahead of the tower, which bounds memory."""
        unencoded = [attachment for attachment in dict.fromkeys(attachments) if attachment.file]
        if not unencoded:
            return
        batches = self._batches(unencoded)
        next_batch = self._decode_pool.submit(next, batches, None)
        while batch := (yield from result_of(next_batch)):
            next_batch = self._decode_pool.submit(next, batches, None)
            for (attachment, _), rows in zip(batch, (yield from self._run_tower(batch)), strict=True):
                attachment.embeddings.append(rows)
                if len(attachment.embeddings) == len(attachment.view_tokens):
                    attachment.file = None
                    self._remember(attachment)

    def close(self) -> None:
        for pool in self._header_pool, self._decode_pool, self._resize_pool:
            pool.shutdown(wait=False, cancel_futures=True)

    def _remember(self, attachment: Attachment) -> None:
        if attachment.embedding_bytes <= CACHE_BYTES:
            with self._lock:
                self._cache[attachment.digest] = attachment

    def _run_tower(self, batch: Batch) -> Task[list[ViewRows]]:
        """Encodes one batch when its turn comes, since the tower has buffers for only one."""
        self._tower_queue.append(batch)
        try:
            while self._tower_queue[0] is not batch:
                yield None
            return (yield from self._tower.encode([patches for _, patches in batch], _patches_per_token(batch[0][0])))
        finally:
            self._tower_queue = deque(waiting for waiting in self._tower_queue if waiting is not batch)

    def _batches(self, attachments: list[Attachment]) -> Iterator[Batch]:
        batch: Batch = []
        room = self._tower.max_patches
        for attachment in attachments:
            for view in self._views(attachment):
                if len(view) > room or (batch and _patches_per_token(attachment) != _patches_per_token(batch[0][0])):
                    yield batch
                    batch, room = [], self._tower.max_patches
                batch.append((attachment, view))
                room -= len(view)
        yield batch

    def _views(self, attachment: Attachment) -> Iterator[Patches]:
        for picture, layout in attachment.pictures():
            yield from to_patches(picture, layout, self._resize_pool)


def _patches_per_token(attachment: Attachment) -> int:
    return attachment.layouts[0].patches_per_token
