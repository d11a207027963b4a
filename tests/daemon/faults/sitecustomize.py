"""On the path of a daemon under test: SIGUSR1 destroys its worker's device."""

import gc
import signal
import sys


def lose_device(*_):
    from minicpm_runtime.worker.engine import Engine

    [engine] = [thing for thing in gc.get_objects() if type(thing) is Engine]
    step = engine.step

    def step_on_a_lost_device():
        engine.runner.workspace.memory.device.wgpu.destroy()
        step()

    engine.step = step_on_a_lost_device


if "minicpm_runtime.worker.process" in sys.orig_argv:
    signal.signal(signal.SIGUSR1, lose_device)
