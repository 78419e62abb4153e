import pytest

import warpnet as wn
from tests.speech import tiny


@pytest.fixture(scope="session", params=tiny.SHAPES)
def folder(request, tmp_path_factory):
    return tiny.write(request.param, tmp_path_factory.mktemp("speech") / request.param)


@pytest.fixture(scope="session")
def model(device, tmp_path_factory):
    """The multilingual checkpoint, in float32 so that a batch cannot tip a token."""
    return wn.load(tiny.write("whisper", tmp_path_factory.mktemp("speech")), device, "float32")
