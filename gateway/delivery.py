"""Sends a route's answer to its caller, whole or as a stream that is never silent for long."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from urllib.parse import quote

import msgspec
from aiohttp import web

from minicpm_runtime.core.errors import MiniCPMError, as_user_error
from minicpm_runtime.core.events import Event, Failed, Finished, UpstreamReply, Verbatim
from minicpm_runtime.gateway.monitoring.activity import log_failure
from minicpm_runtime.gateway.routing.answer import Answer
from minicpm_runtime.gateway.routing.choices import Choices
from minicpm_runtime.protocols.codec import Codec, ReplyWriter
from minicpm_runtime.protocols.reply import CUT_SHORT, collect

HEARTBEAT_SECONDS = 4.0  # a heartbeat follows each interval with no write, so silence stays under twice this
MAX_DROPPED_NAME_CHARS = 100
MAX_DROPPED_HEADER_CHARS = 2000
ENDINGS = (Finished, Failed)
MALFORMED = Failed.of_upstream("The upstream's reply does not follow its protocol")
DROPPED = "x-minicpm-dropped"
JSON = {"Content-Type": "application/json"}
EVENT_STREAM = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def json_response(value: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), headers=JSON)


def routing_headers(model: str, rationale: str) -> dict[str, str]:
    return {"x-model-router-selected-model": model, "x-model-router-rationale": rationale}


def error_response(codec: Codec, failure: Failed, headers: dict[str, str] | None = None) -> web.Response:
    headers = JSON | (headers or {})
    if failure.retry_after is not None:
        headers["Retry-After"] = str(math.ceil(failure.retry_after))
    return web.Response(status=failure.status, body=msgspec.json.encode(codec.encode_error(failure)), headers=headers)


class Delivery:
    """Writes one answer as an HTTP response, in the caller's protocol."""

    def __init__(
        self,
        http: web.BaseRequest,
        codec: Codec,
        writer: ReplyWriter,
        answer: Answer | Choices,
        on_finished: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """`on_finished` runs before the caller can see the end of the reply."""
        self._http = http
        self._codec = codec
        self._writer = writer
        self._answer = answer
        self._on_finished = on_finished
        self._upstream_head: UpstreamReply | None = None
        self._has_first_batch = False  # which settles who answers
        self._verbatim = False  # whether the upstream's own bytes are relayed
        self._stream: web.StreamResponse | None = None
        self._wrote_lately = False
        self._write_lock = asyncio.Lock()  # between the reply and the heartbeats

    async def run(self) -> web.StreamResponse:
        try:
            return await (self._streamed() if self._writer.decoded.request.stream else self._whole())
        finally:
            await self._answer.events.aclose()

    async def _next_batch(self) -> list[Event]:
        try:
            batch = await anext(self._answer.events, None) or [CUT_SHORT]
        except Exception as error:
            return [Failed.from_error(as_user_error(error))]
        if self._has_first_batch:
            return batch
        self._has_first_batch = True
        self._writer.model, self._writer.prompt_usage = self._answer.model, self._answer.prompt_usage
        if isinstance(batch[0], UpstreamReply):
            self._upstream_head, self._verbatim = batch[0], batch[0].verbatim
        return batch

    def _headers(self) -> dict[str, str]:
        headers = routing_headers(self._answer.model, self._answer.rationale)
        headers.update(self._answer.headers)
        if self._upstream_head:
            headers |= self._upstream_head.headers
        if self._has_first_batch and (dropped := self._dropped()):
            headers[DROPPED] = dropped
        return headers

    def _dropped(self) -> str:
        """Lists the request's fields that did not reach the model."""
        names = [] if self._verbatim else self._writer.decoded.dropped
        names = names + self._upstream_head.dropped if self._upstream_head else names
        quoted = (quote(name[:MAX_DROPPED_NAME_CHARS], safe="") for name in dict.fromkeys(names))
        return ", ".join(quoted)[:MAX_DROPPED_HEADER_CHARS]

    async def _whole(self) -> web.Response:
        events = await self._next_batch()
        while not isinstance(events[-1], ENDINGS):
            events += await self._next_batch()
        if isinstance(events[-1], Failed):
            return self._error_response(events[-1])
        body = _relayed(self._writer.relay_whole, events) if self._verbatim else self._writer.whole(collect(events))
        if body is None:
            return self._error_response(MALFORMED)
        if failure := await self._run_on_finished():
            return self._error_response(failure)
        return web.Response(body=body, headers=JSON | self._headers())

    async def _streamed(self) -> web.StreamResponse:
        heartbeats = asyncio.create_task(self._send_heartbeats())
        try:
            while True:
                is_first, batch = not self._has_first_batch, await self._next_batch()
                async with self._write_lock:
                    if is_first:
                        await self._write_late_headers()
                    batch, data = self._encode(batch)
                    if isinstance(batch[-1], ENDINGS):
                        return await self._end_stream(batch, data)
                    if data:
                        await self._write(data)
        finally:
            heartbeats.cancel()

    def _encode(self, batch: list[Event]) -> tuple[list[Event], bytes]:
        """Returns the batch and its frames, or a failure and its frames if the upstream's cannot be relayed."""
        if not self._verbatim or isinstance(batch[-1], Failed):
            return batch, self._writer.write(batch)
        data = _relayed(self._writer.relay, batch)
        return self._encode([MALFORMED]) if data is None else (batch, data)

    async def _write_late_headers(self) -> None:
        """Sends headers as comments, if a heartbeat began the response before routing was over."""
        if self._stream is not None:
            late = self._headers().items() - self._stream.headers.items()
            await self._write("".join(f": {name}: {value}\n\n" for name, value in sorted(late)).encode())

    async def _end_stream(self, batch: list[Event], data: bytes) -> web.StreamResponse:
        end = batch[-1]
        if self._stream is None and len(batch) == 1 and isinstance(end, Failed):
            return self._error_response(end)  # nothing has gone out, so the status can say it
        if isinstance(end, Finished) and (failure := await self._run_on_finished()):
            end, data = failure, self._writer.write([failure])
        if isinstance(end, Failed):
            self._log(end)
        if self._stream is None:
            return web.Response(body=data, headers=EVENT_STREAM | self._headers())
        await self._stream.write_eof(data)
        return self._stream

    def _error_response(self, failure: Failed) -> web.Response:
        self._log(failure)
        return error_response(self._codec, failure, self._headers())

    def _log(self, failure: Failed) -> None:
        row = self._answer.activity
        log_failure(failure, id=row.id, route=row.route, key_id=row.key_id, model=row.model, rationale=row.rationale)

    async def _run_on_finished(self) -> Failed | None:
        """Runs `on_finished`. Its failure, such as a full disk, takes the place of the reply's ending."""
        try:
            if self._on_finished:
                await self._on_finished()
        except MiniCPMError as error:
            return Failed.from_error(error)
        return None

    async def _write(self, data: bytes) -> None:
        self._wrote_lately = True
        if self._stream is None:
            self._stream = web.StreamResponse(headers=EVENT_STREAM | self._headers())
            await self._stream.prepare(self._http)
        await self._stream.write(data)

    async def _send_heartbeats(self) -> None:
        with suppress(ConnectionError):  # the caller left, which also cancels the request's own task
            while True:
                await asyncio.sleep(HEARTBEAT_SECONDS)
                async with self._write_lock:
                    if not self._wrote_lately:
                        await self._write(self._writer.heartbeat())
                    self._wrote_lately = False


def _relayed(relay: Callable[[bytes], bytes], events: list[Event]) -> bytes | None:
    """Passes the upstream's own bytes through `relay`. Returns None if they turn out to be malformed."""
    try:
        return relay(b"".join([event.data for event in events if isinstance(event, Verbatim)]))
    except (ValueError, KeyError, RecursionError):
        return None
