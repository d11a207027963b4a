import asyncio
import copy
import json
import threading
from types import SimpleNamespace

import pytest

from minicpm_runtime import Agent, BusyError, ContextOverflowError, DeviceLostError, UnavailableError, run_agent
from minicpm_runtime.core.conversation import NamedTool
from minicpm_runtime.core.events import Finished, Prefill, ReasoningDelta, TextDelta, Usage
from support.played_model import UNTIL_CANCELLED, PlayedModel, calls, fails, says

SYSTEM = {"role": "system", "content": "Be brief."}
ADD = ("add", {"a": 1, "b": 2})


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def roles(messages):
    return [message["role"] for message in messages]


def answers(messages):
    return [message["content"] for message in messages if message["role"] == "tool"]


def recording(ran, failing=()):
    def note(text: str):
        ran.append(text)
        if text in failing:
            raise ValueError(f"cannot note {text}")
        return "noted"

    return note


def test_events_come_in_order_with_their_round(style):
    first = [Prefill(5, 10), ReasoningDelta("hm"), TextDelta("Adding."), *calls(ADD, ("add", {"a": 3, "b": 4}))]
    run = Agent(model=PlayedModel(first, says("3 and 7")), tools=[add]).run("Add")
    events = style.read(run)
    assert [(event.type, event.round) for event in events] == [
        *((kind, 0) for kind in ("turn_start", "prefill", "reasoning", "text", "tool_call", "tool_call", "turn_end")),
        *((kind, 0) for kind in ("tool_start", "tool_end", "tool_start", "tool_end")),
        *((kind, 1) for kind in ("turn_start", "text", "turn_end")),
    ]
    turn_end, tool_start, tool_end = events[6:9]
    assert turn_end.result.finish_reason == "tool_calls"
    assert tool_start.call == tool_end.call == turn_end.result.message["tool_calls"][0]
    assert tool_end.message == {"role": "tool", "tool_call_id": "call_0", "name": "add", "content": "3"}
    assert (tool_end.is_error, tool_end.details) == (False, None)


def test_the_result_sums_up_the_run(style):
    model = PlayedModel(calls(ADD), says("It is 3."))
    agent = Agent(model=model, instructions="Be brief.", tools=[add])
    result = style.result(agent.run("1 + 2?"))
    assert (result.finish_reason, result.content, result.rounds, result.limit) == ("stop", "It is 3.", 2, None)
    assert result.usage == Usage(20, 8, 6, 2)
    assert roles(result.messages) == ["user", "assistant", "tool", "assistant"]
    assert agent.messages == [SYSTEM, *result.messages]
    assert model.requests[1].messages[-1].parts[0].parts[0].text == "3"
    assert model.requests[0].tools == model.requests[1].tools != []


@pytest.mark.parametrize(("reason", "limit"), [("max_tokens", "max_new_tokens"), ("context", "context")])
def test_running_out_of_room_names_the_limit(reason, limit):
    result = Agent(PlayedModel(says("So far", reason))).run("Go").result()
    assert (result.finish_reason, result.limit, result.content) == ("length", limit, "So far")


@pytest.mark.parametrize(("options", "rounds"), [({}, 8), ({"max_rounds": 2}, 2)])
def test_max_rounds_ends_with_every_call_answered(options, rounds):
    result = Agent(PlayedModel(*[calls(ADD)] * 9), tools=[add], **options).run("Go").result()
    assert (result.finish_reason, result.rounds) == ("max_rounds", rounds)
    assert answers(result.messages) == ["3"] * rounds


@pytest.mark.parametrize("error", [ContextOverflowError(9000, 8192), DeviceLostError("gone")])
def test_a_failure_is_raised_by_both_and_keeps_what_was_done(style, error):
    agent = Agent(PlayedModel(calls(ADD), fails(error), says("Back")), tools=[add])
    run = agent.run("Go")
    with pytest.raises(type(error)) as from_loop:
        style.read(run)
    with pytest.raises(type(error)) as from_result:
        style.result(run)
    assert from_loop.value is from_result.value
    assert roles(agent.messages) == roles(run.messages) == ["user", "assistant", "tool"]
    assert agent.run("Again").result().content == "Back"


def test_a_run_with_no_reply_changes_nothing(style):
    agent = Agent(PlayedModel(fails(ContextOverflowError(9, 8)), [UNTIL_CANCELLED]), "Be brief.")
    with pytest.raises(ContextOverflowError):
        style.result(agent.run("Too long"))
    run = agent.run("Never mind")
    run.cancel()
    result = style.result(run)
    assert (result.finish_reason, result.messages, result.rounds) == ("cancelled", [], 0)
    assert agent.messages == [SYSTEM]


