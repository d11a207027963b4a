"""Masks one request, checks the bytes that were made of it, and restores its reply."""

from collections import Counter
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import msgspec

from minicpm_runtime.conversation import Reasoning, Request, ToolCall
from minicpm_runtime.events import Event
from minicpm_runtime.gateway.caller import current_caller
from minicpm_runtime.gateway.redaction.credentials import between_gutters
from minicpm_runtime.gateway.redaction.findings import Finding, Kind, RedactionError
from minicpm_runtime.gateway.redaction.memory import PROCESS_MEMORY, SHORTEST_INSIDE_WORDS, Memory, Values
from minicpm_runtime.gateway.redaction.placeholders import placeholder_for, stored_key
from minicpm_runtime.gateway.redaction.restoring import restored_batches
from minicpm_runtime.gateway.redaction.scanner import Field, Scan, Scanner
from minicpm_runtime.gateway.redaction.settings import RedactionSettings
from minicpm_runtime.gateway.redaction.strings import RequestEditor, edit_json, edit_json_text
from minicpm_runtime.gateway.redaction.vault import Vault

UNREAD_BLOCKS = ("content.", "input.")


@dataclass(repr=False)
class Redacted:
    request: Request
    counts: dict[Kind, int]
    _original: Request
    _vault: Vault
    _inspector: "Inspector"

    def check(self, body: bytes, forwarded_headers: Mapping[str, str] | None = None) -> None:
        """Reads the very bytes that are about to leave, whatever made them, and raises if anything is left to mask."""
        with _failing_closed():
            self._inspector.inspect(body, forwarded_headers or {}, self.request)

    def restore(self, batches: AsyncGenerator[list[Event], None]) -> AsyncGenerator[list[Event], None]:
        return restored_batches(batches, self._vault, self._original)

    def restore_text(self, text: str) -> str:
        return self._vault.restore(text)


class Inspector:
    def __init__(self, scanner: Scanner, known: list[Values], clean: set[Field]) -> None:
        self._scanner = scanner
        self._known = known
        self._clean = clean  # already scanned, with these same values known

    def inspect(self, body: bytes, headers: Mapping[str, str], request: Request) -> None:
        fields = dict.fromkeys(headers.items())

        def note(name: str, text: str) -> str:
            fields[name, text] = None
            return text

        decoded = msgspec.json.decode(body, type=dict)
        decoded.pop("model", None)  # the operator's own name for the target
        decoded.pop("logit_bias", None)  # token ids
        edit_json(_with_arguments_read(decoded), note)
        seals = _seals(request)
        scan = Scan(
            [field for field in fields if field not in self._clean and field[1] not in seals], self._scanner.allowed
        )
        scan.look(self._scanner.wanted)
        scan.look(lambda _: self._known)
        if kinds := sorted({kind for _, kind in scan.found_values()}):
            raise RedactionError(f"After masking, the request still held a value ({', '.join(kinds)}); it was not sent")


class Redactor:
    def __init__(
        self,
        settings: RedactionSettings,
        memory: Memory | None = None,
        key: bytes | None = None,
        known: Iterable[str] = (),
    ) -> None:
        """`known` are secrets that need no detecting: the gateway's own keys."""
        self.memory = memory or PROCESS_MEMORY
        self._scanner = Scanner(settings)
        self._key = key or stored_key()
        self._own = Values({secret.encode(): "token" for secret in known if len(secret) >= SHORTEST_INSIDE_WORDS})

    def redact(self, request: Request) -> Redacted:
        """The result is always a new request, so the caller's raw body is never sent in its place."""
        _refuse_unread_blocks()
        with _failing_closed():
            return self._redact(request)

    def _redact(self, request: Request) -> Redacted:
        seen: dict[Field, None] = {}

        def note(name: str, text: str) -> str:
            seen[name, text] = None
            return text

        unchanged = RequestEditor(note, lambda name: note("", name)).request(request)
        fields = list(seen)
        scan = Scan(fields, self._scanner.allowed)
        scan.look(self._scanner.wanted)
        # An address gives itself away wherever it stands, and a list of them would crowd out the rest.
        known = [self._own, *self.memory.learn(found for found in scan.found_values() if found[1] != "email")]
        scan.look(lambda _: known)
        arguments = [part.arguments for message in request.messages for part in message.parts if type(part) is ToolCall]
        vault, counts = Vault([*(text for _, text in fields), *arguments]), Counter[Kind]()
        masked = {
            fields[index]: self._mask(scan.values[index], findings, vault, counts)
            for index, findings in scan.findings().items()
        }
        editor = RequestEditor(
            lambda name, text: masked.get((name, text), text),
            lambda name: vault.mask_name(name, masked.get(("", name), name)),
        )
        inspector = Inspector(self._scanner, known, seen.keys() - masked.keys())
        return Redacted(editor.request(request) if masked else unchanged, dict(counts), request, vault, inspector)

    def _mask(self, text: bytes, findings: list[Finding], vault: Vault, counts: Counter[Kind]) -> str:
        pieces, position = [], 0
        for start, end, kind in between_gutters(text, findings):
            value = text[start:end]
            # One placeholder for a value, however it was found this time.
            placeholder = vault.keep(
                value.decode(), placeholder_for(value, self.memory.kind_of(value) or kind, self._key)
            )
            pieces += [text[position:start].decode(), placeholder]
            position = end
            counts[kind] += 1
        return vault.join([*pieces, text[position:].decode()])


def _with_arguments_read(body: dict[str, object]) -> dict[str, object]:
    """The OpenAI protocols hold a call's JSON in a string, whose values are judged behind their keys."""
    for turns in (body.get("messages"), body.get("input")):
        for turn in turns if isinstance(turns, list) else ():
            for call in (turn, *(call["function"] for call in turn.get("tool_calls") or ())):
                if isinstance(text := call.get("arguments"), str):
                    call["arguments"] = _read_json(text)
    return body


def _read_json(text: str) -> object:
    try:
        value = msgspec.json.decode(text)
    except ValueError:
        return text
    return value if edit_json_text(text, lambda name, string: string) == text else [value, text]


def _seals(request: Request) -> set[str]:
    """Only the cloud that issued a seal can read it, and it must get it back as it was."""
    parts = (part for message in request.messages for part in message.parts)
    sealed = [part.signature.partition(":")[2] for part in parts if isinstance(part, Reasoning) and part.signature]
    return {*sealed, *(seal.partition(":")[2] for seal in sealed)}


def _refuse_unread_blocks() -> None:
    """An answer given without a part of the conversation would be a wrong one."""
    caller = current_caller.get()
    if caller and (caller.decoded.upstream_state or any(n.startswith(UNREAD_BLOCKS) for n in caller.decoded.dropped)):
        raise RedactionError("The request has a block of an unknown or sealed type, which cannot be scanned; remove it")


@contextmanager
def _failing_closed() -> Iterator[None]:
    try:
        yield
    except RedactionError:
        raise
    except Exception as error:  # its text may quote the request
        raise RedactionError(f"The request could not be scanned ({type(error).__name__}), so it was not sent") from None
