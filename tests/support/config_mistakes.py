"""Configs with one mistake each, beside the key at fault and words from the advice."""

from support.routing import ADVISOR, CAPABILITY, CLASSIFIER, CUSTOM, STAGE, TIERS, composite, config_text

PASSTHROUGH = 'type = "passthrough"\ntarget = "weak"\n'
RANDOM = 'type = "random"\ntargets = ["weak", "strong"]\n'
ESCALATION = CLASSIFIER + 'mode = "escalation"\n'
SUBAGENTS = PASSTHROUGH + "[routes.r.subagents]\n"
GOOD = config_text(PASSTHROUGH)
SECOND_CLIENT = '[llm_clients.other]\nformat = "anthropic_messages"\nbase_url = "http://127.0.0.1:1"\n'

_ROUTES = {
    'target = "weak"': "type: is required",
    'type = "pasthrough"': 'type: did you mean "passthrough"?',
    'type = "prefill_router"\ncheckpoint = "x"': "type: prefill_router is not supported",
    'type = "passthrough"': 'target: one of: "weak", "strong"',
    'type = "passthrough"\ntraget = "weak"': "traget: did you mean target?",
    'type = "passthrough"\ntarget = "nobody"': "target: is not defined",
    'type = "noop"\ntarget = "weak"': "target: unknown key",
    PASSTHROUGH + "context_window = 0": "context_window: >= 1",
    PASSTHROUGH + 'vision = "false"': "vision: without quotes",
    PASSTHROUGH + '[routes.twin]\nid = "r"\ntype = "noop"': "../twin.id: also the id of routes.r",
    'type = "random"\ntargets = "weak"': "targets: square brackets",
    'type = "random"\ntargets = []': "targets: is empty",
    'type = "random"\ntargets = ["weak", "weak"]': "targets: repeats",
    RANDOM + "weights = [1]": "weights: 1 entries for 2 targets",
    RANDOM + "weights = [1, -1]": "weights: not negative",
    RANDOM + "weights = [1, nan]": "weights: finite",
    RANDOM + "weights = [0, 0]": "weights: all zero",
    RANDOM + "seed = -1": "seed: >= 0",
    CLASSIFIER: "base_threshold: is required",
    CLASSIFIER + "base_threshold = 50": "base_threshold: <= 1",
    CLASSIFIER + "base_threshold = nan": "base_threshold: expected a number",
    CAPABILITY + "threshold_step = 0.3": "threshold_step: at most 0.25",
    CAPABILITY + "max_output_tokens = 0": "max_output_tokens: >= 1",
    CAPABILITY + 'prompt = " "': "prompt: blank",
    CAPABILITY + 'prompt = "{{RESPONSE_SCHEMA}}"': "prompt: sent for you",
    CAPABILITY + 'classify_trigger = "session"': 'classify_trigger: "new_session"',
    CAPABILITY + "message_hash_fallback = true": 'message_hash_fallback: "new_session"',
    CAPABILITY + 'default_target = "weak"': 'default_target: belongs to mode = "custom"',
    CAPABILITY + 'mode = "capability"\nescalation = {}': 'escalation: belongs to mode = "escalation"',
    CAPABILITY + 'session_affinity = true\nclassify_trigger = "user_turn"': "session_affinity: older form",
    ESCALATION: "escalation: is required",
    ESCALATION + "escalation = {}\nbase_threshold = 0.5": 'base_threshold: belongs to mode = "capability"',
    ESCALATION + 'escalation = {}\nclassify_trigger = "user_turn"': 'classify_trigger: "every_request"',
    ESCALATION + "escalation = { confirmations = 0 }": "escalation.confirmations: >= 1",
    ESCALATION + "escalation = { window_message_chars = 49 }": "escalation.window_message_chars: >= 50",
    CUSTOM + 'classifier_target = "judge"': "classifier_target: belongs to mode",
    CUSTOM + 'response_format_type = "json_object"': "response_format_type: remove",
    CUSTOM.replace('prompt = "Pick a group."', ""): "prompt: is required",
    CUSTOM.replace('judge = ["judge"]', "judge = []"): "models.judge: is required",
    CUSTOM.replace('fast = ["weak"]', 'fast = ["judge"]'): "models.fast: add judge to models.any",
    CUSTOM.replace('target = "fast"', 'target = "judge"'): "default_target: one of: any, fast, deep",
    CUSTOM.replace('"/group"', '""'): "policy.selector: JSON Pointer",
    CUSTOM.replace('{"type":"object"', '{"type":"thing"'): "response_schema: $.type",
    CUSTOM.replace('{"type":"object"', '{type:"object"'): "response_schema: not valid JSON",
    CUSTOM.replace('{"type":"object"', '{"json_schema":{},"type":"object"'): "response_schema: wrapper",
    STAGE.replace('picker = "efficient_first"', ""): 'picker: "efficient_first", "capable_first"',
    STAGE + 'tool_semantics = { plan = ["Bash"] }': "tool_semantics.plan: built-in",
    STAGE + 'tool_semantics = { plan = ["a"], new = ["A"] }': "tool_semantics.new: twice",
    STAGE + 'tool_semantics = { plan = [""] }': "tool_semantics.plan[0]: empty",
    STAGE + "handoff_notes = {}": "handoff_notes.escalation_note: is required",
    STAGE + 'classifier = "judge"': "classifier: [routes.r.classifier]",
    f'type = "auto"\n{TIERS}confidence_threshold = 0.5': "confidence_threshold: unknown key",
    composite("threshold_step = 0"): 'classifier.classify_trigger: "user_turn"',
    composite().replace("stage = {", 'stage = { picker = "capable_first",'): "stage.picker: unknown key",
    ADVISOR + 'gate_trigger = "pattern"': "gate_trigger_pattern: is required",
    ADVISOR + 'gate_trigger_pattern = "x"': "gate_trigger_pattern: has no effect",
    ADVISOR + 'gate_trigger = "pattern"\ngate_trigger_pattern = "("': "gate_trigger_pattern: missing )",
    ADVISOR + "max_reviews = 0": "max_reviews: >= 1",
    ADVISOR + "transcript_max_chars = 255": "transcript_max_chars: >= 256",
    SUBAGENTS + RANDOM: 'subagents.type: "passthrough", "llm_classifier"',
    SUBAGENTS + CAPABILITY: "subagents.mode: custom",
    SUBAGENTS + CUSTOM + 'classify_trigger = "user_turn"': "subagents.classify_trigger: no user turns",
    SUBAGENTS + CUSTOM + 'classify_trigger = "new_session"\nmessage_hash_fallback = true': (
        "subagents.message_hash_fallback: remove"
    ),
}
_CLIENTS = {
    'api_key_env = "UNSET_CLOUD_KEY"': "api_key_env: UNSET_CLOUD_KEY is unset",
    'api_key_env = "PATH"\nforward_auth = true': "forward_auth: remove either",
    'api_key = "x"': "api_key: did you mean api_key_env?",
    "timeout_ms = 0": "timeout_ms: >= 1",
    "extra_headers = { n = 1 }": "extra_headers.n: put it in quotes",
    'extra_headers = { n = "a\\nb" }': "extra_headers: cannot carry",
    'extra_headers = { Authorization = "x" }': "extra_headers.Authorization: remove it",
    'forward_auth = true\nextra_headers = { chatgpt-account-id = "x" }': "extra_headers.chatgpt-account-id: remove it",
}


