"""Masks a request, checks the bytes that were made of it, and restores its reply.

Start reading here. A request goes through `Redactor.ask_model` (model_scanner.py) and `Redactor.redact` (masking.py),
its bytes through `Redacted.check` (outgoing.py), and its reply through `Redacted.restore` (replies.py, restoring.py and
vault.py).
"""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import takewhile

from msgspec.structs import replace

from minicpm_runtime.core.conversation import Message, Request, Text, ToolCall
from minicpm_runtime.core.errors import UnavailableError
from minicpm_runtime.core.events import Batches
from minicpm_runtime.gateway.context import RequestContext
from minicpm_runtime.gateway.database import StorageError
from minicpm_runtime.gateway.redaction.findings import RedactionError
from minicpm_runtime.gateway.redaction.infill import with_infill_joined, with_infill_split
from minicpm_runtime.gateway.redaction.known_values import KnownValues
from minicpm_runtime.gateway.redaction.masking import Masker
from minicpm_runtime.gateway.redaction.memory import ValueMemory
from minicpm_runtime.gateway.redaction.model_input import fields_for_model
from minicpm_runtime.gateway.redaction.model_scanner import ModelFindings, ModelScanner
from minicpm_runtime.gateway.redaction.named_hosts import NamedHosts
from minicpm_runtime.gateway.redaction.numbers import allowing_placeholders, integers_among
from minicpm_runtime.gateway.redaction.outgoing import unscanned_fields
from minicpm_runtime.gateway.redaction.placeholders import COPY_INSTRUCTION, Placeholders, stored_key
from minicpm_runtime.gateway.redaction.replies import ReplyAttempts, checked_local_reply
from minicpm_runtime.gateway.redaction.restoring import restore_text
from minicpm_runtime.gateway.redaction.scanner import Scanner
from minicpm_runtime.gateway.redaction.settings import NO_MODEL, RedactionSettings
from minicpm_runtime.gateway.redaction.strings import Field, fields_of
from minicpm_runtime.gateway.redaction.vault import Vault
from minicpm_runtime.gateway.target import SpanDetector

UNREAD_BLOCKS = ("content.", "input.")  # how the codecs name a part of a message that they had to drop
MAX_TEXT_BYTES = 8 << 20  # about two million tokens
# An agent's instructions call it by name. Masking that would confuse its model, and some providers check for it.
AGENT_NAMES = {"ChatGPT", "Claude", "Claude Code", "Codex", "Gemini", "MiniCPM", "OpenCode", "opencode"}

Send = Callable[[Request], Batches]  # sends a masked request to the cloud


class Redactor:
    """Holds what all requests share: the detectors, the placeholders' key and the memory of values."""

    def __init__(
        self,
        settings: RedactionSettings,
        memory: ValueMemory,
        key: bytes | None = None,
        own_keys: Iterable[str] = (),
        detector: SpanDetector | None = None,
    ) -> None:
        """`own_keys`, the gateway's, are masked without being detected. `key` is the placeholders'."""
        self.memory = memory
        self.scanner = Scanner(settings)
        self._model = None if settings.model == NO_MODEL else ModelScanner(detector, settings.kinds)
        self._placeholders = Placeholders(key or stored_key())
        self._own_keys = tuple(own_keys)

    def with_instruction(self, request: Request) -> Request:
        """Tells the cloud model to copy placeholders, if names are masked. Its own instructions stay first."""
        if self._model is None:
            return request
        system = list(takewhile(lambda message: message.role == "system", request.messages))
        rest = request.messages[len(system) :]
        last = Message("system", [*(system.pop().parts if system else ()), Text(COPY_INSTRUCTION)])
        return replace(request, messages=[*system, last, *rest])

    async def ask_model(self, request: Request) -> ModelFindings:
        """Returns what the privacy model finds, for `redact`. Raises UnavailableError if the model cannot run."""
        if self._model is None:
            return {}
        with _failing_closed():
            closed = with_infill_joined(request)
            fields = await asyncio.to_thread(lambda: fields_for_model(closed, _fields_within_limit(closed)))
            return await self._model.find(fields, spared=_tool_names(request) | AGENT_NAMES)

    def redact(
        self, request: Request, context: RequestContext | None = None, model_findings: ModelFindings | None = None
    ) -> "Redacted":
        """Masks a request. Raises RedactionError or StorageError if it must not be sent."""
        context = context or RequestContext()
        _refuse_unread_blocks(context)
        with _failing_closed():
            closed = with_infill_joined(request)
            fields = _fields_within_limit(closed)
            texts = [text for _, text in fields]
            known = KnownValues(self.memory, context, request.messages, texts, (*self._own_keys, *context.own_keys))
            vault = Vault(request, fields, self.memory, NamedHosts(context, self.memory, request.messages))
            masker = Masker(self.scanner, self._placeholders, known, vault)
            masked = masker.mask(closed, fields, model_findings or {})
            if closed is not request:  # a value that ends at the gap may be found only with the gap open
                opened = with_infill_split(masked, masker, vault)
                masked = masker.mask(opened, fields_of(opened), {})
            if request.cache_key:  # often a user's or a project's name, and a provider only compares it
                masked = replace(masked, cache_key=(digest := self._placeholders.digest(request.cache_key.encode())))
                masker.clean.add(digest)
            return Redacted(masked, masker, vault, known)

    def check_local_reply(self, batches: Batches, context: RequestContext) -> Batches:
        """Remembers a local model's reply as it passes, and withholds it if one of its calls holds a placeholder."""
        return checked_local_reply(batches, context, self.memory)


