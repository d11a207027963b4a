"""A model behind an HTTP upstream: encodes a request, retries it, and reads the reply into events."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import suppress
from typing import TypeVar

import msgspec
from msgspec import Struct
from yarl import URL

from minicpm_runtime.core.conversation import Request
from minicpm_runtime.core.errors import TIMED_OUT, InvalidRequestError, MiniCPMError, RequestFailedError, is_transient
from minicpm_runtime.core.events import Event, Failed, UpstreamReply, Usage, Verbatim
from minicpm_runtime.gateway.context import RequestContext
from minicpm_runtime.gateway.policy.verdict import Verdict
from minicpm_runtime.gateway.settings import TargetSettings
from minicpm_runtime.gateway.upstream.client import UpstreamClient, read_body, read_failure
from minicpm_runtime.gateway.upstream.connections import HttpResponse
from minicpm_runtime.gateway.upstream.reliability import CircuitBreaker, retry_wait
from minicpm_runtime.protocols import embeddings
from minicpm_runtime.protocols.openai_common import ResponsesUsage
from minicpm_runtime.protocols.reader import MAX_REPLY_BYTES, TOO_LARGE, ReplyReader

LINGER_SECONDS = 0.1  # how long to wait for the end of a body after its last frame

T = TypeVar("T")


class HttpCall(Struct, frozen=True):
    """A request encoded for this upstream."""

    url: URL
    body: bytes
    headers: Mapping[str, str]
    dropped: list[str]  # the fields that this protocol could not carry
    replayed: bool  # whether the body is the caller's own
    deadline: float | None
    verdict: Verdict | None


class OpenReply(Struct):
    """A reply that has been read as far as its first output."""

    response: HttpResponse
    reader: ReplyReader
    verbatim: bool
    first: list[Event]


class CompactionBody(Struct):
    usage: ResponsesUsage | None = None


class Upstream:
    """A target behind HTTP. Each call takes the gate's verdict, which may be None only for a trusted client."""

    def __init__(self, client: UpstreamClient, settings: TargetSettings) -> None:
        self.client = client
        self.settings = settings
        self.counts_tokens = client.codec.counting is not None
        self._breaker = CircuitBreaker()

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
    ) -> AsyncGenerator[list[Event], None]:
        """Yields the reply, starting with its first output. A Failed is always a batch of its own.

        `on_reply` gets the reader of each reply that begins, which holds its usage however it ends.
        """

        def open_reply(response: HttpResponse) -> Awaitable[OpenReply | Failed]:
            reader = self.client.codec.reader(request)
            on_reply(reader)
            return self._open(response, reader, request, call)

        try:
            call = self._encode(request, context, verdict)
            opened = await self._with_retries(call, open_reply)
        except MiniCPMError as error:
            opened = Failed.from_error(error)
        if isinstance(opened, Failed):
            yield [opened]
            return
        reader, batch = opened.reader, opened.first
        try:
            while reader.end is None:
                yield batch
                batch = await self._next_batch(opened.response, reader, opened.verbatim)
        except MiniCPMError as error:
            batch, reader.end = [], Failed.from_error(error)
        finally:
            opened.response.release()
        if not isinstance(reader.end, Failed):
            self._breaker.succeeded()
            yield [*batch, reader.end]
            return
        self._breaker.failed(time.monotonic())
        if batch:
            yield batch
        yield [self.client.scrub_failure(reader.end, call.headers)]

    async def preview(self, request: Request, context: RequestContext, verdict: Verdict | None) -> msgspec.Raw:
        """Returns the body that `generate` would send, after the same checks."""
        call = self._encode(request, context, verdict)
        await self.client.check(verdict, call.headers, call.body)
        return msgspec.Raw(call.body)

    async def count_tokens(self, request: Request, context: RequestContext, verdict: Verdict | None) -> int:
        if not (counting := self.client.codec.counting):
            raise InvalidRequestError(f"An upstream of format {self.client.codec.format} cannot count tokens", "model")
        return counting.read_count(await self._fetch(self._encode(request, context, verdict, counting.path)))

    async def compact(
        self, request: Request, context: RequestContext, verdict: Verdict | None
    ) -> tuple[bytes, Usage | None]:
        """Has a Responses upstream compact the request. Returns its body, which is opaque to us, and its usage."""
        body = await self._fetch(self._encode(request, context, verdict, self.client.codec.compact_path))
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
        call = HttpCall(url, msgspec.json.encode(body), headers, [], False, self.client.deadline(), verdict)
        reply = await self._fetch(call)
        return reply, embeddings.read_usage(reply)

    async def _fetch(self, call: HttpCall) -> bytes:
        body = await self._with_retries(call, read_body)
        if isinstance(body, Failed):
            raise body.to_error()
        return self.client.scrub_reply(body)

    def _encode(
        self, request: Request, context: RequestContext, verdict: Verdict | None, path: str | None = None
    ) -> HttpCall:
        """Encodes a request. The caller's own body is replayed only if the request is unedited and not redacted."""
        codec, dropped = self.client.codec, list[str]()
        redacted = verdict is not None and verdict.redacted
        if not redacted and context.codec is codec and context.decoded and context.decoded.request == request:
            body, replayed = codec.replay_request(context.decoded, dropped), True
        else:
            body, replayed = codec.encode_request(request, self.client.settings.rules, dropped), False
        body["model"] = self.settings.id
        if path is None:
            legacy = self.client.settings.use_legacy_max_tokens
            codec.apply_settings(body, self.settings.extra_body, self.settings.reasoning_effort, legacy)
        elif codec.counting and path == codec.counting.path:
            body = codec.counting.trim(body)
        url, headers = self.client.url_for(path or codec.path), self.client.headers_for(context, redacted)
        return HttpCall(url, msgspec.json.encode(body), headers, dropped, replayed, self.client.deadline(), verdict)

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
            if attempt == retries or result.code == TIMED_OUT or not is_transient(result.status):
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
        self, response: HttpResponse, reader: ReplyReader, request: Request, call: HttpCall
    ) -> OpenReply | Failed:
        if response.headers.get("content-encoding", "identity") != "identity":
            return Failed.of_upstream("The upstream compressed its reply, though it was asked not to")
        content_type = response.headers.get("content-type", "")
        streamed = "event-stream" in content_type or (request.stream and "/json" not in content_type)
        verbatim = call.replayed and streamed == request.stream
        if streamed:
            batch = await self._next_batch(response, reader, verbatim, opening=True)
        else:
            batch = reader.whole(self.client.scrub_reply(await read_body(response)))
            if verbatim:
                batch.append(Verbatim(reader.verbatim()))
        if isinstance(reader.end, Failed) and (not streamed or all(isinstance(event, Verbatim) for event in batch)):
            return reader.end
        head = UpstreamReply(self.client.returned_headers(response), call.dropped, verbatim)
        return OpenReply(response, reader, verbatim, [head, *batch])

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
