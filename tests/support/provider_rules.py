"""What each provider refuses, in its own words. Each rule names its source. Nothing here uses the gateway's code."""

import json
import re
from dataclasses import dataclass
from itertools import pairwise

SOURCES = {
    "anthropic sdk": "The `anthropic` package: types/, and lib/_parse/_transform.py for schemas",
    "preserved thinking": "https://platform.claude.com/docs/build-with-claude/preserved-thinking",
    "claude migration": "https://platform.claude.com/docs/en/about-claude/models/migration-guide",
    "claude caching": "https://docs.spring.io/spring-ai/reference/integrations/models/anthropic/prompt-caching.html",
    "claude tool loops": "https://github.com/anomalyco/opencode/issues/8010",
    "claude budgets": "https://github.com/Kilo-Org/kilocode/issues/11099",
    "claude forced calls": "https://github.com/experientiallabs/experiential/pull/804",
    "pydantic-ai": "The `pydantic-ai-slim` package: profiles/ and providers/, which record live checks",
    "openai sdk": "The `openai` package: types/chat, types/responses and types/shared_params",
    "thought signatures": "https://ai.google.dev/gemini-api/docs/thought-signatures",
    "gemini fields": "https://github.com/Vali-98/ChatterUI/issues/227",
    "openrouter sdk": "The `openrouter` package: components/",
    "deepseek thinking": "https://github.com/qwersyk/Newelle/issues/404",
    "groq sdk": "The `groq` package: types/chat",
    "groq fields": "https://github.com/janhq/jan/issues/8136",
    "mistral sdk": "The `mistralai` package: client/models",
    "mistral ids": "https://github.com/karthink/gptel/issues/1203",
    "mistral roles": "https://github.com/datapizza-labs/datapizza-ai/issues/98",
    "error reports": "The provider's error, as several public repositories quote it",
    "claude trailing space": "https://github.com/tailcallhq/forgecode/issues/1872",
    "claude blank text": "https://github.com/home-assistant/core/issues/175637",
    "openai unions": "https://github.com/nspady/google-calendar-mcp/issues/39",
    "unanswered calls": "https://github.com/aliasrobotics/cai/issues/111",
    "vllm source": "vllm-project/vllm: vllm/entrypoints/openai/chat_completion/protocol.py",
    "sglang source": "sgl-project/sglang: python/sglang/srt/entrypoints/openai/serving_chat.py",
}
OPENAI = ("openai", "azure")
CHAT_ONLY = ("gemini", "openrouter", "deepseek", "groq", "mistral", "ollama", "lm-studio", "vllm", "sglang")
NEWEST_CLAUDE, OLDEST_CLAUDE = "claude-opus-5-5", "claude-haiku-4-5"
THINKING_BLOCKS = ("thinking", "redacted_thinking")
UNIONS = {"anyOf", "oneOf", "allOf"}


@dataclass
class Rule:
    providers: tuple
    protocol: str | None
    source: str
    check: object  # takes the body, and yields the message of each refusal


RULES = []


def rule(providers, protocol, source):
    def register(check):
        RULES.append(Rule(providers, protocol, SOURCES[source], check))
        return check

    return register


def claude(source):
    return rule(("anthropic",), None, source)


def chat(source, *providers):
    return rule(providers, "openai_chat", source)


def blocks_of(turn):
    content = turn.get("content") or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def calls_of(turn):
    return turn.get("tool_calls") or []


def functions_of(body):
    return [tool.get("function", tool) for entry in body.get("tools", ()) for tool in entry.get("tools", [entry])]


def objects_in(value):
    if isinstance(value, dict):
        yield value
    for member in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from objects_in(member)


def thinking_type(body):
    return (body.get("thinking") or {}).get("type")


def forces_call(body):
    choice = body.get("tool_choice", "auto")
    return (choice.get("type") if isinstance(choice, dict) else choice) not in ("auto", "none")


