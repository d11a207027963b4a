import pytest

from support.either_style import Awaiting, Blocking


@pytest.fixture(params=[Blocking, Awaiting])
def style(request):
    """Each rule holds with `for` and `.result()`, and with `async for` and `await`."""
    return request.param()
