"""The neutral event stream. Every request ends with exactly one Finished or Failed."""

from typing import Literal

from msgspec import Struct

from minicpm_runtime.errors import MiniCPMError

FinishReason = Literal["stop", "stop_string", "tool_calls", "max_tokens", "context", "refusal", "cancelled"]


class Prefill(Struct, tag=True):
    done: int
    total: int


class TokenLogprob(Struct):
    token: bytes
    logprob: float
    top: list[tuple[bytes, float]] = []


class ReasoningDelta(Struct, tag=True):
    text: str


class TextDelta(Struct, tag=True):
    text: str
    logprobs: list[TokenLogprob] | None = None


class ToolCallStart(Struct, tag=True):
    id: str
    name: str
    namespace: str | None = None
    freeform: bool = False


class ToolCallDelta(Struct, tag=True):
    """More of the arguments of the call that started last."""

    arguments: str


class Usage(Struct):
    prompt_tokens: int = 0  # cached tokens included
    cached_tokens: int = 0
    completion_tokens: int = 0  # reasoning tokens included
    reasoning_tokens: int = 0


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

    @classmethod
    def from_error(cls, error: MiniCPMError) -> "Failed":
        return cls(error.status, error.code, str(error), getattr(error, "field", None))


Event = Prefill | ReasoningDelta | TextDelta | ToolCallStart | ToolCallDelta | Finished | Failed
