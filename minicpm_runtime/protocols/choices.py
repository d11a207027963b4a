"""What Chat and Completions replies share: an envelope around a list of choices."""

import time
from abc import abstractmethod

import msgspec

from minicpm_runtime.core.conversation import JsonObject
from minicpm_runtime.core.events import Choice, Event, Failed, Finished, FinishReason
from minicpm_runtime.protocols import sse
from minicpm_runtime.protocols.codec import DecodedRequest, ReplyWriter
from minicpm_runtime.protocols.ids import RelayedIds, random_id
from minicpm_runtime.protocols.openai_common import openai_error
from minicpm_runtime.protocols.reply import Reply, collect

REASONS: dict[FinishReason, str] = {
    "tool_calls": "tool_calls",
    "max_tokens": "length",
    "context": "length",
    "repetition": "length",
    "paused": "length",
    "refusal": "content_filter",
}


class ChoicesWriter(ReplyWriter):
    """Writes a reply whose events are those of its only choice, or else are each wrapped in a Choice."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, decoded: DecodedRequest, ids: RelayedIds) -> None:
        super().__init__(decoded, ids)
        self._id = f"{self.id_prefix}-{random_id()}"
        self._created = int(time.time())
        self._has_several = False

    @abstractmethod
    def _whole_choice(self, index: int, reply: Reply) -> JsonObject: ...

    @abstractmethod
    def _streamed_choices(self, index: int, event: Event) -> list[JsonObject]:
        """Returns the choice of each chunk that this event takes."""

    def whole(self, reply: Reply) -> bytes:
        replies = [collect(events) for _, events in sorted(reply.choices.items())] or [reply]
        choices = [self._whole_choice(index, each) for index, each in enumerate(replies)]
        return msgspec.json.encode(self._envelope(self.whole_object, choices) | _usage(reply.finished))

    def write(self, events: list[Event]) -> bytes:
        frames = []
        for event in events:
            if isinstance(event, Failed):
                frames.append(sse.data_frame(openai_error(event)))
            elif isinstance(event, Choice):
                self._has_several = True
                frames += [self._chunks(event.index, inner) for inner in event.events]
            elif not self._has_several:
                frames.append(self._chunks(0, event))
            if isinstance(event, Finished):
                if self.decoded.stream_usage:
                    frames.append(sse.data_frame(self._envelope(self.chunk_object, []) | _usage(event)))
                frames.append(sse.DONE)
        return b"".join(frames)

    def heartbeat(self) -> bytes:
        return b": keep-alive\n\n"

    def _chunks(self, index: int, event: Event) -> bytes:
        choices = self._streamed_choices(index, event)
        return b"".join([sse.data_frame(self._envelope(self.chunk_object, [choice])) for choice in choices])

    def _envelope(self, kind: str, choices: list[JsonObject]) -> JsonObject:
        return {"id": self._id, "object": kind, "created": self._created, "model": self.model, "choices": choices}


def finish_fields(end: Finished) -> JsonObject:
    """Returns OpenAI's finish reason, with the exact one under OpenRouter's name and the stop string under vLLM's."""
    ending = {"finish_reason": REASONS.get(end.reason, "stop"), "native_finish_reason": end.reason}
    return ending | {"stop_reason": end.stop_string} if end.stop_string else ending


def _usage(end: Finished) -> JsonObject:
    usage = {
        "prompt_tokens": end.usage.prompt_tokens,
        "completion_tokens": end.usage.completion_tokens,
        "total_tokens": end.usage.prompt_tokens + end.usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": end.usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": end.usage.reasoning_tokens},
    }
    return {"usage": usage, "runtime_timings": end.timings} if end.timings else {"usage": usage}
