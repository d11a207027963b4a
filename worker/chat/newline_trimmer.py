"""Trims newlines from streamed text, with the same result wherever the stream is split."""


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
