import pytest

import warpnet as wn
from tests.tasks.structured import puppet


@pytest.fixture(scope="session")
def load_puppet(tmp_path_factory):
    def make_and_load(template, **settings):
        return wn.load(puppet.make_folder(tmp_path_factory.mktemp("puppet"), template, **settings), "cpu")

    return make_and_load


@pytest.fixture(scope="session")
def models(load_puppet):
    """A puppet for each of `TEMPLATES`. The plain one has no tokens for tags."""
    named = {name: load_puppet(name) for name in puppet.TEMPLATES if name != "plain"}
    return named | {"plain": load_puppet("plain", added=[])}
