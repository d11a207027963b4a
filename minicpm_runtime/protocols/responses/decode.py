"""Decodes a Responses request into the neutral request."""

import msgspec

from minicpm_runtime.core.conversation import (
    Media,
    Message,
    NamedTool,
    OutputFormat,
    Part,
    Request,
    Sampling,
    Text,
    Tool,
    ToolResult,
)
from minicpm_runtime.core.errors import InvalidRequestError
from minicpm_runtime.protocols.codec import DecodedRequest
from minicpm_runtime.protocols.content import data_url, merge_system_messages, read_display, thinking_for_effort
from minicpm_runtime.protocols.openai_common import openai_media
from minicpm_runtime.protocols.parsing import FIELDS, limit_nesting, parse
from minicpm_runtime.protocols.responses.body import Body, Conversation, TextSettings, ToolChoice
from minicpm_runtime.protocols.responses.items import Content, Item, WireTool
from minicpm_runtime.protocols.tools import ToolChoiceValue, check_tool_choice
from minicpm_runtime.protocols.unsupported import unread_fields

LOGPROBS = "message.output_text.logprobs"
HONOURED_INCLUDES = (LOGPROBS, "reasoning.encrypted_content")
MODEL_ITEMS = {"message", "reasoning", "function_call", "custom_tool_call"}
TOOL_OUTPUTS = {"function_call_output", "custom_tool_call_output"}
BODY = msgspec.json.Decoder(Body)
KNOWN = frozenset(Body.__struct_fields__)


def decode_request(data: bytes) -> DecodedRequest:
    """Decodes the body alone. `previous_id` and `upstream_state` point to any history that is kept elsewhere."""
    body, fields = parse(BODY, data), parse(FIELDS, data)
    if body.background:
        raise InvalidRequestError("background: responses cannot run in the background; stream instead", "background")
    dropped = unread_fields(fields, KNOWN)
    dropped += [f"include.{name}" for name in body.include or () if name not in HONOURED_INCLUDES]
    items = body.input if isinstance(body.input, list) else _as_items(body.input)
    messages = [Message("system", [Text(body.instructions)])] if body.instructions else []
    declared = list(body.tools or ())
    conversation = body.conversation.id if isinstance(body.conversation, Conversation) else body.conversation
    state = "conversation" if conversation else "prompt" if body.prompt else None
    if _add_items(messages, declared, items, dropped):
        state = "input"
    effort = body.reasoning.effort if body.reasoning else None
    tools, tool_choice = _tools(declared, body, dropped)
    if messages or not (state or body.previous_response_id):
        messages = merge_system_messages(messages, "input")
    request = Request(
        model=body.model,
        messages=messages,
        tools=tools,
        tool_choice=check_tool_choice(tool_choice, tools, dropped),
        parallel_tool_calls=body.parallel_tool_calls is not False,
        output_format=_output_format(body.text, dropped) if body.text else None,
        max_tokens=body.max_output_tokens,
        sampling=msgspec.convert(body, Sampling, from_attributes=True),
        top_logprobs=body.top_logprobs or (0 if LOGPROBS in (body.include or ()) else None),
        thinking=thinking_for_effort(effort),
        effort=effort,
        reasoning_display=read_display(
            body.reasoning.summary if body.reasoning else None, "reasoning.summary", dropped
        ),
        cache_key=body.prompt_cache_key,
        stream=bool(body.stream),
    )
    return DecodedRequest(
        request,
        fields,
        dropped,
        state,
        store=body.store is not False,
        previous_id=body.previous_response_id,
        conversation=conversation,
        truncates=body.truncation == "auto",
    )


def _as_items(text: str) -> list[Item]:
    return [Item(role="user", content=text)] if text else []


def _output_format(text: TextSettings, dropped: list[str]) -> OutputFormat | None:
    if text.verbosity:
        dropped.append("text.verbosity")
    if text.format is None or text.format.type == "text":
        return None
    limit_nesting([text.format.schema], "text.format")
    return OutputFormat(text.format.schema, text.format.name, text.format.strict)


