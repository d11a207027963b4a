"""A Messages request to the neutral conversation."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from minicpm_runtime.conversation import (
    JsonObject,
    Media,
    Message,
    NamedTool,
    OutputFormat,
    Part,
    Reasoning,
    Request,
    Sampling,
    Text,
    Tool,
    ToolCall,
    ToolResult,
)
from minicpm_runtime.errors import InvalidRequestError
from minicpm_runtime.gateway.protocols import signatures
from minicpm_runtime.gateway.protocols.codec import Decoded
from minicpm_runtime.gateway.protocols.content import ANTHROPIC_FILE, arrange, data_url, thinks_at
from minicpm_runtime.gateway.protocols.parsing import (
    FIELDS,
    Count,
    NonNegative,
    Positive,
    Probability,
    limit_nesting,
    parse,
    require,
    unread_fields,
)

BLOCK_FIELDS = {
    "text": ("text",),
    "image": ("source",),
    "document": ("source",),
    "video": ("source",),
    "thinking": ("thinking",),
    "redacted_thinking": ("data",),
    "tool_use": ("id", "name", "input"),
    "tool_result": ("tool_use_id",),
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


class Block(Struct):
    """Every kind in one, so that a kind we have never seen still decodes."""

    type: str
    text: str | None = None
    source: Source | str | None = None
    title: str | None = None
    thinking: str | None = None
    signature: str | None = None
    data: str | None = None
    id: str | None = None
    name: str | None = None
    input: JsonObject | None = None
    tool_use_id: str | None = None
    content: "str | list[Block] | JsonObject | None" = None
    is_error: bool | None = None

    def __post_init__(self) -> None:
        if self.text is None:
            require(self, BLOCK_FIELDS.get(self.type, ()))


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]


class WireTool(Struct):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: JsonObject | None = None
    strict: bool | None = None
    eager_input_streaming: bool | None = None

    def __post_init__(self) -> None:
        if self.name is None and self.type in (None, "custom"):
            require(self, ("name",))


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def __post_init__(self) -> None:
        require(self, ("name",) if self.type == "tool" else ())


class Thinking(Struct):
    type: str
    budget_tokens: Count | None = None


class Format(Struct):
    schema: JsonObject


class OutputConfig(Struct):
    effort: str | None = None
    format: Format | None = None


class Body(Struct):
    model: str
    messages: Annotated[list[Turn], Meta(min_length=1)]
    system: str | list[Block] | None = None
    max_tokens: Positive | None = None
    tools: list[WireTool] | None = None
    tool_choice: ToolChoice | None = None
    stop_sequences: list[str] | None = None
    stream: bool | None = None
    temperature: NonNegative | None = None
    top_k: Count | None = None
    top_p: Probability | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: Format | None = None  # the beta's name for output_config.format


BODY = msgspec.json.Decoder(Body)
KNOWN = frozenset(Body.__struct_fields__)
NO_CONFIG = OutputConfig()


def decode_request(data: bytes) -> Decoded:
    body, fields = parse(BODY, data), parse(FIELDS, data)
    dropped = unread_fields(fields, KNOWN)
    messages = [Message("system", [*_content(body.system, dropped)])] if body.system else []
    inputs: list[Any] = []
    for turn in body.messages:
        _add_turn(messages, turn, inputs, dropped)
    limit_nesting(inputs, "messages")
    config = body.output_config or NO_CONFIG
    request = Request(
        body.model,
        arrange(messages, "messages"),
        max_tokens=body.max_tokens,
        stop=body.stop_sequences or [],
        sampling=Sampling(temperature=body.temperature, top_k=body.top_k, top_p=body.top_p),
        # Callers who do not ask for thinking expect their text in the first block.
        thinking=body.thinking.type != "disabled" if body.thinking else bool(thinks_at(config.effort)),
        thinking_budget=body.thinking.budget_tokens if body.thinking else None,
        effort=config.effort,
        stream=bool(body.stream),
    )
    if output := config.format or body.output_format:
        limit_nesting([output.schema], "output_config.format")
        request.output_format = OutputFormat(output.schema)
    _set_tools(request, body, dropped)
    return Decoded(request, fields, dropped)


def _set_tools(request: Request, body: Body, dropped: list[str]) -> None:
    for tool in body.tools or ():
        if tool.name is not None and tool.type in (None, "custom"):
            description, eager = tool.description or "", bool(tool.eager_input_streaming)
            request.tools.append(Tool(tool.name, description, tool.input_schema, strict=tool.strict, eager=eager))
        else:
            dropped.append(f"tools.{tool.type}")
    limit_nesting([tool.parameters for tool in request.tools], "tools")
    if choice := body.tool_choice:
        request.parallel_tool_calls = not choice.disable_parallel_tool_use
        if choice.type == "tool":
            request.tool_choice = NamedTool(choice.name or "")
        else:
            request.tool_choice = "required" if choice.type == "any" else choice.type


def _add_turn(messages: list[Message], turn: Turn, inputs: list[Any], dropped: list[str]) -> None:
    if isinstance(turn.content, str):
        messages.append(Message(turn.role, [Text(turn.content)] if turn.content else []))
        return
    parts: list[Part] = []
    before = len(messages)
    for block in turn.content:
        kind = block.type
        if kind == "tool_result":
            if isinstance(block.content, dict):
                raise InvalidRequestError("messages: a tool_result's content must be text or a list", "messages")
            result = ToolResult(block.tool_use_id or "", _content(block.content, dropped), bool(block.is_error))
            messages.append(Message("tool", [result]))
        elif kind == "tool_use":
            inputs.append(block.input)
            parts.append(ToolCall(block.id or "", block.name or "", msgspec.json.encode(block.input).decode()))
        elif kind == "thinking":
            parts.append(Reasoning(block.thinking or "", signatures.from_wire(block.signature, signatures.ANTHROPIC)))
        elif kind == "redacted_thinking":
            parts.append(Reasoning("", signatures.from_wire(block.data, signatures.ANTHROPIC_REDACTED)))
        else:
            parts += _block(block, dropped)
    if parts or len(messages) == before:
        messages.append(Message(turn.role, parts))


def _content(content: str | list[Block] | None, dropped: list[str]) -> list[Text | Media]:
    if isinstance(content, str):
        return [Text(content)] if content else []
    return [part for block in content or () for part in _block(block, dropped)]


def _block(block: Block, dropped: list[str]) -> list[Text | Media]:
    if block.type == "text":
        return [Text(block.text or "")]
    if block.type == "search_result" and isinstance(block.content, list):
        return [Text(f"{block.title} ({block.source})"), *_content(block.content, dropped)]
    source = block.source
    if block.type not in ("image", "document", "video"):
        dropped.append(f"content.{block.type}")
        return []
    if not isinstance(source, Source):
        raise InvalidRequestError(f"messages: the source of a {block.type} block must be an object", "messages")
    if source.type == "base64":
        url = data_url(source.media_type or "", source.data or "")
    elif source.type in ("url", "file"):
        url = source.url or f"{ANTHROPIC_FILE}{source.file_id}"
    else:
        return [*_content(block.title, dropped), *_content(source.content or source.data, dropped)]
    kind: Any = block.type
    return [Media(kind, url, filename=block.title)]
