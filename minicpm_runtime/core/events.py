"""The neutral event stream. Every request ends with exactly one Finished or Failed."""

from collections.abc import AsyncGenerator
from typing import Literal

from msgspec import Struct
from msgspec.structs import astuple

from minicpm_runtime.core.conversation import Phase
from minicpm_runtime.core.errors import MiniCPMError, RequestFailedError

FinishReason = Literal[
    "stop", "stop_string", "tool_calls", "max_tokens", "context", "repetition", "refusal", "cancelled", "paused"
]


class Prefill(Struct, tag=True):
    """How many of the prompt's tokens a local model has processed."""

    done: int
    total: int
    cached: int = 0  # of those done, from the prefix cache


class TokenLogprob(Struct):
    token: bytes
    logprob: float
    top: list[tuple[bytes, float]] = []


class PromptLogprobs(Struct, tag=True):
    """The tokens of a scored prompt, before its reply. The first may have nothing before it, and then has NaN."""

    logprobs: list[TokenLogprob]


class ReasoningDelta(Struct, tag=True):
    text: str


class ReasoningSignature(Struct, tag=True):
    """An upstream's signature over the reasoning before it, which it also ends."""

    signature: str


class TextDelta(Struct, tag=True):
    text: str
    logprobs: list[TokenLogprob] | None = None
    phase: Phase | None = None  # None continues the phase of the text before


class ToolCallStart(Struct, tag=True):
    id: str
    name: str
    namespace: str | None = None
    freeform: bool = False


class ToolCallDelta(Struct, tag=True):
    """More of the arguments of the call that started last."""

    arguments: str


class AnswerScores(Struct, tag=True):
    """How likely a local model found the start of its own answer. Only a request with `score_tokens` gets one."""

    logprobs: list[float]  # of the sampled tokens, tool calls included, but not of those that a grammar forced
    reasoning_logprob: float  # the mean over the reasoning before them, or 0 if there was none
    complete: bool  # whether the model ended its reply within these tokens


class Usage(Struct):
    prompt_tokens: int = 0  # cached tokens included
    cached_tokens: int = 0
    completion_tokens: int = 0  # reasoning tokens included
    reasoning_tokens: int = 0
    cache_creation_tokens: int = 0  # among the prompt tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(sum, zip(astuple(self), astuple(other), strict=True)))


class Timings(Struct):
    queue_ms: float
    ttft_ms: float
    decode_ms: float
    tokens_per_second: float


class Finished(Struct, tag=True):
    reason: FinishReason
    usage: Usage
    stop_string: str | None = None
    timings: Timings | None = None


class Failed(Struct, tag=True):
    status: int
    code: str
    message: str
    field: str | None = None
    retry_after: float | None = None  # seconds

    @classmethod
    def from_error(cls, error: MiniCPMError) -> "Failed":
        return cls(error.status, error.code, str(error), getattr(error, "field", None))

    @classmethod
    def of_upstream(cls, message: str) -> "Failed":
        return cls(502, "upstream_error", message)

    def to_error(self) -> RequestFailedError:
        return RequestFailedError(self.status, self.code, self.message, self.field)


class UpstreamReply(Struct, tag=True):
    """What an HTTP upstream's reply has besides its content. It is the first event of the first batch."""

    headers: dict[str, str]  # the response headers that the caller may see
    dropped: list[str]  # what the translation to this upstream could not carry
    verbatim: bool  # whether the caller's body was sent as it came, so that each batch holds a Verbatim


class Verbatim(Struct, tag=True):
    """The bytes that the other events of its batch were read from, for a caller who speaks the same protocol."""

    data: bytes


class Choice(Struct, tag=True):
    """The next events of one of several replies to a request."""

    index: int
    events: "list[Event]"


Delta = ReasoningDelta | ReasoningSignature | TextDelta | ToolCallStart | ToolCallDelta
Event = Prefill | PromptLogprobs | AnswerScores | UpstreamReply | Verbatim | Delta | Choice | Finished | Failed
Batches = AsyncGenerator[list[Event], None]  # a reply as it streams
