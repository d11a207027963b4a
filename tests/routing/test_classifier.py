"""`llm_classifier` in its three modes, and sub-agent routes."""

import asyncio
import json

import pytest

from support.gateway import MESSAGES, greeting
from support.routing import (
    CAPABILITY,
    CLASSIFIER,
    CUSTOM,
    assistant,
    rating,
    session,
    system,
    text_of,
    tool_use,
    user,
    vote,
)
from support.upstreams import Call, answer, broken_off, refusal

ESCALATION = CLASSIFIER + "escalation = {}\n"
NEW_SESSION = 'classify_trigger = "new_session"\n'
OVERFLOW = refusal(400, {"error": {"message": "This model's maximum context length is 8 tokens"}})


@pytest.mark.parametrize(
    ("verdict", "expected"),
    [
        (rating(0.1), "weak"),
        (rating(0.09), "strong"),
        (rating(0.2, "UNC-2", "uncertain"), "weak"),
        (rating(0.19, "UNC-1", "uncertain"), "strong"),
        (rating(0.2, "none", "unmatched"), "weak"),
        (rating(0.19, "none", "unmatched"), "strong"),
        (rating(0.3, "LIM-1", "unsupported"), "weak"),
        (rating(0.29, "LIM-2", "unsupported"), "strong"),
        (f"```json\n{rating(1)}\n```", "weak"),
        (rating(1, "LIM-1", "supported"), "strong"),
        (rating(1.1), "strong"),
        (rating(1, crux=" "), "strong"),
        (rating(1, extra=1), "strong"),
        ("the weak one will do", "strong"),
        ("[" * 5000, "strong"),
        (500, "strong"),
        (401, "strong"),
    ],
    ids=lambda value: str(value)[-50:],
)
async def test_weak_needs_a_usable_verdict_that_meets_its_threshold(serve, models, verdict, expected):
    site = await serve(CLASSIFIER + "base_threshold = 0.1\nthreshold_step = 0.1")
    models.say(judge=verdict)
    assert await site.who() == expected
    assert site.said == f"from {expected}"
    assert site.why.startswith(f"{expected}: ")


async def test_the_judge_sees_the_first_and_latest_user_message_and_no_settings(serve, models):
    site = await serve(CAPABILITY, judge='system_prompt = "NOT FOR JUDGING"')
    history = [system("rules"), user("first"), assistant("a"), user("middle"), user("latest"), *tool_use("read")]
    await site.ask(history, stream=True, temperature=0.7, tools=[{"type": "function", "function": {"name": "read"}}])
    sent = models.sent_to("judge")
    assert sent["messages"][1:] == [user("first"), user("latest")]
    assert "SUP-1" in sent["messages"][0]["content"] and "NOT FOR JUDGING" not in json.dumps(sent)
    assert not sent.get("stream") and not {"tools", "temperature"} & set(sent)
    assert sent["max_completion_tokens"] == 4096
    assert sent["response_format"]["json_schema"]["strict"] is True


async def test_a_window_keeps_tool_pairs_whole_and_ends_with_a_reminder(serve, models):
    site = await serve(CAPABILITY + "recent_turn_window = 2")
    await site.ask([system("rules"), user("task"), assistant("old"), *tool_use("read", "contents"), user("go on")])
    shown = models.sent_to("judge")["messages"][1:]
    assert [message["role"] for message in shown] == ["user", "assistant", "tool", "user", "user"]
    assert [text_of(message) for message in shown[:4]] == ["task", "", "contents", "go on"]


async def test_json_object_mode_puts_the_schema_after_the_operators_prompt(serve, models):
    site = await serve(CAPABILITY + 'prompt = "Mine."\nresponse_format_type = "json_object"\nmax_output_tokens = 9')
    await site.ask()
    sent = models.sent_to("judge")
    assert sent["response_format"] == {"type": "json_object"} and sent["max_completion_tokens"] == 9
    assert sent["messages"][0]["content"].startswith("Mine.") and '"p_solve"' in sent["messages"][0]["content"]


