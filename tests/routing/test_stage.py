"""`stage_router`, `auto`, `composite` and `plan_execute`."""

import pytest

from minicpm_runtime.core.conversation import ToolCall
from minicpm_runtime.gateway.routing.library import Decider, parse_config, read_request
from minicpm_runtime.gateway.strategies.signals import read_signals
from minicpm_runtime.gateway.strategies.tool_kinds import ToolSemantics, kind_of
from support.gateway import MESSAGES
from support.routing import (
    STAGE,
    TIERS,
    assistant,
    composite,
    config_text,
    rating,
    session,
    system,
    text_of,
    tool_use,
    user,
)

TASK = [user("task")]
DEEP = [*TASK, *[assistant("hm"), user("go on")] * 3]
CRISIS = [*TASK, *tool_use("bash", "Out of memory")]
STRUGGLING = [*DEEP, *tool_use("read", "No such file or directory")]
PRODUCING = [*TASK, *tool_use("edit")]
PLAN_EXECUTE = 'type = "plan_execute"\n' + TIERS


def signals(messages, window=3):
    return read_signals(read_request({"model": "r", "messages": messages}), window, ToolSemantics().kinds())


@pytest.mark.parametrize(
    ("severity", "outputs"),
    {
        1.0: ["CUDA out of memory", "MemoryError", "fork: Cannot allocate memory"],
        0.7: [
            *("Traceback (most recent call last):", "Connection refused", "ECONNREFUSED", "ImportError: x"),
            *("ModuleNotFoundError: x", "No module named x", "x: command not found", "sh: x: not found\n"),
            *("AssertionError", "ValueError: x", "SyntaxError: x", "timed out", "TimeoutError", "timeout expired"),
            *("deadline exceeded", "FileNotFoundError: x", "No such file or directory", "File does not exist."),
            *("error[E0308]: mismatched types", "TypeError: x\n    at f (a.js:1:2)", "a.py: patch does not apply"),
            "panic: runtime error: index out of range\n\ngoroutine 1 [running]:",
        ],
        0.3: ["returned non-zero", "Exit code: 2", "exit status 1", "Process exited with code 127"],
        0.0: ["exit code: 0", "not found here", "TypeError: is a class", "panic: a word", "all good"],
    }.items(),
)
def test_severity(severity, outputs):
    found = {output: signals([*TASK, *tool_use("run", output)]).severity for output in outputs}
    assert found == dict.fromkeys(outputs, severity)


def test_the_window_counts_only_results_with_content():
    assert signals([*CRISIS, *tool_use("run", ""), *tool_use("run")], window=2).severity == 1
    assert signals([*CRISIS, *tool_use("run"), *tool_use("run")], window=2).severity == 0


@pytest.mark.parametrize(
    ("kind", "commands"),
    {
        "mutate": [
            *("echo a > b", "echo a>>b", "cat <<EOF", "x | tee a", "cd a && cp a b", "/bin/mv a b", "sudo rm a"),
            *("mkdir a", "touch a", "sed -i.bak s/a/b/ x", "perl -pi -e x", "awk -i inplace 1 x", "patch -p1"),
            *("git apply x", "git -C a am x", "git restore x", "ruff format", "prettier --write .", "gofmt -w ."),
            *("python -c 'open(a, b).write(c)'", "node -e 'fs.writeFileSync(a)'", "bash -lc 'rm a'"),
        ],
        "observe": ["cat a", "ls 2>/dev/null", "rg 'a > b; rm c'", "pytest 2>&1 | tail", "git diff", "sed -n 1p a"],
        None: ["pytest", "echo rm a", "git commit -m x", "black --check .", "catalogue", ""],
    }.items(),
)
def test_shell_commands(kind, commands):
    for argument in ("command", "cmd", "input"):
        calls = {c: tool_use("Bash", **{argument: c})[0]["tool_calls"][0]["function"]["arguments"] for c in commands}
        assert {c: kind_of(ToolCall("", "Bash", calls[c])) for c in commands} == dict.fromkeys(commands, kind)


def test_odd_shell_arguments():
    assert kind_of(ToolCall("", "shell", '{"command": ["bash", "-lc", "rm a"]}')) == "mutate"
    assert kind_of(ToolCall("", "shell", "rm a", freeform=True)) == "mutate"
    assert kind_of(ToolCall("", "shell", '{"command": "rm')) is None


