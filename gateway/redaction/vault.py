"""The values masked in one request, and the rules for putting them back."""

import re
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import accumulate

import msgspec

from minicpm_runtime.core.conversation import Request, Text, ToolCall
from minicpm_runtime.gateway.redaction.findings import Kind
from minicpm_runtime.gateway.redaction.placeholders import ANY_LABEL, BARE, DIGEST_CHARS, OPERATORS, PLACEHOLDER
from minicpm_runtime.gateway.redaction.strings import Field

OPENING = re.compile(r"""(?i:https?:|:\\?/\\?/|(?<=[("'=])//|\b(?=www\.))[/\\]*+(?P<authority>[^\s"<>`/\\?#]*+)""")
_UNBROKEN = re.compile(r"""[^\s"<>`]*+""")
_MASK_LIKE = re.compile(
    rf"\[\[(?:{ANY_LABEL})_[0-9a-f]*+(?![A-Za-z_])\]{{0,2}}|(?:{ANY_LABEL})\\?_[0-9a-f]{{12,}}|(?P<hex>[0-9a-fA-F]{{8,}})"
)
_NAME_MASK = re.compile(rf"\[\[({BARE})\]\]")
_LOOPBACK = re.compile(r"(?:localhost|127\.0\.0\.1|\[::1\])(?::\d+)?")
_INTEGER = re.compile(r"[1-9][0-9]{0,99}")
_JSON_NUMBER = re.compile(r"""(?:":|\[|[0-9],)\s{0,40}(-?[0-9]++)(?=\s{0,40}[,}\]])""")
LONGEST_NAME = 64
TELLING_DIGITS = 8


class UndeliverableError(Exception):
    """A tool call that must not reach the caller."""


