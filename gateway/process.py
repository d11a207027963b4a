"""The gateway process's entry, which keeps its start short and its memory small."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

from minicpm_runtime.core.specs import GatewaySpec
from minicpm_runtime.core.supervisor_channel import SupervisorChannel


@contextmanager
def without_certificates() -> Iterator[None]:
    """aiohttp reads the system's twice as it loads, for defaults that we never use: 2 MB and a fifth of the start."""
    given = os.environ.get("SSL_CERT_FILE")
    os.environ["SSL_CERT_FILE"] = os.devnull
    yield
    del os.environ["SSL_CERT_FILE"]
    if given is not None:
        os.environ["SSL_CERT_FILE"] = given


if __name__ == "__main__":
    gc.disable()
    with without_certificates():
        from minicpm_runtime.gateway.serving import main
    # A request makes thousands of short-lived objects and no cycles, so frequent collections only cost time.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
    gc.enable()
    SupervisorChannel().run("gateway", GatewaySpec, main)
