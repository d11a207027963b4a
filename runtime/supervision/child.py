"""The supervisor's end of one child process. The other end is tether.py."""

import asyncio
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, Self, cast

import msgspec

from minicpm_runtime.core.errors import MiniCPMError
from minicpm_runtime.core.wire import Fatal, Report

EXIT_SECONDS = 2
PATIENCE_TICKS = 4
MODULES = {
    "gateway": "minicpm_runtime.gateway.process",
    "worker": "minicpm_runtime.worker.process",
    "adapter check": "minicpm_runtime.worker.probe",
}

# In a group of its own a child misses the terminal's Ctrl-C, and the supervisor decides the order of the shutdown.
OWN_GROUP: dict[str, Any]
if sys.platform == "win32":
    OWN_GROUP = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
else:
    OWN_GROUP = {"process_group": 0}

decode_report = msgspec.json.Decoder(Report).decode


class ChildError(MiniCPMError):
    """A child gave up, crashed or fell silent."""


class Child:
    def __init__(self, name: str, process: asyncio.subprocess.Process) -> None:
        self.pid = process.pid
        self._name = name
        self._process = process
        self._orders = cast("asyncio.StreamWriter", process.stdin)
        self._reports = cast("asyncio.StreamReader", process.stdout)

    @classmethod
    async def start(cls, name: str) -> Self:
        """A fresh interpreter, never a fork: GPU drivers do not survive one. It waits for its spec."""
        flags = "-P", "-m", MODULES[name]  # -P keeps the working folder off its path
        process = await asyncio.create_subprocess_exec(
            sys.executable, *flags, stdin=subprocess.PIPE, stdout=subprocess.PIPE, limit=2**24, **OWN_GROUP
        )
        return cls(name, process)

    def send(self, message: msgspec.Struct) -> None:
        if not self._orders.is_closing():
            self._orders.write(msgspec.json.encode(message) + b"\n")

    async def next_report(self, patience_seconds: float) -> Report:
        reading = asyncio.ensure_future(self._reports.readline())
        try:
            # Ticks are counted instead of time, so that a supervisor that was itself suspended blames no child.
            for _ in range(PATIENCE_TICKS):
                await asyncio.wait([reading], timeout=patience_seconds / PATIENCE_TICKS)
                if reading.done():
                    break
            else:
                self._kill()
                raise ChildError(f"the {self._name} hung for {patience_seconds:g} s and was killed")
        finally:
            reading.cancel()
        if not reading.result().endswith(b"\n"):
            raise ChildError(f"the {self._name} {describe_exit(await self._process.wait())}")
        report: Report = decode_report(reading.result())
        if isinstance(report, Fatal):
            raise ChildError(report.cause)
        return report

    def let_go(self) -> None:
        self._orders.close()

    async def stop(self, patience_seconds: float = EXIT_SECONDS) -> None:
        self.let_go()
        try:
            await asyncio.wait_for(self._process.wait(), patience_seconds)
        except TimeoutError:
            pass
        finally:
            self._kill()
            await self._process.wait()

    def _kill(self) -> None:
        with suppress(ProcessLookupError):
            self._process.kill()


_started_ahead: dict[str, Child] = {}


@contextmanager
def head_start(names: Iterable[str]) -> Iterator[asyncio.Runner]:
    """These children do their imports while the caller does its own. `spawn` takes them over, on this runner."""
    with asyncio.Runner() as runner:
        try:
            for name in names:
                _started_ahead[name] = runner.run(Child.start(name))
            yield runner
        finally:
            while _started_ahead:
                runner.run(_started_ahead.popitem()[1].stop(patience_seconds=0))


@asynccontextmanager
async def spawn(name: str, spec: msgspec.Struct) -> AsyncIterator[Child]:
    child = _started_ahead.pop(name, None) or await Child.start(name)
    try:
        child.send(spec)
        yield child
    finally:
        await child.stop()


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    return f"was ended by signal {-code} ({signal.strsignal(-code)})"
