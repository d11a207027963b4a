"""Masks one request, checks the bytes that were made of it, and restores its reply."""

from collections import Counter
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from minicpm_runtime.core.conversation import Request
from minicpm_runtime.core.events import Event
from minicpm_runtime.gateway.context import RequestContext
from minicpm_runtime.gateway.redaction.detectors.values import SAMPLE_BYTES
from minicpm_runtime.gateway.redaction.findings import Finding, Kind, RedactionError
from minicpm_runtime.gateway.redaction.gutters import split_at_gutters
from minicpm_runtime.gateway.redaction.memory import PROCESS_MEMORY, SHORTEST_INSIDE_WORDS, Memory, Values, find_values
from minicpm_runtime.gateway.redaction.numbers import allowing_placeholders
from minicpm_runtime.gateway.redaction.outgoing import seals_in, unread_fields
from minicpm_runtime.gateway.redaction.placeholders import Placeholders, stored_key
from minicpm_runtime.gateway.redaction.restoring import restored_batches
from minicpm_runtime.gateway.redaction.scanner import Scan, Scanner, short_first
from minicpm_runtime.gateway.redaction.settings import RedactionSettings
from minicpm_runtime.gateway.redaction.strings import Field, Strings
from minicpm_runtime.gateway.redaction.vault import Vault

UNREAD_BLOCKS = ("content.", "input.")
MAX_TEXT_BYTES = 8 << 20  # about two million tokens
MAX_ROUNDS = 6
NEAR = 512  # characters on each side of a mask that are read again


class Redactor:
    """What all requests share."""

    def __init__(
        self,
        settings: RedactionSettings,
        memory: Memory | None = None,
        key: bytes | None = None,
        known: Iterable[str] = (),
    ) -> None:
        """`known` are secrets that need no detecting: the gateway's own keys."""
        self.memory = memory or PROCESS_MEMORY
        self.scanner = Scanner(settings)
        self._placeholders = Placeholders(key or stored_key())
        self._own = Values({secret.encode(): "token" for secret in known if len(secret) >= SHORTEST_INSIDE_WORDS})

    def redact(self, request: Request, context: RequestContext | None = None) -> "Redacted":
        _refuse_unread_blocks(context or RequestContext())
        with _failing_closed():
            return Redacted(self, request)

    def scan(self, fields: list[Field], known: list[Values]) -> tuple[Scan, list[Values]]:
        """Also gives the values known by now: these, which memory may since have let go, and any that are new."""
        scan = self._detect(fields)
        # Addresses and blobs give themselves away wherever they stand, and would crowd out the rest.
        found = [
            (value, kind)
            for value, kind in scan.found_values()
            if kind != "email" and (kind != "random" or len(value) <= SAMPLE_BYTES)
        ]
        if found or not known:
            known = list(dict.fromkeys([self._own, *known, *self.memory.learn(found)]))
        return _recognise(scan, known), known

    def is_clean(self, excerpts: list[Field], known: list[Values]) -> bool:
        """Learns nothing, since what is cut out of its context may only look like a value."""
        return not _recognise(self._detect(excerpts), known).found_values()

    def _detect(self, fields: list[Field]) -> Scan:
        scan = Scan(fields, self.scanner.allowed)
        scan.run(self.scanner.find)
        return scan

    def placeholder(self, value: bytes, kind: Kind) -> str:
        """One for a value, however it was found this time."""
        return self._placeholders.of(value, self.memory.kind_of(value) or kind)


