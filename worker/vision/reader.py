"""Turns media into embeddings: threads decode them, and the thread that owns the device runs the tower."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from cachetools import LRUCache

from minicpm_runtime.core.conversation import Media
from minicpm_runtime.core.errors import InvalidRequestError
from minicpm_runtime.worker.background import Pool
from minicpm_runtime.worker.gpu.vision_tower import Embeddings, VisionTower
from minicpm_runtime.worker.vision.attachments import Attachment, digest_of, name_of, survey
from minicpm_runtime.worker.vision.patches import STRIPS, Patches, cut

MAX_VISUAL_TOKENS = 65_536  # in one request
CACHE_BYTES = 512 << 20  # twice what one request can hold

T = TypeVar("T")
Task = Generator[Future[Any] | None, None, T]  # yields what it waits for, or None to let other work have a turn
Batch = list[tuple[Attachment, Patches]]


def result_of(future: Future[T]) -> Task[T]:
    try:
        yield future
        return future.result()
    finally:
        future.cancel()


class Reader:
    def __init__(self, tower: VisionTower) -> None:
        self._tower = tower
        self._read_before = LRUCache[bytes, Attachment](CACHE_BYTES, getsizeof=lambda read: read.held_bytes)
        self._lock = threading.Lock()
        self._tower_line: deque[Batch] = deque()
        # Apart, so that a long video never holds up a question about a picture that has been read.
        self._surveyors, self._decoders = Pool(2, "survey"), Pool(2, "decode")
        self._resizers = Pool(STRIPS, "resize")

    def survey(self, media: Sequence[Media]) -> list[Attachment]:
        """One attachment for each, the same one for equal content. Safe from any thread."""
        known: dict[bytes, Attachment] = {}
        attachments, tokens = [], 0
        for number, item in enumerate(media, 1):
            digest, name = digest_of(item), name_of(item, number)
            with self._lock:
                found = known.get(digest) or self._read_before.get(digest)
            known[digest] = found or survey(item, digest, name)
            attachments.append(known[digest])
            tokens += sum(known[digest].view_tokens)
            if tokens > MAX_VISUAL_TOKENS:
                raise InvalidRequestError(
                    f"prompt is too long: {tokens} tokens > {MAX_VISUAL_TOKENS} maximum for images, pages and frames, "
                    f"which {name} passes. Send fewer, or lower their detail.",
                    "messages",
                )
        return attachments

    def aside(self, work: Callable[[], T]) -> Task[T]:
        """Runs a survey, and what goes with it, off the device's thread."""
        return result_of(self._surveyors.submit(work))

    def read(self, attachments: Iterable[Attachment]) -> Task[None]:
        """Gives every attachment its rows. Decoding stays one batch ahead of the tower, however long the file."""
        unread = [attachment for attachment in dict.fromkeys(attachments) if attachment.reel]
        if not unread:
            return
        batches = self._batches(unread)
        following = self._decoders.submit(next, batches, None)
        while batch := (yield from result_of(following)):
            following = self._decoders.submit(next, batches, None)
            for (attachment, _), rows in zip(batch, (yield from self._encode(batch)), strict=True):
                attachment.rows.append(rows)
                if len(attachment.rows) == len(attachment.view_tokens):
                    attachment.reel = None
                    self._remember(attachment)

    def close(self) -> None:
        for pool in self._surveyors, self._decoders, self._resizers:
            pool.shutdown(wait=False, cancel_futures=True)

    def _remember(self, attachment: Attachment) -> None:
        if attachment.held_bytes <= CACHE_BYTES:
            with self._lock:
                self._read_before[attachment.digest] = attachment

    def _encode(self, batch: Batch) -> Task[list[Embeddings]]:
        self._tower_line.append(batch)
        try:
            while self._tower_line[0] is not batch:
                yield None
            return (yield from self._tower.encode([patches for _, patches in batch], _mode(batch[0][0])))
        finally:
            self._tower_line = deque(waiting for waiting in self._tower_line if waiting is not batch)

    def _batches(self, attachments: list[Attachment]) -> Iterator[Batch]:
        batch: Batch = []
        room = self._tower.max_patches
        for attachment in attachments:
            for view in self._views(attachment):
                if len(view) > room or (batch and _mode(attachment) != _mode(batch[0][0])):
                    yield batch
                    batch, room = [], self._tower.max_patches
                batch.append((attachment, view))
                room -= len(view)
        yield batch

    def _views(self, attachment: Attachment) -> Iterator[Patches]:
        for picture, layout in attachment.pictures():
            yield from cut(picture, layout, self._resizers)


def _mode(attachment: Attachment) -> int:
    return attachment.layouts[0].patches_per_token
