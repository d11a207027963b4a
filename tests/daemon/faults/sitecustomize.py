"""On the path of a daemon under test: SIGUSR1 makes its worker's next step find the device lost."""

import signal
import sys


def lose_device(*_):
    from minicpm_runtime.errors import DeviceLostError
    from minicpm_runtime.worker.engine import Engine

    def step(self):
        raise DeviceLostError("the GPU device was lost")

    Engine.step = step


if "minicpm_runtime.worker.process" in sys.orig_argv:
    signal.signal(signal.SIGUSR1, lose_device)
