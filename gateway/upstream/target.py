"""A model behind an HTTP upstream, as a target."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import suppress
from typing import TypeVar

import msgspec
from msgspec import Struct
from yarl import URL

from minicpm_runtime.core.conversation import JsonObject, Request
from minicpm_runtime.core.errors import TIMED_OUT, InvalidRequestError, MiniCPMError, RequestFailedError, is_transient
from minicpm_runtime.core.events import Event, Failed, UpstreamReply, Verbatim
from minicpm_runtime.gateway.context import RequestContext
from minicpm_runtime.gateway.policy.verdict import PolicyError, Verdict
from minicpm_runtime.gateway.settings import TargetSettings
from minicpm_runtime.gateway.upstream.client import UpstreamClient, read_body, read_refusal
from minicpm_runtime.gateway.upstream.connections import HttpResponse
from minicpm_runtime.gateway.upstream.reliability import Breaker, retry_wait
from minicpm_runtime.protocols.chat import CHAT
from minicpm_runtime.protocols.messages import MESSAGES
from minicpm_runtime.protocols.reader import MAX_REPLY_BYTES, TOO_LARGE, Reader

LINGER_SECONDS = 0.1
COUNTED_FIELDS = {
    "count_tokens": ("model", "messages", "system", "tools", "tool_choice", "thinking", "output_config"),
    "input_tokens": ("model", "input", "instructions", "conversation", "tools", "tool_choice", "text", "reasoning"),
}

T = TypeVar("T")


class Outgoing(Struct):
    url: URL
    body: bytes
    headers: Mapping[str, str]
    dropped: list[str]
    replayed: bool
    deadline: float | None
    verdict: Verdict | None


class Opened(Struct):
    """A reply that has got as far as its first output."""

    response: HttpResponse
    reader: Reader
    verbatim: bool
    first: list[Event]


class TokenCount(Struct):
    input_tokens: int


class Upstream:
    def __init__(self, client: UpstreamClient, settings: TargetSettings) -> None:
        self.client = client
        self.settings = settings
        self.counts_tokens = client.codec is not CHAT
        self._breaker = Breaker()

    @property
    def context_window(self) -> int | None:
        return self.settings.context_window

    @property
    def healthy(self) -> bool:
        return self._breaker.is_closed(time.monotonic())

    async def generate(
        self, request: Request, verdict: Verdict | None = None, context: RequestContext | None = None
    ) -> AsyncGenerator[list[Event], None]:
        """Nothing is yielded before the first output, and a Failed is always a batch of its own."""
        try:
            outgoing = self._outgoing(request, verdict, context)
            opened = await self._call(outgoing, lambda response: self._open(response, request, outgoing))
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
        yield [self.client.presentable(reader.end, outgoing.headers)]

    def preview(self, request: Request, verdict: Verdict, context: RequestContext) -> msgspec.Raw:
        outgoing = self._outgoing(request, verdict, context)
        self.client.check(verdict, outgoing.headers, outgoing.body)
        return msgspec.Raw(outgoing.body)

    async def count_tokens(
        self, request: Request, verdict: Verdict | None = None, context: RequestContext | None = None
    ) -> int:
        if not self.counts_tokens:
            raise InvalidRequestError("An OpenAI Chat upstream cannot count tokens", "model")
        endpoint = "count_tokens" if self.client.codec is MESSAGES else "input_tokens"
        body = await self._ask(self._outgoing(request, verdict, context, endpoint))
        try:
            return msgspec.json.decode(body, type=TokenCount).input_tokens
        except ValueError:
            raise Failed.of_upstream("The upstream gave no token count").to_error() from None

    async def compact(
        self, request: Request, verdict: Verdict | None = None, context: RequestContext | None = None
    ) -> bytes:
        """For a Responses upstream. What it returns is sealed, so it is passed on as it is."""
        return await self._ask(self._outgoing(request, verdict, context, "compact"))

    async def _ask(self, outgoing: Outgoing) -> bytes:
        body = await self._call(outgoing, read_body)
        if isinstance(body, Failed):
            raise body.to_error()
        return self.client.without_keys(body)

    def _outgoing(
        self, request: Request, verdict: Verdict | None, context: RequestContext | None, endpoint: str = ""
    ) -> Outgoing:
        """The caller's own body goes only for the very request decoded from it, so no edit can be bypassed."""
        if verdict and verdict.request is not request:
            raise PolicyError("The policy cleared another request than this one.")
        codec, context, dropped = self.client.codec, context or RequestContext(), list[str]()
        if context.decoded and context.codec is codec and context.decoded.request is request:
            body, replayed = codec.replay_request(context.decoded, dropped), True
        else:
            body, replayed = codec.encode_request(request, self.client.settings.trusted, dropped), False
        body["model"] = self.settings.id
        url = self.client.url
        if endpoint:
            url = url.with_path(f"{url.raw_path}/{endpoint}", encoded=True, keep_query=True)
        else:
            self._apply_settings(body)
        if endpoint in COUNTED_FIELDS:
            body = {name: value for name, value in body.items() if name in COUNTED_FIELDS[endpoint]}
        headers = self.client.headers_for(context, verdict is not None and verdict.redacted)
        return Outgoing(url, msgspec.json.encode(body), headers, dropped, replayed, self.client.deadline(), verdict)

    def _apply_settings(self, body: JsonObject) -> None:
        codec = self.client.codec
        if codec is CHAT and self.client.settings.use_legacy_max_tokens and "max_completion_tokens" in body:
            body["max_tokens"] = body.pop("max_completion_tokens")
        codec.apply_settings(body, self.settings.extra_body, self.settings.reasoning_effort)

    async def _call(self, outgoing: Outgoing, read: Callable[[HttpResponse], Awaitable[T | Failed]]) -> T | Failed:
        client, breaker = self.client, self._breaker
        retries = client.settings.max_retries if self.healthy else 0
        breaker.begin(time.monotonic())
        attempt = 0
        while True:
            result = await self._attempt(outgoing, read)
            if not isinstance(result, Failed):
                if not isinstance(result, Opened):  # which may yet break off
                    breaker.succeeded()
                if attempt:
                    client.metrics.count("router_retry_recovered_total")
                return result
            if attempt == retries or result.code == TIMED_OUT or not is_transient(result.status):
                break
            wait = retry_wait(attempt, result.retry_after)
            if outgoing.deadline is not None and time.monotonic() + wait >= outgoing.deadline:
                break
            await asyncio.sleep(wait)
            attempt += 1
        if is_transient(result.status):
            breaker.failed(time.monotonic())
        else:
            breaker.succeeded()
        return client.presentable(result, outgoing.headers)

    async def _attempt(self, outgoing: Outgoing, read: Callable[[HttpResponse], Awaitable[T | Failed]]) -> T | Failed:
        response = result = None
        try:
            response = await self.client.send(
                "POST", outgoing.url, outgoing.headers, outgoing.body, outgoing.deadline, outgoing.verdict
            )
            result = await (read(response) if response.status < 300 else read_refusal(response))
        except MiniCPMError as error:
            if response is None and not isinstance(error, RequestFailedError):
                raise  # the policy kept it from being sent, which says nothing of the upstream's health
            return Failed.from_error(error)
        finally:
            if response is not None and not isinstance(result, Opened):
                response.release()
        return result

    async def _open(self, response: HttpResponse, request: Request, outgoing: Outgoing) -> Opened | Failed:
        if response.headers.get("content-encoding", "identity") != "identity":
            return Failed.of_upstream("The upstream compressed its reply, though it was asked not to")
        reader = self.client.codec.reader(request)
        content_type = response.headers.get("content-type", "")
        streamed = "event-stream" in content_type or (request.stream and "/json" not in content_type)
        verbatim = outgoing.replayed and streamed == request.stream
        if streamed:
            batch = await self._next_batch(response, reader, verbatim, opening=True)
        else:
            batch = reader.whole(self.client.without_keys(await read_body(response)))
            if verbatim:
                batch.append(Verbatim(reader.verbatim()))
        if isinstance(reader.end, Failed) and (not streamed or all(isinstance(event, Verbatim) for event in batch)):
            return reader.end
        head = UpstreamReply(self.client.returned_headers(response), outgoing.dropped, verbatim)
        return Opened(response, reader, verbatim, [head, *batch])

    async def _next_batch(
        self, response: HttpResponse, reader: Reader, verbatim: bool, opening: bool = False
    ) -> list[Event]:
        """A stream's opening frames are held until output follows, so that another target can still take over."""
        held = bytearray()
        while True:
            batch = reader.feed(self.client.without_keys(await response.read()))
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
