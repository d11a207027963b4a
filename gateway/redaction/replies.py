"""Carries a reply to the caller: restores it, asks the model once more if it cannot be, and remembers what went out."""

from collections.abc import Callable
from contextlib import aclosing, suppress

from minicpm_runtime.core.conversation import Message, Part, Text, ToolCall, ToolResult
from minicpm_runtime.core.errors import InvalidOutputError, MiniCPMError
from minicpm_runtime.core.events import (
    Batches,
    Event,
    Failed,
    Finished,
    ReasoningDelta,
    ReasoningSignature,
    UpstreamReply,
)
from minicpm_runtime.gateway.context import RequestContext
from minicpm_runtime.gateway.redaction.findings import RedactionError
from minicpm_runtime.gateway.redaction.known_values import KnownValues
from minicpm_runtime.gateway.redaction.memory import ValueMemory
from minicpm_runtime.gateway.redaction.named_hosts import NamedHosts
from minicpm_runtime.gateway.redaction.placeholders import PLACEHOLDER
from minicpm_runtime.gateway.redaction.places import string_arguments
from minicpm_runtime.gateway.redaction.restoring import ReplyRestorer
from minicpm_runtime.gateway.redaction.vault import UndeliverableError, Vault
from minicpm_runtime.protocols.reply import CUT_SHORT, Reply, collect

SendAgain = Callable[[list[Message]], Batches]  # sends the request again, with these messages after its own

CORRECTION = (
    "The user's privacy gateway did not deliver your reply, and none of its calls ran. The reply {reason}. "
    "The placeholder at fault is {placeholder}. Placeholders become real values on the user's machine. {advice}"
)


class ReplyAttempts:
    """The cloud's reply to one masked request, over at most two tries."""

    def __init__(self, vault: Vault, known: KnownValues) -> None:
        self._vault = vault
        self._known = known
        self._received: list[Event] = []  # of the current try, still masked
        self._earlier_text = ""  # of the first try, which went out before its calls were rejected
        self._delivered: list[Event] = []

    async def batches(self, first_try: Batches, send_again: SendAgain | None) -> Batches:
        """Yields the restored events. A failure is a batch of its own."""
        try:
            try:
                async with aclosing(self._restore_attempt(first_try)) as batches:
                    async for batch in batches:
                        yield batch
            except UndeliverableError as error:
                if send_again is None:
                    raise
                second_try = send_again(_correction(collect(self._received), error))
                async with aclosing(self._restore_attempt(second_try, is_second=True)) as batches:
                    async for batch in batches:
                        yield batch
        except UndeliverableError as error:
            advice = "If the value is no secret, list it under [redaction] allow."
            yield [Failed.from_error(RedactionError(f"The model's reply was not delivered: it {error}. {advice}"))]
        except MiniCPMError as error:
            yield [Failed.from_error(error)]
        finally:
            with suppress(MiniCPMError):  # a reply that broke off may still come back as history
                self._remember()

    async def _restore_attempt(self, batches: Batches, is_second: bool = False) -> Batches:
        """Restores one try. Raises UndeliverableError once its prose is out, if its calls cannot follow."""
        self._earlier_text, self._received = collect(self._received).text, []
        restorer = ReplyRestorer(self._vault)
        end: Finished | Failed = CUT_SHORT
        async with aclosing(batches):
            async for batch in batches:
                self._received += batch
                if batch and isinstance(last := batch[-1], Finished | Failed):
                    batch, end = batch[:-1], last
                if is_second:  # its signature covers a correction that the caller's history will not hold
                    batch = [event for event in batch if not isinstance(event, ReasoningDelta | ReasoningSignature)]
                if ready := self._deliver(restorer.feed(batch)):
                    yield ready
        if ready := self._deliver(restorer.flush_prose()):
            yield ready
        ending = self._deliver(restorer.finish(end))
        self._remember()
        yield ending

    def _deliver(self, events: list[Event]) -> list[Event]:
        """Notes that these events go to the caller, and returns them."""
        if self._delivered:  # only a reply's first batch opens with the upstream's headers
            events = [event for event in events if not isinstance(event, UpstreamReply)]
        self._delivered += events
        return events

    def _remember(self) -> None:
        """Teaches the memory what was delivered, so that it is masked when it returns."""
        vault, received = self._vault, collect(self._received)
        if self._delivered:
            texts = [received.text, *(argument.text for call in received.calls for argument in string_arguments(call))]
            restored = {
                placeholder: (vault.values[placeholder].kind, forms) for placeholder, forms in vault.restored.items()
            }
            self._known.learn_restored([self._earlier_text, *texts], restored)
            delivered = collect(self._delivered)
            self._known.link_reply(Message("assistant", [*delivered.parts]))
            vault.named_hosts.note_reply(delivered)
            self._delivered = []


def _correction(reply: Reply, error: UndeliverableError) -> list[Message]:
    """Returns the rejected reply and the reason, as further turns of the conversation."""
    reason = Text(CORRECTION.format(reason=error, placeholder=error.placeholder, advice=error.advice))
    results: list[Part] = [ToolResult(call.id, [reason], is_error=True) for call in reply.calls]
    return [Message("assistant", [*reply.parts]), Message("tool", results) if results else Message("user", [reason])]


async def checked_local_reply(batches: Batches, context: RequestContext, memory: ValueMemory) -> Batches:
    """Passes a local model's reply on, unless one of its calls holds a placeholder.

    The reply is fingerprinted, so that its conversation's values stay masked if it becomes the client's summary.
    """
    events: list[Event] = []
    async with aclosing(batches):
        async for batch in batches:
            events += batch
            if batch and isinstance(batch[-1], Finished):
                reply = collect(events)
                KnownValues(memory, context).link_reply(Message("assistant", [*reply.parts]))
                NamedHosts(context, memory).note_reply(reply)
                if any(_holds_our_placeholder(call, memory) for call in reply.calls):
                    raise InvalidOutputError("The model's reply was withheld: it holds a placeholder for a value.")
            yield batch


def _holds_our_placeholder(call: ToolCall, memory: ValueMemory) -> bool:
    texts = [argument.text for argument in string_arguments(call) if argument.text != argument.format.edit_old_text]
    return any(memory.is_issued(placeholder) for text in texts for placeholder in PLACEHOLDER.findall(text))
