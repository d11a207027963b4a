"""Sealed reasoning. A seal goes back to its issuer unchanged, and to nobody else.

The neutral form is "issuer:value". A caller gets its own protocol's seals bare, and any other wrapped under our
mark, which is how we know on its return that it must not be shown to that protocol's upstream.
"""

OUR_MARK = "minicpm:"
ANTHROPIC = "anthropic:"
ANTHROPIC_REDACTED = "anthropic-redacted:"
OPENAI = "openai:"


def to_wire(signature: str | None, issuer: str) -> str:
    if signature and signature.startswith(issuer):
        return signature.removeprefix(issuer)
    return OUR_MARK + (signature or "")


def from_wire(signature: str | None, issuer: str) -> str | None:
    if not signature:
        return None
    if signature.startswith(OUR_MARK):
        return signature.removeprefix(OUR_MARK) or None
    return issuer + signature


def issued_by(signature: str | None, *issuers: str) -> bool:
    return signature is not None and signature.startswith(issuers)
