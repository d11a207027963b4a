"""What differs between the providers of one protocol, and between their models. No other file names a provider.

A name under `unsupported` is either a workaround (see `Codec.workarounds`) or the path of a field to leave out.
docs/providers.md describes the rows, and tests/support/provider_rules.py gives the source of each rule.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

from minicpm_runtime.core.conversation import JsonObject

CHAT, RESPONSES, MESSAGES = "openai_chat", "openai_responses", "anthropic_messages"


@dataclass(frozen=True, kw_only=True)
class Provider:
    """A service or a server program that runs models."""

    formats: tuple[str, ...] = (CHAT,)  # the protocols that this row describes, the best one first
    base_url: str | None = None  # None if each customer has their own
    key_variable: str | None = None  # the environment variable that usually holds its key
    key_path: str | None = None  # a GET that tests the key, where the list of models needs none
    domains: tuple[str, ...] = ()  # a base URL in one of these picks this row
    self_hosted: bool = False  # it takes the settings of local models, such as `top_k`
    key_header: str | None = None  # in place of the protocol's own
    unsupported: frozenset[str] = frozenset()
    renamed: Mapping[str, str] = field(default_factory=dict)  # the path of a field, and its name here
    thinking_switch: Mapping[bool, JsonObject] = field(default_factory=dict)  # Chat's fields for thinking on and off
    cache_markers: bool = False  # it takes `cache_control` in a Chat request
    cache_keys: bool = False  # it takes `prompt_cache_key` in a Chat request
    defers_tools: bool = False  # it loads a tool where a result refers to it, and leaves the cached prefix alone
    takes_files: bool = True  # it reads a PDF that comes as a file part
    phases: bool = False  # its models want a `phase` on each assistant message of a Responses request

    def for_model(self, model: str) -> "Provider":
        """Returns this row, with what is known of one of its models added."""
        if self.self_hosted:
            return self
        known = [names for pattern, names in MODELS.items() if re.search(pattern, model)]
        return replace(
            self, unsupported=self.unsupported.union(*known), cache_markers=self.cache_markers or "claude" in model
        )


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Chat has no place for signed reasoning, so each of these providers made its own, which the others may refuse.
_GEMINI_REASONING = _names("messages.tool_calls.extra_content")
_OPENROUTER_REASONING = _names("messages.reasoning_details")
_MISTRAL_REASONING = _names("thinking_parts")
_SIGNED_REASONING = _GEMINI_REASONING | _OPENROUTER_REASONING | _MISTRAL_REASONING
_PLAIN_REASONING = _names("messages.reasoning_content")
_SDK_ECHOES = _names("messages.refusal messages.annotations messages.audio")  # OpenAI's SDK sends a reply's fields back
_OPENAI_RULES = _names("max_tokens long_call_ids many_stop_strings root_unions unprompted_json")

HOSTED = Provider(formats=(CHAT, RESPONSES))  # any other provider of OpenAI's protocols
SELF_HOSTED = Provider(  # any other trusted server
    formats=(CHAT, RESPONSES, MESSAGES),
    self_hosted=True,
    takes_files=False,
    thinking_switch={on: {"chat_template_kwargs": {"enable_thinking": on}} for on in (True, False)},
)
_OPENAI = Provider(
    formats=(RESPONSES, CHAT),
    unsupported=_OPENAI_RULES | _SIGNED_REASONING | _PLAIN_REASONING,
    cache_keys=True,
    phases=True,
)
_SERVER = replace(SELF_HOSTED, formats=(CHAT,), unsupported=_SIGNED_REASONING)
_CLUSTER_SERVER = replace(_SERVER, unsupported=_SERVER.unsupported | _names("unmarked_prefill"))

PROVIDERS = {
    "anthropic": Provider(
        formats=(MESSAGES,),
        base_url="https://api.anthropic.com",
        key_variable="ANTHROPIC_API_KEY",
        domains=("api.anthropic.com",),
        unsupported=_names("root_unions temperature_with_top_p thinking_in_mid_turn space_after_prefill"),
        defers_tools=True,
    ),
    "openai": replace(
        _OPENAI, base_url="https://api.openai.com/v1", key_variable="OPENAI_API_KEY", domains=("api.openai.com",)
    ),
    "azure": replace(
        _OPENAI,
        key_variable="AZURE_OPENAI_API_KEY",
        domains=("openai.azure.com", "cognitiveservices.azure.com", "services.ai.azure.com"),
        key_header="api-key",
    ),
    "gemini": Provider(
        base_url="https://generativelanguage.googleapis.com/v1beta/openai",
        key_variable="GEMINI_API_KEY",
        domains=("generativelanguage.googleapis.com", "aiplatform.googleapis.com"),
        takes_files=False,
        unsupported=_names("unsigned_calls frequency_penalty seed")
        | _SIGNED_REASONING - _GEMINI_REASONING
        | _PLAIN_REASONING,
    ),
    "openrouter": Provider(
        base_url="https://openrouter.ai/api/v1",
        key_variable="OPENROUTER_API_KEY",
        key_path="/v1/key",
        domains=("openrouter.ai",),
        unsupported=_names("root_unions") | _SIGNED_REASONING - _OPENROUTER_REASONING,
        thinking_switch={on: {"reasoning": {"enabled": on}} for on in (True, False)},
        cache_markers=True,
        cache_keys=True,
    ),
    "deepseek": Provider(
        base_url="https://api.deepseek.com/v1",
        key_variable="DEEPSEEK_API_KEY",
        domains=("api.deepseek.com",),
        takes_files=False,
        unsupported=_SIGNED_REASONING
        | _names("""max_completion_tokens missing_reasoning schema_output unprompted_json developer_role
                    forced_call_while_thinking"""),
        thinking_switch={True: {"thinking": {"type": "enabled"}}, False: {"thinking": {"type": "disabled"}}},
    ),
    "groq": Provider(
        base_url="https://api.groq.com/openai/v1",
        key_variable="GROQ_API_KEY",
        domains=("api.groq.com",),
        takes_files=False,
        unsupported=_names("many_stop_strings unprompted_json logit_bias")
        | _SIGNED_REASONING
        | _PLAIN_REASONING
        | _SDK_ECHOES,
    ),
    "mistral": Provider(
        base_url="https://api.mistral.ai/v1",
        key_variable="MISTRAL_API_KEY",
        domains=("mistral.ai",),
        unsupported=_SIGNED_REASONING - _MISTRAL_REASONING
        | _PLAIN_REASONING
        | _SDK_ECHOES
        | _names("""max_completion_tokens foreign_call_ids user_after_tool late_system developer_role prefill
                    stream_options logit_bias user store"""),
        renamed={"seed": "random_seed"},
        cache_keys=True,
    ),
    "ollama": replace(
        _SERVER,
        base_url="http://127.0.0.1:11434/v1",
        unsupported=_SERVER.unsupported | _names("max_completion_tokens"),
        renamed={"messages.reasoning_content": "reasoning"},
        thinking_switch={False: {"reasoning_effort": "none"}},
    ),
    "lm-studio": replace(
        _SERVER,
        base_url="http://127.0.0.1:1234/v1",
        unsupported=_SERVER.unsupported | _names("max_completion_tokens named_tool_choice"),
    ),
    "vllm": replace(_CLUSTER_SERVER, base_url="http://127.0.0.1:8000/v1"),
    "sglang": replace(_CLUSTER_SERVER, base_url="http://127.0.0.1:30000/v1"),
    "llama-server": replace(
        _SERVER, base_url="http://127.0.0.1:8080/v1", unsupported=_SERVER.unsupported | _names("named_tool_choice")
    ),
}

# By a pattern in the model's id. A model that is missing here is refused once, and then the gateway knows.
MODELS = {
    r"claude-[a-z]+-4[-.]5": _names("adaptive_thinking late_system"),
    r"claude-(haiku|sonnet)-4[-.]5": _names("output_config.effort"),
    r"claude-(opus|sonnet)-4[-.][678]|claude-[a-z]+-5": _names("prefill"),
    r"claude-opus-4[-.][78]|claude-[a-z]+-5": _names("temperature top_p top_k thinking_budget"),
    r"claude-(fable|mythos)-5[-.][12]|claude-(opus|sonnet)-5[-.][56]": _names("forced_call"),
    r"claude-(fable|mythos)-5|claude-(opus|sonnet)-5[-.][56]": _names("thinking_off"),
    r"(^|/)(gpt-[56]|o[34])": _names("stop"),
    r"(^|/)(gpt-5(-mini|-nano|-20|$)|o[134])": _names("temperature top_p presence_penalty frequency_penalty"),
}


def find_provider(name: str | None, base_url: str, format: str, trusted: bool) -> Provider:
    """Returns the row that a client names, or else the one that its base URL points to, or else a general one."""
    url = urlsplit(base_url)

    def is_at_url(row: Provider) -> bool:
        if row.self_hosted:  # a port says little, since tunnels and cloud proxies use the same ones
            return trusted and url.port == urlsplit(row.base_url or "").port
        return any(f".{url.hostname}".endswith(f".{domain}") for domain in row.domains)

    found = PROVIDERS[name] if name else next(filter(is_at_url, PROVIDERS.values()), None)
    if found and format in found.formats:
        return found
    if found.self_hosted if found else trusted:
        return SELF_HOSTED
    return PROVIDERS["anthropic"] if format == MESSAGES else HOSTED
