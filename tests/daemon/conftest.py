import pytest

from support.daemon import Installation


@pytest.fixture(scope="module")
def installation(tmp_path_factory):
    return Installation(tmp_path_factory.mktemp("daemon")).with_model()
