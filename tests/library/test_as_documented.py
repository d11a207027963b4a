"""The examples of docs/library.md, and `chat`, beside the installed daemon."""

import re
import subprocess
from pathlib import Path

import huggingface_hub.constants
import pytest
from msgspec.structs import replace

from minicpm_runtime import DaemonModel, MiniCPM5ForCausalLM
from minicpm_runtime.manifests import MODELS
from minicpm_runtime.worker import loader
from support.daemon import Installation
from support.encoders import tiny_embedder
from support.hub import running_hub
from support.scripted_engine import scripted_model

PAGE = Path(__file__).parents[2] / "docs" / "library.md"


@pytest.fixture(scope="module")
def installation(tmp_path_factory):
    installation = Installation(tmp_path_factory.mktemp("installed")).with_model()
    with installation.start("--max-context", 400):
        yield installation


@pytest.fixture(autouse=True)
def same_home(installation, monkeypatch):
    monkeypatch.setenv("MINICPM_RUNTIME_HOME", str(installation.home))


def sensible_reply(prompt):
    last = prompt.split("<|im_start|>user")[-1]
    if "raining" in last:
        return "Take an umbrella."
    if "Paris" in last:
        return '<function name="get_weather"><param name="city">Paris</param></function>'
    return '{"n":42}' if "6 times 7" in last else "It calls itself."


def test_the_examples_run(installation, tmp_path, monkeypatch, capsys):
    """The published files come from a hub on loopback, and a script answers in place of their weights."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loader, "load_local_model", lambda *arguments: scripted_model(sensible_reply))
    examples, names = re.findall(r"^```python\n(.*?)^```", PAGE.read_text("utf-8"), re.DOTALL | re.MULTILINE), {}
    files = {"model.gguf": installation.model_path, "vectors.gguf": tiny_embedder(tmp_path / "vectors.gguf")}
    with running_hub(files={name: path.read_bytes() for name, path in files.items()}) as hub:
        monkeypatch.setitem(MODELS, "all-minilm-l6-v2", replace(hub.entry("vectors.gguf"), role="embedding"))
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", hub.url)
        for name in ("minicpm5-2b@q4_k_m", "minicpm5-2b@q8_0"):
            monkeypatch.setitem(MODELS, name, hub.entry("model.gguf"))
        for example in examples:
            exec(compile(example, PAGE, "exec"), names)
    names["model"].dispose()
    printed = capsys.readouterr().out
    assert printed.startswith("Take an umbrella.") and "42\n" in printed and "ready 100%" in printed
    assert [message["role"] for message in names["history"]] == ["user", "assistant", "tool", "assistant"]
    assert names["shared"].route == "minicpm"


def test_the_daemon_and_a_loaded_model_give_the_same_reply(installation):
    history, options = [{"role": "user", "content": "Hello"}], {"max_new_tokens": 8, "enable_thinking": False}
    with DaemonModel() as remote, MiniCPM5ForCausalLM.from_pretrained("tiny") as local:
        sessions = remote.create_session(), local.create_session()
        there, here = (session.generate(history, **options).result() for session in sessions)
        assert {session.count_tokens(history, **options) for session in sessions} == {here.usage.prompt_tokens}
    assert (there.message, there.finish_reason, there.limit) == (here.message, here.finish_reason, here.limit)
    assert here.message["content"]


def test_chat_names_input_that_is_not_utf_8(installation):
    command = [installation.command, "chat"]
    ended = subprocess.run(command, input="Hi".encode("utf-16"), env=installation.env, capture_output=True)
    assert ended.returncode == 1 and b"not UTF-8" in ended.stderr


def test_chat_answers_piped_input_through_the_daemon_or_alone(installation):
    def chat(*arguments):
        command = [installation.command, "chat", "Sum up.", "--temperature=0", "--max-tokens=6", "--no-think"]
        ended = subprocess.run([*command, *arguments], input=b"Some text", env=installation.env, capture_output=True)
        assert ended.returncode == 0, ended.stderr
        return ended

    through_daemon, alone = chat(), chat("--model", installation.model_path)
    assert through_daemon.stdout == alone.stdout != b"\n"
    assert b"GPU" in alone.stderr and b"GPU" not in through_daemon.stderr
