"""Encodes the neutral request as a Messages request."""

import base64
from collections.abc import Sequence

import msgspec
from msgspec import Raw
from msgspec.structs import asdict

from minicpm_runtime.core.conversation import (
    JsonObject,
    Media,
    Message,
    NamedTool,
    Part,
    Reasoning,
    Request,
    Text,
    Tool,
    ToolCall,
    ToolResult,
)
from minicpm_runtime.core.errors import InvalidRequestError
from minicpm_runtime.protocols import signatures
from minicpm_runtime.protocols.cache_points import TOOLS, Markers, markers_of, with_marker
from minicpm_runtime.protocols.codec import DecodedRequest
from minicpm_runtime.protocols.content import (
    ANTHROPIC_FILE,
    OPENAI_FILE,
    OPENAI_SUMMARIES,
    display_field,
    split_data_url,
    unsupported_media,
)
from minicpm_runtime.protocols.ids import legal_id
from minicpm_runtime.protocols.parsing import without_none
from minicpm_runtime.protocols.providers import Provider
from minicpm_runtime.protocols.schemas import closed_schema, schema_instruction
from minicpm_runtime.protocols.tools import (
    flat_arguments,
    flat_name,
    flat_parameters,
    is_json_object,
    legal_name,
    upstream_name,
)

DEFAULT_MAX_TOKENS = 64_000
MIN_THINKING_BUDGET = 1024
REFUSED_FIELDS = ("reasoning_effort", "context_management")
CACHE_POINT = {"type": "ephemeral"}
THINKING_BLOCKS = ("thinking", "redacted_thinking")
ISSUERS = (signatures.ANTHROPIC, signatures.ANTHROPIC_REDACTED)
RAW_MESSAGES = msgspec.json.Decoder(list[Raw])
THINKING_OFF = {"type": "disabled"}


def replay_request(decoded: DecodedRequest, dropped: list[str]) -> JsonObject:
    body: JsonObject = dict(decoded.fields)
    dropped += [name for name in REFUSED_FIELDS if body.pop(name, None) is not None]
    reasoning = [part for turn in decoded.request.messages for part in turn.parts if isinstance(part, Reasoning)]
    if not all(signatures.issued_by(part.signature, *ISSUERS) for part in reasoning):
        dropped.append("assistant.reasoning")
        turns = [_without_foreign_thinking(turn) for turn in msgspec.json.decode(body["messages"])]
        body["messages"] = Raw(msgspec.json.encode([turn for turn in turns if turn["content"]]))
    if "cache_control" not in body and not any(b'"cache_control"' in bytes(raw) for raw in decoded.fields.values()):
        earlier = RAW_MESSAGES.decode(body["messages"])
        last = [msgspec.json.decode(raw) for raw in earlier[-1:]]
        _mark_for_caching(last)
        body["messages"] = earlier[:-1] + last
    return body


def _without_foreign_thinking(turn: JsonObject) -> JsonObject:
    def is_foreign(block: JsonObject) -> bool:
        signature = signatures.from_wire(block.get("signature"), signatures.ANTHROPIC)
        return block["type"] == "thinking" and not signatures.issued_by(signature, *ISSUERS)

    if isinstance(turn["content"], list):
        turn["content"] = [block for block in turn["content"] if not is_foreign(block)]
    return turn


def _mark_for_caching(turns: list[JsonObject]) -> None:
    if not turns or not (content := turns[-1]["content"]):
        return
    blocks = turns[-1]["content"] = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if blocks[-1]["type"] not in THINKING_BLOCKS:
        blocks[-1]["cache_control"] = CACHE_POINT


