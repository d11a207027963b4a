"""Pooled connections to one server, straight or through a proxy. Every failure comes out as a RequestFailedError."""

import math
import os
import socket
import ssl
import time
from collections.abc import Mapping

import aiohttp
import truststore
from yarl import URL

from minicpm_runtime.core.errors import TIMED_OUT, RequestFailedError

CONNECT_SECONDS = 10
MAX_HEADER_BYTES = 64 << 10
NO_DEADLINE = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS)
FAILURES = aiohttp.ClientError, aiohttp.http.HttpProcessingError, TimeoutError, ValueError
# Seconds of silence before the first probe (macOS has its own name), seconds between probes, and probes.
KEEP_ALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


def _keep_alive_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """Makes a socket with TCP keep-alive. Without it, a reply would never end after a sleep or a network change."""
    sock = socket.socket(*address[:3])
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in KEEP_ALIVE.items():
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return sock


def _tls_context() -> ssl.SSLContext:
    """Trusts the system's own store, which on macOS is the Keychain, unless the environment names certificates."""
    if "SSL_CERT_FILE" in os.environ or "SSL_CERT_DIR" in os.environ:
        return ssl.create_default_context()
    return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def _failure(url: URL, error: Exception) -> RequestFailedError:
    """Describes a failure by its kind alone, since aiohttp's text holds the URL, and with it any key in the query."""
    if isinstance(error, TimeoutError) and not isinstance(error, aiohttp.ClientError):
        return RequestFailedError(504, TIMED_OUT, "The upstream did not finish within its timeout_ms")
    cause = error.__cause__ if isinstance(error, aiohttp.ClientConnectorError) else error
    reason = getattr(cause, "verify_message", type(cause).__name__)
    by_proxy = isinstance(error, aiohttp.ClientProxyConnectionError | aiohttp.ClientHttpProxyError)
    where = " at the proxy that the environment names" if by_proxy else ""
    message = f"The connection to the upstream {url.host_port_subcomponent} failed{where}: {reason}"
    return RequestFailedError(502, "upstream_error", message)


class HttpResponse:
    """A response to read and then release. An early release closes the connection, which stops the server's work."""

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self.status = response.status
        self.headers = response.headers
        self.release = response.release
        self._response = response

    @property
    def ended(self) -> bool:
        return self._response.content.is_eof()

    async def read(self) -> bytes:
        """Returns all that has arrived, waiting for at least a byte. It is empty only at the end of the body."""
        try:
            return await self._response.content.readany()
        except FAILURES as error:
            raise _failure(self._response.url, error) from None


class Connections:
    def __init__(self, url: URL, proxy: URL | None) -> None:
        self._url = url
        self._proxy = proxy
        self._session: aiohttp.ClientSession | None = None

    async def request(
        self, method: str, url: URL, headers: Mapping[str, str], body: bytes, deadline: float | None
    ) -> HttpResponse:
        """Sends a request, and returns once its response has headers. Redirects are never followed."""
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
        tls = _tls_context() if secure else True
        return aiohttp.ClientSession(
            # The gateway itself limits the requests in flight.
            connector=aiohttp.TCPConnector(limit=0, ssl=tls, socket_factory=_keep_alive_socket),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"accept-encoding": "identity"},
            auto_decompress=False,
            max_field_size=MAX_HEADER_BYTES,
            proxy=self._proxy,
        )
