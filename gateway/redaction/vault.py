"""The values that were masked in one request, and the rules for putting them back into its reply."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from minicpm_runtime.core.conversation import Request, Text, ToolResult
from minicpm_runtime.gateway.redaction import quoting
from minicpm_runtime.gateway.redaction.findings import Kind
from minicpm_runtime.gateway.redaction.memory import ValueMemory
from minicpm_runtime.gateway.redaction.named_hosts import NamedHosts
from minicpm_runtime.gateway.redaction.placeholders import ANY_LABEL, BARE, DIGEST_CHARS, LABELS, PLACEHOLDER
from minicpm_runtime.gateway.redaction.places import Place, TextFormat, find_places, history_formats
from minicpm_runtime.gateway.redaction.quoting import Quoting, QuotingError
from minicpm_runtime.gateway.redaction.strings import Field
from minicpm_runtime.gateway.redaction.syntax import free_text, json_text
from minicpm_runtime.gateway.redaction.urls import is_local

MAX_NAME_CHARS = 64  # what providers allow in the name of a tool
DIGEST_END_CHARS = 8  # text that has this much of either end of a digest is a damaged placeholder
_PLACEHOLDER_LIKE = re.compile(
    rf"\[\[(?:{ANY_LABEL})_[0-9a-f]*+(?![A-Za-z_])\]{{0,2}}|(?:{ANY_LABEL})\\?_[0-9a-f]{{12,}}+"
    rf"|(?P<hex>[0-9a-fA-F]{{{DIGEST_END_CHARS},}}+)"
)
_IN_NAME = re.compile(rf"\[\[({BARE})\]\]")


class UndeliverableError(Exception):
    """A reply that must not reach the caller. The message completes "The reply ...", and quotes no value."""

    def __init__(self, reason: str, placeholder: str, advice: str) -> None:
        super().__init__(reason)
        self.placeholder = placeholder
        self.advice = advice  # for the model


@dataclass
class MaskedValue:
    """A value, and how the request wrote it."""

    kind: Kind
    text: str  # with the quoting of its place undone
    is_decoded: bool  # False where that quoting could not be read
    # How it was written, keyed by the quotings round it, such as a shell command inside JSON.
    spellings: dict[tuple[Quoting, ...], str] = field(default_factory=dict)

    @classmethod
    def read(cls, written: str, layers: tuple[Quoting, ...], kind: Kind) -> "MaskedValue":
        value = cls(kind, written, is_decoded=True)
        for depth, layer in enumerate(layers):
            value.spellings[layers[depth:]] = value.text
            try:
                value.text = layer.decode(value.text)
            except QuotingError:
                value.is_decoded = False
                break
        return value

    def spelling_for(self, layers: tuple[Quoting, ...], ends_line: bool = False) -> str:
        """Keeps the request's own spelling under the same quoting, so that a file changes no more than it must."""
        for depth in range(len(layers)):
            if (spelling := self.spellings.get(layers[depth:])) is not None:
                return quoting.encode(spelling, layers[:depth])
        if not self.is_decoded:
            raise QuotingError("another kind of quoting than it came in")
        # A PEM key in a JSON string includes its final newline, which the model cannot see and so writes again.
        return quoting.encode(self.text.removesuffix("\n") if ends_line else self.text, layers)


