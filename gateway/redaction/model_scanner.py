"""Has the privacy model read a request's strings, and remembers what it found so that each piece is read once."""

import asyncio
from collections.abc import Collection, Iterator, Sequence, Set
from functools import partial
from hashlib import sha256

from cachetools import LRUCache

from minicpm_runtime.core.encoding import DetectedToken
from minicpm_runtime.core.errors import MiniCPMError, UnavailableError
from minicpm_runtime.gateway.policy.verdict import run_scan
from minicpm_runtime.gateway.redaction.detectors import learned
from minicpm_runtime.gateway.redaction.findings import BLANK, Finding, Kind, Span
from minicpm_runtime.gateway.redaction.scanner import without_placeholders
from minicpm_runtime.gateway.redaction.spelling import NormalizedText
from minicpm_runtime.gateway.redaction.strings import Field
from minicpm_runtime.gateway.target import SpanDetector

CACHE_ENTRIES = 1 << 18  # a piece and each of its findings count as one
BATCH_CHARS = 256 << 10
REMEDIES = (
    "Either get it running (`minicpm-runtime status` and `doctor` say what is wrong), "
    'or set model = "none" under [redaction] to mask by patterns alone'
)
NOT_STARTED = (
    "It was not started: restart the daemon, or in a program give `open_router` a `detector`. "
    'Or set model = "none" under [redaction] to mask by patterns alone'
)

ModelFindings = dict[Field, list[Finding]]


class FieldPieces:
    """A string as the model reads it: behind its name, with its escapes undone, in overlapping pieces."""

    def __init__(self, field: Field) -> None:
        name, value = field
        self.field = field
        self._prefix = f"{name}: ".encode() if name else b""
        self._text = NormalizedText(self._prefix + without_placeholders(value.encode()).replace(BLANK, b" "))
        view = self._text.view
        self.pieces: dict[Span, bytes] = {
            (start, end): sha256(view.text[start:end]).digest() for start, end in view.windows.values()
        }

    def piece(self, span: Span) -> str:
        """Decodes a piece. A byte that is not UTF-8, as from `%ff`, becomes `?`, so that offsets hold."""
        return self._text.view.text[slice(*span)].decode(errors="surrogateescape").encode(errors="replace").decode()

    def findings(self, by_digest: dict[bytes, list[Finding]], spared: Set[str]) -> list[Finding]:
        """Maps the findings in the pieces back to the string as it was written."""
        found = {
            (offset + start, offset + end, kind)
            for (offset, _), digest in self.pieces.items()
            for start, end, kind in by_digest[digest]
            if self._text.view.text[offset + start : offset + end].decode(errors="replace") not in spared
        }
        skip = len(self._prefix)
        in_source = self._text.map_to_source(sorted(found))
        return [(max(start - skip, 0), end - skip, kind) for start, end, kind in in_source if end > skip]


class ModelScanner:
    """Asks the detector's worker about the pieces that it has not read yet. Use it from one event loop."""

    def __init__(self, detector: SpanDetector | None, kinds: Collection[Kind]) -> None:
        self._detector = detector
        self._kinds = frozenset(kinds)
        self._cache = LRUCache[bytes, list[Finding]](CACHE_ENTRIES, lambda found: min(1 + len(found), CACHE_ENTRIES))

    async def find(self, fields: Sequence[Field], spared: Set[str]) -> ModelFindings:
        """Returns each string's findings, but for `spared` values. Raises UnavailableError if the model cannot run."""
        size = sum(len(text) for _, text in fields)
        texts = await run_scan(size, lambda: [FieldPieces(field) for field in fields])
        found: dict[bytes, list[Finding]] = {}
        unread: dict[bytes, str] = {}
        for text in texts:
            for span, digest in text.pieces.items():
                if digest in self._cache:
                    found[digest] = self._cache[digest]
                else:
                    unread[digest] = text.piece(span)
        for batch in _batches(unread):
            pieces = [unread[digest] for digest in batch]
            judge = partial(self._findings_in, pieces, await self._read(pieces))
            read = dict(zip(batch, await asyncio.to_thread(judge), strict=True))
            self._cache.update(read)
            found |= read
        return await run_scan(size, lambda: {text.field: text.findings(found, spared) for text in texts})

    async def _read(self, pieces: list[str]) -> list[list[DetectedToken]]:
        problem = "The privacy detector cannot run, so nothing was sent"
        if self._detector is None:
            raise UnavailableError(f"{problem}. {NOT_STARTED}")
        try:
            return await self._detector.detect(pieces, learned.FLOOR)
        except MiniCPMError as error:
            raise UnavailableError(f"{problem} ({error}). {REMEDIES}") from None

    def _findings_in(self, pieces: list[str], tokens: list[list[DetectedToken]]) -> list[list[Finding]]:
        return [
            _in_bytes(piece, [found for found in learned.findings_in(piece, each) if found[2] in self._kinds])
            for piece, each in zip(pieces, tokens, strict=True)
        ]


def _batches(pieces: dict[bytes, str]) -> Iterator[list[bytes]]:
    """Groups the digests of the pieces. Each batch is cached as it ends, so a caller who retries loses little."""
    batch, size = list[bytes](), 0
    for digest, piece in pieces.items():
        batch.append(digest)
        size += len(piece)
        if size >= BATCH_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _in_bytes(text: str, findings: list[Finding]) -> list[Finding]:
    """Converts offsets of characters to offsets of UTF-8."""
    offsets, read, size = {}, 0, 0
    for offset in sorted({offset for found in findings for offset in found[:2]}):
        size += len(text[read:offset].encode())
        offsets[offset], read = size, offset
    return [(offsets[start], offsets[end], kind) for start, end, kind in findings]
