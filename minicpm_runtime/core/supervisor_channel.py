"""A child's end of the pipes to its supervisor. The child lives only as long as they stay open."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import NoReturn, TypeVar

import msgspec

from minicpm_runtime.core.errors import MiniCPMError
from minicpm_runtime.core.logs import configure_logs, log
from minicpm_runtime.core.wire import ControlMessage, Fatal, Report

Spec = TypeVar("Spec")


class Tether:
    def __init__(self) -> None:
        self._orders = os.fdopen(os.dup(0), "rb")
        self._reports = os.fdopen(os.dup(1), "wb", buffering=0)
        os.dup2(2, 1)  # what a driver prints must not land among the reports
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # on Windows, a library that loads would wait for our read
        self.on_exit: Callable[[], None] = lambda: None
        if sys.platform != "win32":  # a frozen child is woken with this when it is orphaned, and must still clean up
            signal.signal(signal.SIGHUP, signal.SIG_IGN)

    def report(self, report: Report) -> None:
        try:
            self._reports.write(msgspec.json.encode(report) + b"\n")
        except OSError:
            self._exit(0)

    def follow(self, on_order: Callable[[ControlMessage], object] = lambda _: None) -> None:
        """Takes orders on a thread, and ends the process when the supervisor lets go or dies, however it dies."""

        def listen() -> None:
            try:
                for line in self._orders:
                    on_order(msgspec.json.decode(line, type=ControlMessage))
            finally:
                self._exit(0)

        threading.Thread(target=listen, name="tether", daemon=True).start()

    def run(self, process: str, spec_type: type[Spec], main: Callable[["Tether", Spec], None]) -> NoReturn:
        configure_logs(process)
        try:
            if line := self._orders.readline():
                main(self, msgspec.json.decode(line, type=spec_type))
        except MiniCPMError as error:
            self.report(Fatal(str(error)))
            self._exit(1)
        except Exception as error:
            log.exception("unexpected error")
            self.report(Fatal(f"unexpected {type(error).__name__} in the {process}; its log has the details"))
            self._exit(1)
        self._exit(0)

    def _exit(self, code: int) -> NoReturn:
        """Skips the interpreter's clean-up, which a stuck driver could hold up for ever."""
        try:
            self.on_exit()
            sys.stderr.flush()
        finally:
            os._exit(code)
