"""Runs the vision encoder in short submissions, so that the language model's steps fit between them."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.formats.projector import Patches, ProjectorConfig
from minicpm_runtime.worker.background import ThreadPool
from minicpm_runtime.worker.gpu.memory import READBACK, Memory
from minicpm_runtime.worker.gpu.readback import Readback
from minicpm_runtime.worker.gpu.tuning import Tuning
from minicpm_runtime.worker.gpu.vision_graph import Operation, VisionBatch, VisionGraph, Work
from minicpm_runtime.worker.gpu.vision_workspace import MERGE_FACTORS, VisionWorkspace, batch_patches
from minicpm_runtime.worker.gpu.webgpu.implementation import Command, Poll

SUBMISSIONS_IN_FLIGHT = 2
COMPILING_THREADS = 32  # most of them wait for a kernel that another layer shares

ViewRows = NDArray[np.float32]  # one view's embeddings, a row for each token


class VisionTower:
    """Encodes views of images. Kernels compile on first use, since a request is already waiting when it loads."""

    def __init__(self, memory: Memory, tuning: Tuning, file: GgufFile, on_bytes: Callable[[int], None]) -> None:
        self.config = ProjectorConfig.from_gguf(file)
        self.max_patches = batch_patches(self.config, memory.device.limits)
        self._memory = memory
        self._workspace = VisionWorkspace(memory, tuning, self.config)
        self._workspace.upload(file, on_bytes)
        self._compiled: set[tuple[int, int]] = set()
        self._operations = cache(self._plan)
        self._readback = cache(self._make_readback)
        self._submission_multiplications = tuning.vision_submission_multiplications(memory.device.limits.matrix_cores)

    def encode(self, views: Sequence[Patches], patches_per_token: int) -> Generator[None, None, list[ViewRows]]:
        """Returns each view's embeddings, yielding after every submission. Only one call may be under way at a time."""
        sizes = np.array([len(view) for view in views], np.uint32)
        batch = VisionBatch(len(views), int(sizes.sum()), int(sizes.max()))
        if batch.patches > self.max_patches:  # kernels may run without bounds checks
            raise ValueError(f"{batch.patches} patches do not fit a batch of {self.max_patches}")
        self._upload_views(views, sizes)
        device = self._memory.device
        in_flight: deque[Poll] = deque()
        commands: list[Command] = []
        multiplications = 0
        for work in self._work(batch, patches_per_token):
            if multiplications >= self._submission_multiplications:
                if len(in_flight) == SUBMISSIONS_IN_FLIGHT:
                    in_flight.popleft()(True)
                in_flight.append(device.run(commands))
                commands, multiplications = [], 0
                yield
            commands += work.commands
            multiplications += work.multiplications
        readback = self._readback(patches_per_token)
        readback.submit([device.webgpu.finish(readback.encode(commands))])
        rows = np.frombuffer(readback.read(), np.float32).reshape(-1, self.config.output)
        return [part.copy() for part in np.split(rows, sizes.cumsum() // patches_per_token)[:-1]]

    def _work(self, batch: VisionBatch, patches_per_token: int) -> Iterator[Work]:
        """Returns each operation's dispatches. For a new class of size, their kernels compile side by side."""
        operations = self._operations(patches_per_token)
        size_class = patches_per_token, (batch.patches - 1).bit_length()
        if size_class in self._compiled:
            return (operation(batch) for operation in operations)
        with ThreadPool(COMPILING_THREADS) as pool:
            work = list(pool.map(lambda operation: operation(batch), operations))
        self._compiled.add(size_class)
        return iter(work)

    def _upload_views(self, views: Sequence[Patches], sizes: NDArray[np.uint32]) -> None:
        buffers, write = self._workspace.buffers, self._memory.write
        starts = sizes.cumsum(dtype=np.uint32) - sizes
        for view, start in zip(views, starts, strict=True):
            write(buffers["patches"], int(start) * view.itemsize, view.view(np.uint8))
        write(buffers["views"], 0, np.stack([starts, sizes], axis=1))
        for merge_factor in MERGE_FACTORS:
            header = np.array([0, sizes.sum() // merge_factor], np.uint32)  # see wgsl/step.wgsl
            write(buffers[f"batch{merge_factor}"], 0, header)

    def _plan(self, patches_per_token: int) -> list[Operation]:
        return list(VisionGraph(self._workspace, self.config).operations(patches_per_token))

    def _make_readback(self, patches_per_token: int) -> Readback:
        size = 4 * self.config.output * self.max_patches // patches_per_token
        buffer = self._memory.allocate(size, READBACK)
        return Readback(self._memory.device, self._workspace.buffers["embeddings"], buffer)
