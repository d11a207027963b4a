"""The gateway process. Its supervisor tells it where the workers are, when to reload and when to shut down."""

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

OPEN_FILES = 8 * MAX_IN_FLIGHT  # with room for idle connections


async def serve(supervisor: SupervisorChannel, spec: GatewaySpec) -> None:
    loop = asyncio.get_running_loop()
    server = spec.server
    workers = SupervisedWorkers({name: worker.initial_status for name, worker in spec.workers.items()}, supervisor.send)
    routing_log = Path(spec.routing_log) if spec.routing_log else None
    draining = asyncio.Event()

    def configure(message: Reload) -> Config:
        config = parse_config(message.config_text, spec.config_source).serving(message.text_model, message.vision_model)
        workers.unload_after(config.runtime.vision_idle_seconds)
        return config

    def handle(message: ControlMessage) -> None:
        match message:
            case WorkerUpdate():
                workers.update(message)
            case Drain():
                draining.set()
            case Reload():
                try:
                    gateway.reload(configure(message))
                    log.info("config reloaded")
                except MiniCPMError as error:
                    log.error("config not reloaded; the old one stays", cause=str(error))

    def heartbeat() -> None:
        supervisor.send(Heartbeat())
        loop.call_later(HEARTBEAT_SECONDS, heartbeat)

    config = configure(spec.config)
    logs = {"routing_log": routing_log, "audit_log": home() / "audit.jsonl"}
    gateway = Gateway(config, workers, spec.key, host=server.host, home=home(), **logs)
    supervisor.on_exit = gateway.ledger.flush
    supervisor.listen(lambda message: loop.call_soon_threadsafe(handle, message))
    runner = gateway.runner(server.shutdown_seconds + SHUTDOWN_GRACE_SECONDS)
    await runner.setup()
    site = web.TCPSite(runner, server.host, server.port, backlog=server.backlog, ssl_context=server.tls_context())
    try:
        await site.start()
    except OSError as error:
        raise server.bind_error(error) from None
    supervisor.send(Ready())
    heartbeat()
    expiry = asyncio.create_task(gateway.expire_stored_data())
    await draining.wait()
    expiry.cancel()
    await runner.cleanup()
    await gateway.close()


def raise_open_file_limit() -> None:
    """Raises the limit on open files. A request in flight takes two sockets, and a shell may allow only 256."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def main(supervisor: SupervisorChannel, spec: GatewaySpec) -> None:
    raise_open_file_limit()
    new_event_loop().run_until_complete(serve(supervisor, spec))


if __name__ == "__main__":
    SupervisorChannel().run("gateway", GatewaySpec, main)
