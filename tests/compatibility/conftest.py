import pytest

from tests.compatibility import checkpoints


@pytest.fixture(autouse=True)
def among_the_checkpoints(tmp_path, monkeypatch):
    """Runs each test in a folder of its own that holds the tiny checkpoints."""
    monkeypatch.chdir(checkpoints.make_all(tmp_path))
