"""The commands `key` and `erase`."""

import time
from pathlib import Path

from click import UsageError, command, echo, option

from minicpm_runtime.core.errors import ConfigError
from minicpm_runtime.core.home import api_key, home
from minicpm_runtime.runtime.commands.flags import NAME, PATH, config_of_init
from minicpm_runtime.runtime.commands.redact import redact
from minicpm_runtime.runtime.terminal.columns import columns


@command
@option("--route", type=NAME, help="Print a key that opens only this route and those with a stricter policy.")
@option("--name", type=NAME, help="With --route: the caller's name. Each name has its own key and its own data.")
@option("--config", type=PATH, help="With --route: the file that defines the route, in place of the running daemon.")
@option("--list", "list_keys", is_flag=True, help="List the route keys.")
@option("--revoke", type=NAME, metavar="ID", help="Revoke a route key, at once.")
def key(route: str | None, name: str | None, config: Path | None, list_keys: bool, revoke: str | None) -> None:
    """Print the owner's API key, which opens everything, or manage the keys for single routes."""
    from minicpm_runtime.gateway.keys import KeyStore

    if sum(map(bool, (route, list_keys, revoke))) > 1:
        raise UsageError("give only one of --route, --list and --revoke")
    if (name or config) and not route:
        raise UsageError("--name and --config need --route")
    store = KeyStore(home())
    if route:
        _print_route_key(route, name or "default", config)
    elif revoke:
        echo(f"Revoked the key {store.revoke(revoke)}.")
    elif list_keys:
        rows = [("ID", "NAME", "ROUTE", "POLICY", "ISSUED")]
        for each in store.all():
            issued = time.strftime("%Y-%m-%d", time.localtime(each.created_at))
            rows.append((each.id, each.name, each.route, each.policy, issued))
        echo("\n".join(columns(rows)))
    else:
        echo(api_key())


def _print_route_key(route_id: str, name: str, config: Path | None) -> None:
    from minicpm_runtime.core.instance import find_route, running_daemon
    from minicpm_runtime.gateway.keys import KeyStore
    from minicpm_runtime.runtime.plan import Overrides, make_plan

    daemon = None if config else running_daemon()
    routes = daemon.routes if daemon else make_plan(Overrides(config or config_of_init())).routes
    if (route := find_route(routes, route_id)) is None:
        advice = "" if daemon or config else "; for a config's routes, start the daemon or add --config"
        raise ConfigError(f"there is no route {route_id!r}, only {', '.join(each.id for each in routes)}{advice}")
    store = KeyStore(home())
    issued = store.issue(route.id, route.policy, name)
    echo(f"Key {issued.id} is for the route {route}.", err=True)
    echo(store.secret(issued))


@command
def erase() -> None:
    """Delete the stored responses, and what redaction remembers of the values that it masked.

    Keys, models and the audit log stay. A conversation that goes on afterwards may send a value that was masked only
    because it was remembered.
    """
    from minicpm_runtime.core.instance import running_daemon
    from minicpm_runtime.gateway.database import REDACTION_FILE, RESPONSES_FILE, Database
    from minicpm_runtime.runtime.daemon_client import call_daemon

    if (daemon := running_daemon()) and daemon.gateway:  # its gateway holds some of this in memory too
        call_daemon(daemon, "POST", "/v1/erase", api_key())
    else:
        for name in (RESPONSES_FILE, REDACTION_FILE):
            Database(home() / name, []).erase()
    echo("Erased the stored responses and redaction's memory of values.")


COMMANDS = (key, erase, redact)
