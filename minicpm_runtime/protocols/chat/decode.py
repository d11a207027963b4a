"""Decodes a Chat request into the neutral request."""

import msgspec

from minicpm_runtime.core.conversation import (
    Media,
    Message,
    NamedTool,
    OutputFormat,
    Part,
    Reasoning,
    Request,
    Role,
    Sampling,
    Text,
    Tool,
    ToolCall,
    ToolResult,
)
from minicpm_runtime.core.errors import InvalidRequestError
from minicpm_runtime.protocols.cache_points import MarkedParts
from minicpm_runtime.protocols.chat.body import (
    Body,
    ChatMessage,
    ContentPart,
    JsonSchema,
    MediaUrl,
    ResponseFormat,
    TemplateArguments,
    Thinking,
    ToolChoice,
    WireToolCall,
)
from minicpm_runtime.protocols.chat.reasoning import decode_thinking_part
from minicpm_runtime.protocols.codec import DecodedRequest
from minicpm_runtime.protocols.content import data_url, merge_system_messages, thinking_for_effort
from minicpm_runtime.protocols.openai_common import openai_media
from minicpm_runtime.protocols.parsing import FIELDS, T, limit_nesting, parse
from minicpm_runtime.protocols.tools import ToolChoiceValue, check_tool_choice
from minicpm_runtime.protocols.unsupported import unread_fields

BODY = msgspec.json.Decoder(Body)
KNOWN = frozenset(Body.__struct_fields__)
ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "assistant": "assistant",
    "user": "user",
    "function": "user",
}


def decode_request(data: bytes) -> DecodedRequest:
    body, fields = parse(BODY, data), parse(FIELDS, data)
    if body.max_tokens == 0:
        raise InvalidRequestError("max_tokens: Expected `int` >= 1, or -1 for no limit", "max_tokens")
    dropped = unread_fields(fields, KNOWN)
    marked = MarkedParts()
    tools, tool_choice = _tools(body, marked, dropped)
    messages = merge_system_messages([_message(message, marked, dropped) for message in body.messages], "messages")
    marked.mark(None, body.cache_control)
    thinking, thinking_budget, effort = _thinking(body)
    request = Request(
        model=body.model,
        messages=messages,
        tools=tools,
        tool_choice=check_tool_choice(tool_choice, tools, dropped),
        parallel_tool_calls=body.parallel_tool_calls is not False,
        output_format=_output_format(body),
        max_tokens=_limit(body.max_completion_tokens or body.max_tokens),
        stop=body.stop_strings,
        sampling=msgspec.convert(body, Sampling, from_attributes=True),
        top_logprobs=body.top_logprobs or (0 if body.logprobs else None),
        thinking=thinking,
        thinking_budget=thinking_budget,
        effort=effort,
        cache_points=marked.points(messages, tools),
        cache_key=body.prompt_cache_key,
        ignore_eos=bool(body.ignore_eos),
        loop_guard=body.loop_guard is not False,
        stream=bool(body.stream),
    )
    return DecodedRequest(request, fields, dropped, stream_usage=body.wants_usage, n=body.n or 1)


def _limit(value: int | None) -> int | None:
    return None if value == -1 else value


def _thinking(body: Body) -> tuple[bool | None, int | None, str | None]:
    """Returns whether to think, the budget and the effort, from the first of each one's spellings that is given."""
    given = body.thinking if body.thinking is not None else body.reasoning or Thinking()
    thinking = Thinking(enabled=given) if isinstance(given, bool) else given
    template = body.chat_template_kwargs or TemplateArguments()
    effort = body.reasoning_effort or thinking.effort
    by_type = None if thinking.type is None else thinking.type != "disabled"
    switches = (template.enable_thinking, body.enable_thinking, thinking.enabled, by_type, thinking_for_effort(effort))
    budgets = (body.thinking_budget, body.thinking_budget_tokens, template.thinking_budget)
    return _first_given(*switches), _limit(_first_given(*budgets, thinking.budget_tokens, thinking.max_tokens)), effort


def _first_given(*values: T | None) -> T | None:
    return next((value for value in values if value is not None), None)


