"""One HTTP/1.1 request and its response, on a connection that may carry others after it."""

import asyncio
from collections.abc import Callable, Mapping
from typing import cast

from multidict import CIMultiDict

from minicpm_runtime.errors import RequestFailedError

MAX_UNREAD_BYTES = 256 << 10  # past this the server must wait, and a response's head is too long
TIMED_OUT = "upstream_timeout"


def timed_out() -> RequestFailedError:
    return RequestFailedError(504, TIMED_OUT, "The upstream did not finish within its timeout_ms")


def broken(server: str, cause: str) -> RequestFailedError:
    return RequestFailedError(502, "upstream_error", f"The connection to the upstream {server} failed: {cause}")


class Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, server: str) -> None:
        import httptools  # a daemon with only local models never gets here

        self.server = server
        self.response: HttpResponse | None = None
        self.new_parser = httptools.HttpResponseParser
        self._unreadable = httptools.HttpParserError, httptools.HttpParserUpgrade

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self.response is None:
            self.transport.abort()
            return
        try:
            self.response.feed(data)
        except self._unreadable:
            self.response.fail(broken(self.server, "it does not answer in HTTP; check the scheme of its base_url"))

    def connection_lost(self, error: Exception | None) -> None:
        if self.response:
            self.response.feed_end(error)

    def send(self, method: str, target: str, headers: Mapping[str, str], body: bytes) -> "HttpResponse":
        lines = [f"{method} {target} HTTP/1.1", *[f"{name}: {value}" for name, value in headers.items()], "\r\n"]
        head = "\r\n".join(lines).encode(errors="surrogateescape")
        self.response = response = HttpResponse(self, bodiless=method in ("HEAD", "CONNECT"))
        if head.count(b"\n") != len(lines) or head.count(b"\r") != len(lines):
            response.fail(broken(self.server, "a header holds a line break"))
        elif self.transport.is_closing():
            response.feed_end(None)
        else:
            self.transport.writelines((head, body))
        return response


class HttpResponse:
    """Whatever waits here raises RequestFailedError if the connection breaks. The `on_` methods are the parser's."""

    def __init__(self, connection: Connection, bodiless: bool) -> None:
        self.status = 0
        self.headers: CIMultiDict[str] = CIMultiDict()
        self.ended = False  # the whole body has arrived
        self.on_release: Callable[[Connection], None] | None = None  # takes a connection that can be used again
        self.timer: asyncio.TimerHandle | None = None
        self._connection = connection
        self._bodiless = bodiless
        self._keeps_alive = False
        self._pieces: list[bytes] = []
        self._unread = 0
        self._failure: RequestFailedError | None = None
        self._waiter: asyncio.Future[None] | None = None
        self.on_body = self._pieces.append  # a stream has a chunk for each token, so no Python runs for one
        self._parser = connection.new_parser(self)

    async def wait_for_head(self) -> None:
        while not self.status:
            await self._more()

    async def wait_for_end(self) -> None:
        while not self.ended:
            await self._more()

    async def read(self) -> bytes:
        """All that has arrived, which is nothing only at the end."""
        while not (self._pieces or self.ended):
            await self._more()
        data = b"".join(self._pieces)
        self._pieces.clear()
        self._resume()
        return data

    def release(self) -> None:
        """Closes the connection if the body is unfinished, which stops the server's work."""
        if self.timer:
            self.timer.cancel()
        connection = self._connection
        if connection.response is not self:
            return
        self._resume()
        connection.response = None
        del self._parser  # it refers back to this object
        if self._keeps_alive and self.on_release and not connection.transport.get_write_buffer_size():
            self.on_release(connection)
        else:
            connection.transport.abort()

    def feed(self, data: bytes) -> None:
        self._parser.feed_data(data)
        self._unread += len(data)
        if self._unread > MAX_UNREAD_BYTES and not self.status:
            self.fail(broken(self._connection.server, "its headers are too long"))
        elif self._unread > MAX_UNREAD_BYTES >= self._unread - len(data):
            self._connection.transport.pause_reading()
        self._wake()

    def feed_end(self, error: Exception | None) -> None:
        self._keeps_alive = False
        framed = "content-length" in self.headers or "transfer-encoding" in self.headers
        self.ended |= bool(self.status and not (framed or error or self._failure))
        self.fail(broken(self._connection.server, type(error).__name__ if error else "it was closed early"))

    def fail(self, failure: RequestFailedError) -> None:
        self._failure, self._keeps_alive = self._failure or failure, False
        self._connection.transport.abort()
        self._wake()

    def on_message_begin(self) -> None:
        if self.ended:
            raise ValueError("a response that nobody asked for")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # else it is a trailer
            self.headers.add(name.decode("latin-1"), value.decode(errors="replace").strip())

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) < 200:
            self.headers.clear()
        else:
            self.status, self.ended = status, self._bodiless

    def on_message_complete(self) -> None:
        if self.status:
            self.ended, self._keeps_alive = True, self._parser.should_keep_alive()

    def _resume(self) -> None:
        if self._unread > MAX_UNREAD_BYTES and not self._failure:
            self._connection.transport.resume_reading()
        self._unread = 0

    def _more(self) -> asyncio.Future[None]:
        if self._failure:
            raise self._failure
        if self.status and not self._pieces:
            self._resume()
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
