"""The types of a Responses request's body."""

from typing import Any, Literal

from msgspec import Struct

from minicpm_runtime.core.conversation import JsonObject
from minicpm_runtime.protocols.parsing import (
    CountOrUnlimited,
    Integer,
    NonNegative,
    Positive,
    Probability,
    TopLogprobs,
    require,
)
from minicpm_runtime.protocols.responses.items import Item, WireTool


class ToolChoice(Struct):
    type: str
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: "list[ToolChoice] | None" = None

    def __post_init__(self) -> None:
        require(self, ("name",) if self.type in ("function", "custom") else ())


class Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "output"
    schema: JsonObject | None = None
    strict: bool | None = None

    def __post_init__(self) -> None:
        require(self, ("schema",) if self.type == "json_schema" else ())


class TextSettings(Struct):
    format: Format | None = None
    verbosity: str | None = None


class ReasoningSettings(Struct):
    effort: str | None = None
    summary: str | None = None


class Conversation(Struct):
    id: str


class Body(Struct):
    model: str
    input: str | list[Item] = ""
    instructions: str | None = None
    tools: list[WireTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextSettings | None = None
    reasoning: ReasoningSettings | None = None
    max_output_tokens: Positive | None = None
    temperature: NonNegative | None = None
    top_p: Probability | None = None
    top_k: CountOrUnlimited | None = None
    min_p: Probability | None = None
    seed: Integer | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    top_logprobs: TopLogprobs | None = None
    include: list[str] | None = None
    stream: bool | None = None
    store: bool | None = None
    metadata: JsonObject | None = None
    truncation: Literal["auto", "disabled"] | None = None
    background: bool | None = None
    previous_response_id: str | None = None
    conversation: str | Conversation | None = None
    prompt: Any = None
    prompt_cache_key: str | None = None
