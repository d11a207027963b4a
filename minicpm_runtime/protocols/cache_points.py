"""Carries `cache_control` markers, without which Claude bills a repeated prompt in full."""

from msgspec import Struct

from minicpm_runtime.core.conversation import CachePoint, CacheTtl, JsonObject, Message, Request, Tool

TOOLS = -1  # stands for the list of tools, among the indexes of messages
Markers = dict[tuple[int, int], JsonObject]  # by the indexes of a message and its part, or by TOOLS and a tool's


class CacheControl(Struct):
    ttl: str | None = None


class MarkedParts:
    """Collects the markers of a request while it is decoded."""

    def __init__(self) -> None:
        self._marked: list[tuple[object, CacheTtl]] = []

    def mark(self, part: object, control: CacheControl | None) -> None:
        """Notes a marker on a part or a tool. With any other `part`, it stands at the end of the prompt."""
        if control is not None:
            self._marked.append((part, "1h" if control.ttl == "1h" else "5m"))

    def points(self, messages: list[Message], tools: list[Tool]) -> list[CachePoint]:
        if not self._marked:
            return []
        places: dict[int, tuple[int | None, int]] = {
            id(tool): (None, index - len(tools)) for index, tool in enumerate(tools)
        }
        for index, message in enumerate(messages):
            position = 0 if index == 0 and message.role == "system" else index - len(messages)
            places |= {id(part): (position, at - len(message.parts)) for at, part in enumerate(message.parts)}
        ttls = {places.get(id(part), (-1, -1)): ttl for part, ttl in self._marked}
        return [CachePoint(*place, ttl) for place, ttl in ttls.items()]


def markers_of(request: Request) -> Markers:
    """Returns the caller's markers, or else one at the end of the prompt."""
    ttls: dict[tuple[int, int], CacheTtl] = {}
    for point in request.cache_points or [CachePoint(-1, -1, "5m")]:
        if point.message is None:
            ttls[TOOLS, len(request.tools) + point.part] = point.ttl
        elif -len(request.messages) <= point.message < len(request.messages):
            index = point.message % len(request.messages)
            ttls[index, len(request.messages[index].parts) + point.part] = point.ttl
    # Anthropic refuses a long lifetime after a short one, which an edit of the conversation could bring about.
    last_long = max((place for place, ttl in ttls.items() if ttl == "1h"), default=None)
    return {
        place: {"type": "ephemeral"} | ({"ttl": "1h"} if last_long and place <= last_long else {}) for place in ttls
    }


def with_marker(block: JsonObject, marker: JsonObject | None) -> JsonObject:
    return block | {"cache_control": marker} if marker else block
