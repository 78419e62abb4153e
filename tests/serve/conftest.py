import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import warpnet as wn
from tests.serve import agent
from tests.tasks import folders, scripted

for needed in ("fastapi", "openai"):  # a machine that only checks the kernels may lack them
    pytest.importorskip(needed)

from tests.serve.running import Server  # noqa: E402

POISON = "z"  # the token that the "damaged" models turn into NaN


def _poison_encoder(folder):
    weights = load_file(folder / "model.safetensors")
    next(value for name, value in weights.items() if "word_embeddings" in name)[folders.BERT_VOCAB.index(POISON)] = (
        np.nan
    )
    save_file(weights, folder / "model.safetensors")
    return folder


def _prompted_embedder(folder):
    folders.make_folder(folder, base="mpnet", **folders.EMBEDDERS["prompt not pooled"])
    folders.update_json(folder / "config.json", {"architectures": ["MPNetModel"]})
    weights = load_file(folder / "model.safetensors")
    save_file(
        {name: value for name, value in weights.items() if "classifier" not in name}, folder / "model.safetensors"
    )
    return folder


def _poison_decoder(weights):
    weights["model.embed_tokens.weight"][scripted.ID[POISON]] = np.nan


@pytest.fixture(scope="session")
def paths(tmp_path_factory):
    """Model folders, by the names that they are served under."""
    new, embedder = tmp_path_factory.mktemp, [folders.pooling(), folders.NORMALIZE]
    labels = {"config.json": {"id2label": {"0": "<b>good</b>", "1": "bad", "2": "7"}}}
    return {
        "bert": folders.make_folder(new("bert"), modules=embedder, files=labels),
        "org/ranker": folders.make_folder(new("ranker"), base="roberta"),
        "parrot": scripted.make_folder(new("parrot")),
        "llama": folders.make_folder(new("llama"), base="decoders/llama"),
        "vit": folders.make_folder(new("vit"), base="vit"),
        "damaged bert": _poison_encoder(folders.make_folder(new("damaged"), modules=embedder)),
        "damaged parrot": scripted.make_folder(new("damaged"), change=_poison_decoder),
        "prompted": _prompted_embedder(new("prompted")),
        "no tokenizer": scripted.make_folder(new("mute"), tokenizer=False),
        "agent": agent.make_folder(new("agent")),
    }


@pytest.fixture(scope="session")
def library(paths):
    """The same models in this process."""
    return {name: wn.load(folder, "cpu") for name, folder in paths.items()}


@pytest.fixture(scope="session")
def server(tmp_path_factory, paths):
    """Every model, with the default settings."""
    with Server(tmp_path_factory.mktemp("server"), paths) as running:
        yield running


@pytest.fixture(scope="session")
def _strict(tmp_path_factory, paths):
    limits = "--max-queue=6", "--max-inputs=200", "--max-body=20000", "--body-timeout=1", "--allow-host=Proxy.test"
    extras = "--allow-origin=https://App.test:443/", "--access-log"
    models = {name: paths[name] for name in ("bert", "parrot", "damaged bert")}
    with Server(tmp_path_factory.mktemp("strict"), models, *limits, *extras, key="sec+ret/?>", rig="gate") as running:
        yield running


@pytest.fixture
def strict(_strict):
    """A server with a key, low limits and a gate, which is open and idle again after each test."""
    yield _strict
    _strict.gate.unlink(missing_ok=True)
    for gauge in ("queue_places", "running", "waiting", "cache_pages"):
        _strict.wait_for(gauge, 0)
