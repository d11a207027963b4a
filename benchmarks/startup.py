"""From `minicpm-runtime start` to the first token, and what the daemon then costs while idle."""

import argparse
import http.client
import json
import os
import secrets
import statistics
import subprocess
import sys
import time
from contextlib import closing
from urllib.parse import urlsplit

import psutil


def first_token(url: str, key: str, model: str) -> None:
    body = {"model": model, "messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 1}
    with closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body), {"x-api-key": key})
        if (reply := connection.getresponse()).status != 200:
            sys.exit(reply.read().decode())


def report_idle(supervisor: psutil.Process, seconds: float) -> None:
    def used() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in family)

    family = [supervisor, *supervisor.children(recursive=True)]
    time.sleep(2)
    before = used()
    time.sleep(seconds)
    sizes = " + ".join(f"{process.memory_info().rss / 1e6:.0f}" for process in family)
    print(f"idle: {100 * (used() - before) / seconds:.2f}% of a core over {seconds:g} s; {sizes} MB resident")


def run(model: str, idle_seconds: float) -> float:
    key = secrets.token_urlsafe()
    command = [sys.executable, "-m", "minicpm_runtime.runtime.cli", "start", "--model", model, "--port", "0"]
    settings = {"MINICPM_RUNTIME_API_KEY": key, "MINICPM_RUNTIME_LOG": "error"}
    environment = {"MINICPM_RUNTIME_BACKEND": "webgpu", **os.environ, **settings}
    started = time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as daemon:
        try:
            assert daemon.stdout
            greeting = daemon.stdout.readline() or sys.exit("the daemon did not start")
            serving = time.perf_counter() - started
            first_token(greeting.split()[-1], key, model)
            answered = time.perf_counter() - started
            print(f"serving after {serving:.2f} s, first token after {answered:.2f} s", flush=True)
            if idle_seconds:
                report_idle(psutil.Process(daemon.pid), idle_seconds)
        finally:
            daemon.terminate()
            daemon.communicate()
    return answered


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--runs", type=int, default=5, help="after one that fills the system's caches")
    parser.add_argument("--idle-seconds", type=float, default=20)
    arguments = parser.parse_args()
    run(arguments.model, arguments.idle_seconds)
    print(f"median to first token: {statistics.median(run(arguments.model, 0) for _ in range(arguments.runs)):.2f} s")