async def test_user_turn_keeps_its_choice_through_tool_results(serve, models):
    site = await serve(CAPABILITY + 'classify_trigger = "user_turn"')
    models.say(judge=(rating(1), rating(0)))
    history = [user("task"), *tool_use("read")]
    assert await site.who(history[:1], session()) == "weak"
    assert await site.who(history, session()) == "weak"
    assert site.why == "session affinity"
    assert await site.who([*history, user("now this"), system("a late note")], session()) == "strong"
    assert models.called.count("judge") == 2


async def test_new_session_sticks_even_to_a_default_choice(serve, models):
    site = await serve(CAPABILITY + NEW_SESSION)
    models.say(judge=("nonsense", rating(1)))
    assert await site.several(2, headers=session()) == ["strong", "strong"]
    assert await site.who(headers=session("other")) == "weak"
    assert await site.several(2) == ["weak", "weak"]
    assert models.called.count("judge") == 4


async def test_the_first_user_message_can_stand_for_a_session(serve, models):
    site = await serve(CAPABILITY + NEW_SESSION + "message_hash_fallback = true")
    models.say(judge=(rating(1), rating(0)))
    assert await site.who([user("a")]) == "weak"
    assert await site.who([user("a"), assistant("x"), user("more")]) == "weak"
    assert await site.who([user("b")]) == "strong"


async def test_a_sessions_requests_are_routed_one_at_a_time(serve, models):
    site = await serve(CAPABILITY + NEW_SESSION)
    models.say(judge=(answer([rating(1)], delay=0.05), rating(0)))
    assert await asyncio.gather(*(site.who(headers=session()) for _ in range(5))) == ["weak"] * 5
    assert models.called.count("judge") == 1


async def test_escalation_needs_an_unbroken_streak_and_then_stops_judging(serve, models):
    site = await serve(ESCALATION)
    models.say(judge=(vote(True), vote(False), vote(True), "unusable", vote(True)))
    assert await site.several(5, headers=session()) == ["weak"] * 4 + ["strong"]
    assert site.said == "from strong"
    models.received.clear()
    assert await site.who(headers=session(x_switchyard_session_final="true")) == "strong"
    assert models.called == ["strong"]
    assert await site.who(headers=session()) == "weak"


@pytest.mark.parametrize(("confirmations", "expected"), [(1, "strong"), (2, "weak")])
async def test_without_a_session_only_one_confirmation_can_fire(serve, models, confirmations, expected):
    site = await serve(CLASSIFIER + f"escalation = {{ confirmations = {confirmations} }}")
    models.say(judge=vote(True))
    assert await site.several(3) == [expected] * 3


async def test_a_streaming_caller_gets_the_buffered_answer_once(serve, models):
    site = await serve(ESCALATION)
    models.say(judge=vote(False), weak=["Let me look.", Call("c1", "read", '{"path":"a"}')])
    async with site.callers.anthropic().messages.stream(**greeting(MESSAGES, "r")) as stream:
        text, call = (await stream.get_final_message()).content
    assert (text.text, call.input) == ("Let me look.", {"path": "a"})
    frames = (await site.ask(stream=True)).frames
    assert "".join(c["delta"].get("content") or "" for f in frames[:-1] for c in f["choices"]) == "Let me look."
    assert models.called == ["weak", "judge"] * 2


@pytest.mark.parametrize(
    "trouble", [{"weak": OVERFLOW}, {"weak": broken_off("The fix is", "eof")}, {"weak": 503}, {"judge": 500}]
)
async def test_escalation_gives_the_turn_to_strong_when_weak_or_the_judge_fails(serve, models, trouble):
    site = await serve(ESCALATION)
    models.say(**trouble)
    assert await site.who(headers=session(), stream=True) == "strong"
    assert "fix" not in site.last.text
    models.say(weak="fine", judge=vote(False))
    assert await site.who(headers=session()) == "weak"


async def test_escalation_passes_on_the_callers_own_mistake(serve, models):
    site = await serve(ESCALATION)
    models.say(weak=422)
    assert (await site.ask()).status == 422
    assert models.called == ["weak"]