def _on_second_client(text, name):
    return text.replace(f'"{name}"\nllm_client = "mock"', f'"{name}"\nllm_client = "other"') + SECOND_CLIENT


def _as_weak(text, name):
    return text.replace(f'id = "{name}"', 'id = "weak"')


MISTAKES = [
    *((config_text(route), f"routes.r.{expected}".replace("r.../", "")) for route, expected in _ROUTES.items()),
    *((config_text(PASSTHROUGH, client=keys), f"llm_clients.mock.{expected}") for keys, expected in _CLIENTS.items()),
    (GOOD.replace("version = 1", "version = 2"), "schema_version: use one of: 1"),
    ('fallback_client = "mok"\n' + GOOD, 'fallback_client: did you mean "mock"?'),
    (GOOD.replace("[routes.r]", "[route.r]"), "route: did you mean routes?"),
    (GOOD.replace("[routes.r]", "[[routes.r]]"), "routes.r: single brackets"),
    (GOOD.replace("[routes.r]", '[routes."r "]'), 'routes."r ": stray spaces'),
    (GOOD.replace('id = "r"', 'id = "r "'), "routes.r.id: stray spaces"),
    (GOOD.replace("http://", ""), "llm_clients.mock.base_url: whole http(s) URL"),
    (GOOD.replace('"openai_chat"', '"openai-chat"'), 'llm_clients.mock.format: did you mean "openai_chat"?'),
    (GOOD + SECOND_CLIENT + 'extra_headers = { x-api-key = "x" }', "llm_clients.other.extra_headers.x-api-key: remove"),
    (config_text(PASSTHROUGH, weak='reasoning_effort = ""'), "targets.weak.reasoning_effort: blank"),
    (
        _on_second_client(config_text(PASSTHROUGH, weak='reasoning_effort = "low"'), "weak"),
        "targets.weak.reasoning_effort: Anthropic",
    ),
    (_as_weak(config_text(PASSTHROUGH, third="extra_body = { a = 1 }"), "third"), "targets.third: extra_body"),
    (_as_weak(_on_second_client(config_text(RANDOM), "strong"), "strong"), "routes.r: on two clients"),
    (_as_weak(config_text(RANDOM, strong='system_prompt = "x"'), "strong"), "routes.r: system_prompt"),
    (_as_weak(config_text(ADVISOR, weak='system_prompt = "x"'), "judge"), "routes.r: with the judge"),
    (
        _on_second_client(config_text(RANDOM, client="forward_auth = true"), "strong") + "forward_auth = true",
        "routes.r: both OpenAI and Anthropic",
    ),
]
