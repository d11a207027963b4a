"""Turns attached documents into text, so that any model can read them and redaction can scan them."""

import asyncio
import base64
import hashlib
import json
import mimetypes
import subprocess
import sys
from urllib.parse import unquote_to_bytes

import msgspec
from cachetools import LRUCache

from minicpm_runtime.core.conversation import Media, Request, Text, media_in, with_media_replaced
from minicpm_runtime.core.errors import InvalidRequestError
from minicpm_runtime.formats import document_text
from minicpm_runtime.formats.document_text import MAX_TEXT_CHARS, Extracted, Format

READ_SECONDS = 60  # for all of a request's documents
MAX_DOCUMENTS = 2000  # in a request
MAX_PARSERS = 2  # child processes at a time
MAX_REQUEST_CHARS = 4 * MAX_TEXT_CHARS
ENTRY_CHARS = 200  # a cache entry's own overhead
PDF_SIGNATURE_WITHIN = 1024  # bytes from the start
ZIP_SIGNATURE = b"PK\x03\x04"
NOT_TEXT = Extracted()


class DocumentReader:
    """Reads text, CSV, DOCX and PDF files. It caches what it parses, since each turn sends the files again."""

    def __init__(self) -> None:
        self._parsers = asyncio.Semaphore(MAX_PARSERS)
        self._parsed = LRUCache[bytes, Extracted](MAX_REQUEST_CHARS, lambda entry: ENTRY_CHARS + len(entry.text or ""))

    async def as_text(self, request: Request, keep_pdfs: bool = False) -> Request:
        """Returns the request with text in place of each document that has some. Scans stay as they are."""
        texts: dict[Media, Text] = {}
        chars, deadline = 0, asyncio.get_running_loop().time() + READ_SECONDS
        numbered = enumerate(media_in(request), 1)
        documents = [(n, media) for n, media in numbered if media.kind == "document" and media.url.startswith("data:")]
        if len(documents) > MAX_DOCUMENTS:
            raise InvalidRequestError(f"messages: a request may hold at most {MAX_DOCUMENTS:,} documents", "messages")
        for number, media in documents:
            try:
                async with asyncio.timeout_at(deadline):
                    extracted = await self._read(media, keep_pdfs)
            except TimeoutError:
                extracted = Extracted(fault=f"was not read within {READ_SECONDS} seconds. Send less at once")
            if (chars := chars + len(extracted.text or "")) > MAX_REQUEST_CHARS:
                extracted = Extracted(fault=f"takes the documents past {MAX_REQUEST_CHARS:,} characters in all")
            if extracted.fault:
                name = f" {media.filename[:80]!r}" if media.filename else ""
                raise InvalidRequestError(f"Attachment {number} (document{name}) {extracted.fault}.", "messages")
            if extracted.text is not None:
                heading = f"File: {media.filename}\n\n" if media.filename else ""
                texts[media] = Text(f"<document>\n{heading}{extracted.text}\n</document>\n")
        return with_media_replaced(request, lambda media: texts.get(media, media)) if texts else request

    async def _read(self, media: Media, keep_pdfs: bool) -> Extracted:
        """Picks the parser by the bytes, since clients mislabel files."""
        header, _, payload = media.url.partition(",")
        try:
            data = _from_base64(payload) if header.endswith(";base64") else unquote_to_bytes(payload)
        except ValueError:
            return Extracted(fault="is not valid base64")
        if data.startswith(ZIP_SIGNATURE):
            return await self._parse("docx", data)
        claimed = f"{header} {mimetypes.guess_type(media.filename or '')[0]}"
        if data.startswith(b"%PDF-") or ("text/" not in claimed and b"%PDF-" in data[:PDF_SIGNATURE_WITHIN]):
            return NOT_TEXT if keep_pdfs else await self._parse("pdf", data)
        try:
            text = data.decode(json.detect_encoding(data))
        except UnicodeError:
            return Extracted(fault="is not UTF-8 text. Save it as UTF-8") if "text/" in claimed else NOT_TEXT
        return NOT_TEXT if "\0" in text and "text/" not in claimed else Extracted(text.replace("\r\n", "\n"))

    async def _parse(self, format: Format, data: bytes) -> Extracted:
        digest = hashlib.sha256(data).digest()
        if digest not in self._parsed:
            async with self._parsers:
                self._parsed[digest] = self._parsed.get(digest) or await _parse_in_child(format, data)
        return self._parsed[digest]


def _from_base64(payload: str) -> bytes:
    return base64.urlsafe_b64decode(payload + "==")  # which takes the standard alphabet too


async def _parse_in_child(format: Format, data: bytes) -> Extracted:
    command = sys.executable, "-P", "-m", document_text.__name__, format
    # Not asyncio's subprocesses, which the gateway's event loop on Windows lacks.
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    try:
        output, _ = await asyncio.to_thread(child.communicate, data)
    finally:
        child.kill()  # which does nothing once it has ended
    if child.returncode:
        return Extracted(fault="is damaged, or needs too much memory to read")
    return msgspec.json.decode(output, type=Extracted)
