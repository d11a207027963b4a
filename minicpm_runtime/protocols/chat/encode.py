"""Encodes the neutral request as a Chat request."""

from collections.abc import Sequence

from msgspec.structs import asdict

from minicpm_runtime.core.conversation import (
    JsonObject,
    Media,
    Message,
    NamedTool,
    OutputFormat,
    Part,
    Reasoning,
    Request,
    Text,
    Tool,
    ToolCall,
    ToolResult,
)
from minicpm_runtime.protocols.codec import DecodedRequest
from minicpm_runtime.protocols.content import (
    ANTHROPIC_FILE,
    OPENAI_FILE,
    joined_text,
    split_data_url,
    unsupported_media,
)
from minicpm_runtime.protocols.parsing import FIELDS, NULL, without_none
from minicpm_runtime.protocols.providers import Provider
from minicpm_runtime.protocols.tools import flat_arguments, flat_name, flat_parameters

LOCAL_SAMPLING = ("top_k", "min_p", "repetition_penalty")  # only local servers take these; OpenAI refuses them


def replay_request(decoded: DecodedRequest, dropped: list[str]) -> JsonObject:
    body: JsonObject = dict(decoded.fields)
    if decoded.request.stream and not decoded.stream_usage:
        options = body.get("stream_options", NULL)
        body["stream_options"] = {**({} if options == NULL else FIELDS.decode(options)), "include_usage": True}
    return body


def encode_request(request: Request, provider: Provider, dropped: list[str]) -> JsonObject:
    body = without_none(
        model=request.model,
        messages=_messages(request.messages, provider.self_hosted, dropped),
        max_completion_tokens=request.max_tokens,
        stop=request.stop or None,
        reasoning_effort=request.effort,
        response_format=request.output_format and _response_format(request.output_format),
        **asdict(request.sampling),
    )
    if request.stream:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    if request.top_logprobs is not None:
        body |= {"logprobs": True, "top_logprobs": request.top_logprobs}
    if request.tools:
        body["tools"] = [_tool(tool) for tool in request.tools]
        if isinstance(request.tool_choice, NamedTool):
            body["tool_choice"] = {"type": "function", "function": {"name": flat_name(request.tool_choice)}}
        elif request.tool_choice != "auto":
            body["tool_choice"] = request.tool_choice
        if not request.parallel_tool_calls:
            body["parallel_tool_calls"] = False
    extras = without_none(ignore_eos=request.ignore_eos or None, thinking_budget_tokens=request.thinking_budget)
    if not request.loop_guard:
        extras["loop_guard"] = False
    if not provider.self_hosted:
        dropped += ["thinking"] if request.thinking and not request.effort else []
        dropped += [*extras, *(name for name in LOCAL_SAMPLING if body.pop(name, None) is not None)]
        return body
    if request.thinking is not None:
        extras["chat_template_kwargs"] = {"enable_thinking": request.thinking}
    return body | extras | without_none(repeat_penalty=request.sampling.repetition_penalty)


def set_effort(body: JsonObject, effort: str) -> None:
    body["reasoning_effort"] = effort


def _response_format(output: OutputFormat) -> JsonObject:
    if output.schema is None:
        return {"type": "json_object"}
    return {
        "type": "json_schema",
        "json_schema": without_none(name=output.name, schema=output.schema, strict=output.strict),
    }


def _tool(tool: Tool) -> JsonObject:
    function = {"name": flat_name(tool), "description": tool.description, "parameters": flat_parameters(tool)}
    return {"type": "function", "function": function if tool.strict is None else {**function, "strict": tool.strict}}


def _messages(messages: list[Message], trusted: bool, dropped: list[str]) -> list[JsonObject]:
    encoded: list[JsonObject] = []
    attachments: list[Text | Media] = []  # tool messages hold only text, so their media follow in a user message
    next_result: int | None = None  # results must follow their calls directly, ahead of any note sent meanwhile
    for message in messages:
        if attachments and message.role != "tool":
            encoded.append({"role": "user", "content": _content(attachments)})
            attachments = []
        if message.role == "assistant":
            encoded.append(_assistant(message.parts, trusted, dropped))
            next_result = len(encoded) if "tool_calls" in encoded[-1] else None
        elif message.role == "tool":
            for part in message.parts:
                if isinstance(part, ToolResult):
                    encoded.insert(next_result or len(encoded), _result(part, attachments))
                    next_result = next_result and next_result + 1
        elif message.role == "system" and all(isinstance(part, Text) for part in message.parts):
            encoded.append({"role": "system", "content": joined_text(message.parts)})
        else:
            encoded.append({"role": message.role, "content": _content(message.parts)})
    if attachments:
        encoded.append({"role": "user", "content": _content(attachments)})
    return encoded


def _result(result: ToolResult, attachments: list[Text | Media]) -> JsonObject:
    parts = result.parts
    text = joined_text(parts)
    if media := [part for part in parts if isinstance(part, Media)]:
        attachments += [Text(f"Attached to the result of {result.call_id}:"), *media]
        text = text or "The result is attached to the next user message."
    return {"role": "tool", "tool_call_id": result.call_id, "content": f"Error: {text}" if result.is_error else text}


def _assistant(parts: list[Part], trusted: bool, dropped: list[str]) -> JsonObject:
    text, reasoning, calls = [], [], []
    for part in parts:
        if isinstance(part, Text):
            text.append(part.text)
        elif isinstance(part, ToolCall):
            function = {"name": flat_name(part), "arguments": flat_arguments(part)}
            calls.append({"id": part.id, "type": "function", "function": function})
        elif isinstance(part, Reasoning):
            reasoning.append(part.text)
        else:
            dropped.append("assistant.media")
    content = "".join(text)
    message: JsonObject = {"role": "assistant", "content": content or (None if calls else "")}
    if calls:
        message["tool_calls"] = calls
    # Hosted reasoning models want back the reasoning that led to a call, and no other.
    if any(reasoning) and (calls or trusted):
        message["reasoning_content"] = "".join(reasoning)
    elif reasoning:
        dropped.append("assistant.reasoning")
    return message


def _content(parts: Sequence[Part]) -> str | list[JsonObject]:
    if len(parts) == 1 and isinstance(parts[0], Text):
        return parts[0].text
    return [_part(part) for part in parts if isinstance(part, Text | Media)] or ""


def _part(part: Text | Media) -> JsonObject:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if part.kind in ("image", "video") and not part.url.startswith((OPENAI_FILE, ANTHROPIC_FILE)):
        return {"type": f"{part.kind}_url", f"{part.kind}_url": without_none(url=part.url, detail=part.detail)}
    if part.kind == "document" and part.url.startswith(OPENAI_FILE):
        return {"type": "file", "file": {"file_id": part.url.removeprefix(OPENAI_FILE)}}
    if not part.url.startswith("data:"):
        raise unsupported_media(part, "OpenAI Chat")
    if part.kind == "document":
        return {"type": "file", "file": {"file_data": part.url, "filename": part.filename or "document.pdf"}}
    media_type, base64 = split_data_url(part.url)
    return {"type": "input_audio", "input_audio": {"data": base64, "format": media_type.removeprefix("audio/")}}
