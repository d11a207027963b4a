"""The types of a Chat request's body, with the fields that clients of local servers add."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from minicpm_runtime.core.conversation import JsonObject
from minicpm_runtime.protocols.cache_points import CacheControl
from minicpm_runtime.protocols.chat.reasoning import ExtraContent, ReasoningDetail, ThinkingText
from minicpm_runtime.protocols.parsing import (
    Count,
    CountOrUnlimited,
    Integer,
    NonNegative,
    Positive,
    Probability,
    TopLogprobs,
    require,
)

MAX_CHOICES = 128


class MediaUrl(Struct):
    url: str
    detail: str | None = None


class File(Struct):
    file_data: str | None = None
    file_id: str | None = None
    filename: str | None = None

    def __post_init__(self) -> None:
        require(self, () if self.file_id else ("file_data",))


class Audio(Struct):
    data: str
    format: str


class ContentPart(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: MediaUrl | str | None = None
    video_url: MediaUrl | str | None = None
    input_audio: Audio | None = None
    file: File | None = None
    thinking: list[ThinkingText] | str | None = None
    signature: str | None = None
    cache_control: CacheControl | None = None

    def __post_init__(self) -> None:
        if self.type in self.__struct_fields__:
            require(self, (self.type,))


class CalledFunction(Struct):
    name: str
    arguments: str | JsonObject = ""
    input: str = ""


class WireToolCall(Struct):
    id: str
    function: CalledFunction | None = None
    custom: CalledFunction | None = None
    extra_content: ExtraContent | None = None

    def __post_init__(self) -> None:
        require(self, () if self.custom else ("function",))


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    reasoning_details: list[ReasoningDetail] | None = None
    cache_control: CacheControl | None = None
    tool_calls: list[WireToolCall] | None = None
    tool_call_id: str | None = None
    function_call: Any = None
    audio: Any = None

    def __post_init__(self) -> None:
        if self.role not in ("assistant", "function"):
            require(self, ("tool_call_id",) if self.role == "tool" else ("content",))


class InputFormat(Struct):
    grammar: JsonObject | None = None


class ToolDefinition(Struct):
    name: str
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None
    format: InputFormat | None = None
    eager_input_streaming: bool | None = None


class ChatTool(Struct):
    type: str = "function"
    function: ToolDefinition | None = None
    custom: ToolDefinition | None = None
    cache_control: CacheControl | None = None

    def __post_init__(self) -> None:
        if self.type in ("function", "custom"):
            require(self, (self.type,))


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[ChatTool]


class ToolChoice(ChatTool):
    allowed_tools: AllowedTools | None = None


class JsonSchema(Struct):
    name: str = "output"
    schema: JsonObject | None = None
    strict: bool | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema: JsonObject | None = None  # llama.cpp's spelling

    def __post_init__(self) -> None:
        require(self, ("json_schema",) if self.type == "json_schema" and self.schema is None else ())


class StreamOptions(Struct):
    include_usage: bool | None = None


class TemplateArguments(Struct):
    enable_thinking: bool | None = None
    thinking_budget: CountOrUnlimited | None = None


class Thinking(Struct):
    """The shape of Anthropic's `thinking` and OpenRouter's `reasoning`, which clients also send to Chat servers."""

    type: str | None = None
    enabled: bool | None = None
    effort: str | None = None
    budget_tokens: Count | None = None
    max_tokens: Count | None = None


class GenerationSettings(Struct, kw_only=True):
    """The fields that Chat shares with Completions."""

    model: str
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None = None
    max_tokens: CountOrUnlimited | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    temperature: NonNegative | None = None
    top_k: CountOrUnlimited | None = None
    top_p: Probability | None = None
    min_p: Probability | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None
    repeat_penalty: Annotated[float, Meta(gt=0)] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: Integer | None = None
    logit_bias: dict[Count, float] | None = None
    ignore_eos: bool | None = None
    loop_guard: bool | None = None

    def __post_init__(self) -> None:
        self.repetition_penalty = self.repetition_penalty or self.repeat_penalty
        self.logit_bias = self.logit_bias or None

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def wants_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)


class Body(GenerationSettings, kw_only=True):
    messages: list[ChatMessage]
    tools: list[ChatTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat | None = None
    json_schema: JsonObject | None = None  # llama.cpp's short form of response_format
    max_completion_tokens: Positive | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    reasoning_effort: str | None = None
    reasoning: Thinking | None = None
    thinking: Thinking | bool | None = None
    enable_thinking: bool | None = None
    thinking_budget: CountOrUnlimited | None = None
    thinking_budget_tokens: CountOrUnlimited | None = None
    chat_template_kwargs: TemplateArguments | None = None
    cache_control: CacheControl | None = None
    prompt_cache_key: str | None = None
