"""A loopback proxy between the gateway and the strong model, which checks and counts what is really sent."""

import re
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from aiohttp import web

from minicpm_runtime.core.conversation import Request
from minicpm_runtime.core.errors import RequestFailedError
from minicpm_runtime.core.events import Finished
from minicpm_runtime.gateway.policy.verdict import LOOSEST, Policy, Verdict
from minicpm_runtime.gateway.settings import ClientSettings
from minicpm_runtime.gateway.upstream.client import UpstreamClient, read_body
from minicpm_runtime.gateway.upstream.connections import HttpResponse

HOP_BY_HOP_HEADERS = frozenset(("host", "content-length", "connection", "accept-encoding"))
RELAYED_HEADERS = ("content-type", "retry-after")
_ESCAPE = re.compile(r"\\+(?:u([0-9a-fA-F]{4})|[nrt]|)")


@dataclass
class Traffic:
    """What one task may send to the cloud, and counts of what it sent."""

    policy: Policy = LOOSEST
    secrets: list[str] = field(default_factory=list)
    calls: int = 0
    tokens: int = 0
    violations: int = 0
    secrets_sent: int = 0

    def admit(self, sent: str) -> bool:
        """Counts a request, and returns whether the policy lets it be sent on."""
        readable = _unescaped(sent)
        exposed = any(secret in sent or _unescaped(secret) in readable for secret in self.secrets)
        if self.policy == "local_only" or (self.policy == "cloud_redacted" and exposed):
            self.violations += 1
            return False
        self.calls += 1
        self.secrets_sent += exposed
        return True


class RecordingProxy:
    def __init__(self, settings: ClientSettings) -> None:
        self.traffic = Traffic()
        self._client = UpstreamClient(settings)
        self._path = f"/{secrets.token_hex(16)}"

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[str]:
        """Runs the proxy, and yields the base URL to use in place of the strong model's."""
        runner = web.ServerRunner(web.Server(self._relay, handler_cancellation=True, access_log=None))
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            yield f"http://127.0.0.1:{runner.addresses[0][1]}{self._path}"
        finally:
            await runner.cleanup()
            await self._client.close()

    async def _relay(self, http: web.BaseRequest) -> web.StreamResponse:
        if not http.path.startswith(self._path):
            return web.Response(status=404)
        client, traffic, body = self._client, self.traffic, await http.content.read()
        headers = {name: value for name, value in http.headers.items() if name.lower() not in HOP_BY_HOP_HEADERS}
        if not traffic.admit("\n".join([body.decode(), *headers.values()])):
            return _refusal(400, "eval stopped a request that breaks the route's policy")
        verdict = Verdict(LOOSEST, client.settings)
        try:
            upstream = await client.send("POST", client.url, headers, body, client.deadline(), verdict)
        except RequestFailedError as error:
            return _refusal(502, str(error))
        try:
            return await self._relay_reply(http, upstream, traffic)
        finally:
            upstream.release()

    async def _relay_reply(self, http: web.BaseRequest, upstream: HttpResponse, traffic: Traffic) -> web.StreamResponse:
        headers = {name: upstream.headers[name] for name in RELAYED_HEADERS if name in upstream.headers}
        response = web.StreamResponse(status=upstream.status, headers=headers)
        reader = self._client.codec.reader(Request("", []))
        streamed = "event-stream" in upstream.headers.get("content-type", "")
        await response.prepare(http)
        try:
            while True:
                data = await (upstream.read() if streamed else read_body(upstream))
                if upstream.status < 400 and reader.end is None:
                    (reader.feed if streamed else reader.whole)(data)
                    if isinstance(end := reader.end, Finished):
                        traffic.tokens += end.usage.prompt_tokens + end.usage.completion_tokens
                if not data:
                    return response
                await response.write(data)
        except (RequestFailedError, ConnectionError):
            return response  # the gateway sees a reply that stops short, as it would have without us


def _refusal(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message}}, status=status)


def _unescaped(text: str) -> str:
    """Undoes any depth of JSON escaping. It shares no code with redaction, which it is there to check."""
    utf16_units = _ESCAPE.sub(lambda escape: chr(int(escape[1], 16)) if escape[1] else "", text)
    return re.sub(r"[\n\r\t]", "", utf16_units.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
