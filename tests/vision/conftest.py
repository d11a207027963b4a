import pytest

from support.sight import published_template, tiny_pair


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    return tiny_pair(tmp_path_factory.mktemp("pair"), published_template())
