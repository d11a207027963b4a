"""Requests that arrive while others run are prepared on another thread."""

import threading

import pytest

from minicpm_runtime.core.events import Failed, Finished, TextDelta
from support.replies import ask_all, request
from support.scripted_engine import scripted_model


@pytest.fixture
def slow_prompt(monkeypatch):
    """A model with one reply running, and a second request whose prompt takes until `release` is called."""
    model = scripted_model(lambda prompt: "one two three")
    model.submit("running", request())
    released, prompt = threading.Event(), model.chat.prompt
    monkeypatch.setattr(model.chat, "prompt", lambda *asked: released.wait(30) and prompt(*asked))
    model.submit("slow", request())
    yield model, released.set
    released.set()
    model.close()


def events_until_the_end_of(model, key):
    events = []
    while not any(each == key and isinstance(event, Finished | Failed) for each, event in events):
        events += model.step()
    return events


def test_a_reply_runs_on_while_another_prompt_is_tokenised(slow_prompt):
    model, release = slow_prompt
    assert {key for key, _ in events_until_the_end_of(model, "running")} == {"running"}
    assert model.busy
    release()
    events = events_until_the_end_of(model, "slow")
    assert "".join(event.text for _, event in events if isinstance(event, TextDelta)) == "one two three"


def test_a_request_can_be_cancelled_while_it_is_prepared(slow_prompt):
    model, _ = slow_prompt
    model.cancel("slow")
    events = events_until_the_end_of(model, "running")
    assert [event.reason for key, event in events if key == "slow"] == ["cancelled"]
    assert not model.busy


def test_a_fault_in_preparing_one_request_ends_it_alone(monkeypatch, capsys):
    model = scripted_model(lambda prompt: "fine")
    prompt = model.chat.prompt
    monkeypatch.setattr(model.chat, "prompt", lambda asked, _: {}[asked.stop[0]] if asked.stop else prompt(asked))
    first, broken, last = ask_all(model, [request(), request(stop=["CANARY"]), request()])
    assert (first.text, broken.end.status, last.text) == ("fine", 500, "fine")
    assert "CANARY" not in broken.end.message + capsys.readouterr().err
