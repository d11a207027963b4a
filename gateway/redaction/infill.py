"""Masks a fill-in-the-middle prompt and its suffix as one text, since the cursor may fall inside a secret."""

from minicpm_runtime.core.conversation import Request
from minicpm_runtime.gateway.redaction.findings import RedactionError
from minicpm_runtime.gateway.redaction.masking import Masker
from minicpm_runtime.gateway.redaction.placeholders import PLACEHOLDER
from minicpm_runtime.gateway.redaction.strings import rewrite
from minicpm_runtime.gateway.redaction.vault import Vault
from minicpm_runtime.protocols.completions.decode import around_gap


def with_infill_joined(request: Request) -> Request:
    """Returns the request with its prompt and suffix as one text, or itself if it has no suffix."""
    if not (request.raw and request.raw.suffix):
        return request
    before, after = str(request.raw.prompt), request.raw.suffix
    return _with_text(request, around_gap(before, after), before + after)


def with_infill_split(masked: Request, masker: Masker, vault: Vault) -> Request:
    """Puts the gap back into a request that was masked with it closed."""
    assert masked.raw and masked.raw.suffix
    before = str(masked.raw.prompt)
    original = before + masked.raw.suffix
    text = vault.masked_texts.get(("", original), original)
    return _with_text(masked, text, around_gap(*_split(original, text, len(before), masker, vault)))


def _with_text(request: Request, old: str, new: str) -> Request:
    return rewrite(request, {("", old): new}, lambda _, name: name)


def _split(original: str, masked: str, gap: int, masker: Masker, vault: Vault) -> tuple[str, str]:
    """Splits the masked text at an offset into the original. A value that lies across it gets two placeholders."""
    shift = 0  # from a position in the masked text to the same one in the original
    for found in PLACEHOLDER.finditer(masked):
        start = found.start() + shift
        if gap <= start:
            break
        if original.startswith(found[0], start):  # the caller's own text
            continue
        value = vault.values[found[0]]
        spellings = [each for each in (value.text, *value.spellings.values()) if original.startswith(each, start)]
        if not spellings:
            raise RedactionError("The prompt spells a secret in several ways, so its gap is lost; nothing was sent")
        end = start + max(map(len, spellings))
        if gap < end:
            head, tail = (masker.mask_value(part, value.kind) for part in (original[start:gap], original[gap:end]))
            return masked[: found.start()] + head, tail + masked[found.end() :]
        shift = end - found.end()
    return masked[: gap - shift], masked[gap - shift :]
