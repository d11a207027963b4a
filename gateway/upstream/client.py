"""One upstream server: its address, credentials and connections. Nothing leaves the gateway but through `send`."""

import re
import ssl
import time
from collections.abc import Mapping
from functools import partial
from urllib.request import getproxies, proxy_bypass

from multidict import CIMultiDict
from yarl import URL

from minicpm_runtime.core.errors import InvalidRequestError, RequestFailedError
from minicpm_runtime.core.events import Failed
from minicpm_runtime.gateway.context import RequestContext
from minicpm_runtime.gateway.monitoring.metrics import Metrics
from minicpm_runtime.gateway.policy.verdict import LOOSEST, PolicyError, Verdict, run_scan
from minicpm_runtime.gateway.settings import ClientSettings, is_loopback
from minicpm_runtime.gateway.upstream.connections import Connections, HttpResponse
from minicpm_runtime.gateway.upstream.reliability import read_retry_after
from minicpm_runtime.protocols.failures import read_error_body
from minicpm_runtime.protocols.messages import MESSAGES
from minicpm_runtime.protocols.reader import MAX_REPLY_BYTES, TOO_LARGE
from minicpm_runtime.protocols.registry import CODECS

ENDPOINTS = {"openai_chat": "/chat/completions", "openai_responses": "/responses", "anthropic_messages": "/v1/messages"}
OPENAI_SUFFIX = re.compile(r"(/chat/completions|/responses)?/*$")
ANTHROPIC_SUFFIX = re.compile(r"(/v1(/messages)?)?/*$")

ALWAYS_FORWARDED = ("x-request-id",)
# With forward_auth: the credential, and what providers check beside it.
OPENAI_AUTH = ("authorization", "api-key", "chatgpt-account-id", "x-openai-fedramp", "openai-organization")
OPENAI_CLIENT = ("openai-project", "openai-beta", "originator", "session-id", "user-agent")
ANTHROPIC_AUTH = ("authorization", "x-api-key", "anthropic-beta", "x-app", "user-agent")
CREDENTIALS = ("authorization", "x-api-key", "api-key")
FORWARDED_WHEN_REDACTED = (*OPENAI_AUTH, "openai-project", "x-api-key", "anthropic-beta")
SECRET_HEADER = re.compile("auth|key|token|secret", re.IGNORECASE)
RETURNED = frozenset(("x-request-id", "request-id", "traceparent", "tracestate", "baggage", "openai-processing-ms"))
RETURNED_PREFIXES = ("x-ratelimit-", "anthropic-ratelimit-", "x-upstream-")

MASK = "[redacted]"
# Local servers take any word for a key ("none", "ollama"), and a model may well write that word.
SHORTEST_KEY_IN_ERRORS = 6
SHORTEST_KEY_IN_REPLIES = 16


