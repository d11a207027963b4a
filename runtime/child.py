"""The supervisor's end of one child process. The other end is tether.py."""

import asyncio
import math
import signal
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, cast

import msgspec

from minicpm_runtime.errors import MiniCPMError
from minicpm_runtime.wire import Fatal, Report

EXIT_SECONDS = 2

# In a group of its own a child misses the terminal's Ctrl-C, and the supervisor decides the order of the shutdown.
OWN_GROUP: dict[str, Any]
if sys.platform == "win32":
    OWN_GROUP = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
else:
    OWN_GROUP = {"process_group": 0}


class ChildError(MiniCPMError):
    """A child gave up, crashed or fell silent."""


class Child:
    def __init__(self, name: str, process: asyncio.subprocess.Process) -> None:
        self.pid = process.pid
        self._name = name
        self._process = process
        self._orders = cast("asyncio.StreamWriter", process.stdin)
        self._reports = cast("asyncio.StreamReader", process.stdout)

    def send(self, message: msgspec.Struct) -> None:
        if not self._orders.is_closing():
            self._orders.write(msgspec.json.encode(message) + b"\n")

    async def next_report(self, patience_seconds: float) -> Report:
        reading = asyncio.ensure_future(self._reports.readline())
        try:
            # Ticks are counted instead of time, so that a supervisor that was itself suspended blames no child.
            for _ in range(math.ceil(patience_seconds)):
                await asyncio.wait([reading], timeout=1)
                if reading.done():
                    break
            else:
                self._kill()
                raise ChildError(f"the {self._name} hung for {patience_seconds:g} s and was killed")
        finally:
            reading.cancel()
        if not reading.result().endswith(b"\n"):
            raise ChildError(f"the {self._name} {describe_exit(await self._process.wait())}")
        report: Report = msgspec.json.decode(reading.result(), type=Report)
        if isinstance(report, Fatal):
            raise ChildError(report.cause)
        return report

    def let_go(self) -> None:
        self._orders.close()

    async def stop(self) -> None:
        self.let_go()
        try:
            await asyncio.wait_for(self._process.wait(), EXIT_SECONDS)
        except TimeoutError:
            pass
        finally:
            self._kill()
            await self._process.wait()

    def _kill(self) -> None:
        with suppress(ProcessLookupError):
            self._process.kill()


@asynccontextmanager
async def spawn(name: str, module: str, spec: msgspec.Struct) -> AsyncIterator[Child]:
    """A fresh interpreter, never a fork: GPU drivers do not survive one. -P keeps the working folder off its path."""
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-m", module, stdin=subprocess.PIPE, stdout=subprocess.PIPE, limit=2**24, **OWN_GROUP
    )
    child = Child(name, process)
    try:
        child.send(spec)
        yield child
    finally:
        await child.stop()


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    return f"was ended by signal {-code} ({signal.strsignal(-code)})"
