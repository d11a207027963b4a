"""Encodes the neutral request as a Responses request."""

from collections.abc import Sequence

import msgspec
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
from minicpm_runtime.protocols.codec import DecodedRequest
from minicpm_runtime.protocols.content import ANTHROPIC_FILE, OPENAI_FILE, joined_text, unsupported_media
from minicpm_runtime.protocols.ids import REPEAT_SUFFIX, legal_id, upstream_id
from minicpm_runtime.protocols.parsing import without_none
from minicpm_runtime.protocols.providers import Provider
from minicpm_runtime.protocols.responses.decode import LOGPROBS
from minicpm_runtime.protocols.responses.items import OUR_ID_MARK, call_item, summary
from minicpm_runtime.protocols.tools import NO_PARAMETERS, legal_name

MIN_OUTPUT_TOKENS = 16  # OpenAI refuses a lower limit
SUMMARIES: dict[str | None, str] = {"summarized": "auto", "auto": "auto", "concise": "concise", "detailed": "detailed"}


def replay_request(decoded: DecodedRequest, dropped: list[str]) -> JsonObject:
    """Returns the caller's own body without the item ids that we made up, which the upstream would look up."""
    body: JsonObject = dict(decoded.fields)
    raw = bytes(body.get("input", b""))
    if raw.startswith(b"[") and b"minicpm" in raw:
        items = [_for_upstream(item, dropped) for item in msgspec.json.decode(raw)]
        body["input"] = [item for item in items if item]
    return body


def _for_upstream(item: JsonObject, dropped: list[str]) -> JsonObject | None:
    item_id, encrypted = item.get("id") or "", item.get("encrypted_content") or ""
    if REPEAT_SUFFIX in item_id:
        return item | {"id": upstream_id(item_id)}
    if OUR_ID_MARK not in item_id and not encrypted.startswith(signatures.OUR_MARK):
        return item
    if item.get("role") == "assistant" and isinstance(item.get("content"), list):
        text = "".join([part.get("text") or "" for part in item["content"]])
        return without_none(role="assistant", content=text, phase=item.get("phase"))
    if item.get("type") != "reasoning":
        return {name: value for name, value in item.items() if name != "id"}
    text = "\n\n".join([part.get("text") or "" for part in item.get("summary") or ()])
    return _reasoning_item(Reasoning(text, signatures.from_wire(encrypted, signatures.OPENAI)), dropped)


def encode_request(request: Request, provider: Provider, dropped: list[str]) -> JsonObject:
    messages = request.messages
    has_instructions = bool(messages) and messages[0].role == "system" and _is_text(messages[0].parts)
    sampling = without_none(**asdict(request.sampling))
    reasoning = without_none(effort=request.effort, summary=SUMMARIES.get(request.reasoning_display))
    include = ["reasoning.encrypted_content"] if reasoning and request.thinking is not False else []
    body = without_none(
        model=request.model,
        instructions=joined_text(messages[0].parts) if has_instructions else None,
        input=_items(messages[has_instructions:], provider, dropped),
        max_output_tokens=request.max_tokens if provider.self_hosted else _hosted_limit(request.max_tokens, dropped),
        temperature=sampling.pop("temperature", None),
        top_p=sampling.pop("top_p", None),
        top_logprobs=request.top_logprobs,
        include=(include if request.top_logprobs is None else [*include, LOGPROBS]) or None,
        reasoning=reasoning or None,
        prompt_cache_key=request.cache_key,
        text=request.output_format and {"format": _format(request.output_format)},
        stream=request.stream or None,
        store=False,
    )
    if request.tools:
        body["tools"] = _tools(request.tools)
        body["tool_choice"] = _tool_choice(request)
        body["parallel_tool_calls"] = request.parallel_tool_calls
    dropped += sampling
    dropped += ["thinking.display"] if request.reasoning_display in ("updates", "titles") else []
    dropped += ["thinking"] if request.thinking and not request.effort else []
    dropped += without_none(thinking_budget=request.thinking_budget, ignore_eos=request.ignore_eos or None)
    return body


def set_effort(body: JsonObject, effort: str) -> None:
    given = msgspec.json.decode(msgspec.json.encode(body.get("reasoning")))  # a replayed body holds raw JSON
    body["reasoning"] = {**(given or {}), "effort": effort}


def _hosted_limit(max_tokens: int | None, dropped: list[str]) -> int | None:
    """Raises a limit to OpenAI's minimum, since clients probe a model or warm its cache by asking for one token."""
    if max_tokens is None or max_tokens >= MIN_OUTPUT_TOKENS:
        return max_tokens
    dropped.append("max_tokens")
    return MIN_OUTPUT_TOKENS


