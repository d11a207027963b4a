"""Gives each item of a passed-through reply an id that no other reply has, and its index."""

import msgspec
from msgspec import Raw

from minicpm_runtime.core.conversation import JsonObject
from minicpm_runtime.protocols.ids import RelayedIds
from minicpm_runtime.protocols.parsing import FIELDS, NULL

CONTENT_FRAMES = ("response.content_part", "response.output_text", "response.reasoning_text")
ITEMS_WITH_STATUS = (Raw(b'"message"'), Raw(b'"function_call"'))  # which Open Responses requires of them
ITEMS = msgspec.json.Decoder(list[Raw] | None)


class RelayedItems:
    def __init__(self, ids: RelayedIds) -> None:
        self._ids = ids
        self._known: dict[bytes, tuple[int, Raw]] = {}  # by the upstream's id

    def fix_frame(self, frame: JsonObject) -> None:
        if "item_id" in frame:
            index, frame["item_id"] = self._index_and_id(frame["item_id"])
        elif "item" in frame:
            index, frame["item"] = self._item(frame["item"], is_done=frame["type"] != "response.output_item.added")
        else:
            return
        if "output_index" not in frame:  # llama.cpp leaves out the indexes, which OpenAI's SDK needs
            frame["output_index"] = index
            if frame["type"].startswith(CONTENT_FRAMES):
                frame.setdefault("content_index", 0)

    def output(self, items: Raw) -> list[Raw]:
        return [self._item(item)[1] for item in ITEMS.decode(items) or ()]

    def _item(self, item: Raw, is_done: bool = True) -> tuple[int, Raw]:
        fields = FIELDS.decode(item)
        index, item_id = self._index_and_id(fields.get("id", NULL))
        fixed: JsonObject = fields if item_id == NULL else {**fields, "id": item_id}
        if fields.get("type") in ITEMS_WITH_STATUS:
            fixed.setdefault("status", "completed" if is_done else "in_progress")
        return index, Raw(msgspec.json.encode(fixed))

    def _index_and_id(self, item_id: Raw) -> tuple[int, Raw]:
        if (issued := bytes(item_id)) not in self._known:
            self._known[issued] = len(self._known), Raw(self._ids.claim(issued))
        return self._known[issued]
