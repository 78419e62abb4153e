import pytest
from safetensors.numpy import load_file

import warpnet as wn
from tests.tasks import folders, scripted


@pytest.fixture(scope="session")
def answers():
    """The peers' results, by task and folder."""
    return load_file(folders.ANSWERS)


@pytest.fixture
def load(tmp_path_factory):
    """Makes a folder from a recipe of `make_folder`'s, and loads it in float32."""

    def make_and_load(device="cpu", dtype="float32", **recipe):
        return wn.load(folders.make_folder(tmp_path_factory.mktemp("model"), **recipe), device, dtype)

    return make_and_load


@pytest.fixture(scope="session")
def bert_folder(tmp_path_factory):
    """A classifier of three labels that also has pooling and normalisation."""
    return folders.make_folder(tmp_path_factory.mktemp("bert"), modules=[folders.pooling(), folders.NORMALIZE])


@pytest.fixture(scope="session")
def bert(bert_folder, device):
    return wn.load(bert_folder, device, "float32")


@pytest.fixture
def load_scripted(tmp_path_factory):
    """Makes a folder from the arguments of `scripted.make_folder`, and loads it in float32."""

    def make_and_load(files=None, device="cpu", dtype="float32", **recipe):
        return wn.load(scripted.make_folder(tmp_path_factory.mktemp("scripted"), files, **recipe), device, dtype)

    return make_and_load


@pytest.fixture(scope="session")
def parrot(tmp_path_factory, device):
    """The scripted model as it comes."""
    return wn.load(scripted.make_folder(tmp_path_factory.mktemp("parrot")), device, "float32")
