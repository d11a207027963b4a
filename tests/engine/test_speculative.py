"""The n-gram proposer alone, and drafts through the chat layer on a scripted model."""

import inspect
import json
import random
import textwrap

import pytest

from minicpm_runtime.core.conversation import OutputFormat
from minicpm_runtime.worker.chat.chat_format import ChatFormat
from minicpm_runtime.worker.model import LocalModel
from minicpm_runtime.worker.speculative import INDEXED_AT_ONCE, NgramProposer, allocate_draft_budget
from support.replies import ask, tool
from support.scripted_engine import ScriptedEngine, standin_metadata

SOURCE = inspect.getsource(textwrap.indent)
EDITED = SOURCE.replace("prefixed_lines", "lines")
WRITE = tool("write", text={"type": "string"})


def noise(count, seed=0):
    return random.Random(seed).choices(range(100_000), k=count)


def following(prompt, reply):
    tokens = list(prompt)
    proposer = NgramProposer(tokens)
    for token in reply:
        tokens.append(token)
        proposer.acceptance_probabilities(0, 1)
    return proposer


def test_a_copy_is_found_anywhere_in_a_long_prompt_and_guessed_past_the_steps_in_flight():
    prompt = noise(5 * INDEXED_AT_ONCE)
    for start in (20, len(prompt) // 2, len(prompt) - 50):
        assert following(prompt, prompt[start : start + 9]).propose(2, 3) == prompt[start + 11 : start + 14]


def test_the_longest_match_wins_over_the_latest():
    passage = noise(12)
    assert following([*noise(9, 1), *passage, *passage[6:10], 5, 5], passage[:10]).propose(0, 2) == passage[10:]


def test_a_copy_is_taken_up_again_after_an_edit():
    prompt = noise(200)
    assert following(prompt, [*prompt[:100], 1, 2, *prompt[110:113]]).propose(0, 5) == prompt[113:118]


def test_what_was_written_while_drafts_were_held_back_is_found_later():
    tokens = noise(10)
    proposer = NgramProposer(tokens)
    tokens += noise(500, 1)
    tokens += tokens[100:110]
    assert proposer.acceptance_probabilities(0, 1)
    assert proposer.propose(0, 5) == tokens[110:115]


def test_wrong_guesses_lower_the_chances_and_right_ones_raise_them():
    prompt = noise(2000)
    snippets = [token for start in range(0, 1990, 5) for token in prompt[start : start + 4]]
    misled, fresh = (
        following(prompt, [*before, 1, *prompt[50:54]]).acceptance_probabilities(0, 1) for before in (snippets, [])
    )
    assert not misled
    assert fresh[0] < following(prompt, prompt[:300]).acceptance_probabilities(0, 16)[-1]
    assert not following(prompt, noise(100, 1)).acceptance_probabilities(0, 1)


def test_guesses_go_to_the_likeliest_and_only_where_they_pay():
    sure, doubtful = [0.99**n for n in range(1, 32)], [0.5, 0.25, 0.12]
    assert allocate_draft_budget([doubtful, sure[:12], []], lambda tokens: 1 + tokens / 10) == [1, 12, 0]
    assert allocate_draft_budget([sure], lambda tokens: max(1, tokens / 7)) == [7]
    assert allocate_draft_budget([sure], lambda tokens: tokens) == [0]


@pytest.mark.parametrize(
    ("written", "fields"),
    [
        (EDITED, {"top_logprobs": 2, "stop": ["return ''.join"]}),
        (f'<function name="write"><param name="text"><![CDATA[{EDITED}]]></param></function>', {"tools": [WRITE]}),
        (json.dumps({"text": EDITED}), {"output_format": OutputFormat(WRITE.parameters, "file", strict=True)}),
    ],
    ids=["text", "call", "JSON"],
)
def test_an_edit_takes_under_half_the_steps_and_gives_the_same_events(written, fields):
    chat, answers, steps = ChatFormat(standin_metadata(), None), [], []
    for step_seconds in (None, lambda sequences, positions, tokens: 1 + tokens / 10):
        engine = ScriptedEngine(chat, [written], 8192, step_seconds)
        answer = ask(LocalModel(chat, engine), SOURCE, thinking=False, **fields)
        answers.append(
            (answer.text, answer.calls, len(answer.events), answer.end.reason, answer.end.usage.completion_tokens)
        )
        steps.append(len(engine.choices))
    assert answers[0] == answers[1]
    assert steps[1] < steps[0] / 2
