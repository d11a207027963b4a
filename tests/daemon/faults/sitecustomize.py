"""On the path of a daemon under test.

After SIGUSR1 a worker's driver reports an error, and EXTRA_MODELS holds more manifest entries, as JSON.
"""

import os
import signal
import sys


def lose_device(*_):
    import wgpu

    from minicpm_runtime.worker.gpu.runner import Runner

    def collect(self):
        raise wgpu.GPUInternalError("simulated")

    Runner.collect = collect


if extra := os.environ.get("EXTRA_MODELS"):
    import msgspec

    from minicpm_runtime.manifests import MODELS, Entry

    MODELS.update(msgspec.json.decode(extra, type=dict[str, Entry]))

if "minicpm_runtime.worker.process" in sys.orig_argv:
    signal.signal(signal.SIGUSR1, lose_device)
