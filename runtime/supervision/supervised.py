"""One process across its restarts."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

from msgspec.structs import replace

from minicpm_runtime.core.errors import MiniCPMError
from minicpm_runtime.core.logs import log
from minicpm_runtime.core.wire import Address, Heartbeat, Loading, ProcessStatus, Ready, WorkerDemand
from minicpm_runtime.runtime.supervision.child import Child

HANG_SECONDS = 30.0
LOADING_HANG_SECONDS = 300.0  # a driver may compile shaders for minutes
STABLE_SECONDS = 10.0  # a process that served this long has its earlier failures forgiven
CRASH_LOOP_FAILURES = 3
FIRST_DELAY, LONGEST_DELAY = 0.125, 30.0
LONGEST_DELAY_AFTER_SERVING = 2.0  # one bad request must not keep a model that loads well away for long


class Supervised:
    """Always running. A failure before it first serves is the user's to fix, and is not retried."""

    def __init__(
        self,
        status: ProcessStatus,
        launch: Callable[[], AbstractAsyncContextManager[Child]],
        hang_seconds: float | None,
        on_change: Callable[[], None],
        on_demand: Callable[[WorkerDemand], None] = lambda _: None,
    ) -> None:
        self.status = status
        self.address: Address | None = None
        self.child: Child | None = None
        self.budget_bytes = 0  # as it last served: it will take as much again
        self.started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._launch = launch
        self._hang_seconds = hang_seconds
        self._on_change = on_change
        self._on_demand = on_demand
        self._failures_in_a_row = 0
        self._delay = 0.0
        self._ready_since = 0.0
        self._restart = True
        self.task = asyncio.create_task(self._run())

    def let_end(self) -> None:
        self._restart = False

    async def stop(self) -> None:
        self.task.cancel()
        self.address = None
        self._update(state="stopped", pid=None)
        await asyncio.wait([self.task])

    async def _run(self) -> None:
        while self._restart:
            await self._live_once()
            if self._restart:
                await asyncio.sleep(self._delay)

    async def _live_once(self) -> None:
        try:
            async with self._launch() as child:
                await self._watch(child)
        except Exception as error:  # whatever went wrong, the caller's loop must go on
            self._fail(str(error))

    async def _watch(self, child: Child) -> None:
        """Reports a failure before the child is reaped, so that its requests hear at once."""
        self.child = child
        self._update(pid=child.pid, stage=None, loaded_percent=0, restarts=self.status.failures)
        try:
            while True:
                match report := await child.next_report(self._patience()):
                    case Loading(stage, percent):
                        self._update(stage=stage, loaded_percent=percent)
                    case Heartbeat(memory):
                        self._update(memory=memory)
                    case Ready():
                        self._serve(report)
                    case WorkerDemand():
                        self._on_demand(report)
        except MiniCPMError as error:
            self._fail(str(error))
        finally:
            self.child = None

    def _patience(self) -> float:
        if self.status.state not in ("ready", "unloading"):
            return LOADING_HANG_SECONDS
        # A software adapter compiles each kernel on first use, and a CPU may take minutes over one image.
        on_cpu = self.status.adapter and self.status.adapter.kind == "CPU"
        return self._hang_seconds or (LOADING_HANG_SECONDS if on_cpu else HANG_SECONDS)

    def _serve(self, ready: Ready) -> None:
        self.address = ready.address
        self.budget_bytes = ready.memory.budget_bytes if ready.memory else 0
        self._ready_since = time.monotonic()
        self._update(
            state="ready",
            stage=None,
            loaded_percent=100,
            adapter=ready.adapter,
            memory=ready.memory,
            context_window=ready.context_window,
        )
        if self.started.done():
            log.info("ready", role=self.status.role, model=self.status.model, pid=self.status.pid)
        else:
            self.started.set_result(None)

    def _fail(self, cause: str) -> None:
        if not self.started.done():
            self._restart = False
            self.started.set_exception(MiniCPMError(cause))
        if not self._restart:
            return
        served = self.status.state == "ready"
        if served and time.monotonic() - self._ready_since >= STABLE_SECONDS:
            self._failures_in_a_row, self._delay = 0, 0.0
        self._failures_in_a_row += 1
        self._delay = min(2 * self._delay or FIRST_DELAY, LONGEST_DELAY_AFTER_SERVING if served else LONGEST_DELAY)
        self._record_failure("crash_loop" if self._failures_in_a_row >= CRASH_LOOP_FAILURES else "restarting", cause)

    def _record_failure(self, state: str, cause: str) -> None:
        self.address = None
        failures = self.status.failures + 1
        self._update(state=state, pid=None, stage=None, memory=None, last_error=cause, failures=failures)
        log.error(state, role=self.status.role, model=self.status.model, cause=cause, failures=failures)

    def _update(self, **changes: Any) -> None:
        if (status := replace(self.status, **changes)) != self.status:
            self.status = status
            self._on_change()


class OnDemand(Supervised):
    """Running only while the gateway wants it. After a failure it is the next request that tries again."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._wanted = asyncio.Event()
        self.started.set_result(None)

    def obey(self, demand: WorkerDemand) -> None:
        if demand.done_with is None:
            self._wanted.set()
        elif demand.done_with == self.address and self.child:
            self._wanted.clear()
            self.address = None
            self._update(state="unloading")
            self.child.let_go()

    async def _run(self) -> None:
        while True:
            await self._wanted.wait()
            self._update(state="loading")
            await self._live_once()
            await asyncio.sleep(FIRST_DELAY)

    def _fail(self, cause: str) -> None:
        if self.status.state == "unloading":
            self._update(state="unloaded", pid=None, memory=None, loaded_percent=0)
            log.info("unloaded", role=self.status.role, model=self.status.model)
        else:
            self._wanted.clear()
            self._record_failure("unloaded", cause)