class UpstreamClient:
    def __init__(
        self,
        settings: ClientSettings,
        metrics: Metrics | None = None,
        api_key: str | None = None,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self.settings = settings
        self.metrics = metrics or Metrics()
        self.codec = CODECS[settings.format]
        base = URL(settings.base_url)
        root = (ANTHROPIC_SUFFIX if settings.anthropic else OPENAI_SUFFIX).sub("", base.raw_path, count=1)
        self.url = base.with_path(root + ENDPOINTS[settings.format], encoded=True, keep_query=True)
        models = "/v1/models" if settings.anthropic else "/models"
        self._models_url = base.with_path(root + models, encoded=True, keep_query=True)
        key = api_key or settings.api_key
        self._headers = CIMultiDict({"content-type": "application/json", "user-agent": "minicpm-runtime"})
        if settings.anthropic:
            self._headers["anthropic-version"] = "2023-06-01"
        if key:
            self._headers.update({"x-api-key": key} if settings.anthropic else {"authorization": f"Bearer {key}"})
        self._headers.update(settings.extra_headers)
        named = [*settings.extra_headers.items(), *base.query.items()]
        secrets = [key, base.password, *(value for name, value in named if SECRET_HEADER.search(name))]
        self._secrets = [secret.removeprefix("Bearer ") for secret in secrets if secret]
        self._long_secrets = [secret.encode() for secret in self._secrets if len(secret) >= SHORTEST_KEY_IN_REPLIES]
        self._connections = Connections(self.url, None if settings.trusted else _proxy_for(base), tls)

    async def send(
        self,
        method: str,
        url: URL,
        headers: Mapping[str, str],
        body: bytes,
        deadline: float | None,
        verdict: Verdict | None,
    ) -> HttpResponse:
        """Checks the verdict and sends the request. The deadline is on the monotonic clock, and covers the response."""
        await self.check(verdict, headers, body)
        try:
            response = await self._connections.request(method, url, headers, body, deadline)
        except RequestFailedError:
            self.metrics.upstream_attempt(None)
            raise
        self.metrics.upstream_attempt(response.status)
        return response

    async def ask_for_models(self, seconds: float) -> tuple[int, bytes]:
        """Returns the status and body of the model list. It sends nothing of the user's but the key."""
        deadline = time.monotonic() + seconds
        response = await self.send(
            "GET", self._models_url, self._headers, b"", deadline, Verdict(LOOSEST, self.settings)
        )
        try:
            return response.status, await read_body(response)
        finally:
            response.release()

    async def check(self, verdict: Verdict | None, headers: Mapping[str, str], body: bytes) -> None:
        """Raises unless the verdict authorises sending these bytes. Only a trusted client needs no verdict."""
        if verdict is None and self.settings.trusted:
            return
        if verdict is None or verdict.client != self.settings:
            raise PolicyError("No policy has authorised this request to leave the machine.")
        if verdict.inspect:
            forwarded = {
                name: value
                for name, value in headers.items()
                if value != self._headers.get(name) and name not in CREDENTIALS
            }
            await run_scan(len(body), partial(verdict.inspect, body, forwarded))

    async def close(self) -> None:
        await self._connections.close()

    def deadline(self) -> float | None:
        return None if self.settings.timeout_ms is None else time.monotonic() + self.settings.timeout_ms / 1000

    def headers_for(self, context: RequestContext, redacted: bool = False) -> Mapping[str, str]:
        """Returns the headers to send. A redacted request forwards only the credential that `forward_auth` asks for."""
        forwarded = context.forwardable_headers(ALWAYS_FORWARDED)
        if self.settings.forward_auth:
            forwarded |= self._caller_credential(context)
        if redacted:
            forwarded = {name: value for name, value in forwarded.items() if name in FORWARDED_WHEN_REDACTED}
        if not forwarded:
            return self._headers
        headers = self._headers.copy()
        headers.update(forwarded)
        headers.update(self.settings.extra_headers)
        return headers

    def _caller_credential(self, context: RequestContext) -> dict[str, str]:
        anthropic = self.settings.anthropic
        if context.codec and anthropic != (context.codec is MESSAGES):
            family = "/v1/messages" if anthropic else "an OpenAI endpoint"
            raise InvalidRequestError(f"This model forwards your own credential, so call it through {family}", "model")
        forwarded = context.forwardable_headers(ANTHROPIC_AUTH if anthropic else OPENAI_AUTH + OPENAI_CLIENT)
        betas = [beta.strip() for beta in forwarded.pop("anthropic-beta", "").split(",")]
        if oauth := ",".join(beta for beta in betas if beta.startswith("oauth-")):
            forwarded["anthropic-beta"] = oauth
        return forwarded

    def returned_headers(self, response: HttpResponse) -> dict[str, str]:
        return {
            name: self._scrub(value, self._secrets)
            for given, value in response.headers.items()
            if ((name := given.lower()) in RETURNED or name.startswith(RETURNED_PREFIXES)) and value.isprintable()
        }

    def scrub_reply(self, data: bytes) -> bytes:
        """Removes this client's keys from a reply."""
        for secret in self._long_secrets:
            data = data.replace(secret, MASK.encode())
        return data

    def scrub_failure(self, failure: Failed, sent_headers: Mapping[str, str]) -> Failed:
        """Removes keys from an error, since providers quote the key that they refuse."""
        forwarded = [sent_headers[name].removeprefix("Bearer ") for name in CREDENTIALS if name in sent_headers]
        secrets = self._secrets + forwarded
        message, code = self._scrub(failure.message, secrets), self._scrub(failure.code, secrets)
        field = failure.field and self._scrub(failure.field, secrets)
        return Failed(failure.status, code, message, field, failure.retry_after)

    @staticmethod
    def _scrub(text: str, secrets: list[str]) -> str:
        for secret in secrets:
            if len(secret) >= SHORTEST_KEY_IN_ERRORS:
                text = text.replace(secret, MASK)
        return text


async def read_body(response: HttpResponse) -> bytes:
    pieces, size = [], 0
    while piece := await response.read():
        pieces.append(piece)
        size += len(piece)
        if size > MAX_REPLY_BYTES:
            raise TOO_LARGE.to_error()
    return b"".join(pieces)


async def read_failure(response: HttpResponse) -> Failed:
    """Reads a response that is an error or a redirect."""
    if response.status < 400:
        return Failed.of_upstream("The upstream redirects, which is never followed: correct its base_url")
    failure = read_error_body(response.status, await read_body(response))
    failure.retry_after = read_retry_after(response.headers.get("retry-after"), time.time())
    return failure


def _proxy_for(url: URL) -> URL | None:
    host = url.host or ""
    proxy = None if is_loopback(host) or proxy_bypass(host) else getproxies().get(url.scheme)
    return URL(proxy if "://" in proxy else f"http://{proxy}") if proxy else None
