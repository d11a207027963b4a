"""What stands in for a value: `[[LABEL_` and 64 bits of a keyed hash, then `]]`."""

import hashlib
import re
import secrets

from minicpm_runtime.core.home import home, write_atomically
from minicpm_runtime.gateway.redaction.findings import Kind

SECRET = "SECRET"
OPERATORS = "PRIVATE"
LABELS: dict[Kind, str] = {  # where findings overlap, the first kind here names them
    "private_key": SECRET,
    "jwt": SECRET,
    "token": SECRET,
    "url_credential": SECRET,
    "assignment": SECRET,
    "card": "CARD",
    "bank": "BANK",
    "email": "EMAIL",
    "phone": "PHONE",
    "operator": OPERATORS,
    "random": SECRET,
}
DIGEST_CHARS = 16
ANY_LABEL = "|".join(dict.fromkeys(LABELS.values()))
DIGEST = f"[0-9a-f]{{{DIGEST_CHARS}}}"
BARE = f"(?:{ANY_LABEL})_{DIGEST}"  # for names and ids, where brackets are not allowed
PLACEHOLDER = re.compile(rf"\[\[{BARE}\]\]")


class Placeholders:
    def __init__(self, key: bytes) -> None:
        self._keyed = hashlib.blake2b(key=key, digest_size=DIGEST_CHARS // 2)

    def of(self, value: bytes, kind: Kind) -> str:
        digest = self._keyed.copy()
        digest.update(value)
        return f"[[{LABELS[kind]}_{digest.hexdigest()}]]"


def stored_key() -> bytes:
    """Kept, so that a restart changes no placeholder and costs no provider's prompt cache."""
    path = home() / "redaction-key"
    if not path.exists() or not path.read_bytes().strip():
        write_atomically(path, f"v1 {secrets.token_hex(32)}\n".encode())
    return hashlib.blake2b(path.read_bytes().strip()).digest()
