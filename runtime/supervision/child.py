"""The supervisor's end of one child process. The child's end is core/supervisor_channel.py."""

import asyncio
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, Self, cast

import msgspec

from minicpm_runtime.core.errors import MiniCPMError
from minicpm_runtime.core.wire import ChildMessage, Fatal

EXIT_SECONDS = 2
TIMEOUT_TICKS = 4  # the parts that a timeout is waited in
MAX_MESSAGE_BYTES = 16 << 20
CRASH_SIGNALS = {each for each in signal.Signals if each.name in ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGTRAP")}
WINDOWS_CRASH_CODE = 0x80000000  # exit codes from here up are unhandled exceptions
MODULES = {
    "gateway": "minicpm_runtime.gateway.process",
    "worker": "minicpm_runtime.worker.process",
    "adapter check": "minicpm_runtime.worker.probe",
}

# In a group of its own a child misses the terminal's Ctrl-C, and the supervisor decides the order of the shutdown.
OWN_PROCESS_GROUP: dict[str, Any]
if sys.platform == "win32":
    OWN_PROCESS_GROUP = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
else:
    OWN_PROCESS_GROUP = {"process_group": 0}


class ChildError(MiniCPMError):
    """A child gave up, or was ended."""


class ChildCrashError(ChildError):
    """A child crashed, hung or lost its device, as a fault in a GPU driver would make it."""


class Child:
    def __init__(self, name: str, process: asyncio.subprocess.Process) -> None:
        self.pid = process.pid
        self._name = name
        self._process = process
        self._kill_cause: str | None = None
        self._stdin = cast("asyncio.StreamWriter", process.stdin)
        self._stdout = cast("asyncio.StreamReader", process.stdout)

    @classmethod
    async def start(cls, name: str) -> Self:
        """Starts a fresh interpreter, which waits for its spec. GPU drivers do not survive a fork."""
        flags = "-P", "-m", MODULES[name]  # -P keeps the working folder off its path
        process = await asyncio.create_subprocess_exec(
            sys.executable,
            *flags,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            limit=MAX_MESSAGE_BYTES,
            **OWN_PROCESS_GROUP,
        )
        return cls(name, process)

    def send(self, message: msgspec.Struct) -> None:
        if not self._stdin.is_closing():
            self._stdin.write(msgspec.json.encode(message) + b"\n")

    async def receive(self, timeout: float) -> ChildMessage:
        """Returns the child's next message. Raises if it fails, exits or is silent for `timeout` seconds."""
        reading = asyncio.ensure_future(self._stdout.readline())
        try:
            # If the supervisor itself is suspended, only one of these waits expires, and the child is not blamed.
            for _ in range(TIMEOUT_TICKS):
                await asyncio.wait([reading], timeout=timeout / TIMEOUT_TICKS)
                if reading.done():
                    break
            else:
                self.kill()
                raise ChildCrashError(f"the {self._name} hung for {timeout:g} s and was killed")
        finally:
            reading.cancel()
        if not reading.result().endswith(b"\n"):
            code = await self._process.wait()
            error = ChildCrashError if -code in CRASH_SIGNALS or code >= WINDOWS_CRASH_CODE else ChildError
            raise error(self._kill_cause or f"the {self._name} {describe_exit(code)}")
        message: ChildMessage = msgspec.json.decode(reading.result(), type=ChildMessage)
        if isinstance(message, Fatal):
            raise (ChildCrashError if message.device_lost else ChildError)(message.cause)
        return message

    def ask_to_exit(self) -> None:
        """Closes the child's stdin, which makes it exit."""
        self._stdin.close()

    async def stop(self, timeout: float = EXIT_SECONDS) -> None:
        self.ask_to_exit()
        try:
            await asyncio.wait_for(self._process.wait(), timeout)
        except TimeoutError:
            pass
        finally:
            self.kill()
            await self._process.wait()

    def kill(self, cause: str | None = None) -> None:
        self._kill_cause = cause
        with suppress(ProcessLookupError):
            self._process.kill()


_prespawned: dict[str, Child] = {}


@contextmanager
def prespawn(names: Iterable[str]) -> Iterator[asyncio.Runner]:
    """Starts children early, so that they import while the caller does. `spawn`, on this runner, then uses them."""
    with asyncio.Runner() as runner:
        try:
            for name in names:
                _prespawned[name] = runner.run(Child.start(name))
            yield runner
        finally:
            while _prespawned:
                runner.run(_prespawned.popitem()[1].stop(timeout=0))


@asynccontextmanager
async def spawn(name: str, spec: msgspec.Struct) -> AsyncIterator[Child]:
    """Runs a child with this spec until the block ends."""
    child = _prespawned.pop(name, None) or await Child.start(name)
    try:
        child.send(spec)
        yield child
    finally:
        await child.stop()


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    return f"was ended by signal {-code} ({signal.strsignal(-code)})"
