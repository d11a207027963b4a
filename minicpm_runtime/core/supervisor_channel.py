"""A child's end of the pipes to its supervisor. The child lives only as long as they stay open."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import NoReturn, TypeVar

import msgspec

from minicpm_runtime.core.errors import DeviceLostError, MiniCPMError
from minicpm_runtime.core.logs import configure_logs, log
from minicpm_runtime.core.wire import ChildMessage, ControlMessage, Fatal

Spec = TypeVar("Spec")


class SupervisorChannel:
    """Exchanges JSON lines with the supervisor over this process's original stdin and stdout."""

    def __init__(self) -> None:
        self._input = os.fdopen(os.dup(0), "rb")
        self._output = os.fdopen(os.dup(1), "wb", buffering=0)
        os.dup2(2, 1)  # whatever a GPU driver prints must not land among our messages
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # on Windows, loading a DLL blocks while stdin is being read
        self.on_exit: Callable[[], None] = lambda: None
        if sys.platform != "win32":  # a suspended child gets SIGHUP when it is orphaned, and must still clean up
            signal.signal(signal.SIGHUP, signal.SIG_IGN)

    def send(self, message: ChildMessage) -> None:
        try:
            self._output.write(msgspec.json.encode(message) + b"\n")
        except OSError:
            self._exit(0)

    def listen(self, on_message: Callable[[ControlMessage], object] = lambda _: None) -> None:
        """Reads control messages on a thread, and exits when the supervisor closes the pipe or dies."""

        def read_messages() -> None:
            try:
                for line in self._input:
                    on_message(msgspec.json.decode(line, type=ControlMessage))
            finally:
                self._exit(0)

        threading.Thread(target=read_messages, name="supervisor", daemon=True).start()

    def run(self, process: str, spec_type: type[Spec], main: Callable[["SupervisorChannel", Spec], None]) -> NoReturn:
        """Reads this child's spec, calls `main` with it, and reports any failure to the supervisor."""
        configure_logs(process)
        try:
            if line := self._input.readline():
                main(self, msgspec.json.decode(line, type=spec_type))
        except MiniCPMError as error:
            self.send(Fatal(str(error), device_lost=isinstance(error, DeviceLostError)))
            self._exit(1)
        except Exception as error:
            log.exception("unexpected error")
            self.send(Fatal(f"unexpected {type(error).__name__} in the {process}; its log has the details"))
            self._exit(1)
        self._exit(0)

    def _exit(self, code: int) -> NoReturn:
        """Exits without the interpreter's clean-up, which a stuck driver could block for ever."""
        try:
            self.on_exit()
            sys.stderr.flush()
        finally:
            os._exit(code)
