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
from minicpm_runtime.protocols import signatures
from minicpm_runtime.protocols.cache_points import TOOLS, Markers, markers_of, with_marker
from minicpm_runtime.protocols.chat.reasoning import encode_detail, encode_extra_content, encode_thinking_part
from minicpm_runtime.protocols.codec import DecodedRequest
from minicpm_runtime.protocols.content import (
    ANTHROPIC_FILE,
    OPENAI_FILE,
    display_field,
    joined_text,
    split_data_url,
    unsupported_media,
)
from minicpm_runtime.protocols.parsing import FIELDS, NULL, without_none
from minicpm_runtime.protocols.providers import Provider
from minicpm_runtime.protocols.tools import flat_arguments, flat_parameters, has_legal_names, upstream_name

LOCAL_SAMPLING = ("top_k", "min_p", "repetition_penalty")  # only local servers take these; OpenAI refuses them
NATIVE_ISSUERS = (signatures.GEMINI, signatures.OPENROUTER)


def can_replay(request: Request, provider: Provider) -> bool:
    """Signatures that we gave the caller in a form of our own have to be encoded afresh."""
    native = (signature.startswith(NATIVE_ISSUERS) for signature in signatures.in_request(request))
    return all(native) and has_legal_names(request, provider)


def replay_request(decoded: DecodedRequest, dropped: list[str]) -> JsonObject:
    body: JsonObject = dict(decoded.fields)
    if decoded.request.stream and not decoded.stream_usage:
        options = body.get("stream_options", NULL)
        body["stream_options"] = {**({} if options == NULL else FIELDS.decode(options)), "include_usage": True}
    return body


