"""Edits a Messages request's body for the rules of particular Claude models."""

from minicpm_runtime.core.conversation import JsonObject, Request
from minicpm_runtime.protocols import workarounds
from minicpm_runtime.protocols.messages.encode import DEFAULT_MAX_TOKENS, MIN_THINKING_BUDGET
from minicpm_runtime.protocols.schemas import schema_instruction
from minicpm_runtime.protocols.workarounds import (
    Workaround,
    add_instruction,
    ends_in_prefill,
    forces_call,
    omit,
    read_field,
    turns_of,
)

ADAPTIVE_BUDGET = 16_000  # for a model that cannot choose how long to think


def _thinking_type(body: JsonObject) -> str | None:
    return (read_field(body, "thinking") or {}).get("type")


def _block_types(turn: JsonObject) -> list[str]:
    return [block["type"] for block in turn["content"]] if isinstance(turn["content"], list) else ["text"]


def _strip_prefill(body: JsonObject, request: Request, dropped: list[str]) -> None:
    last = turns_of(body)[-1] if ends_in_prefill(request) and turns_of(body) else None
    if last is None or last["role"] != "assistant":
        return
    if isinstance(last["content"], str):
        last["content"] = last["content"].rstrip()
    elif _block_types(last)[-1:] == ["text"]:
        last["content"][-1]["text"] = last["content"][-1]["text"].rstrip()


def _ask_for_schema(body: JsonObject, request: Request, dropped: list[str]) -> None:
    if request.output_format and (omit(body, "output_config.format") or omit(body, "output_format")):
        add_instruction(body, schema_instruction(request.output_format.schema))
        dropped.append("json_schema")


def _think_adaptively(body: JsonObject, request: Request, dropped: list[str]) -> None:
    if _thinking_type(body) == "enabled":
        omit(body, "thinking.budget_tokens")
        body["thinking"] = body["thinking"] | {"type": "adaptive"}
        dropped.append("thinking.budget_tokens")


def _think_on_budget(body: JsonObject, request: Request, dropped: list[str]) -> None:
    if _thinking_type(body) != "adaptive":
        return
    budget = min((read_field(body, "max_tokens") or DEFAULT_MAX_TOKENS) // 2, ADAPTIVE_BUDGET)
    if budget < MIN_THINKING_BUDGET or forces_call(request):
        del body["thinking"]
        dropped.append("thinking")
    else:
        body["thinking"] = body["thinking"] | {"type": "enabled", "budget_tokens": budget}


def _let_think(body: JsonObject, request: Request, dropped: list[str]) -> None:
    if _thinking_type(body) == "disabled":
        del body["thinking"]
        dropped.append("thinking")


def _finish_turn_without_thinking(body: JsonObject, request: Request, dropped: list[str]) -> None:
    """Turns a thinking budget off in a tool loop that does not open with Claude's own thinking, as Claude requires."""
    if _thinking_type(body) != "enabled":
        return
    opening = None
    for turn in turns_of(body):
        if turn["role"] == "assistant":
            opening = opening or turn
        elif turn["role"] == "user" and "tool_result" not in _block_types(turn):
            opening = None
    if opening and _block_types(opening)[:1] not in (["thinking"], ["redacted_thinking"]):
        del body["thinking"]
        dropped.append("thinking")


def _omit_top_p(body: JsonObject, request: Request, dropped: list[str]) -> None:
    if "temperature" in body and omit(body, "top_p"):
        dropped.append("top_p")


WORKAROUNDS: dict[str, Workaround] = workarounds.WORKAROUNDS | {
    "space_after_prefill": _strip_prefill,
    "schema_output": _ask_for_schema,
    "thinking_budget": _think_adaptively,
    "adaptive_thinking": _think_on_budget,
    "thinking_off": _let_think,
    "thinking_in_mid_turn": _finish_turn_without_thinking,
    "temperature_with_top_p": _omit_top_p,
}
