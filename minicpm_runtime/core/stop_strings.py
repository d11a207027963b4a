"""Finds stop strings in streamed text, for local models and for upstreams that take none."""

from collections.abc import Iterable

from minicpm_runtime.core.errors import InvalidRequestError

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024


def check_stop_strings(stop: list[str]) -> None:
    if len(stop) > MAX_STOP_STRINGS or any(len(text) > MAX_STOP_LENGTH for text in stop):
        message = f"stop takes at most {MAX_STOP_STRINGS} strings of {MAX_STOP_LENGTH} characters."
        raise InvalidRequestError(message, "stop")


class StopStringScanner:
    """Finds stop strings across streamed pieces, and holds back only what may be the start of one."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._first_characters = {stop[0] for stop in self._stops}
        self._longest = max(map(len, self._stops), default=0)
        self._held = ""

    def feed(self, piece: str) -> tuple[str, str | None, str]:
        """Returns the text that is safe to emit, the first stop string found (if any), and the text after it."""
        if not self._held and self._first_characters.isdisjoint(piece):
            return piece, None, ""
        text, self._held = self._held + piece, ""
        found = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            return text[:start], text[start:end], text[end:]
        for start in range(max(len(text) - self._longest, 0), len(text)):
            tail = text[start:]
            if tail[0] in self._first_characters and any(stop.startswith(tail) for stop in self._stops):
                self._held = tail
                return text[:start], None, ""
        return text, None, ""

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
