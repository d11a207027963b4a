"""A route of the daemon, used as a model. Programs then share one copy of the weights and one cache."""

import asyncio
import json
import os
import weakref
from concurrent.futures import Future
from contextlib import aclosing

from minicpm_runtime.core import home
from minicpm_runtime.core.conversation import JsonObject, Request
from minicpm_runtime.core.errors import TIMED_OUT, InvalidRequestError, RequestFailedError, UnavailableError
from minicpm_runtime.core.events import Finished, Usage
from minicpm_runtime.core.instance import running_daemon
from minicpm_runtime.gateway.context import RequestContext
from minicpm_runtime.gateway.settings import ClientName, ClientSettings, Format, Name, TargetSettings, is_http_url
from minicpm_runtime.gateway.upstream.client import UpstreamClient
from minicpm_runtime.gateway.upstream.target import Upstream
from minicpm_runtime.library.background import BackgroundLoop, StoppedError, unless_cancelled
from minicpm_runtime.library.disposable import Disposable
from minicpm_runtime.library.errors import UnknownRouteError
from minicpm_runtime.library.feed import Feed
from minicpm_runtime.library.session import Session
from minicpm_runtime.library.stream import refuse_fork

CONNECT_SECONDS = 10

_LOOP = BackgroundLoop("daemon")


class DaemonModel(Disposable):
    """With no arguments, the local text model of this user's running daemon. `url` needs its own `api_key`."""

    def __init__(self, route: str | None = None, /, *, url: str | None = None, api_key: str | None = None) -> None:
        local_models: list[str] = []
        tls = None
        if url is None:
            if (daemon := running_daemon()) is None:
                raise UnavailableError("no daemon is running; start one with `minicpm-runtime start`")
            url, api_key, tls = daemon.url, api_key or home.api_key(), daemon.tls_context()
            local_models = [worker.model for worker in daemon.workers if worker.role == "text" and worker.model]
        elif not is_http_url(url):
            raise InvalidRequestError('url must be a whole http(s) URL, such as "http://127.0.0.1:4000"', "url")
        elif api_key is None:  # this user's key must not go to an address that only the caller vouches for
            raise InvalidRequestError("give api_key with url; `minicpm-runtime key` prints the daemon's", "api_key")
        self.url = url.rstrip("/").removesuffix("/v1")

        def client(format: Format) -> UpstreamClient:
            settings = ClientSettings(format=format, base_url=Name(f"{self.url}/v1"), trusted=True, max_retries=0)
            return UpstreamClient(settings, api_key=api_key, tls=tls)

        routes = _LOOP.run(_list_routes(self.url, client("openai_chat")))
        self.route = route or _obvious_route(list(routes), local_models)
        if self.route not in routes:
            raise UnknownRouteError(f"the daemon has no route {self.route!r}; it has: {', '.join(routes)}", "route")
        self.context_length: int | None = routes[self.route].get("context_length")
        self._connection = _Connection(self.route, client("openai_chat"), client("anthropic_messages"))

    def create_session(self) -> Session:
        return Session(self._connection)

    def dispose(self) -> None:
        """Cancel every turn and close the connections. The daemon keeps running."""
        self._connection.close()


async def _list_routes(url: str, client: UpstreamClient) -> dict[str, JsonObject]:
    try:
        status, body = await client.ask_for_models(CONNECT_SECONDS)
    except RequestFailedError as error:
        cause = "timed out" if error.code == TIMED_OUT else error
        raise UnavailableError(f"no daemon answered at {url}: {cause}") from None
    finally:
        await client.close()
    if status == 401:
        raise InvalidRequestError(f"the daemon at {url} refused the key", "api_key")
    try:
        return {route["id"]: route for route in json.loads(body)["data"]}
    except (ValueError, LookupError, TypeError):
        raise UnavailableError(f"no daemon answered at {url}: it gave status {status} and no models") from None


def _obvious_route(routes: list[str], local_models: list[str]) -> str:
    """Routes differ in what they let leave the machine, so there is no guessing among them."""
    candidates = [name for name in local_models if name in routes] or routes
    if len(candidates) != 1:
        raise InvalidRequestError(f"name one of the daemon's routes: {', '.join(routes)}", "route")
    return candidates[0]


class _Connection:
    """Chat has no way to count tokens, so a second client does that."""

    def __init__(self, route: str, chat: UpstreamClient, counter: UpstreamClient) -> None:
        target = TargetSettings(id=Name(route), llm_client=ClientName("daemon"))
        self._pid = os.getpid()
        self._chat, self._counter = Upstream(chat, target), Upstream(counter, target)
        self._turns: dict[Feed, Future[None]] = {}
        self.close = weakref.finalize(self, _close, self._pid, self._turns, [self._chat, self._counter])

    def start(self, request: Request, feed: Feed) -> None:
        self._require_open()
        self._turns[feed] = turn = _LOOP.submit(self._run_turn(request, feed))
        turn.add_done_callback(lambda _: self._turns.pop(feed))

    def count_tokens(self, request: Request) -> int:
        self._require_open()
        return _LOOP.run(self._counter.count_tokens(request, RequestContext(), None))

    def _require_open(self) -> None:
        refuse_fork(self._pid)
        if not self.close.alive:
            raise UnavailableError("this model has been disposed")

    async def _run_turn(self, request: Request, feed: Feed) -> None:
        try:
            await unless_cancelled(self._relay(request, feed), feed.signal)
        except StoppedError:
            feed.put(Finished("cancelled", Usage()))
        except Exception as error:
            feed.put(error)

    async def _relay(self, request: Request, feed: Feed) -> None:
        async with aclosing(self._chat.generate(request, RequestContext(), None)) as batches:
            async for batch in batches:
                for event in batch:
                    feed.put(event)


def _close(pid: int, turns: dict[Feed, Future[None]], upstreams: list[Upstream]) -> None:
    async def close() -> None:
        for feed, turn in list(turns.items()):
            feed.signal.set()
            await asyncio.wrap_future(turn)
        for upstream in upstreams:
            await upstream.client.close()

    if os.getpid() == pid:
        closing = _LOOP.submit(close())
        if not _LOOP.is_current:
            closing.result()
