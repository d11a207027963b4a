"""On the path of a daemon under test.

After SIGUSR1 a worker's driver reports an error, and EXTRA_MODELS holds more manifest entries, as JSON. DAWN_FAULT
makes Dawn "absent", makes it "crash" as it starts, or makes its self-test compute "wrongly". Any other value names a
kernel that Dawn cannot compile.
"""

import os
import signal
import sys


def lose_device(*_):
    from minicpm_runtime.worker.gpu.submission_queue import SubmissionQueue

    def collect(self):
        raise self._webgpu.error("simulated")

    SubmissionQueue.collect = collect


if extra := os.environ.get("EXTRA_MODELS"):
    import msgspec

    from minicpm_runtime.manifests import MODELS, Entry

    MODELS.update(msgspec.json.decode(extra, type=dict[str, Entry]))

if "minicpm_runtime.worker.process" in sys.orig_argv:
    signal.signal(signal.SIGUSR1, lose_device)

if (fault := os.environ.get("DAWN_FAULT")) == "absent":
    sys.modules["wgpudawn"] = None
elif fault and any(argument.startswith("minicpm_runtime.worker.") for argument in sys.orig_argv):
    from minicpm_runtime.worker.gpu.webgpu.dawn import Dawn

    if fault == "crash":
        Dawn.adapters = lambda _: os.abort()
    elif fault == "wrongly":
        Dawn.dispatch_all = lambda *_: None
    else:
        from minicpm_runtime.worker.gpu.device import Device

        def compile_or_refuse(self, name, parameters, compile=Device._compile):
            if name == fault and self.webgpu.name == "dawn":
                raise Dawn.error("simulated")
            return compile(self, name, parameters)

        Device._compile = compile_or_refuse