def _format(output: OutputFormat) -> JsonObject:
    if output.schema is None:
        return {"type": "json_object"}
    return without_none(type="json_schema", name=output.name, schema=output.schema, strict=output.strict)


def _tools(tools: list[Tool]) -> list[JsonObject]:
    encoded: list[JsonObject] = []
    namespaces: dict[str, list[JsonObject]] = {}
    for tool in tools:
        if tool.namespace is None:
            encoded.append(_tool(tool))
            continue
        if tool.namespace not in namespaces:
            members = namespaces[tool.namespace] = []
            encoded.append(
                {"type": "namespace", "name": tool.namespace, "description": tool.namespace, "tools": members}
            )
        namespaces[tool.namespace].append(_tool(tool))
    return encoded


def _tool(tool: Tool) -> JsonObject:
    named = {"name": legal_name(tool.name), "description": tool.description}
    if tool.freeform:
        return without_none(type="custom", **named, format=tool.grammar and {"type": "grammar", **tool.grammar})
    # Responses alone takes a missing `strict` for true, which would make optional parameters required.
    return {"type": "function", **named, "parameters": tool.parameters or NO_PARAMETERS, "strict": bool(tool.strict)}


def _tool_choice(request: Request) -> str | JsonObject:
    choice = request.tool_choice
    if not isinstance(choice, NamedTool):
        return choice
    freeform = any(tool.freeform and tool.name == choice.name for tool in request.tools)
    return without_none(
        type="custom" if freeform else "function", name=legal_name(choice.name), namespace=choice.namespace
    )


def _items(messages: list[Message], provider: Provider, dropped: list[str]) -> list[JsonObject]:
    items: list[JsonObject] = []
    freeform_calls: set[str] = set()
    for message in messages:
        if message.role in ("system", "user"):
            items.append({"type": "message", "role": message.role, "content": _content(message.parts)})
            continue
        # Only Responses callers can carry a phase, but the place of a text nearly always tells it.
        likely_phase = "commentary" if any(isinstance(part, ToolCall) for part in message.parts) else "final_answer"
        for part in message.parts:
            if isinstance(part, Text):
                phase = part.phase or (likely_phase if provider.phases else None)
                items.append(without_none(type="message", role="assistant", content=part.text, phase=phase))
            elif isinstance(part, ToolCall):
                items.append(call_item(part) | {"call_id": legal_id(part.id), "name": legal_name(part.name)})
                if part.freeform:
                    freeform_calls.add(part.id)
            elif isinstance(part, ToolResult):
                kind = "custom_tool_call_output" if part.call_id in freeform_calls else "function_call_output"
                items.append({"type": kind, "call_id": legal_id(part.call_id), "output": _output(part)})
            elif isinstance(part, Media):
                dropped.append("assistant.media")
            elif item := _reasoning_item(part, dropped):
                items.append(item)
    return items


def _reasoning_item(reasoning: Reasoning, dropped: list[str]) -> JsonObject | None:
    if not signatures.issued_by(reasoning.signature, signatures.OPENAI):
        dropped.append("assistant.reasoning")
        return None
    item_id, _, encrypted = signatures.to_wire(reasoning.signature, signatures.OPENAI).partition(":")
    return without_none(
        type="reasoning", id=item_id or None, summary=summary(reasoning.text), encrypted_content=encrypted
    )


def _is_text(parts: Sequence[Part]) -> bool:
    return all(isinstance(part, Text) for part in parts)


def _output(result: ToolResult) -> str | list[JsonObject]:
    prefix = "Error: " if result.is_error else ""
    if _is_text(result.parts):
        return prefix + joined_text(result.parts)
    return _content([Text(prefix), *result.parts] if prefix else result.parts)


def _content(parts: Sequence[Part]) -> list[JsonObject]:
    return [
        {"type": "input_text", "text": part.text} if isinstance(part, Text) else _media(part)
        for part in parts
        if isinstance(part, Text | Media)
    ]


def _media(media: Media) -> JsonObject:
    if media.kind == "video" or media.url.startswith(ANTHROPIC_FILE):
        raise unsupported_media(media, "OpenAI Responses")
    stored = {"file_id": media.url.removeprefix(OPENAI_FILE)} if media.url.startswith(OPENAI_FILE) else None
    if media.kind == "image":
        return {"type": "input_image", "detail": media.detail or "auto", **(stored or {"image_url": media.url})}
    if media.kind == "audio":
        return {"type": "input_audio", **(stored or {"audio_url": media.url})}
    if media.url.startswith("data:"):
        return {"type": "input_file", "file_data": media.url, "filename": media.filename or "document.pdf"}
    return {"type": "input_file", **(stored or {"file_url": media.url})}
