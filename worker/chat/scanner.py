"""Filters for streamed text, whose output does not depend on where the stream is split."""

from collections.abc import Iterable


class Scanner:
    """Finds strings across pieces, and holds back only what may be the start of one."""

    def __init__(self, needles: Iterable[str]) -> None:
        self._needles = [needle for needle in needles if needle]
        self._first_characters = {needle[0] for needle in self._needles}
        self._held = ""

    def feed(self, piece: str) -> tuple[str, str | None, str]:
        """The text that is now safe; and the needle that ends first, if any, with the unscanned text after it."""
        if not self._held and self._first_characters.isdisjoint(piece):
            return piece, None, ""
        text, self._held = self._held + piece, ""
        found = [(start + len(needle), start) for needle in self._needles if (start := text.find(needle)) >= 0]
        if found:
            end, start = min(found)
            return text[:start], text[start:end], text[end:]
        for start, character in enumerate(text):
            if character in self._first_characters and any(needle.startswith(text[start:]) for needle in self._needles):
                self._held = text[start:]
                return text[:start], None, ""
        return text, None, ""

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


class NewlineTrimmer:
    """Drops the newlines that only set text apart from the markup before or after it."""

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
