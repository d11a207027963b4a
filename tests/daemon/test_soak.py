import os
import random
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest

from support.daemon import wait_for

ROUNDS = 6
FAULTS = [
    ("worker", signal.SIGKILL),
    ("worker", signal.SIGSTOP),
    ("worker", signal.SIGUSR1),
    ("gateway", signal.SIGKILL),
    ("gateway", signal.SIGSTOP),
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


@pytest.mark.slow
def test_service_returns_by_itself_after_every_fault_under_load(installation):
    def status(role):
        return daemon.worker() if role == "worker" else daemon.record()["gateway"]

    faults = random.Random(0).sample(FAULTS * ROUNDS, len(FAULTS) * ROUNDS)
    with installation.start("--hang-timeout", "4s", PYTHONPATH=str(Path(__file__).with_name("faults"))) as daemon:
        supervisor, enough = psutil.Process(daemon.process.pid), threading.Event()
        daemon.ask()
        descriptors, memory = supervisor.num_fds(), supervisor.memory_info().rss
        with ThreadPoolExecutor() as pool:
            callers = [pool.submit(keep_asking, daemon, enough, seed) for seed in range(3)]
            try:
                for role, fault in faults:
                    pid = status(role)["pid"]
                    os.kill(pid, fault)
                    wait_for(lambda role=role, pid=pid: (now := status(role))["state"] == "ready" and now["pid"] != pid)
                    wait_for(lambda: daemon.get("/health")[0] == 200)
                    assert daemon.ask().usage.completion_tokens == 4
            finally:
                enough.set()
        assert set(sum((caller.result() for caller in callers), Counter())) == {"whole", "error", "left"}
        assert len(daemon.children()) == 2
        assert supervisor.num_fds() == descriptors
        assert supervisor.memory_info().rss < memory + 8 * 2**20
