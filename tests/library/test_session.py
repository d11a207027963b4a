"""Turns over the real chat format, grammar, scheduler and prefix cache."""

import asyncio
import json
import threading
from dataclasses import dataclass

import pytest

from minicpm_runtime import (
    Agent,
    BusyError,
    ContextOverflowError,
    DeviceLostError,
    InvalidRequestError,
    UnavailableError,
    run_agent,
)
from minicpm_runtime.core.conversation import Sampling
from minicpm_runtime.core.profile import Profile

HELLO = [{"role": "user", "content": "Hello"}]
COUNTING = " ".join(map(str, range(1500)))  # too long to end before a test cancels it
ENDLESS = {"max_new_tokens": None}
PAGE = 16
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Weather.", "parameters": PARAMETERS}}
CALL = '<function name="weather"><param name="city">007</param><param name="days">3</param></function>'


def joined(events, kind):
    return "".join(event.text for event in events if event.type == kind)


def was_all_cached(result, before):
    return result.usage.cached_tokens >= before.usage.prompt_tokens + before.usage.completion_tokens - PAGE - 1


def test_events_come_in_order_and_join_to_the_message(scripted, style):
    session = scripted([f"<think>\nLook it up.\n</think>\n\nOne moment.\n{CALL}\n{CALL}"]).create_session()
    turn = session.generate([{"role": "user", "content": COUNTING[:2000]}], tools=[WEATHER])
    events, result = style.read(turn), style.result(turn)
    kinds = [event.type for event in events]
    assert kinds == sorted(kinds, key=["prefill", "reasoning", "text", "tool_call"].index)
    assert 0 < events[0].done < events[0].total == result.usage.prompt_tokens
    assert joined(events, "reasoning") == result.message["reasoning_content"] == "Look it up."
    assert joined(events, "text") == result.message["content"] == "One moment."
    assert [event.call for event in events[-2:]] == result.message["tool_calls"]
    assert result.finish_reason == "tool_calls"


def test_a_plain_reply(scripted, style):
    result = style.result(scripted(["<think>\nhm\n</think>\n\nHi there."]).create_session().generate(HELLO))
    assert (result.finish_reason, result.limit) == ("stop", None)
    assert result.message == {"role": "assistant", "content": "Hi there.", "reasoning_content": "hm"}
    assert 0 < result.usage.reasoning_tokens < result.usage.completion_tokens and result.usage.cached_tokens == 0
    assert min(result.timings.ttft_ms, result.timings.decode_ms, result.timings.tokens_per_second) > 0


def test_events_can_be_read_after_the_result(scripted):
    turn = scripted(["Hi there."]).create_session().generate(HELLO)
    assert turn.result().message["content"] == joined(turn, "text") == "Hi there."
    turn.cancel()
    assert turn.result().finish_reason == "stop"


def test_length_names_its_limit(scripted):
    session = scripted(lambda prompt: COUNTING, window=1100).create_session()
    default, short, endless = (session.generate(HELLO, **o).result() for o in ({}, {"max_new_tokens": 5}, ENDLESS))
    assert [(result.finish_reason, result.limit) for result in (default, short, endless)] == [
        ("length", "max_new_tokens"),
        ("length", "max_new_tokens"),
        ("length", "context"),
    ]
    assert (default.usage.completion_tokens, short.usage.completion_tokens) == (1024, 5)


def test_a_loop_ends_as_length_unless_the_guard_is_off(scripted):
    session = scripted(lambda prompt: "and so on " * 600).create_session()
    assert session.generate(HELLO, **ENDLESS).result().limit == "repetition"
    assert session.generate(HELLO, **ENDLESS, loop_guard=False).result().finish_reason == "stop"


def test_a_stop_string_is_left_out(scripted):
    result = scripted(["One. END Two."]).create_session().generate(HELLO, stop_strings=["x", " END"]).result()
    assert (result.finish_reason, result.message["content"], result.stop_string) == ("stop", "One.", " END")


@pytest.mark.parametrize(("thinking", "ending"), [(None, "assistant\n"), (True, "<think>\n"), (False, "</think>\n\n")])
def test_thinking_is_on_off_or_left_to_the_model(scripted, thinking, ending):
    prompts = []
    session = scripted(lambda prompt: prompts.append(prompt) or "Hi").create_session()
    result = session.generate(HELLO, enable_thinking=thinking, max_new_tokens=2).result()
    assert prompts[0].endswith(ending)
    assert bool(result.message["reasoning_content"]) == (thinking is True)