def test_a_tools_error_goes_to_the_model(style):
    run = Agent(PlayedModel(calls(("note", {"text": "x"})), says("Sorry")), tools=[recording([], "x")]).run("Go")
    (end,) = [event for event in style.read(run) if event.type == "tool_end"]
    assert (end.message["content"], end.is_error, type(end.details)) == ("cannot note x", True, ValueError)
    assert style.result(run).content == "Sorry"


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (("note", '{"text": "a'), "did not parse"),
        (("note", "[1]"), "did not parse"),
        (("erase", {}), "unknown tool 'erase'; the tools are: note"),
        (("note", {}), "'text' is a required property"),
        (("note", {"text": 5}), "argument text: 5 is not of type 'string'"),
        (("note", {"text": "a", "loud": True}), "'loud' was unexpected"),
    ],
)
def test_a_bad_call_never_runs(call, complaint):
    ran = []
    events = list(Agent(PlayedModel(calls(call), says("Oh")), tools=[recording(ran)]).run("Go"))
    (end,) = [event for event in events if event.type.startswith("tool_") and event.type != "tool_call"]
    assert (ran, end.is_error) == ([], True)
    assert complaint in end.message["content"]


def test_a_repeated_failure_is_refused_until_something_succeeds():
    ran = []
    texts = ["x", "x", "y", "x", "fine", "x"]
    model = PlayedModel(*(calls(("note", {"text": text})) for text in texts), says("Done"))
    result = Agent(model, tools=[recording(ran, "xy")]).run("Go").result()
    assert ran == ["x", "y", "fine", "x"]
    assert ["already failed" in answer for answer in answers(result.messages)] == [0, 1, 0, 1, 0, 0]


def test_a_repeat_is_known_whatever_the_order_of_arguments():
    def divide(a: int, b: int):
        return a / b

    model = PlayedModel(calls(("divide", {"a": 1, "b": 0}), ("divide", {"b": 0, "a": 1})), says("No"))
    assert "already failed" in answers(Agent(model, tools=[divide]).run("Go").result().messages)[1]


def test_calls_run_one_at_a_time_in_order(style):
    log = []

    async def nap(name: str, seconds: float):
        log.append(f"{name} starts")
        await asyncio.sleep(seconds)
        log.append(f"{name} ends")

    model = PlayedModel(calls(("nap", {"name": "a", "seconds": 0.03}), ("nap", {"name": "b", "seconds": 0})), says("."))
    style.result(Agent(model, tools=[nap]).run("Go"))
    assert log == ["a starts", "a ends", "b starts", "b ends"]


def test_the_run_waits_for_the_loop_at_each_step(style):
    ran, seen = [], []
    model = PlayedModel(calls(("note", {"text": "a"}), ("note", {"text": "b"})), says("Done"))
    agent = Agent(model, tools=[recording(ran)])

    def look(event):
        if event.type in ("turn_end", "tool_end"):
            seen.append((len(ran), len(model.requests), len(agent.messages)))

    style.read(agent.run("Go"), look)
    assert seen == [(0, 1, 2), (1, 1, 3), (2, 1, 4), (2, 2, 5)]


async def test_awaiting_the_result_elsewhere_does_not_hurry_the_loop():
    ran, seen = [], []
    run = Agent(PlayedModel(calls(("note", {"text": "a"})), says("Done")), tools=[recording(ran)]).run("Go")
    waiter = asyncio.ensure_future(run)
    async for event in run:
        if event.type == "turn_end":
            await asyncio.sleep(0.05)
            seen.append(len(ran))
    assert seen == [0, 1]
    assert (await waiter).content == "Done"


@pytest.mark.parametrize("way", ["cancel", "signal", "agent's signal", "break", "dispose"])
def test_cancelling_stops_the_reply_and_keeps_its_start(style, way):
    signal, agents_signal = threading.Event(), asyncio.Event()
    agent = Agent(PlayedModel([TextDelta("Once"), UNTIL_CANCELLED]), signal=agents_signal)
    run = agent.run("Tell a story", signal=signal)
    ways = {"cancel": run.cancel, "signal": signal.set, "agent's signal": agents_signal.set, "dispose": agent.dispose}
    style.read(run, lambda event: event.type == "text" and ways.get(way, lambda: True)())
    assert not agent.running
    assert [message["content"] for message in agent.messages] == ["Tell a story", "Once"]
    result = style.result(run)
    assert (result.finish_reason, result.content) == ("cancelled", "Once")


