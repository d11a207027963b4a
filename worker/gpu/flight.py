"""Keeps several steps on the GPU at once, and brings their results back in order."""

from collections import OrderedDict, deque
from concurrent.futures import Future, wait
from typing import NamedTuple

import wgpu

from minicpm_runtime.worker.background import Pool
from minicpm_runtime.worker.gpu import native
from minicpm_runtime.worker.gpu.memory import READBACK, Memory

Plan = list[native.Command]
RECENT_PLANS = 6


class Spare(NamedTuple):
    readback: native.Readback
    command_buffer: Future[native.Handle]


class Flight:
    """A command buffer runs only once, and making one takes the host half as long as a fast GPU takes to run it.

    So when a plan recurs, as in decoding, its next command buffer is finished on a second thread meanwhile.
    """

    def __init__(self, memory: Memory, results: wgpu.GPUBuffer, depth: int) -> None:
        self._depth = depth
        self._idle = [
            native.Readback(memory.device.wgpu, results, memory.allocate(results.size, READBACK))
            for _ in range(depth + RECENT_PLANS)
        ]
        self._busy: deque[native.Readback] = deque()
        self._finisher = Pool(1, "encoder")
        self._recent: OrderedDict[int, tuple[Plan, Spare | None]] = OrderedDict()  # by the plan's id, oldest first

    @property
    def has_room(self) -> bool:
        return len(self._busy) < self._depth

    @property
    def has_results(self) -> bool:
        return bool(self._busy) and self._busy[0].ready

    def launch(self, plan: Plan) -> None:
        recurs, spare = self._recent.pop(id(plan), (None, None))
        readback = spare.readback if spare else self._idle.pop()
        readback.launch(spare.command_buffer.result() if spare else native.finish(readback.record(plan)))
        self._busy.append(readback)
        self.drop_spares(keep=RECENT_PLANS - 1)
        self._recent[id(plan)] = plan, self._make_spare(plan) if recurs else None

    def collect(self) -> bytes:
        """Waits for the oldest step."""
        self._idle.append(self._busy.popleft())
        return self._idle[-1].read()

    def drop_spares(self, keep: int = 0) -> None:
        """Call this before freeing a buffer that a plan uses."""
        while len(self._recent) > keep:
            _, (_, spare) = self._recent.popitem(last=False)
            if spare:
                wait([spare.command_buffer])
                self._idle.append(spare.readback)

    def close(self) -> None:
        self._finisher.shutdown()
        self.drop_spares()

    def _make_spare(self, plan: Plan) -> Spare:
        readback = self._idle.pop()
        return Spare(readback, self._finisher.submit(native.finish, readback.record(plan)))
