"""From `minicpm-runtime start` to the first token, step by step, and what the daemon then costs while idle."""

import argparse
import http.client
import json
import os
import secrets
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import closing
from datetime import datetime
from urllib.parse import urlsplit

import psutil


def first_token(url: str, key: str, model: str) -> None:
    body = {"model": model, "messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 1}
    with closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body), {"x-api-key": key})
        if (reply := connection.getresponse()).status != 200:
            sys.exit(reply.read().decode())


def report_idle(supervisor: psutil.Process, seconds: float) -> None:
    children = {child.cmdline()[-1].split(".")[1]: child for child in supervisor.children()}
    family = {"supervisor": supervisor, **children}
    time.sleep(5)
    before = {name: sum(process.cpu_times()[:2]) for name, process in family.items()}
    time.sleep(seconds)
    print(f"idle for {seconds:g} s:")
    for name, process in family.items():
        share = 100 * (sum(process.cpu_times()[:2]) - before[name]) / seconds
        files = sum(mapped.rss for mapped in process.memory_maps() if mapped.path.startswith("/"))
        resident = f"{process.memory_info().rss / 1e6:.0f} MB resident, {files / 1e6:.0f} of them mapped files"
        print(f"  {name}: {share:.2f}% of a core; {resident}", flush=True)


def logged_moments(log: str) -> dict[str, float]:
    moments = {}
    for entry in (json.loads(line) for line in log.splitlines() if line.startswith("{")):
        if entry["level"] == "debug":
            moments.setdefault(
                f"{entry['process']}: {entry['event']}", datetime.fromisoformat(entry["timestamp"]).timestamp()
            )
    return moments


def run(model: str, idle_seconds: float = 0) -> dict[str, float]:
    """The seconds from the command to each step."""
    key = secrets.token_urlsafe()
    command = [sys.executable, "-m", "minicpm_runtime.runtime.cli", "start", "--model", model, "--port", "0"]
    settings = {"MINICPM_RUNTIME_API_KEY": key, "MINICPM_RUNTIME_LOG": "debug"}
    environment = {"MINICPM_RUNTIME_BACKEND": "webgpu", **os.environ, **settings}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or each start would compile every module again
    started = time.time()
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as daemon:
        try:
            assert daemon.stdout
            greeting = daemon.stdout.readline() or sys.exit(daemon.communicate()[1])
            moments = {"serving": time.time()}
            first_token(greeting.split()[-1], key, model)
            moments["first token"] = time.time()
            if idle_seconds:
                report_idle(psutil.Process(daemon.pid), idle_seconds)
        finally:
            daemon.terminate()
        moments |= logged_moments(daemon.communicate()[1])
    return {step: moment - started for step, moment in moments.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--runs", type=int, default=5, help="after one that fills the system's caches")
    parser.add_argument("--idle-seconds", type=float, default=60, help="measured in the last run")
    arguments = parser.parse_args()
    run(arguments.model)
    seconds = defaultdict(list)
    for left in reversed(range(arguments.runs)):
        for step, elapsed in run(arguments.model, 0 if left else arguments.idle_seconds).items():
            seconds[step].append(elapsed)
    print("seconds from the command: median (least to most)")
    for step, runs in sorted(seconds.items(), key=lambda item: statistics.median(item[1])):
        print(f"  {statistics.median(runs):.2f} ({min(runs):.2f} to {max(runs):.2f})  {step}")
