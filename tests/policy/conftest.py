import json
from contextlib import AsyncExitStack

import pytest

from support.gateway import running_gateway
from support.policy import PlayedWorker, policy_config
from support.upstreams import MockUpstream


@pytest.fixture
async def cloud():
    async with MockUpstream([["from the cloud"]]) as mock:
        yield mock


@pytest.fixture
def local():
    return PlayedWorker()


@pytest.fixture
def eyes():
    return PlayedWorker()


@pytest.fixture
def audit(tmp_path):
    return lambda: [json.loads(line) for line in (tmp_path / "audit.jsonl").read_text().splitlines()]


@pytest.fixture
async def serve(cloud, local, eyes, tmp_path):
    async with AsyncExitStack() as stack:

        async def start(keys="", text=None, **tables):
            config = text or policy_config(cloud.url, keys, **tables)
            gateway = running_gateway(config, local, {"eyes": eyes}, audit_log=tmp_path / "audit.jsonl")
            return await stack.enter_async_context(gateway)

        yield start


@pytest.fixture
async def gateway(serve):
    return await serve()
