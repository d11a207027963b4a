"""Puts the masked values back into a reply as it streams."""

import re

from msgspec.structs import replace

from minicpm_runtime.core.conversation import JsonObject, Phase, Text, ToolCall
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
from minicpm_runtime.gateway.redaction.placeholders import DIGEST_CHARS, LABELS, MAX_PLACEHOLDER_CHARS, PLACEHOLDER
from minicpm_runtime.gateway.redaction.places import TextFormat, string_arguments
from minicpm_runtime.gateway.redaction.strings import edit_json_text
from minicpm_runtime.gateway.redaction.syntax import json_text
from minicpm_runtime.gateway.redaction.urls import OPENING
from minicpm_runtime.gateway.redaction.vault import Vault
from minicpm_runtime.protocols.reply import collect

MAX_WORD_CHARS = 2048  # a longer run with no space is taken for a URL
FENCE = "```"
_LABEL_STARTS = {re.escape(f"[[{label}"[:end]) for label in LABELS.values() for end in range(1, len(f"[[{label}") + 1)}
_UNFINISHED_PLACEHOLDER = re.compile(
    rf"(?:{'|'.join(_LABEL_STARTS)}|\[\[(?:{'|'.join(set(LABELS.values()))})_"
    rf"(?:[0-9a-f]{{0,{DIGEST_CHARS}}}|[0-9a-f]{{{DIGEST_CHARS}}}\]))\Z"
)
_LINES = re.compile(r"[^\n]*+\n|[^\n]++")


class TextRestorer:
    """Restores streamed prose, one line or one fenced code block at a time.

    Text goes out at once, except for what may be the start of a placeholder. A value that stands in a URL or needs
    quoting depends on what follows it, so it waits for the end of its line or block.
    """

    def __init__(self, vault: Vault) -> None:
        self._vault = vault
        self._released: list[str] = []  # the part of this line or block that has gone out, still masked
        self._held: list[str] = []
        self._is_waiting = False
        self._word = ""  # the end of what has gone out, back to the last space
        self._line_start = ""
        self._in_fence = False

    def feed(self, more: str) -> str:
        """Returns the text that can now be shown."""
        ready = []
        for piece in _LINES.findall(more):
            self._held.append(piece)
            self._line_start = (self._line_start + piece).lstrip(" \t")[: len(FENCE)]
            if piece.endswith("\n"):
                self._in_fence ^= self._line_start == FENCE
                self._line_start = ""
                if not self._in_fence:
                    ready.append(self.flush())
        return "".join(ready) + ("" if self._is_waiting else self._release())

    def flush(self) -> str:
        """Ends the line or block, and returns what was held of it."""
        released, held = "".join(self._released), "".join(self._held)
        self._released, self._held, self._is_waiting, self._word = [], [], False, ""
        return self._vault.restore_prose(released + held, len(released)) if PLACEHOLDER.search(held) else held

    def _release(self) -> str:
        held = "".join(self._held)
        unfinished = _UNFINISHED_PLACEHOLDER.search(held, max(len(held) - MAX_PLACEHOLDER_CHARS, 0))
        end, position = unfinished.start() if unfinished else len(held), 0
        for found in PLACEHOLDER.finditer(held):
            self._extend_word(held[position : found.start()])
            position = found.start()
            may_be_url = len(self._word) == MAX_WORD_CHARS or "//" in self._word or OPENING.search(self._word)
            if found[0] in self._vault.values and (may_be_url or self._vault.needs_quoting(found[0])):
                self._is_waiting, end = True, position
                break
        self._extend_word(held[position:end])
        self._released.append(held[:end])
        self._held = [held[end:]]
        return self._vault.restore_plain(held[:end])

    def _extend_word(self, text: str) -> None:
        self._word = (self._word + text)[-MAX_WORD_CHARS:].rpartition(" ")[2].rpartition("\n")[2]


