import time

import pytest

from benchmarks.harness.cases import Setup


@pytest.fixture
def setup(tmp_path):
    return Setup(tmp_path, tmp_path, time.monotonic() + 600, device="cpu")
