"""What differs between the ways in which models write tool calls."""

from collections.abc import Hashable, Mapping
from typing import ClassVar, Protocol

from minicpm_runtime.core.conversation import JsonObject
from minicpm_runtime.worker.chat.toolbox import Call


class CallFormat(Hashable, Protocol):
    openers: ClassVar[tuple[str, ...]]  # the usual one first
    tags: ClassVar[tuple[str, ...]]  # markup that is a control token wherever the vocabulary has one

    def present(self, messages: list[JsonObject], tools: list[JsonObject]) -> tuple[list[JsonObject], list[JsonObject]]:
        """The messages and tools to give to the template."""

    def grammar(self, schemas: Mapping[str, JsonObject], several: bool) -> str:
        """Lark rules in which `calls` is everything from the first opener to the end of the reply."""

    def parse(self, text: str, schemas: Mapping[str, JsonObject]) -> list[Call]:
        """Reads text that the grammar has accepted. The last call may be unfinished: more text only adds to it."""