def encode_request(request: Request, provider: Provider, dropped: list[str]) -> JsonObject:
    markers = markers_of(request) if provider.cache_markers else {}
    body = without_none(
        model=request.model,
        messages=_messages(request.messages, provider, markers, dropped),
        prompt_cache_key=request.cache_key if provider.cache_keys else None,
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
        body["tools"] = [
            with_marker(_tool(tool), markers.get((TOOLS, index))) for index, tool in enumerate(request.tools)
        ]
        if isinstance(request.tool_choice, NamedTool):
            body["tool_choice"] = {"type": "function", "function": {"name": upstream_name(request.tool_choice)}}
        elif request.tool_choice != "auto":
            body["tool_choice"] = request.tool_choice
        if not request.parallel_tool_calls:
            body["parallel_tool_calls"] = False
    extras = without_none(ignore_eos=request.ignore_eos or None, thinking_budget_tokens=request.thinking_budget)
    if not request.loop_guard:
        extras["loop_guard"] = False
    if provider.self_hosted:
        body |= extras | without_none(repeat_penalty=request.sampling.repetition_penalty)
    else:
        dropped += [*extras, *(name for name in LOCAL_SAMPLING if body.pop(name, None) is not None)]
    dropped += ["prompt_cache_key"] if request.cache_key and not provider.cache_keys else []
    dropped += [display_field(request.reasoning_display)] if request.reasoning_display else []
    return _thinking_switch(request, provider, dropped) | body


def _thinking_switch(request: Request, provider: Provider, dropped: list[str]) -> JsonObject:
    """Returns the fields that turn thinking on or off. To a hosted model, an effort says it already."""
    if request.thinking is None or (not provider.self_hosted and (request.effort or request.thinking_implied)):
        return {}
    if request.thinking not in provider.thinking_switch and not provider.self_hosted:
        dropped.append("thinking")
    return provider.thinking_switch.get(request.thinking, {})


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
    function = {"name": upstream_name(tool), "description": tool.description, "parameters": flat_parameters(tool)}
    return {"type": "function", "function": function if tool.strict is None else {**function, "strict": tool.strict}}


def _messages(messages: list[Message], provider: Provider, markers: Markers, dropped: list[str]) -> list[JsonObject]:
    encoded: list[JsonObject] = []
    attachments: list[Text | Media] = []  # tool messages hold only text, so their media follow in a user message
    next_result: int | None = None  # results must follow their calls directly, ahead of any note sent meanwhile
    for index, message in enumerate(messages):
        marked = [markers.get((index, position)) for position in range(len(message.parts))]
        if attachments and message.role != "tool":
            encoded.append({"role": "user", "content": _content(attachments)})
            attachments = []
        if message.role == "assistant":
            marker = next(filter(None, marked), None)
            encoded.append(_marked_at_end(_assistant(message.parts, provider, dropped), marker))
            next_result = len(encoded) if "tool_calls" in encoded[-1] else None
        elif message.role == "tool":
            for part, marker in zip(message.parts, marked, strict=True):
                if isinstance(part, ToolResult):
                    encoded.insert(next_result or len(encoded), _marked_at_end(_result(part, attachments), marker))
                    next_result = next_result and next_result + 1
        elif provider.cache_markers:  # in parts even with no marker, so that the text stays the same as markers move
            parts = zip(message.parts, marked, strict=True)
            content = [with_marker(_part(part), marker) for part, marker in parts if isinstance(part, Text | Media)]
            encoded.append({"role": message.role, "content": content or ""})
        elif message.role == "system" and all(isinstance(part, Text) for part in message.parts):
            encoded.append({"role": "system", "content": joined_text(message.parts)})
        else:
            encoded.append({"role": message.role, "content": _content(message.parts)})
    if attachments:
        encoded.append({"role": "user", "content": _content(attachments)})
    return encoded


def _marked_at_end(message: JsonObject, marker: JsonObject | None) -> JsonObject:
    text = message["content"]
    if marker and text and isinstance(text, str):
        return message | {"content": [with_marker({"type": "text", "text": text}, marker)]}
    return message


def _result(result: ToolResult, attachments: list[Text | Media]) -> JsonObject:
    parts = result.parts
    text = joined_text(parts)
    if media := [part for part in parts if isinstance(part, Media)]:
        attachments += [Text(f"Attached to the result of {result.call_id}:"), *media]
        text = text or "The result is attached to the next user message."
    return {"role": "tool", "tool_call_id": result.call_id, "content": f"Error: {text}" if result.is_error else text}


def _assistant(parts: list[Part], provider: Provider, dropped: list[str]) -> JsonObject:
    calls: list[JsonObject] = []
    call_fields: JsonObject = {}
    details: list[JsonObject] = []
    thinking_parts, plain_reasoning = [], []  # reasoning as Mistral's content parts, and as plain text
    for part in parts:
        if isinstance(part, ToolCall):
            function = {"name": upstream_name(part), "arguments": flat_arguments(part)}
            calls.append({"id": part.id, "type": "function", "function": function, **call_fields})
            call_fields = {}
        elif isinstance(part, Media):
            dropped.append("assistant.media")
        elif not isinstance(part, Reasoning):
            continue
        elif signatures.issued_by(part.signature, signatures.OPENROUTER):
            details.append(encode_detail(part, len(details)))
        elif signatures.issued_by(part.signature, signatures.MISTRAL):
            thinking_parts.append(encode_thinking_part(part))
        else:
            call_fields = encode_extra_content(part.signature) or call_fields
            plain_reasoning += [part.text] if part.text or not call_fields else []
    text = joined_text(parts, "")
    content = [*thinking_parts, *([{"type": "text", "text": text}] if text else [])] if thinking_parts else text
    message: JsonObject = {"role": "assistant", "content": content or (None if calls else "")}
    message |= without_none(tool_calls=calls or None, reasoning_details=details or None)
    # Most hosted reasoning models want back the reasoning that led to a call, and no other.
    if any(plain_reasoning) and (calls or provider.self_hosted or "missing_reasoning" in provider.unsupported):
        message["reasoning_content"] = "".join(plain_reasoning)
    elif plain_reasoning:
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
