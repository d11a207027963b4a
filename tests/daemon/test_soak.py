import os
import random
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from support.daemon import wait_for, with_faults
from support.hub import running_hub

ROUNDS = 25
FAULTS = [
    *((role, fault) for role in ("gateway", "text") for fault in (signal.SIGKILL, signal.SIGSTOP)),
    ("text", signal.SIGUSR1),
    ("vision", signal.SIGKILL),
    ("vision", "full disk"),
    ("supervisor", signal.SIGSTOP),
]


def keep_asking(daemon, enough, seed):
    """How each request ended. One caller in four leaves early."""
    chance, endings = random.Random(seed), Counter()
    while not enough.wait(0.05):
        try:
            with daemon.ask(20, stream=True, stream_options={"include_usage": True}) as stream:
                if chance.random() < 0.25:
                    endings["left"] += 1
                    continue
                chunks = list(stream)
        except Exception as error:
            assert not isinstance(error, openai.APITimeoutError) and "Timeout" not in type(error).__name__
            endings["error"] += 1
        else:
            assert sum(bool(choice.finish_reason) for chunk in chunks for choice in chunk.choices) == 1
            assert chunks[-1].usage.completion_tokens == 20
            endings["whole"] += 1
    return endings


def status(daemon, role):
    record = daemon.record()
    return next(each for each in (record["gateway"], *record["workers"]) if each["role"] == role)


def inject(installation, daemon, role, fault):
    """Returns once the daemon has dealt with it."""
    if role == "supervisor":
        daemon.process.send_signal(fault)
        try:
            assert daemon.ask().usage.completion_tokens == 4
        finally:
            daemon.process.send_signal(signal.SIGCONT)
    elif fault == "full disk":
        wait_for(lambda: status(daemon, role)["state"] == "unloaded")
        installation.run("remove", "late")
        with daemon.full_disk(), pytest.raises(openai.InternalServerError, match="too full"):
            daemon.ask(model="late")
    elif role == "vision":
        with daemon.ask(4000, "late", stream=True) as stream, pytest.raises(openai.APIError, match="signal 9"):
            os.kill(wait_for(lambda: status(daemon, role)["pid"]), fault)
            list(stream)
    else:
        pid = status(daemon, role)["pid"]
        os.kill(pid, fault)
        wait_for(lambda: (now := status(daemon, role))["state"] == "ready" and now["pid"] != pid)
    wait_for(lambda: daemon.get("/health")[0] == 200)
    assert daemon.ask(model="late" if role == "vision" else "tiny").usage.completion_tokens == 4


@pytest.mark.slow
def test_service_returns_by_itself_after_each_of_200_faults_under_load(installation, tmp_path):
    config = tmp_path / "idle.toml"
    config.write_text("[runtime]\nvision_idle_seconds = 0.5\n")
    flags = "--hang-timeout", "4s", "--vision-model", "late", "--config", config
    with (
        running_hub(files={"late.gguf": installation.model_path.read_bytes()}) as hub,
        installation.start(*flags, **with_faults(hub, late="late.gguf")) as daemon,
    ):
        installation.env |= with_faults(hub, late="late.gguf")
        supervisor, enough = psutil.Process(daemon.process.pid), threading.Event()
        daemon.ask()
        descriptors, memory = supervisor.num_fds(), supervisor.memory_info().rss
        with ThreadPoolExecutor() as pool:
            callers = [pool.submit(keep_asking, daemon, enough, seed) for seed in range(3)]
            try:
                for role, fault in random.Random(0).sample(FAULTS * ROUNDS, len(FAULTS) * ROUNDS):
                    inject(installation, daemon, role, fault)
            finally:
                enough.set()
        assert set(sum((caller.result() for caller in callers), Counter())) == {"whole", "error", "left"}
        wait_for(lambda: len(daemon.children()) == 2 and supervisor.num_fds() == descriptors, 10)
        assert supervisor.memory_info().rss < memory + 8 * 2**20
