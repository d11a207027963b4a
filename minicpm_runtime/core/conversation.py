"""The neutral request that every protocol decodes to and every target answers."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

JsonObject = dict[str, Any]
Role = Literal["system", "user", "assistant", "tool"]
MediaKind = Literal["image", "document", "video", "audio"]
FRAME_LIST = "data:video/jpeg;base64,"  # starts a video that is images with commas between, as vLLM takes them


class Text(Struct, tag=True, gc=False):
    text: str


class Reasoning(Struct, tag=True):
    text: str
    signature: str | None = None  # an upstream's seal, as "issuer:value"; only its issuer gets it back


class Media(Struct, tag=True):
    kind: MediaKind
    url: str  # a data: URL when the bytes came with the request
    detail: str | None = None
    filename: str | None = None


class ToolCall(Struct, tag=True, gc=False):
    id: str
    name: str
    arguments: str  # JSON text, or the raw input of a freeform tool
    namespace: str | None = None
    freeform: bool = False


class ToolResult(Struct, tag=True, gc=False):
    call_id: str
    parts: list[Text | Media]
    is_error: bool = False


Part = Text | Reasoning | Media | ToolCall | ToolResult


class Message(Struct, gc=False):
    role: Role
    parts: list[Part]


class Tool(Struct):
    name: str
    description: str = ""
    parameters: JsonObject | None = None
    namespace: str | None = None
    freeform: bool = False
    strict: bool | None = None
    grammar: JsonObject | None = None  # a freeform tool's "syntax" and "definition"
    eager: bool = False  # the caller takes arguments as they are written, and copes with a call that is cut short
    deferred: bool = False  # a message defines it where it is needed, so the start of a local prompt need not change


class NamedTool(Struct):
    name: str
    namespace: str | None = None


class OutputFormat(Struct):
    """JSON output: any object, or one that fits the schema."""

    schema: JsonObject | None = None
    name: str = "output"
    strict: bool | None = None


class Sampling(Struct, frozen=True):
    """None leaves a setting to the model's defaults."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    logit_bias: dict[int, float] | None = None


GREEDY = Sampling(temperature=0)

# Where a local model keeps a request's KV cache. A "scratch" request, such as a rating, evicts no conversation.
CachePool = Literal["main", "scratch"]


class Request(Struct):
    model: str
    messages: list[Message]
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    output_format: OutputFormat | None = None
    max_tokens: int | None = None
    stop: list[str] = []
    sampling: Sampling = Sampling()
    top_logprobs: int | None = None  # 0 reports the chosen token alone
    thinking: bool | None = None  # None leaves it to the model
    thinking_budget: int | None = None
    ignore_eos: bool = False
    loop_guard: bool = True  # end a reply that repeats itself
    effort: str | None = None  # how hard to think, in the caller's word: "low", "high", ...
    stream: bool = False  # whether anyone reads the reply before it is whole
    cache_pool: CachePool = "main"


def media_in(request: Request) -> Iterator[Media]:
    for message in request.messages:
        for part in message.parts:
            if type(part) is Media:
                yield part
            elif type(part) is ToolResult:
                yield from (inner for inner in part.parts if type(inner) is Media)
