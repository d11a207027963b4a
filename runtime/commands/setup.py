"""The commands `doctor`, `connect`, `service` and `completion`."""

import sys
from pathlib import Path

from click import Choice, UsageError, argument, command, get_current_context, option

from minicpm_runtime.runtime.commands.daemon import start
from minicpm_runtime.runtime.commands.flags import (
    NAME,
    PATH,
    adapter_flag,
    config_flag,
    config_of_init,
    host_flag,
    model_flag,
    port_flag,
    refuse_repeats,
)


@command
@config_flag
@model_flag
@host_flag
@port_flag
@adapter_flag
def doctor(config: Path | None, model: str | None, host: str, port: int, adapter: str | None) -> None:
    """Check the config, port, GPU, models and upstreams. Each fault comes with its remedy."""
    from minicpm_runtime.core.server_options import ServerOptions
    from minicpm_runtime.runtime.doctor import run_checks
    from minicpm_runtime.runtime.plan import Overrides

    healthy = True
    for result in run_checks(Overrides(config, model, adapter=adapter), ServerOptions(host, port)):
        print(f"{result.grade:<4}  {result.subject}: {result.detail}".replace("\n", "\n      "), flush=True)
        healthy &= result.grade != "FAIL"
    sys.exit(0 if healthy else 1)


@command
@argument("client", type=Choice(["claude-code", "codex", "opencode", "openai", "anthropic"]))
@option("--model", type=NAME, help="The route to use; the daemon's default if left out.")
def connect(client: str, model: str | None) -> None:
    """Print the command that points a client at the daemon, with a key for one route."""
    from minicpm_runtime.runtime.connect import CLIENTS, find_connection, window_warning

    connection = find_connection(client, model)
    tokens = connection.context_window
    window = f"{tokens:,} tokens" if tokens else "unknown; give its target a context_window"
    print(f"The model is {connection.route}.\nIts window is {window}.", file=sys.stderr)
    if warning := window_warning(client, connection):
        print(warning, file=sys.stderr)
    print("The key opens only this route and stricter ones. Paste this into a shell:\n", file=sys.stderr)
    print(" \\\n  ".join(CLIENTS[client](connection)))


@command(context_settings={"ignore_unknown_options": True})
@argument("action", type=Choice(["install", "uninstall", "print"]))
@argument("start_flags", nargs=-1)
@option("--config", type=PATH, help="As for `start`.")
def service(action: str, start_flags: tuple[str, ...], config: Path | None) -> None:
    """Run the daemon at login, under systemd or launchd.

    START_FLAGS are those of `start`, such as --model NAME.
    """
    from minicpm_runtime.runtime.service import service_command, service_manager

    manager = service_manager()
    flags = [*(["--config", str(config.absolute())] if config else []), *start_flags]
    if action == "uninstall" and flags:
        raise UsageError("`service uninstall` takes no flags")
    refuse_repeats(start, flags, get_current_context())
    if start.make_context("start", [*flags], get_current_context()).params["dry_run"]:
        raise UsageError("a service with --dry-run would exit at once; use `service print` to see its definition")
    if action == "print":
        print(manager.definition(service_command(flags)), end="")
    elif action == "install":
        manager.install(flags, config or config_of_init())
        print(f"Installed {manager.path}, and asked for it to start. {manager.advice}")
    elif manager.path.exists():
        manager.uninstall()
        print(f"Stopped the service and removed {manager.path}.")
    else:
        print("No service is installed.")


@command
@argument("shell", type=Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script that completes commands and flags in a shell."""
    from click.shell_completion import shell_complete

    root = get_current_context().find_root().command
    shell_complete(root, {}, "minicpm-runtime", "_MINICPM_RUNTIME_COMPLETE", f"{shell}_source")


COMMANDS = (doctor, connect, service, completion)
