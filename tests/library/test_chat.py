"""The terminal chat, typed at through prompt_toolkit's own pipe."""

import json

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

from minicpm_runtime.core.instance import DaemonRecord, RouteSummary
from minicpm_runtime.runtime.terminal import chat as terminal_chat
from minicpm_runtime.runtime.terminal import reply_view
from minicpm_runtime.runtime.terminal.chat import Chat

LOCAL = RouteSummary("agent", "local_only", "nothing leaves this machine", True)
CLOUD = RouteSummary("agent", "cloud_allowed", "prompts may go to the cloud", True)
CTRL_C, CTRL_D, ALT_ENTER = "\x03", "\x04", "\x1b\r"


@pytest.fixture
def chat(scripted, capsys, tmp_path, monkeypatch):
    """Types the lines, and gives what was shown and the prompts that the model got."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")

    def type_lines(*lines, reply="Fine.", route=None, **options):
        prompts = []
        model = scripted(lambda prompt: prompts.append(prompt) or reply, **options)
        with create_pipe_input() as keyboard, create_app_session(keyboard, DummyOutput()):
            keyboard.send_text("".join(line + "\r" for line in lines) + CTRL_D)
            Chat(model.create_session(), [], {}, model.context_length, route).run("scripted")
        return capsys.readouterr().out, prompts

    return type_lines


def test_a_conversation_builds_up(chat):
    shown, prompts = chat(
        f"One{ALT_ENTER}line", "", f"oops{CTRL_C}", "Two", reply="<think>\nHm.\n</think>\n\n**Fine.**"
    )
    assert len(prompts) == 2 and all(words in prompts[1] for words in ("One\nline", "**Fine.**", "Two"))
    assert "oops" not in prompts[1]
    assert shown.index("Hm.") < shown.index("Fine.") < shown.index("of 8,192 in the window") and "**" not in shown


def test_a_reply_stays_text(chat):
    shown, _ = chat("Hi", reply="Use <name> or [red]this[/red] :smile:\nnext line\x1b]0;title\x07")
    assert "Use <name> or [red]this[/red] :smile:" in shown and "\nnext line" in shown
    assert "\x1b" not in shown and "\x07" not in shown


def test_commands_change_the_next_prompt(chat):
    lines = "/system Be brief.", "One", "/think off", "/retry", "Two", "/undo", "Three", "/clear", "/etc/hosts is what?"
    _, (first, retried, _, third, cleared) = chat(*lines)
    assert "Be brief." in first and retried == first + "<think>\n\n</think>\n\n"
    assert "One" in third and "Two" not in third
    assert "Be brief." in cleared and "One" not in cleared and "/etc/hosts" in cleared


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_conversation_is_saved_and_loaded(chat, tmp_path, encoding):
    shown, _ = chat("Word: 梅", "/save my talk.json", "/clear", "/save my talk.json")
    saved = tmp_path / "my talk.json"
    assert "exists" in shown and len(json.loads(saved.read_bytes())["messages"]) == 2
    saved.write_text(saved.read_text("utf-8"), encoding, newline="\r\n")
    _, (prompt,) = chat("/load my talk.json", "Which word?")
    assert "Word: 梅" in prompt


def test_a_saved_conversation_keeps_its_policy_and_a_bare_list_still_loads(chat, tmp_path, monkeypatch):
    monkeypatch.setattr(terminal_chat, "running_daemon", lambda: None)
    chat("My PIN is 4821", "/save talk.json", route=LOCAL)
    shown, (prompt,) = chat("/load talk.json", "Which PIN?", route=CLOUD)
    assert "local_only" in shown and "4821" not in prompt
    (tmp_path / "old.json").write_text('[{"role": "user", "content": "plum"}]')
    _, (prompt,) = chat("/load old.json", "Which word?", route=CLOUD)
    assert "plum" in prompt


def test_a_conversation_does_not_follow_its_route_to_a_looser_policy(chat, monkeypatch):
    routes = iter([LOCAL])
    monkeypatch.setattr(terminal_chat, "running_daemon", lambda: DaemonRecord(1, "", routes=[next(routes, CLOUD)]))
    shown, (_, after) = chat("My PIN is 4821", "More", "More", "/retry", "/clear", "Hello", route=LOCAL)
    assert "has changed" in shown and "start again with /clear" in shown and "4821" not in after


def test_mistakes_are_explained_and_lose_nothing(chat, tmp_path):
    (tmp_path / "bad.json").write_text('[{"role": "robot"}]')
    mistakes = "/hlep", "/think hard", "/load bad.json", "/load none.json", "/save", "long " * 500
    shown, prompts = chat("/undo", "One", *mistakes, "/help", "Two", window=256)
    complaints = (
        "Nothing has",
        "no command /hlep",
        "/think auto",
        "bad.json is not",
        "No such",
        "Name a file",
        "too long",
    )
    assert all(complaint in shown for complaint in complaints) and "Alt-Enter" in shown
    assert "One" in prompts[-1] and "long" not in prompts[-1]


def test_ctrl_c_stops_the_reply_and_the_chat_goes_on(chat, monkeypatch):
    def interrupt(view, name, value):
        if name == "answer" and value:
            raise KeyboardInterrupt
        object.__setattr__(view, name, value)

    monkeypatch.setattr(reply_view._View, "__setattr__", interrupt)
    shown, prompts = chat("One", "Two", reply=" ".join(map(str, range(900))), step_seconds=0.002)
    assert shown.count("stopped") == 2 and "assistant\n0" in prompts[1]
