"""Keeps several submissions in flight on the GPU, and reads their results back in order."""

from collections import OrderedDict, deque
from concurrent.futures import Future, wait
from typing import NamedTuple

import wgpu

from minicpm_runtime.worker.background import ThreadPool
from minicpm_runtime.worker.gpu.memory import READBACK, Memory
from minicpm_runtime.worker.gpu.readback import Readback
from minicpm_runtime.worker.gpu.webgpu.implementation import Command, Handle

Commands = list[Command]
RECENT_COMMAND_LISTS = 6


def readback_count(depth: int) -> int:
    """Returns how many readback buffers a queue of this depth allocates."""
    return depth + RECENT_COMMAND_LISTS


class PreEncoded(NamedTuple):
    """A command buffer that is encoded ahead of its submission, with the buffer that it copies its results to."""

    readback: Readback
    command_buffer: Future[Handle]


class SubmissionQueue:
    """Submits lists of commands, at most `depth` at a time.

    A command buffer runs only once, and encoding one takes the host half as long as a fast GPU takes to run it. So when
    the same list recurs, as in decoding, its next command buffer is encoded ahead on a second thread.
    """

    def __init__(self, memory: Memory, results: wgpu.GPUBuffer, depth: int) -> None:
        self._webgpu = memory.device.webgpu
        self._depth = depth
        self._idle = [
            Readback(memory.device, results, memory.allocate(results.size, READBACK))
            for _ in range(readback_count(depth))
        ]
        self._busy: deque[Readback] = deque()
        self._encoding_thread = ThreadPool(1, "encoder")
        # By the id of each list, oldest first. The list is kept too, so that its id is not reused.
        self._recent: OrderedDict[int, tuple[Commands, PreEncoded | None]] = OrderedDict()

    @property
    def has_room(self) -> bool:
        return len(self._busy) < self._depth

    @property
    def has_results(self) -> bool:
        return bool(self._busy) and self._busy[0].ready

    def launch(self, commands: Commands) -> None:
        seen_before, pre_encoded = self._recent.pop(id(commands), (None, None))
        readback = pre_encoded.readback if pre_encoded else self._idle.pop()
        readback.submit(
            pre_encoded.command_buffer.result() if pre_encoded else self._webgpu.finish(readback.encode(commands))
        )
        self._busy.append(readback)
        self.drop_pre_encoded(keep=RECENT_COMMAND_LISTS - 1)
        encode_ahead = seen_before and self._webgpu.frees_unsubmitted  # the last one encoded ahead never runs
        self._recent[id(commands)] = commands, self._pre_encode(commands) if encode_ahead else None

    def collect(self) -> bytes:
        """Waits for the oldest submission, and returns its results."""
        self._idle.append(self._busy.popleft())
        return self._idle[-1].read()

    def drop_pre_encoded(self, keep: int = 0) -> None:
        """Drops the command buffers that were encoded ahead. Call it before freeing a buffer that they use."""
        while len(self._recent) > keep:
            _, (_, pre_encoded) = self._recent.popitem(last=False)
            if pre_encoded:
                wait([pre_encoded.command_buffer])
                self._idle.append(pre_encoded.readback)

    def close(self) -> None:
        self._encoding_thread.shutdown()
        self.drop_pre_encoded()

    def _pre_encode(self, commands: Commands) -> PreEncoded:
        readback = self._idle.pop()
        return PreEncoded(readback, self._encoding_thread.submit(self._webgpu.finish, readback.encode(commands)))