class Vault:
    """Maps one request's placeholders to their values."""

    def __init__(self, request: Request, fields: list[Field], memory: ValueMemory, named_hosts: NamedHosts) -> None:
        """`request` and its `fields` are the caller's, before masking."""
        self.values: dict[str, MaskedValue] = {}
        self.masked_texts: dict[Field, str] = {}  # of the fields that had something to mask
        self.restored = defaultdict[str, set[str]](set)  # the spellings that each placeholder was restored to
        self.original = request
        self.named_hosts = named_hosts
        self._fields = fields
        self._memory = memory
        self._hosts: set[tuple[str, str]] = set()  # each placeholder with each host that it came with
        self._names: dict[str, str] = {}

    def add(self, placeholder: str, value: MaskedValue) -> None:
        known = self.values.setdefault(placeholder, value)
        known.spellings |= value.spellings
        known.is_decoded |= value.is_decoded

    def add_host(self, placeholder: str, host: str) -> str:
        """Notes that the value came in a URL of this host, and returns the host's plain name."""
        self._hosts.add((placeholder, name := self._unmask(host).lower()))
        return name

    def format_of(self, text: str) -> TextFormat:
        """Returns the format of one of the request's strings."""
        return self._formats.get(text, TextFormat())

    def mask_name(self, name: str, masked: str) -> str:
        """Makes a masked name or id legal for providers, which allow no brackets there."""
        if masked == name:
            return name
        legal = _IN_NAME.sub(r"\1", masked)[-MAX_NAME_CHARS:]
        self._names[legal] = name
        return legal

    def restore_name(self, masked: str) -> str:
        return self._names.get(masked, masked)

    def needs_quoting(self, placeholder: str) -> bool:
        """Whether the value's spelling can depend on its place, outside a URL."""
        value = self.values[placeholder]
        return not quoting.is_plain(value.text) or any(each != value.text for each in value.spellings.values())

    def restore_prose(self, text: str, start: int = 0) -> str:
        """Restores `text[start:]` for a person to read. A value stays masked only in an untrusted host's URL."""
        replacements = []
        for place in find_places(text, TextFormat()):
            if place.start >= start and place.placeholder in self.values and not self._untrusted_host(place):
                value = self.values[place.placeholder]
                try:
                    is_quoted = place.hosts or self.needs_quoting(place.placeholder)
                    replacements.append((place, value.spelling_for(place.layers) if is_quoted else value.text))
                except QuotingError:
                    replacements.append((place, value.text))
        return self._substitute(text, replacements)[start:]

    def restore_plain(self, text: str) -> str:
        """Restores text in which no value needs quoting and none stands in a URL."""
        for placeholder in self.values.keys() & PLACEHOLDER.findall(text):
            self.restored[placeholder].add(self.values[placeholder].text)
        return self._unmask(text)

    def restore_argument(self, text: str, text_format: TextFormat) -> str:
        """Restores a string that a program will use. Raises UndeliverableError unless every value comes out right."""
        if text != text_format.edit_old_text:  # an edit may take a placeholder out of a file
            self._refuse_stray_placeholders(text)
        if not PLACEHOLDER.search(text):
            return text
        replacements = []
        for place in self._places_in_file(text, text_format):
            if value := self.values.get(place.placeholder):
                what = f"a masked value ({LABELS[value.kind]}, {value.kind})"
                if host := self._untrusted_host(place):
                    raise UndeliverableError(
                        f"puts {what} into a URL of {host}, a host that it did not come with and the user did not name",
                        place.placeholder,
                        "Leave the value out of that URL, or ask the user to name the host.",
                    )
                try:
                    replacements.append((place, value.spelling_for(place.layers, text.startswith("\n", place.end))))
                except QuotingError as error:
                    raise UndeliverableError(
                        f"puts {what} where its special characters cannot be written safely: {error}",
                        place.placeholder,
                        "Make the placeholder a whole value with no quotes, or write it to a file of a known format.",
                    ) from None
        return self._substitute(text, replacements)

    def _unmask(self, text: str) -> str:
        """Replaces each placeholder with its value, with no quoting and no check."""
        return PLACEHOLDER.sub(lambda found: self.values[found[0]].text if found[0] in self.values else found[0], text)

    def _substitute(self, text: str, replacements: list[tuple[Place, str]]) -> str:
        pieces, position = list[str](), 0
        for place, spelling in replacements:
            pieces += text[position : place.start], spelling
            position = place.end
            self.restored[place.placeholder] |= _searchable_forms(self.values[place.placeholder].text, spelling)
        return "".join([*pieces, text[position:]])

    def _untrusted_host(self, place: Place) -> str | None:
        """Returns the first host of the place's URL that must not receive the value."""
        for host in place.hosts:
            name = self._unmask(host).lower()
            came_with = (place.placeholder, name) in self._hosts or self._memory.came_with(place.placeholder, name)
            if not (came_with or is_local(name) or name in self.named_hosts):
                return host
        return None

    def _places_in_file(self, text: str, text_format: TextFormat) -> list[Place]:
        """Reads the text of an edit inside the line that it replaces, since it may start in mid-string or mid-URL."""
        old = text_format.edit_old_text or ""
        first_line = old.partition("\n")[0]
        for shown, syntax in self._files_shown(text_format) if first_line else ():
            if (start := shown.find(old)) >= 0 or (start := shown.find(first_line + "\n")) >= 0:
                lead = shown[shown.rfind("\n", 0, start) + 1 : start]
                trail = shown[start + len(old) :].partition("\n")[0] if old == first_line else ""
                as_shown = text == old or text_format.syntax is free_text
                places = find_places(lead + text + trail, syntax if as_shown else text_format)
                inside = [
                    place for place in places if 0 <= place.start - len(lead) <= len(text) - len(place.placeholder)
                ]
                return [place._replace(start=place.start - len(lead)) for place in inside]
        return find_places(text, text_format)

    def _files_shown(self, file: TextFormat) -> Iterator[tuple[str, TextFormat]]:
        """Yields the tool results that may show this file, as the model saw them and latest first."""
        for message in reversed(self.original.messages):
            for result in (part for part in message.parts if isinstance(part, ToolResult)):
                for text in (part.text for part in result.parts if isinstance(part, Text)):
                    shown = TextFormat(json_text) if text.startswith('{"') else self.format_of(text)
                    if shown.syntax in (file.syntax, free_text):
                        yield self.masked_texts.get(("", text), text), shown

    def _refuse_stray_placeholders(self, text: str) -> None:
        for found in _PLACEHOLDER_LIKE.finditer(text):
            digits = (found["hex"] or "").lower()
            if found[0] in self.values or (digits and not _ends(digits) & self._digest_ends):
                continue
            # Text of the caller's that only looks like a placeholder, as in this project's own docs, may be copied.
            if found[0] not in self._lookalikes or self._memory.is_issued(found[0]):
                raise UndeliverableError(
                    "holds a damaged or unknown placeholder",
                    found[0][:MAX_NAME_CHARS],
                    "Copy placeholders exactly. If its value is no longer in the conversation, read its source again.",
                )

    @cached_property
    def _formats(self) -> dict[str, TextFormat]:
        return history_formats(self.original)

    @cached_property
    def _digest_ends(self) -> set[str]:
        return {end for placeholder in self.values for end in _ends(placeholder.removesuffix("]]")[-DIGEST_CHARS:])}

    @cached_property
    def _lookalikes(self) -> set[str]:
        return {found[0] for _, text in self._fields for found in _PLACEHOLDER_LIKE.finditer(text)}


def _ends(digits: str) -> set[str]:
    return {digits[:DIGEST_END_CHARS], digits[-DIGEST_END_CHARS:]}


def _searchable_forms(value: str, spelling: str) -> set[str]:
    """Returns the forms in which a restored value may return, without any quotes that were put around it."""
    if value in spelling:
        return {value}
    has_added_quotes = spelling[0] == spelling[-1] != value[0] and spelling[0] in "\"'"
    return {value, spelling[1:-1] if has_added_quotes else spelling}
