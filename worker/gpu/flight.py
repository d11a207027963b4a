"""Keeps several steps on the GPU at once, and brings their results back in order."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import wgpu

from minicpm_runtime.worker.gpu import native
from minicpm_runtime.worker.gpu.memory import READBACK, Memory

Plan = list[native.Command]


class Flight:
    """A command buffer runs only once, and making one takes the host nearly as long as a fast GPU takes to run it.

    So when a plan repeats, as it does in decoding, the next command buffer is finished on a second thread meanwhile.
    """

    def __init__(self, memory: Memory, results: wgpu.GPUBuffer, depth: int) -> None:
        self._idle = deque(
            native.Readback(memory.device.wgpu, results, memory.allocate(results.size, READBACK)) for _ in range(depth)
        )
        self._busy: deque[native.Readback] = deque()
        self._finisher = ThreadPoolExecutor(1, "encoder")
        self._last_plan: Plan | None = None
        self._ahead: Future[native.Handle] | None = None

    @property
    def has_room(self) -> bool:
        return bool(self._idle)

    @property
    def has_results(self) -> bool:
        return bool(self._busy) and self._busy[0].ready

    def launch(self, plan: Plan) -> None:
        repeats = plan is self._last_plan
        readback = self._idle.popleft()
        ahead = self._take_ahead()
        self._last_plan = plan
        readback.launch(ahead if ahead and repeats else native.finish(readback.record(plan)))
        self._busy.append(readback)
        if repeats:
            following = (self._idle or self._busy)[0]
            with suppress(RuntimeError):  # pools take no work once the program's main thread has ended
                self._ahead = self._finisher.submit(native.finish, following.record(plan))

    def collect(self) -> bytes:
        """Waits for the oldest step."""
        self._idle.append(self._busy.popleft())
        return self._idle[-1].read()

    def drop_ahead(self) -> None:
        """Call this before freeing a buffer that the last plan uses."""
        self._take_ahead()

    def close(self) -> None:
        self._finisher.shutdown()
        self._ahead = None

    def _take_ahead(self) -> native.Handle | None:
        ahead, self._ahead = self._ahead, None
        return ahead.result() if ahead else None
