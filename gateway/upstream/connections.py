"""Pooled connections to one server, straight or through a proxy. Every failure comes out as a RequestFailedError."""

import math
import socket
import ssl
import time
from collections.abc import Mapping

import aiohttp
from yarl import URL

from minicpm_runtime.core.errors import TIMED_OUT, RequestFailedError

CONNECT_SECONDS = 10
MAX_HEADER_BYTES = 64 << 10
NO_DEADLINE = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS)
FAILURES = aiohttp.ClientError, aiohttp.http.HttpProcessingError, TimeoutError, ValueError
# Seconds of silence before the first probe (macOS has its own name), seconds between probes, and probes.
KEEP_ALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


def _probing_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """After a sleep or a change of network a reply never ends, and our heartbeats would keep its caller waiting."""
    probing = socket.socket(*address[:3])
    probing.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in KEEP_ALIVE.items():
        if hasattr(socket, name):
            probing.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return probing


def _failure(url: URL, error: Exception) -> RequestFailedError:
    """Only the kind of error is named: aiohttp's own text holds the URL, and with it any key in the query."""
    if isinstance(error, TimeoutError) and not isinstance(error, aiohttp.ClientError):
        return RequestFailedError(504, TIMED_OUT, "The upstream did not finish within its timeout_ms")
    cause = error.__cause__ if isinstance(error, aiohttp.ClientConnectorError) else error
    reason = getattr(cause, "verify_message", type(cause).__name__)
    by_proxy = isinstance(error, aiohttp.ClientProxyConnectionError | aiohttp.ClientHttpProxyError)
    where = " at the proxy that the environment names" if by_proxy else ""
    message = f"The connection to the upstream {url.host_port_subcomponent} failed{where}: {reason}"
    return RequestFailedError(502, "upstream_error", message)


class HttpResponse:
    """Release it when done. If the body is unfinished that closes the connection, which stops the server's work."""

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self.status = response.status
        self.headers = response.headers
        self.release = response.release
        self._response = response

    @property
    def ended(self) -> bool:
        return self._response.content.is_eof()

    async def read(self) -> bytes:
        """All that has arrived, which is nothing only at the end."""
        content = self._response.content
        try:
            first, _ = await content.readchunk()
            while not (first or content.at_eof()):  # the bare end of a chunk
                first, _ = await content.readchunk()
            # aiohttp restarts its parser for each chunk that it hands over, a third of a burst's cost. So the rest
            # become one chunk first. Were its buffer renamed, they would merely come one at a time.
            if chunks := getattr(content, "_buffer", None):
                rest = b"".join(chunks)
                chunks.clear()
                chunks.append(rest)
                return first + content.read_nowait()
            return first
        except FAILURES as error:
            raise _failure(self._response.url, error) from None


class Connections:
    def __init__(self, url: URL, proxy: URL | None, tls: ssl.SSLContext | None = None) -> None:
        """`tls` stands in place of the system's certificates."""
        self._url = url
        self._tls = tls
        self._proxy = proxy
        self._session: aiohttp.ClientSession | None = None

    async def request(
        self, method: str, url: URL, headers: Mapping[str, str], body: bytes, deadline: float | None
    ) -> HttpResponse:
        """Redirects are never followed."""
        timeout = NO_DEADLINE
        if deadline is not None:
            left = max(deadline - time.monotonic(), 0.001)
            timeout = aiohttp.ClientTimeout(total=left, sock_connect=CONNECT_SECONDS, ceil_threshold=math.inf)
        self._session = self._session or self._open()
        try:
            response = await self._session.request(
                method, url, headers=headers, data=body or None, timeout=timeout, allow_redirects=False
            )
        except FAILURES as error:
            raise _failure(url, error) from None
        return HttpResponse(response)

    async def close(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()

    def _open(self) -> aiohttp.ClientSession:
        secure = any(url and url.scheme == "https" for url in (self._url, self._proxy))
        tls = self._tls or (ssl.create_default_context() if secure else True)
        return aiohttp.ClientSession(
            # The front door limits requests in flight.
            connector=aiohttp.TCPConnector(limit=0, ssl=tls, socket_factory=_probing_socket),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"accept-encoding": "identity"},
            auto_decompress=False,
            max_field_size=MAX_HEADER_BYTES,
            proxy=self._proxy,
        )
