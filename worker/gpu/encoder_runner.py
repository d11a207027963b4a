"""Runs an encoder on the GPU: packs sequences of tokens into one batch, and reads the results back."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minicpm_runtime.core.errors import DeviceError, DeviceLostError
from minicpm_runtime.worker.background import ThreadPool
from minicpm_runtime.worker.gpu.device import shared_device, short_message
from minicpm_runtime.worker.gpu.encoder_graph import MAX_SEQUENCES, SIZE_CLASSES, EncoderBatch, EncoderGraph
from minicpm_runtime.worker.gpu.kernel_configs import round_up
from minicpm_runtime.worker.gpu.step_buffer import ENTRIES_OFFSET, ENTRY_BYTES
from minicpm_runtime.worker.gpu.submission_queue import SubmissionQueue
from minicpm_runtime.worker.gpu.webgpu.implementation import Command

BATCHES_IN_FLIGHT = 2
CACHED_COMMAND_LISTS = 64
COMPILER_THREADS = 8
TOKEN_ROUNDING = 8

Tokens = Sequence[int] | NDArray[np.int64]
Results = NDArray[np.float32]


class EncoderRunner:
    """Launches batches without waiting for them, so that the host prepares the next while the GPU works."""

    def __init__(self, graph: EncoderGraph[Any]) -> None:
        self.graph = graph
        self.memory = memory = graph.memory
        self._queue = SubmissionQueue(memory, graph.buffers["results"], BATCHES_IN_FLIGHT)
        self._in_flight: deque[Future[bytes]] = deque()
        self._commands = lru_cache(CACHED_COMMAND_LISTS)(self._build_commands)
        self._operations = list(graph.operations())

    def compile(self) -> None:
        """Compiles every kernel now, so that no request waits for one."""
        batches = [EncoderBatch(1, size, size) for size in (*SIZE_CLASSES, self.graph.max_tokens)]
        with ThreadPool(COMPILER_THREADS, "compiler") as pool:
            list(pool.map(lambda operation: [operation(batch) for batch in batches], self._operations))

    def launch(self, sequences: Sequence[Tokens]) -> Callable[[], Results]:
        """Starts a batch. Returns a function that waits for its results: a row for each token, or each sequence."""
        if not self._queue.has_room:
            self._collect_oldest()
        with self._reporting_loss():
            batch = self._upload(sequences)
            # With sizes rounded up, short queries share a few lists of commands, which the queue encodes ahead.
            rounded = (round_up(size, TOKEN_ROUNDING) for size in (batch.tokens, batch.longest))
            self._queue.launch(self._commands(EncoderBatch(batch.sequences, *rounded)))
        self._in_flight.append(data := Future[bytes]())
        return partial(self._results, data, batch)

    @contextmanager
    def _reporting_loss(self) -> Iterator[None]:
        try:
            yield
        except (self.memory.device.webgpu.error, DeviceError) as error:
            shared_device.cache_clear()
            raise DeviceLostError(f"The GPU device was lost. Try again. ({short_message(error)})") from error

    def _build_commands(self, batch: EncoderBatch) -> list[Command]:
        return [command for operation in self._operations for command in operation(batch)]

    def _upload(self, sequences: Sequence[Tokens]) -> EncoderBatch:
        """Writes the batch as wgsl/step.wgsl describes it. Kernels may run without bounds checks, so this checks."""
        graph, ids = self.graph, np.concatenate(sequences)
        sizes = np.array([len(sequence) for sequence in sequences], np.uint32)
        starts = sizes.cumsum(dtype=np.uint32) - sizes
        fits = len(sizes) <= MAX_SEQUENCES and len(ids) <= graph.max_tokens and sizes.max() <= graph.window
        if not (fits and sizes.all() and ids.min() >= 0 and ids.max() < graph.config.vocab):
            raise ValueError("the batch does not fit the encoder")
        step = np.zeros((ENTRIES_OFFSET + len(ids) * ENTRY_BYTES) // 4, np.uint32)
        step[1] = len(ids)
        entries = step[ENTRIES_OFFSET // 4 :].reshape(len(ids), -1)
        entries[:, 0], entries[:, 1] = ids, np.arange(len(ids)) - starts.repeat(sizes)
        self.memory.write(graph.buffers["batch"], 0, step)
        self.memory.write(graph.buffers["sequences"], 0, np.stack([starts, sizes], axis=1))
        return EncoderBatch(len(sizes), len(ids), int(sizes.max()))

    def _collect_oldest(self) -> None:
        with self._reporting_loss():
            data = self._queue.collect()
        self._in_flight.popleft().set_result(data)

    def _results(self, data: Future[bytes], batch: EncoderBatch) -> Results:
        while not data.done():
            self._collect_oldest()
        results = self.graph.read_results(np.frombuffer(data.result(), np.float32), batch)
        if not np.isfinite(results).all():
            raise DeviceError("The model gave a result that is not finite. Check its file, and the GPU's driver.")
        return results
