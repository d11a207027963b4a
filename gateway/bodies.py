"""Reads request bodies, within a size limit for each and a memory limit for all that are in flight."""

import asyncio
import gzip
import io
import sys
import zlib
from codecs import BOM_UTF8

from aiohttp import web

from minicpm_runtime.core.errors import InvalidRequestError, OverloadedError, RequestFailedError
from minicpm_runtime.protocols.parsing import check_utf8, without_lone_surrogates

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_BODY_BYTES = 32 << 20
MAX_HELD_BYTES = 512 << 20
VALUE_BYTES = 32  # once decoded, even the shortest JSON value takes as much memory as this much text
MAX_VALUES = MAX_BODY_BYTES // VALUE_BYTES
NOT_STRUCTURE = bytes(set(range(256)) - set(b'{[,"'))
ENCODINGS = ("identity", "gzip", "deflate", "zstd")


def check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        limits = f"{MAX_BODY_BYTES >> 20} MiB, uncompressed, or {MAX_VALUES:,} JSON values"
        raise RequestFailedError(413, "request_too_large", f"The request is over {limits}")


def decoded_size(json: bytes) -> int:
    """Estimates the memory that a JSON text takes once decoded: its length, or more if it has many short values."""
    # Every value follows a bracket or a comma that is outside all strings, so those are counted.
    structure = json.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, NOT_STRUCTURE)
    outside_strings = structure.split(b'"', 4 * MAX_VALUES)[::2]  # a value and its key have four quotes
    return max(len(json), VALUE_BYTES * sum(map(len, outside_strings)))


class BodyReader:
    """Reads bodies, and counts each against MAX_HELD_BYTES until its request is released."""

    def __init__(self) -> None:
        self._sizes: dict[int, int] = {}  # by the request's id()
        self._bodies: dict[int, bytes] = {}
        self._held = 0

    async def read(self, request: web.BaseRequest) -> bytes:
        """Returns the decompressed body, each time that it is asked for."""
        if id(request) not in self._bodies:
            self._bodies[id(request)] = await self._receive(request)
        return self._bodies[id(request)]

    async def _receive(self, request: web.BaseRequest) -> bytes:
        encoding = request.headers.get("content-encoding", "identity").lower()
        if encoding not in ENCODINGS:
            known = ", ".join(ENCODINGS)
            raise RequestFailedError(415, "unsupported_encoding", f"Content-Encoding must be one of {known}")
        declared = request.content_length or 0
        self._hold(request, declared)
        if "expect" in request.headers and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        pieces, size = [], 0
        try:
            while not request.content.at_eof():
                pieces.append(await request.content.readany())
                size += len(pieces[-1])
                if size > declared:
                    self._hold(request, size)
        except web.RequestPayloadError:
            raise InvalidRequestError("The body is cut off") from None
        body = b"".join(pieces)
        if encoding != "identity":
            body = await asyncio.to_thread(_decompressed, body, encoding)
            self._hold(request, len(body))
        return body.removeprefix(BOM_UTF8)

    async def read_json(self, request: web.BaseRequest) -> bytes:
        body = await self.read(request)
        self._hold(request, decoded_size(body))
        check_utf8(body)
        return without_lone_surrogates(body)

    def release(self, request: web.BaseRequest) -> None:
        self._held -= self._sizes.pop(id(request), 0)
        self._bodies.pop(id(request), None)

    def _hold(self, request: web.BaseRequest, size: int) -> None:
        self._held -= self._sizes.pop(id(request), 0)
        check_size(size)
        if self._held + size > MAX_HELD_BYTES:
            raise OverloadedError(f"The requests in flight hold {MAX_HELD_BYTES >> 20} MiB already; retry shortly")
        self._sizes[id(request)] = size
        self._held += size


def _decompressed(body: bytes, encoding: str) -> bytes:
    """Decompresses at most one byte past the size limit. aiohttp would decompress all, even of a refused request."""
    try:
        if encoding == "deflate":
            return zlib.decompressobj().decompress(body, MAX_BODY_BYTES + 1)
        with (gzip.open if encoding == "gzip" else zstd.open)(io.BytesIO(body), "rb") as unpacked:
            return unpacked.read(MAX_BODY_BYTES + 1)
    except (OSError, EOFError, zlib.error, zstd.ZstdError):
        raise InvalidRequestError("The body is cut off, or is not compressed as Content-Encoding says") from None
