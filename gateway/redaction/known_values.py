"""Decides where a value that was masked once is masked again.

A distinctive value is masked in every conversation. An ordinary word or a short number is masked only in its own.
Requests name no conversation, so one is recognised by its links: the agent's session id, its earlier calls and
exchanges, and passages of the replies that we delivered. A client's summary is such a reply.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, pairwise

from minicpm_runtime.core.conversation import Message, Text, ToolCall
from minicpm_runtime.gateway.context import RequestContext
from minicpm_runtime.gateway.redaction.findings import Finding, Kind
from minicpm_runtime.gateway.redaction.memory import ValueMemory
from minicpm_runtime.gateway.redaction.memory_file import Entry, KnownValue, Link
from minicpm_runtime.gateway.redaction.placeholders import PLACEHOLDER
from minicpm_runtime.gateway.redaction.places import string_arguments
from minicpm_runtime.gateway.redaction.protocol_words import PROTOCOL_WORDS
from minicpm_runtime.gateway.redaction.search import Index
from minicpm_runtime.gateway.redaction.spelling import View, normalize

MIN_SEARCHED_CHARS = 3  # a shorter value would be found in every text
MIN_DISTINCTIVE_CHARS = 6
MAX_ORDINARY_LETTERS = 10
MIN_BYTES_INSIDE_WORDS = 8  # a shorter value is masked only as a whole word
MAX_RANDOM_BYTES = 128  # longer random text is found anew each time, and would crowd out the rest
CONTEXT_CHARS = 24  # on each side of a value in a reply
MIN_CONTEXT_CHARS = 4
MIN_PASSAGE_CHARS = 24
MAX_PASSAGE_CHARS = 48
PASSAGES_PER_REPLY = 8
TEXT_BOUNDARY = "\0"

LONG_ORDINARY_WORDS = frozenset(["administrator", "application", "development", "elasticsearch", "environment"])
LINE_END_OR_TAG = re.compile(r"\n|</?\w++>")  # clients strip tags such as <summary>
_WORD_END, _WORD_START = re.compile(r"[A-Za-z\d]*+"), re.compile(r"(?<![A-Za-z\d])[A-Za-z\d]*+\Z")
_GLUED_PLACEHOLDERS = re.compile(rf"(?<![A-Za-z\d])[A-Za-z\d]*+(?>(?:{PLACEHOLDER.pattern}[A-Za-z\d]*+){{2,8}})")


class KnownValues:
    """The remembered values that apply to one request. What the request teaches goes into the memory at once."""

    def __init__(
        self,
        memory: ValueMemory,
        context: RequestContext,
        messages: Sequence[Message] = (),
        texts: Sequence[str] = (),
        own_keys: Iterable[str] = (),
    ) -> None:
        """`texts` are the request's strings. `own_keys` are the gateway's keys, which are always masked."""
        memory.refresh()
        self._memory = memory
        self._fingerprints = _fingerprints(context, messages)
        self._links = memory.links_in(TEXT_BOUNDARY.join(["", *self._fingerprints, *texts, ""]).encode())
        conversations = sorted({link.conversation for link in self._links})
        self._conversation = conversations[0] if conversations else context.id
        # Where a request continues several conversations, the first takes over the values of all.
        inherited = [value for conversation in conversations for value in memory.values_of(conversation)]
        self._values = dict.fromkeys(KnownValue(v.text, v.kind, self._conversation, v.span) for v in inherited)
        self._kinds: dict[bytes, Kind] = {value.text: value.kind for value in reversed(inherited)}
        keys = [KnownValue(key.encode(), "token") for key in own_keys if len(key) >= MIN_BYTES_INSIDE_WORDS]
        self._shared = [Index(keys), *memory.shared_values()]
        self._learnt: set[KnownValue] = set()
        self._own = Index(self._values)

    def kind_of(self, value: bytes) -> Kind | None:
        """Returns the kind that a value had when it was first found, so that its placeholder keeps its label."""
        return self._memory.kind_of(value) or self._kinds.get(value)

    def find(self, view: View) -> Iterator[Finding]:
        """Yields each place where a known value stands in a text."""
        for first, last in view.spans():
            text = view.text[first:last]
            for start, end, value in chain.from_iterable(index.find(text) for index in (*self._shared, self._own)):
                if value.span:
                    yield first + start + value.span[0], first + start + value.span[1], value.kind
                elif not (_is_whole_word_only(value.text) and _is_inside_word(text, start, end)):
                    yield first + start, first + end, value.kind

    def learn(self, found: Iterable[tuple[bytes, Kind]], other_entries: Iterable[Entry] = ()) -> None:
        """Remembers these values, as they are written and with their escapes undone."""
        values = []
        for written, kind in dict.fromkeys(found):
            if kind != "random" or len(written) <= MAX_RANDOM_BYTES:
                for text in {written, normalize(written)}:
                    values += self._entries_for(text, self.kind_of(text) or kind)
        self._remember(values, other_entries)

    def learn_restored(self, masked_texts: Iterable[str], restored: Mapping[str, tuple[Kind, set[str]]]) -> None:
        """Remembers what a reply delivered. `restored` maps each placeholder to its kind and its spellings."""
        values = []
        for kind, spellings in restored.values():
            values += [entry for spelling in spellings for entry in self._entries_for(spelling.encode(), kind)]
        for text in masked_texts:
            for word in _GLUED_PLACEHOLDERS.findall(text):  # a short value has no context of its own there
                if restored.keys() >= set(placeholders := PLACEHOLDER.findall(word)):
                    value = PLACEHOLDER.sub(lambda found: min(restored[found[0]][1]), word)
                    values += self._entries_for(value.encode(), restored[placeholders[0]][0])
            for before, placeholder, after in _placeholders_in_context(text):
                kind, spellings = restored.get(placeholder, ("random", set()))
                for spelling in spellings:
                    values += self._entries_in_context(before, spelling, after, kind)
        self._remember(values, ())

    def link_reply(self, reply: Message) -> None:
        """Makes a delivered reply, or a summary taken from it, lead back to this conversation."""
        if not self._values:
            return
        prose = "".join(part.text for part in reply.parts if isinstance(part, Text))
        calls = [part for part in reply.parts if isinstance(part, ToolCall)]
        # A summary makes no calls, and the words that introduce a call are much the same in all conversations.
        passages = [*map(_call_fingerprint, calls)] or _passages(prose)
        arguments = [argument.text for call in calls for argument in string_arguments(call)]
        for text in (prose, *arguments):
            data = text.encode()
            for start, end, _ in self._own.find(data):
                excerpt = data[max(start - CONTEXT_CHARS, 0) : end + CONTEXT_CHARS].decode(errors="ignore").strip()
                if len(excerpt.encode()) >= end - start + MIN_CONTEXT_CHARS:
                    passages.append(excerpt)
        if not passages and any(self._own.find(prose.encode())):
            passages.append(f"{TEXT_BOUNDARY}{prose}{TEXT_BOUNDARY}")
        self._memory.remember(Link(passage.encode(), self._conversation) for passage in passages)

    def _entries_for(self, value: bytes, kind: Kind) -> list[KnownValue]:
        value = value.rstrip(b"\r\n")  # or a key from JSON would give the same key in a PEM file a new placeholder
        text = value.decode(errors="replace")
        if not _is_searchable(text):
            return []
        return [KnownValue(value, kind, self._conversation if _is_ordinary(text) else "")]

    def _entries_in_context(self, before: str, value: str, after: str, kind: Kind) -> list[KnownValue]:
        """Covers the places where a search for the value alone would not find it."""
        if _is_searchable(value):
            start, end = _WORD_START.search(before), _WORD_END.match(after)
            assert start and end
            before, after = start[0], end[0]
            if not (before or after) or not _is_whole_word_only(value.encode()):
                return []
        span = len(before.encode()), len((before + value).encode())
        return [
            KnownValue((before + value + after).encode(), kind, self._conversation, span if before or after else None)
        ]

    def _remember(self, values: list[KnownValue], other_entries: Iterable[Entry]) -> None:
        own = {value: None for value in values if value.conversation and value not in self._values}
        shared = [value for value in values if not value.conversation]
        if own:
            self._values |= own
            self._kinds = {value.text: value.kind for value in own} | self._kinds
            self._own = Index(self._values)
        if learnt := set(shared) - self._learnt:  # indexed here too, since the memory may have no room for them all
            self._learnt |= learnt
            self._shared.append(Index(learnt))
        links = [*self._links, *(Link(each.encode(), self._conversation) for each in self._fingerprints)]
        self._memory.remember([*other_entries, *shared, *self._values, *(links if self._values else ())])


def _is_searchable(value: str) -> bool:
    return len(value.encode()) >= MIN_SEARCHED_CHARS and value not in PROTOCOL_WORDS


def _is_ordinary(value: str) -> bool:
    """Whether the value could well occur in an unrelated conversation, with another meaning."""
    letters = value.replace("-", "").replace("_", "")
    is_word = letters.isalpha() and letters[1:] in (letters[1:].lower(), letters[1:].upper())
    is_short_word = is_word and (len(letters) <= MAX_ORDINARY_LETTERS or letters.lower() in LONG_ORDINARY_WORDS)
    return is_short_word or len(value) < MIN_DISTINCTIVE_CHARS


def _is_whole_word_only(value: bytes) -> bool:
    return len(value) < MIN_BYTES_INSIDE_WORDS or value.isalpha()


def _is_inside_word(text: bytes, start: int, end: int) -> bool:
    return text[max(start - 1, 0) : start].isalnum() or text[end : end + 1].isalnum()


def _placeholders_in_context(text: str) -> Iterator[tuple[str, str, str]]:
    """Yields each placeholder with the text before and after it on its line. Two contexts never overlap."""
    gaps = PLACEHOLDER.split(text)
    for number, placeholder in enumerate(PLACEHOLDER.findall(text)):
        before, after = gaps[number], gaps[number + 1]
        before = before[len(before) // 2 :] if number else before
        after = after[: len(after) // 2] if number + 2 < len(gaps) else after
        yield before[-CONTEXT_CHARS:].rpartition("\n")[2], placeholder, after[:CONTEXT_CHARS].partition("\n")[0]


def _passages(prose: str) -> list[str]:
    """Samples a reply's longest and last lines, since a client may keep only part of a summary."""
    lines = [line for line in map(str.strip, LINE_END_OR_TAG.split(prose)) if len(line) >= MIN_PASSAGE_CHARS]
    each = PASSAGES_PER_REPLY // 2
    chosen = dict.fromkeys([*sorted(lines, key=len)[-each:], *lines[-each:]])
    return [line[max((len(line) - MAX_PASSAGE_CHARS) // 2, 0) :][:MAX_PASSAGE_CHARS] for line in chosen]


def _fingerprints(context: RequestContext, messages: Sequence[Message]) -> list[str]:
    """Names the request, its session, and each call and exchange of its history."""
    fingerprints = [_digest("request", context.id)]
    if session := context.session.id:
        fingerprints.append(_digest("session", context.key_id, session))
    for question, answer in pairwise(messages):
        if (question.role, answer.role) == ("user", "assistant"):
            parts = [*question.parts, *answer.parts]
            fingerprints.append(_digest("exchange", *(part.text for part in parts if isinstance(part, Text))))
    calls = [part for message in messages for part in message.parts if isinstance(part, ToolCall)]
    return fingerprints + [_call_fingerprint(call) for call in calls]


def _call_fingerprint(call: ToolCall) -> str:
    return _digest("call", call.id, call.name, *sorted(argument.text for argument in string_arguments(call)))


def _digest(*texts: str) -> str:
    return hashlib.blake2b(TEXT_BOUNDARY.join(texts).encode(), digest_size=16).hexdigest()