class Redacted:
    """`request` is always a new one, so the caller's raw body is never sent in its place."""

    def __init__(self, redactor: Redactor, original: Request) -> None:
        self.counts = Counter[Kind]()
        self._redactor = redactor
        self._original = original
        self._known: list[Values] = []
        self._clean: set[str] = set()  # scanned with nothing found under any name, or sealed
        strings = Strings(original)
        fields = short_first(dict.fromkeys(strings.fields))
        if sum(len(text.encode()) for _, text in fields) > MAX_TEXT_BYTES:
            raise RedactionError(f"The request has over {MAX_TEXT_BYTES >> 20} MiB of text to scan; send less")
        self._vault = vault = Vault(original, fields)
        self.request = strings.rewritten(self._mask_until_clean(fields), vault.mask_name)
        self._clean |= seals_in(self.request)
        if vault.integers:
            self.request = allowing_placeholders(self.request)

    def check(self, body: bytes, forwarded_headers: Mapping[str, str] | None = None) -> None:
        """Reads the very bytes that are about to leave, whatever made them, and raises if anything is left to mask."""
        with _failing_closed():
            unread = unread_fields(body, self._clean).union((forwarded_headers or {}).items())
            scan, _ = self._redactor.scan(short_first(sorted(unread)), self._known)
        if kinds := sorted({kind for _, kind in scan.found_values()}):
            raise RedactionError(f"After masking, the request still held a value ({', '.join(kinds)}); it was not sent")

    def restore(self, batches: AsyncGenerator[list[Event], None]) -> AsyncGenerator[list[Event], None]:
        return restored_batches(batches, self._vault, self._original)

    def restore_text(self, text: str) -> str:
        return self._vault.restore(text)

    def _mask_until_clean(self, fields: list[Field]) -> dict[Field, str]:
        """Masking one value can bring another within a detector's reach, so the text round each mask is read again."""
        masked, changes = fields.copy(), dict[Field, str]()
        for attempt in range(MAX_ROUNDS):
            scan, self._known = self._redactor.scan(masked, self._known)
            excerpts = []
            for index, found in scan.findings().items():
                (name, _) = field = fields[index]
                pieces = self._mask(scan.values[index], found, again=attempt > 0)
                changes[field] = self._vault.join(pieces)
                masked[index] = name, changes[field]
                # Detectors look only so far, and masking a long value may bring anything within their reach.
                has_shrunk = any(end - start > NEAR for start, end, _ in found)
                excerpts.append(masked[index] if has_shrunk else (name, _near_masks(pieces)))
            if self._redactor.is_clean(excerpts, self._known):
                self._clean = {text for _, text in masked} - {text for _, text in changes}
                break
        return changes

    def _mask(self, text: bytes, findings: list[Finding], again: bool) -> list[str]:
        pieces: list[str] = []
        position, vault = 0, self._vault
        findings = list(split_at_gutters(text, findings))
        for start, end, kind in findings:
            value = vault.unmasked(text[start:end].decode()).encode() if again else text[start:end]
            placeholder = vault.keep(value.decode(), self._redactor.placeholder(value, kind), kind)
            pieces += text[position:start].decode(), placeholder
            position = end
        self.counts.update([kind for _, _, kind in findings])
        return [*pieces, text[position:].decode()]


def _recognise(scan: Scan, known: list[Values]) -> Scan:
    search = partial(find_values, [values for values in known if values.entries])
    scan.run(lambda blocks: [block.find(search) for block in blocks])
    return scan


def _near_masks(pieces: list[str]) -> str:
    """Without the middle of each long stretch between two masks."""
    return "".join(each if len(each) < 3 * NEAR else f"{each[:NEAR]}\n\0\n{each[-NEAR:]}" for each in pieces)


def _refuse_unread_blocks(context: RequestContext) -> None:
    """An answer given without a part of the conversation would be a wrong one."""
    decoded = context.decoded
    if decoded and (decoded.upstream_state or any(n.startswith(UNREAD_BLOCKS) for n in decoded.dropped)):
        raise RedactionError("The request has a block of an unknown or sealed type, which cannot be scanned; remove it")


@contextmanager
def _failing_closed() -> Iterator[None]:
    try:
        yield
    except RedactionError:
        raise
    except Exception as error:  # its text may quote the request
        raise RedactionError(f"The request could not be scanned ({type(error).__name__}), so it was not sent") from None