def test_thinking_has_a_budget(scripted):
    session = scripted([f"<think>\n{COUNTING[:300]}\n</think>\n\nDone"]).create_session()
    result = session.generate(HELLO, thinking_budget=10).result()
    assert (result.usage.reasoning_tokens, result.message["content"]) == (10, "Done")


@pytest.mark.parametrize(
    ("options", "temperature", "top_p"),
    [
        ({}, 0, 0.95),
        ({"seed": 1}, 0, 0.95),
        ({"do_sample": True}, 0.9, 0.95),
        ({"temperature": 0.5}, 0.5, 0.95),
        ({"top_p": 0.5}, 0.9, 0.5),
        ({"do_sample": False, "temperature": 0.5}, 0, 0.95),
    ],
)
def test_decoding_is_greedy_unless_asked(scripted, options, temperature, top_p):
    model = scripted(["Hi"], profile=Profile(sampling=Sampling(temperature=0.9, top_p=0.95)))
    model.create_session().generate(HELLO, **options).result()
    assert (model.engine.jobs[0].sampling.temperature, model.engine.jobs[0].sampling.top_p) == (temperature, top_p)


def test_do_sample_samples_where_the_model_has_no_settings(scripted):
    model = scripted(["Hi"])
    model.create_session().generate(HELLO, do_sample=True).result()
    assert model.engine.jobs[0].sampling.temperature == 1


