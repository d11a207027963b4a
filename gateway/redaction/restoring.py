"""Puts the masked values back into a reply as it streams."""

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing

from msgspec.structs import replace

from minicpm_runtime.core.conversation import JsonObject, Request
from minicpm_runtime.core.events import (
    Event,
    Failed,
    Finished,
    TextDelta,
    ToolCallDelta,
    ToolCallStart,
    UpstreamReply,
    Verbatim,
)
from minicpm_runtime.gateway.redaction.numbers import with_numbers
from minicpm_runtime.gateway.redaction.placeholders import DIGEST_CHARS, LABELS, PLACEHOLDER
from minicpm_runtime.gateway.redaction.strings import edit_json_text
from minicpm_runtime.gateway.redaction.vault import OPENING, UndeliverableError, Vault, in_json_string, start_of_word

_OPENINGS = sorted({re.escape(f"[[{label}"[:end]) for label in LABELS.values() for end in range(1, len(label) + 3)})
_UNFINISHED = re.compile(
    rf"(?:{'|'.join(_OPENINGS)}|\[\[(?:{'|'.join(set(LABELS.values()))})_"
    rf"(?:[0-9a-f]{{0,{DIGEST_CHARS}}}|[0-9a-f]{{{DIGEST_CHARS}}}\]))\Z"
)
LONGEST_PLACEHOLDER = 32
LONGEST_SCHEME = 8
LONGEST_URL = 2048
UNKNOWN_HOST = "://unknown.invalid/"


class TextRestorer:
    """Holds back only what may be the start of a placeholder, or one whose URL has not yet named its host."""

    def __init__(self, vault: Vault) -> None:
        self._vault = vault
        self._before = ""  # as much of the text given out as says whether a URL is open, and to where
        self._held = ""

    def feed(self, more: str) -> str:
        text, start = self._before + self._held + more, len(self._before)
        unfinished = _UNFINISHED.search(text, max(len(text) - LONGEST_PLACEHOLDER, start))
        cut = unfinished.start() if unfinished else len(text)
        for url in OPENING.finditer(text, start_of_word(text, 0, len(text))):
            if url.end() == len(text) and (waiting := PLACEHOLDER.search(text, max(url.start(), start))):
                cut = waiting.start() if len(text) - waiting.start() <= LONGEST_URL else cut
        given, self._held = text[:cut], text[cut:]
        self._before = _context(given)
        return self._vault.restore(given, start)

    def flush(self) -> str:
        held, self._held = self._held, ""
        return self._vault.restore(self._before + held, len(self._before)) if held else ""


def _context(text: str) -> str:
    word = start_of_word(text, 0, len(text))
    if not (url := OPENING.search(text, word)):
        return text[-LONGEST_SCHEME:]
    return text[max(url.start() - 1, 0) :] if len(text) - url.start() <= LONGEST_URL else UNKNOWN_HOST


class OutputRestorer:
    """Structured output is of use only whole, so all of it is held."""

    def __init__(self, vault: Vault, schema: JsonObject | None) -> None:
        self._vault = vault
        self._schema = schema
        self._held: list[str] = []

    def feed(self, more: str) -> str:
        self._held.append(more)
        return ""

    def flush(self) -> str:
        held, self._held = "".join(self._held), []
        return _typed(self._vault.restore(held, spell=in_json_string), self._schema, self._vault)


def _typed(text: str, schema: JsonObject | None, vault: Vault) -> str:
    return with_numbers(text, schema, vault.numbers) if text and vault.integers else text


class ReplyRestorer:
    """Reasoning stays masked: its seal is over the masked text, and it returns to the cloud as it came."""

    def __init__(self, vault: Vault, request: Request) -> None:
        """`request` is the caller's, before masking."""
        self._vault = vault
        self._schemas = {(tool.namespace, tool.name): tool.parameters for tool in request.tools}
        output = request.output_format
        self._text = OutputRestorer(vault, output.schema) if output else TextRestorer(vault)
        self._head: list[Event] = []
        self._from_first_call: list[Event] = []  # no call is delivered until all are known to be sound

    def feed(self, batch: list[Event]) -> list[Event]:
        ready: list[Event] = []
        for event in batch:
            if isinstance(event, UpstreamReply):
                self._head = [replace(event, verbatim=False)]
                continue
            if isinstance(event, Verbatim):
                continue
            if isinstance(event, TextDelta):
                event = replace(event, text=self._text.feed(event.text))
                if not event.text and not event.logprobs:
                    continue
            elif rest := self._text.flush():
                (self._from_first_call or ready).append(TextDelta(rest))
            if isinstance(event, Finished | Failed):
                ready += self._ending(event)
            elif self._from_first_call or isinstance(event, ToolCallStart):
                self._from_first_call.append(event)
            else:
                ready.append(event)
        if ready and not isinstance(ready[0], Failed):
            ready, self._head = self._head + ready, []
        return ready

    def _ending(self, end: Finished | Failed) -> list[Event]:
        if isinstance(end, Failed):
            return [end]
        try:
            return [
                *self._restored_calls(),
                replace(end, stop_string=end.stop_string and self._vault.restore(end.stop_string)),
            ]
        except UndeliverableError as error:
            advice = "Try again or, if the value is no secret, list it under [redaction] allow"
            return [
                Failed(502, "redaction_failed", f"The model's tool call {error}, so it was not delivered. {advice}")
            ]

    def _restored_calls(self) -> list[Event]:
        pieces: list[list[str]] = []
        for event in self._from_first_call:
            if isinstance(event, ToolCallStart):
                pieces.append([])
            elif isinstance(event, ToolCallDelta):
                pieces[-1].append(event.arguments)
        restored: list[Event] = []
        arguments, name = map("".join, pieces), self._vault.name
        for event in self._from_first_call:
            if isinstance(event, ToolCallStart):
                call = replace(event, name=name(event.name), namespace=event.namespace and name(event.namespace))
                restored += [call, ToolCallDelta(self._arguments(call, next(arguments)))]
            elif not isinstance(event, ToolCallDelta):
                restored.append(event)
        return restored

    def _arguments(self, call: ToolCallStart, text: str) -> str:
        restore = self._vault.restore_argument
        if call.freeform:
            return restore(text)
        text = edit_json_text(text, lambda _, string: restore(string), lambda _, cut: restore(cut, in_json_string))
        return _typed(text, self._schemas.get((call.namespace, call.name)), self._vault)


async def restored_batches(
    batches: AsyncGenerator[list[Event], None], vault: Vault, request: Request
) -> AsyncGenerator[list[Event], None]:
    restorer = ReplyRestorer(vault, request)
    async with aclosing(batches):
        async for batch in batches:
            ready = restorer.feed(batch)
            if len(ready) > 1 and isinstance(ready[-1], Failed):  # a failure is a batch of its own
                yield ready[:-1]
                ready = ready[-1:]
            if ready:
                yield ready
