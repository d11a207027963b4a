"""The ledger: running totals of answers, cloud tokens and money, by route and by key, kept across restarts."""

import threading
import time
from collections import defaultdict
from decimal import Decimal
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, astuple

from minicpm_runtime.core.conversation import JsonObject
from minicpm_runtime.core.logs import log
from minicpm_runtime.gateway.database import Database, StorageError

LEDGER_FILE = "ledger.sqlite"
MIGRATIONS = ["CREATE TABLE totals (route TEXT, key_id TEXT, since INTEGER, totals BLOB, PRIMARY KEY (route, key_id))"]
WRITE_INTERVAL_SECONDS = 0.1  # the entries of this long share one commit

Account = tuple[str, str]  # a route's id and a key's id


class Totals(Struct, frozen=True):
    """Amounts that only ever add up. Money is in the currency of the config's prices."""

    local_answers: int = 0
    cloud_answers: int = 0
    cloud_calls: int = 0
    reported_calls: int = 0  # the cloud calls whose whole usage is known
    unpriced_calls: int = 0  # the cloud calls to targets that had no prices
    prompt_tokens: int = 0  # the cloud's, cached tokens included
    cached_tokens: int = 0
    cache_creation_tokens: int = 0
    completion_tokens: int = 0
    spend: Decimal = Decimal(0)
    estimated_saving: Decimal = Decimal(0)

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(*(ours + theirs for ours, theirs in zip(astuple(self), astuple(other), strict=True)))

    @property
    def local_share(self) -> float | None:
        answers = self.local_answers + self.cloud_answers
        return self.local_answers / answers if answers else None

    @property
    def unreported_calls(self) -> int:
        return self.cloud_calls - self.reported_calls

    def as_json(self) -> JsonObject:
        fields = asdict(self) | {"spend": float(self.spend), "estimated_saving": float(self.estimated_saving)}
        del fields["reported_calls"]
        return {"local_share": self.local_share, **fields, "unreported_calls": self.unreported_calls}


class Statement(Struct, frozen=True):
    """The ledger's contents at one moment."""

    accounts: dict[Account, Totals]
    since: int | None  # the Unix time of the first entry

    @property
    def total(self) -> Totals:
        return sum(self.accounts.values(), Totals())

    @property
    def by_route(self) -> dict[str, Totals]:
        return self._grouped(0)

    @property
    def by_key(self) -> dict[str, Totals]:
        return self._grouped(1)

    def _grouped(self, part: int) -> dict[str, Totals]:
        groups: defaultdict[str, Totals] = defaultdict(Totals)
        for account, totals in self.accounts.items():
            groups[account[part]] += totals
        return dict(sorted(groups.items()))


class Ledger:
    """Takes entries at once, and writes them on a thread, so that no request waits for the disk."""

    def __init__(self, home: Path | None = None) -> None:
        path = home / LEDGER_FILE if home else None
        self._database = Database(path, MIGRATIONS, how_to_delete="delete it, which starts the totals again")
        self._unwritten: defaultdict[Account, Totals] = defaultdict(Totals)
        self._unwritten_lock = threading.Lock()
        self._write_lock = threading.Lock()
        self._on_disk = path is not None
        self._write_is_due = False
        self._warned = False

    def add(self, route: str, key_id: str, amounts: Totals) -> None:
        with self._unwritten_lock:
            self._unwritten[route, key_id] += amounts
            if self._on_disk and not self._write_is_due:
                self._write_is_due = True
                threading.Timer(WRITE_INTERVAL_SECONDS, self.flush).start()

    def flush(self) -> None:
        """Writes the entries so far. If the disk refuses, they stay in memory for the next write."""
        try:
            self._write()
            self._warned = False
        except StorageError as error:
            if not self._warned:
                log.warning("the ledger cannot be written", cause=str(error))
            self._warned = True

    def statement(self) -> Statement:
        """Returns all entries so far, or raises StorageError. It waits for the disk, so keep it off the event loop."""
        self._write()
        if not self._database.exists:
            return Statement({}, None)
        with self._database.transaction() as connection:
            rows = connection.execute("SELECT route, key_id, since, totals FROM totals").fetchall()
        accounts = {(route, key_id): _decode(totals) for route, key_id, _, totals in rows}
        return Statement(accounts, min((since for _, _, since, _ in rows), default=None))

    def close(self) -> None:
        self.flush()
        self._database.close()

    def _write(self) -> None:
        with self._write_lock:
            with self._unwritten_lock:
                entries, self._unwritten, self._write_is_due = self._unwritten, defaultdict(Totals), False
            try:
                if entries:
                    self._commit(entries)
            except StorageError:
                with self._unwritten_lock:
                    for account, amounts in entries.items():
                        self._unwritten[account] += amounts
                raise

    def _commit(self, entries: dict[Account, Totals]) -> None:
        with self._database.transaction() as connection:
            for account, amounts in entries.items():
                found = connection.execute("SELECT since, totals FROM totals WHERE route = ? AND key_id = ?", account)
                since, stored = found.fetchone() or (int(time.time()), b"{}")
                totals = msgspec.json.encode(_decode(stored) + amounts)
                connection.execute("REPLACE INTO totals VALUES (?, ?, ?, ?)", (*account, since, totals))


def summarise_ledger(ledger: Ledger) -> JsonObject:
    """Returns the `savings` of /v1/stats and of `status --json`."""
    try:
        statement = ledger.statement()
    except StorageError as error:
        return {"error": str(error)}
    return {
        "since": statement.since,
        "total": statement.total.as_json(),
        "by_route": {route: totals.as_json() for route, totals in statement.by_route.items()},
        "by_key": {key_id: totals.as_json() for key_id, totals in statement.by_key.items()},
    }


def _decode(stored: bytes) -> Totals:
    return msgspec.json.decode(stored, type=Totals)
