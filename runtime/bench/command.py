"""The command `bench`."""

import os
import sys
from typing import get_args

from click import Choice, IntRange, UsageError, command, option

from minicpm_runtime.core.engine_options import WebGpuChoice
from minicpm_runtime.core.errors import MiniCPMError
from minicpm_runtime.runtime.commands.flags import NAME, POSITIVE, adapter_flag, json_flag, memory_flag

DEFAULT_SCENARIOS = "decode,prefill:4096,depth:8192,depth:32768,streams:8,streams:16,cached:20000"


@command
@option("--model", type=NAME, help="The model to measure; the daemon's default if left out.")
@option("--scenarios", "-s", default=DEFAULT_SCENARIOS, help="Any of these, in any size.")
@option("--tokens", type=IntRange(min=2), default=128, help="The length of each decoded reply.")
@option("--runs", type=POSITIVE, default=5, help="Timed runs of each scenario, after one to warm up.")
@option("--peer", is_flag=True, help="Also run the llama-server on PATH, on the same file.")
@option("--url", type=NAME, help="Measure a daemon that is already running, with your key.")
@option("--drafts", is_flag=True, help="Use speculative decoding, as a daemon does by default.")
@option("--webgpu", type=Choice(get_args(WebGpuChoice)), help="The WebGPU implementation; auto if left out.")
@adapter_flag
@memory_flag
@json_flag
def bench(
    model: str | None,
    scenarios: str,
    tokens: int,
    runs: int,
    peer: bool,
    url: str | None,
    drafts: bool,
    webgpu: WebGpuChoice | None,
    adapter: str | None,
    gpu_memory_mb: int | None,
    as_json: bool,
) -> None:
    """Measure speed over HTTP, alone or beside llama.cpp."""
    import asyncio
    import shutil
    import signal

    import msgspec
    from msgspec.structs import replace

    from minicpm_runtime.core.home import api_key
    from minicpm_runtime.core.logs import configure_logs
    from minicpm_runtime.core.specs import BACKEND_VARIABLE, wanted_backend
    from minicpm_runtime.manifests import DAEMON_DEFAULT
    from minicpm_runtime.runtime.bench.run import Bench
    from minicpm_runtime.runtime.bench.scenarios import parse_scenario
    from minicpm_runtime.runtime.bench.servers import Server
    from minicpm_runtime.runtime.plan import Overrides, make_plan, obtain_models
    from minicpm_runtime.store.store import Store

    if url and (drafts or webgpu or adapter or gpu_memory_mb):
        raise UsageError("--drafts, --webgpu, --adapter and --gpu-memory-mb cannot change the daemon at --url")
    configure_logs("bench")
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    model = model or DAEMON_DEFAULT
    names = dict.fromkeys(name.strip() for name in scenarios.split(","))
    benchmark = Bench(model, [parse_scenario(name, runs) for name in names], tokens, runs)
    llama = shutil.which("llama-server") if peer else None
    if peer and not llama:
        raise MiniCPMError("--peer needs llama.cpp's llama-server on PATH")
    if url:
        asyncio.run(benchmark.run_at(Server(url, api_key())))
    else:
        os.environ[BACKEND_VARIABLE] = wanted_backend() or "webgpu"  # or our worker might run llama.cpp too
        plan = make_plan(Overrides(model=model, adapter=adapter, gpu_memory_mb=gpu_memory_mb))
        plan = replace(plan, options=replace(plan.options, drafts=drafts, webgpu=webgpu or "auto"))
        obtain_models(plan)
        asyncio.run(benchmark.run_own(plan))
    if llama:
        asyncio.run(benchmark.run_llama(llama, Store().verify(model).path))
    print(msgspec.json.encode(benchmark.report).decode() if as_json else benchmark.table())
    sys.exit(0 if benchmark.succeeded else 1)
