"""Lists the strings in the bytes that are about to leave, so that a field which masking missed is still scanned."""

import re
from collections.abc import Set

import msgspec

from minicpm_runtime.core.conversation import Request
from minicpm_runtime.gateway.redaction.protocol_words import NUMERIC_SETTINGS
from minicpm_runtime.gateway.redaction.strings import EXACT_JSON, Field, edit_json, encode_unless_same
from minicpm_runtime.protocols import signatures

# A schema's bound is never masked, and an encoder may write it into a description or an instruction.
_BOUND = re.compile(rf'("(?:{"|".join(sorted(NUMERIC_SETTINGS))})":)-?[0-9]+(?=[,}}])')


def unscanned_fields(body: bytes, scanned: Set[str]) -> set[Field]:
    """Returns the strings of a request body that are not among those already scanned."""
    fields: set[Field] = set()

    def note(name: str, text: str) -> str:
        if text not in scanned:
            fields.add((name, _BOUND.sub(r"\g<1>0", text)))
        return text

    decoded = msgspec.json.decode(body, type=dict)
    decoded.pop("model", None)  # the operator's own name for the target
    decoded.pop("logit_bias", None)  # token ids
    _read_calls(decoded)
    edit_json(decoded, note)
    return fields


def signatures_in(request: Request) -> set[str]:
    """Returns the signatures of the request's reasoning as they are sent. Their issuer needs them back unchanged."""
    return set(map(signatures.opaque_part, signatures.in_request(request)))


def _read_calls(body: dict[str, object]) -> None:
    """Decodes calls' arguments in place. The OpenAI protocols hold them in a string, which would hide their keys."""
    for turns in (body.get("messages"), body.get("input")):
        for turn in turns if isinstance(turns, list) else ():
            if isinstance(turn, dict):  # the input of embeddings is a list of strings
                _read_arguments(turn)
                for call in turn.get("tool_calls") or ():
                    _read_arguments(call["function"])


def _read_arguments(call: dict[str, object]) -> None:
    if isinstance(text := call.get("arguments"), str):
        try:
            value = EXACT_JSON.decode(text)
        except ValueError:
            return
        call["arguments"] = value if encode_unless_same(text, value) is text else [value, text]
