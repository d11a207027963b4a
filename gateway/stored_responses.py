"""The Responses API's stored responses, in SQLite. Continuing one writes its history into the request.

History is a tree of segments, each a run of input items as JSON. A segment's id is a hash of its owner and of every
item up to its end, so history that responses share is stored once, whether the caller named it or sent it again.
"""

import hashlib
import time
from itertools import accumulate
from pathlib import Path
from sqlite3 import Connection

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from minicpm_runtime.core.errors import InvalidRequestError, RequestFailedError
from minicpm_runtime.gateway import compaction
from minicpm_runtime.gateway.bodies import check_size, decoded_size
from minicpm_runtime.gateway.database import Database
from minicpm_runtime.gateway.policy.verdict import LOOSEST, Policy, strictest
from minicpm_runtime.protocols.codec import DecodedRequest
from minicpm_runtime.protocols.responses import RESPONSES
from minicpm_runtime.protocols.responses.items import Item
from minicpm_runtime.protocols.responses.writer import ResponsesWriter

MAX_STORED_BYTES = 256 << 20
MAX_AGE_DAYS = 30
MAX_NEW_ITEMS = 256  # how far back from a request's end we look for history that is already stored

MIGRATIONS = [
    """
    CREATE TABLE segments (id BLOB PRIMARY KEY, parent BLOB REFERENCES segments, items BLOB NOT NULL);
    CREATE INDEX segments_by_parent ON segments (parent);
    -- A row with no body stands for a conversation that an upstream holds.
    CREATE TABLE responses (
        owner TEXT, id TEXT, route TEXT, target TEXT, policy TEXT, created_at REAL, size INTEGER,
        last_segment BLOB REFERENCES segments, body BLOB, PRIMARY KEY (id, owner)
    );
    CREATE INDEX responses_by_age ON responses (created_at);
    CREATE INDEX responses_by_owner ON responses (owner, created_at, size);
    CREATE INDEX responses_by_segment ON responses (last_segment);
    CREATE TABLE output_items (
        owner TEXT, id TEXT, response TEXT, item BLOB, PRIMARY KEY (id, owner),
        FOREIGN KEY (response, owner) REFERENCES responses (id, owner) ON DELETE CASCADE
    );
    CREATE INDEX output_items_by_response ON output_items (response, owner)
    """
]
SELECT_HISTORY = """
    WITH RECURSIVE chain (parent, items, depth) AS (
        SELECT parent, items, 0 FROM segments WHERE id = ?
        UNION ALL SELECT segments.parent, segments.items, depth + 1 FROM segments JOIN chain ON id = chain.parent
    ) SELECT items FROM chain ORDER BY depth DESC
"""
SELECT_IF_UNUSED = """
    SELECT parent FROM segments WHERE id = :id
    AND NOT EXISTS (SELECT 1 FROM segments WHERE parent = :id)
    AND NOT EXISTS (SELECT 1 FROM responses WHERE last_segment = :id)
"""


class StoredResponse(Struct):
    route: str
    target: str | None
    policy: Policy
    last_segment: bytes | None
    body: bytes | None


class ExpandedRequest(Struct):
    """A request with its previous response, item references and summaries written in."""

    decoded: DecodedRequest
    owner: str  # the id of the caller's key
    policy: Policy = LOOSEST  # the strictest that any of its history has passed through
    previous: StoredResponse | None = None
    earlier_segments: list[bytes] = []  # the previous response's history
    items: list[bytes] = []  # this request's own input

    def pinned_target(self, route: str) -> str | None:
        """Returns the target that wrote the previous response, if it did so on this route."""
        return self.previous.target if self.previous and self.previous.route == route else None


class _Output(Struct):
    output: list[Raw] | None = None


class _ItemId(Struct):
    id: str | None = None


