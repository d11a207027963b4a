import pytest

from minicpm_runtime.core.events import Finished, TextDelta, Usage
from minicpm_runtime.gateway.upstream import reliability
from support.gateway import ScriptedTarget, running_gateway, upstream_config
from support.upstreams import MockUpstream


@pytest.fixture(autouse=True)
def brief_waits(monkeypatch):
    monkeypatch.setattr(reliability, "FIRST_BACKOFF_SECONDS", 0.001)


@pytest.fixture
async def upstream():
    async with MockUpstream() as mock:
        yield mock


@pytest.fixture
def local():
    return ScriptedTarget([[TextDelta("ok")], [Finished("stop", Usage(5, 2, 1))]])


@pytest.fixture
async def gateway(upstream, local):
    async with running_gateway(upstream_config(upstream.url), local) as callers:
        yield callers
