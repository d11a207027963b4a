"""Finds the hosts that the user has named, which may receive values.

A client's summary arrives as a user message, though a model wrote it, perhaps from a stranger's page. So each host that
a model brings up in a reply is remembered with its line, and that line names no host when it comes back.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from functools import cached_property

from minicpm_runtime.core.conversation import Message, Text
from minicpm_runtime.gateway.context import RequestContext
from minicpm_runtime.gateway.redaction.known_values import LINE_END_OR_TAG
from minicpm_runtime.gateway.redaction.memory import ValueMemory
from minicpm_runtime.gateway.redaction.memory_file import Mention
from minicpm_runtime.gateway.redaction.placeholders import PLACEHOLDER
from minicpm_runtime.protocols.reply import Reply

LINE_END_CHARS = 48  # a line is known by its end, since a client may put its own words before a summary
_WORD = re.compile(r"://[^\s/@]*+@([\w.-]++)|(?<![\w.@-])([\w.-]++)", re.ASCII)  # not an e-mail domain


class NamedHosts:
    """The words of one request's system and user messages that could be hosts."""

    def __init__(self, context: RequestContext, memory: ValueMemory, messages: Sequence[Message] = ()) -> None:
        """`messages` serve a library's caller. Over HTTP the caller's own count, and not those that a route wrote."""
        self._messages = context.decoded.request.messages if context.decoded else messages
        self._memory = memory

    def __contains__(self, host: str) -> bool:
        return host in self._hosts

    def note_reply(self, reply: Reply) -> None:
        """Remembers the other hosts in a delivered reply, if it could be a summary: those make no calls."""
        found = () if reply.calls else _hosts_in(reply.text)
        self._memory.remember([_mention(host, line) for host, line in found if host not in self])

    @cached_property
    def _hosts(self) -> set[str]:
        messages = [message for message in self._messages if message.role in ("system", "user")]
        texts = [part.text for message in messages for part in message.parts if isinstance(part, Text)]
        return {host for text in texts for host, line in _hosts_in(text) if _mention(host, line) not in self._memory}


def _hosts_in(text: str) -> Iterator[tuple[str, str]]:
    """Yields each word with a dot in it, and its line. A line that holds a placeholder is a model's, and is skipped."""
    for line in map(str.strip, LINE_END_OR_TAG.split(text)):
        if "." in line and not PLACEHOLDER.search(line):
            words = {(host or word).rstrip(".").lower() for host, word in _WORD.findall(line)}
            yield from ((word, line) for word in words if "." in word)


def _mention(host: str, line: str) -> Mention:
    return Mention(hashlib.blake2b(f"{host} {line[-LINE_END_CHARS:]}".encode(), digest_size=16).digest())
