"""Keeps the gateway and the workers running. It loads no GPU driver itself, so none can crash it."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from minicpm_runtime.core.engine_options import EngineOptions
from minicpm_runtime.core.specs import GatewaySpec, Placement, WorkerSpec
from minicpm_runtime.core.wire import (
    SHUTDOWN_GRACE_SECONDS,
    Drain,
    LoadWorker,
    ProcessStatus,
    Reload,
    UnloadWorker,
    WorkerUpdate,
)
from minicpm_runtime.runtime.supervision.child import Child, spawn
from minicpm_runtime.runtime.supervision.supervised_process import OnDemandProcess, SupervisedProcess


class Supervisor:
    """Starts the processes on entering its block, and stops them on leaving it."""

    def __init__(
        self,
        spec: GatewaySpec,
        options: EngineOptions,
        hang_seconds: float | None = None,
        on_change: Callable[["Supervisor"], None] = lambda _: None,
    ) -> None:
        self._spec = spec
        self._options = options
        self._on_change = on_change
        self.workers = {
            name: (OnDemandProcess if placement.on_demand else SupervisedProcess)(
                placement.initial_status,
                partial(self._launch_worker, placement),
                hang_seconds,
                self._publish,
                on_crash=self._leave_dawn,
            )
            for name, placement in spec.workers.items()
        }
        self.gateway = SupervisedProcess(
            ProcessStatus("gateway"), self._launch_gateway, hang_seconds, self._publish, self._on_worker_request
        )

    async def __aenter__(self) -> "Supervisor":
        """Returns once requests can be served."""
        try:
            await asyncio.gather(*(process.started for process in (self.gateway, *self.workers.values())))
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        """Stops the workers first, so that the gateway can still end each request in flight with an error."""
        self.gateway.disable_restart()
        await asyncio.gather(*(worker.stop() for worker in self.workers.values()))
        await self.drain(SHUTDOWN_GRACE_SECONDS)
        await self.gateway.stop()

    async def drain(self, seconds: float) -> None:
        """Tells the gateway to take no new requests, and waits for those in flight."""
        self.gateway.disable_restart()
        if self.gateway.child and self.gateway.status.state == "ready":
            self.gateway.child.send(Drain())
            await asyncio.wait([self.gateway.task], timeout=seconds)

    def reload(self, config: Reload) -> None:
        self._spec = replace(self._spec, config=config)
        if self.gateway.child:
            self.gateway.child.send(config)

    def _launch_gateway(self) -> AbstractAsyncContextManager[Child]:
        for worker in self.workers.values():  # an open connection outlives a socket file, but a new one needs it
            worker.restart_if_unreachable()
        return spawn("gateway", self._spec)

    @asynccontextmanager
    async def _launch_worker(self, placement: Placement) -> AsyncIterator[Child]:
        """Spawns a worker, with a new owner-only folder for its sockets."""
        taken = 0
        if placement.role == "vision":
            others = self._spec.workers.items()
            residents = [name for name, other in others if other.role == "text" and other.adapter == placement.adapter]
            await asyncio.gather(*(asyncio.shield(self.workers[name].started) for name in residents))
            taken = sum(self.workers[name].budget_bytes for name in residents)
        Path(tempfile.gettempdir()).mkdir(mode=0o700, parents=True, exist_ok=True)  # a cleaner may have removed it
        with tempfile.TemporaryDirectory(prefix="minicpm-") as folder:
            spec = WorkerSpec(placement, placement.applied_to(self._options), folder, taken)
            async with spawn("worker", spec) as child:
                yield child

    def _leave_dawn(self, crashed: ProcessStatus) -> bool:
        """Puts later workers on wgpu, if the one that crashed may have been on Dawn. Returns whether that is new."""
        known_not_on_dawn = crashed.adapter is not None and crashed.adapter.webgpu != "dawn"
        if known_not_on_dawn or self._options.webgpu != "auto" or self._options.dawn_crashed:
            return False
        self._options = replace(self._options, dawn_crashed=True)
        return True

    def _on_worker_request(self, request: LoadWorker | UnloadWorker) -> None:
        if isinstance(worker := self.workers[request.worker], OnDemandProcess):
            worker.handle(request)

    def _publish(self) -> None:
        """Tells the gateway and the daemon's record the state of every worker."""
        if self.gateway.child:
            for name, worker in self.workers.items():
                self.gateway.child.send(WorkerUpdate(name, worker.status, worker.address))
        self._on_change(self)
