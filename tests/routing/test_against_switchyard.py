"""The same configs and seeded conversations, through this gateway and through Switchyard itself.

Runs where `nemo-switchyard` 0.3.0 is installed.
"""

import random
from contextlib import asynccontextmanager

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.config_mistakes import MISTAKES
from support.gateway import CHAT, Callers
from support.routing import (
    ADVISOR,
    CAPABILITY,
    CLASSIFIER,
    CUSTOM,
    STAGE,
    TIERS,
    assistant,
    composite,
    config_text,
    rating,
    session,
    tool_use,
    user,
    vote,
)
from support.upstreams import Call

switchyard = pytest.importorskip("switchyard_rust.server")

RATINGS = [rating(0.2), rating(0.5), rating(0.55, "UNC-1", "uncertain"), rating(0.9, "LIM-1", "unsupported"), "?"]
GROUPS = ['{"group": "deep"}', '{"group": "fast"}', '{"group": "any"}', '{"group": "judge"}', '{"group": 1}']
REVIEWS = ["APPROVE", "REDO: again", "perhaps"]
NOTES = 'handoff_notes = { escalation_note = "UP", deescalation_note = "DOWN" }\n'
ROUTES = {
    "capability": (CAPABILITY + "threshold_step = 0.125", RATINGS),
    "user_turn": (CAPABILITY + 'classify_trigger = "user_turn"', RATINGS),
    "new_session": (CAPABILITY + 'classify_trigger = "new_session"\nmessage_hash_fallback = true', RATINGS),
    "escalation": (CLASSIFIER + "escalation = {}", [vote(True), vote(False), vote(False), "?"]),
    "custom": (CUSTOM, GROUPS),
    "auto": ('type = "auto"\n' + TIERS, ["?"]),
    "stage": (STAGE.replace("0.5", "0.3").replace("efficient_first", "capable_first") + NOTES, ["?"]),
    "stage_judge": (STAGE + 'recent_turn_window = 5\nclassifier = { target = "judge", base_threshold = 0.5 }', RATINGS),
    "composite": (composite(), RATINGS),
    "composite_once": (composite('classify_trigger = "new_session", message_hash_fallback = true'), RATINGS),
    "plan_execute": ('type = "plan_execute"\nhandoff_prompt = "GO"\n' + TIERS, ["?"]),
    "advisor": (ADVISOR + "max_reviews = 2\ngate_stall_turns = 4\ngate_min_tool_results = 1", REVIEWS),
    "subagents": (f'{STAGE}[routes.r.subagents]\n{CUSTOM}classify_trigger = "new_session"', GROUPS),
}
TOOLS = ["read", "Edit", "write", "todowrite", "search", "bash", "bash", "bash"]
COMMANDS = ["ls -la", "pytest -q", "git diff", "sed -i s/a/b/ x.py", "echo a > b", "rg foo | head", "make"]
OUTPUTS = [
    *["ok"] * 8,
    *("", "5 passed", "2 passed, 1 failed", "exit code 1", "out of memory", "x: command not found"),
    *("ValueError: row 1 in /a/b.py", "ValueError: row 72 in /c/d.py", "error[E0308]: mismatched types"),
]


@asynccontextmanager
async def reference(config, tmp_path):
    (tmp_path / "reference.toml").write_text(config)
    server = switchyard.Server(tmp_path / "reference.toml")
    try:
        async with aiohttp.ClientSession() as http:
            yield Callers(f"http://127.0.0.1:{server.port}", http)
    finally:
        server.close()


def turns(draw):
    for number in range(30):
        history = [user(f"task {number}")]
        child = session(str(number), x_claude_code_agent_id="child")
        for _ in range(10):
            yield history, draw.choice([session(str(number))] * 4 + [child]) if number % 5 else {}
            if draw.random() < 0.2:
                history = [*history, assistant("done"), user("and now this")]
            else:
                history = [*history, *tool_use(draw.choice(TOOLS), draw.choice(OUTPUTS), command=draw.choice(COMMANDS))]


@pytest.mark.parametrize("name", ROUTES)
async def test_the_same_models_are_called_in_the_same_order(serve, models, tmp_path, name):
    (route, verdicts), draw = ROUTES[name], random.Random(name)
    ours = (await serve(route)).callers
    async with reference(config_text(route, models.url), tmp_path) as theirs:
        story = []
        for messages, headers in turns(draw):
            verdict = draw.choice(verdicts)
            models.say(judge=verdict, weak=draw.choice(["text", [Call("c", "read", "{}")]]))
            outcomes = []
            for callers in (ours, theirs):
                models.received.clear()
                body = {"model": "r", "messages": messages}
                reply = await callers.send("POST", "/v1/chat/completions", headers, json=body)
                ending = [word for word in ("UP", "DOWN", "GO") if word in str(models.last["messages"][-1])]
                outcomes.append((reply.headers["x-model-router-selected-model"], models.called, ending))
            story.append(f"{headers} {len(messages)} {messages[-1]['content']!r} {verdict[-22:]!r} {outcomes}")
            assert outcomes[0] == outcomes[1], "\n".join(story[-10:])


@pytest.mark.parametrize("route", [CAPABILITY, STAGE, ADVISOR])
async def test_every_metric_and_stat_of_theirs_is_ours_too(serve, models, tmp_path, route):
    models.say(judge="REDO")
    ours, series, stats = (await serve(route)).callers, [], []
    async with reference(config_text(route, models.url), tmp_path) as theirs:
        for callers in (ours, theirs):
            await callers.send("POST", "/v1/chat/completions", json={"model": "r", "messages": [user(CHAT)]})
            families = text_string_to_metric_families((await callers.send("GET", "/metrics")).text)
            samples = [sample for family in families for sample in family.samples if sample.name != "target_info"]
            series.append({(sample.name, *sorted({*sample.labels} - {"otel_scope_name"})) for sample in samples})
            stats.append((await callers.send("GET", "/v1/stats")).json)
    # Their registry belongs to the process, so it still holds the other algorithms' series.
    assert {
        entry for entry in series[1] - series[0] if not any(w in entry[0] for w in ("stage", "advisor", "classifier"))
    } == set()
    assert set(stats[0]) == set(stats[1]) | {"cloud", "savings"}
    assert [stats[0][key] for key in ("total_requests", "total_tokens")] == [
        stats[1]["total_requests"],
        stats[1]["total_tokens"],
    ]


# They load these three, and can then serve no request through the table at fault.
LOADED_ANYWAY = ("targets: is empty", "cannot carry", "x-api-key: remove")
REFUSED = [pytest.param(text, id=expected) for text, expected in MISTAKES if not expected.endswith(LOADED_ANYWAY)]


@pytest.mark.parametrize("text", REFUSED)
def test_what_we_refuse_they_refuse(tmp_path, text):
    (tmp_path / "reference.toml").write_text(text)
    with pytest.raises(switchyard.ServerConfigError):
        switchyard.Server(tmp_path / "reference.toml").close()
