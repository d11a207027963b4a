"""One upstream server: its address, credentials and connections. Nothing leaves the gateway but through `send`."""

import re
import time
from collections.abc import Container, Mapping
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
from minicpm_runtime.protocols.reader import MAX_REPLY_BYTES, TOO_LARGE
from minicpm_runtime.protocols.registry import CODECS

ALWAYS_FORWARDED = ("x-request-id",)
CREDENTIALS = ("authorization", "x-api-key", "api-key")
SECRET_HEADER = re.compile("auth|key|token|secret", re.IGNORECASE)
RETURNED = frozenset(("x-request-id", "request-id", "traceparent", "tracestate", "baggage", "openai-processing-ms"))
RETURNED_PREFIXES = ("x-upstream-", *(codec.family.returned_header_prefix for codec in CODECS.values()))

MASK = "[redacted]"
# Local servers take any word for a key ("none", "ollama"), and a model may well write that word.
SHORTEST_KEY_IN_ERRORS = 6
SHORTEST_KEY_IN_REPLIES = 16


class UpstreamClient:
    def __init__(self, settings: ClientSettings, metrics: Metrics | None = None) -> None:
        self.settings = settings
        self.metrics = metrics or Metrics()
        self.codec = settings.codec
        self.url = self.url_for(self.codec.path)
        base, key = URL(settings.base_url), settings.api_key
        self._headers = CIMultiDict({"content-type": "application/json", "user-agent": "minicpm-runtime"})
        # Azure takes a key in a header of its own, and an Entra token, which is a JWT, as a bearer token.
        key_header = settings.rules.key_header if key and not key.startswith("eyJ") else None
        self._headers.update({key_header: key} if key_header and key else self.codec.family.headers(key))
        self._headers.update(settings.extra_headers)
        named = [*settings.extra_headers.items(), *base.query.items()]
        secrets = [key, base.password, *(value for name, value in named if SECRET_HEADER.search(name))]
        self._secrets = [secret.removeprefix("Bearer ") for secret in secrets if secret]
        self._long_secrets = [secret.encode() for secret in self._secrets if len(secret) >= SHORTEST_KEY_IN_REPLIES]
        self._connections = Connections(self.url, None if settings.trusted else _proxy_for(base))

    def url_for(self, endpoint: str) -> URL:
        """Returns the address of an endpoint, such as "/v1/models", under this client's base URL."""
        base = URL(self.settings.base_url)
        return base.with_path(self.codec.family.endpoint_path(base.raw_path, endpoint), encoded=True, keep_query=True)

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

    async def ask_for_models(self, seconds: float, path: str = "/v1/models") -> tuple[int, bytes]:
        """Returns the status and body of the model list. It sends nothing of the user's but the key."""
        deadline = time.monotonic() + seconds
        response = await self.send(
            "GET", self.url_for(path), self._headers, b"", deadline, Verdict(LOOSEST, self.settings)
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
            forwarded = {
                name: value for name, value in forwarded.items() if name in self.codec.family.credential_headers
            }
        if not forwarded:
            return self._headers
        headers = self._headers.copy()
        headers.update(forwarded)
        headers.update(self.settings.extra_headers)
        return headers

    def with_beta_headers(
        self, headers: Mapping[str, str], context: RequestContext, omitted: Container[str], dropped: list[str]
    ) -> Mapping[str, str]:
        """Adds the version and the betas that a caller of the same protocol asks for, if they are well formed."""
        family = self.codec.family
        asked = context.forwardable_headers(tuple(family.feature_headers)) if context.codec is self.codec else {}
        merged = CIMultiDict(headers)
        for name, given in asked.items():
            values = [value.strip() for value in given.split(",")]
            kept = [] if name in omitted else list(filter(family.feature_headers[name].fullmatch, values))
            ours = [] if name in family.fixed_headers else merged.getall(name, [])  # a version replaces our own
            if kept:
                merged[name] = ",".join(dict.fromkeys([*",".join(ours).split(","), *kept])).strip(",")
            dropped += [name] if any(value not in merged.get(name, "") for value in values) else []
        return merged

    def _caller_credential(self, context: RequestContext) -> dict[str, str]:
        family = self.codec.family
        if context.codec and context.codec.family is not family:
            paths = " or ".join(codec.path for codec in CODECS.values() if codec.family is family)
            raise InvalidRequestError(f"This model forwards your own credential, so call it through {paths}", "model")
        forwarded = context.forwardable_headers(family.credential_headers + family.client_headers)
        return family.filter_forwarded(forwarded)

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