@pytest.mark.parametrize(
    ("messages", "score"),
    [
        (TASK, 0),
        (DEEP, 0),
        ([system("not counted"), *DEEP], 0),
        ([*DEEP, assistant("hm")], 0.46),
        ([*DEEP, *tool_use("TodoWrite")], 0.46),
        (STRUGGLING, 0.76),
        (PRODUCING, -0.46),
        ([*DEEP, *tool_use("read"), *tool_use("write")], -0.24),
    ],
)
def test_score(messages, score):
    assert round(signals(messages).score, 2) == score


@pytest.mark.parametrize(
    ("first", "second", "repeated"),
    [
        ("ValueError: row 1 of /a/x.csv", "again\nValueError: row 22 of /b/y.csv", True),
        ("Traceback (most recent call last):\nKeyError: a", "Traceback (most recent call last):\nOSError: b", False),
        ("exit code 1", "exit code 1", False),
    ],
)
def test_the_same_hard_failure_twice(first, second, repeated):
    assert signals([*TASK, *tool_use("run", first), *tool_use("run", second)]).repeated_failure is repeated


@pytest.mark.parametrize(
    ("messages", "expected", "source"),
    [
        (TASK, "weak", "fall_open"),
        (PRODUCING, "weak", "fall_open"),
        (CRISIS, "strong", "override"),
        ([user("This Session is being continued from before")], "strong", "override"),
        ([*TASK, *tool_use("run", "timed out"), *tool_use("run", "timed out")], "strong", "override"),
        (STRUGGLING, "strong", "dimensions"),
    ],
)
async def test_auto(serve, models, messages, expected, source):
    site = await serve('type = "auto"\n' + TIERS)
    assert await site.who(messages) == expected
    assert f" by {source}:" in site.why and models.called == [expected]


async def test_an_error_flag_is_a_hard_failure(serve):
    site = await serve(STAGE.replace("0.5", "0.4"))
    call = {"type": "tool_use", "id": "t", "name": "run", "input": {}}
    history = [*TASK, assistant([call]), user([{"type": "tool_result", "tool_use_id": "t", "is_error": True}])]
    reply = await site.callers.post(MESSAGES, {"model": "r", "max_tokens": 9, "messages": history})
    assert reply.json["model"] == "strong"


async def test_a_hold_lasts_its_turns_for_one_agent_of_one_session(serve):
    site = await serve(STAGE)
    await site.ask(CRISIS, session())
    assert await site.who(TASK, session(x_switchyard_agent_id="another")) == "weak"
    assert await site.several(3, TASK, session()) == ["strong", "strong", "weak"]
    await site.ask(CRISIS)
    assert await site.who(TASK) == "weak"
    await site.ask(CRISIS, session(x_dynamo_session_final="1"))
    assert await site.who(TASK, session()) == "weak"


@pytest.mark.parametrize(
    ("outputs", "expected"),
    [
        (["5 passed, 0 failed"], "weak"),
        (["ValueError: x", "5 passed", "done"], "weak"),
        (["5 passed, 10 failed"], "strong"),
        (["5 passed\nerror: teardown"], "strong"),
        (["5 passed", "exit code 1"], "strong"),
    ],
)
async def test_passing_tests_end_a_hold(serve, outputs, expected):
    site = await serve(STAGE)
    await site.ask(CRISIS, session())
    assert await site.who([*TASK, *(m for output in outputs for m in tool_use("run", output))], session()) == expected


def test_a_hold_expires_after_an_idle_hour():
    times = iter([0, 3599, 7200])
    decider = Decider(parse_config(config_text(STAGE)), clock=lambda: next(times))
    plans = [
        decider.decide(read_request({"model": "r", "messages": m}), headers=session()) for m in (CRISIS, TASK, TASK)
    ]
    assert [plan.attempts[0][0].id for plan in plans] == ["strong", "strong", "weak"]


