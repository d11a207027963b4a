"""The gateway's end of a ZeroMQ socket to a worker."""

import asyncio
import itertools
import secrets
from collections.abc import AsyncGenerator

import msgspec
import zmq

from minicpm_runtime.core.conversation import Request
from minicpm_runtime.core.events import Failed, Finished
from minicpm_runtime.core.wire import Cancel, Command, StepOutputs, Submit, TokenCount, WorkerOutput

EVENTS, POLLIN, NOBLOCK = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.NOBLOCK)
LAST_REPLIES = (Finished, Failed, TokenCount)

decode_replies = msgspec.msgpack.Decoder(StepOutputs).decode
encode = msgspec.json.Encoder().encode
# A worker outlives a gateway, and must not take a new gateway's keys for the old one's.
keys = itertools.count(secrets.randbits(62))


class Inbox:
    __slots__ = ("replies", "waiter")

    def __init__(self) -> None:
        self.replies: list[WorkerOutput] = []
        self.waiter: asyncio.Future[None] | None = None

    def put(self, reply: WorkerOutput) -> None:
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

    async def ask(self, request: Request) -> AsyncGenerator[list[WorkerOutput], None]:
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
