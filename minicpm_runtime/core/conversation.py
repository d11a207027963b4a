"""The neutral request that every protocol decodes to and every target answers.

It never changes once built, and nor do its lists. To edit one, make a copy with `msgspec.structs.replace`.
"""

from collections.abc import Callable, Iterator
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

JsonObject = dict[str, Any]
Role = Literal["system", "user", "assistant", "tool"]
MediaKind = Literal["image", "document", "video", "audio"]
Phase = Literal["commentary", "final_answer"]  # OpenAI's label on what its models say, which they need back
CacheTtl = Literal["5m", "1h"]
# How much of its reasoning a model shows: Anthropic's `thinking.display`, or OpenAI's `reasoning.summary`.
ReasoningDisplay = Literal["summarized", "omitted", "updates", "titles", "auto", "concise", "detailed"]
FRAME_LIST = "data:video/jpeg;base64,"  # starts a video given as comma-separated frames, as vLLM takes it


class Text(Struct, frozen=True, tag=True, omit_defaults=True):
    text: str
    phase: Phase | None = None
    defines: str | None = None  # the name of the deferred tool whose definition this text is


class Reasoning(Struct, frozen=True, tag=True):
    text: str
    signature: str | None = None  # an upstream's signature, as "issuer:value"; only its issuer gets it back


class Media(Struct, frozen=True, tag=True):
    kind: MediaKind
    url: str  # a data: URL when the bytes came with the request
    detail: str | None = None
    filename: str | None = None


class ToolCall(Struct, frozen=True, tag=True):
    id: str
    name: str
    arguments: str  # JSON text, or the raw input of a freeform tool
    namespace: str | None = None
    freeform: bool = False


class ToolResult(Struct, frozen=True, tag=True):
    call_id: str
    parts: list[Text | Media]
    is_error: bool = False


Part = Text | Reasoning | Media | ToolCall | ToolResult


class Message(Struct, frozen=True):
    role: Role
    parts: list[Part]


class Tool(Struct, frozen=True):
    name: str
    description: str = ""
    parameters: JsonObject | None = None
    namespace: str | None = None
    freeform: bool = False
    strict: bool | None = None
    grammar: JsonObject | None = None  # a freeform tool's "syntax" and "definition"
    eager: bool = False  # the caller takes arguments as they are written, and copes with a call that is cut short
    deferred: bool = False  # a message defines it where it is needed, so the start of a local prompt need not change


class NamedTool(Struct, frozen=True):
    name: str
    namespace: str | None = None


class OutputFormat(Struct, frozen=True):
    """JSON output: any object, or one that fits the schema."""

    schema: JsonObject | None = None
    name: str = "output"
    strict: bool | None = None


class Sampling(Struct, frozen=True):
    """Sampling settings. None leaves one to the model's default."""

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


class CachePoint(Struct, frozen=True):
    """The end of a prefix that the caller asks a provider to cache.

    Markers move on every turn, so they are kept apart from the messages, which stay equal from turn to turn. The
    indexes are negative, since routes edit the start of a conversation. Only an opening system message is number 0.
    """

    message: int | None  # None for the list of tools
    part: int
    ttl: CacheTtl


class RawPrompt(Struct, frozen=True):
    """A prompt that our own worker continues with no chat template. Any other model is sent the request's messages."""

    prompt: str | list[int]
    suffix: str | None = None  # the reply goes between the prompt and this
    add_bos: bool = True  # if the model takes one
    echo: bool = False  # the caller is shown the prompt before the reply
    scored: bool = False  # the log-probabilities of the prompt's own tokens are reported

    @property
    def needs_worker(self) -> bool:
        return self.scored or not isinstance(self.prompt, str)


class Request(Struct, frozen=True):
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
    thinking_implied: bool = False  # `thinking` is only the protocol's default, so a provider keeps its own
    reasoning_display: ReasoningDisplay | None = None
    cache_points: list[CachePoint] = []
    cache_key: str | None = None  # sends requests with one prefix to the same one of a provider's caches
    raw: RawPrompt | None = None
    score_tokens: int = 0  # asks our own worker for the AnswerScores of this many tokens


def media_in(request: Request) -> Iterator[Media]:
    """Yields every attachment of a request, including those in tool results."""
    for message in request.messages:
        for part in message.parts:
            if type(part) is Media:
                yield part
            elif type(part) is ToolResult:
                yield from (inner for inner in part.parts if type(inner) is Media)


def with_media_replaced(request: Request, substitute: Callable[[Media], Text | Media]) -> Request:
    """Returns the request with each attachment, including those in tool results, passed through `substitute`."""

    def edited(part: Part) -> Part:
        if type(part) is ToolResult:
            return replace(part, parts=[substitute(each) if type(each) is Media else each for each in part.parts])
        return substitute(part) if type(part) is Media else part

    return replace(request, messages=[replace(each, parts=[*map(edited, each.parts)]) for each in request.messages])