async def test_the_escalation_transcript_is_cut_to_its_limits(serve, models):
    site = await serve(CLASSIFIER + "escalation = { recent_turn_window = 3, window_message_chars = 67 }")
    long = "h" * 9000 + "t" * 9000
    await site.ask([system(long), user(long), assistant("dropped"), user("dropped"), assistant(long), user("go")])
    lines = [line.split(": ", 1) for line in models.sent_to("judge")["messages"][1]["content"].splitlines()]
    assert [role for role, _ in lines] == ["system", "user", "assistant", "user", "assistant"]
    texts = [json.loads(text) for _, text in lines]
    assert [len(text) for text in texts[:2]] == [1000, 4000]
    assert texts[2:] == ["h" * 40 + " [...] " + "t" * 20, "go", "from weak"]


async def test_the_oldest_window_lines_go_first(serve, models):
    site = await serve(CLASSIFIER + "escalation = { window_message_chars = 2000 }")
    await site.ask([user("task"), *(role(f"<{n}>" + "x" * 1900) for n in range(10) for role in (assistant, user))])
    transcript = models.sent_to("judge")["messages"][1]["content"]
    assert 16000 < len(transcript) <= 18000
    assert transcript.startswith('user: "task"') and "<9>" in transcript and "<0>" not in transcript


@pytest.mark.parametrize(
    ("verdict", "expected"),
    [
        ('{"group": "deep"}', "strong"),
        ('{"group": "fast"}', "weak"),
        ('{"group": "judge"}', "weak"),
        ('{"group": "unheard of"}', "weak"),
        ('{"group": "deep", "against": "the schema"}', "weak"),
        ('{"group": ["deep"]}', "weak"),
        (500, "weak"),
    ],
)
async def test_a_custom_verdict_names_a_group_or_gets_the_default(serve, models, verdict, expected):
    site = await serve(CUSTOM)
    models.say(judge=verdict)
    assert await site.who() == expected
    assert models.sent_to("judge")["messages"][0] == system("Pick a group.")


async def test_custom_fallback_tries_the_group_and_then_the_rest(serve, models):
    site = await serve(CUSTOM)
    models.say(judge='{"group": "deep"}', strong=500, third=500)
    assert await site.who() == "weak"
    assert models.called == ["judge", "strong", "third", "weak"]


async def test_a_second_judge_stands_in_for_the_first(serve, models):
    site = await serve(CUSTOM.replace('judge = ["judge"]', 'judge = ["judge", "third"]'))
    models.say(judge=503, third='{"group": "deep"}')
    assert await site.who() == "strong"
    assert site.why == "the judge chose deep"


async def test_a_selector_reaches_into_the_verdict(serve, models):
    site = await serve(CUSTOM.replace('"/group"', '"/a~1b/1"').replace('"required":["group"],', ""))
    models.say(judge='{"a/b": ["fast", "deep"]}')
    assert await site.who() == "strong"


async def test_a_schemas_remote_reference_is_never_fetched(serve, models):
    site = await serve(CUSTOM.replace('{"type":"string"}', f'{{"$ref":"{models.url}/schema"}}'))
    models.say(judge='{"group": "deep"}')
    assert await site.who() == "weak"
    assert {received.path for received in models.received} == {"/v1/chat/completions"}


async def test_sub_agents_have_their_own_judge_affinity_and_fallback(serve, models):
    own = CUSTOM.replace('"weak", "strong", "third"', '"strong", "third"').replace(
        'fast = ["weak"]', 'fast = ["third"]'
    )
    site = await serve(f'type = "passthrough"\ntarget = "weak"\n[routes.r.subagents]\n{own}{NEW_SESSION}')
    one, two = (session(x_claude_code_agent_id=agent) for agent in "12")
    models.say(judge=('{"group": "deep"}', '{"group": "fast"}'))
    assert await site.who(headers=session()) == "weak"
    assert await site.several(2, [user("inherited"), assistant("a"), user("your job")], one) == ["strong"] * 2
    assert models.sent_to("judge")["messages"][1:] == [user("your job")]
    assert await site.who(headers=two) == "third"
    models.say(strong=500, third=503)
    assert (await site.ask(headers=one)).status == 503
    assert models.called[-2:] == ["strong", "third"]
