"""The supervised workers as targets."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing, suppress
from contextvars import Context
from functools import partial
from typing import TYPE_CHECKING, cast

import msgspec
from cachetools import LRUCache

from minicpm_runtime.core.conversation import JsonObject, Request
from minicpm_runtime.core.errors import UnavailableError
from minicpm_runtime.core.events import Event, Failed
from minicpm_runtime.core.wire import Address, ProcessStatus, TokenCount, WorkerDemand, WorkerUpdate
from minicpm_runtime.gateway.target import Target

if TYPE_CHECKING:
    from minicpm_runtime.gateway.worker_link import Link

LOAD_WAIT_SECONDS = 120
REMEMBERED_CONVERSATIONS = 10_000

Links = tuple["Link", "Link"]  # to generate, and to count


class WorkerTarget:
    """One model, across the restarts of its worker. A request that comes while it loads waits for it."""

    def __init__(self, status: ProcessStatus) -> None:
        self.status = status
        self.users = 0
        self._address: Address | None = None
        self._links: Links | None = None
        self._settled = asyncio.Event()

    @property
    def context_window(self) -> int | None:
        return self.status.context_window

    @property
    def healthy(self) -> bool:
        return self._links is not None

    def update(self, status: ProcessStatus, address: Address | None) -> None:
        self.status = status
        if address != self._address:
            for link in self._links or ():
                link.close(Failed.from_error(self._unavailable()))
            self._address = address
            self._links = None
            if address:
                from minicpm_runtime.gateway.worker_link import Link  # a pure gateway never loads ZeroMQ

                self._links = Link(address.generate, address.curve_key), Link(address.count, address.curve_key)
        if status.state in ("loading", "restarting"):
            self._settled.clear()
        else:
            self._settled.set()

    async def generate(self, request: Request) -> AsyncGenerator[list[Event], None]:
        self._count_user(1)
        try:
            link, _ = self._links or await self._wait_for_links()
            async with aclosing(link.ask(request)) as batches:
                async for batch in batches:
                    yield cast("list[Event]", batch)
        except UnavailableError as error:
            yield [Failed.from_error(error)]
        finally:
            self._count_user(-1)

    async def count_tokens(self, request: Request) -> int:
        self._count_user(1)
        try:
            _, link = self._links or await self._wait_for_links()
            async with aclosing(link.ask(request)) as batches:
                [reply] = await anext(batches)
        finally:
            self._count_user(-1)
        if isinstance(reply, TokenCount):
            return reply.tokens
        raise cast("Failed", reply).to_error()

    def _count_user(self, change: int) -> None:
        self.users += change

    async def _wait_for_links(self) -> Links:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._settled.wait(), LOAD_WAIT_SECONDS)
        if self._links is None:
            raise self._unavailable()
        return self._links

    def _unavailable(self) -> UnavailableError:
        model, cause = self.status.model, self.status.last_error
        match self.status.state:
            case "stopped":
                return UnavailableError("the daemon is shutting down")
            case "crash_loop":
                return UnavailableError(f"the worker for {model} keeps failing: {cause}")
            case "restarting":
                return UnavailableError(f"the worker for {model} failed and is restarting; try again. Cause: {cause}")
            case "unloaded":
                return UnavailableError(f"{model}: {cause}")
            case _:
                return UnavailableError(f"{model} is still loading; try again shortly")


class OnDemandTarget(WorkerTarget):
    """Asks for its worker and gives it up. Only the gateway knows that no request is on its way, so it decides."""

    def __init__(self, status: ProcessStatus, demand: Callable[[Address | None], None]) -> None:
        super().__init__(status)
        self.idle_seconds = 300.0
        self._demand = demand
        self._given_up: Address | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._news = asyncio.Event()

    @property
    def healthy(self) -> bool:
        return self.status.state != "stopped"

    def update(self, status: ProcessStatus, address: Address | None) -> None:
        super().update(status, None if address == self._given_up else address)
        self._news.set()
        self._news.clear()
        self._count_user(0)

    def _count_user(self, change: int) -> None:
        self.users += change
        idle = self._address is not None and not self.users
        if idle and not self._timer:
            # In the last request's context, the timer would keep its images.
            self._timer = asyncio.get_running_loop().call_later(self.idle_seconds, self._give_up, context=Context())
        elif not idle and self._timer:
            self._timer.cancel()
            self._timer = None

    def _give_up(self) -> None:
        self._given_up = self._address
        self._demand(self._given_up)
        self.update(self.status, None)

    async def _wait_for_links(self) -> Links:
        """A download may take an hour. The supervisor ends a worker that stops making progress."""
        failures = self.status.failures
        self._demand(None)
        while self._links is None:
            if self.status.failures > failures or not self.healthy:
                raise self._unavailable()
            await self._news.wait()
        return self._links


class Replicas:
    """One model on several adapters. A conversation starts on the least busy, and stays where its cache is."""

    def __init__(self, workers: list[WorkerTarget]) -> None:
        self._workers = workers
        self._homes = LRUCache[int, WorkerTarget](REMEMBERED_CONVERSATIONS)

    @property
    def context_window(self) -> int | None:
        return min(filter(None, (worker.context_window for worker in self._workers)), default=None)

    @property
    def healthy(self) -> bool:
        return any(worker.healthy for worker in self._workers)

    def generate(self, request: Request) -> AsyncGenerator[list[Event], None]:
        return self._home(request).generate(request)

    async def count_tokens(self, request: Request) -> int:
        return await self._least_busy().count_tokens(request)

    def _home(self, request: Request) -> WorkerTarget:
        opening = next((message for message in request.messages if message.role == "user"), None)
        conversation = hash(msgspec.msgpack.encode(opening))
        home = self._homes.get(conversation)
        if home is None or not home.healthy:
            home = self._homes[conversation] = self._least_busy()
            self._workers.remove(home)
            self._workers.append(home)  # equals take turns, so that every adapter's cache is used
        return home

    def _least_busy(self) -> WorkerTarget:
        return min(self._workers, key=lambda worker: (not worker.healthy, worker.users))


class SupervisedWorkers:
    def __init__(self, workers: Mapping[str, ProcessStatus], report: Callable[[WorkerDemand], None]) -> None:
        def demand(name: str, done_with: Address | None) -> None:
            report(WorkerDemand(name, done_with))

        self._workers: dict[str, WorkerTarget] = {}
        by_model: dict[str, list[WorkerTarget]] = {}
        for name, status in workers.items():
            worker = OnDemandTarget(status, partial(demand, name)) if status.role == "vision" else WorkerTarget(status)
            self._workers[name] = worker
            by_model.setdefault(status.model or name, []).append(worker)
        self.targets: dict[str, Target] = {
            model: Replicas(group) if len(group) > 1 else group[0] for model, group in by_model.items()
        }

    @property
    def ready(self) -> bool:
        return all(target.healthy for target in self.targets.values())

    def status(self) -> list[JsonObject]:
        return [msgspec.to_builtins(worker.status) for worker in self._workers.values()]

    def update(self, news: WorkerUpdate) -> None:
        self._workers[news.worker].update(news.status, news.address)

    def unload_after(self, idle_seconds: float) -> None:
        for worker in self._workers.values():
            if isinstance(worker, OnDemandTarget):
                worker.idle_seconds = idle_seconds
