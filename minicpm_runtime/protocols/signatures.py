"""Signatures of reasoning blocks, which go back unchanged to the provider that issued them and to no other.

The neutral form is "issuer:value". A caller gets a signature of its own protocol bare, and any other behind our
prefix, so that when it returns in the history we know to keep it from that protocol's upstream.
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
