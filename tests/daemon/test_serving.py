import json
import os
import shlex
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest

from support.daemon import HELLO, Installation, wait_for


@pytest.fixture(scope="module")
def daemon(installation):
    with installation.start() as daemon:
        yield daemon


def test_a_streamed_reply_equals_the_whole_one(daemon):
    whole = daemon.ask(12, seed=7)
    chunks = list(daemon.ask(12, seed=7, stream=True, stream_options={"include_usage": True}))
    text = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
    assert text == whole.choices[0].message.content != ""
    assert chunks[-1].usage.completion_tokens == whole.usage.completion_tokens == 12


def test_requests_at_once_each_get_their_own_reply(daemon):
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(daemon.ask, range(3, 11)))
    assert [reply.usage.completion_tokens for reply in replies] == list(range(3, 11))


def test_the_printed_request_works_as_pasted_in_a_bare_shell(daemon):
    request = daemon.output[daemon.output.index("curl") :]
    pasted = subprocess.run(["env", "-i", "sh", "-c", request], capture_output=True, check=True)
    assert json.loads(pasted.stdout)["choices"][0]["message"]["role"] == "assistant"


def test_status_names_the_worker_and_its_adapter(daemon, installation):
    worker = daemon.get("/v1/status")[1]["workers"][0]
    assert (worker["role"], worker["state"], worker["model"]) == ("text", "ready", "tiny")
    assert worker["pid"] in [child.pid for child in daemon.children()]
    assert worker["memory"]["held_bytes"] > 0
    assert ("software adapter" in daemon.log) == worker["adapter"]["software"]
    assert json.loads(installation.run("status", "--json").stdout)["workers"][0]["pid"] == worker["pid"]
    assert worker["adapter"]["name"] in installation.run("status").stdout
    assert daemon.get("/health")[0] == 200
    assert {model.id for model in daemon.client.models.list()} == {"tiny", "minicpm", "minicpm-v-4.6"}


def test_the_log_is_json_and_holds_no_key_or_prompt(daemon):
    daemon.ask(messages=[{"role": "user", "content": "CANARY-P"}])
    with pytest.raises(openai.BadRequestError, match="prompt is too long"):
        daemon.ask(messages=[{"role": "user", "content": "CANARY-P " * 5000}])
    seen = daemon.log + daemon.output + str([child.cmdline() for child in daemon.children()])
    assert daemon.key not in seen
    assert "CANARY-P" not in seen
    assert all(json.loads(line)["event"] for line in daemon.log.splitlines())


@pytest.mark.skipif(not psutil.LINUX, reason="reads what the kernel lists of each process")
def test_only_the_worker_loads_wgpu_and_its_sockets_are_private(daemon):
    worker = psutil.Process(daemon.worker()["pid"])
    processes = [psutil.Process(daemon.process.pid), *daemon.children()]
    assert [p for p in processes if any("wgpu_native" in part.path for part in p.memory_maps())] == [worker]
    [folder] = {Path(socket.laddr).parent for socket in worker.net_connections("unix") if socket.laddr}
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert worker.net_connections("inet") == []


def test_leaving_stops_the_work(daemon):
    worker = psutil.Process(daemon.worker()["pid"])
    daemon.stream_under_way().close()
    wait_for(lambda: worker.cpu_percent(0.2) == 0)
    assert daemon.ask().usage.completion_tokens == 4


def test_a_second_start_says_that_one_is_running(daemon, installation):
    second = installation.run("start", "--model", "tiny", "--port", "0")
    assert second.returncode == 1
    assert f"already running at {daemon.url} (pid {daemon.process.pid})" in second.stderr
    assert daemon.record()["pid"] == daemon.process.pid


def test_bench_measures_a_running_daemon(daemon, installation):
    bench = installation.run(
        "bench", "--url", daemon.url, "--model", "tiny", "-s", "decode", "--tokens", 8, "--runs", 1
    )
    assert bench.returncode == 0, bench.stderr
    assert "tok/s" in bench.stdout.splitlines()[-1]


@pytest.mark.slow
def test_real_weights_answer_through_the_official_client(tmp_path, smollm2_135m):
    with Installation(tmp_path).with_model("smol", smollm2_135m).start(model="smol") as daemon:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        stream = daemon.client.chat.completions.create(
            model="smol", messages=question, temperature=0, max_tokens=10, stream=True
        )
        assert "Paris" in "".join(choice.delta.content or "" for chunk in stream for choice in chunk.choices)


@pytest.mark.parametrize(
    ("sdk", "call"),
    [("openai", "OpenAI().chat.completions"), ("anthropic", "Anthropic().messages")],
    ids=["openai", "anthropic"],
)
def test_connect_gives_an_sdk_all_that_it_needs(daemon, installation, sdk, call):
    code = f"import {sdk}; print({sdk}.{call}.create(model='minicpm', max_tokens=2, messages={HELLO}).model)"
    script = installation.run("connect", sdk).stdout + shlex.join([sys.executable, "-c", code])
    assert subprocess.check_output(["env", "-i", "sh", "-c", script], text=True) == "tiny\n"


@pytest.mark.parametrize(
    ("client", "program"), [("claude-code", "claude"), ("codex", "codex"), ("opencode", "opencode")]
)
def test_connect_tells_an_agent_the_address_key_and_real_window(daemon, installation, tmp_path, client, program):
    (tmp_path / program).write_text('#!/bin/sh\nenv\necho "$@"\n')
    (tmp_path / program).chmod(0o755)
    connect = installation.run("connect", client)
    command = connect.stdout
    assert "will not fit in this window" in connect.stderr
    given = subprocess.check_output(command, shell=True, env={"PATH": f"{tmp_path}:{os.defpath}"}, text=True)
    key = installation.run("key", "--route", "minicpm", "--name", client).stdout.strip()
    assert key not in command and daemon.key not in command + given
    assert sorted(model.id for model in daemon.client.with_options(api_key=key).models.list()) == [
        model.id for model in daemon.client.models.list()
    ]
    assert all(fact in given for fact in (daemon.url, key, "4096", "minicpm"))


def test_the_shell_completes_commands(installation):
    script = """
    eval "$(minicpm-runtime completion bash)"
    COMP_WORDS=(minicpm-runtime st) COMP_CWORD=1
    _minicpm_runtime_completion minicpm-runtime
    echo "${COMPREPLY[@]}"
    """
    env = {"PATH": f"{installation.command.parent}:{os.defpath}"}
    assert subprocess.check_output(["bash", "-c", script], env=env, text=True).split() == ["start", "status", "stop"]
