"""Filters for streamed text, whose output does not depend on where the stream is split."""

from collections.abc import Iterable


class StopStringScanner:
    """Finds stop strings across streamed pieces, and holds back only what may be the start of one."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._first_characters = {stop[0] for stop in self._stops}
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
        for start, character in enumerate(text):
            if character in self._first_characters and any(stop.startswith(text[start:]) for stop in self._stops):
                self._held = text[start:]
                return text[:start], None, ""
        return text, None, ""

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


class NewlineTrimmer:
    """Drops the newlines that only separate text from the markup before or after it."""

    def __init__(self, leading: bool, trailing: bool) -> None:
        self._leading = leading
        self._trailing = trailing
        self._held = ""

    def feed(self, piece: str) -> str:
        if self._leading:
            piece = piece.lstrip("\n")
            self._leading = not piece
        if not self._trailing:
            return piece
        text = self._held + piece
        kept = text.rstrip("\n")
        self._held = text[len(kept) :]
        return kept

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
