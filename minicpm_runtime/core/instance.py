"""The one daemon of a home folder: its lock, and the record that other commands read."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import msgspec
from filelock import FileLock, Timeout

from minicpm_runtime.core.errors import MiniCPMError
from minicpm_runtime.core.home import home
from minicpm_runtime.core.logs import log
from minicpm_runtime.core.wire import ProcessStatus

LOCK_NAME, RECORD_NAME = "daemon.lock", "daemon.json"
DEFAULT_ALIAS = "minicpm"  # as a model's name, it means the default route, unless a route has this id


class RouteSummary(msgspec.Struct, frozen=True):
    """A route as the commands show it."""

    id: str
    policy: Literal["cloud_allowed", "cloud_redacted", "local_only"]
    description: str  # where it may send a prompt, in plain words
    default: bool

    def __str__(self) -> str:
        return f"{self.id} ({self.policy}{', the default' if self.default else ''}): {self.description}"


def find_route(routes: list[RouteSummary], model: str | None) -> RouteSummary | None:
    """Returns the route with this id. None and the model name `minicpm` mean the default route."""
    named = [route for route in routes if route.id == model]
    default = [route for route in routes if route.default and model in (None, DEFAULT_ALIAS)]
    return next(iter(named + default), None)


class DaemonRecord(msgspec.Struct):
    """The running daemon's state, which the supervisor keeps in a file for other commands."""

    pid: int
    url: str
    tls_cert: str | None = None
    state: Literal["starting", "serving", "stopping"] = "starting"
    gateway: ProcessStatus | None = None
    workers: list[ProcessStatus] = []
    routes: list[RouteSummary] = []

    def tls_context(self) -> ssl.SSLContext | None:
        """Returns a client context that trusts the daemon's own certificate, whatever host it names."""
        if self.tls_cert is None:
            return None
        context = ssl.create_default_context(cafile=self.tls_cert)
        context.check_hostname, context.verify_flags = False, ssl.VERIFY_X509_PARTIAL_CHAIN
        return context

    def describe(self) -> str:
        lines = [f"{self.state} at {self.url} (pid {self.pid})"]
        for process in filter(None, (self.gateway, *self.workers)):
            facts = [process.state.replace("_", " ")]
            if process.state == "loading" and process.stage:
                facts[0] += f" ({process.stage} {process.loaded_percent}%)"
            if process.pid:
                facts.append(f"pid {process.pid}")
            if process.adapter:
                facts.append(process.adapter.describe())
            if process.memory:
                held, budget = process.memory.held_bytes // 2**20, process.memory.budget_bytes // 2**20
                facts.append(f"{held:,} of {budget:,} MiB, window {process.context_window:,}")
            lines.append(f"  {process.model or process.role}: {', '.join(facts)}")
            if process.last_error:
                lines.append(f"    restarts: {process.restarts}; last failure: {process.last_error}")
        return "\n".join([*lines, "Routes:", *(f"  {route}" for route in self.routes)])

    def save(self) -> None:
        draft = home() / f"{RECORD_NAME}.new"
        try:
            draft.write_bytes(msgspec.json.encode(self))
            draft.replace(home() / RECORD_NAME)
        except OSError as error:  # a full disk is no reason to stop serving
            log.warning("`status` will be out of date", cause=str(error))


@contextmanager
def daemon_lock() -> Iterator[None]:
    """Holds the home folder's daemon lock. The system frees it when we die, so a killed daemon blocks nothing."""
    lock = FileLock(home() / LOCK_NAME)
    try:
        lock.acquire(timeout=0.5)
    except Timeout:
        record = running_daemon()
        where = f" at {record.url} (pid {record.pid})" if record else ""
        raise MiniCPMError(f"a daemon is already running{where}; end it with `minicpm-runtime stop`") from None
    try:
        (home() / RECORD_NAME).unlink(missing_ok=True)
        yield
    finally:
        (home() / RECORD_NAME).unlink(missing_ok=True)
        lock.release()


def running_daemon() -> DaemonRecord | None:
    """Returns the record of this home folder's daemon, if one is running."""
    try:
        # Another command may hold the lock for an instant, to make this same check.
        with FileLock(home() / LOCK_NAME).acquire(timeout=0.05, poll_interval=0.01):
            return None
    except Timeout:
        pass
    try:
        return msgspec.json.decode((home() / RECORD_NAME).read_bytes(), type=DaemonRecord)
    except FileNotFoundError:
        return None
