"""Reads from an upstream's 400 what it does not support, so that the request can be sent again without it."""

import re

from minicpm_runtime.core.conversation import JsonObject
from minicpm_runtime.core.events import Failed
from minicpm_runtime.protocols.unsupported import REMEDIES
from minicpm_runtime.protocols.workarounds import without_field

# The wording of a refusal, and the workaround or the fields that it calls for.
WORDINGS = {
    r"missing a thought_signature": "unsigned_calls",
    r"reasoning_content`? .{0,30}must be passed back|Missing `reasoning_content`": "missing_reasoning",
    r"Thinking mode does not support this tool_choice": "forced_call_while_thinking",
    r"Invalid tool_choice type": "named_tool_choice",
    r"tool_choice.{0,60}not supported": "forced_call",
    r"not support assistant message prefill|Expected last role User or Tool": "prefill",
    r"thinking\.type\.enabled\W+is not supported": "thinking_budget",
    r"thinking\.type\.disabled\W+is not supported": "thinking_off",
    r"adaptive thinking is not supported": "adaptive_thinking",
    r"`temperature` and `top_p` cannot both": "top_p",
    r"anyOf.{0,40} at the top level": "root_unions",
    r"must contain the word 'json'": "unprompted_json",
    r"response_format type is unavailable": "schema_output",
    r"Tool call id was .{0,100} but must be": "foreign_call_ids",
    r"id': string too long": "long_call_ids",
    r"'stop': array too long": "many_stop_strings",
    r"Unexpected role 'user' after role 'tool'": "user_after_tool",
    r"Unexpected role 'system' after|System message must be at the beginning": "late_system",
    r"role 'system' is not supported": "late_system",
    r"Use 'max_completion_tokens' instead": "max_tokens",
    r"for the `anthropic-beta` header": "anthropic-beta",
    r"Invalid schema for (function|response_format)|tools\.\d+\.custom: ": "strict_schemas",
    r"output_(config\.)?format\.schema": "schema_output",
}
# These depend on the one request's schemas or headers, and so say nothing of the next.
NOT_REMEMBERED = frozenset(("strict_schemas", "schema_output", "anthropic-beta"))

UNSUPPORTED = re.compile(
    r"unsupported|not support|unknown (name|field|param)|unrecognized|not permitted|deprecated", re.IGNORECASE
)
BAD_SIGNATURE = re.compile(
    r"Invalid `?signature`? in `?thinking|Invalid `data` in `redacted_thinking`"
    r"|thinking` blocks .{0,60}cannot be modified"
    r"|(Invalid|Corrupted) thought signature|Thought signature is not valid|invalid_encrypted_content"
)
OUTPUT_LIMIT = re.compile(
    r"(\d{1,9}), which is the maximum allowed number of output|supports at most (\d{1,9}) completion tokens"
    r"|valid range of max_tokens is \[1, (\d{1,9})\]"
)

# A top-level field is a hint unless it is here. OpenRouter's `provider` can hold a demand for privacy.
ESSENTIAL = frozenset(
    {*REMEDIES, "model", "tools", "stream", "top_logprobs", "conversation", "thread", "provider"}
    - {"stop", "max_completion_tokens"}  # these two have workarounds
)
NESTED_HINTS = (
    "reasoning.effort",
    "reasoning.summary",
    "text.verbosity",
    "input.phase",
    "output_config.effort",
    "thinking.display",
    "messages.name",
    "messages.refusal",
    "messages.annotations",
    "messages.reasoning",
    "messages.reasoning_content",
    "messages.reasoning_details",
    "messages.tool_calls.extra_content",
    "messages.cache_control",
    "messages.content.cache_control",
    "system.cache_control",
    "tools.cache_control",
    "tools.strict",
    "tools.function.strict",
)


def unsupported_in(failure: Failed, body: JsonObject) -> set[str]:
    """Returns the workarounds and the hints that a refusal of this body names. A wrong value names none."""
    for wording, name in WORDINGS.items():
        if re.search(wording, failure.message):
            return {name}
    if not UNSUPPORTED.search(f"{failure.code} {failure.message}"):
        return set()
    return _hints_named(failure.field or "", body) or _hints_named(failure.message, body)


def _hints_named(text: str, body: JsonObject) -> set[str]:
    words = {word.strip(".") for word in re.findall(r"[\w.]+", text)}
    last_parts = {word.rpartition(".")[2] for word in words}
    nested = {path for path in NESTED_HINTS if path.rpartition(".")[2] in last_parts}
    # Without `store: false`, a Responses upstream would keep the conversation.
    top_level = (words & body.keys()) - ESSENTIAL - ({"store"} if "input" in body else set())
    return top_level | {path for path in nested if without_field(body, path) is not body}


def refuses_signature(failure: Failed) -> bool:
    return bool(BAD_SIGNATURE.search(f"{failure.code} {failure.message}"))


def output_limit_in(failure: Failed) -> int | None:
    """Returns the most tokens that the model can write, if the refusal says so."""
    found = OUTPUT_LIMIT.search(failure.message)
    return int(found[found.lastindex or 0]) if found else None
