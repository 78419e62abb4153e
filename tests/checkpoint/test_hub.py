"""Downloads and the shared cache, against a stand-in for the hub's client and then the hub itself."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import errors

import warpnet as wn
from warpnet.checkpoint import Checkpoint
from warpnet.models import check_supported

pytestmark = pytest.mark.filterwarnings("error::warpnet.WarpNetWarning")

NAME, COMMIT = "owner/model", "a" * 40
MODULES = [
    ("", "Transformer"),
    ("1_Pooling", "Pooling"),
    ("2_Dense", "Dense"),
    ("3_LayerNorm", "LayerNorm"),
    ("4_Normalize", "Normalize"),
]
ENCODER = {
    "config.json": {"model_type": "bert"},
    "model.safetensors": 0,
    "tokenizer.json": 0,
    "tokenizer_config.json": 0,
}
EMBEDDER = {
    **ENCODER,
    "modules.json": [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in MODULES],
    **dict.fromkeys(("config_sentence_transformers.json", "sentence_bert_config.json", "1_Pooling/config.json"), 0),
    **dict.fromkeys(("2_Dense/config.json", "2_Dense/model.safetensors"), 0),
    **dict.fromkeys(("3_LayerNorm/config.json", "3_LayerNorm/model.safetensors"), 0),
}
SHARDED = {
    "config.json": {},
    "model.safetensors.index.json": {"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}},
    **dict.fromkeys(("one.safetensors", "two.safetensors", "vocab.txt"), 0),
}
IMAGES = {"config.json": {"patch_size": 16}, "model.safetensors": 0, "preprocessor_config.json": 0}
EXTRAS = dict.fromkeys(
    (
        "pytorch_model.bin",
        "2_Dense/pytorch_model.bin",
        "onnx/model.onnx",
        "onnx/config.json",
        "consolidated.safetensors",
    ),
    0,
)


class FakeHub:
    def __init__(self, cache):
        self.repository = cache / "models--owner--model"
        self.files, self.downloaded = EMBEDDER | EXTRAS, []
        self.listings, self.listing_error, self.broken_file = 0, None, None

    def model_info(self, name, *, revision, timeout):
        self.listings += 1
        if self.listing_error:
            raise self.listing_error
        return SimpleNamespace(sha=COMMIT, siblings=[SimpleNamespace(rfilename=file) for file in self.files])

    def hf_hub_download(self, name, file, *, revision, cache_dir):
        assert (name, revision, cache_dir) == (NAME, COMMIT, self.repository.parent)
        if file == self.broken_file:
            raise ConnectionError("connection reset")
        self.downloaded.append(file)
        self.write(f"snapshots/{COMMIT}/{file}", json.dumps(self.files[file]))

    def write(self, name, text):
        (self.repository / name).parent.mkdir(parents=True, exist_ok=True)
        (self.repository / name).write_text(text)

    def fill(self, files, *, tree=False):
        """Leave the cache as another library would."""
        self.write("refs/main", COMMIT)
        for file in files:
            self.write(f"snapshots/{COMMIT}/{file}", json.dumps(self.files[file]))
        if tree:
            self.write(f"trees/{COMMIT}.json", json.dumps({"format_version": 1, "files": self.files}))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    fake = FakeHub(tmp_path / "hub")
    for variable in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "model_info", fake.model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fake.hf_hub_download)
    return fake


@pytest.mark.parametrize("needed", [ENCODER, EMBEDDER, SHARDED, IMAGES])
@pytest.mark.parametrize("revision", [None, "refs/pr/1", COMMIT])
def test_downloads_only_what_is_needed_and_only_once(hub, needed, revision):
    hub.files = needed | EXTRAS
    folders = {Checkpoint.open(NAME, revision).folder for _ in range(2)}
    assert folders == {hub.repository / "snapshots" / COMMIT}
    assert (sorted(hub.downloaded), hub.listings) == (sorted(needed), 1)


def test_cache_that_transformers_filled_gains_the_modules(hub):
    hub.fill(ENCODER)
    assert Checkpoint.open(NAME).has("1_Pooling/config.json")


def test_listing_in_the_cache_saves_asking_the_hub(hub):
    hub.fill(EMBEDDER, tree=True)
    assert Checkpoint.open(NAME).has("modules.json")
    assert hub.listings == 0


@pytest.mark.parametrize("file", EMBEDDER)
def test_interrupted_download_is_never_taken_for_a_whole_one(hub, file, monkeypatch):
    hub.broken_file = file
    with pytest.raises(wn.MissingFileError, match="connection reset"):
        Checkpoint.open(NAME)
    with monkeypatch.context() as offline, pytest.raises(wn.MissingFileError, match="HF_HUB_OFFLINE is set"):
        offline.setenv("HF_HUB_OFFLINE", "1")
        Checkpoint.open(NAME)
    hub.broken_file = None
    assert Checkpoint.open(NAME).has(file)


@pytest.mark.parametrize("offline", [True, False], ids=["offline", "unreachable"])
def test_without_the_hub_doubt_is_a_warning_and_a_known_gap_an_error(hub, offline, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", str(offline))
    hub.listing_error = TimeoutError("no answer")
    hub.fill(ENCODER)
    with pytest.warns(wn.WarpNetWarning, match=r"has no modules\.json"):
        Checkpoint.open(NAME)
    hub.fill(EMBEDDER)
    assert Checkpoint.open(NAME).has("modules.json")
    (hub.repository / "snapshots" / COMMIT / "modules.json").unlink()
    hub.fill([], tree=True)
    with pytest.raises(wn.MissingFileError, match=r"lacks modules\.json"):
        Checkpoint.open(NAME)
    assert bool(hub.listings) != offline


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (errors.GatedRepoError, "gated"),
        (errors.RepositoryNotFoundError, "no such model"),
        (errors.RevisionNotFoundError, "no revision 'v2'"),
    ],
)
def test_hub_refusals_are_explained(hub, kind, message):
    hub.listing_error = kind.__new__(kind)  # their constructors differ between the client's versions
    with pytest.raises(wn.MissingFileError, match=f"{NAME}.*{message}"):
        Checkpoint.open(NAME, "v2")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config.json": {"model_type": "bert"}, "pytorch_model.bin": 0}, "has pytorch_model.bin"),
        ({"adapter_config.json": 0, "adapter_model.safetensors": 0}, "only an adapter"),
        ({"model.gguf": 0}, "has no config.json"),
        ({**ENCODER, "config.json": {"model_type": "t5"}}, "'model_type' is 't5'"),
        ({**EMBEDDER, "modules.json": [{"path": "../other"}]}, "not a path inside"),
    ],
)
def test_unusable_repository_is_refused_before_its_weights_download(hub, files, message):
    hub.files = files
    with pytest.raises(wn.WarpNetError, match=message):
        Checkpoint.open(NAME, vet=check_supported)
    assert all(file.endswith(".json") for file in hub.downloaded)


PROBE = """
import re, sys, warpnet.models as models
from warpnet.backends import get_backend
from warpnet.checkpoint import Checkpoint
network = models.load_network(Checkpoint.open(sys.argv[1]), get_backend("cpu"), "float32")
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
print(network.hidden_size, bool({"huggingface_hub", "ml_dtypes"} & set(sys.modules)), peak)
"""


@pytest.mark.hub
@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_cached_real_model_loads_without_slow_imports_and_in_little_memory():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    assert Checkpoint.open(name).has("1_Pooling/config.json")
    output = subprocess.check_output([sys.executable, "-c", PROBE, name], cwd=Path(wn.__file__).parents[1], text=True)
    width, imported, megabytes = output.split()
    assert (width, imported) == ("384", "False")
    assert int(megabytes) < 200
