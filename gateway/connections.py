"""Pooled connections to one server, straight or through a proxy. aiohttp's client would double a request's cost."""

import asyncio
import socket
import ssl
import time
from base64 import b64encode
from collections import deque
from collections.abc import Mapping
from functools import cached_property

from aiohappyeyeballs import start_connection
from multidict import CIMultiDict
from yarl import URL

from minicpm_runtime.gateway.exchange import Connection, HttpResponse, broken, timed_out

CONNECT_SECONDS = 10
IDLE_SECONDS = 15
NEXT_ADDRESS_SECONDS = 0.25


class Connections:
    def __init__(self, url: URL, proxy: URL | None) -> None:
        self._url = url
        self._proxy = proxy
        self._name = url.host_port_subcomponent or ""
        self._idle: deque[tuple[Connection, float]] = deque()  # the longest idle first
        self._headers = CIMultiDict({"Host": self._name, "Accept": "*/*", "Accept-Encoding": "identity"})
        self._headers.update(_basic_credential("Authorization", url))
        self._origin_for_proxy = ""
        if proxy and url.scheme == "http":
            self._origin_for_proxy = f"http://{self._name}"
            self._headers.update(_basic_credential("Proxy-Authorization", proxy))

    async def request(
        self, method: str, path_and_query: str, headers: Mapping[str, str], body: bytes, deadline: float | None
    ) -> HttpResponse:
        """Raises RequestFailedError, whose text never holds the address's key. Release the response when done."""
        sent = self._headers.copy()
        sent.update(headers)
        if body or method not in ("GET", "HEAD"):
            sent["Content-Length"] = str(len(body))
        connection = self._take() or await self._open(deadline)
        response = connection.send(method, self._origin_for_proxy + path_and_query, sent, body)
        response.on_release = self._keep
        if deadline is not None:
            loop = asyncio.get_running_loop()
            response.timer = loop.call_later(deadline - time.monotonic(), response.fail, timed_out())
        try:
            await response.wait_for_head()
        except BaseException:
            response.release()
            raise
        return response

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[0].transport.abort()

    def _keep(self, connection: Connection) -> None:
        self._idle.append((connection, time.monotonic()))

    def _take(self) -> Connection | None:
        while self._idle and self._idle[0][1] < time.monotonic() - IDLE_SECONDS:
            self._idle.popleft()[0].transport.abort()
        while self._idle:
            if not (connection := self._idle.pop()[0]).transport.is_closing():
                return connection
        return None

    async def _open(self, deadline: float | None) -> Connection:
        left = CONNECT_SECONDS if deadline is None else min(CONNECT_SECONDS, deadline - time.monotonic())
        try:
            async with asyncio.timeout(left) as limit:
                connection = await self._connect(self._proxy or self._url)
                if self._proxy and self._url.scheme == "https":
                    await self._tunnel(connection, self._proxy)
                return connection
        except (OSError, UnicodeError) as error:
            if limit.expired() and left < CONNECT_SECONDS:
                raise timed_out() from None
            through = " through its proxy" if self._proxy else ""
            raise broken(self._name + through, getattr(error, "verify_message", type(error).__name__)) from None

    async def _connect(self, url: URL) -> Connection:
        loop, secure = asyncio.get_running_loop(), url.scheme == "https"
        addresses = await loop.getaddrinfo(url.raw_host, url.port, type=socket.SOCK_STREAM)
        _, connection = await loop.create_connection(
            lambda: Connection(self._name),
            sock=await start_connection(addresses, happy_eyeballs_delay=NEXT_ADDRESS_SECONDS),
            ssl=self._tls if secure else None,
            server_hostname=url.raw_host if secure else None,
        )
        return connection

    async def _tunnel(self, connection: Connection, proxy: URL) -> None:
        server = f"{self._url.host_subcomponent}:{self._url.port}"
        response = connection.send(
            "CONNECT", server, {"Host": server, **_basic_credential("Proxy-Authorization", proxy)}, b""
        )
        try:
            await response.wait_for_head()
            if response.status != 200:
                raise broken(self._name, f"its proxy answered {response.status}")
            connection.response = None
            loop, host = asyncio.get_running_loop(), self._url.raw_host
            secured = await loop.start_tls(connection.transport, connection, self._tls, server_hostname=host)
            assert secured
            connection.transport = secured
        except BaseException:
            connection.transport.abort()
            raise

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return ssl.create_default_context()


def _basic_credential(header: str, url: URL) -> dict[str, str]:
    if not (url.user or url.password):
        return {}
    return {header: "Basic " + b64encode(f"{url.user or ''}:{url.password or ''}".encode()).decode()}
