"""Stored responses, in bounded memory. Continuing one writes its history into the request."""

from weakref import WeakValueDictionary

import msgspec
from cachetools import LRUCache
from msgspec import Raw, Struct

from minicpm_runtime.core.errors import InvalidRequestError, RequestFailedError
from minicpm_runtime.gateway import compaction
from minicpm_runtime.gateway.bodies import check_size, weight
from minicpm_runtime.gateway.policy.verdict import LOOSEST, Policy, strictest
from minicpm_runtime.protocols.codec import Decoded
from minicpm_runtime.protocols.responses import RESPONSES
from minicpm_runtime.protocols.responses.items import Item
from minicpm_runtime.protocols.responses.writer import ResponsesWriter

MAX_STORED_BYTES = 128 << 20
ENTRY_BYTES = 1000  # Python's own objects, roughly
ITEM_BYTES = 100


class Stored(Struct, weakref=True):
    route: str
    target: str | None
    history: list[bytes]  # runs of items since the first turn, as JSON, shared with the responses before it
    output: dict[str, bytes]  # by item id
    response: bytes
    size: int
    policy: Policy


class Turn(Struct):
    """A request with all its history written in."""

    decoded: Decoded
    history: list[bytes]
    previous: Stored | None
    policy: Policy  # the strictest that any of its history has passed through

    def pinned_target(self, route: str) -> str | None:
        return self.previous.target if self.previous and self.previous.route == route else None


class Identified(Struct):
    id: str | None = None


class Output(Struct):
    output: list[Raw] | None = None


ITEM = msgspec.json.Decoder(Item)
ITEMS = msgspec.json.Decoder(list[Raw])
IDENTIFIED = msgspec.json.Decoder(Identified)
OUTPUT = msgspec.json.Decoder(Output)


class StoredResponses:
    def __init__(self, max_bytes: int = MAX_STORED_BYTES) -> None:
        self._entries = LRUCache[str, Stored](max_bytes, getsizeof=lambda entry: entry.size)
        self._owners = WeakValueDictionary[str, Stored]()  # by the id of an output item

    def resume(self, body: bytes) -> Turn:
        decoded = RESPONSES.decode_request(body)
        previous_id, has_references = decoded.previous_id, decoded.upstream_state == "input"
        if previous_id:
            previous: Stored | None = self.get(previous_id, "previous_response_id")
        else:
            previous = self._entries.get(decoded.conversation or "")
        policy = previous.policy if previous else LOOSEST
        if has_references:
            found = [self._resolve(bytes(item)) for item in ITEMS.decode(decoded.fields["input"])]
            history, policy = [item for item, _ in found], strictest(policy, *(origin for _, origin in found))
        else:
            history = _own_items(decoded) if decoded.store or previous_id else []
        if previous_id or has_references:
            history = (previous.history if previous else []) + history
            decoded = _with_input(decoded, history)
        return Turn(decoded, history, previous, policy)

    def _resolve(self, raw: bytes) -> tuple[bytes, Policy]:
        item = ITEM.decode(raw)
        if item.type != "item_reference":
            return (item.type == "compaction" and compaction.expand(raw)) or (raw, LOOSEST)
        if item.id and (owner := self._owners.get(item.id)):
            return owner.output[item.id], owner.policy
        raise InvalidRequestError(f"input: no stored item has the id {item.id!r:.100}; send the item itself", "input")

    def keep(self, turn: Turn, writer: ResponsesWriter, target: str | None, policy: Policy) -> None:
        """`policy` is that of the route which answered, and so at least as strict as the turn's."""
        route, conversation = turn.decoded.request.model, turn.decoded.conversation
        if conversation:  # the upstream holds this history, so all there is to remember is which upstream
            self._add(conversation, Stored(route, target, [], {}, b"", ENTRY_BYTES + len(conversation), policy))
        if not turn.decoded.store or writer.final is None:
            return
        items = [msgspec.json.encode(item) for item in writer.output or OUTPUT.decode(writer.final).output or ()]
        by_id = {item_id: item for item in items if (item_id := IDENTIFIED.decode(item).id)}
        history = turn.history + items
        size = ENTRY_BYTES + len(writer.final) + sum(map(len, history)) + ITEM_BYTES * len(history)
        self._add(writer.id, Stored(route, target, history, by_id, writer.final, size, policy))

    def get(self, response_id: str, field: str | None = None) -> Stored:
        entry = self._entries.get(response_id)
        if entry is None or not entry.response:
            why = "it was not stored, has been evicted, or dates from before a restart"
            status, code = (400, "previous_response_not_found") if field else (404, "not_found")
            raise RequestFailedError(status, code, f"No response has the id {response_id[:100]!r}: {why}", field)
        return entry

    def remove(self, response_id: str) -> None:
        for item_id in self.get(response_id).output:
            self._owners.pop(item_id, None)
        del self._entries[response_id]

    def _add(self, key: str, entry: Stored) -> None:
        if entry.size <= self._entries.maxsize:
            self._entries[key] = entry
            self._owners.update(dict.fromkeys(entry.output, entry))


def _own_items(decoded: Decoded) -> list[bytes]:
    given = bytes(decoded.fields.get("input", b'""'))
    if not (inner := given[1:-1]) or (given.startswith(b"[") and inner.isspace()):
        return []
    return [inner if given.startswith(b"[") else b'{"role":"user","content":%b}' % given]


def _with_input(decoded: Decoded, history: list[bytes]) -> Decoded:
    check_size(sum(map(len, history)))  # before they are joined, since references can repeat one item
    items = b"[%b]" % b",".join(history)
    check_size(weight(items))
    fields = decoded.fields | {"input": Raw(items)}
    fields.pop("previous_response_id", None)
    whole = RESPONSES.decode_request(msgspec.json.encode(fields))
    whole.previous_id = decoded.previous_id
    return whole