class StoredResponses:
    """The stored responses. Each key sees only what it stored. The methods block, so run them in a thread."""

    def __init__(self, path: Path | None, max_bytes: int = MAX_STORED_BYTES) -> None:
        self.database = Database(path, MIGRATIONS)
        self._max_bytes = max_bytes

    def expand(self, decoded: DecodedRequest, owner: str) -> ExpandedRequest:
        """Writes in all the history that a request refers to."""
        expanded = ExpandedRequest(decoded, owner)
        has_references = decoded.upstream_state == "input"
        if decoded.store or decoded.previous_id or decoded.conversation:  # a damaged file is found before any call
            with self.database.transaction() as db:
                if decoded.previous_id:
                    expanded.previous = previous = _require(db, decoded.previous_id, owner, "previous_response_id")
                    expanded.earlier_segments = [row[0] for row in db.execute(SELECT_HISTORY, [previous.last_segment])]
                elif decoded.conversation:
                    expanded.previous = _find_conversation(db, decoded.conversation, owner)
        if expanded.previous:
            expanded.policy = expanded.previous.policy
        if decoded.store or decoded.previous_id or has_references:
            expanded.items = _input_items(decoded)
        if has_references:
            size = 0
            for index, item in enumerate(expanded.items):
                expanded.items[index], policy = self._resolve(item, owner)
                expanded.policy = strictest(expanded.policy, policy)
                check_size(size := size + len(expanded.items[index]))  # many references can name one large item
        if decoded.previous_id or has_references:
            expanded.decoded = _with_input(decoded, expanded.earlier_segments + expanded.items)
        return expanded

    def save(self, request: ExpandedRequest, writer: ResponsesWriter, target: str | None, policy: Policy) -> None:
        """Stores a finished response. `policy` is its route's, and so at least as strict as the request's."""
        decoded, owner = request.decoded, request.owner
        route, body = decoded.request.model, writer.final if decoded.store else None
        if not (body or decoded.conversation):
            return
        with self.database.transaction() as db:
            if conversation := decoded.conversation:
                _insert(db, conversation, owner, StoredResponse(route, target, policy, None, None), len(conversation))
            if body:
                output = writer.output or msgspec.json.decode(body, type=_Output).output or ()
                items = [msgspec.json.encode(item) for item in output]
                _delete(db, writer.id, owner)  # an upstream may use an id twice
                last_segment, size = _insert_history(db, request, items)
                response = StoredResponse(route, target, policy, last_segment, body)
                _insert(db, writer.id, owner, response, size + len(body))
                for item in items:
                    if item_id := msgspec.json.decode(item, type=_ItemId).id:
                        db.execute("REPLACE INTO output_items VALUES (?, ?, ?, ?)", [owner, item_id, writer.id, item])
            self._evict(db)

    def body(self, response_id: str, owner: str) -> bytes | None:
        with self.database.transaction() as db:
            return _require(db, response_id, owner).body

    def delete(self, response_id: str, owner: str) -> None:
        with self.database.transaction() as db:
            _require(db, response_id, owner)
            _delete(db, response_id, owner)

    def delete_expired(self) -> None:
        if self.database.exists:
            with self.database.transaction() as db:
                self._evict(db)

    def _resolve(self, raw: bytes, owner: str) -> tuple[bytes, Policy]:
        """Returns the item that a reference or a summary stands for, with its policy. Other items stay as they are."""
        item = msgspec.json.decode(raw, type=Item)
        if item.type != "item_reference":
            return (item.type == "compaction" and compaction.expand(raw)) or (raw, LOOSEST)
        query = """
            SELECT item, policy FROM output_items AS items JOIN responses USING (owner)
            WHERE items.id = ? AND owner = ? AND responses.id = response AND created_at > ?
        """
        with self.database.transaction() as db:
            if found := db.execute(query, [item.id, owner, _expiry_time()]).fetchone():
                return found[0], found[1]
        raise InvalidRequestError(f"input: no stored item has the id {item.id!r:.100}; send the item itself", "input")

    def _evict(self, db: Connection) -> None:
        """Deletes what is too old. Then, while the file is too large, the largest owner loses its oldest response."""
        for row in db.execute("SELECT id, owner FROM responses WHERE created_at <= ?", [_expiry_time()]).fetchall():
            _delete(db, *row)
        oldest_of_largest_owner = """
            SELECT id, owner FROM responses
            WHERE owner = (SELECT owner FROM responses GROUP BY owner ORDER BY sum(size) DESC LIMIT 1)
            ORDER BY created_at LIMIT 1
        """
        while _used_bytes(db) > self._max_bytes and (row := db.execute(oldest_of_largest_owner).fetchone()):
            _delete(db, *row)


def _expiry_time() -> float:
    return time.time() - MAX_AGE_DAYS * 24 * 3600


def _used_bytes(db: Connection) -> int:
    pages, free, size = (db.execute(f"PRAGMA {n}").fetchone()[0] for n in ("page_count", "freelist_count", "page_size"))
    return int((pages - free) * size)


