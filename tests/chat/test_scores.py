"""The scores that a worker gives the router. The scripted engine samples every token at -0.25."""

import pytest

from minicpm_runtime.core.conversation import OutputFormat
from minicpm_runtime.core.events import AnswerScores, TextDelta
from minicpm_runtime.protocols.reply import collect
from support.replies import ask_all, request, tool
from support.scripted_engine import scripted_model

LONG = "One two three four five six seven eight nine ten."
CALL = '<function name="read"><param name="path">a.txt</param></function>'


def scored(reply, **fields):
    [answer] = ask_all(scripted_model([reply]), [request(**{"thinking": False} | fields)])
    [scores] = [event for event in answer.events if isinstance(event, AnswerScores)]
    return answer, scores


def test_scores_come_after_the_first_tokens_and_the_caller_gets_no_logprobs():
    answer, scores = scored(LONG, score_tokens=4)
    assert scores == AnswerScores([-0.25] * 4, 0, complete=False)
    assert answer.text == LONG and not collect(answer.events).logprobs
    assert any(isinstance(event, TextDelta) for event in answer.events[answer.events.index(scores) :])


@pytest.mark.parametrize(("max_tokens", "complete"), [(None, True), (3, False)])
def test_a_short_reply_is_scored_to_its_last_token(max_tokens, complete):
    answer, scores = scored(LONG, score_tokens=500, max_tokens=max_tokens, top_logprobs=2)
    assert (len(scores.logprobs), scores.complete) == (answer.end.usage.completion_tokens, complete)
    assert {len(token.top) for token in collect(answer.events).logprobs} == {2}


def test_reasoning_is_scored_apart_and_does_not_use_up_the_hold():
    answer, scores = scored(f"{LONG}</think>{LONG}", score_tokens=4, thinking=True)
    assert scores == AnswerScores([-0.25] * 4, -0.25, complete=False)
    assert collect(answer.events[: answer.events.index(scores)]).text


@pytest.mark.parametrize(
    ("reply", "fields"),
    [
        (CALL, {"tools": [tool("read", path={"type": "string"})]}),
        ('{"a_long_key": true}', {"output_format": OutputFormat(tool("", a_long_key={"type": "boolean"}).parameters)}),
    ],
)
def test_calls_and_json_are_scored_without_the_tokens_that_a_grammar_forces(reply, fields):
    answer, scores = scored(reply, score_tokens=500, **fields)
    assert answer.calls == [("read", {"path": "a.txt"})] or answer.text == reply
    assert scores.complete and 0 < len(scores.logprobs) < answer.end.usage.completion_tokens
