"""The three forms that providers gave signed reasoning in Chat, which has none of its own.

OpenRouter lists `reasoning_details` on the message, Gemini puts `extra_content` on its first call, and Mistral has
`thinking` parts in the content. A Chat caller gets any other signature as a reasoning detail.
"""

from msgspec import Struct

from minicpm_runtime.core.conversation import JsonObject, Reasoning
from minicpm_runtime.protocols import signatures
from minicpm_runtime.protocols.parsing import without_none

TEXT, SUMMARY, ENCRYPTED = "reasoning.text", "reasoning.summary", "reasoning.encrypted"


class ReasoningDetail(Struct):
    type: str = TEXT
    text: str | None = None
    summary: str | None = None
    signature: str | None = None
    data: str | None = None
    id: str | None = None
    format: str | None = None
    index: int | None = None

    def neutral(self) -> Reasoning:
        text, opaque = self.text or self.summary or "", self.signature or self.data or ""
        if opaque.startswith(signatures.OUR_MARK):
            return Reasoning(text, signatures.from_wire(opaque, signatures.OPENROUTER))
        return Reasoning(text, signatures.OPENROUTER + ":".join((self.type, self.format or "", self.id or "", opaque)))


def encode_detail(reasoning: Reasoning, index: int) -> JsonObject:
    wire = signatures.to_wire(reasoning.signature, signatures.OPENROUTER)
    if wire.startswith(signatures.OUR_MARK) or wire.count(":") < 3:
        return {"type": TEXT, "text": reasoning.text, "signature": wire, "index": index}
    kind, format, detail_id, opaque = wire.split(":", 3)
    content = {SUMMARY: {"summary": reasoning.text}, ENCRYPTED: {"data": opaque}}.get(kind)
    content = content or without_none(text=reasoning.text, signature=opaque or None)
    return without_none(type=kind, **content, id=detail_id or None, format=format or None, index=index)


class GoogleContent(Struct):
    thought_signature: str | None = None


class ExtraContent(Struct):
    google: GoogleContent | None = None

    def signature(self) -> str | None:
        return signatures.from_wire(self.google.thought_signature if self.google else None, signatures.GEMINI)


def encode_extra_content(signature: str | None) -> JsonObject:
    """Returns the field that puts a signature on a call, if it is one that belongs there."""
    if not signatures.issued_by(signature, signatures.GEMINI):
        return {}
    return {"extra_content": {"google": {"thought_signature": signatures.to_wire(signature, signatures.GEMINI)}}}


class ThinkingText(Struct):
    text: str = ""


def decode_thinking_part(thinking: list[ThinkingText] | str, signature: str | None) -> Reasoning:
    """The result names its issuer even with no signature, since other models' reasoning may not take this form."""
    text = thinking if isinstance(thinking, str) else "".join([piece.text for piece in thinking])
    return Reasoning(text, signatures.MISTRAL + (signature or ""))


def encode_thinking_part(reasoning: Reasoning) -> JsonObject:
    signature = signatures.to_wire(reasoning.signature, signatures.MISTRAL) or None
    return without_none(type="thinking", thinking=[{"type": "text", "text": reasoning.text}], signature=signature)
