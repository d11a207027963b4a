"""The HTTP server: it checks access, passes each request to its endpoint, and turns errors into replies."""

import asyncio
import logging
import sys
from pathlib import Path

from aiohttp import web

from minicpm_runtime.core.errors import MiniCPMError, as_user_error
from minicpm_runtime.core.events import Failed
from minicpm_runtime.core.logs import log
from minicpm_runtime.gateway import ui
from minicpm_runtime.gateway.access import AccessControl
from minicpm_runtime.gateway.bodies import BodyReader
from minicpm_runtime.gateway.config.file import Config
from minicpm_runtime.gateway.database import REDACTION_FILE, RESPONSES_FILE, StorageError
from minicpm_runtime.gateway.delivery import error_response, routing_headers
from minicpm_runtime.gateway.endpoints import Endpoints, SharedState
from minicpm_runtime.gateway.keys import KeyStore
from minicpm_runtime.gateway.monitoring.activity import log_failure
from minicpm_runtime.gateway.monitoring.ledger import Ledger
from minicpm_runtime.gateway.monitoring.metrics import CLIENT_LEFT, Metrics
from minicpm_runtime.gateway.redaction.memory import ValueMemory
from minicpm_runtime.gateway.stored_responses import StoredResponses
from minicpm_runtime.gateway.target import Workers
from minicpm_runtime.protocols.completions import COMPLETIONS
from minicpm_runtime.protocols.registry import CODECS, guess_codec

MAX_IN_FLIGHT = 200 if sys.platform == "win32" else 1024  # each takes two sockets, and select() there takes 512
MAX_HEADER_BYTES = 32 << 10
MODEL_PATHS = [codec.path for codec in (*CODECS.values(), COMPLETIONS)]
TOO_MANY_REQUESTS = Failed(
    429, "overloaded", f"{MAX_IN_FLIGHT} requests are in flight already; retry shortly", retry_after=1
)
LINGER_SECONDS = 2  # how long a refused body is still read, so that its sender gets to see the refusal
EXPIRY_INTERVAL_SECONDS = 3600
REPLY_STARTED = web.RequestKey("reply_started", bool)


class Gateway:
    """Serves one config at a time. `home` holds route keys and the databases; without it, nothing is on disk."""

    def __init__(
        self,
        config: Config,
        workers: Workers,
        key: str,
        *,
        host: str = "127.0.0.1",
        home: Path | None = None,
        routing_log: Path | None = None,
        audit_log: Path | None = None,
    ) -> None:
        self._host = host
        self._route_keys = KeyStore(home) if home else None
        stored = StoredResponses(home / RESPONSES_FILE if home else None)
        value_memory = ValueMemory(home / REDACTION_FILE if home else None)
        self.ledger = Ledger(home)
        metrics = Metrics(self.ledger)
        self._shared = SharedState(workers, key, metrics, BodyReader(), stored, value_memory, routing_log, audit_log)
        self._access = AccessControl(key, host, config.runtime, self._route_keys)
        self._endpoints = Endpoints(config, self._shared)
        self._retired: list[Endpoints] = []  # of earlier configs, closed once no request is in flight
        self._in_flight = 0

    def runner(self, shutdown_timeout: float = 30) -> web.BaseRunner:
        # aiohttp logs the bytes of a request that it cannot parse, which may be a key.
        silent = logging.Logger("aiohttp", logging.CRITICAL)
        app = web.Application()
        app.router.add_route("*", "/{path:(?s:.*)}", self._handle, expect_handler=_defer_continue)
        app.on_response_prepare.append(self._before_reply)
        return web.AppRunner(
            app,
            shutdown_timeout=shutdown_timeout,
            handler_cancellation=True,
            auto_decompress=False,
            access_log=None,
            logger=silent,
            max_field_size=MAX_HEADER_BYTES,
            lingering_time=LINGER_SECONDS,
        )

    def reload(self, config: Config) -> None:
        """Serves new requests under this config. Those in flight finish under the one that they began with."""
        endpoints = Endpoints(config, self._shared)
        self._access = AccessControl(self._shared.key, self._host, config.runtime, self._route_keys)
        self._retired.append(self._endpoints)
        self._endpoints = endpoints

    async def expire_stored_data(self) -> None:
        """Runs until cancelled, so that old responses and values leave the disk even when no request comes."""
        while True:
            try:
                await asyncio.to_thread(self._shared.stored.delete_expired)
                await asyncio.to_thread(self._shared.value_memory.refresh)
            except StorageError as error:
                log.warning("a database cannot be used", cause=str(error))
            await asyncio.sleep(EXPIRY_INTERVAL_SECONDS)

    async def close(self) -> None:
        self._retired.append(self._endpoints)
        await self._close_retired()
        self._shared.stored.database.close()
        self._shared.value_memory.close()
        self.ledger.close()

    async def _close_retired(self) -> None:
        retired, self._retired = self._retired, []
        for endpoints in retired:
            await endpoints.close()

    async def _before_reply(self, http: web.Request, response: web.StreamResponse) -> None:
        http[REPLY_STARTED] = True
        response.headers.update(self._access.cors_headers(http))

    async def _handle(self, http: web.Request) -> web.StreamResponse:
        path, status = http.path, CLIENT_LEFT
        if self._retired and not self._in_flight:
            await self._close_retired()
        self._in_flight += 1
        try:
            response = await self._respond(http, path)
            if isinstance(response, Failed):
                headers = None
                if path in MODEL_PATHS:
                    headers = routing_headers("none", f"refused: {response.code}")
                    log_failure(response, path=path)
                response = error_response(guess_codec(path, http.headers), response, headers)
            status = response.status
            return response
        finally:
            self._in_flight -= 1
            self._shared.bodies.release(http)
            if path in MODEL_PATHS:
                self._shared.metrics.client_response(status)

    async def _respond(self, http: web.Request, path: str) -> web.StreamResponse | Failed:
        try:
            self._access.check_origin(http)
            if path in ui.FILES and http.method in ("GET", "HEAD"):
                return ui.static_file(path)
            if path == "/" and "text/html" in http.headers.get("accept", ""):
                return web.Response(status=302, headers={"Location": "/ui"})
            if http.method == "OPTIONS" and self._access.cors_headers(http):  # a preflight never has the key
                return web.Response(status=204)
            if path == "/health":
                return self._endpoints.health(http)
            caller = self._access.authenticate(http)
            if self._in_flight > MAX_IN_FLIGHT and http.method == "POST":
                return TOO_MANY_REQUESTS
            return await self._endpoints.handler(http.method, path)(http, caller)
        except MiniCPMError as error:
            return Failed.from_error(error)
        except ConnectionError:
            raise asyncio.CancelledError from None  # the caller left, and a write noticed before aiohttp did
        except Exception as error:
            failure = Failed.from_error(as_user_error(error))
            if http.get(REPLY_STARTED) and http.transport:
                http.transport.abort()  # part of a reply has gone out, and it must not look whole
            return failure


async def _defer_continue(http: web.Request) -> None:
    """Leaves `Expect: 100-continue` to the body reader, which answers it once the key and the size have passed."""