class Redacted:
    """A masked request, with all that is needed to check its bytes and to restore its reply."""

    def __init__(self, masked: Request, masker: Masker, vault: Vault, known: KnownValues) -> None:
        has_integers = integers_among(value.text for value in vault.values.values())
        self.request = allowing_placeholders(masked) if has_integers else masked
        self.counts = masker.counts
        self._masker = masker
        self._vault = vault
        self._known = known

    def texts(self) -> list[str]:
        """Returns the masked text of each part of the messages, in order."""
        return [part.text for message in self.request.messages for part in message.parts if isinstance(part, Text)]

    def check(self, body: bytes, forwarded_headers: Mapping[str, str] | None = None) -> None:
        """Scans the very bytes that are about to leave, whatever made them, and raises if anything is left to mask."""
        with _failing_closed():
            unscanned = unscanned_fields(body, self._masker.clean).union((forwarded_headers or {}).items())
            kinds = sorted(self._masker.kinds_in(sorted(unscanned)))
        if kinds:
            raise RedactionError(f"After masking, the request still held a value ({', '.join(kinds)}); it was not sent")

    def restore(self, batches: Batches, send: Send | None = None) -> Batches:
        """Restores the reply. Where that cannot be done, the model is told why through `send`, and tries once more."""
        return ReplyAttempts(self._vault, self._known).batches(batches, send and partial(self._send_again, send))

    def restore_text(self, text: str) -> str:
        return restore_text(self._vault, text)

    def _send_again(self, send: Send, correction: list[Message]) -> Batches:
        addition = Request(self.request.model, correction)
        with _failing_closed():  # the model's own words may look like values, which `check` would refuse
            masked = self._masker.mask(addition, fields_of(addition), {})
        return send(replace(self.request, messages=[*self.request.messages, *masked.messages]))


def _fields_within_limit(request: Request) -> list[Field]:
    fields = fields_of(request)
    if sum(len(text.encode()) for _, text in fields) > MAX_TEXT_BYTES:
        raise RedactionError(f"The request has over {MAX_TEXT_BYTES >> 20} MiB of text to scan; send less")
    return fields


def _tool_names(request: Request) -> set[str]:
    """Returns the names of tools, which the model readily takes for people's."""
    calls = [part for message in request.messages for part in message.parts if isinstance(part, ToolCall)]
    return {tool.name for tool in request.tools} | {call.name for call in calls}


def _refuse_unread_blocks(context: RequestContext) -> None:
    """Refuses a request that was not decoded whole, since an answer to only a part of it would be wrong."""
    decoded = context.decoded
    if decoded and (decoded.upstream_state or any(name.startswith(UNREAD_BLOCKS) for name in decoded.dropped)):
        raise RedactionError("The request has an unknown or encrypted block, which cannot be scanned; remove it")


@contextmanager
def _failing_closed() -> Iterator[None]:
    """Turns any fault into a refusal that does not quote the request."""
    try:
        yield
    except (RedactionError, StorageError, UnavailableError):
        raise
    except Exception as error:
        raise RedactionError(f"The request could not be scanned ({type(error).__name__}), so it was not sent") from None
