"""Presents the supervised worker processes to the router as targets."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import aclosing, suppress
from contextvars import Context
from typing import TypeVar, cast

import msgspec
from cachetools import LRUCache

from minicpm_runtime.core.conversation import JsonObject, Request
from minicpm_runtime.core.encoding import DetectedToken, Detections, DetectRequest, Embeddings, EmbedRequest
from minicpm_runtime.core.errors import UnavailableError
from minicpm_runtime.core.events import Batches, Event, Failed
from minicpm_runtime.core.wire import (
    ON_DEMAND_ROLES,
    Address,
    LoadWorker,
    ProcessStatus,
    Submit,
    TokenCount,
    Tokenize,
    Tokens,
    UnloadWorker,
    WorkerUpdate,
)
from minicpm_runtime.gateway.target import Target
from minicpm_runtime.gateway.worker_link import WorkerLink, WorkerRequest

LOAD_WAIT_SECONDS = 120
REMEMBERED_CONVERSATIONS = 10_000

Reply = TypeVar("Reply", TokenCount, Tokens, Detections, Embeddings)
Links = tuple[WorkerLink, WorkerLink]  # one for generation, and one for token counts
SendToSupervisor = Callable[[LoadWorker | UnloadWorker], None]


class WorkerTarget:
    """A model in one worker, across that worker's restarts. A request that arrives while it loads waits."""

    def __init__(self, status: ProcessStatus) -> None:
        self.status = status
        self.in_flight = 0
        self._address: Address | None = None
        self._links: Links | None = None
        self._not_loading = asyncio.Event()

    @property
    def context_window(self) -> int | None:
        return self.status.context_window

    @property
    def healthy(self) -> bool:
        return self._links is not None

    @property
    def digest(self) -> str | None:
        return self.status.digest

    def update(self, status: ProcessStatus, address: Address | None) -> None:
        self.status = status
        if address != self._address:
            for link in self._links or ():
                link.close(Failed.from_error(self._unavailable()))
            self._address = address
            self._links = None
            if address:
                curve_key = address.curve_key
                self._links = WorkerLink(address.generate, curve_key), WorkerLink(address.count, curve_key)
        if status.state in ("loading", "restarting"):
            self._not_loading.clear()
        else:
            self._not_loading.set()

    async def generate(self, request: Request) -> Batches:
        self._add_in_flight(1)
        try:
            link, _ = self._links or await self._wait_for_links()
            async with aclosing(link.submit(request)) as batches:
                async for batch in batches:
                    yield cast("list[Event]", batch)
        except UnavailableError as error:
            yield [Failed.from_error(error)]
        finally:
            self._add_in_flight(-1)

    async def count_tokens(self, request: Request) -> int:
        return (await self._ask(request, TokenCount)).tokens

    async def tokenize(self, request: Request) -> Tokens:
        return await self._ask(request, Tokens, Tokenize)

    async def detect(self, texts: list[str], threshold: float = 0.5) -> list[list[DetectedToken]]:
        return (await self._ask(DetectRequest(texts, threshold), Detections)).spans

    async def embed(self, inputs: list[str | list[int]]) -> Embeddings:
        return await self._ask(EmbedRequest(inputs), Embeddings)

    async def _ask(self, request: WorkerRequest, reply_type: type[Reply], command_type: type[Submit] = Submit) -> Reply:
        """Sends a request that has a single reply, and returns that reply or raises its failure."""
        self._add_in_flight(1)
        try:
            main_link, count_link = self._links or await self._wait_for_links()
            link = count_link if reply_type in (TokenCount, Tokens) else main_link
            async with aclosing(link.submit(request, command_type)) as batches:
                [reply] = await anext(batches)
        finally:
            self._add_in_flight(-1)
        if isinstance(reply, reply_type):
            return reply
        raise cast("Failed", reply).to_error()

    def _add_in_flight(self, change: int) -> None:
        self.in_flight += change

    async def _wait_for_links(self) -> Links:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._not_loading.wait(), LOAD_WAIT_SECONDS)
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
    """A model whose worker is loaded by a request and unloaded when idle.

    The gateway decides when to unload, since only it knows that no request is on its way to the worker.
    """

    def __init__(self, name: str, status: ProcessStatus, send: SendToSupervisor) -> None:
        super().__init__(status)
        self.idle_seconds = 300.0
        self._name = name
        self._send = send
        self._unloaded_address: Address | None = None
        self._idle_timer: asyncio.TimerHandle | None = None
        self._updated = asyncio.Event()

    @property
    def healthy(self) -> bool:
        return self.status.state != "stopped"

    def update(self, status: ProcessStatus, address: Address | None) -> None:
        super().update(status, None if address == self._unloaded_address else address)
        self._updated.set()
        self._updated.clear()
        self._update_idle_timer()

    def _add_in_flight(self, change: int) -> None:
        self.in_flight += change
        self._update_idle_timer()

    def _update_idle_timer(self) -> None:
        if self._address and not self.in_flight:
            # The timer gets an empty context, or it would keep the last request's images in memory.
            self._idle_timer = self._idle_timer or asyncio.get_running_loop().call_later(
                self.idle_seconds, self._unload, self._address, context=Context()
            )
        elif self._idle_timer:
            self._idle_timer.cancel()
            self._idle_timer = None

    def _unload(self, address: Address) -> None:
        self._unloaded_address = address
        self._send(UnloadWorker(self._name, address))
        self.update(self.status, None)

    async def _wait_for_links(self) -> Links:
        """Waits with no timeout, since a download may take an hour. The supervisor kills a worker that stalls."""
        failures = self.status.failures
        self._send(LoadWorker(self._name))
        while self._links is None:
            if self.status.failures > failures or not self.healthy:
                raise self._unavailable()
            await self._updated.wait()
        return self._links


