"""A model behind an HTTP upstream: encodes a request, retries it, and reads the reply into events."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from yarl import URL

from minicpm_runtime.core.conversation import Request
from minicpm_runtime.core.errors import (
    TIMED_OUT,
    InvalidOutputError,
    InvalidRequestError,
    MiniCPMError,
    RequestFailedError,
    is_transient,
)
from minicpm_runtime.core.events import Batches, Event, Failed, ReasoningSignature, UpstreamReply, Usage, Verbatim
from minicpm_runtime.gateway.context import RequestContext
from minicpm_runtime.gateway.policy.verdict import Verdict
from minicpm_runtime.gateway.settings import TargetSettings
from minicpm_runtime.gateway.upstream.client import UpstreamClient, read_body, read_failure
from minicpm_runtime.gateway.upstream.connections import HttpResponse
from minicpm_runtime.gateway.upstream.encoder import Encoded, RequestEncoder
from minicpm_runtime.gateway.upstream.reliability import CircuitBreaker, retry_wait
from minicpm_runtime.protocols import embeddings
from minicpm_runtime.protocols.openai_common import ResponsesUsage
from minicpm_runtime.protocols.reader import MAX_REPLY_BYTES, TOO_LARGE, ReplyReader

LINGER_SECONDS = 0.1  # how long to wait for the end of a body after its last frame

NEVER_RETRIED = (TIMED_OUT, InvalidOutputError.code)  # the deadline has passed, or the reply was paid for
REFUSALS = (400, 422)
MAX_REJECTED_FIELDS = 8  # of one request; most providers name one field at a time

T = TypeVar("T")


class HttpCall(Struct, frozen=True):
    """A request encoded for this upstream."""

    url: URL
    body: bytes
    headers: Mapping[str, str]
    deadline: float | None
    verdict: Verdict | None


class OpenReply(Struct):
    """A reply that has been read as far as its first output."""

    response: HttpResponse
    reader: ReplyReader
    verbatim: bool
    first: list[Event]
    call: HttpCall
    request: Request  # as it was sent


class CompactionBody(Struct):
    usage: ResponsesUsage | None = None


class Upstream:
    """A target behind HTTP. Each call takes the gate's verdict, which may be None only for a trusted client."""

    def __init__(self, client: UpstreamClient, settings: TargetSettings) -> None:
        self.client = client
        self.settings = settings
        self.counts_tokens = client.codec.counting is not None
        self._breaker = CircuitBreaker()
        self._encoder = RequestEncoder(client.settings, settings)

    @property
    def context_window(self) -> int | None:
        return self.settings.context_window

    @property
    def healthy(self) -> bool:
        return self._breaker.is_closed(time.monotonic())

    async def generate(
        self,
        request: Request,
        context: RequestContext,
        verdict: Verdict | None,
        on_reply: Callable[[ReplyReader], None] = lambda _: None,
    ) -> Batches:
        """Yields the reply, starting with its first output. A Failed is always a batch of its own.

        `on_reply` gets the reader of each reply that begins, which holds its usage however it ends.
        """

        def open_reply(encoded: Encoded, call: HttpCall, response: HttpResponse) -> Awaitable[OpenReply | Failed]:
            reader = self.client.codec.reader(request)
            reader.cut_at(encoded.unsent_stop_strings)
            on_reply(reader)
            return self._open(response, reader, encoded, call)

        try:
            opened = await self._send_adapting(request, context, verdict, None, open_reply)
        except MiniCPMError as error:
            opened = Failed.from_error(error)
        if isinstance(opened, Failed):
            yield [opened]
            return
        reader, batch = opened.reader, opened.first
        try:
            while reader.end is None:
                self._record_signatures(batch, opened.request)
                yield batch
                batch = await self._next_batch(opened.response, reader, opened.verbatim)
        except MiniCPMError as error:
            batch, reader.end = [], Failed.from_error(error)
        finally:
            opened.response.release()
        if not isinstance(reader.end, Failed):
            self._breaker.succeeded()
            self._record_signatures(batch, opened.request)
            yield [*batch, reader.end]
            return
        self._breaker.failed(time.monotonic())
        if batch:
            yield batch
        yield [self.client.scrub_failure(reader.end, opened.call.headers)]

    async def preview(self, request: Request, context: RequestContext, verdict: Verdict | None) -> msgspec.Raw:
        """Returns the body that `generate` would send, after the same checks."""
        _, call = self._encode(request, context, verdict, None, set())
        await self.client.check(verdict, call.headers, call.body)
        return msgspec.Raw(call.body)

    async def count_tokens(self, request: Request, context: RequestContext, verdict: Verdict | None) -> int:
        if not (counting := self.client.codec.counting):
            raise InvalidRequestError(f"An upstream of format {self.client.codec.format} cannot count tokens", "model")
        return counting.read_count(await self._fetch(request, context, verdict, counting.path))

    async def compact(
        self, request: Request, context: RequestContext, verdict: Verdict | None
    ) -> tuple[bytes, Usage | None]:
        """Has a Responses upstream compact the request. Returns its body, which is opaque to us, and its usage."""
        body = await self._fetch(request, context, verdict, self.client.codec.compact_path)
        try:
            usage = msgspec.json.decode(body, type=CompactionBody).usage
        except (ValueError, RecursionError):
            usage = None
        return body, usage.neutral() if usage else None

    async def embed(
        self, request: embeddings.EmbeddingRequest, context: RequestContext, verdict: Verdict | None
    ) -> tuple[bytes, Usage]:
        """Returns the body of the upstream's embeddings, and its usage."""
        body = self.settings.extra_body | embeddings.encode_request(request) | {"model": self.settings.id}
        url = self.client.url_for(embeddings.PATH)
        headers = self.client.headers_for(context, verdict is not None and verdict.redacted)
        call = HttpCall(url, msgspec.json.encode(body), headers, self.client.deadline(), verdict)
        reply = self._whole_body(await self._with_retries(call, read_body))
        return reply, embeddings.read_usage(reply)

    async def _fetch(
        self, request: Request, context: RequestContext, verdict: Verdict | None, path: str | None
    ) -> bytes:
        body = await self._send_adapting(request, context, verdict, path, lambda _, __, response: read_body(response))
        return self._whole_body(body)

    def _whole_body(self, body: bytes | Failed) -> bytes:
        if isinstance(body, Failed):
            raise body.to_error()
        return self.client.scrub_reply(body)

    def _record_signatures(self, batch: list[Event], request: Request) -> None:
        if issued := [event.signature for event in batch if type(event) is ReasoningSignature]:
            self._encoder.signatures.record(issued, request)

    def _encode(
        self,
        request: Request,
        context: RequestContext,
        verdict: Verdict | None,
        path: str | None,
        refused_fields: set[str],
    ) -> tuple[Encoded, HttpCall]:
        client, redacted = self.client, verdict is not None and verdict.redacted
        encoded = self._encoder.encode(request, context, redacted, path, refused_fields)
        headers = client.headers_for(context, redacted)
        headers = client.with_beta_headers(
            headers, context, refused_fields.union(self.settings.omit_fields), encoded.dropped
        )
        url = client.url_for(path or client.codec.path)
        return encoded, HttpCall(url, msgspec.json.encode(encoded.body), headers, client.deadline(), verdict)

    async def _send_adapting(
        self,
        request: Request,
        context: RequestContext,
        verdict: Verdict | None,
        path: str | None,
        read: Callable[[Encoded, HttpCall, HttpResponse], Awaitable[T | Failed]],
    ) -> T | Failed:
        """Sends a request. If the upstream refuses a field or a limit, sends it again without that.

        A `path` of None is the protocol's own, which generates.
        """
        refused_fields: set[str] = set()
        encoded, call = self._encode(request, context, verdict, path, refused_fields)
        for attempts_left in reversed(range(MAX_REJECTED_FIELDS)):
            result = await self._with_retries(call, partial(read, encoded, call))
            if not isinstance(result, Failed):
                self._encoder.remember(request, refused_fields)
                break
            if result.status not in REFUSALS or not attempts_left:
                break
            self._encoder.learn(result, encoded, refused_fields)
            encoded, adapted = self._encode(request, context, verdict, path, refused_fields)
            if (adapted.body, adapted.headers) == (call.body, call.headers):
                break
            call = replace(adapted, deadline=call.deadline)
        return result

    async def _with_retries(self, call: HttpCall, read: Callable[[HttpResponse], Awaitable[T | Failed]]) -> T | Failed:
        """Sends the call until `read` accepts a response, or the failure is final, or no retry is left."""
        client, breaker = self.client, self._breaker
        retries = client.settings.max_retries if self.healthy else 0
        breaker.begin(time.monotonic())
        attempt = 0
        while True:
            result = await self._attempt(call, read)
            if not isinstance(result, Failed):
                if not isinstance(result, OpenReply):  # an open reply may still break off
                    breaker.succeeded()
                if attempt:
                    client.metrics.count("router_retry_recovered_total")
                return result
            if attempt == retries or result.code in NEVER_RETRIED or not is_transient(result.status):
                break
            wait = retry_wait(attempt, result.retry_after)
            if call.deadline is not None and time.monotonic() + wait >= call.deadline:
                break
            await asyncio.sleep(wait)
            attempt += 1
        if is_transient(result.status):
            breaker.failed(time.monotonic())
        else:
            breaker.succeeded()
        return client.scrub_failure(result, call.headers)

    async def _attempt(self, call: HttpCall, read: Callable[[HttpResponse], Awaitable[T | Failed]]) -> T | Failed:
        """Sends the call once. A policy's refusal is raised, since it says nothing of the upstream's health."""
        try:
            response = await self.client.send("POST", call.url, call.headers, call.body, call.deadline, call.verdict)
        except RequestFailedError as error:
            return Failed.from_error(error)
        result = None
        try:
            result = await (read(response) if response.status < 300 else read_failure(response))
        except MiniCPMError as error:
            result = Failed.from_error(error)
        finally:
            if not isinstance(result, OpenReply):
                response.release()
        return result

    async def _open(
        self, response: HttpResponse, reader: ReplyReader, encoded: Encoded, call: HttpCall
    ) -> OpenReply | Failed:
        if response.headers.get("content-encoding", "identity") != "identity":
            return Failed.of_upstream("The upstream compressed its reply, though it was asked not to")
        request = encoded.request
        content_type = response.headers.get("content-type", "")
        streamed = "event-stream" in content_type or (request.stream and "/json" not in content_type)
        verbatim = encoded.replayed and streamed == request.stream and reader.can_relay
        if streamed:
            batch = await self._next_batch(response, reader, verbatim, opening=True)
        else:
            batch = reader.whole(self.client.scrub_reply(await read_body(response)))
            if verbatim:
                batch.append(Verbatim(reader.verbatim()))
        if not reader.can_relay:
            verbatim, batch = False, [event for event in batch if not isinstance(event, Verbatim)]
        if isinstance(reader.end, Failed) and (not streamed or all(isinstance(event, Verbatim) for event in batch)):
            return reader.end
        head = UpstreamReply(self.client.returned_headers(response), encoded.dropped, verbatim)
        return OpenReply(response, reader, verbatim, [head, *batch], call, request)

    async def _next_batch(
        self, response: HttpResponse, reader: ReplyReader, verbatim: bool, opening: bool = False
    ) -> list[Event]:
        """Reads until there are events. Opening frames are held until output follows, so fallback stays possible."""
        held = bytearray()
        while True:
            batch = reader.feed(self.client.scrub_reply(await response.read()))
            if verbatim:
                held += reader.verbatim()
            if len(held) > MAX_REPLY_BYTES:
                reader.end = TOO_LARGE
            if batch or reader.end or (held and (reader.saw_foreign_output or not opening)):
                break
        if held:
            batch.append(Verbatim(bytes(held)))
        if reader.end and not response.ended:
            # The last frame often arrives just ahead of the body's end, without which the connection is not reused.
            with suppress(MiniCPMError, TimeoutError):
                async with asyncio.timeout(LINGER_SECONDS):
                    await read_body(response)
        return batch
