"""The supervised workers as targets, over ZeroMQ."""

import asyncio
import itertools
import secrets
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing, suppress
from typing import cast

import msgspec
import zmq

from minicpm_runtime.conversation import JsonObject, Request
from minicpm_runtime.errors import UnavailableError
from minicpm_runtime.events import Event, Failed, Finished
from minicpm_runtime.gateway.target import Target
from minicpm_runtime.wire import Address, Cancel, Command, ProcessStatus, Replies, Reply, Submit, TokenCount, WorkerNews

EVENTS, POLLIN, NOBLOCK = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.NOBLOCK)
LOAD_WAIT_SECONDS = 120
LAST_REPLIES = (Finished, Failed, TokenCount)

decode_replies = msgspec.msgpack.Decoder(Replies).decode
encode = msgspec.json.Encoder().encode
# A worker outlives a gateway, and must not take a new gateway's keys for the old one's.
keys = itertools.count(secrets.randbits(62))


class Inbox:
    __slots__ = ("replies", "waiter")

    def __init__(self) -> None:
        self.replies: list[Reply] = []
        self.waiter: asyncio.Future[None] | None = None

    def put(self, reply: Reply) -> None:
        self.replies.append(reply)
        if self.waiter is not None and not self.waiter.done():
            self.waiter.set_result(None)


class Link:
    """One socket to one worker process. The event loop reads it directly: zmq.asyncio costs far more a message."""

    def __init__(self, endpoint: str, curve_key: bytes | None) -> None:
        self._loop = asyncio.get_running_loop()
        self._inboxes: dict[int, Inbox] = {}
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        self._socket.set(zmq.SNDHWM, 0)  # a request sends two messages at most, and neither may be dropped
        if curve_key:
            public_key, secret_key = zmq.curve_keypair()
            self._socket.set(zmq.CURVE_PUBLICKEY, public_key)
            self._socket.set(zmq.CURVE_SECRETKEY, secret_key)
            self._socket.set(zmq.CURVE_SERVERKEY, curve_key)
        self._socket.connect(endpoint)
        self._loop.add_reader(self._socket.fileno(), self._receive)

    async def ask(self, request: Request) -> AsyncGenerator[list[Reply], None]:
        key = next(keys)
        command = Submit(key, msgspec.Raw(encode(request)))
        inbox = self._inboxes[key] = Inbox()
        try:
            self._send(command)
            while inbox.replies or key in self._inboxes:
                if not inbox.replies:
                    inbox.waiter = self._loop.create_future()
                    await inbox.waiter
                replies, inbox.replies = inbox.replies, []
                yield replies
        finally:
            if self._inboxes.pop(key, None):
                self._send(Cancel(key))

    def close(self, failure: Failed) -> None:
        self._receive()
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close(linger=0)
        for inbox in self._inboxes.values():
            inbox.put(failure)
        self._inboxes.clear()

    def _send(self, command: Command) -> None:
        self._socket.send(encode(command), NOBLOCK)
        self._receive()  # the descriptor signals edges, and a send can swallow one

    def _receive(self) -> None:
        while self._socket.get(EVENTS) & POLLIN:  # type: ignore[operator]
            for key, reply in decode_replies(self._socket.recv()):
                if inbox := self._inboxes.get(key):
                    inbox.put(reply)
                    if isinstance(reply, LAST_REPLIES):
                        del self._inboxes[key]


class WorkerTarget:
    """One model, across the restarts of its worker. A request that comes while it loads waits for it."""

    def __init__(self, model: str) -> None:
        self.status = ProcessStatus("text", model)
        self._address: Address | None = None
        self._links: tuple[Link, Link] | None = None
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
                self._links = Link(address.generate, address.curve_key), Link(address.count, address.curve_key)
        if status.state in ("loading", "restarting"):
            self._settled.clear()
        else:
            self._settled.set()

    async def generate(self, request: Request) -> AsyncGenerator[list[Event], None]:
        try:
            link, _ = self._links or await self._wait_for_links()
        except UnavailableError as error:
            yield [Failed.from_error(error)]
            return
        async with aclosing(link.ask(request)) as batches:
            async for batch in batches:
                yield cast("list[Event]", batch)

    async def count_tokens(self, request: Request) -> int:
        _, link = self._links or await self._wait_for_links()
        async with aclosing(link.ask(request)) as batches:
            [reply] = await anext(batches)
        if isinstance(reply, TokenCount):
            return reply.tokens
        raise cast("Failed", reply).to_error()

    async def _wait_for_links(self) -> tuple[Link, Link]:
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
            case _:
                return UnavailableError(f"{model} is still loading; try again shortly")


class SupervisedWorkers:
    def __init__(self, models: Iterable[str]) -> None:
        self._workers = {model: WorkerTarget(model) for model in models}
        self.targets: dict[str, Target] = dict(self._workers)

    @property
    def ready(self) -> bool:
        return all(worker.healthy for worker in self._workers.values())

    async def status(self) -> list[JsonObject]:
        return [msgspec.to_builtins(worker.status) for worker in self._workers.values()]

    def update(self, news: WorkerNews) -> None:
        self._workers[news.model].update(news.status, news.address)
