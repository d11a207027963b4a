"""Runs one child process, watches its heartbeats, and restarts it with exponential backoff."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from minicpm_runtime.core.errors import MiniCPMError
from minicpm_runtime.core.logs import log
from minicpm_runtime.core.wire import Address, Heartbeat, Loading, LoadWorker, ProcessStatus, Ready, UnloadWorker
from minicpm_runtime.runtime.supervision.child import Child, ChildCrashError

HANG_SECONDS = 30.0
LOADING_HANG_SECONDS = 300.0  # a driver may compile shaders for minutes
STABLE_SECONDS = 10.0  # a process that served this long has its earlier failures forgiven
CRASH_LOOP_FAILURES = 3
FIRST_BACKOFF_SECONDS = 0.125
MAX_BACKOFF_SECONDS = 30.0
MAX_BACKOFF_AFTER_READY_SECONDS = 2.0  # a model that loads well comes back soon after a bad request


class SupervisedProcess:
    """A process that is kept running. If it fails before it is first ready, the user must fix that: no restart."""

    def __init__(
        self,
        status: ProcessStatus,
        launch: Callable[[], AbstractAsyncContextManager[Child]],
        hang_seconds: float | None,
        on_change: Callable[[], None],
        on_worker_request: Callable[[LoadWorker | UnloadWorker], None] = lambda _: None,
        on_crash: Callable[[ProcessStatus], bool] = lambda _: False,
    ) -> None:
        """`on_crash` says whether it changed something, so that even a first start is worth trying again."""
        self.status = status
        self.address: Address | None = None
        self.child: Child | None = None
        self.budget_bytes = 0  # its memory budget when last ready, which it takes again after a restart
        self.started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._launch = launch
        self._hang_seconds = hang_seconds
        self._on_change = on_change
        self._on_worker_request = on_worker_request
        self._on_crash = on_crash
        self._failures_in_a_row = 0
        self._backoff = 0.0
        self._ready_since = 0.0
        self._restart = True
        self.task = asyncio.create_task(self._run())

    def disable_restart(self) -> None:
        self._restart = False

    def restart_if_unreachable(self) -> None:
        """Restarts a worker whose socket files were deleted, as cleaners of temporary folders do."""
        endpoints = (self.address.generate, self.address.count) if self.address else ()
        files = [Path(endpoint.removeprefix("ipc://")) for endpoint in endpoints if endpoint.startswith("ipc://")]
        if self.child and not all(file.exists() for file in files):
            self.child.kill(f"its sockets in {files[0].parent} were deleted")

    async def stop(self) -> None:
        self.task.cancel()
        self.address = None
        self._update(state="stopped", pid=None)
        await asyncio.wait([self.task])

    async def _run(self) -> None:
        while self._restart:
            await self._run_once()
            if self._restart:
                await asyncio.sleep(self._backoff)

    async def _run_once(self) -> None:
        try:
            async with self._launch() as child:
                await self._watch(child)
        except Exception as error:  # whatever went wrong, the caller's loop must go on
            self._fail(str(error))

    async def _watch(self, child: Child) -> None:
        """Handles the child's messages until it fails. The failure is published at once, before the child is reaped."""
        self.child = child
        self._update(pid=child.pid, stage=None, loaded_percent=0, restarts=self.status.failures)
        try:
            while True:
                match message := await child.receive(self._hang_timeout()):
                    case Loading(stage, percent):
                        self._update(stage=stage, loaded_percent=percent)
                    case Heartbeat(memory):
                        self._update(memory=memory)
                    case Ready():
                        self._mark_ready(message)
                    case LoadWorker() | UnloadWorker():
                        self._on_worker_request(message)
        except MiniCPMError as error:
            self._fail(str(error), retry=isinstance(error, ChildCrashError) and self._on_crash(self.status))
        finally:
            self.child = None

    def _hang_timeout(self) -> float:
        if self.status.state not in ("ready", "unloading"):
            return LOADING_HANG_SECONDS
        # A software adapter compiles each kernel on first use, and a CPU may take minutes over one image.
        on_cpu = self.status.adapter and self.status.adapter.kind == "CPU"
        return self._hang_seconds or (LOADING_HANG_SECONDS if on_cpu else HANG_SECONDS)

    def _mark_ready(self, ready: Ready) -> None:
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
            bytes_per_second=ready.bytes_per_second,
            capabilities=ready.capabilities,
            digest=ready.digest,
        )
        if self.started.done():
            log.info("ready", role=self.status.role, model=self.status.model, pid=self.status.pid)
        else:
            self.started.set_result(None)

    def _fail(self, cause: str, retry: bool = False) -> None:
        if not self.started.done() and not retry:
            self._restart = False
            self.started.set_exception(MiniCPMError(cause))
        if not self._restart:
            return
        served = self.status.state == "ready"
        if served and time.monotonic() - self._ready_since >= STABLE_SECONDS:
            self._failures_in_a_row, self._backoff = 0, 0.0
        self._failures_in_a_row += 1
        limit = MAX_BACKOFF_AFTER_READY_SECONDS if served else MAX_BACKOFF_SECONDS
        self._backoff = min(2 * self._backoff or FIRST_BACKOFF_SECONDS, limit)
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


class OnDemandProcess(SupervisedProcess):
    """A worker that runs only while the gateway needs it. After a failure, the next request starts it again."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._wanted = asyncio.Event()
        self.started.set_result(None)

    def handle(self, request: LoadWorker | UnloadWorker) -> None:
        if isinstance(request, LoadWorker):
            self._wanted.set()
        elif request.address == self.address and self.child:
            self._wanted.clear()
            self.address = None
            self._update(state="unloading")
            self.child.ask_to_exit()

    async def _run(self) -> None:
        while True:
            await self._wanted.wait()
            self._update(state="loading")
            await self._run_once()
            await asyncio.sleep(FIRST_BACKOFF_SECONDS)

    def _fail(self, cause: str, retry: bool = False) -> None:
        if self.status.state == "unloading":
            self._update(state="unloaded", pid=None, memory=None, loaded_percent=0)
            log.info("unloaded", role=self.status.role, model=self.status.model)
        else:
            self._wanted.clear()
            self._record_failure("unloaded", cause)
