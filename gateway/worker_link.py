"""The gateway's end of a ZeroMQ socket to a worker."""

import asyncio
import itertools
import secrets
from collections.abc import AsyncGenerator
from typing import cast

import msgspec
import zmq

from minicpm_runtime.core.conversation import Request
from minicpm_runtime.core.encoding import DetectRequest, EmbedRequest
from minicpm_runtime.core.events import Failed
from minicpm_runtime.core.wire import FINAL_OUTPUTS, Cancel, StepOutputs, Submit, WorkerCommand, WorkerOutput

WorkerRequest = Request | DetectRequest | EmbedRequest

decode_replies = msgspec.msgpack.Decoder(StepOutputs).decode
# A worker outlives a gateway, so a new gateway must not reuse the old one's request ids.
request_ids = itertools.count(secrets.randbits(62))


class Inbox:
    """The replies to one request that its task has not read yet."""

    def __init__(self) -> None:
        self.replies: list[WorkerOutput] = []
        self.has_replies = asyncio.Event()

    def put(self, reply: WorkerOutput) -> None:
        self.replies.append(reply)
        self.has_replies.set()


class WorkerLink:
    """One socket to one worker process, shared by all requests. The event loop reads it directly."""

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

    async def submit(
        self, request: WorkerRequest, command_type: type[Submit] = Submit
    ) -> AsyncGenerator[list[WorkerOutput], None]:
        """Sends a request and yields batches of its replies. Closing the generator early cancels the request."""
        request_id = next(request_ids)
        command = command_type(request_id, msgspec.Raw(msgspec.json.encode(request)))
        inbox = self._inboxes[request_id] = Inbox()
        try:
            self._send(command)
            while inbox.replies or request_id in self._inboxes:
                await inbox.has_replies.wait()
                inbox.has_replies.clear()
                replies, inbox.replies = inbox.replies, []
                yield replies
        finally:
            if self._inboxes.pop(request_id, None):
                self._send(Cancel(request_id))

    def close(self, failure: Failed) -> None:
        """Closes the socket, and ends each unfinished request with `failure`."""
        self._receive()
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close(linger=0)
        for inbox in self._inboxes.values():
            inbox.put(failure)
        self._inboxes.clear()

    def _send(self, command: WorkerCommand) -> None:
        self._socket.send(msgspec.json.encode(command), zmq.NOBLOCK)
        self._receive()  # ZeroMQ's descriptor is edge-triggered, and a send can consume the edge of a reply

    def _receive(self) -> None:
        while cast(int, self._socket.get(zmq.EVENTS)) & zmq.POLLIN:
            for request_id, reply in decode_replies(self._socket.recv()):
                if inbox := self._inboxes.get(request_id):
                    inbox.put(reply)
                    if isinstance(reply, FINAL_OUTPUTS):
                        del self._inboxes[request_id]
