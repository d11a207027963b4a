"""`start`, `status` and `stop`. Heavy imports wait inside the functions, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from minicpm_runtime.errors import MiniCPMError

ConfigFlag = Annotated[Path | None, Option(help="A TOML file of clients, targets and routes.")]
ModelFlag = Annotated[str | None, Option(help="A text model to serve; `models` lists them.")]
HostFlag = Annotated[str, Option(help="The address to listen on.")]
PortFlag = Annotated[int, Option("--port", "-p", min=0, max=65535, help="0 picks a free one.")]
AdapterFlag = Annotated[str | None, Option(help="The GPU to use: its index, or part of its name.")]
MemoryFlag = Annotated[int | None, Option(min=1, help="The memory that the workers may use in all, on each GPU.")]
JsonFlag = Annotated[bool, Option("--json", help="Print JSON.")]


def start(
    config: ConfigFlag = None,
    model: ModelFlag = None,
    vision_model: Annotated[str | None, Option(help="A model for images, loaded on first need.")] = None,
    host: HostFlag = "127.0.0.1",
    port: PortFlag = 4000,
    dry_run: Annotated[bool, Option("--dry-run", help="Check the config and the stored models, then exit.")] = False,
    adapter: Annotated[
        list[str] | None, Option(help="The GPU to use: its index, or part of its name. Repeat it for several.")
    ] = None,
    gpu_memory_mb: MemoryFlag = None,
    max_context: Annotated[int | None, Option(min=1, help="A smaller window than the model's, in tokens.")] = None,
    tls_cert: Annotated[Path | None, Option(help="Serve HTTPS with this PEM certificate.")] = None,
    tls_key: Annotated[Path | None, Option(help="The certificate's PEM key.")] = None,
    routing_log_file: Annotated[Path | None, Option(help="Append a JSON line for each routed call.")] = None,
    backlog: Annotated[int, Option(min=1, max=2**31 - 1, help="Connections that may wait to be accepted.")] = 65535,
    shutdown_timeout: Annotated[str, Option(help="How long SIGTERM waits for requests in flight.")] = "30s",
    hang_timeout: Annotated[str | None, Option(help="How long a silent process is left before a restart.")] = None,
    environment_file: Annotated[Path | None, Option(hidden=True)] = None,  # written by `service install`
) -> None:
    """Serve models and routes over HTTP, in the foreground."""
    from minicpm_runtime.runtime.logs import configure_logs  # first, since it makes structlog lighter

    # isort: split
    from minicpm_runtime.runtime import daemon
    from minicpm_runtime.runtime.listening import Listening
    from minicpm_runtime.runtime.plan import Wishes
    from minicpm_runtime.runtime.service import restore_environment

    if environment_file:
        restore_environment(environment_file)
    configure_logs("supervisor")
    wishes = Wishes(config, model, vision_model, adapter, gpu_memory_mb, max_context)
    cert, key = (str(path.absolute()) if path else None for path in (tls_cert, tls_key))
    listening = Listening(host, port, backlog, cert, key, seconds("--shutdown-timeout", shutdown_timeout))
    hang_seconds = seconds("--hang-timeout", hang_timeout, least=2) if hang_timeout else None
    if dry_run:
        daemon.dry_run(wishes, listening)
    else:
        daemon.run(wishes, listening, routing_log_file, hang_seconds)


def status(as_json: JsonFlag = False) -> None:
    """Show the running daemon and its workers. Exits with 1 when there is none."""
    import msgspec

    from minicpm_runtime.runtime.instance import running_daemon

    record = running_daemon()
    if as_json:
        print(msgspec.json.encode(record or {"state": "not_running", "workers": []}).decode())
    else:
        print(record.describe() if record else "No daemon is running. Start one with `minicpm-runtime start`.")
    raise Exit(0 if record else 1)


def stop() -> None:
    """Stop the running daemon, once its requests in flight have ended."""
    import time
    from contextlib import suppress

    import psutil

    from minicpm_runtime.runtime.instance import running_daemon

    record = running_daemon()
    if record is None:
        print("No daemon is running.")
        return
    with suppress(psutil.NoSuchProcess):
        psutil.Process(record.pid).terminate()
    while (current := running_daemon()) and current.pid == record.pid:
        time.sleep(0.02)
    print(f"Stopped the daemon at {record.url}.")


def seconds(flag: str, duration: str, least: float = 0) -> float:
    """Reads "30", "500ms", "45s" or "1m 30s"."""
    import re

    units = {"ms": 0.001, "s": 1, "": 1, "m": 60, "h": 3600}
    part = r"(\d{1,9}(?:\.\d{1,9})?)(?: *(ms|s|m|h) *|$)"
    if not re.fullmatch(f"(?:{part})+", duration.strip()):
        raise MiniCPMError(f"{flag}: {duration!r} is not a duration such as 30s, 500ms or 2m")
    total: float = sum(float(number) * units[unit] for number, unit in re.findall(part, duration.strip()))
    if total < least:
        raise MiniCPMError(f"{flag} must be at least {least:g}s")
    return total


COMMANDS = (start, status, stop)
