"""Lets a prompt and its suffix be masked as one text, since the gap may part a value from its name, or cut it."""

from minicpm_runtime.core.conversation import Request
from minicpm_runtime.gateway.redaction.findings import RedactionError
from minicpm_runtime.gateway.redaction.placeholders import PLACEHOLDER
from minicpm_runtime.gateway.redaction.strings import rewrite
from minicpm_runtime.gateway.redaction.vault import Vault
from minicpm_runtime.protocols.completions.decode import around_gap


def with_gap_closed(request: Request) -> Request:
    """Returns the request with its prompt and suffix as one text, or itself if it has no suffix."""
    if not (request.raw and request.raw.suffix):
        return request
    before, after = str(request.raw.prompt), request.raw.suffix
    return _with_text(request, around_gap(before, after), before + after)


def with_gap_opened(masked: Request, vault: Vault) -> Request:
    """Puts the gap back into a request that was masked with it closed."""
    assert masked.raw and masked.raw.suffix
    before = str(masked.raw.prompt)
    original = before + masked.raw.suffix
    text = vault.masked_texts.get(("", original), original)
    gap = _masked_offset(original, text, len(before), vault)
    return _with_text(masked, text, around_gap(text[:gap], text[gap:]))


def _with_text(request: Request, old: str, new: str) -> Request:
    return rewrite(request, {("", old): new}, lambda _, name: name)


def _masked_offset(original: str, masked: str, offset: int, vault: Vault) -> int:
    """Returns where an offset into the original lies in the masked text. Raises if that is inside a value."""
    shift = 0  # from a position in the masked text to the same one in the original
    for found in PLACEHOLDER.finditer(masked):
        start = found.start() + shift
        if offset <= start:
            break
        value = vault.values.get(found[0])
        spellings = [found[0], *([value.text, *value.spellings.values()] if value else ())]
        end = start + max((len(each) for each in spellings if original.startswith(each, start)), default=len(original))
        if offset < end:
            raise RedactionError("The gap before the suffix lies inside a value that is masked, so nothing was sent")
        shift = end - found.end()
    return offset - shift
