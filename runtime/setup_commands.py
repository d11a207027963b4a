"""`doctor`, `connect` and `service`. Heavy imports wait inside the functions, so that `--help` is quick."""

import sys
from enum import StrEnum
from typing import Annotated

from typer import Argument, Exit, Option

from minicpm_runtime.runtime.daemon_commands import AdapterFlag, ConfigFlag, HostFlag, ModelFlag, PortFlag


class Client(StrEnum):
    CLAUDE_CODE = "claude-code"
    CODEX = "codex"
    OPENCODE = "opencode"
    OPENAI = "openai"
    ANTHROPIC = "anthropic"


class Action(StrEnum):
    INSTALL = "install"
    UNINSTALL = "uninstall"
    PRINT = "print"


def doctor(
    config: ConfigFlag = None,
    model: ModelFlag = None,
    host: HostFlag = "127.0.0.1",
    port: PortFlag = 4000,
    adapter: AdapterFlag = None,
) -> None:
    """Check the config, port, GPU, stored models and upstreams, and say how to mend each fault."""
    from minicpm_runtime.runtime.doctor import examine
    from minicpm_runtime.runtime.listening import Listening
    from minicpm_runtime.runtime.plan import Wishes

    healthy = True
    for finding in examine(Wishes(config, model, adapter=adapter), Listening(host, port)):
        print(f"{finding.grade:<4}  {finding.subject}: {finding.detail}".replace("\n", "\n      "), flush=True)
        healthy &= finding.grade != "FAIL"
    raise Exit(0 if healthy else 1)


def connect(
    client: Client, model: Annotated[str | None, Option(help="The route to use; the daemon's default.")] = None
) -> None:
    """Print the shell command that points a client at the running daemon."""
    from minicpm_runtime.runtime.connect import CLIENTS, find_connection

    connection = find_connection(model)
    window = f"{connection.window:,} tokens" if connection.window else "unknown; give its target a context_window"
    print(f"The model is {connection.model}, and its window is {window}. Paste this into a shell:\n", file=sys.stderr)
    print(" \\\n  ".join(CLIENTS[client](connection)))


def service(
    action: Action,
    flags: Annotated[list[str] | None, Argument(help="More flags for `start`, such as --model NAME.")] = None,
    config: ConfigFlag = None,
) -> None:
    """Run the daemon at login, under systemd or launchd."""
    from minicpm_runtime.runtime.service import manager, service_command

    system = manager()
    flags = [*(["--config", str(config.absolute())] if config else []), *(flags or [])]
    if action is Action.PRINT:
        print(system.definition(service_command(flags)), end="")
    elif action is Action.INSTALL:
        system.install(flags, config)
        print(f"Installed {system.path}, and asked for it to start. {system.advice}")
    elif system.path.exists():
        system.uninstall()
        print(f"Stopped the service and removed {system.path}.")
    else:
        print("No service is installed.")
