"""The life of the HTTP server, which the supervisor tells where the workers are, when to reload and when to end."""

import asyncio
import sys
from pathlib import Path

from aiohttp import web

from minicpm_runtime.core.errors import MiniCPMError
from minicpm_runtime.core.home import home
from minicpm_runtime.core.logs import log
from minicpm_runtime.core.specs import GatewaySpec
from minicpm_runtime.core.supervisor_channel import SupervisorChannel
from minicpm_runtime.core.wire import (
    HEARTBEAT_SECONDS,
    SHUTDOWN_GRACE_SECONDS,
    ControlMessage,
    Drain,
    Heartbeat,
    Ready,
    Reload,
    WorkerUpdate,
)
from minicpm_runtime.gateway.app import MAX_IN_FLIGHT, Gateway
from minicpm_runtime.gateway.config.file import Config, parse_config
from minicpm_runtime.gateway.workers import SupervisedWorkers

if sys.platform == "win32":
    from asyncio import SelectorEventLoop as new_event_loop  # the default loop there cannot watch ZeroMQ's sockets
else:
    from uvloop import new_event_loop


async def serve(supervisor: SupervisorChannel, spec: GatewaySpec) -> None:
    loop = asyncio.get_running_loop()
    server = spec.server
    workers = SupervisedWorkers({name: worker.initial_status for name, worker in spec.workers.items()}, supervisor.send)
    routing_log = Path(spec.routing_log) if spec.routing_log else None
    draining = asyncio.Event()

    def configure(order: Reload) -> Config:
        config = parse_config(order.config_text, spec.config_source).serving(order.text_model, order.vision_model)
        workers.unload_after(config.runtime.vision_idle_seconds)
        return config

    def obey(order: ControlMessage) -> None:
        match order:
            case WorkerUpdate():
                workers.update(order)
            case Drain():
                draining.set()
            case Reload():
                try:
                    gateway.reload(configure(order))
                    log.info("config reloaded")
                except MiniCPMError as error:
                    log.error("config not reloaded; the old one stays", cause=str(error))

    def pulse() -> None:
        supervisor.send(Heartbeat())
        loop.call_later(HEARTBEAT_SECONDS, pulse)

    config = configure(spec.config)
    logs = {"routing_log": routing_log, "audit_log": home() / "audit.jsonl"}
    gateway = Gateway(config, workers, spec.key, host=server.host, **logs)
    supervisor.listen(lambda order: loop.call_soon_threadsafe(obey, order))
    runner = gateway.runner(server.shutdown_seconds + SHUTDOWN_GRACE_SECONDS)
    await runner.setup()
    site = web.TCPSite(runner, server.host, server.port, backlog=server.backlog, ssl_context=server.tls_context())
    try:
        await site.start()
    except OSError as error:
        raise server.bind_error(error) from None
    supervisor.send(Ready())
    pulse()
    await draining.wait()
    await runner.cleanup()
    await gateway.close()


def allow_more_sockets() -> None:
    """A request in flight takes two, and a shell allows as few as 256."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 8 * MAX_IN_FLIGHT if hard == resource.RLIM_INFINITY else min(8 * MAX_IN_FLIGHT, hard)
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def main(supervisor: SupervisorChannel, spec: GatewaySpec) -> None:
    allow_more_sockets()
    new_event_loop().run_until_complete(serve(supervisor, spec))
