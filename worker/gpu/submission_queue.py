"""Keeps several submissions in flight on the GPU, and reads their results back in order."""

from collections import OrderedDict, deque
from collections.abc import Iterator
from concurrent.futures import Future, wait
from typing import NamedTuple

import wgpu

from minicpm_runtime.worker.background import ThreadPool
from minicpm_runtime.worker.gpu.memory import READBACK, Memory
from minicpm_runtime.worker.gpu.readback import Readback
from minicpm_runtime.worker.gpu.webgpu.implementation import Command, Handle

Commands = list[Command]
RECENT_COMMAND_LISTS = 6
FIRST_PART = 0.25  # of a list of commands, which keeps a fast GPU busy while the rest is submitted


def readback_count(depth: int) -> int:
    """Returns how many readback buffers a queue of this depth allocates."""
    return depth + RECENT_COMMAND_LISTS


class PreEncoded(NamedTuple):
    """A command buffer that is encoded ahead of its submission, with the buffer that it copies its results to."""

    readback: Readback
    command_buffers: Future[list[Handle]]


class SubmissionQueue:
    """Submits lists of commands, at most `depth` at a time.

    A command buffer runs only once, and encoding one takes the host half as long as a fast GPU takes to run it. So when
    the same list recurs, as in decoding, its next command buffer is encoded ahead on a second thread.
    """

    def __init__(self, memory: Memory, results: wgpu.GPUBuffer, depth: int) -> None:
        self._webgpu = memory.device.webgpu
        self._device = memory.device.handle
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
        earlier_commands, pre_encoded = self._recent.pop(id(commands), (None, None))
        readback = pre_encoded.readback if pre_encoded else self._idle.pop()
        gpu_is_idle = not self._busy
        if pre_encoded:
            readback.submit(pre_encoded.command_buffers.result())
        else:
            readback.submit(map(self._webgpu.finish, self._encode(readback, commands, gpu_is_idle)))
        self._busy.append(readback)
        self.drop_pre_encoded(keep=RECENT_COMMAND_LISTS - 1)
        # The last command buffer to be encoded ahead never runs, so the library must be able to free it.
        encode_ahead = earlier_commands and self._webgpu.frees_unsubmitted
        self._recent[id(commands)] = commands, self._pre_encode(commands, gpu_is_idle) if encode_ahead else None

    def collect(self) -> bytes:
        """Waits for the oldest submission, and returns its results."""
        self._idle.append(self._busy.popleft())
        return self._idle[-1].read()

    def drop_pre_encoded(self, keep: int = 0) -> None:
        """Drops the command buffers that were encoded ahead. Call it before freeing a buffer that they use."""
        while len(self._recent) > keep:
            _, (_, pre_encoded) = self._recent.popitem(last=False)
            if pre_encoded:
                wait([pre_encoded.command_buffers])
                self._idle.append(pre_encoded.readback)

    def close(self) -> None:
        self._encoding_thread.shutdown()
        self.drop_pre_encoded()

    def _encode(self, readback: Readback, commands: Commands, gpu_is_idle: bool) -> Iterator[Handle]:
        """Yields encoders for the commands. Where submitting is slow, an idle GPU gets the first part to start on."""
        first = int(len(commands) * FIRST_PART) if gpu_is_idle and self._webgpu.records_at_submit else 0
        if first:
            yield self._webgpu.encode(self._device, commands[:first])
        yield readback.encode(commands[first:])

    def _pre_encode(self, commands: Commands, gpu_is_idle: bool) -> PreEncoded:
        readback = self._idle.pop()
        encoders = list(self._encode(readback, commands, gpu_is_idle))
        return PreEncoded(readback, self._encoding_thread.submit(list, map(self._webgpu.finish, encoders)))