def encode_request(request: Request, provider: Provider, dropped: list[str]) -> JsonObject:
    if request.top_logprobs is not None:
        message = "logprobs: this model is reached through Anthropic Messages, which gives none; leave it out"
        raise InvalidRequestError(message, "logprobs")
    markers = markers_of(request)
    deferred = _deferred_tools(request) if provider.defers_tools else set()
    blocks = [_marked_blocks(request, index, markers, deferred, dropped) for index in range(len(request.messages))]
    has_system = bool(request.messages) and request.messages[0].role == "system"
    system = blocks[0] if has_system else []
    turns = _turns(request.messages[has_system:], blocks[has_system:])
    output = request.output_format
    schema = _enforceable(output.schema, provider, dropped) if output and output.schema is not None else None
    if output and schema is None:
        system.append({"type": "text", "text": schema_instruction(output.schema)})
        dropped.append("json_object" if output.schema is None else "json_schema")
    thinking = _thinking(request, dropped)
    if request.reasoning_display and "display" not in (thinking or {}):
        dropped.append(display_field(request.reasoning_display))
    config = without_none(
        effort=request.effort if request.effort not in ("none", "minimal") else None,
        format=None if schema is None else {"type": "json_schema", "schema": schema},
    )
    body = without_none(
        model=request.model,
        system=system or None,
        messages=turns,
        max_tokens=request.max_tokens,
        stop_sequences=request.stop or None,
        stream=request.stream or None,
        thinking=thinking,
        output_config=config or None,
        **_sampling(request, thinking not in (None, THINKING_OFF), dropped),
    )
    if request.tools:
        body["tools"] = [
            with_marker(_tool(tool, provider, tool.name in deferred, dropped), markers.get((TOOLS, index)))
            for index, tool in enumerate(request.tools)
        ]
        body["tool_choice"] = _tool_choice(request)
    dropped += without_none(ignore_eos=request.ignore_eos or None)
    return body


def _thinking(request: Request, dropped: list[str]) -> JsonObject | None:
    budget = request.thinking_budget
    if request.thinking is False:
        return None if request.thinking_implied else THINKING_OFF
    if not (request.thinking or budget):
        return None
    room = (request.max_tokens or DEFAULT_MAX_TOKENS) - 1
    forced_call = request.tools and request.tool_choice not in ("auto", "none")
    if forced_call or (budget is not None and room < MIN_THINKING_BUDGET):
        dropped.append("thinking")
        return None
    display = "summarized" if request.reasoning_display in OPENAI_SUMMARIES else request.reasoning_display
    if budget is None:
        return without_none(type="adaptive", display=display)
    return without_none(type="enabled", budget_tokens=min(max(budget, MIN_THINKING_BUDGET), room), display=display)


def _sampling(request: Request, thinking: bool, dropped: list[str]) -> JsonObject:
    """Keeps what Anthropic takes: temperature up to 1, top_k and top_p, and none of them while thinking."""
    given = without_none(**asdict(request.sampling))
    if given.get("top_k", 1) < 1:  # local servers' way of saying no limit
        del given["top_k"]
    kept: JsonObject = (
        {} if thinking else {name: given[name] for name in ("temperature", "top_k", "top_p") if name in given}
    )
    if "temperature" in kept:
        kept["temperature"] = min(kept["temperature"], 1.0)
    dropped += [name for name in given if kept.get(name) != given[name]]
    return kept


def _enforceable(schema: JsonObject, provider: Provider, dropped: list[str]) -> JsonObject | None:
    return schema if provider.self_hosted else closed_schema(schema, dropped)


def _tool(tool: Tool, provider: Provider, deferred: bool, dropped: list[str]) -> JsonObject:
    schema, strict = {"type": "object", **flat_parameters(tool)}, tool.strict
    if strict and (closed := _enforceable(schema, provider, dropped)):
        schema = closed
    elif strict:
        strict = None
        dropped.append("strict")
    return without_none(
        name=upstream_name(tool),
        description=tool.description,
        input_schema=schema,
        strict=strict,
        defer_loading=deferred or None,
    )


def _tool_choice(request: Request) -> JsonObject:
    choice = request.tool_choice
    if choice == "none":
        return {"type": "none"}
    single = {} if request.parallel_tool_calls else {"disable_parallel_tool_use": True}
    if isinstance(choice, NamedTool):
        return {"type": "tool", "name": upstream_name(choice), **single}
    return {"type": "any" if choice == "required" else "auto", **single}


def _references(part: Part) -> list[str]:
    """Returns the tools that a result defines, if it holds nothing else."""
    if not isinstance(part, ToolResult):
        return []
    names = [each.defines for each in part.parts if isinstance(each, Text) and each.defines]
    return names if len(names) == len(part.parts) else []


