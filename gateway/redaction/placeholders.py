"""Placeholders, which stand in for masked values: `[[LABEL_`, 64 bits of a keyed hash, and `]]`."""

import hashlib
import re
import secrets

from minicpm_runtime.core.home import home, write_atomically
from minicpm_runtime.gateway.redaction.findings import Kind

SECRET_LABEL = "SECRET"
OPERATOR_LABEL = "PRIVATE"
LABELS: dict[Kind, str] = {  # where findings overlap, the first kind here names them
    "private_key": SECRET_LABEL,
    "jwt": SECRET_LABEL,
    "token": SECRET_LABEL,
    "url_credential": SECRET_LABEL,
    "assignment": SECRET_LABEL,
    "card": "CARD",
    "bank": "BANK",
    "email": "EMAIL",
    "phone": "PHONE",
    "operator": OPERATOR_LABEL,
    "random": SECRET_LABEL,
    "national_id": "ACCOUNT",
    "account": "ACCOUNT",
    "secret": SECRET_LABEL,
    "address": "ADDRESS",
    "person": "PERSON",
    "date": "DATE",
}
DIGEST_CHARS = 16
ANY_LABEL = "|".join(dict.fromkeys(LABELS.values()))
DIGEST = f"[0-9a-f]{{{DIGEST_CHARS}}}"
BARE = f"(?:{ANY_LABEL})_{DIGEST}"  # for names and ids, where brackets are not allowed
PLACEHOLDER = re.compile(rf"\[\[{BARE}\]\]")
MAX_PLACEHOLDER_CHARS = len("[[_]]") + max(map(len, LABELS.values())) + DIGEST_CHARS
# For the cloud model. It never varies, so that the provider's prompt cache holds.
COPY_INSTRUCTION = (
    "Text such as [[PERSON_…]] or [[SECRET_…]] is a placeholder for a private value, which the user will see in its "
    "place: wherever you need that value, copy its placeholder exactly."
)


class Placeholders:
    """Derives each value's placeholder. The key keeps a provider from testing guesses against it."""

    def __init__(self, key: bytes) -> None:
        self._keyed = hashlib.blake2b(key=key, digest_size=DIGEST_CHARS // 2)

    def of(self, value: bytes, kind: Kind) -> str:
        return f"[[{LABELS[kind]}_{self.digest(value)}]]"

    def digest(self, value: bytes) -> str:
        digest = self._keyed.copy()
        digest.update(value)
        return digest.hexdigest()


def stored_key() -> bytes:
    """Returns the key in the home folder, made on first use. With it, placeholders stay the same after a restart."""
    path = home() / "redaction-key"
    if not path.exists() or not path.read_bytes().strip():
        write_atomically(path, f"v1 {secrets.token_hex(32)}\n".encode())
    return hashlib.blake2b(path.read_bytes().strip()).digest()
