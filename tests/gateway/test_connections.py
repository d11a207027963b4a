"""HTTP as upstreams really speak it: TLS, proxies, and every way of framing or breaking a reply."""

import asyncio
import json
import ssl
import subprocess
from base64 import b64encode
from contextlib import asynccontextmanager, suppress
from functools import partial

import pytest
from yarl import URL

from minicpm_runtime.core.errors import RequestFailedError
from minicpm_runtime.gateway.upstream.client import read_body
from minicpm_runtime.gateway.upstream.connections import Connections
from support.gateway import CHAT, MESSAGES, greeting, running_gateway, upstream_config
from support.upstreams import MockUpstream, refusal

OK = b"HTTP/1.1 200 OK\r\n"
HELLO = OK + b"Content-Length: 5\r\n\r\nhello"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n3\r\nllo\r\n"
MAX_UNREAD_BYTES = 512 << 10
CLOUD = "cloud.test"  # only ever a name given to the proxy below, which goes to loopback whatever it is asked for


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    path = tmp_path_factory.mktemp("tls") / "both.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext"
    names = f"subjectAltName=IP:127.0.0.1,DNS:{CLOUD}"
    subprocess.run([*make.split(), names, "-out", path, "-keyout", f"{path}.key"], check=True, capture_output=True)
    return path


@pytest.fixture
async def secure(certificate, monkeypatch):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate, f"{certificate}.key")
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    async with MockUpstream(tls=context) as mock:
        yield mock


@asynccontextmanager
async def listening(serve):
    async def quietly(reader, writer):
        with suppress(ConnectionError, asyncio.IncompleteReadError, asyncio.CancelledError):
            await serve(reader, writer)
        writer.close()

    server = await asyncio.start_server(quietly, "127.0.0.1", 0)
    yield URL(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
    server.close()


@asynccontextmanager
async def proxy_to(upstream, monkeypatch, tunnel_status=200):
    """Yields the head of the first request on each connection."""
    heads = []

    async def pipe(reader, writer):
        while data := await reader.read(1 << 16):
            writer.write(data)
        writer.close()

    async def serve(reader, writer):
        heads.append((await reader.readuntil(b"\r\n\r\n")).decode())
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", URL(upstream.url).port)
        if heads[-1].startswith("CONNECT"):
            writer.write(b"HTTP/1.1 %d Said\r\n\r\n" % tunnel_status)
        else:
            far_writer.write(heads[-1].encode())
        await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))

    async with listening(serve) as url:
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, str(url.with_user("lee").with_password("p@ss")))
        monkeypatch.setenv("no_proxy", "")
        yield heads


@pytest.mark.parametrize("stream", [False, True])
async def test_an_https_upstream_answers_on_one_connection(secure, stream):
    secure.script = [["word " * 2000]]
    async with running_gateway(upstream_config(secure.url)) as gateway:
        replies = [await gateway.post(MESSAGES, greeting(MESSAGES, CHAT, stream=stream)) for _ in range(2)]
    assert [reply.status for reply in replies] == [200, 200] and '"end_turn"' in replies[1].text
    assert len({request.connection for request in secure.received}) == 1


async def test_a_reply_compressed_against_our_wish_is_named(gateway, upstream):
    upstream.script = [refusal(200, headers={"content-encoding": "gzip"})]
    reply = await gateway.post(CHAT, greeting(CHAT, CHAT))
    assert upstream.received[0].headers["accept-encoding"] == "identity"
    assert reply.status == 502 and "compressed" in reply.text