class Replicas:
    """One model on several adapters. A conversation starts on the least busy, and stays with its KV cache."""

    def __init__(self, workers: list[WorkerTarget]) -> None:
        self._workers = workers
        self._affinity = LRUCache[int, WorkerTarget](REMEMBERED_CONVERSATIONS)

    @property
    def context_window(self) -> int | None:
        return min(filter(None, (worker.context_window for worker in self._workers)), default=None)

    @property
    def healthy(self) -> bool:
        return any(worker.healthy for worker in self._workers)

    @property
    def digest(self) -> str | None:
        """The model file's digest, or None if the workers hold different files, as they may after a new approval."""
        digests = {worker.digest for worker in self._workers if worker.healthy}
        return digests.pop() if len(digests) == 1 else None

    def generate(self, request: Request) -> Batches:
        return self._worker_for(request).generate(request)

    async def count_tokens(self, request: Request) -> int:
        return await self._least_busy().count_tokens(request)

    async def tokenize(self, request: Request) -> Tokens:
        return await self._least_busy().tokenize(request)

    def _worker_for(self, request: Request) -> WorkerTarget:
        opening = next((message for message in request.messages if message.role == "user"), None)
        conversation = hash(msgspec.msgpack.encode(opening))
        worker = self._affinity.get(conversation)
        if worker is None or not worker.healthy:
            worker = self._affinity[conversation] = self._least_busy()
            self._workers.remove(worker)
            self._workers.append(worker)  # round-robin among equally busy workers, to use every cache
        return worker

    def _least_busy(self) -> WorkerTarget:
        return min(self._workers, key=lambda worker: (not worker.healthy, worker.in_flight))


class SupervisedWorkers:
    """All the workers, with one target for each model, kept current by the supervisor's updates."""

    def __init__(self, workers: Mapping[str, ProcessStatus], send: SendToSupervisor) -> None:
        self._workers: dict[str, WorkerTarget] = {}
        self.detector: WorkerTarget | None = None
        self.embedders: dict[str, WorkerTarget] = {}
        by_model: dict[str, list[WorkerTarget]] = {}
        for name, status in workers.items():
            worker = OnDemandTarget(name, status, send) if status.role in ON_DEMAND_ROLES else WorkerTarget(status)
            self._workers[name] = worker
            if status.role == "detector":
                self.detector = worker
            elif status.role == "embedding":
                self.embedders[status.model or name] = worker
            else:
                by_model.setdefault(status.model or name, []).append(worker)
        self.targets: dict[str, Target] = {
            model: Replicas(group) if len(group) > 1 else group[0] for model, group in by_model.items()
        }

    @property
    def ready(self) -> bool:
        return all(target.healthy for target in (*self.targets.values(), self.detector) if target)

    def status(self) -> list[JsonObject]:
        return [msgspec.to_builtins(worker.status) for worker in self._workers.values() if worker.status.listed]

    def update(self, update: WorkerUpdate) -> None:
        self._workers[update.worker].update(update.status, update.address)

    def unload_after(self, idle_seconds: float) -> None:
        for worker in self._workers.values():
            if isinstance(worker, OnDemandTarget):
                worker.idle_seconds = idle_seconds
