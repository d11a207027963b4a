"""The commands `start`, `status` and `stop`."""

import re
import signal
import sys
import time
from contextlib import nullcontext, suppress
from pathlib import Path

from click import IntRange, command, option

from minicpm_runtime.core.errors import MiniCPMError
from minicpm_runtime.runtime.commands.flags import (
    NAME,
    PATH,
    POSITIVE,
    config_flag,
    host_flag,
    json_flag,
    memory_flag,
    model_flag,
    port_flag,
)

MIN_HANG_SECONDS = 2  # two heartbeats


@command
@config_flag
@model_flag
@option("--vision-model", type=NAME, help="A model for images, loaded on first need.")
@host_flag
@port_flag
@option("--dry-run", is_flag=True, help="Check the config and the stored models, then exit.")
@option(
    "--adapter", type=NAME, multiple=True, help="The GPU to use: its index, or part of its name. Repeat it for several."
)
@memory_flag
@option("--max-context", type=POSITIVE, help="A smaller window than the model's, in tokens.")
@option("--tls-cert", type=PATH, help="Serve HTTPS with this PEM certificate.")
@option("--tls-key", type=PATH, help="The certificate's PEM key.")
@option("--routing-log-file", type=PATH, help="Append a JSON line for each routed call.")
@option("--backlog", type=IntRange(1, 2**31 - 1), default=65535, help="Connections that may wait to be accepted.")
@option("--shutdown-timeout", default="30s", help="How long SIGTERM waits for requests in flight.")
@option("--hang-timeout", metavar="DURATION", help="How long a silent process is left before a restart.")
@option("--environment-file", type=PATH, hidden=True)  # written by `service install`
def start(
    config: Path | None,
    model: str | None,
    vision_model: str | None,
    host: str,
    port: int,
    dry_run: bool,
    adapter: tuple[str, ...],
    gpu_memory_mb: int | None,
    max_context: int | None,
    tls_cert: Path | None,
    tls_key: Path | None,
    routing_log_file: Path | None,
    backlog: int,
    shutdown_timeout: str,
    hang_timeout: str | None,
    environment_file: Path | None,
) -> None:
    """Serve models and routes over HTTP, in the foreground."""
    from minicpm_runtime.runtime.supervision.child import prespawn

    shutdown_seconds = parse_duration("--shutdown-timeout", shutdown_timeout)
    hang_seconds = (
        parse_duration("--hang-timeout", hang_timeout, minimum=MIN_HANG_SECONDS) if hang_timeout is not None else None
    )
    if environment_file:
        from minicpm_runtime.runtime.service import restore_environment

        restore_environment(environment_file)
    children = [] if dry_run else ["gateway", "worker"] if model or not config else ["gateway"]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    quiet_on_interrupt = nullcontext() if dry_run else suppress(KeyboardInterrupt)
    with quiet_on_interrupt, prespawn(children) as runner:
        from minicpm_runtime.core.logs import configure_logs
        from minicpm_runtime.core.server_options import ServerOptions
        from minicpm_runtime.runtime import daemon
        from minicpm_runtime.runtime.plan import Overrides

        configure_logs("supervisor")
        overrides = Overrides(config, model, vision_model, list(adapter), gpu_memory_mb, max_context)
        cert, key = (str(path.absolute()) if path else None for path in (tls_cert, tls_key))
        server = ServerOptions(host, port, backlog, cert, key, shutdown_seconds)
        if dry_run:
            daemon.dry_run(overrides, server)
        else:
            daemon.run(runner, overrides, server, routing_log_file, hang_seconds)


@command
@json_flag
def status(as_json: bool) -> None:
    """Show the running daemon, its workers and routes, and what they saved. Exits with 1 when none runs."""
    import msgspec

    from minicpm_runtime.core.home import home
    from minicpm_runtime.core.instance import running_daemon
    from minicpm_runtime.gateway.monitoring.ledger import Ledger, summarise_ledger
    from minicpm_runtime.runtime.terminal.savings import print_savings

    record = running_daemon()
    if as_json:
        state = msgspec.to_builtins(record) or {"state": "not_running", "workers": []}
        print(msgspec.json.encode(state | {"savings": summarise_ledger(Ledger(home()))}).decode())
    else:
        print(record.describe() if record else "No daemon is running. Start one with `minicpm-runtime start`.")
        print_savings(home())
    sys.exit(0 if record else 1)


@command
def stop() -> None:
    """Stop the daemon, once its requests in flight have ended."""
    import psutil

    from minicpm_runtime.core.instance import running_daemon

    record = running_daemon()
    if record is None:
        print("No daemon is running.")
        return
    with suppress(psutil.NoSuchProcess):
        psutil.Process(record.pid).terminate()
    while (current := running_daemon()) and current.pid == record.pid:
        time.sleep(0.02)
    print(f"Stopped the daemon at {record.url}.")


def parse_duration(flag: str, duration: str, minimum: float = 0) -> float:
    """Returns the seconds in a duration such as "30", "500ms", "45s" or "1m 30s"."""
    units = {"ms": 0.001, "s": 1, "": 1, "m": 60, "h": 3600}
    part = r"(\d{1,9}(?:\.\d{1,9})?)(?: *(ms|s|m|h) *|$)"
    if not re.fullmatch(f"(?:{part})+", duration.strip()):
        raise MiniCPMError(f"{flag}: {duration!r} is not a duration such as 30s, 500ms or 2m")
    total: float = sum(float(number) * units[unit] for number, unit in re.findall(part, duration.strip()))
    if total < minimum:
        raise MiniCPMError(f"{flag} must be at least {minimum:g}s")
    return total


COMMANDS = (start, status, stop)
