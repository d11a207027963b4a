"""CPU time a request, idle memory and start-up of gateways in front of one mock upstream, all on loopback."""

import argparse
import asyncio
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import psutil
import uvloop
from workloads import LAST_WORD, workloads

CONNECTIONS = 32
KEY = "sk-benchmark-0123456789abcdef"
MODELS = ("joined", "framed", "padded", "paced")
HEADERS = {"authorization": f"Bearer {KEY}", "content-type": "application/json", "anthropic-version": "2023-06-01"}
SWITCHYARD = (
    "import sys, time, switchyard_rust.server as s; held = s.Server(sys.argv[1], int(sys.argv[2])); time.sleep(1e6)"
)
OFFLINE = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True"}
OFFLINE |= {"LITELLM_LOCAL_BLOG_POSTS": "True", "LITELLM_TELEMETRY": "False", "OTEL_SDK_DISABLED": "true"}


@dataclass
class Server:
    name: str
    url: str
    processes: list[psutil.Process]
    start_seconds: float

    def cpu_seconds(self):
        return sum(sum(process.cpu_times()[:2]) for process in self.processes)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def running(name, command, port, folder):
    settings = {"MINICPM_RUNTIME_HOME": str(folder), "MINICPM_RUNTIME_API_KEY": KEY, "UPSTREAM_KEY": KEY[::-1]}
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), **settings, **OFFLINE}
    log = folder / f"{name}.log"
    started = time.perf_counter()
    with log.open("w") as output:
        process = subprocess.Popen([str(word) for word in command], env=environment, stdout=output, stderr=output)
    try:
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            if process.poll() is not None:
                sys.exit(f"{name} did not start:\n{log.read_text()}")
            time.sleep(0.005)
        root, took = psutil.Process(process.pid), time.perf_counter() - started
        yield Server(name, f"http://127.0.0.1:{port}", [root, *root.children(recursive=True)], took)
    finally:
        process.terminate()
        process.wait()


def commands(folder, upstream, peers):
    """Each takes the port as its last word. Ours and Switchyard read the same file."""
    routes, models = folder / "routes.toml", folder / "litellm.yaml"
    tables = [
        f'[llm_clients.{m}]\nformat = "openai_chat"\nbase_url = "{upstream}/{m}"\napi_key_env = "UPSTREAM_KEY"\n'
        f'[targets.{m}]\nid = "{m}"\nllm_client = "{m}"\n[routes.{m}]\nid = "{m}"\ntype = "passthrough"\ntarget = "{m}"'
        for m in MODELS
    ]
    routes.write_text("\n".join(["schema_version = 1", *tables]))
    # This provider prefix makes LiteLLM translate every protocol to Chat, as the other two do.
    params = {m: {"model": f"hosted_vllm/{m}", "api_base": f"{upstream}/{m}", "api_key": KEY[::-1]} for m in MODELS}
    listed = [{"model_name": m, "litellm_params": {**params[m], "use_chat_completions_api": True}} for m in MODELS]
    settings = {"general_settings": {"master_key": KEY}, "litellm_settings": {"telemetry": False}}
    models.write_text(json.dumps({"model_list": listed, **settings}))
    return {
        "ours": [Path(sys.executable).with_name("minicpm-runtime"), "start", "--config", routes, "--port"],
        "Switchyard": [peers / "bin/python", "-c", SWITCHYARD, routes],
        "bare": [sys.executable, Path(__file__).with_name("bare_proxy.py"), upstream],
        "LiteLLM": [peers / "bin/litellm", "--config", models, "--host", "127.0.0.1", "--port"],
    }


async def cpu_ms_a_request(server, workload, seconds):
    body, served = json.dumps(workload.body).encode(), 0

    async def call_until(session, end):
        nonlocal served
        while time.perf_counter() < end:
            async with session.post(server.url + workload.path, data=body, headers=HEADERS) as response:
                reply = await response.read()
            if response.status != 200 or LAST_WORD.encode() not in reply:
                sys.exit(f"{server.name} failed {workload.name!r}: {response.status} {reply[:500]}")
            served += 1

    async def load(session, duration):
        end = time.perf_counter() + duration
        await asyncio.gather(*(call_until(session, end) for _ in range(CONNECTIONS)))

    async with aiohttp.ClientSession() as session:
        await load(session, seconds / 5)
        served, before = 0, server.cpu_seconds()
        await load(session, seconds)
        return (server.cpu_seconds() - before) * 1000 / served


def row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def cell(rounds, column):
    """The median, and for a peer the median of its ratio to the first server in the same round."""
    cost = statistics.median(figures[column] for figures in rounds)
    times = statistics.median(figures[column] / figures[0] for figures in rounds)
    return f"{cost:.3g} ({times:.1f}x)" if column else f"{cost:.3g}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="a virtual environment that holds both peers")
    parser.add_argument("--only", default="", help="run the workloads whose names hold this text")
    parser.add_argument("--servers", default="ours,Switchyard,LiteLLM,bare")
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with ExitStack() as stack:
        folder, port = Path(stack.enter_context(tempfile.TemporaryDirectory())), free_port()
        mock = [sys.executable, Path(__file__).with_name("mock_upstream.py"), port]
        upstream = stack.enter_context(running("upstream", mock, port, folder))
        known, servers = commands(folder, upstream.url, options.peers), []
        for name in options.servers.split(","):
            port = free_port()
            servers.append(stack.enter_context(running(name, [*known[name], port], port, folder)))
        row("", *(server.name for server in servers))
        row("---", *("---" for _ in servers))
        row("Start-up, s", *(f"{server.start_seconds:.2f}" for server in servers))
        resident = [[process.memory_info().rss / 1e6 for process in server.processes] for server in servers]
        row("Idle memory, MB", *(" + ".join(f"{size:.0f}" for size in sizes) for sizes in resident))
        for workload in (workload for workload in workloads() if options.only in workload.name):
            rounds = [
                [uvloop.run(cpu_ms_a_request(server, workload, options.seconds)) for server in servers]
                for _ in range(options.rounds)
            ]
            row(workload.name, *(cell(rounds, column) for column in range(len(servers))))


if __name__ == "__main__":
    main()