class ReplyRestorer:
    """Restores one reply. Prose streams, whereas calls and structured output are held until all are known to be sound.

    Reasoning stays masked, because the provider's signature covers the masked text.
    """

    def __init__(self, vault: Vault) -> None:
        self._vault = vault
        self._output = vault.original.output_format
        self._prose = TextRestorer(vault)
        self._head: list[Event] = []  # waits for the first output, so that a failure can still set the HTTP status
        self._held: list[Event] = []
        self._phase: Phase | None = None  # of the prose

    def feed(self, batch: list[Event]) -> list[Event]:
        """Returns the events that can now be delivered. The reply's last event goes to `finish`, not here."""
        ready: list[Event] = []
        for event in batch:
            if isinstance(event, UpstreamReply):
                self._head = [replace(event, verbatim=False)]
            elif isinstance(event, Verbatim):
                continue
            elif self._held or isinstance(event, ToolCallStart) or (self._output and isinstance(event, TextDelta)):
                ready += self.flush_prose()
                self._held.append(event)
            elif not isinstance(event, TextDelta):
                ready += [*self.flush_prose(), event]
            else:
                ready += self._feed_prose(event)
        return self._with_head(ready)

    def _feed_prose(self, event: TextDelta) -> list[Event]:
        ready: list[Event] = []
        if event.phase not in (None, self._phase):
            ready, self._phase = self.flush_prose(), event.phase
        if (text := self._prose.feed(event.text)) or event.logprobs:
            ready.append(replace(event, text=text))
        return ready

    def flush_prose(self) -> list[Event]:
        return self._with_head([TextDelta(rest, phase=self._phase)] if (rest := self._prose.flush()) else [])

    def finish(self, end: Finished | Failed) -> list[Event]:
        """Returns the held events, restored, and then the end. Raises UndeliverableError if any is unsound."""
        if isinstance(end, Failed):
            return [end]
        held = collect(self._held)
        parts, restored = iter(part for part in held.parts if isinstance(part, Text | ToolCall)), list[Event]()
        previous: Event | None = None
        for event in self._held:
            if isinstance(event, ToolCallStart) or (isinstance(event, TextDelta) and type(previous) is not TextDelta):
                restored += self._restore_part(next(parts))
            elif not isinstance(event, ToolCallDelta | TextDelta):
                restored.append(event)
            previous = event
        if held.logprobs:
            restored.append(TextDelta("", held.logprobs))
        stop_string = end.stop_string and self._vault.restore_prose(end.stop_string)
        return self._with_head([*restored, replace(end, stop_string=stop_string)])

    def _with_head(self, events: list[Event]) -> list[Event]:
        if events:
            events, self._head = self._head + events, []
        return events

    def _restore_part(self, part: Text | ToolCall) -> list[Event]:
        vault = self._vault
        if isinstance(part, Text) and self._output:
            return [TextDelta(self._restore_json(part.text, {}, self._output.schema), phase=part.phase)]
        if isinstance(part, Text):
            return [TextDelta(restore_text(vault, part.text), phase=part.phase)]
        name, namespace = vault.restore_name(part.name), part.namespace and vault.restore_name(part.namespace)
        formats = {argument.text: argument.format for argument in string_arguments(part)}
        if part.freeform:
            arguments = vault.restore_argument(part.arguments, formats[part.arguments])
        else:
            tools = [tool for tool in vault.original.tools if (tool.namespace, tool.name) == (namespace, name)]
            arguments = self._restore_json(part.arguments, formats, tools[0].parameters if tools else None)
        return [ToolCallStart(part.id, name, namespace, part.freeform), ToolCallDelta(arguments)]

    def _restore_json(self, text: str, formats: dict[str, TextFormat], schema: JsonObject | None) -> str:
        vault = self._vault
        restored = edit_json_text(
            text,
            lambda _, string: vault.restore_argument(string, formats.get(string, TextFormat())),
            lambda _, cut_short: vault.restore_argument(cut_short, TextFormat(json_text)),
        )
        return with_numbers(restored, schema, [value.text for value in vault.values.values()], vault.original)


def restore_text(vault: Vault, text: str) -> str:
    """Restores a whole text as if it had streamed."""
    restorer = TextRestorer(vault)
    return restorer.feed(text) + restorer.flush()
