"""Tells the fields that change what a reply means from the hints, among those that the neutral request cannot hold.

A hint is left out and reported. A request with any other is refused, unless it passes through to an upstream of its
own protocol. Unknown fields count as hints, because clients add new ones with every release.
"""

import msgspec

from minicpm_runtime.protocols.parsing import ANY_VALUE, NULL, Fields, parse

EMPTY_VALUES: tuple[object, ...] = (False, "", [])
DEFAULT_VALUES: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "function_call": ("auto", "none"),
    "inference_geo": ("global",),
    "modalities": (["text"],),
    "n": (1,),
    "n_cmpl": (1,),
    "n_predict": (-1,),
    "resumption": ({"type": "disabled"}, {"type": "enabled"}),  # only a token to resume from changes the reply
}

# One table serves every protocol, so that a field sent to the wrong endpoint is caught too.
_NAMES_BY_REMEDY = {
    "send one request for each reply": "n n_cmpl best_of use_beam_search",
    "use `tools`, `tool_choice` and `tool_calls`": "functions function_call messages.function_call",
    "choose one of your own tools": "tool_choice",
    "ask for text alone": "audio modalities messages.audio",
    "give a JSON Schema as the output format": """
        grammar guided_choice guided_grammar guided_json guided_regex structured_outputs""",
    "use this endpoint's own name for it": """
        format input instructions json_schema logprobs max_completion_tokens max_output_tokens max_tokens messages
        n_predict output_config output_format previous_response_id prompt response_format stop stop_sequences system
        text""",
    "do that work in a function tool of your own": """
        container mcp_servers web_search_options content.container_upload input.apply_patch_call_output
        input.computer_call_output input.local_shell_call_output input.mcp_approval_response input.program_output
        input.shell_call_output""",
    "set the request's own `tools` and `text`": "input.configuration_update",
    "leave it out": """
        allowed_token_ids bad_words billing_policy chat_template citations compaction continue_final_message documents
        echo include_stop_str_in_output inference_geo lora min_tokens moderation prompt_logprobs resumption
        stop_token_ids""",
}
REMEDIES = {name: remedy for remedy, names in _NAMES_BY_REMEDY.items() for name in names.split()}


def unread_fields(fields: Fields, known: frozenset[str]) -> list[str]:
    """Lists the top-level fields that ask for something and that the decoder does not read."""
    return [name for name in fields if name not in known and not _asks_nothing(name, fields[name])]


def _asks_nothing(name: str, value: msgspec.Raw) -> bool:
    if value == NULL:
        return True
    return name in REMEDIES and parse(ANY_VALUE, bytes(value)) in (*EMPTY_VALUES, *DEFAULT_VALUES.get(name, ()))
