import time

import pytest

from minicpm_runtime import MiniCPM5ForCausalLM
from minicpm_runtime.library.device_thread import DeviceThread, LoadedModel
from support.either_style import Awaiting, Blocking
from support.scripted_engine import scripted_model


@pytest.fixture(params=[Blocking, Awaiting])
def style(request):
    """Each rule holds with `for` and `.result()`, and with `async for` and `await`."""
    return request.param()


@pytest.fixture
def scripted():
    """Makes models that are real but for the GPU, whose place a script takes."""
    models = []

    def make(replies, step_seconds=0, **options):
        local, thread = scripted_model(replies, **options), DeviceThread.get()
        if step_seconds:
            step = local.engine.step
            local.engine.step = lambda: time.sleep(step_seconds) or step()
        models.append(MiniCPM5ForCausalLM(thread.call(lambda: LoadedModel(thread, local)).result()))
        models[-1].engine = local.engine
        return models[-1]

    yield make
    for model in models:
        model.dispose()
