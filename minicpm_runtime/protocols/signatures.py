"""Signatures of reasoning blocks, which go back unchanged to the provider that issued them and to no other.

The neutral form is "issuer:value". A caller gets a signature of its own protocol bare, and any other behind our
prefix, so that when it returns in the history we know to keep it from that protocol's upstream.
"""

from collections.abc import Iterator

from minicpm_runtime.core.conversation import Reasoning, Request

OUR_MARK = "minicpm:"
ANTHROPIC = "anthropic:"
ANTHROPIC_REDACTED = "anthropic-redacted:"
OPENAI = "openai:"  # then "item id:encrypted content"
OPENROUTER = "openrouter:"  # then "type:format:id:signature or data"
GEMINI = "gemini:"
MISTRAL = "mistral:"
CHAT_ISSUERS = (OPENROUTER, GEMINI, MISTRAL)
ISSUERS = (ANTHROPIC, ANTHROPIC_REDACTED, OPENAI, *CHAT_ISSUERS)
BOUND_TO_PROMPT = (ANTHROPIC, ANTHROPIC_REDACTED, f"{OPENROUTER}reasoning.text:anthropic")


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


def in_request(request: Request) -> Iterator[str]:
    parts = (part for message in request.messages for part in message.parts)
    return (part.signature for part in parts if type(part) is Reasoning and part.signature)


def opaque_part(signature: str) -> str:
    """Returns the part of a signature that only its issuer can read, as it stands in a request to that issuer."""
    colons = 4 if signature.startswith(OPENROUTER) else 2 if signature.startswith(OPENAI) else 1
    return signature.split(":", colons)[-1]
