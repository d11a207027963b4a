"""The entries of the memory of values, and the encrypted SQLite file that holds them."""

import hashlib
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from minicpm_runtime.gateway.database import Database, StorageError
from minicpm_runtime.gateway.redaction.findings import Kind, Span
from minicpm_runtime.gateway.redaction.placeholders import stored_key

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESSIV

# The structs below are part of the stored format: a field may be added only at the end, with a default.
MIGRATIONS = ["CREATE TABLE entries (ciphertext BLOB PRIMARY KEY, last_seen_day INTEGER NOT NULL) WITHOUT ROWID"]


class KnownValue(Struct, frozen=True, array_like=True, tag="value"):
    """Text that is masked wherever it recurs."""

    text: bytes
    kind: Kind
    conversation: str = ""  # if set, it is masked only in that conversation
    span: Span | None = None  # if set, only this part is the value, and the rest is the text around it


class Issued(Struct, frozen=True, array_like=True, tag="issued"):
    """A placeholder that we gave out, and the host of a URL that its value stood in, if any."""

    text: str
    kind: Kind
    host: str = ""


class Link(Struct, frozen=True, array_like=True, tag="link"):
    """Text by which a request is recognised as part of a conversation."""

    text: bytes
    conversation: str


class Mention(Struct, frozen=True, array_like=True, tag="mention"):
    """The digest of a host that the user had not named, and of the line of a reply in which a model wrote it."""

    text: bytes


Entry = KnownValue | Issued | Link | Mention
_DECODER = msgspec.msgpack.Decoder(Entry)


class MemoryFile:
    """Stores entries under AES-SIV. That cipher is deterministic, so an entry's ciphertext can be its row's key."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._database = Database(path, MIGRATIONS)

    def read(self) -> dict[Entry, int]:
        """Returns each entry with the day when it was last seen, oldest first."""
        if not self._path.exists():
            return {}
        from cryptography.exceptions import InvalidTag

        with self._database.transaction() as sql:
            rows = sql.execute("SELECT ciphertext, last_seen_day FROM entries ORDER BY last_seen_day").fetchall()
        try:
            return {_DECODER.decode(self._cipher.decrypt(ciphertext, None)): int(day) for ciphertext, day in rows}
        except (InvalidTag, TypeError, ValueError):
            raise StorageError(
                f"{self._path} is damaged, or the file redaction-key has changed. "
                "Delete what is stored with `minicpm-runtime erase`."
            ) from None

    def write(self, last_seen: Mapping[Entry, int], deleted: Iterable[Entry]) -> None:
        rows = [(self._encrypt(entry), day) for entry, day in last_seen.items()]
        with self._database.transaction() as sql:
            sql.executemany("DELETE FROM entries WHERE ciphertext = ?", [(self._encrypt(entry),) for entry in deleted])
            sql.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?)", rows)

    def erase(self) -> None:
        self._database.erase()

    def close(self) -> None:
        self._database.close()

    def _encrypt(self, entry: Entry) -> bytes:
        return self._cipher.encrypt(msgspec.msgpack.encode(entry), None)

    @cached_property
    def _cipher(self) -> "AESSIV":
        from cryptography.hazmat.primitives.ciphers.aead import AESSIV  # only a redacted route needs it

        return AESSIV(hashlib.blake2b(stored_key(), person=b"value memory").digest())
