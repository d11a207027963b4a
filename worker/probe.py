"""A short-lived child that names the adapter and checks a model's fit, before a long download."""

from contextlib import suppress

from minicpm_runtime.errors import ModelFileError
from minicpm_runtime.runtime.download import NetworkError
from minicpm_runtime.runtime.sources import locate
from minicpm_runtime.runtime.specs import ProbeSpec
from minicpm_runtime.runtime.tether import Tether
from minicpm_runtime.wire import Ready
from minicpm_runtime.worker.engine import check_fit
from minicpm_runtime.worker.gpu.adapters import choose_adapter


def probe(tether: Tether, spec: ProbeSpec) -> None:
    tether.follow()
    adapter = choose_adapter(spec.options.adapter).info
    header = None
    with suppress(NetworkError, ModelFileError):  # the download that follows explains these better
        header = locate(spec.model).header()
    if header:
        check_fit(header, spec.options)
    tether.report(Ready(adapter=adapter))


if __name__ == "__main__":
    Tether().run("probe", ProbeSpec, probe)