@pytest.mark.parametrize("at", ["tool_call", "turn_end", "tool_start"])
def test_leaving_before_the_tools_answers_them_as_not_run(style, at):
    ran = []
    model = PlayedModel(calls(("note", {"text": "a"}), ("note", {"text": "b"})), says("Hello"))
    agent = Agent(model, tools=[recording(ran)])
    run = agent.run("Go")
    style.read(run, lambda event: event.type == at)
    assert agent.run("Next").result().content == "Hello"
    assert ran == []
    assert ["not run" in answer for answer in answers(agent.messages)] == [True, True]
    assert run.result().finish_reason == "cancelled"


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_a_running_tool_sees_the_cancel(style, kind):
    started, noticed = threading.Event(), threading.Event()

    def plain(arguments, context):
        started.set()
        if context.signal.wait(30):
            noticed.set()

    async def asynchronous(arguments, context):
        started.set()
        try:
            await asyncio.sleep(30)
        finally:
            if context.signal.is_set():
                noticed.set()

    tool = {"name": "work", "execute": plain if kind == "plain" else asynchronous}
    run = Agent(PlayedModel(calls(("work", {}), ("work", {}))), tools=[tool]).run("Go")
    threading.Thread(target=lambda: started.wait(30) and run.cancel()).start()
    result = style.result(run)
    assert noticed.wait(30)
    first, second = answers(result.messages)
    assert "may have partly completed" in first and "not run" in second
    assert result.finish_reason == "cancelled"


def test_ctrl_c_in_a_tool_leaves_a_valid_conversation():
    ran = []

    def work():
        ran.append(1)
        raise KeyboardInterrupt

    agent = Agent(PlayedModel(calls(("work", {}), ("work", {}))), tools=[work])
    with pytest.raises(KeyboardInterrupt):
        agent.run("Go").result()
    first, second = answers(agent.messages)
    assert "may have partly completed" in first and "not run" in second
    assert (ran, agent.running) == ([1], False)


async def test_a_timeout_cancels_the_run():
    agent = Agent(PlayedModel([TextDelta("Once"), UNTIL_CANCELLED]))
    run = agent.run("Go")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(run, 0.05)
    assert (await run).finish_reason == "cancelled"
    assert agent.messages[-1]["content"] == "Once"


async def test_blocking_on_a_run_that_this_loop_awaits_is_an_error_not_a_hang():
    run = Agent(PlayedModel([UNTIL_CANCELLED])).run("Go")
    waiter = asyncio.ensure_future(run)
    await asyncio.sleep(0.01)
    with pytest.raises(RuntimeError, match="use await"):
        run.result()
    run.cancel()
    assert (await waiter).finish_reason == "cancelled"


def test_one_run_at_a_time():
    agent = Agent(PlayedModel([UNTIL_CANCELLED]))
    assert not agent.running
    run = agent.run("One")
    assert agent.running
    for attempt in (lambda: agent.run("Two"), agent.reset, agent.prime):
        with pytest.raises(BusyError):
            attempt()
    run.cancel()
    assert not agent.running


def test_a_saved_conversation_is_restored():
    first_model, second_model = PlayedModel(calls(ADD), says("3"), says("Yes")), PlayedModel(says("Yes"))
    agent = Agent(first_model, "Be brief.", tools=[add])
    agent.run("1 + 2?").result()
    system, *rest = json.loads(json.dumps(agent.messages))
    restored = Agent(model=second_model, instructions=system["content"], tools=[add], messages=rest)
    assert agent.run("Sure?").result() == restored.run("Sure?").result()
    assert first_model.requests[-1] == second_model.requests[-1]
    assert len(rest) == 4


@pytest.mark.parametrize("instructions", [None, "Be brief."])
def test_a_conversation_is_restored_whole(instructions):
    assert Agent(PlayedModel(), instructions, messages=[SYSTEM]).messages == [SYSTEM]


def test_calls_left_open_by_a_save_are_answered_not_rerun():
    ran = []
    agent = Agent(PlayedModel(calls(*[("note", {"text": text}) for text in "abc"])), tools=[recording([])])
    for event in agent.run("Go"):
        if event.type == "tool_end":
            saved = json.dumps(agent.messages)
            break
    restored = Agent(PlayedModel(says("Hello")), tools=[recording(ran)], messages=json.loads(saved))
    restored.run("Still there?").result()
    assert roles(restored.messages) == ["user", "assistant", "tool", "tool", "tool", "user", "assistant"]
    done, maybe, never = answers(restored.messages)
    assert (ran, done) == ([], "noted") and "may have partly completed" in maybe and "not run" in never


def test_the_caller_can_answer_an_open_call():
    open_call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "add", "arguments": {}}}]}
    agent = Agent(PlayedModel(says("Thanks")), messages=[{"role": "user", "content": "Go"}, open_call])
    agent.run({"role": "tool", "tool_call_id": "1", "content": "3"}).result()
    assert answers(agent.messages) == ["3"]


@pytest.mark.parametrize(("given", "options"), [([SYSTEM], {}), ("Go", {"signal": True})])
def test_a_run_refuses_wrong_types_at_once(given, options):
    with pytest.raises(TypeError, match=r"one message|threading\.Event"):
        Agent(PlayedModel()).run(given, **options)


