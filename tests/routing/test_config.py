"""Config files: what loads, what is refused, and how the refusal reads."""

import pytest

from minicpm_runtime.core.errors import ConfigError
from minicpm_runtime.gateway.config.file import load_config, parse_config
from support.config_mistakes import MISTAKES, PASSTHROUGH
from support.routing import ADVISOR, CAPABILITY, CLASSIFIER, CUSTOM, STAGE, config_text, session, user


def mistakes_in(text):
    with pytest.raises(ConfigError) as refusal:
        parse_config(text, "my.toml")
    return str(refusal.value).splitlines()


@pytest.mark.parametrize(("text", "expected"), MISTAKES, ids=[expected for _, expected in MISTAKES])
def test_a_mistake_is_named_once_with_its_file_key_and_fix(text, expected):
    key, _, words = expected.partition(": ")
    (line,) = mistakes_in(text)
    assert line.startswith(f"my.toml: {key}: ") and words in line


def test_all_mistakes_are_reported_in_one_go():
    route = CAPABILITY.replace('"strong"', '"strnog"').replace("0.5", '"0.5"') + "promt = 'x'"
    text = config_text(route, client="max_retries = 11") + "[runtime]\ngpu_memory = 1"
    assert mistakes_in(text) == [
        "my.toml: runtime.gpu_memory: unknown key; did you mean gpu_memory_mb?",
        "my.toml: llm_clients.mock.max_retries: expected a whole number <= 10",
        "my.toml: routes.r.promt: unknown key; did you mean prompt?",
        'my.toml: routes.r.strong_target: "strnog" is not defined; did you mean "strong"?',
        "my.toml: routes.r.base_threshold: expected a number, got a string; write it without quotes",
    ]


@pytest.mark.parametrize(
    "keys",
    [
        'api_key = "CANARY"',
        'api_key_env = "sk-CANARY"',
        'api_key_env = "AKIACANARY0123456789"',
        'extra_headers = { authorization = "CANARY" }',
        'extra_headers = { "Authorization: CANARY" = "" }',
        'extra_headers = "CANARY"',
    ],
)
def test_a_pasted_key_is_never_repeated(keys):
    assert "CANARY" not in "".join(mistakes_in(config_text(PASSTHROUGH, client=keys)))


def test_no_file_and_an_empty_file_give_the_defaults():
    assert load_config(None) == parse_config("") == parse_config("schema_version = 1\n[targets]\n[routes]")
    assert load_config(None).runtime.vision_idle_seconds == 300


def test_only_local_targets_need_workers_and_the_files_routes_win():
    assert parse_config(config_text(PASSTHROUGH)).local_models == []
    text = '[targets.t]\nid = "small"\nllm_client = "runtime"\n[routes.m]\nid = "minicpm"\ntype = "noop"'
    config = parse_config(text).serving("extra")
    assert config.local_models == ["small", "extra"]
    assert {name: route.algorithm for name, route in config.routes.items()} == {
        "extra": "passthrough",
        "minicpm": "noop",
    }


def test_a_local_target_must_name_a_known_model():
    with pytest.raises(ConfigError, match=r'my.toml: targets.t.id: .* did you mean "minicpm5-1b@f16"'):
        parse_config('[targets.t]\nid = "minicpm5-1b"\nllm_client = "runtime"', "my.toml", ["minicpm5-1b@f16"])


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    text = config_text(CAPABILITY + 'prompt = """Zwei\nZeilen, schön"""')
    (tmp_path / "c.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_config(tmp_path / "c.toml") == parse_config(text)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "cannot read the config"),
        ("a = 1".encode("utf-16"), "save it as UTF-8"),
        (b"[runtime]\nadapter = vulkan", "line 2, column 11); text goes in quotes"),
        (b"```toml\n[runtime]\n```", "Markdown fence"),
        ("[runtime]\nadapter = “vulkan”".encode(), "straight quotes"),
        ("[runtime]\nadapter =\u00a0'vulkan'".encode(), "U+00A0"),
        (b"a = " + b"[" * 5000, "not valid TOML"),
    ],
    ids=["missing", "utf-16", "bare word", "fence", "curly quotes", "no-break space", "deep"],
)
def test_an_unreadable_file_names_the_cause(tmp_path, content, words):
    if content:
        (tmp_path / "c.toml").write_bytes(content)
    with pytest.raises(ConfigError, match=r"c\.toml") as refusal:
        load_config(tmp_path / "c.toml")
    assert words in str(refusal.value)


def test_an_inferred_escalation_mode_ignores_the_capability_keys():
    plain = parse_config(config_text(CLASSIFIER + 'mode = "escalation"\nescalation = {}'))
    assert parse_config(config_text(CAPABILITY + "recent_turn_window = 3\nescalation = {}")) == plain


def test_defaults():
    advisor, stage = (parse_config(config_text(route)).routes["r"] for route in (ADVISOR, STAGE))
    assert (advisor.max_reviews, advisor.transcript_max_chars, advisor.fail_open) == (1, 200_000, True)
    assert (stage.recent_turn_window, stage.capable_hold_turns) == (3, 2)
    client = parse_config(config_text(CUSTOM, client="")).clients["mock"]
    assert (client.max_retries, client.timeout_ms, client.trusted) == (2, None, False)


async def test_a_custom_route_of_switchyard_0_2_works_unchanged(serve, models):
    older = CUSTOM[: CUSTOM.index("models =")].replace('"fast"', '"weak"')
    site = await serve(older + 'classifier_target = "judge"\ntargets = ["weak", "strong"]\nsession_affinity = true')
    models.say(judge=('{"group": "strong"}', "unusable"))
    assert await site.several(2, [user("hi")], session()) == ["strong", "strong"]
    assert await site.who() == "weak"
