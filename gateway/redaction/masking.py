"""Finds the sensitive values in a request, and replaces each with its placeholder."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate

from minicpm_runtime.core.conversation import Request
from minicpm_runtime.gateway.redaction.findings import Finding, Kind
from minicpm_runtime.gateway.redaction.gutters import split_at_gutters
from minicpm_runtime.gateway.redaction.known_values import KnownValues
from minicpm_runtime.gateway.redaction.memory_file import Issued
from minicpm_runtime.gateway.redaction.outgoing import signatures_in
from minicpm_runtime.gateway.redaction.placeholders import DIGEST_CHARS, PLACEHOLDER, SECRET_LABEL, Placeholders
from minicpm_runtime.gateway.redaction.places import Place, TextFormat, find_places
from minicpm_runtime.gateway.redaction.scanner import Scan, Scanner, short_first
from minicpm_runtime.gateway.redaction.strings import Field, rewrite
from minicpm_runtime.gateway.redaction.vault import MaskedValue, Vault

MAX_ROUNDS = 6
RESCAN_CHARS = 512  # on each side of a new placeholder
MAX_USER_BYTES = 100
_PLACEHOLDER_BYTES = re.compile(PLACEHOLDER.pattern.encode())
_URL_USER = re.compile(rb"://[^\s/:@]*+:\Z")
_STAND_IN = f"[[{SECRET_LABEL}_{'0' * DIGEST_CHARS}]]"  # marks a value's place until its placeholder is known


class Masker:
    """Masks one request. It fills the vault for the reply, and teaches the memory for later requests."""

    def __init__(self, scanner: Scanner, placeholders: Placeholders, known: KnownValues, vault: Vault) -> None:
        self.counts = Counter[Kind]()
        self.clean: set[str] = set()  # strings that were scanned, and need no mask whatever JSON key holds them
        self._scanner = scanner
        self._placeholders = placeholders
        self._known = known
        self._vault = vault
        self._by_value: dict[str, str] = {}
        self._issued: set[Issued] = set()
        self._decoded: set[tuple[bytes, Kind]] = set()  # the values that the request wrote with escapes

    def mask(self, request: Request, fields: list[Field], model_findings: Mapping[Field, list[Finding]]) -> Request:
        """Returns a masked copy. It works in rounds, since masking a value can bring another in a detector's reach."""
        fields = short_first(fields)
        current = fields.copy()  # as masked so far
        changes = self._vault.masked_texts  # filled in place, since restoring needs them too
        for _ in range(MAX_ROUNDS):
            scan = self._run_detectors(current)
            if model_findings:  # a string that an earlier round changed is no longer among its keys
                scan.add_model_findings(model_findings.get(field, []) for field in current)
            self._known.learn(scan.found_values())
            excerpts = []
            for index, findings in self._add_known_values(scan).findings().items():
                name, original = fields[index]
                pieces = self._mask_text(scan.strings[index], findings, self._vault.format_of(original))
                changes[name, original] = "".join(pieces)
                current[index] = name, changes[name, original]
                # Detectors look only so far, and masking a long value may bring anything within their reach.
                has_shrunk = any(end - start > RESCAN_CHARS for start, end, _ in findings)
                excerpts.append(current[index] if has_shrunk else (name, _excerpt_for_rescan(pieces)))
            self._known.learn([*scan.found_values(), *self._decoded], other_entries=self._issued)
            # A decoded value is new to the search, so it may stand anywhere.
            if not self.kinds_in(current if self._decoded else excerpts):
                self.clean = (self.clean | {text for _, text in current}) - {text for _, text in changes}
                break
        masked = rewrite(request, changes, self._vault.mask_name)
        self.clean |= signatures_in(masked)
        return masked

    def mask_value(self, text: str, kind: Kind) -> str:
        """Returns a placeholder for a text that no detector found, but that is known to be sensitive."""
        return self._issue(MaskedValue.read(text, (), kind), text)

    def kinds_in(self, fields: list[Field]) -> set[Kind]:
        """Returns the kinds of the values that these strings still hold. It remembers nothing."""
        return {kind for _, kind in self._add_known_values(self._run_detectors(short_first(fields))).found_values()}

    def _run_detectors(self, fields: list[Field]) -> Scan:
        scan = Scan(fields, self._scanner.allowed)
        scan.run(self._scanner.find)
        return scan

    def _add_known_values(self, scan: Scan) -> Scan:
        scan.run(lambda blocks: [block.find(self._known.find) for block in blocks])
        return scan

    def _mask_text(self, text: bytes, findings: list[Finding], text_format: TextFormat) -> list[str]:
        """Returns the masked text in pieces, of which every second one is a new placeholder."""
        pieces, position, found = list[str](), 0, list[tuple[str, Kind]]()
        findings = [part for finding in findings for part in _split_at_placeholders(text, _without_host(text, finding))]
        for start, end, kind in split_at_gutters(text, findings):
            pieces += text[position:start].decode(), _STAND_IN
            found.append((text[start:end].decode(), kind))
            position = end
        pieces.append(text[position:].decode())
        places = list(_new_places(pieces, text_format))
        pieces[1::2] = [
            self._issue(MaskedValue.read(written, place.layers, kind), written)
            for (written, kind), place in zip(found, places, strict=True)
        ]
        if any(place.hosts for place in places):  # read again, since a host may itself be masked
            for place in _new_places(pieces, text_format):
                kind = self._vault.values[place.placeholder].kind
                for host in place.hosts:
                    self._issued.add(Issued(place.placeholder, kind, self._vault.add_host(place.placeholder, host)))
        return pieces

    def _issue(self, value: MaskedValue, written: str) -> str:
        """Returns the one placeholder of a value, however it was found and spelt this time."""
        self.counts[value.kind] += 1
        data = value.text.encode()
        value.kind = self._known.kind_of(data) or self._known.kind_of(written.encode()) or value.kind
        placeholder = self._by_value.setdefault(value.text, self._placeholders.of(data, value.kind))
        self._vault.add(placeholder, value)
        self._issued.add(Issued(placeholder, value.kind))
        if value.text != written:
            self._decoded.add((data, value.kind))
        return placeholder


