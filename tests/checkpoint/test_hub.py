"""Downloads and the shared cache, against a mock hub on a local port and then the hub itself."""

import json
import pickle
import subprocess
import sys
import time
from pathlib import Path

import huggingface_hub.constants
import pytest

import warpnet as wn
from tests.checkpoint.mock_hub import COMMIT, NAME, MockHub
from tests.foreign import gguf_files
from warpnet.checkpoint import Checkpoint
from warpnet.models.registry import check_supported

pytestmark = pytest.mark.filterwarnings("error::warpnet.WarpNetWarning")

LISTING = "/revision/main"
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
CHAT = {
    **ENCODER,
    "config.json": {"architectures": ["LlamaForCausalLM"]},
    **dict.fromkeys(("generation_config.json", "added_tokens.json", "special_tokens_map.json"), 0),
    **dict.fromkeys(("chat_template.jinja", "additional_chat_templates/tool_use.jinja"), 0),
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


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Also has `repository`, its folder in the cache, and `waits`, the seconds of each sleep, which is skipped."""
    server = MockHub()
    server.files, server.repository, server.waits = EMBEDDER | EXTRAS, tmp_path / "hub" / "models--owner--model", []
    for variable in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.delenv("SENTENCE_TRANSFORMERS_HOME", raising=False)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    # This comes first: the client is made on first use, and would keep the mock's address as its own.
    monkeypatch.setattr(huggingface_hub.model_info.__self__, "endpoint", server.url)
    constants = huggingface_hub.constants
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(time, "sleep", server.waits.append)
    yield server
    server.shutdown()
    server.server_close()


def fill(hub, files, *, tree=False):
    """Leave the cache as another library would."""
    contents = {"refs/main": COMMIT} | {f"snapshots/{COMMIT}/{file}": json.dumps(hub.files[file]) for file in files}
    if tree:
        contents[f"trees/{COMMIT}.json"] = json.dumps({"format_version": 1, "files": hub.files})
    for name, text in contents.items():
        (hub.repository / name).parent.mkdir(parents=True, exist_ok=True)
        (hub.repository / name).write_text(text)


def loads_without_a_request(hub, revision=None):
    hub.requests.clear()
    return Checkpoint.open(NAME, revision).folder == hub.repository / "snapshots" / COMMIT and not hub.requests


@pytest.mark.parametrize("needed", [ENCODER, EMBEDDER, SHARDED, IMAGES, CHAT])
def test_downloads_only_what_is_needed(hub, needed):
    hub.files = needed | EXTRAS
    Checkpoint.open(NAME)
    assert sorted(hub.downloaded) == sorted(needed)
    assert loads_without_a_request(hub)


@pytest.mark.parametrize("revision", ["refs/pr/1", COMMIT])
def test_revisions(hub, revision):
    hub.files = ENCODER
    Checkpoint.open(NAME, revision)
    assert loads_without_a_request(hub, revision)


@pytest.mark.parametrize("lacks", ["trees", "marks of absent files"])
def test_a_mirror_needs_only_one_way_to_say_that_a_file_is_absent(hub, lacks):
    hub.files, hub.marks_absent_files = ENCODER, lacks == "trees"
    hub.faults = {f"/tree/{COMMIT}": [(404, {})] * 9} if lacks == "trees" else {}
    Checkpoint.open(NAME)
    assert loads_without_a_request(hub)


def test_cache_that_transformers_filled_gains_the_modules(hub):
    fill(hub, ENCODER)
    assert Checkpoint.open(NAME).has("1_Pooling/config.json")


def test_listing_in_the_cache_saves_asking_the_hub(hub):
    fill(hub, EMBEDDER, tree=True)
    assert loads_without_a_request(hub)


def test_sentence_transformers_home_comes_before_the_hubs_cache(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("SENTENCE_TRANSFORMERS_HOME", str(tmp_path / "own"))
    own = tmp_path / "own" / hub.repository.name
    assert Checkpoint.open(NAME).folder.is_relative_to(own) and not hub.repository.exists()
    fill(hub, EMBEDDER, tree=True)
    assert Checkpoint.open(NAME).folder.is_relative_to(own)
    monkeypatch.setenv("SENTENCE_TRANSFORMERS_HOME", str(tmp_path / "empty"))
    assert loads_without_a_request(hub)


@pytest.mark.parametrize("file", ["modules.json", "tokenizer.json", "3_LayerNorm/model.safetensors"])
def test_interrupted_download_is_never_taken_for_a_whole_one(hub, file, monkeypatch):
    hub.faults = {f"{COMMIT}/{file}": [(403, {})]}
    with pytest.raises(wn.MissingFileError, match=r"access is forbidden \(403\)"):
        Checkpoint.open(NAME)
    with monkeypatch.context() as offline, pytest.raises(wn.MissingFileError, match="HF_HUB_OFFLINE is set"):
        offline.setenv("HF_HUB_OFFLINE", "1")
        Checkpoint.open(NAME)
    assert Checkpoint.open(NAME).has(file)


@pytest.mark.parametrize("offline", [True, False], ids=["offline", "unavailable"])
def test_without_the_hub_doubt_is_a_warning_and_a_known_gap_an_error(hub, offline, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", str(offline))
    hub.faults = {LISTING: [(503, {})] * 99}
    fill(hub, ENCODER)
    with pytest.warns(wn.WarpNetWarning, match=r"has no modules\.json"):
        Checkpoint.open(NAME)
    fill(hub, EMBEDDER)
    assert Checkpoint.open(NAME).has("modules.json")
    (hub.repository / "snapshots" / COMMIT / "modules.json").unlink()
    fill(hub, [], tree=True)
    with pytest.raises(wn.MissingFileError, match=r"lacks modules\.json"):
        Checkpoint.open(NAME)
    assert bool(hub.requests) != offline


def test_a_busy_hub_is_asked_again(hub):
    hub.files, hub.faults = ENCODER, {LISTING: [(503, {}), (429, {"Retry-After": 7}), (502, {})]}
    assert Checkpoint.open(NAME).has("model.safetensors")
    assert hub.waits == [0.5, 7, 2]


@pytest.mark.parametrize(
    ("end", "status"), [(LISTING, None), (LISTING, 408), (LISTING, 522), ("GET model.safetensors", 503)]
)
def test_one_passing_failure_is_not_fatal(hub, end, status):
    hub.files, hub.faults = ENCODER, {end: [(status, {})]}
    assert Checkpoint.open(NAME).has("model.safetensors")
    assert hub.waits == [0.5]


@pytest.mark.parametrize(
    ("status", "headers", "requests", "message"),
    [
        (403, {"X-Error-Code": "GatedRepo"}, 1, "gated"),
        (404, {"X-Error-Code": "RepoNotFound"}, 1, "no such model"),
        (404, {"X-Error-Code": "RevisionNotFound"}, 1, "no revision 'main'"),
        (403, {}, 1, r"forbidden \(403\); check that HF_TOKEN may read it"),
        (429, {"Retry-After": 3600}, 1, r"limiting the rate of requests \(429\)"),
        (503, {}, 5, r"unavailable \(503\)"),
    ],
)
def test_hub_refusals_are_explained(hub, status, headers, requests, message):
    hub.faults = {LISTING: [(status, headers)] * 9}
    with pytest.raises(wn.MissingFileError, match=f"{NAME}.*{message}"):
        Checkpoint.open(NAME)
    assert len(hub.requests) == requests


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config.json": {"model_type": "bert"}, "pytorch_model.bin": 0}, "has pytorch_model.bin"),
        ({"adapter_config.json": 0, "adapter_model.bin": 0}, "adapter_model.safetensors"),
        ({**ENCODER, "adapter_config.json": 0}, "adapter_model.safetensors"),
        ({"model.gguf": 0}, "has no config.json.*GGUF files: model.gguf"),
        ({**ENCODER, "config.json": {"model_type": "t5"}}, "'model_type' is 't5'"),
        ({**EMBEDDER, "modules.json": [{"path": "../other"}]}, "not a path inside"),
    ],
)
def test_unusable_repository_is_refused_before_its_weights_download(hub, files, message):
    hub.files = files
    with pytest.raises(wn.WarpNetError, match=message):
        Checkpoint.open(NAME, vet=check_supported)
    assert all(file.endswith(".json") for file in hub.downloaded)


@pytest.mark.parametrize("beside", [{}, {"tokenizer.json": 0}, EMBEDDER], ids=["alone", "tokenizer", "weights"])
def test_an_adapter_downloads_with_whatever_lies_beside_it(hub, beside):
    needed = {"adapter_config.json": 0, "adapter_model.safetensors": 0, **beside}
    hub.files = needed | {"checkpoint-1/adapter_model.safetensors": 0, "training_args.bin": 0}
    Checkpoint.open(NAME)
    assert set(hub.downloaded) == set(needed)
    hub.requests.clear()
    assert Checkpoint.open(NAME).has("adapter_model.safetensors") and not hub.requests


GGUFS = {
    "m-BF16.gguf": "llama-3",
    "m.fp16.gguf": "gpt2",
    "Q8_0/m-Q8_0-00001-of-00002.gguf": "split-00001-of-00002",
    "Q8_0/m-Q8_0-00002-of-00002.gguf": "split-00002-of-00002",
}


@pytest.mark.parametrize(
    ("choice", "wanted"), [("bf16", [0]), ("F16", [1]), ("m.fp16.gguf", [1]), ("Q8_0", [2, 3])], ids=str
)
def test_only_the_chosen_gguf_is_downloaded_and_only_once(hub, choice, wanted):
    hub.files = {name: (gguf_files.FOLDER / f"{file}.gguf").read_bytes() for name, file in GGUFS.items()}
    hub.files |= {"config.json": 0, "mmproj-F16.gguf": 0}
    model = wn.load(f"{NAME}:{choice}", "cpu")
    assert hub.downloaded == [list(GGUFS)[index] for index in wanted]
    hub.requests.clear()
    for again in wn.load(f"{NAME}:{choice}", "cpu"), pickle.loads(pickle.dumps(model)):
        assert again.name == f"{NAME}:{choice}" and again.generate([3], max_new_tokens=4).token_ids
    assert hub.requests == []


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ("Q4_0", "could be a-Q4_0.gguf or b-Q4_0.gguf"),
        ("Q5_0", "no GGUF file for Q5_0; it has a-Q4_0.gguf"),
        ("Q6_K", "lacks c-Q6_K-00002-of-00002.gguf"),
        ("IQ4_XS", "has weights in IQ4_XS"),
    ],
)
def test_an_unclear_or_unusable_gguf_is_not_downloaded(hub, choice, message):
    hub.files = dict.fromkeys(("a-Q4_0.gguf", "b-Q4_0.gguf", "c-Q6_K-00001-of-00002.gguf", "d-IQ4_XS.gguf"), 0)
    with pytest.raises(wn.WarpNetError, match=message):
        Checkpoint.open(f"{NAME}:{choice}")
    assert hub.downloaded == []


PROBE = """
import re, sys
from warpnet.backends import get_backend
from tests.foreign import gguf_files
from warpnet.checkpoint import Checkpoint
from warpnet.tasks.loading import load_network
network = load_network(Checkpoint.open(sys.argv[1]), get_backend("cpu"), "float32").network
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