def _tools(declared: list[WireTool], body: Body, dropped: list[str]) -> tuple[list[Tool], ToolChoiceValue | None]:
    """Returns the tools that the model may call, and the tool choice, which is None if it names a hosted tool."""
    by_name: dict[tuple[str | None, str], Tool] = {}  # a tool may be declared again by a later item
    for entry in declared:
        namespace, members = (entry.name, entry.tools or []) if entry.type == "namespace" else (None, [entry])
        for tool in members:
            if tool.name is None or tool.type not in ("function", "custom"):
                dropped.append(f"tools.{tool.type}")
                continue
            grammar = msgspec.structs.asdict(tool.format) if tool.format and tool.format.definition else None
            by_name[namespace, tool.name] = Tool(
                tool.name,
                tool.description or "",
                tool.parameters,
                namespace,
                freeform=tool.type == "custom",
                strict=tool.strict,
                grammar=grammar,
                eager=bool(tool.eager_input_streaming),
            )
    tools = list(by_name.values())
    limit_nesting([tool.parameters for tool in tools], "tools")
    choice = body.tool_choice
    if not isinstance(choice, ToolChoice):
        return tools, choice or "auto"
    if choice.type == "allowed_tools":
        allowed = {tool.name for tool in choice.tools or ()} - {None}
        return [tool for tool in tools if tool.name in allowed or tool.namespace in allowed], choice.mode
    return tools, NamedTool(choice.name or "", choice.namespace) if choice.type in ("function", "custom") else None


def _add_items(messages: list[Message], tools: list[WireTool], items: list[Item], dropped: list[str]) -> bool:
    """Appends the items to `messages` and `tools`, and says whether any refers to history that is kept elsewhere."""
    refers_back = False
    turn: list[Part] | None = None  # one turn of the model is several items in a row
    for item in items:
        kind = item.type
        if kind in TOOL_OUTPUTS and not isinstance(item.output, dict):
            output = _content(item.output, dropped)
            if item.call_id is None:
                messages.append(Message("user", [Text(f"Output of {item.name}:"), *output]))
            else:
                messages.append(Message("tool", [ToolResult(item.call_id, output)]))
            turn = None
        elif kind == "message" and item.role != "assistant":
            messages.append(Message("user" if item.role == "user" else "system", [*_content(item.content, dropped)]))
            turn = None
        elif kind in MODEL_ITEMS:
            if turn is None:
                messages.append(Message("assistant", turn := []))
            if kind == "message":
                said = _content(item.content, dropped)
                turn += [Text(part.text, item.known_phase()) if isinstance(part, Text) else part for part in said]
            else:
                turn.append(item.reasoning() if kind == "reasoning" else item.call())
        elif kind in ("additional_tools", "tool_search_output") and isinstance(item.tools, list):
            tools += item.tools
        elif kind in ("compaction", "compaction_trigger", "item_reference"):
            refers_back = True
        elif kind == "configuration_update" and not (item.tools or item.text):
            dropped.append("input.configuration_update.reasoning")
        else:
            dropped.append(f"input.{kind}")
    return refers_back


def _content(content: str | list[Content] | None, dropped: list[str]) -> list[Text | Media]:
    if isinstance(content, str):
        return [Text(content)] if content else []
    parts: list[Text | Media] = []
    for part in content or ():
        if part.type in ("input_text", "output_text", "text", "refusal"):
            parts.append(Text(part.text or part.refusal or ""))
        elif part.type == "input_image":
            detail = None if part.detail == "auto" else part.detail
            parts.append(openai_media("image", part.image_url, part.file_id, detail))
        elif part.type == "input_file":
            is_inline = part.file_data or not (part.file_url or part.file_id)
            url = data_url("application/pdf", part.file_data or "") if is_inline else part.file_url
            parts.append(openai_media("document", url, part.file_id, None, part.filename))
        elif part.type == "input_audio":
            parts.append(openai_media("audio", part.audio_url, part.file_id))
        elif part.video_url or part.type == "input_video_reference":
            parts.append(openai_media("video", part.video_url, part.file_id))
        else:
            dropped.append(f"content.{part.type}")
    return parts
