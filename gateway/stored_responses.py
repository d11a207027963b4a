"""Stored responses, in bounded memory. Continuing one writes its history into the request before that is decoded."""

from collections import OrderedDict
from typing import Any

import msgspec
from msgspec import Raw, Struct

from minicpm_runtime.errors import RequestFailedError
from minicpm_runtime.gateway import compaction
from minicpm_runtime.gateway.policy.verdict import LOOSEST, Policy, strictest
from minicpm_runtime.gateway.protocols.parsing import FIELDS, NULL, parse
from minicpm_runtime.gateway.protocols.responses.writer import ResponsesWriter
from minicpm_runtime.gateway.proxy import MAX_BODY_BYTES, too_large

MAX_STORED_BYTES = 128 << 20
ENTRY_BYTES = 1000  # Python's own objects, roughly
ITEM_BYTES = 100


class Stored(Struct):
    route: str
    target: str | None
    history: list[bytes]  # input and output items since the first turn, shared with the responses before it
    output: dict[str, bytes]  # by item id
    response: bytes
    size: int
    policy: Policy


class Turn(Struct):
    """A request with all its history written in."""

    body: bytes
    items: list[bytes]
    store: bool
    previous_id: str | None
    conversation: str | None
    previous: Stored | None
    policy: Policy  # the strictest that any of its history has passed through

    def pinned_target(self, route: str) -> str | None:
        return self.previous.target if self.previous and self.previous.route == route else None


class Identified(Struct):
    type: Any = None
    id: str | None = None


class Head(Struct):
    input: str | list[Raw] = ""
    store: bool | None = None
    previous_response_id: str | None = None
    conversation: str | Identified | None = None


class References(Struct):
    input: list[Identified]


class Output(Struct):
    output: list[Raw] | None = None


HEAD = msgspec.json.Decoder(Head)
REFERENCES = msgspec.json.Decoder(References)
IDENTIFIED = msgspec.json.Decoder(Identified)
OUTPUT = msgspec.json.Decoder(Output)


class StoredResponses:
    def __init__(self, max_bytes: int = MAX_STORED_BYTES) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0
        self._entries: OrderedDict[str, Stored] = OrderedDict()  # least recently used first
        self._owners: dict[str, Stored] = {}  # by the id of an output item

    def resume(self, body: bytes) -> Turn:
        head = parse(HEAD, body)
        previous_id, store = head.previous_response_id, head.store is not False
        conversation = head.conversation.id if isinstance(head.conversation, Identified) else head.conversation
        previous = (
            self.get(previous_id, "previous_response_id") if previous_id else self._entries.get(conversation or "")
        )
        policy = previous.policy if previous else LOOSEST
        has_references = isinstance(head.input, list) and (b'"item_reference"' in body or compaction.MARK in body)
        if not (store or previous_id or has_references):
            return Turn(body, [], store, previous_id, conversation, previous, policy)
        if isinstance(head.input, str):
            items = [msgspec.json.encode({"role": "user", "content": head.input})] if head.input else []
        else:
            items = [bytes(item) for item in head.input]
        if has_references:
            found = [self._resolve(*pair) for pair in zip(parse(REFERENCES, body).input, items, strict=True)]
            items, policy = [item for item, _ in found], strictest(policy, *(origin for _, origin in found))
        if previous_id or has_references:
            items = (previous.history if previous else []) + items
            if sum(map(len, items)) > MAX_BODY_BYTES:
                raise too_large()
            fields = FIELDS.decode(body) | {"input": Raw(b"[%b]" % b",".join(items))}
            fields.pop("previous_response_id", NULL)
            body = msgspec.json.encode(fields)
        return Turn(body, items, store, previous_id, conversation, previous, policy)

    def _resolve(self, head: Identified, item: bytes) -> tuple[bytes, Policy]:
        if head.type == "item_reference" and head.id and (owner := self._owners.get(head.id)):
            return owner.output[head.id], owner.policy
        return (head.type == "compaction" and compaction.expand(item)) or (item, LOOSEST)

    def keep(self, turn: Turn, writer: ResponsesWriter, target: str | None, policy: Policy) -> None:
        """`policy` is that of the route which answered, and so at least as strict as the turn's."""
        route = writer.decoded.request.model
        if turn.conversation:  # the upstream holds this history, so all there is to remember is which upstream
            self._add(
                turn.conversation, Stored(route, target, [], {}, b"", ENTRY_BYTES + len(turn.conversation), policy)
            )
        if not turn.store or writer.final is None:
            return
        items = [msgspec.json.encode(item) for item in writer.output or OUTPUT.decode(writer.final).output or ()]
        by_id = {item_id: item for item in items if (item_id := IDENTIFIED.decode(item).id)}
        history = turn.items + items
        size = ENTRY_BYTES + len(writer.final) + sum(map(len, history)) + ITEM_BYTES * len(history)
        self._add(writer.id, Stored(route, target, history, by_id, writer.final, size, policy))

    def get(self, response_id: str, field: str | None = None) -> Stored:
        entry = self._entries.get(response_id)
        if entry is None or not entry.response:
            why = "it was not stored, has been evicted, or dates from before a restart"
            status, code = (400, "previous_response_not_found") if field else (404, "not_found")
            raise RequestFailedError(status, code, f"No response has the id {response_id[:100]!r}: {why}", field)
        self._entries.move_to_end(response_id)
        return entry

    def remove(self, key: str) -> None:
        if entry := self._entries.pop(key, None):
            self._bytes -= entry.size
            for item_id in entry.output:
                self._owners.pop(item_id, None)

    def _add(self, key: str, entry: Stored) -> None:
        self.remove(key)
        self._entries[key] = entry
        self._owners |= dict.fromkeys(entry.output, entry)
        self._bytes += entry.size
        while self._bytes > self._max_bytes:
            self.remove(next(iter(self._entries)))