def test_every_sampling_setting_reaches_the_engine(scripted):
    settings = {"temperature": 0.5, "top_k": 7, "top_p": 0.8, "min_p": 0.1, "seed": 3, "logit_bias": {40: -5.0}}
    settings |= {"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.3}
    model = scripted(["Hi there"])
    result = model.create_session().generate(HELLO, top_logprobs=2, **settings).result()
    assert model.engine.jobs[0].sampling == Sampling(**settings)
    assert b"".join(entry.token for entry in result.logprobs) == b"Hi there"
    assert {len(entry.top) for entry in result.logprobs} == {2}


@dataclass
class Answer:
    n: int


SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


@pytest.mark.parametrize(
    "form", [Answer, SCHEMA, {"type": "json_schema", "json_schema": {"schema": SCHEMA}}, {"type": "json_object"}]
)
def test_structured_output_is_enforced(scripted, form):
    session = scripted(['<think>\n6 x 7\n</think>\n\n{"n":42} and more']).create_session()
    message = session.generate(HELLO, response_format=form).result().message
    assert (json.loads(message["content"]), message["reasoning_content"]) == ({"n": 42}, "6 x 7")


def test_a_class_takes_no_keys_but_its_fields(scripted):
    session = scripted(['{"n":6,"m":7}']).create_session()
    reply = session.generate(HELLO, response_format=Answer, enable_thinking=False, max_new_tokens=20).result()
    assert reply.message["content"].startswith('{"n":6') and "," not in reply.message["content"]


def test_arguments_are_a_dict_of_the_schemas_types(scripted):
    (call,) = scripted([CALL]).create_session().generate(HELLO, tools=[WEATHER]).result().message["tool_calls"]
    function = {"name": "weather", "arguments": {"city": "007", "days": 3}}
    assert call == {"id": call["id"], "type": "function", "function": function}


def test_a_call_that_breaks_its_schema_has_errors(scripted):
    parameters = {"type": "object", "properties": {"city": {"enum": ["007"], "not": {"const": "007"}}}}
    session = scripted(['<function name="go"><param name="city">007</param></function>']).create_session()
    (call,) = session.generate(HELLO, tools=[{"name": "go", "parameters": parameters}]).result().message["tool_calls"]
    assert call["errors"][0].startswith("argument city: '007'")


def test_a_history_without_call_ids_pairs_by_position(scripted):
    prompts = []
    calls = [{"function": {"name": "weather", "arguments": {"city": city}}} for city in ("Oslo", "Rome")]
    results = [{"role": "tool", "content": content} for content in ("cold", "warm")]
    history = [*HELLO, {"role": "assistant", "tool_calls": calls}, *results]
    scripted(lambda prompt: prompts.append(prompt) or "Ok").create_session().generate(history, tools=[WEATHER]).result()
    assert prompts[0].index("Rome") < prompts[0].index("cold") < prompts[0].index("warm")


@pytest.mark.parametrize("restore", [list, lambda history: json.loads(json.dumps(history))])
def test_a_returned_reply_is_rendered_as_it_was_written(scripted, restore):
    letter_by_letter = [ord(letter) - ord("!") + 22 for letter in "the-tokenizer-would-join-these-letters," * 3]
    model = scripted([letter_by_letter, "Ok"])
    session = model.create_session()
    first = session.generate(HELLO).result()
    history = restore([*HELLO, first.message, {"role": "user", "content": "More"}])
    assert was_all_cached(session.generate(history).result(), first)
    before, after = (list(job.prompt) for job in model.engine.jobs)
    assert after[: len(before) + len(letter_by_letter)] == before + letter_by_letter


def test_an_edited_history_is_recomputed_from_the_first_difference(scripted):
    session = scripted(lambda prompt: "Ok").create_session()
    same = {"role": "system", "content": COUNTING[:500]}
    session.generate([same, {"role": "user", "content": "A" + COUNTING[:500]}]).result()
    usage = session.generate([same, {"role": "user", "content": "B" + COUNTING[:500]}]).result().usage
    assert abs(usage.cached_tokens - session.count_tokens([same, {"role": "user", "content": ""}])) <= 2 * PAGE


def test_counting_matches_the_turn(scripted):
    session = scripted(["Ok"]).create_session()
    options = {"tools": [WEATHER], "enable_thinking": False}
    count = session.count_tokens(HELLO, **options)
    assert session.count_tokens(HELLO) < count == session.generate(HELLO, **options).result().usage.prompt_tokens


@pytest.mark.parametrize("way", ["cancel", "signal", "break", "session", "model"])
def test_cancelling_gives_the_partial_reply(scripted, style, way):
    model, signal = scripted([COUNTING], step_seconds=0.002), threading.Event()
    session = model.create_session()
    turn = session.generate(HELLO, signal=signal, **ENDLESS)
    ways = {"cancel": turn.cancel, "signal": signal.set, "session": session.dispose, "model": model.dispose}
    events = style.read(turn, lambda event: event.type == "text" and ways.get(way, lambda: True)())
    result = style.result(turn)
    assert result.finish_reason == "cancelled" and result.usage.completion_tokens > 0
    assert result.message["content"].startswith(joined(events, "text")) and joined(events, "text")
    assert COUNTING.startswith(result.message["content"])


@pytest.mark.parametrize("keep", [True, False])
def test_the_session_and_its_cache_go_on_after_a_break(scripted, keep):
    session = scripted([COUNTING, "Ok"], step_seconds=0.002).create_session()
    history = [{"role": "user", "content": COUNTING[:300]}]
    turn = session.generate(history, **ENDLESS)
    for number, _ in enumerate(turn):
        if number == 40:
            break
    second = session.generate([*history, turn.result().message, *HELLO] if keep else history).result()
    assert second.message["content"] == "Ok"
    assert second.usage.cached_tokens >= turn.result().usage.prompt_tokens - PAGE
    assert was_all_cached(second, turn.result()) == keep


def test_a_signal_that_is_already_set_runs_nothing(scripted):
    model, signal = scripted([]), asyncio.Event()
    signal.set()
    assert model.create_session().generate(HELLO, signal=signal).result().finish_reason == "cancelled"
    assert model.engine.jobs == []


def test_a_second_turn_on_one_session_is_busy_but_other_sessions_run(scripted, style):
    model = scripted([COUNTING, "Hi"], step_seconds=0.002)
    session = model.create_session()
    first, second = session.generate(HELLO, **ENDLESS), session.generate(HELLO)
    for way in (style.read, style.result):
        with pytest.raises(BusyError):
            way(second)
    assert style.result(model.create_session().generate(HELLO)).message["content"] == "Hi"
    first.cancel()
    assert first.result().finish_reason == "cancelled"


async def test_hundreds_of_turns_wait_their_turn_and_never_mix(scripted):
    model = scripted(lambda prompt: prompt.split("|")[2].split("\n")[1].removesuffix("<"))
    turns = [model.create_session().generate([{"role": "user", "content": f"tag-{n}"}]) for n in range(400)]
    assert [result.message["content"] for result in await asyncio.gather(*turns)] == [f"tag-{n}" for n in range(400)]


def test_a_prompt_that_cannot_fit_fails_before_anything_runs(scripted, style):
    model = scripted(["Ok"], window=256)
    session, history = model.create_session(), [{"role": "user", "content": COUNTING}]
    with pytest.raises(ContextOverflowError) as refusal:
        style.read(session.generate(history))
    assert (refusal.value.required, refusal.value.capacity) == (session.count_tokens(history), 256)
    assert model.engine.jobs == []
    assert session.generate(HELLO).result().finish_reason == "stop"


@pytest.mark.parametrize(
    ("history", "options", "complaint"),
    [
        ("Hello", {}, "list of messages"),
        ([], {}, "at least one message"),
        ([{"role": "robot", "content": "Hi"}], {}, r"messages\[0\].role"),
        ([{"role": "user"}], {}, "content"),
        ([{"role": "user", "content": object()}], {}, "JSON form"),
        ([{"role": "user", "content": "\ud800"}], {}, "UTF-8"),
        ([{"role": "user", "content": [{"type": "image"}]}], {}, "content of type image"),
        (HELLO, {"max_new_tokens": 0}, "^max_new_tokens"),
        (HELLO, {"max_new_tokens": "5"}, "^max_new_tokens"),
        (HELLO, {"stop_strings": [1]}, "^stop_strings"),
        (HELLO, {"temperature": -1}, "^temperature"),
        (HELLO, {"repetition_penalty": float("inf")}, "^repetition_penalty must be a finite"),
        (HELLO, {"tools": [WEATHER], "tool_choice": "clock"}, "clock"),
    ],
)
def test_bad_input_is_named(scripted, history, options, complaint):
    with pytest.raises(InvalidRequestError, match=complaint):
        scripted([]).create_session().generate(history, **options).result()


def test_losing_the_device_fails_every_running_turn_and_a_callback_may_dispose(scripted, style):
    def lose_device():
        raise DeviceLostError("gone")

    model, disposed = scripted(lambda prompt: COUNTING, step_seconds=0.002), threading.Event()
    model.lost.add_done_callback(lambda _: model.dispose() or disposed.set())
    first, second = (model.create_session().generate(HELLO, **ENDLESS) for _ in range(2))
    with pytest.raises(DeviceLostError):
        style.read(first, lambda event: setattr(model.engine, "step", lose_device))
    with pytest.raises(DeviceLostError):
        style.result(second)
    assert disposed.wait(30)


def test_a_disposed_model_refuses_turns(scripted):
    model = scripted([])
    model.dispose()
    with pytest.raises(UnavailableError, match="disposed"):
        model.create_session().generate(HELLO).result()


def weather(city: str, days: int):
    return f"{city} is dry for {days} days"


@pytest.mark.parametrize("wait", [True, False])
def test_priming_reads_the_instructions_and_tools(scripted, style, wait):
    agent = Agent(scripted(lambda prompt: "Ok"), COUNTING[:800], tools=[weather])
    priming = agent.prime()
    if wait:
        style.result(priming)
    usage = style.result(agent.run("Hello")).usage
    assert usage.prompt_tokens - usage.cached_tokens <= 2 * PAGE < usage.cached_tokens
    assert len(agent.messages) == 3


def test_each_round_and_the_next_run_compute_only_what_is_new(scripted):
    session = scripted([f"<think>\nLook.\n</think>\n\n{CALL}", "Dry.", "Yes."]).create_session()
    run = run_agent(session, HELLO, tools=[weather])
    call, answer = (event.result for event in run if event.type == "turn_end")
    assert run.result().messages[1]["content"] == "007 is dry for 3 days"
    assert was_all_cached(answer, call)
    history = [*HELLO, *run.result().messages, {"role": "user", "content": "Sure?"}]
    assert run_agent(session, history, tools=[weather]).result().usage.cached_tokens >= call.usage.prompt_tokens - PAGE