@claude("pydantic-ai")
def claude_sampling(body):
    for name in ("temperature", "top_p", "top_k"):
        if name in body and body["model"] == NEWEST_CLAUDE:
            yield f"`{name}` is deprecated for this model."
    if "temperature" in body and "top_p" in body:
        yield "`temperature` and `top_p` cannot both be specified for this model. Please use only one."
    if thinking_type(body) == "enabled" and body.get("temperature", 1) != 1:
        yield "`temperature` may only be set to 1 when thinking is enabled."


@claude("claude budgets")
def claude_thinking_types(body):
    if body["model"] == NEWEST_CLAUDE and thinking_type(body) in ("enabled", "disabled"):
        yield f'"thinking.type.{thinking_type(body)}" is not supported for this model. Use "thinking.type.adaptive".'
    if body["model"] == OLDEST_CLAUDE and thinking_type(body) == "adaptive":
        yield "adaptive thinking is not supported on this model"


@claude("pydantic-ai")
def claude_effort(body):
    if body["model"] == OLDEST_CLAUDE and "effort" in body.get("output_config", {}):
        yield "This model does not support the effort parameter."


@claude("anthropic sdk")
def claude_budget(body):
    if thinking_type(body) == "enabled" and not 1024 <= body["thinking"]["budget_tokens"] < body["max_tokens"]:
        yield "`max_tokens` must be greater than `thinking.budget_tokens`."


@claude("claude forced calls")
def claude_forced_calls(body):
    if forces_call(body) and body["model"] == NEWEST_CLAUDE:
        yield 'tool_choice: type "tool" and "any" are not supported for this model.'
    if forces_call(body) and thinking_type(body) == "enabled":
        yield "Thinking may not be enabled when tool_choice forces tool use."


@claude("claude tool loops")
def claude_loop_opens_with_thinking(body):
    asked = [
        index
        for index, turn in enumerate(body["messages"])
        if turn["role"] == "user" and all(block["type"] != "tool_result" for block in blocks_of(turn))
    ]
    answers = [turn for turn in body["messages"][asked[-1] :] if turn["role"] == "assistant"]
    if thinking_type(body) == "enabled" and answers and blocks_of(answers[0])[0]["type"] not in THINKING_BLOCKS:
        yield "Expected `thinking` or `redacted_thinking`. When `thinking` is enabled, a final `assistant` message..."


@claude("claude migration")
def claude_prefill(body):
    if body["messages"][-1]["role"] == "assistant" and body["model"] == NEWEST_CLAUDE:
        yield "This model does not support assistant message prefill. The conversation must end with a user message."


@claude("claude trailing space")
def claude_prefill_space(body):
    last = body["messages"][-1]
    if last["role"] == "assistant" and blocks_of(last)[-1].get("text", "")[-1:].isspace():
        yield "messages: final assistant content cannot end with trailing whitespace"


@claude("claude blank text")
def claude_blank_text(body):
    if any(block.get("text", "x").strip() == "" for turn in body["messages"] for block in blocks_of(turn)):
        yield "messages: text content blocks must be non-empty"


@claude("anthropic sdk")
def claude_schemas(body):
    enforced = [tool["input_schema"] for tool in body.get("tools", ()) if tool.get("strict")]
    for schema in objects_in([*enforced, body.get("output_config", {}).get("format", {}).get("schema")]):
        if schema.get("type") == "object" and schema.get("additionalProperties") is not False:
            yield "For 'object' type, 'additionalProperties' must be explicitly set to false"
        for key in {"minimum", "maxLength", "maxItems"} & schema.keys():
            yield f"For '{schema.get('type')}' type, property '{key}' is not supported"


@claude("error reports")
def claude_root_unions(body):
    for index, tool in enumerate(body.get("tools", ())):
        if UNIONS & tool.get("input_schema", {}).keys():
            yield f"tools.{index}.custom.input_schema: does not support oneOf, allOf, or anyOf at the top level"


