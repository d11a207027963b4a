"""The words that the protocols and JSON Schema are made of, which are never secrets."""

# A string that is exactly one of these is never masked.
_WORDS = """
    model messages role content system user assistant developer tool tools type text name id description input output
    function arguments parameters strict stream stream_options include_usage stop stop_sequences temperature top_k top_p
    seed logprobs top_logprobs logit_bias presence_penalty frequency_penalty max_tokens max_completion_tokens
    max_output_tokens tool_calls tool_call_id tool_choice parallel_tool_calls disable_parallel_tool_use auto any none
    tool_use tool_use_id tool_result is_error input_schema cache_control ephemeral thinking redacted_thinking signature
    data enabled adaptive budget_tokens output_config effort format response_format json_object json_schema schema
    reasoning reasoning_effort reasoning_content instructions include store message input_text output_text summary
    summary_text encrypted_content function_call function_call_output custom custom_tool_call custom_tool_call_output
    call_id namespace grammar syntax definition object array string number integer boolean null properties required
    additionalProperties items enum const default example examples title anyOf oneOf allOf minimum maximum pattern
    prompt_cache_key ttl phase commentary final_answer display disabled reasoning_details
    extra_content thought_signature
"""
PROTOCOL_WORDS = frozenset(_WORDS.split())

# Numbers under these keys are settings and bounds, which a mask would make invalid.
_NUMBERS = """
    seed random_seed top_k max_tokens max_completion_tokens max_output_tokens budget_tokens
    minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minLength maxLength minItems maxItems
    """
NUMERIC_SETTINGS = frozenset(_NUMBERS.split())