class Vault:
    def __init__(self, request: Request, fields: list[Field]) -> None:
        """The caller's, before masking."""
        self._request = request
        self._fields = fields
        self._certain: set[str] = set()  # placeholders of what is more than random-looking
        self._placeholders: dict[str, str] = {}
        self._values: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._masked: list[list[str]] = []  # texts, in pieces of which every other is a placeholder of ours

    def keep(self, value: str, placeholder: str, kind: Kind) -> str:
        placeholder = self._placeholders.setdefault(value, placeholder)
        self._values[placeholder] = value
        if kind != "random":
            self._certain.add(placeholder)
        return placeholder

    def unmasked(self, text: str) -> str:
        return PLACEHOLDER.sub(lambda mask: self._values.get(mask[0], mask[0]), text) if "[[" in text else text

    def join(self, pieces: list[str]) -> str:
        self._masked.append(pieces)
        return "".join(pieces)

    def mask_name(self, name: str, masked: str) -> str:
        if masked == name:
            return name
        legal = _NAME_MASK.sub(r"\1", masked)[-LONGEST_NAME:]
        self._names[legal] = name
        return legal

    def name(self, masked: str) -> str:
        return self._names.get(masked, masked)

    def restore(self, text: str, start: int = 0, spell: Callable[[str], str] = str, strict: bool = False) -> str:
        """What follows `start`; the text before it only says whether a URL is open."""
        pieces, position = [], start
        for mask, host in masks_and_hosts(text):
            if mask.start() < start or mask[0] not in self._values:
                continue
            if host is None or self._may_go_to(mask[0], host):
                pieces += [text[position : mask.start()], spell(self._values[mask[0]])]
                position = mask.end()
            elif strict:
                raise UndeliverableError("puts a masked value into a URL whose host it did not come with")
        return "".join([*pieces, text[position:]])

    def restore_argument(self, text: str, spell: Callable[[str], str] = str) -> str:
        for found in _MASK_LIKE.finditer(text):
            digits = found["hex"] and found["hex"].lower()
            if digits and not {digits[:TELLING_DIGITS], digits[-TELLING_DIGITS:]} & self._digest_ends:
                continue
            if found[0] not in self._values and found[0] not in self._mask_like_as_sent:
                raise UndeliverableError("holds a damaged or unknown placeholder")
        return self.restore(text, spell=spell, strict=True)

    @cached_property
    def integers(self) -> list[str]:
        """The values that could be JSON numbers."""
        return list(filter(_INTEGER.fullmatch, self._values.values()))

    @cached_property
    def numbers(self) -> dict[str, bool]:
        """Whether the caller wrote each of those as a number."""
        written = {number for text in self._sent for number in _JSON_NUMBER.findall(text)}
        return {number: number in written for value in self.integers for number in (value, f"-{value}")}

    def _may_go_to(self, placeholder: str, host: str) -> bool:
        if (placeholder, host) in self._hosts or _is_private_host(placeholder, host):
            return True
        # What merely looks random is mostly an id or a cursor, which an agent must be able to use.
        return placeholder not in self._certain and (bool(_LOOPBACK.fullmatch(host)) or host in self._own_hosts)

    @cached_property
    def _own_hosts(self) -> set[str]:
        """Those in what neither a tool nor a model wrote."""
        own = [message for message in self._request.messages if message.role in ("system", "user")]
        texts = [part.text for message in own for part in message.parts if type(part) is Text]
        return {_host(opening) for text in texts for opening in OPENING.finditer(text)} - {"?"}

    @cached_property
    def _sent(self) -> list[str]:
        parts = (part for message in self._request.messages for part in message.parts)
        return [text for _, text in self._fields] + [part.arguments for part in parts if type(part) is ToolCall]

    @cached_property
    def _hosts(self) -> set[tuple[str, str]]:
        """Each placeholder, with the host of each URL that it stood in. One that the text already held has none."""
        hosts = set()
        for pieces in self._masked:
            ours = set(list(accumulate(map(len, pieces)))[::2])
            placed = masks_and_hosts("".join(pieces))
            hosts |= {(mask[0], host) for mask, host in placed if host and mask.start() in ours}
        return hosts

    @cached_property
    def _digest_ends(self) -> set[str]:
        digests = [placeholder[-DIGEST_CHARS - 2 : -2] for placeholder in self._values]
        return {end for digest in digests for end in (digest[:TELLING_DIGITS], digest[-TELLING_DIGITS:])}

    @cached_property
    def _mask_like_as_sent(self) -> set[str]:
        """Text of the caller's that merely looks like a placeholder may be written back."""
        return {found[0] for text in self._sent for found in _MASK_LIKE.finditer(text)}


def masks_and_hosts(text: str) -> Iterator[tuple[re.Match[str], str | None]]:
    """Each placeholder, and the host of the URL that it is in, if any."""
    position, host = 0, None
    for mask in PLACEHOLDER.finditer(text):
        if position < mask.start():
            if (word := start_of_word(text, position, mask.start())) > position:
                position, host = word, None
            while opening := OPENING.search(text, position, mask.end()):
                authority = OPENING.match(text, opening.start()) or opening
                # One URL inside or right after another could be meant for either host.
                host = f"{hash(host)} {_host(authority)}" if host else _host(authority)
                position = authority.end()
            position = max(position, mask.end())
        yield mask, host


def start_of_word(text: str, earliest: int, end: int) -> int:
    backwards = _UNBROKEN.match(text[earliest:end][::-1])
    assert backwards
    return end - backwards.end()


def in_json_string(value: str) -> str:
    return msgspec.json.encode(value).decode()[1:-1]


def _host(opening: re.Match[str]) -> str:
    return opening["authority"].rpartition("@")[2].rstrip(".,;:)'").lower() or "?"


def _is_private_host(placeholder: str, host: str) -> bool:
    """The operator's own domain, which is the host itself and so goes to nobody else."""
    return placeholder.startswith(f"[[{OPERATORS}") and re.sub(r":\d+$", "", host).endswith(placeholder.lower())
