from contextlib import AsyncExitStack

import pytest

from support.gateway import running_gateway
from support.routing import MockModels, Site, config_text


@pytest.fixture
async def models():
    async with MockModels() as mock:
        yield mock


@pytest.fixture
async def serve(models):
    async with AsyncExitStack() as stack:

        async def start(route, routing_log=None, **keys):
            gateway = running_gateway(config_text(route, models.url, **keys), routing_log=routing_log)
            return Site(await stack.enter_async_context(gateway))

        yield start