async def test_the_operators_own_tools_count(serve):
    route = STAGE.replace("0.5", "0.4") + 'tool_semantics = { mutate = ["Deploy"], new = ["ask"], plan = ["think"] }'
    site = await serve(route.replace("efficient_first", "capable_first"))
    whys = []
    for name in ("deploy", "ASK", "think"):
        await site.ask([*DEEP, *tool_use(name)])
        whys.append(site.why.split(":")[0])
    assert whys == ["efficient by dimensions", "capable by fall_open", "capable by dimensions"]


@pytest.mark.parametrize(("only", "when_held"), [("true", "task"), ("false", "task\nUP")])
async def test_handoff_notes(serve, models, only, when_held):
    keys = f'escalation_note = "UP", deescalation_note = "DOWN", only_on_wrong_signal_escalation = {only}, other = 1'
    site = await serve(STAGE.replace("0.5", "0.4") + f"handoff_notes = {{ {keys} }}")
    endings = []
    for messages, headers in [(TASK, None), (PRODUCING, None), (CRISIS, session()), (TASK, session())]:
        await site.ask(messages, headers)
        assert models.last["messages"][-1]["role"] == "user"
        endings.append(text_of(models.last["messages"][-1]).replace("\n\n", "\n"))
    assert endings == ["task", "DOWN", "UP", when_held]


@pytest.mark.parametrize(
    ("verdict", "expected", "source"),
    [
        (rating(0), "strong", "llm-classifier"),
        (rating(1), "weak", "llm-classifier"),
        ("unusable", "weak", "fall_open"),
        (500, "strong", "llm-classifier"),
    ],
)
async def test_the_stage_judge_speaks_only_when_the_signals_do_not(serve, models, verdict, expected, source):
    site = await serve(STAGE + 'classifier = { target = "judge", base_threshold = 0.5, session_affinity = true }')
    models.say(judge=verdict)
    assert await site.several(2, TASK, session()) == [expected] * 2
    assert f" by {source}:" in site.why
    assert await site.who(CRISIS) == "strong"
    assert models.called.count("judge") == 2


async def test_tier_prompts_of_older_files_apply_to_their_route(serve, models):
    site = await serve(STAGE + 'capable_system_prompt = "Big."\nefficient_system_prompt = "Small."')
    await site.ask(TASK)
    await site.ask(CRISIS)
    assert [received.body["messages"][0] for received in models.received] == [system("Small."), system("Big.")]


async def test_a_composite_verdict_is_the_default_tier_until_the_next(serve, models):
    site = await serve(composite())
    models.say(judge=("unusable", rating(0), "unusable", rating(1)))
    assert await site.several(3, TASK, session()) == ["weak", "strong", "strong"]
    assert await site.who(PRODUCING, session()) == "strong"
    assert await site.who(TASK, session()) == "weak"
    assert await site.who(CRISIS, session()) == "strong"
    assert models.called.count("judge") == 4


async def test_composite_can_hash_the_first_message_on_user_turns(serve, models):
    site = await serve(composite('classify_trigger = "user_turn", message_hash_fallback = true'))
    models.say(judge=(rating(0), rating(1)))
    assert [await site.who(messages) for messages in (TASK, PRODUCING)] == ["strong", "strong"]


async def test_plan_execute_hands_over_once_and_for_good(serve, models):
    keys = 'planning_prompt = "PLAN"\nhandoff_prompt = "GO"\nplanner_reasoning_as_text = true'
    site = await serve(PLAN_EXECUTE + keys)
    assert await site.who([*TASK, *tool_use("bash", command="cat a")], session()) == "strong"
    assert models.last["messages"][0] == system("PLAN")
    call, result = tool_use("bash", command="rm a")
    changed = [*TASK, call | {"reasoning_content": "my plan"}, result]
    assert await site.who(changed, session()) == "weak"
    assert [text_of(message) for message in models.last["messages"]] == ["task", "my plan", "ok", "GO"]
    assert await site.who(changed, session()) == "weak"
    assert models.last["messages"] == changed
    assert await site.who(TASK, session(x_switchyard_session_final="yes")) == "weak"
    assert await site.who(TASK, session()) == "strong"


async def test_plan_execute_has_no_fallback(serve, models):
    site = await serve(PLAN_EXECUTE)
    models.say(strong=503)
    assert (await site.ask()).status == 503
    assert models.called == ["strong"] and models.last["messages"][0]["role"] == "system"
