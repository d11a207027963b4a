"""Keeps the gateway and the workers running. It loads no GPU driver itself, so none can crash it."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial

from msgspec.structs import replace

from minicpm_runtime.core.engine_options import EngineOptions
from minicpm_runtime.core.specs import GatewaySpec, Placement, WorkerSpec
from minicpm_runtime.core.wire import SHUTDOWN_GRACE_SECONDS, Drain, ProcessStatus, Reload, WorkerDemand, WorkerUpdate
from minicpm_runtime.runtime.supervision.child import Child, spawn
from minicpm_runtime.runtime.supervision.supervised import OnDemand, Supervised


class Supervisor:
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
            name: (OnDemand if placement.role == "vision" else Supervised)(
                placement.first_status, partial(self._launch_worker, placement), hang_seconds, self._publish
            )
            for name, placement in spec.workers.items()
        }
        self.gateway = Supervised(
            ProcessStatus("gateway"), self._launch_gateway, hang_seconds, self._publish, self._on_demand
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
        """Workers go first, so that the gateway can still end each request in flight with an error."""
        self.gateway.let_end()
        await asyncio.gather(*(worker.stop() for worker in self.workers.values()))
        await self.drain(SHUTDOWN_GRACE_SECONDS)
        await self.gateway.stop()

    async def drain(self, seconds: float) -> None:
        """Takes no new requests, and waits for those in flight."""
        self.gateway.let_end()
        if self.gateway.child and self.gateway.status.state == "ready":
            self.gateway.child.send(Drain())
            await asyncio.wait([self.gateway.task], timeout=seconds)

    def reload(self, order: Reload) -> None:
        self._spec = replace(self._spec, serving=order)
        if self.gateway.child:
            self.gateway.child.send(order)

    def _launch_gateway(self) -> AbstractAsyncContextManager[Child]:
        return spawn("gateway", self._spec)

    @asynccontextmanager
    async def _launch_worker(self, placement: Placement) -> AsyncIterator[Child]:
        """Each launch has sockets of its own, in an owner-only folder."""
        taken = 0
        if placement.role == "vision":
            others = self._spec.workers.items()
            residents = [name for name, other in others if other.role == "text" and other.adapter == placement.adapter]
            await asyncio.gather(*(asyncio.shield(self.workers[name].started) for name in residents))
            taken = sum(self.workers[name].budget_bytes for name in residents)
        with tempfile.TemporaryDirectory(prefix="minicpm-") as folder:
            spec = WorkerSpec(placement, placement.applied_to(self._options), folder, taken)
            async with spawn("worker", spec) as child:
                yield child

    def _on_demand(self, demand: WorkerDemand) -> None:
        if isinstance(worker := self.workers[demand.worker], OnDemand):
            worker.obey(demand)

    def _publish(self) -> None:
        if self.gateway.child:
            for name, worker in self.workers.items():
                self.gateway.child.send(WorkerUpdate(name, worker.status, worker.address))
        self._on_change(self)
