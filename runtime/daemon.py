"""The daemon in the foreground: start-up checks, the banner, signals and the record for `status`."""

import asyncio
import json
import os
import shlex
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import cast

from minicpm_runtime.core.errors import MiniCPMError
from minicpm_runtime.core.home import api_key, key_expression
from minicpm_runtime.core.instance import DaemonRecord, daemon_lock
from minicpm_runtime.core.logs import log
from minicpm_runtime.core.server_options import ServerOptions
from minicpm_runtime.core.specs import GatewaySpec
from minicpm_runtime.runtime import systemd
from minicpm_runtime.runtime.plan import Overrides, Plan, make_plan, obtain_models
from minicpm_runtime.runtime.supervision.supervisor import Supervisor
from minicpm_runtime.store.store import Store


def dry_run(overrides: Overrides, server: ServerOptions) -> None:
    plan = make_plan(overrides)
    server.tls_context()
    store = Store()
    for name in plan.config.local_models:
        if store.is_stored(name):
            store.verify(name)
        print(f"{name}: {'verified' if store.is_stored(name) else 'not stored yet; it is downloaded when needed'}")
    print("Routes:", *(f"  {route}" for route in plan.routes), sep="\n")
    print(f"server OK: {', '.join(sorted(plan.config.routes))}")


def run(
    runner: asyncio.Runner,
    overrides: Overrides,
    server: ServerOptions,
    routing_log: Path | None,
    hang_seconds: float | None,
) -> None:
    """Runs the daemon until it is stopped. Every quick check comes before the download, which may take an hour."""
    plan = make_plan(overrides)
    server.tls_context()
    if overrides.config:
        log.info("config read", path=str(overrides.config))
    with daemon_lock():
        server = server.with_free_port()
        spec = plan.gateway_spec(server, api_key(), routing_log)
        record = DaemonRecord(os.getpid(), server.url, server.tls_cert, routes=plan.routes)
        record.save()
        if not (server.tls_cert or server.resolves_to_loopback):
            log.warning(f"the key and prompts will reach {server.host} unencrypted; add --tls-cert and --tls-key")
        obtain_models(plan)
        runner.run(Daemon(overrides, plan, spec, record).serve(hang_seconds))


class Daemon:
    def __init__(self, overrides: Overrides, plan: Plan, spec: GatewaySpec, record: DaemonRecord) -> None:
        self._overrides = overrides
        self._plan = plan
        self._spec = spec
        self._record = record
        self._terminated = asyncio.Event()

    async def serve(self, hang_seconds: float | None) -> None:
        """Serves until a signal comes. The first SIGTERM drains the requests; a second, or Ctrl-C, stops at once."""
        stop_at_once = cast("asyncio.Task[None]", asyncio.current_task()).cancel
        on_terminal = os.isatty(2)
        for placement in self._spec.workers.values():
            if not placement.on_demand:
                log.info("loading", model=placement.model)
        supervisor = Supervisor(self._spec, self._plan.options, hang_seconds, self._save)

        def on_sighup() -> None:
            if on_terminal and not os.isatty(2):  # the terminal was closed
                stop_at_once()
            else:
                self._reload(supervisor)

        on_signal(signal.SIGTERM, stop_at_once)
        if sys.platform != "win32":
            on_signal(signal.SIGHUP, on_sighup)
        with suppress(asyncio.CancelledError):
            async with supervisor:
                on_signal(signal.SIGTERM, self._terminated.set)
                self._record.state = "serving"
                self._record.save()
                print(banner(self._record), flush=True)
                systemd.announce_ready()
                await self._terminated.wait()
                on_signal(signal.SIGTERM, stop_at_once)
                self._record.state = "stopping"
                self._record.save()
                systemd.notify("STOPPING=1")
                log.info("stopping once the requests in flight have ended")
                await supervisor.drain(self._spec.server.shutdown_seconds)
        log.info("stopped")

    def _reload(self, supervisor: Supervisor) -> None:
        try:
            plan = make_plan(self._overrides)
            self._plan.check_reload(plan)
        except MiniCPMError as error:
            log.error("config not reloaded; the old one stays", cause=str(error))
        else:
            self._record.routes = plan.routes
            self._record.save()
            supervisor.reload(plan.gateway_config)

    def _save(self, supervisor: Supervisor) -> None:
        self._record.gateway = supervisor.gateway.status
        self._record.workers = [worker.status for worker in supervisor.workers.values() if worker.status.listed]
        self._record.save()


def on_signal(number: signal.Signals, action: Callable[[], object]) -> None:
    loop = asyncio.get_running_loop()
    signal.signal(number, lambda *_: loop.is_closed() or loop.call_soon_threadsafe(action))


def banner(record: DaemonRecord) -> str:
    """Returns what `start` prints once it serves: the workers, the routes, and a request to try."""
    lines = [f"Serving at {record.url}/v1"]
    for worker in record.workers:
        if worker.role == "vision" or worker.adapter is None:
            lines.append(f"  {worker.model} when an image first needs it")
            continue
        adapter = worker.adapter.describe()
        use = "for redaction" if worker.role == "detector" else f"with a window of {worker.context_window:,} tokens"
        lines.append(f"  {worker.model} on {adapter}, {use}")
        if rate := worker.bytes_per_second:
            lines += [
                f"    That is a software adapter: it reads about {rate:,} bytes of new text a second, so 10 KB wait "
                f"{10_000 / rate:,.0f} s.",
                '    Install a GPU\'s driver or, to mask by patterns alone, set [redaction] model = "none".',
            ]
    lines += ["", "Routes:", *(f"  {route}" for route in record.routes)]
    body = {
        "model": next(route.id for route in record.routes if route.default),
        "messages": [{"role": "user", "content": "Say hello."}],
        "max_tokens": 256,
    }
    trust = f" --cacert {shlex.quote(record.tls_cert)}" if record.tls_cert else ""
    request = (
        f"  curl{trust} {shlex.quote(record.url + '/v1/chat/completions')}",
        f'-H "Authorization: Bearer {key_expression()}"',
        "-H 'Content-Type: application/json'",
        f"-d {shlex.quote(json.dumps(body))}",
    )
    return "\n".join(
        [*lines, "", f"Open {record.url}/ui, or try it from another terminal:", "", " \\\n    ".join(request), ""]
    )
