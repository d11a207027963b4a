"""Edits a Chat request's body for providers that take only a part of the protocol."""

import base64
import hashlib
import re
from collections.abc import Iterator

from minicpm_runtime.core.conversation import JsonObject, NamedTool, Request, ToolCall
from minicpm_runtime.protocols import signatures, workarounds
from minicpm_runtime.protocols.chat.reasoning import encode_extra_content
from minicpm_runtime.protocols.schemas import schema_instruction
from minicpm_runtime.protocols.tools import upstream_name
from minicpm_runtime.protocols.workarounds import Workaround, add_instruction, forces_call, omit, read_field, turns_of

SKIP_VALIDATION = "skip_thought_signature_validator"  # what Google documents for a call that another model made
SHORT_ID_CHARS = 9
RESULTS_READ = "I have read the results."


def _assistant_turns(body: JsonObject) -> Iterator[JsonObject]:
    return (turn for turn in turns_of(body) if turn["role"] == "assistant")


def _ask_for_schema(body: JsonObject, request: Request, dropped: list[str]) -> None:
    if request.output_format and request.output_format.schema is not None:
        body["response_format"] = {"type": "json_object"}
        add_instruction(body, schema_instruction(request.output_format.schema))
        dropped.append("json_schema")


def _require_only_tool(body: JsonObject, request: Request, dropped: list[str]) -> None:
    if isinstance(request.tool_choice, NamedTool) and "tool_choice" in body:
        names = (request.tool_choice.name, upstream_name(request.tool_choice))
        body["tools"] = [
            tool for tool in read_field(body, "tools") if (tool.get("function") or {}).get("name") in names
        ]
        body["tool_choice"] = "required"


def _stop_thinking_for_call(body: JsonObject, request: Request, dropped: list[str]) -> None:
    if forces_call(request):
        body["thinking"] = {"type": "disabled"}
        omit(body, "reasoning_effort")
        dropped += ["thinking"] if request.thinking else []


def _mark_prefill(body: JsonObject, request: Request, dropped: list[str]) -> None:
    """Says that a final assistant message is to be continued. Unmarked, it gets a fresh reply after it."""
    marks = {"continue_final_message": True, "add_generation_prompt": False}
    if workarounds.ends_in_prefill(request) and not marks.keys() & body.keys():
        last = turns_of(body)[-1]
        if last["role"] == "assistant" and last.get("content") and not last.get("tool_calls"):
            body |= marks


def _sign_calls(body: JsonObject, request: Request, dropped: list[str]) -> None:
    for turn in _assistant_turns(body):
        for call in (turn.get("tool_calls") or ())[:1]:
            if not call.get("extra_content"):
                call |= encode_extra_content(signatures.GEMINI + SKIP_VALIDATION)


def _add_empty_reasoning(body: JsonObject, request: Request, dropped: list[str]) -> None:
    for turn in _assistant_turns(body):
        turn["reasoning_content"] = turn.get("reasoning_content") or ""


def _omit_thinking_parts(body: JsonObject, request: Request, dropped: list[str]) -> None:
    if any(signatures.issued_by(signature, signatures.MISTRAL) for signature in signatures.in_request(request)):
        for turn in _assistant_turns(body):
            if isinstance(parts := turn.get("content"), list):
                turn["content"] = [part for part in parts if part["type"] != "thinking"] or ""
        dropped.append("assistant.reasoning")


def _shorten_ids(legal: str) -> Workaround:
    """Makes a workaround that replaces each call id that does not match `legal`, in the same way on every turn."""

    def shortened(call_id: str) -> str:
        digest = base64.b32encode(hashlib.sha256(call_id.encode()).digest()).decode()
        return call_id if re.fullmatch(legal, call_id) else digest[:SHORT_ID_CHARS]

    def shorten(body: JsonObject, request: Request, dropped: list[str]) -> None:
        calls = (part for message in request.messages for part in message.parts if isinstance(part, ToolCall))
        if all(re.fullmatch(legal, call.id) for call in calls):
            return
        for turn in turns_of(body):
            if turn["role"] == "tool":
                turn["tool_call_id"] = shortened(turn["tool_call_id"])
            elif turn["role"] == "assistant":
                for call in turn.get("tool_calls") or ():
                    call["id"] = shortened(call["id"])

    return shorten


def _developer_as_system(body: JsonObject, request: Request, dropped: list[str]) -> None:
    for turn in turns_of(body):
        if turn["role"] == "developer":
            turn["role"] = "system"


def _answer_results(body: JsonObject, request: Request, dropped: list[str]) -> None:
    """Puts an assistant's turn between tools' results and a user's words."""
    turns: list[JsonObject] = []
    for turn in turns_of(body):
        if turn["role"] == "user" and turns and turns[-1]["role"] == "tool":
            turns.append({"role": "assistant", "content": RESULTS_READ})
        if turn["role"] != "assistant" or turn.get("content") or turn.get("tool_calls"):
            turns.append(turn)
    body["messages"] = turns


def _rename(name: str, new_name: str) -> Workaround:
    def rename(body: JsonObject, request: Request, dropped: list[str]) -> None:
        omit(body, name, new_name)

    return rename


WORKAROUNDS: dict[str, Workaround] = workarounds.WORKAROUNDS | {
    "schema_output": _ask_for_schema,
    "named_tool_choice": _require_only_tool,
    "forced_call_while_thinking": _stop_thinking_for_call,
    "unmarked_prefill": _mark_prefill,
    "unsigned_calls": _sign_calls,
    "missing_reasoning": _add_empty_reasoning,
    "thinking_parts": _omit_thinking_parts,
    "long_call_ids": _shorten_ids(r".{1,40}"),
    "foreign_call_ids": _shorten_ids(rf"[A-Za-z0-9]{{{SHORT_ID_CHARS}}}"),
    "developer_role": _developer_as_system,
    "user_after_tool": _answer_results,
    "max_completion_tokens": _rename("max_completion_tokens", "max_tokens"),
    "max_tokens": _rename("max_tokens", "max_completion_tokens"),
}