def test_the_conversation_can_be_edited_and_reset():
    model = PlayedModel(says("A"), says("B"), says("C"))
    agent = Agent(model, "Be brief.")
    agent.run("One").result()
    agent.messages[1]["content"] = "Edited"
    agent.run({"role": "user", "content": [{"type": "text", "text": "Two"}]}).result()
    assert [message.parts[0].text for message in model.requests[1].messages] == ["Be brief.", "Edited", "A", "Two"]
    agent.messages = agent.messages[:3]
    agent.run("Three").result()
    assert len(model.requests[2].messages) == 4
    agent.reset()
    assert agent.messages == [SYSTEM]


def test_a_runs_options_add_to_the_agents():
    model = PlayedModel(says("A"), says("B"))
    agent = Agent(model, tools=[add], max_new_tokens=50, enable_thinking=False)
    agent.run("One", max_new_tokens=7, stop_strings=["."], tools=[recording([])]).result()
    agent.run("Two").result()
    assert [(r.max_tokens, r.thinking, r.stop, [tool.name for tool in r.tools]) for r in model.requests] == [
        (7, False, ["."], ["add", "note"]),
        (50, False, [], ["add"]),
    ]


def test_a_forced_call_applies_to_the_first_reply_only():
    model = PlayedModel(calls(ADD), says("3"))
    Agent(model, tools=[add], tool_choice="add").run("Go").result()
    assert [request.tool_choice for request in model.requests] == [NamedTool("add"), "auto"]


def test_a_run_waits_for_priming_and_cancelling_it_stops_both(style):
    model = PlayedModel([UNTIL_CANCELLED])
    agent = Agent(model, "Be brief.")
    priming, run = agent.prime(), agent.run("Go")
    run.cancel()
    assert style.result(run).finish_reason == style.result(priming).finish_reason == "cancelled"
    assert (len(model.requests), agent.messages) == (1, [SYSTEM])


def test_dispose_frees_only_a_session_of_the_agents_own():
    model = PlayedModel(says("Open"))
    with Agent(model) as agent:
        pass
    for attempt in (lambda: agent.run("Go"), model.sessions[0].generate([SYSTEM]).result):
        with pytest.raises(UnavailableError, match="disposed"):
            attempt()
    session = model.create_session()
    Agent(model=session).dispose()
    assert session.generate([SYSTEM]).result().message["content"] == "Open"


def test_run_agent_never_changes_the_history(style):
    history = [SYSTEM, {"role": "user", "content": "1 + 2?"}]
    before = copy.deepcopy(history)
    result = style.result(run_agent(PlayedModel(calls(ADD), says("3")).create_session(), history, tools=[add]))
    assert history == before
    assert roles(result.messages) == ["assistant", "tool", "assistant"]


def test_any_model_with_sessions_can_be_driven():
    class OtherTurn(list):
        def result(self):
            return self.outcome

    def generate(history, **options):
        call = {"id": "1", "function": {"name": "add", "arguments": {"a": 1, "b": "two"}}}
        asking = history[-1]["role"] == "user"
        message = {"role": "assistant", **({"tool_calls": [call]} if asking else {"content": history[-1]["content"]})}
        turn = OtherTurn([SimpleNamespace(type="text", text="")])
        usage = SimpleNamespace(prompt_tokens=2)
        turn.outcome = SimpleNamespace(finish_reason="tool_calls" if asking else "stop", message=message, usage=usage)
        return turn

    model = SimpleNamespace(create_session=lambda: SimpleNamespace(generate=generate))
    with Agent(model, tools=[add]) as agent:
        result = agent.run("Go").result()
    assert (result.content, result.usage.prompt_tokens) == ("argument b: 'two' is not of type 'integer'", 4)


def test_calls_in_a_reply_that_was_cut_short_are_dropped():
    cut = [*calls(ADD)[:-1], Finished("max_tokens", Usage())]
    result = Agent(PlayedModel(cut), tools=[add]).run("Go").result()
    assert (result.finish_reason, roles(result.messages)) == ("length", ["user", "assistant"])
    assert "tool_calls" not in result.messages[-1]


@pytest.mark.parametrize(
    ("arguments", "error", "complaint"),
    [
        ({"tools": [add, add]}, ValueError, "two tools are named 'add'"),
        ({"tools": [{"name": "idle"}]}, TypeError, "execute"),
        ({"max_rounds": 0}, ValueError, "at least 1"),
        ({"max_tokens": 5}, TypeError, "did you mean 'max_new_tokens'"),
        ({"model": "minicpm5-1b@f16"}, TypeError, "loaded model"),
    ],
)
def test_mistakes_are_refused_at_once(arguments, error, complaint):
    with pytest.raises(error, match=complaint):
        Agent(**{"model": PlayedModel(), **arguments})