def _without_host(text: bytes, finding: Finding) -> Finding:
    """Ends a URL's password at its `@`. With its escapes undone, its tail and the host can look like an address."""
    start, end, kind = finding
    follows_user = kind == "url_credential" and _URL_USER.search(text, max(start - MAX_USER_BYTES, 0), start)
    if follows_user and not text.startswith(b"@", end) and (at := text.rfind(b"@", start, end)) > start:
        return start, at, kind
    return finding


def _split_at_placeholders(text: bytes, finding: Finding) -> Iterator[Finding]:
    """Splits a finding at the placeholders inside it. As part of a new value, one would gain that value's hosts."""
    start, end, kind = finding
    for placeholder in _PLACEHOLDER_BYTES.finditer(text, start, end):
        if start < placeholder.start():
            yield start, placeholder.start(), kind
        start = placeholder.end()
    if start < end:
        yield start, end, kind


def _new_places(pieces: list[str], text_format: TextFormat) -> Iterator[Place]:
    """Yields the places of the new placeholders, and not of any that the text held before."""
    starts = set(list(accumulate(map(len, pieces)))[::2])
    return (place for place in find_places("".join(pieces), text_format) if place.start in starts)


def _excerpt_for_rescan(pieces: list[str]) -> str:
    """Joins the pieces without the middle of each long stretch between two placeholders."""
    return "".join(
        piece if len(piece) < 3 * RESCAN_CHARS else f"{piece[:RESCAN_CHARS]}\n\0\n{piece[-RESCAN_CHARS:]}"
        for piece in pieces
    )
