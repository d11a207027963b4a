"""A Chat request to the neutral conversation."""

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
from minicpm_runtime.protocols.chat.body import (
    Address,
    Body,
    Call,
    ChatMessage,
    ContentPart,
    JsonSchema,
    ResponseFormat,
    TemplateArguments,
    Thinking,
    ToolChoice,
)
from minicpm_runtime.protocols.codec import Decoded
from minicpm_runtime.protocols.content import arrange, data_url, openai_media, thinks_at
from minicpm_runtime.protocols.parsing import FIELDS, T, limit_nesting, parse, unread_fields

BODY = msgspec.json.Decoder(Body)
KNOWN = frozenset(Body.__struct_fields__)
ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "assistant": "assistant",
    "user": "user",
    "function": "user",
}
UNSET_THINKING = Thinking()
UNSET_TEMPLATE = TemplateArguments()


def decode_request(data: bytes) -> Decoded:
    body, fields = parse(BODY, data), parse(FIELDS, data)
    if body.max_tokens == 0:
        raise InvalidRequestError("max_tokens: Expected `int` >= 1, or -1 for no limit", "max_tokens")
    dropped = unread_fields(fields, KNOWN)
    if body.n and body.n > 1:
        dropped.append("n")
    request = Request(
        body.model,
        arrange([_message(message, dropped) for message in body.messages], "messages"),
        parallel_tool_calls=body.parallel_tool_calls is not False,
        output_format=_output_format(body.response_format) if body.response_format else None,
        max_tokens=_limit(body.max_completion_tokens or body.max_tokens),
        stop=[body.stop] if isinstance(body.stop, str) else body.stop or [],
        sampling=msgspec.convert(body, Sampling, from_attributes=True),
        top_logprobs=body.top_logprobs or 0 if body.logprobs else None,
        ignore_eos=bool(body.ignore_eos),
        loop_guard=body.loop_guard is not False,
        stream=bool(body.stream),
    )
    _set_tools(request, body, dropped)
    _set_thinking(request, body)
    return Decoded(
        request, fields, dropped, stream_usage=bool(body.stream_options and body.stream_options.include_usage)
    )


def _limit(value: int | None) -> int | None:
    return None if value == -1 else value


def _set_thinking(request: Request, body: Body) -> None:
    given = body.thinking if body.thinking is not None else body.reasoning or UNSET_THINKING
    thinking = Thinking(enabled=given) if isinstance(given, bool) else given
    template = body.chat_template_kwargs or UNSET_TEMPLATE
    request.effort = body.reasoning_effort or thinking.effort
    by_type = None if thinking.type is None else thinking.type != "disabled"
    switches = (template.enable_thinking, body.enable_thinking, thinking.enabled, by_type, thinks_at(request.effort))
    budgets = (body.thinking_budget, body.thinking_budget_tokens, template.thinking_budget)
    request.thinking = _first_given(*switches)
    request.thinking_budget = _limit(_first_given(*budgets, thinking.budget_tokens, thinking.max_tokens))


def _first_given(*values: T | None) -> T | None:
    for value in values:
        if value is not None:
            return value
    return None


def _set_tools(request: Request, body: Body, dropped: list[str]) -> None:
    for tool in body.tools or ():
        if definition := tool.function or tool.custom:
            grammar = definition.format.grammar if definition.format else None
            description, freeform = definition.description or "", tool.function is None
            strict, eager = definition.strict, bool(definition.eager_input_streaming)
            request.tools.append(
                Tool(definition.name, description, definition.parameters, None, freeform, strict, grammar, eager)
            )
        else:
            dropped.append(f"tools.{tool.type}")
    if request.tools:
        limit_nesting([tool.parameters or tool.grammar for tool in request.tools], "tools")
    choice = body.tool_choice
    if not isinstance(choice, ToolChoice):
        request.tool_choice = choice or "auto"
    elif choice.allowed_tools:
        allowed = {named.name for tool in choice.allowed_tools.tools if (named := tool.function or tool.custom)}
        request.tools = [tool for tool in request.tools if tool.name in allowed]
        request.tool_choice = choice.allowed_tools.mode
    elif named := choice.function or choice.custom:
        request.tool_choice = NamedTool(named.name)
    else:
        dropped.append("tool_choice")


def _output_format(given: ResponseFormat) -> OutputFormat | None:
    if given.type == "text":
        return None
    spec = given.json_schema or JsonSchema(schema=given.schema)
    limit_nesting([spec.schema], "response_format")
    return OutputFormat(spec.schema, spec.name, spec.strict)


def _message(message: ChatMessage, dropped: list[str]) -> Message:
    content = _content(message.content or message.refusal, dropped)
    if message.role == "tool":
        return Message("tool", [ToolResult(message.tool_call_id or "", content)])
    if message.role == "function" or message.function_call:  # the form of calls that `tools` replaced
        dropped.append("messages.function_call")
    if message.name:
        dropped.append("messages.name")
    parts: list[Part] = [*content]
    if message.role == "assistant":
        reasoning = message.reasoning_content or message.reasoning
        if reasoning and isinstance(reasoning, str):
            parts.insert(0, Reasoning(reasoning))
        parts += [_call(call) for call in message.tool_calls or ()]
    return Message(ROLES[message.role], parts)


def _call(call: Call) -> ToolCall:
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
            address = Address(address) if isinstance(address, str) else address
            parts.append(Media("image" if part.image_url else "video", address.url, address.detail))
        elif part.input_audio:
            parts.append(Media("audio", data_url(f"audio/{part.input_audio.format}", part.input_audio.data)))
        elif file := part.file:
            url = file.file_data and data_url("application/pdf", file.file_data)
            parts.append(openai_media("document", url, file.file_id, None, file.filename))
        else:
            dropped.append(f"content.{part.type}")
    return parts
