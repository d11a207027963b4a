"""Keeps the gateway and the workers running. It loads no GPU driver itself, so none can crash it."""

import asyncio
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any

import structlog
from msgspec.structs import replace

from minicpm_runtime.errors import MiniCPMError
from minicpm_runtime.runtime.child import Child, spawn
from minicpm_runtime.runtime.specs import GatewaySpec, WorkerSpec
from minicpm_runtime.runtime.store import Store
from minicpm_runtime.wire import (
    LAST_WORDS_SECONDS,
    Address,
    Drain,
    Loading,
    ProcessStatus,
    Pulse,
    Ready,
    Reload,
    WorkerNews,
)
from minicpm_runtime.worker.options import EngineOptions

HANG_SECONDS = 30.0
LOADING_HANG_SECONDS = 300.0  # a driver may compile shaders for minutes
STABLE_SECONDS = 10.0  # a process that served this long has its earlier failures forgiven
CRASH_LOOP_FAILURES = 3
FIRST_DELAY, LONGEST_DELAY = 0.125, 30.0
LONGEST_DELAY_AFTER_SERVING = 2.0  # one bad request must not keep a model that loads well away for long

log = structlog.get_logger()


class Supervised:
    """One process across its restarts. A failure before it first serves is the user's to fix, and is not retried."""

    def __init__(
        self,
        status: ProcessStatus,
        launch: Callable[[], AbstractAsyncContextManager[Child]],
        hang_seconds: float,
        on_change: Callable[[], None],
    ) -> None:
        self.status = status
        self.address: Address | None = None
        self.child: Child | None = None
        self.started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._launch = launch
        self._hang_seconds = hang_seconds
        self._on_change = on_change
        self._failures = 0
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
            try:
                async with self._launch() as child:
                    await self._watch(child)
            except Exception as error:  # whatever went wrong, this loop must go on
                self._fail(str(error))
            if self._restart:
                await asyncio.sleep(self._delay)

    async def _watch(self, child: Child) -> None:
        """Reports a failure before the child is reaped, so that its requests hear at once."""
        self.child = child
        self._update(pid=child.pid, loaded_percent=0, restarts=self.status.restarts + self.started.done())
        try:
            while True:
                patience = self._hang_seconds if self.status.state == "ready" else LOADING_HANG_SECONDS
                match await child.next_report(patience):
                    case Loading(percent):
                        self._update(loaded_percent=percent)
                    case Pulse(memory):
                        self._update(memory=memory)
                    case Ready() as ready:
                        self._serve(ready)
        except MiniCPMError as error:
            self._fail(str(error))
        finally:
            self.child = None

    def _serve(self, ready: Ready) -> None:
        self.address = ready.address
        self._ready_since = time.monotonic()
        self._update(
            state="ready",
            loaded_percent=100,
            adapter=ready.adapter,
            memory=ready.memory,
            context_window=ready.context_window,
        )
        if ready.adapter and ready.adapter.software:
            log.warning(
                f"{ready.adapter.name} is a software adapter: the model runs on the CPU, and slowly. "
                "If this machine has a GPU, install its driver."
            )
        if self.started.done():
            log.info("restarted", role=self.status.role, model=self.status.model, pid=self.status.pid)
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
            self._failures, self._delay = 0, 0.0
        self._failures += 1
        self._delay = min(2 * self._delay or FIRST_DELAY, LONGEST_DELAY_AFTER_SERVING if served else LONGEST_DELAY)
        looping = self._failures >= CRASH_LOOP_FAILURES
        self.address = None
        self._update(state="crash_loop" if looping else "restarting", pid=None, memory=None, last_error=cause)
        log.error("restarting", role=self.status.role, model=self.status.model, cause=cause, failures=self._failures)

    def _update(self, **changes: Any) -> None:
        if (status := replace(self.status, **changes)) != self.status:
            self.status = status
            self._on_change()


class Supervisor:
    def __init__(
        self,
        spec: GatewaySpec,
        options: EngineOptions,
        hang_seconds: float = HANG_SECONDS,
        on_change: Callable[["Supervisor"], None] = lambda _: None,
    ) -> None:
        self._spec = spec
        self._on_change = on_change
        self.workers = {
            model: Supervised(
                ProcessStatus("text", model), partial(launch_worker, model, options), hang_seconds, self._publish
            )
            for model in spec.worker_models
        }
        self.gateway = Supervised(ProcessStatus("gateway"), self._launch_gateway, hang_seconds, self._publish)

    async def __aenter__(self) -> "Supervisor":
        """Returns once requests can be served."""
        try:
            await asyncio.gather(*(process.started for process in (self.gateway, *self.workers.values())))
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        """Workers go first, so that the gateway can still end each request in flight with an error."""
        self.gateway.let_end()
        await asyncio.gather(*(worker.stop() for worker in self.workers.values()))
        await self.drain(LAST_WORDS_SECONDS)
        await self.gateway.stop()

    async def drain(self, seconds: float) -> None:
        """Takes no new requests, and waits for those in flight."""
        self.gateway.let_end()
        if self.gateway.child and self.gateway.status.state == "ready":
            self.gateway.child.send(Drain())
            await asyncio.wait([self.gateway.task], timeout=seconds)

    def reload(self, config_text: str, text_model: str | None) -> None:
        self._spec = replace(self._spec, config_text=config_text, text_model=text_model)
        if self.gateway.child:
            self.gateway.child.send(Reload(config_text, text_model))

    def _launch_gateway(self) -> AbstractAsyncContextManager[Child]:
        return spawn("gateway", "minicpm_runtime.gateway.process", self._spec)

    def _publish(self) -> None:
        if self.gateway.child:
            for model, worker in self.workers.items():
                self.gateway.child.send(WorkerNews(model, worker.status, worker.address))
        self._on_change(self)


@asynccontextmanager
async def launch_worker(name: str, options: EngineOptions) -> AsyncIterator[Child]:
    """The file is verified before every launch, and each launch has sockets of its own in an owner-only folder."""
    model = await asyncio.to_thread(Store().verify, name)
    with tempfile.TemporaryDirectory(prefix="minicpm-") as folder:
        spec = WorkerSpec(str(model.path), model.profile, options, folder)
        async with spawn("worker", "minicpm_runtime.worker.process", spec) as child:
            yield child
