"""A route of the daemon, used as a model, so that programs share one copy of the weights and one KV cache."""

import asyncio
import os
import re
import ssl
import weakref
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import Future
from contextlib import asynccontextmanager
from functools import cached_property
from http import HTTPStatus

import aiohttp
import msgspec
from msgspec.structs import replace

from minicpm_runtime.core import home
from minicpm_runtime.core.conversation import JsonObject, Request
from minicpm_runtime.core.errors import InvalidRequestError, UnavailableError
from minicpm_runtime.core.events import Finished, Usage
from minicpm_runtime.core.instance import DEFAULT_ALIAS, running_daemon
from minicpm_runtime.library.background import BackgroundLoop, StoppedError, unless_cancelled
from minicpm_runtime.library.disposable import Disposable
from minicpm_runtime.library.errors import UnknownRouteError, rebuild_error
from minicpm_runtime.library.event_queue import EventQueue
from minicpm_runtime.library.events import Routing
from minicpm_runtime.library.session import Session
from minicpm_runtime.library.stream import refuse_fork
from minicpm_runtime.protocols.chat import CHAT
from minicpm_runtime.protocols.failures import read_error_body
from minicpm_runtime.protocols.family import is_http_url
from minicpm_runtime.protocols.messages import COUNT_TOKENS, MESSAGES
from minicpm_runtime.protocols.providers import SELF_HOSTED

CONNECT_SECONDS = 10
# If routing outlasts a heartbeat, the daemon sends its headers as comments in the stream.
LATE_HEADER = re.compile(r"^: (x-[\w-]+): (.*)\n", re.MULTILINE)

_LOOP = BackgroundLoop("daemon")


class DaemonModel(Disposable):
    """A route of a running daemon: by default, the default route of this user's own. A `url` needs an `api_key`."""

    def __init__(self, route: str | None = None, /, *, url: str | None = None, api_key: str | None = None) -> None:
        tls = None
        if url is None:
            if (daemon := running_daemon()) is None:
                raise UnavailableError("no daemon is running; start one with `minicpm-runtime start`")
            url, api_key, tls = daemon.url, api_key or home.api_key(), daemon.tls_context()
        elif not is_http_url(url):
            raise InvalidRequestError('url must be a whole http(s) URL, such as "http://127.0.0.1:4000"', "url")
        elif api_key is None:  # this user's key must not go to an address that the caller chose
            raise InvalidRequestError("give api_key with url; `minicpm-runtime key` prints the daemon's", "api_key")
        self.url = url.rstrip("/").removesuffix("/v1")
        client = _Client(self.url, api_key, tls)
        self._backend = _DaemonBackend(client)
        routes = _LOOP.run(client.list_routes())
        if not route or (route == DEFAULT_ALIAS and route not in routes):
            route = next(iter(routes), DEFAULT_ALIAS)  # the daemon lists the default route first
        self.route = client.route = route
        if self.route not in routes:
            raise UnknownRouteError(f"the daemon has no route {self.route!r}; it has: {', '.join(routes)}", "route")
        self.context_length: int | None = routes[self.route].get("context_length")

    def create_session(self) -> Session:
        return Session(self._backend)

    def dispose(self) -> None:
        """Cancels every turn and closes the connections. The daemon keeps running."""
        self._backend.close()