@rule(("anthropic", "openrouter"), None, "claude caching")
def at_most_four_markers(body):
    if (count := sum("cache_control" in each for each in objects_in(body))) > 4:
        yield f"A maximum of 4 blocks with cache_control may be provided. Found {count}."


@rule(OPENAI, None, "openai sdk")
def openai_stop(body):
    if "stop" in body and body["model"].startswith("gpt-5"):
        yield "Unsupported parameter: 'stop' is not supported with this model."


@chat("openai sdk", *OPENAI, "groq")
def four_stop_strings(body):
    if isinstance(body.get("stop"), list) and len(body["stop"]) > 4:
        yield "Invalid 'stop': array too long. Expected an array with maximum length 4."


@rule(OPENAI, None, "pydantic-ai")
def openai_reasoning_models(body):
    for name in ("temperature", "top_p", "presence_penalty", "frequency_penalty"):
        if name in body and body["model"] == "gpt-5":
            yield f"Unsupported parameter: '{name}' is not supported with this model."
    if "max_tokens" in body and body["model"] == "gpt-5":
        yield "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead."


@rule((*OPENAI, "groq", "deepseek"), None, "openai sdk")
def function_names(body):
    called = [call["function"] for turn in body.get("messages", ()) for call in calls_of(turn)]
    for function in [*functions_of(body), *called, *body.get("input", ())]:
        if isinstance(function, dict) and not re.fullmatch(r"[\w-]{1,64}", function.get("name", "x"), re.ASCII):
            yield "Invalid 'name': string too long. Expected a string with maximum length 64."


@rule(OPENAI, None, "openai unions")
def openai_root_unions(body):
    if any(UNIONS & (function.get("parameters") or {}).keys() for function in functions_of(body)):
        yield "Invalid schema for function: schema must not have 'oneOf'/'anyOf'/'allOf'/'enum'/'not' at the top level."


@chat("error reports", *OPENAI)
def openai_call_ids(body):
    if any(len(call["id"]) > 40 for turn in body["messages"] for call in calls_of(turn)):
        yield "Invalid 'messages[2].tool_calls[0].id': string too long. Expected a string with maximum length 40."


@chat("openai sdk", *OPENAI, "deepseek", "groq")
def json_mode_needs_the_word(body):
    if body.get("response_format") == {"type": "json_object"} and "json" not in json.dumps(body["messages"]).lower():
        yield "'messages' must contain the word 'json' in some form, to use 'response_format' of type 'json_object'."


@chat("unanswered calls", *OPENAI, *CHAT_ONLY)
def results_follow_calls(body):
    waiting = []
    for turn in body["messages"]:
        if turn["role"] == "tool" and turn["tool_call_id"] in waiting:
            waiting.remove(turn["tool_call_id"])
        elif waiting or turn["role"] == "tool":
            yield "An assistant message with 'tool_calls' must be followed by tool messages responding to each id."
        else:
            waiting = [call["id"] for call in calls_of(turn)]


@chat("thought signatures", "gemini")
def gemini_signs_each_step(body):
    last_question = max(index for index, turn in enumerate(body["messages"]) if turn["role"] == "user")
    if any("extra_content" not in call for turn in body["messages"][last_question:] for call in calls_of(turn)[:1]):
        yield "Function call is missing a thought_signature in functionCall parts."


@chat("gemini fields", "gemini")
def gemini_fields(body):
    for name in sorted({"frequency_penalty", "seed", "top_k", "reasoning", "prompt_cache_key"} & body.keys()):
        yield f'Invalid JSON payload received. Unknown name "{name}": Cannot find field.'


@chat("deepseek thinking", "deepseek")
def deepseek_reasoning(body):
    if thinking_type(body) != "disabled" and any(
        calls_of(t) and "reasoning_content" not in t for t in body["messages"]
    ):
        yield "The `reasoning_content` in the thinking mode must be passed back to the API."