async def test_a_certificate_that_nobody_vouches_for_gets_nothing(secure, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    async with running_gateway(upstream_config(secure.url, "max_retries = 0")) as gateway:
        reply = await gateway.post(CHAT, greeting(CHAT, CHAT))
    assert reply.status == 502 and "certificate" in reply.text and not secure.received


@pytest.mark.parametrize(
    ("host", "tunnel_status", "status"), [(CLOUD, 200, 200), ("other.test", 200, 502), (CLOUD, 407, 502)]
)
async def test_an_untrusted_https_client_tunnels_through_the_proxy(secure, monkeypatch, host, tunnel_status, status):
    async with (
        proxy_to(secure, monkeypatch, tunnel_status) as heads,
        running_gateway(upstream_config(f"https://{host}", "max_retries = 0")) as gateway,
    ):
        replies = [await gateway.post(CHAT, greeting(CHAT, CHAT, stream=stream)) for stream in (True, False)]
    assert [reply.status for reply in replies] == [status] * 2
    assert (len(heads), len(secure.received)) == ((1, 2) if status == 200 else (2, 0))
    assert heads[0].startswith(f"CONNECT {host}:443 ") and b64encode(b"lee:p@ss").decode() in heads[0]
    assert not any("proxy-authorization" in request.headers for request in secure.received)


async def test_an_untrusted_http_client_asks_the_proxy_for_the_whole_address(upstream, monkeypatch):
    async with proxy_to(upstream, monkeypatch) as heads, running_gateway(upstream_config(f"http://{CLOUD}")) as gateway:
        assert (await gateway.post(CHAT, greeting(CHAT, CHAT))).status == 200
    assert heads[0].startswith(f"POST http://{CLOUD}/v1/chat/completions ") and "Proxy-Authorization" in heads[0]


@asynccontextmanager
async def canned(reply, step=1 << 30, closes=False):
    """Yields a way to call a server that says `reply` to every request, and the list of those it accepts."""
    accepted = []

    async def serve(reader, writer):
        accepted.append(writer)
        while await reader.readuntil(b"\r\n\r\n"):
            for start in range(0, len(reply), step):
                writer.write(reply[start : start + step])
                await asyncio.sleep(0)
            if closes:
                return

    async with listening(serve) as url:
        connections = Connections(url, None)
        yield partial(connections.request, url=url, body=b"", deadline=None), accepted
        await connections.close()


async def fetch(request, method="GET", headers=None):
    response = await request(method, headers=headers or {})
    try:
        return await read_body(response)
    finally:
        response.release()


@pytest.mark.parametrize("step", [1, 1000])
@pytest.mark.parametrize(
    ("reply", "closes", "connections_used"),
    [
        (HELLO, False, 1),
        (OK + b"Set-Cookie: " + b"x" * 9000 + HELLO.removeprefix(OK[:-2]), False, 1),
        (CHUNKED + b"0\r\nX-Trailer: late\r\n\r\n", False, 1),
        (b"HTTP/1.1 103 Early Hints\r\nContent-Language: en\r\n\r\n" + HELLO, False, 1),
        (OK + b"Connection: close\r\nContent-Length: 5\r\n\r\nhello", True, 2),
        (b"HTTP/1.0 200 OK\r\n\r\nhello", True, 2),
    ],
)
async def test_every_framing_gives_the_body(reply, closes, connections_used, step):
    async with canned(reply, step, closes) as (request, accepted):
        assert [await fetch(request), await fetch(request)] == [b"hello"] * 2
        assert len(accepted) == connections_used


async def test_chunks_that_arrive_together_are_one_read():
    async with canned(CHUNKED + b"1\r\n!\r\n") as (request, _):
        response = await request("GET", headers={})
        assert await response.read() == b"hello!"
        response.release()


async def test_a_reply_too_many_never_answers_the_next_request():
    async with canned(HELLO + HELLO.replace(b"hello", b"stale")) as (request, accepted):
        assert [await fetch(request), await fetch(request)] == [b"hello"] * 2
        assert len(accepted) == 2


@pytest.mark.parametrize(
    "reply",
    [b"", HELLO[:-1], CHUNKED, CHUNKED + b"zz\r\n", json.dumps({}).encode(), OK + b"X: " + b"x" * 2 * MAX_UNREAD_BYTES],
    ids=["nothing", "short", "no last chunk", "bad chunk", "not HTTP", "endless header"],
)
async def test_a_broken_reply_never_looks_whole(reply):
    async with canned(reply, closes=len(reply) < MAX_UNREAD_BYTES) as (request, _):
        with pytest.raises(RequestFailedError, match=r"upstream 127\.0\.0\.1:\d+ failed"):
            await fetch(request)


async def test_head_waits_for_no_body_and_a_header_stays_one_line():
    async with canned(HELLO.removesuffix(b"hello")) as (request, _):
        assert await fetch(request, "HEAD") == b""
        with pytest.raises(RequestFailedError, match="failed"):
            await fetch(request, headers={"x-note": "one\r\nx-more: two"})


async def test_a_server_must_wait_for_a_slow_reader():
    size = 40 << 20
    async with canned(OK + b"Content-Length: %d\r\n\r\n" % size + bytes(size)) as (request, _):
        response = await request("GET", headers={})
        await asyncio.sleep(0.1)
        first = await response.read()
        assert len(first) <= 3 * MAX_UNREAD_BYTES
        assert len(first) + len(await read_body(response)) == size
        response.release()