class _Client:
    """Makes the HTTP requests to the daemon, on `_LOOP`. It follows no redirect and uses no proxy."""

    def __init__(self, url: str, api_key: str, tls: ssl.SSLContext | None) -> None:
        self.route = ""
        self.turns: dict[EventQueue, Future[None]] = {}
        self._url, self._api_key, self._tls = url, api_key, tls

    async def list_routes(self) -> dict[str, JsonObject]:
        async with self._request("GET", "/v1/models", seconds=CONNECT_SECONDS) as response:
            try:
                return {route["id"]: route for route in msgspec.json.decode(await response.read())["data"]}
            except (ValueError, LookupError, TypeError):
                raise UnavailableError(f"no daemon answered at {self._url}: it gave no list of models") from None

    async def generate(self, request: Request, queue: EventQueue) -> None:
        reader = CHAT.reader(request)
        async with self._request("POST", CHAT.path, CHAT.encode_request(request, SELF_HOSTED, [])) as response:
            opening = b""
            while reader.end is None:
                data = await response.content.readany()
                events = reader.feed(data)
                if queue.routing is None:
                    opening += data
                    if events or reader.end:
                        queue.routing = _read_routing(response.headers, opening.decode(errors="replace"))
                for event in events:
                    queue.put(event)
        queue.put(reader.end)

    async def count_tokens(self, request: Request) -> int:
        """Counts through the Messages protocol, since Chat has no endpoint for it."""
        body = COUNT_TOKENS.trim(MESSAGES.encode_request(replace(request, top_logprobs=None), SELF_HOSTED, []))
        async with self._request("POST", COUNT_TOKENS.path, body) as response:
            return COUNT_TOKENS.read_count(await response.read())

    async def close(self) -> None:
        for queue, turn in list(self.turns.items()):
            queue.signal.set()
            await asyncio.wrap_future(turn)
        await self._http.close()

    @cached_property
    def _http(self) -> aiohttp.ClientSession:
        connector = aiohttp.TCPConnector(limit=0, ssl=self._tls or True)
        headers = {"content-type": "application/json", **CHAT.family.headers(self._api_key)}
        return aiohttp.ClientSession(connector=connector, headers=headers)

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, body: JsonObject | None = None, seconds: float | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yields a successful response, and turns any failure into one of the library's errors."""
        data = body and msgspec.json.encode(body | {"model": self.route})
        timeout = aiohttp.ClientTimeout(total=seconds, sock_connect=CONNECT_SECONDS)
        try:
            async with self._http.request(
                method, self._url + path, data=data, timeout=timeout, allow_redirects=False
            ) as response:
                if response.status == HTTPStatus.OK:
                    yield response
                elif body:
                    raise rebuild_error(read_error_body(response.status, await response.read()))
                elif response.status == HTTPStatus.UNAUTHORIZED:
                    raise InvalidRequestError(f"the daemon at {self._url} refused the key", "api_key")
                else:
                    raise UnavailableError(f"no daemon answered at {self._url}: it gave status {response.status}")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise UnavailableError(f"no daemon answered at {self._url}: {str(error) or 'timed out'}") from None


class _DaemonBackend:
    """Runs sessions' turns through a client. The client is closed once the model, its sessions and turns are gone."""

    def __init__(self, client: _Client) -> None:
        self._client = client
        self._pid = os.getpid()
        self.close = weakref.finalize(self, _close, self._pid, client)

    def start(self, request: Request, queue: EventQueue) -> None:
        self._require_open()
        turns = self._client.turns
        turns[queue] = turn = _LOOP.submit(self._run_turn(request, queue))
        turn.add_done_callback(lambda _: turns.pop(queue))

    def count_tokens(self, request: Request) -> int:
        self._require_open()
        return _LOOP.run(self._client.count_tokens(request))

    def _require_open(self) -> None:
        refuse_fork(self._pid)
        if not self.close.alive:
            raise UnavailableError("this model has been disposed")

    async def _run_turn(self, request: Request, queue: EventQueue) -> None:
        try:
            await unless_cancelled(self._client.generate(request, queue), queue.signal)
        except StoppedError:
            queue.put(Finished("cancelled", Usage()))
        except Exception as error:
            queue.put(error)


def _read_routing(headers: Mapping[str, str], opening: str) -> Routing:
    """Reads who answers from a response's headers, and from the comments at the start of its stream."""
    found = {**headers, **dict(LATE_HEADER.findall(opening))}
    counts = re.findall(r"(\w+)=(\d+)", found.get("x-minicpm-redactions", ""))
    model, rationale = (found.get(f"x-model-router-{name}", "") for name in ("selected-model", "rationale"))
    return Routing(model, rationale, {kind: int(count) for kind, count in counts})


def _close(pid: int, client: _Client) -> None:
    if os.getpid() == pid:
        closing = _LOOP.submit(client.close())
        if not _LOOP.is_current:
            closing.result()