def _find(db: Connection, response_id: str, owner: str) -> StoredResponse | None:
    query = (
        "SELECT route, target, policy, last_segment, body FROM responses WHERE id = ? AND owner = ? AND created_at > ?"
    )
    row = db.execute(query, [response_id, owner, _expiry_time()]).fetchone()
    return StoredResponse(*row) if row else None


def _require(db: Connection, response_id: str, owner: str, field: str | None = None) -> StoredResponse:
    if response_id.isprintable() and (response := _find(db, response_id, owner)) and response.body:
        return response
    why = f"it was not stored with this key, was deleted or evicted, or is over {MAX_AGE_DAYS} days old"
    status, code = (400, "previous_response_not_found") if field else (404, "not_found")
    raise RequestFailedError(status, code, f"No response has the id {response_id[:100]!r}: {why}", field)


def _find_conversation(db: Connection, conversation: str, owner: str) -> StoredResponse | None:
    """Looks up a conversation that an upstream holds. The upstream cannot tell our callers apart, so we must."""
    if db.execute("SELECT 1 FROM responses WHERE id = ? AND owner != ?", [conversation, owner]).fetchone():
        raise InvalidRequestError("conversation: it was started with another key", "conversation")
    return _find(db, conversation, owner)


def _insert(db: Connection, response_id: str, owner: str, response: StoredResponse, size: int) -> None:
    row = owner, response_id, response.route, response.target, response.policy, time.time(), size
    db.execute(
        "REPLACE INTO responses VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", [*row, response.last_segment, response.body]
    )


def _insert_history(db: Connection, request: ExpandedRequest, output: list[bytes]) -> tuple[bytes | None, int]:
    """Stores the part of a response's history that is new. Returns its last segment's id, and the bytes added."""
    root = hashlib.sha256(request.owner.encode()).digest()
    start, items = root, request.earlier_segments + request.items
    # The previous response may have been deleted while this one was generated. Its history is then stored again.
    if request.previous and (last := request.previous.last_segment) and _has_segment(db, last):
        start, items = last, request.items
    num_input, items = len(items), items + output
    # ids[n] is the id of a segment that ends after n items.
    ids = list(accumulate(items, lambda before, item: hashlib.sha256(before + item).digest(), initial=start))
    num_stored = next((n for n in range(len(items), 0, -1)[:MAX_NEW_ITEMS] if _has_segment(db, ids[n])), 0)
    parent, size = None if ids[num_stored] == root else ids[num_stored], 0
    # The input gets a segment of its own, since a caller that sends history again may spell our output differently.
    for end in (num_input, len(items)):
        if end > num_stored:
            segment = b",".join(items[num_stored:end])
            db.execute("INSERT OR IGNORE INTO segments VALUES (?, ?, ?)", [ids[end], parent, segment])
            parent, num_stored, size = ids[end], end, size + len(segment)
    return parent, size


def _has_segment(db: Connection, segment: bytes) -> bool:
    return db.execute("SELECT 1 FROM segments WHERE id = ?", [segment]).fetchone() is not None


def _delete(db: Connection, response_id: str, owner: str) -> None:
    """Deletes a response, and the history that no other response needs."""
    row = db.execute("SELECT last_segment FROM responses WHERE id = ? AND owner = ?", [response_id, owner]).fetchone()
    db.execute("DELETE FROM responses WHERE id = ? AND owner = ?", [response_id, owner])
    segment = row and row[0]
    while segment and (unused := db.execute(SELECT_IF_UNUSED, {"id": segment}).fetchone()):
        db.execute("DELETE FROM segments WHERE id = ?", [segment])
        segment = unused[0]


def _input_items(decoded: DecodedRequest) -> list[bytes]:
    given = bytes(decoded.fields.get("input", b"null"))
    if given.startswith(b"["):
        return [bytes(item) for item in msgspec.json.decode(given, type=list[Raw])]
    return [] if given in (b"null", b'""') else [b'{"role":"user","content":%b}' % given]


def _with_input(decoded: DecodedRequest, history: list[bytes]) -> DecodedRequest:
    items = b"[%b]" % b",".join(history)
    check_size(decoded_size(items))
    fields = decoded.fields | {"input": Raw(items), "model": Raw(msgspec.json.encode(decoded.request.model))}
    fields.pop("previous_response_id", None)
    return replace(RESPONSES.decode_request(msgspec.json.encode(fields)), previous_id=decoded.previous_id)