def _tools(body: Body, marked: MarkedParts, dropped: list[str]) -> tuple[list[Tool], ToolChoiceValue | None]:
    """Returns the tools that the model may call, and the tool choice, which is None if it names a hosted tool."""
    tools = []
    for tool in body.tools or ():
        if definition := tool.function or tool.custom:
            tools.append(
                Tool(
                    definition.name,
                    definition.description or "",
                    definition.parameters,
                    freeform=tool.function is None,
                    strict=definition.strict,
                    grammar=definition.format.grammar if definition.format else None,
                    eager=bool(definition.eager_input_streaming),
                )
            )
            marked.mark(tools[-1], tool.cache_control)
        else:
            dropped.append(f"tools.{tool.type}")
    limit_nesting([tool.parameters or tool.grammar for tool in tools], "tools")
    choice = body.tool_choice
    if not isinstance(choice, ToolChoice):
        return tools, choice or "auto"
    if choice.allowed_tools:
        allowed = {named.name for tool in choice.allowed_tools.tools if (named := tool.function or tool.custom)}
        return [tool for tool in tools if tool.name in allowed], choice.allowed_tools.mode
    named = choice.function or choice.custom
    return tools, NamedTool(named.name) if named else None


def _output_format(body: Body) -> OutputFormat | None:
    given = body.response_format or ResponseFormat("text")
    spec = given.json_schema or JsonSchema(schema=given.schema)
    if body.json_schema is not None:
        if spec.schema is not None:
            raise InvalidRequestError("json_schema: response_format holds a schema too; give only one", "json_schema")
        spec = JsonSchema(schema=body.json_schema)
    elif given.type == "text":
        return None
    limit_nesting([spec.schema], "response_format")
    return OutputFormat(spec.schema, spec.name, spec.strict)


def _message(message: ChatMessage, marked: MarkedParts, dropped: list[str]) -> Message:
    given = message.content or message.refusal
    listed = given if isinstance(given, list) else []
    if message.role == "tool":
        result = ToolResult(message.tool_call_id or "", _content(given, dropped))
        marked.mark(result, next(filter(None, (message.cache_control, *(each.cache_control for each in listed))), None))
        return Message("tool", [result])
    if message.role == "function" or message.function_call:  # the form of calls that `tools` replaced
        dropped.append("messages.function_call")
    if message.audio:
        dropped.append("messages.audio")
    if message.name:
        dropped.append("messages.name")
    is_assistant = message.role == "assistant"
    parts: list[Part] = [*_reasoning(message)] if is_assistant else []
    parts += [] if listed else _content(given, dropped)
    for part in listed:
        if is_assistant and part.thinking is not None:
            parts.append(decode_thinking_part(part.thinking, part.signature))
        else:
            parts += _content([part], dropped)
        marked.mark(parts[-1] if parts else None, part.cache_control)
    for call in (message.tool_calls or ()) if is_assistant else ():
        if signature := call.extra_content and call.extra_content.signature():
            parts.append(Reasoning("", signature))
        parts.append(_call(call))
    marked.mark(parts[-1] if parts else None, message.cache_control)
    return Message(ROLES[message.role], parts)


def _reasoning(message: ChatMessage) -> list[Reasoning]:
    """Returns a message's reasoning once, though `reasoning_details` may repeat the plain field with signatures."""
    signed = [detail.neutral() for detail in message.reasoning_details or ()]
    plain = message.reasoning_content or message.reasoning
    if plain and isinstance(plain, str) and not any(each.text for each in signed):
        return [Reasoning(plain), *signed]
    return signed


def _call(call: WireToolCall) -> ToolCall:
    if call.custom:
        return ToolCall(call.id, call.custom.name, call.custom.input, freeform=True)
    assert call.function
    arguments = call.function.arguments
    if not isinstance(arguments, str):
        limit_nesting([arguments], "messages")
        arguments = msgspec.json.encode(arguments).decode()
    return ToolCall(call.id, call.function.name, arguments)


def _content(content: str | list[ContentPart] | None, dropped: list[str]) -> list[Text | Media]:
    if not content:
        return []
    if isinstance(content, str):
        return [Text(content)]
    parts: list[Text | Media] = []
    for part in content:
        if part.type in ("text", "refusal", "input_text", "output_text"):
            parts.append(Text(part.text or part.refusal or ""))
        elif address := part.image_url or part.video_url:
            address = MediaUrl(address) if isinstance(address, str) else address
            parts.append(Media("image" if part.image_url else "video", address.url, address.detail))
        elif part.input_audio:
            parts.append(Media("audio", data_url(f"audio/{part.input_audio.format}", part.input_audio.data)))
        elif file := part.file:
            url = None if file.file_id and not file.file_data else data_url("application/pdf", file.file_data or "")
            parts.append(openai_media("document", url, file.file_id, None, file.filename))
        else:
            dropped.append(f"content.{part.type}")
    return parts