def _deferred_tools(request: Request) -> set[str]:
    """Returns the names of the tools that can stay deferred. One that is defined anywhere else must be listed."""
    deferred = {tool.name for tool in request.tools if tool.deferred}
    for part in (part for message in request.messages for part in message.parts) if deferred else ():
        if not ((names := _references(part)) and deferred.issuperset(names)):
            texts = part.parts if isinstance(part, ToolResult) else [part]
            deferred -= {text.defines for text in texts if isinstance(text, Text)}
    return deferred if len(deferred) < len(request.tools) else set()  # Anthropic wants at least one that is listed


def _marked_blocks(
    request: Request, index: int, markers: Markers, deferred: set[str], dropped: list[str]
) -> list[JsonObject]:
    """Encodes one message. The marker of a part that is left out goes on the block before it."""
    blocks: list[JsonObject] = []
    for position, part in enumerate(request.messages[index].parts):
        blocks += _blocks([part], dropped)
        if (names := _references(part)) and deferred.issuperset(names):
            blocks[-1]["content"] = [{"type": "tool_reference", "tool_name": legal_name(name)} for name in names]
        if blocks and blocks[-1]["type"] not in THINKING_BLOCKS:
            blocks[-1] = with_marker(blocks[-1], markers.get((index, position)))
    return blocks


def _turns(messages: list[Message], encoded: list[list[JsonObject]]) -> list[JsonObject]:
    """Groups messages into alternating turns. Tool results and late system messages join a user turn, results first."""
    turns: list[JsonObject] = []
    results = 0
    for message, blocks in zip(messages, encoded, strict=True):
        if not blocks:
            continue
        role = "assistant" if message.role == "assistant" else "user"
        if not turns or turns[-1]["role"] != role:
            turns.append({"role": role, "content": []})
            results = 0
        if message.role == "tool":
            turns[-1]["content"][results:results] = blocks
            results += len(blocks)
        else:
            turns[-1]["content"] += blocks
    return turns


def _blocks(parts: Sequence[Part], dropped: list[str]) -> list[JsonObject]:
    blocks: list[JsonObject] = []
    for part in parts:
        if isinstance(part, Text):
            if part.text and not part.text.isspace():
                blocks.append({"type": "text", "text": part.text})
        elif isinstance(part, ToolCall):
            blocks.append(tool_use_block(part) | {"name": upstream_name(part)})
        elif isinstance(part, ToolResult):
            result = {"type": "tool_result", "tool_use_id": legal_id(part.call_id)}
            blocks.append(
                result | without_none(content=_blocks(part.parts, dropped) or None, is_error=part.is_error or None)
            )
        elif isinstance(part, Media):
            blocks.append(without_none(type=part.kind, source=_source(part), title=part.filename))
        elif signatures.issued_by(part.signature, *ISSUERS):
            blocks.append(thinking_block(part))
        else:
            dropped.append("assistant.reasoning")
    return blocks


def tool_use_block(call: ToolCall) -> JsonObject:
    arguments = flat_arguments(call) or "{}"
    # The input must be an object. Under this key, the client's check fails and the model learns why.
    given = Raw(arguments) if is_json_object(arguments) else {"INVALID_JSON": arguments}
    return {"type": "tool_use", "id": legal_id(call.id), "name": flat_name(call), "input": given}


def thinking_block(reasoning: Reasoning) -> JsonObject:
    if signatures.issued_by(reasoning.signature, signatures.ANTHROPIC_REDACTED):
        return {
            "type": "redacted_thinking",
            "data": signatures.to_wire(reasoning.signature, signatures.ANTHROPIC_REDACTED),
        }
    signature = signatures.to_wire(reasoning.signature, signatures.ANTHROPIC)
    return {"type": "thinking", "thinking": reasoning.text, "signature": signature}


def _source(media: Media) -> JsonObject:
    if media.kind not in ("image", "document") or media.url.startswith(OPENAI_FILE):
        raise unsupported_media(media, "Anthropic Messages")
    if media.url.startswith(ANTHROPIC_FILE):
        return {"type": "file", "file_id": media.url.removeprefix(ANTHROPIC_FILE)}
    if not media.url.startswith("data:"):
        return {"type": "url", "url": media.url}
    media_type, data = split_data_url(media.url)
    if not media_type.startswith("text/"):
        return {"type": "base64", "media_type": media_type, "data": data}
    try:
        return {"type": "text", "media_type": "text/plain", "data": base64.b64decode(data).decode()}
    except ValueError:
        raise InvalidRequestError("A text document must be UTF-8 in base64", "messages") from None
