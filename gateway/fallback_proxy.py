"""Forwards requests for unknown paths to the `fallback_client`'s host, with the caller's own credential."""

from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from minicpm_runtime.core.errors import RequestFailedError
from minicpm_runtime.gateway.context import OWNER
from minicpm_runtime.gateway.monitoring.activity import Activity, finishing
from minicpm_runtime.gateway.policy.verdict import LOOSEST, Verdict
from minicpm_runtime.gateway.upstream.client import UpstreamClient
from minicpm_runtime.protocols.ids import random_id

HOP_BY_HOP = {"connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "te", "trailer", "upgrade"}
FRAMING = {"content-encoding", "content-length", "transfer-encoding", "accept-encoding", "expect", "host"}
NEVER_SENT = HOP_BY_HOP | FRAMING | {"cookie", "x-minicpm-key"}
NEVER_RETURNED = HOP_BY_HOP | {"content-length", "transfer-encoding", "set-cookie", "access-control-allow-origin"}


async def forward(
    http: web.BaseRequest, body: bytes, client: UpstreamClient, own_keys: tuple[str, ...]
) -> web.StreamResponse:
    """Forwards one request of the owner's, and lists it as activity if it leaves the trust boundary."""
    activity = Activity(id=random_id(), key_id=OWNER, operation="proxy", route="fallback_client")
    if not client.settings.trusted:
        client.metrics.cloud_call(activity, "fallback_client", "proxy")
    with finishing(activity):
        return await _relay(http, body, client, own_keys)


async def _relay(
    http: web.BaseRequest, body: bytes, client: UpstreamClient, own_keys: tuple[str, ...]
) -> web.StreamResponse:
    sent = [(name, value) for name, value in http.headers.items() if name.lower() not in NEVER_SENT]
    headers = CIMultiDict((name, value) for name, value in sent if not any(key in value for key in own_keys))
    verdict = Verdict(LOOSEST, client.settings)  # a config with any stricter route has no fallback_client
    url = URL.build(
        scheme=client.url.scheme,
        authority=client.url.raw_authority,
        path=http.rel_url.raw_path,
        query_string=http.rel_url.raw_query_string,
        encoded=True,
    )
    upstream = await client.send(http.method, url, headers, body, client.deadline(), verdict)
    returned = [(name, value) for name, value in upstream.headers.items() if name.lower() not in NEVER_RETURNED]
    response = web.StreamResponse(status=upstream.status, headers=returned)
    try:
        await response.prepare(http)
        while piece := await upstream.read():
            await response.write(piece)
    except RequestFailedError:
        if http.transport:
            http.transport.abort()  # a body that was cut off must not look whole
    finally:
        upstream.release()
    return response
