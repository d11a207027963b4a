"""On the path of a daemon under test: after SIGUSR1, its worker's driver reports an error."""

import signal
import sys


def lose_device(*_):
    import wgpu

    from minicpm_runtime.worker.gpu.runner import Runner

    def collect(self):
        raise wgpu.GPUInternalError("simulated")

    Runner.collect = collect


if "minicpm_runtime.worker.process" in sys.orig_argv:
    signal.signal(signal.SIGUSR1, lose_device)
