"""A versioned, owner-only SQLite file, for what the gateway must remember across a crash."""

import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from minicpm_runtime.core.errors import MiniCPMError

# The files in the home folder that `minicpm-runtime erase` deletes.
RESPONSES_FILE = "responses.sqlite"
REDACTION_FILE = "redaction.sqlite"
HOW_TO_ERASE = "delete what is stored with `minicpm-runtime erase`"

# A rollback journal, unlike a write-ahead log, is gone after each commit. With these settings a deleted row is
# therefore in no file, and a commit survives a power cut.
PRAGMAS = (
    "journal_mode = DELETE",
    "secure_delete = ON",
    "synchronous = FULL",
    "auto_vacuum = FULL",
    "foreign_keys = ON",
)


class StorageError(MiniCPMError):
    """A database cannot be read or written. The message names the remedy."""

    code = "storage_error"
    status = 507


class Database:
    """One SQLite file, opened on first use. Any thread may use it. With no path, it lives in memory.

    `migrations[n]` is the SQL script that takes the file from version n to n + 1, so the first creates the tables.
    """

    def __init__(self, path: Path | None, migrations: Sequence[str], how_to_delete: str = HOW_TO_ERASE) -> None:
        self._path = path
        self._how_to_delete = how_to_delete
        self._migrations = migrations
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None

    @property
    def exists(self) -> bool:
        return self._path is None or self._path.exists()

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Commits when the block ends, and rolls back if it raises. Transactions run one at a time and do not nest."""
        with self._lock:
            try:
                if not self.exists:  # someone deleted it
                    self._disconnect()
                self._connection = self._connection or self._connect()
                with self._connection:
                    self._connection.execute("BEGIN IMMEDIATE")  # waits for another process that writes
                    yield self._connection
            except (sqlite3.Error, OSError) as error:
                if self._path:
                    self._disconnect()  # the next transaction finds the file as it then is
                raise self._storage_error(error) from None

    def erase(self) -> None:
        """Deletes the file, even a damaged or newer one. The next transaction starts an empty database."""
        with self._lock:
            self._disconnect()
            try:
                for path in (self._path, Path(f"{self._path}-journal")) if self._path else ():
                    path.unlink(missing_ok=True)
            except OSError as error:
                raise self._storage_error(error) from None

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    def _connect(self) -> sqlite3.Connection:
        if self._path:  # SQLite gives the journal the permissions of the database
            self._path.touch(mode=0o600)
            self._path.chmod(0o600)
        connection = sqlite3.connect(self._path or ":memory:", isolation_level=None, check_same_thread=False)
        try:
            [version] = connection.execute("PRAGMA user_version").fetchone()
            if version > len(self._migrations):
                raise StorageError(
                    f"{self._path} was written by a later release (format {version}). "
                    f"Upgrade minicpm-runtime, or {self._how_to_delete}."
                )
            for pragma in PRAGMAS:
                connection.execute(f"PRAGMA {pragma}")
            for number, script in enumerate(self._migrations[version:], version + 1):
                connection.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT")
        except BaseException:
            connection.close()
            raise
        return connection

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _storage_error(self, error: sqlite3.Error | OSError) -> StorageError:
        if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            return StorageError(f"{self._path} is damaged. {self._how_to_delete.capitalize()}.")
        cause = error.strerror if isinstance(error, OSError) else error
        return StorageError(f"Cannot use {self._path}: {cause}. Make sure that its disk has space and is writable.")
