"""The types of a Messages request's body. A reply is made of the same blocks."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from minicpm_runtime.core.conversation import JsonObject
from minicpm_runtime.protocols.cache_points import CacheControl
from minicpm_runtime.protocols.parsing import Count, CountOrUnlimited, NonNegative, Probability, require

BLOCK_FIELDS = {
    "text": ("text",),
    "image": ("source",),
    "document": ("source",),
    "video": ("source",),
    "thinking": ("thinking",),
    "redacted_thinking": ("data",),
    "tool_use": ("id", "name", "input"),
    "tool_result": ("tool_use_id",),
    "tool_reference": ("tool_name",),
    "tool_addition": ("tool",),
    "tool_removal": ("tool",),
}
SOURCE_FIELDS = {"base64": ("media_type", "data"), "text": ("data",), "url": ("url",), "file": ("file_id",)}


class Source(Struct):
    type: str
    media_type: str | None = None
    data: str | None = None
    url: str | None = None
    file_id: str | None = None
    content: "str | list[Block] | None" = None

    def __post_init__(self) -> None:
        require(self, SOURCE_FIELDS.get(self.type, ("content",)))


class WireTool(Struct):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: JsonObject | None = None
    strict: bool | None = None
    eager_input_streaming: bool | None = None
    defer_loading: bool | None = None
    input_examples: list[JsonObject] | None = None
    cache_control: CacheControl | None = None

    def __post_init__(self) -> None:
        if self.name is None and self.type in (None, "custom"):
            require(self, ("name",))


class ToolChange(Struct):
    """The tool that a message adds or removes: one of the request's by name, or a new definition."""

    name: str | None = None
    definition: WireTool | None = None


class Block(Struct):
    """A content block of any type. One struct holds them all, so that an unknown type still decodes."""

    type: str
    text: str | None = None
    source: Source | str | None = None
    title: str | None = None
    context: str | None = None
    thinking: str | None = None
    signature: str | None = None
    data: str | None = None
    id: str | None = None
    name: str | None = None
    input: JsonObject | None = None
    tool_use_id: str | None = None
    content: "str | list[Block] | JsonObject | None" = None
    is_error: bool | None = None
    tool_name: str | None = None
    tool: ToolChange | None = None
    citations: Any = None
    cache_control: CacheControl | None = None

    def __post_init__(self) -> None:
        require(self, BLOCK_FIELDS.get(self.type, ()))


class WireMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def __post_init__(self) -> None:
        require(self, ("name",) if self.type == "tool" else ())


class Thinking(Struct):
    type: str
    budget_tokens: Count | None = None
    display: str | None = None


class Format(Struct):
    schema: JsonObject


class OutputConfig(Struct):
    effort: str | None = None
    format: Format | None = None


class Thread(Struct):
    previous_message_id: str | None = None


class Body(Struct):
    model: str
    messages: Annotated[list[WireMessage], Meta(min_length=1)]
    system: str | list[Block] | None = None
    max_tokens: Count | None = None
    tools: list[WireTool] | None = None
    tool_choice: ToolChoice | None = None
    stop_sequences: list[str] | None = None
    stream: bool | None = None
    temperature: NonNegative | None = None
    top_k: CountOrUnlimited | None = None
    top_p: Probability | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: Format | None = None  # the beta's name for output_config.format
    thread: Thread | None = None
    cache_control: CacheControl | None = None