@chat("pydantic-ai", "deepseek")
def deepseek_features(body):
    if forces_call(body) and thinking_type(body) != "disabled":
        yield "Thinking mode does not support this tool_choice"
    if body.get("response_format", {}).get("type") == "json_schema":
        yield "This response_format type is unavailable now"


@chat("pydantic-ai", "deepseek", "ollama")
def old_name_of_the_limit(body):
    if "max_completion_tokens" in body:  # they ignore it, which is worse than this
        yield "The limit on tokens would be ignored."


@chat("groq fields", "groq")
def groq_message_fields(body):
    for index, turn in enumerate(body["messages"]):
        for name in sorted(turn.keys() - {"role", "content", "tool_calls", "tool_call_id", "reasoning", "name"}):
            yield f"'messages.{index}' : the following must be satisfied[(property '{name}' is unsupported)]"


@chat("mistral sdk", "mistral")
def mistral_fields(body):
    known = """model messages temperature top_p max_tokens stream stop random_seed metadata response_format tools
        tool_choice presence_penalty frequency_penalty n parallel_tool_calls reasoning_effort prompt_cache_key"""
    for name in sorted(body.keys() - set(known.split())):
        yield {"detail": [{"type": "extra_forbidden", "loc": ["body", name], "msg": "Extra inputs are not permitted"}]}
    for index, turn in enumerate(body["messages"]):
        for name in sorted(turn.keys() - {"role", "content", "tool_calls", "tool_call_id", "prefix", "name"}):
            place = ["body", "messages", index, turn["role"], name]
            yield {"detail": [{"type": "extra_forbidden", "loc": place, "msg": "Extra inputs are not permitted"}]}


@chat("mistral ids", "mistral")
def mistral_call_ids(body):
    for call in (call for turn in body["messages"] for call in calls_of(turn)):
        if not re.fullmatch(r"[a-zA-Z0-9]{9}", call["id"]):
            yield f"Tool call id was {call['id']} but must be a-z, A-Z, 0-9, with a length of 9."


@chat("mistral roles", "mistral")
def mistral_order(body):
    roles = [turn["role"] for turn in body["messages"]]
    for before, role in pairwise(roles):
        if (before, role) in (("tool", "user"), ("tool", "system"), ("assistant", "system")):
            yield f"Unexpected role '{role}' after role '{before}'"
    if roles[-1] == "assistant" and not body["messages"][-1].get("prefix"):
        yield "Expected last role User or Tool (or Assistant with prefix True) for serving but got assistant"


@chat("error reports", "lm-studio")
def lm_studio_tool_choice(body):
    if isinstance(body.get("tool_choice"), dict):
        yield "Invalid tool_choice type: 'object'. Supported string values: none, auto, required"


@chat("vllm source", "vllm")
def vllm_fields(body):
    if body.get("stream_options") and not body.get("stream"):
        yield "Stream options can only be defined when `stream=True`."
    if body.get("top_logprobs") and not body.get("logprobs"):
        yield "when using `top_logprobs`, `logprobs` must be set to true."
    if body.get("tool_choice", "none") != "none" and not body.get("tools"):
        yield "When using `tool_choice`, `tools` must be set."
    if body.get("continue_final_message") and body.get("add_generation_prompt", True):
        yield "Cannot set both `continue_final_message` and `add_generation_prompt` to True."


@chat("sglang source", "sglang")
def sglang_tools(body):
    if forces_call(body) and not body.get("tools"):
        yield "Tools cannot be empty if tool choice is set to required."
    for call in (call for turn in body["messages"] for call in calls_of(turn)):
        if not call["function"]["arguments"].lstrip().startswith("{"):
            yield "Assistant tool call function.arguments must be a JSON object."


@chat("vllm source", "vllm")
@chat("sglang source", "sglang")
def prefill_needs_its_mark(body):
    if body["messages"][-1]["role"] == "assistant" and not body.get("continue_final_message"):
        yield "The last message would not be continued."  # they begin a new reply, which is worse than this
