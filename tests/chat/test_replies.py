"""Text, thinking, endings and settings, with scripted output."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minicpm_runtime.core.conversation import Message, Sampling, ToolCall
from minicpm_runtime.core.events import TextDelta
from minicpm_runtime.core.profile import Profile
from minicpm_runtime.core.stop_strings import StopStringScanner
from support.replies import PLAIN_TEMPLATE, ask, ask_all, request, result, say, tool
from support.scripted_engine import scripted_model

THOUGHT = "<think>\nFirst this.\n\nThen that.\n</think>\n\nThe answer.\n"
PROFILE = Profile(
    sampling=Sampling(temperature=0.9, top_p=0.95),
    sampling_without_thinking=Sampling(temperature=0.7, top_p=0.95),
    reasoning_repetition_penalty=1.15,
)


def test_characters_are_never_split():
    answer = ask(scripted_model(["é你🙂"]))
    assert [event.text for event in answer.events if isinstance(event, TextDelta)] == ["é", "你", "🙂"]
    assert ask(scripted_model(["é你🙂"]), max_tokens=7).text == "é你"


@pytest.mark.parametrize("stop", ["</s>", "<|im_end|>", "<|im_start|>"])
def test_a_file_with_no_profile_stops_at_the_end_of_its_turn(stop):
    answer = ask(scripted_model([f"Yes{stop}No"]))
    assert (answer.text, answer.end.reason) == ("Yes", "stop")


def test_the_templates_own_end_of_turn_and_the_profiles_ids_stop_too():
    template = PLAIN_TEMPLATE.replace("<|im_end|>", "<|im_sep|>")
    model = scripted_model(["a<|im_sep|>b", "c<|fim_prefix|>d"], template=template, profile=Profile(stop_ids=(5,)))
    assert [ask(model).text, ask(model).text] == ["a", "c"]


def test_control_tokens_in_text_are_kept():
    text = "Open a/think/b, <s>not</think> <function f at 0x1>"
    assert ask(scripted_model([text])).text == text


@pytest.mark.parametrize(("thinking", "script"), [(None, THOUGHT), (None, "\n" + THOUGHT), (True, THOUGHT[8:])])
def test_reasoning_is_apart_from_the_answer(thinking, script):
    answer = ask(scripted_model([script]), thinking=thinking)
    assert (answer.reasoning, answer.text) == ("First this.\n\nThen that.", "The answer.\n")
    assert 0 < answer.end.usage.reasoning_tokens < answer.end.usage.completion_tokens


@pytest.mark.parametrize("fields", [{"thinking": False}, {"thinking": True, "thinking_budget": 0}])
def test_thinking_can_be_turned_off(fields):
    model = scripted_model(["Four."])
    answer = ask(model, **fields)
    assert model.chat.tokenizer.decode(model.engine.jobs[0].prompt).endswith("<think>\n\n</think>\n\n")
    assert (answer.reasoning, answer.text) == ("", "Four.")


def test_a_model_that_cannot_think_just_answers():
    assert ask(scripted_model(["Four."], template=PLAIN_TEMPLATE), thinking=True).text == "Four."


def test_the_budget_ends_thinking_in_an_answer():
    answer = ask(scripted_model([THOUGHT]), thinking_budget=4)
    assert (answer.end.usage.reasoning_tokens, answer.text, answer.end.reason) == (4, "The answer.\n", "stop")


def test_forced_tokens_never_pass_max_tokens():
    end = ask(scripted_model([THOUGHT]), thinking_budget=4, max_tokens=6).end
    assert (end.reason, end.usage.completion_tokens) == ("max_tokens", 6)


def test_a_stop_token_inside_thinking_leads_to_an_answer():
    answer = ask(scripted_model(["Hmm<|im_end|></think>\n\nFour."]), thinking=True)
    assert (answer.reasoning, answer.text) == ("Hmm", "Four.")


def test_the_repetition_penalty_touches_reasoning_only():
    model = scripted_model([THOUGHT], profile=PROFILE)
    usage = ask(model, sampling=Sampling(temperature=0)).end.usage
    penalties = [choice.sampling.repetition_penalty for choice in model.engine.choices]
    thinking = usage.reasoning_tokens + 1
    assert penalties == [None, *[1.15] * thinking, *[None] * (usage.completion_tokens - thinking - 1)]


def test_the_requests_sampling_lies_over_the_profiles():
    model = scripted_model(lambda _: "a</think>b", profile=PROFILE)
    ask(model, thinking=False, sampling=Sampling(top_k=-1, seed=3))
    ask(model, thinking=True, sampling=Sampling(top_p=0.5, repetition_penalty=1.0))
    assert [job.sampling for job in model.engine.jobs] == [
        Sampling(temperature=0.7, top_p=0.95, seed=3),
        Sampling(temperature=0.9, top_p=0.5, repetition_penalty=1.0),
    ]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("temperature", -1), ("temperature", float("nan")), ("top_p", 1.5), ("min_p", 2), ("top_k", -2)],
        *[("repetition_penalty", 0), ("presence_penalty", 3), ("logit_bias", {5000: 1}), ("logit_bias", {5: 1e9})],
        *[("max_tokens", 0), ("thinking_budget", -1), ("top_logprobs", 21), ("stop", ["a"] * 65), ("messages", [])],
        ("tool_choice", "required"),
    ],
)
def test_bad_settings_are_refused_by_name(field, value):
    fields = {"sampling": Sampling(**{field: value})} if field in Sampling.__struct_fields__ else {field: value}
    end = ask(scripted_model([]), **fields).end
    assert (end.status, end.field, field in end.message) == (400, field, True)


def test_a_loop_in_reasoning_ends_in_an_answer():
    answer = ask(scripted_model(["Wait, let me check that again. " * 400 + "\n</think>\n\nFour."]), thinking=True)
    assert (answer.text, answer.end.reason) == ("Four.", "stop")
    assert answer.end.usage.reasoning_tokens < 300


def test_a_loop_in_the_answer_ends_clearly_unless_the_guard_is_off():
    loop = "Here it is. " + "And so it goes on. " * 250
    end = ask(scripted_model([loop])).end
    assert (end.reason, end.usage.completion_tokens < 1100) == ("repetition", True)
    assert ask(scripted_model([loop]), loop_guard=False).text == loop


@pytest.mark.parametrize(
    "text",
    [
        "".join(f"| item {row} | yes | no | 0.00 | 0.00 | not known |\n" for row in range(150)),
        "matrix = [\n" + "    [0, 0, 0, 0, 0, 0, 0, 0],\n" * 8 + "]",
        "".join(f"Verse {n}\n" + "Row, row, row your boat, gently down the stream.\n" * 4 for n in range(20)),
    ],
    ids=["table", "matrix", "song"],
)
def test_honest_repetition_is_left_alone(text):
    answer = ask(scripted_model([f"{text}</think>{text}"], window=20_000), thinking=True)
    assert (answer.reasoning, answer.text) == (text.strip(), text)


def test_under_ignore_eos_every_token_is_text():
    script = "<think>a</think></s><function<|im_end|>" + "again " * 1500
    model = scripted_model([script])
    count = len(model.chat.template.encode(model.chat.template.mark(script)))
    answer = ask(model, ignore_eos=True, thinking=True, max_tokens=count, tools=[tool("read")])
    assert (answer.text, answer.end.reason, answer.end.usage.completion_tokens) == (script, "max_tokens", count)


def test_stop_strings_match_across_tokens_and_only_in_the_answer():
    answer = ask(scripted_model(["the END</think>One EN, two END three"]), thinking=True, stop=["o END", "zzz", ""])
    assert (answer.reasoning, answer.text) == ("the END", "One EN, tw")
    assert (answer.end.reason, answer.end.stop_string) == ("stop_string", "o END")
    assert ask(scripted_model(["One EN"]), stop=["END"]).text == "One EN"


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.text("ab", min_size=1, max_size=4), max_size=3), st.lists(st.text("abc", max_size=5)))
def test_the_scanner_stops_where_a_needle_first_ends(needles, pieces):
    text = "".join(pieces)
    matches = [(end, end - len(n)) for end in range(len(text) + 1) for n in needles if text[:end].endswith(n)]
    scanner, shown, found = StopStringScanner(needles), "", None
    for piece in pieces:
        safe, found, _ = scanner.feed(piece)
        shown += safe
        if found:
            break
    end, start = min(matches, default=(len(text), len(text)))
    assert (shown + scanner.flush(), found or "") == (text[:start], text[start:end])


def test_logprobs_cover_the_answers_bytes():
    answer = ask(scripted_model(["hm</think>Café EN"]), thinking=True, top_logprobs=2, stop=["END"])
    entries = [entry for event in answer.events if isinstance(event, TextDelta) for entry in event.logprobs or ()]
    assert b"".join(entry.token for entry in entries).decode() == answer.text == "Café EN"
    assert all(entry.top[0] == (entry.token, entry.logprob) and len(entry.top) == 2 for entry in entries)


def test_a_prompt_that_does_not_fit_is_refused_with_both_numbers():
    model = scripted_model([], window=8192)
    long = request("Code word: plum. " + "1 " * 4500)
    [answer] = ask_all(model, [long])
    assert (answer.end.status, answer.end.code, model.engine.jobs) == (400, "context_length_exceeded", [])
    assert answer.end.message == f"prompt is too long: {model.count_tokens(long)} tokens > 8192 maximum"
    assert ask(model, "a " * (3 << 20)).end.code == "context_length_exceeded"
    call = Message("assistant", [ToolCall("1", "write", '{"rows": [' + "{}," * 9_000_000 + "{}]}")])
    assert ask(model, [say("user", "Write"), call, result("1", "Done")]).end.code == "context_length_exceeded"


def test_output_is_clamped_to_the_window():
    end = ask(scripted_model([" ".join(map(str, range(99)))], window=64), max_tokens=32_000).end
    assert (end.reason, end.usage.prompt_tokens + end.usage.completion_tokens) == ("context", 64)


def test_cancelling_keeps_the_partial_reply_and_its_tokens():
    model = scripted_model(["One, two, three, four, five"])
    model.submit("key", request())
    events = [event for _ in range(4) for _, event in model.step()]
    model.cancel("key")
    model.cancel("key")
    [(_, end)] = model.step()
    assert (end.reason, end.usage.completion_tokens, model.busy) == ("cancelled", 4, False)
    partial = "".join(event.text for event in events if isinstance(event, TextDelta))
    following = model.chat.prompt(request([say("user", "Hello"), say("assistant", partial), say("user", "Go on")]))
    assert model.chat.tokenizer.decode(following.tokens).count(f"assistant\n{partial}<|im_end|>") == 1


def test_plain_text_is_never_steered():
    model = scripted_model([THOUGHT])
    model.submit(0, request(tools=[tool("read")], stop=["zzz"]))
    listener = model.engine.jobs[0].listener
    tokens = model.chat.template.encode(model.chat.template.mark(THOUGHT))
    assert [listener.on_token(token, None) for token in tokens] == [None] * len(tokens)
