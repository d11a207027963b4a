"""Decodes a Messages request into the neutral request."""

from typing import Any

import msgspec

from minicpm_runtime.core.conversation import (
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
from minicpm_runtime.core.errors import InvalidRequestError
from minicpm_runtime.protocols import signatures
from minicpm_runtime.protocols.cache_points import MarkedParts
from minicpm_runtime.protocols.codec import DecodedRequest
from minicpm_runtime.protocols.content import (
    ANTHROPIC_FILE,
    data_url,
    merge_system_messages,
    read_display,
    thinking_for_effort,
)
from minicpm_runtime.protocols.messages.body import Block, Body, OutputConfig, Source, ToolChoice, WireMessage, WireTool
from minicpm_runtime.protocols.parsing import FIELDS, limit_nesting, parse
from minicpm_runtime.protocols.tools import ToolChoiceValue, check_tool_choice
from minicpm_runtime.protocols.unsupported import unread_fields

BODY = msgspec.json.Decoder(Body)
KNOWN = frozenset(Body.__struct_fields__) - {"thread"}
THINKING_OFF = ("disabled", "between_tools")


def decode_request(data: bytes) -> DecodedRequest:
    body, fields = parse(BODY, data), parse(FIELDS, data)
    dropped = unread_fields(fields, KNOWN)
    history = _History(body, dropped)
    config, choice = body.output_config or OutputConfig(), body.tool_choice or ToolChoice("auto")
    if output := config.format or body.output_format:
        limit_nesting([output.schema], "output_config.format")
    tools = list(history.tools.values())
    messages = merge_system_messages(history.messages, "messages")
    history.marked.mark(None, body.cache_control)
    request = Request(
        model=body.model,
        messages=messages,
        tools=tools,
        tool_choice=check_tool_choice(_tool_choice(choice), tools, dropped),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        output_format=OutputFormat(output.schema) if output else None,
        max_tokens=1 if body.max_tokens == 0 else body.max_tokens,  # only Anthropic accepts a limit of 0
        stop=body.stop_sequences or [],
        sampling=Sampling(temperature=body.temperature, top_k=body.top_k, top_p=body.top_p),
        # Callers who do not ask for thinking expect their text in the first block.
        thinking=body.thinking.type not in THINKING_OFF if body.thinking else bool(thinking_for_effort(config.effort)),
        thinking_budget=body.thinking.budget_tokens if body.thinking else None,
        thinking_implied=body.thinking is None,
        reasoning_display=read_display(body.thinking.display if body.thinking else None, "thinking.display", dropped),
        cache_points=history.marked.points(messages, tools),
        effort=config.effort,
        stream=bool(body.stream),
    )
    if body.max_tokens == 0 and _needs_output(request, choice):
        message = "max_tokens: 0 only warms the cache, so it allows no stream, thinking budget, format or forced call"
        raise InvalidRequestError(message, "max_tokens")
    state = "thread" if body.thread and body.thread.previous_message_id else None
    return DecodedRequest(request, fields, dropped, state, warms_cache=body.max_tokens == 0)


def _tool_choice(choice: ToolChoice) -> ToolChoiceValue:
    if choice.type == "tool":
        return NamedTool(choice.name or "")
    return "required" if choice.type == "any" else choice.type


def _needs_output(request: Request, choice: ToolChoice) -> bool:
    forced_call = choice.type in ("any", "tool")
    return bool(request.stream or request.thinking_budget or request.output_format or forced_call)


class _History:
    """Decodes the messages and the tools together, since a message can add or remove a tool."""

    def __init__(self, body: Body, dropped: list[str]) -> None:
        self.messages: list[Message] = []
        self.tools: dict[str, Tool] = {}
        self.marked = MarkedParts()
        self._dropped = dropped
        self._inputs: list[Any] = []
        self._not_yet_defined: dict[str, Tool] = {}
        self._removed: dict[str | None, Tool] = {}
        # The search that Anthropic itself runs is left out, so nothing would bring in a deferred tool.
        hosted_search = any(tool.type and tool.type.startswith("tool_search") for tool in body.tools or ())
        for tool in body.tools or ():
            self._add_tool(tool, deferred=bool(tool.defer_loading) and not hosted_search)
        limit_nesting([tool.parameters for tool in self.tools.values()], "tools")
        if body.system:
            self._add_message(WireMessage("system", body.system))
        for message in body.messages:
            self._add_message(message)
        limit_nesting(self._inputs, "messages")

    def _add_tool(self, given: WireTool, deferred: bool) -> None:
        if given.name is None or given.type not in (None, "custom"):
            self._dropped.append(f"tools.{given.type}")
            return
        if given.input_examples:
            self._dropped.append("tools.input_examples")
        tool = self.tools[given.name] = Tool(
            given.name,
            given.description or "",
            given.input_schema,
            strict=given.strict,
            eager=bool(given.eager_input_streaming),
            deferred=deferred,
        )
        self.marked.mark(tool, given.cache_control)
        if deferred:
            self._not_yet_defined[tool.name] = tool

    def _add_message(self, message: WireMessage) -> None:
        messages = self.messages
        if isinstance(message.content, str):
            messages.append(Message(message.role, [Text(message.content)] if message.content else []))
            return
        parts: list[Part] = []
        before = len(messages)
        for block in message.content:
            kind = block.type
            if kind == "tool_result":
                if isinstance(block.content, dict):
                    raise InvalidRequestError("messages: a tool_result's content must be text or a list", "messages")
                result = ToolResult(block.tool_use_id or "", self._content(block.content), bool(block.is_error))
                messages.append(Message("tool", [result]))
                inner = [each.cache_control for each in block.content] if isinstance(block.content, list) else []
                self.marked.mark(result, next(filter(None, (block.cache_control, *inner)), None))
                continue
            if kind == "tool_use":
                self._inputs.append(block.input)
                parts.append(ToolCall(block.id or "", block.name or "", msgspec.json.encode(block.input).decode()))
            elif kind == "thinking":
                signature = signatures.from_wire(block.signature, signatures.ANTHROPIC)
                parts.append(Reasoning(block.thinking or "", signature))
            elif kind == "redacted_thinking":
                parts.append(Reasoning("", signatures.from_wire(block.data, signatures.ANTHROPIC_REDACTED)))
            else:
                parts += self._block(block)
            self.marked.mark(parts[-1] if parts else None, block.cache_control)
        if parts or len(messages) == before:
            messages.append(Message(message.role, parts))

    def _content(self, content: str | list[Block] | None) -> list[Text | Media]:
        if isinstance(content, str):
            return [Text(content)] if content else []
        return [part for block in content or () for part in self._block(block)]

    def _block(self, block: Block) -> list[Text | Media]:
        if isinstance(block.citations, dict) and block.citations.get("enabled"):
            self._dropped.append("citations")
        match block.type:
            case "text":
                return [Text(block.text or "")]
            case "image" | "document" | "video":
                return [*self._content(block.context), *self._attachment(block)]
            case "search_result" if isinstance(block.content, list):
                return [Text(f"{block.title} ({block.source})"), *self._content(block.content)]
            case "compaction" if isinstance(block.content, str):
                return [Text(block.content)]
            case "tool_reference":
                return [self._definition(block.tool_name)]
            case "tool_addition" if block.tool and (given := block.tool.definition):
                limit_nesting([given.input_schema], "messages")
                self._add_tool(given, deferred=True)
                return [self._definition(given.name)]
            case "tool_addition" if block.tool:
                if tool := self._removed.pop(block.tool.name, None):
                    self.tools[tool.name] = tool
                return [self._definition(block.tool.name)]
            case "tool_removal" if block.tool:
                if tool := self.tools.pop(block.tool.name or "", None):
                    self._removed[tool.name] = tool
                return []
        self._dropped.append(f"content.{block.type}")
        return []

    def _definition(self, name: str | None) -> Text:
        """Returns a deferred tool's definition once, and then its name, so references cannot inflate a request."""
        tool = self._not_yet_defined.pop(name or "", None)
        whole = {"description": tool.description, "parameters": tool.parameters} if tool else {}
        return Text(msgspec.json.encode({"name": name, **whole}).decode(), defines=name)

    def _attachment(self, block: Block) -> list[Text | Media]:
        source = block.source
        if not isinstance(source, Source):
            raise InvalidRequestError(f"messages: the source of a {block.type} block must be an object", "messages")
        if source.type == "base64":
            url = data_url(source.media_type or "", source.data or "")
        elif source.type in ("url", "file"):
            url = source.url or f"{ANTHROPIC_FILE}{source.file_id}"
        else:
            return [*self._content(block.title), *self._content(source.content or source.data)]
        kind: Any = block.type
        return [Media(kind, url, filename=block.title)]
