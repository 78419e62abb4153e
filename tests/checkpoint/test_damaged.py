"""Whole models through `wn.load`: a damaged one is refused by file and cause, soon and in little memory."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file, save_file

import warpnet as wn
from tests.models.test_loading import JSON_VALUES
from tests.tasks import folders, scripted
from warpnet.checkpoint import Checkpoint
from warpnet.checkpoint.files import parse_json

WEIGHTS, INDEX, SHARD = "model.safetensors", "model.safetensors.index.json", "model-00002-of-00003.safetensors"
EMBEDDING = "bert.embeddings.word_embeddings.weight"
DEEP = b"[" * 200_000 + b"]" * 200_000
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 90868376\n"
EMBEDDER = {
    "modules": [folders.pooling(), folders.dense(64, 24), folders.NORMALIZE],
    "files": {
        folders.SAVED: folders.PROMPTS,
        folders.SETTINGS: {"max_seq_length": 30, "do_lower_case": True},
        folders.TOKENIZER: {"model_max_length": 38, "unk_token": "[UNK]", "strip_accents": False},
    },
}
GENERATION = {"eos_token_id": [2], "do_sample": True, "temperature": 0.7, "top_k": 5, "top_p": 0.9, "max_length": 20}


def write(data):
    return lambda path: path.write_bytes(data)


def update(**values):
    return lambda path: folders.update_json(path, values)


def lead_outside(path):
    path.write_text(path.read_text().replace(SHARD, f"../{SHARD}"))


# The model, the file, what happens to it, and the message.
DAMAGE = [
    ("bert", WEIGHTS, write(POINTER), "model.safetensors is a Git LFS pointer"),
    ("bert", "vocab.txt", write(POINTER), "vocab.txt is a Git LFS pointer"),
    ("bert", "vocab.txt", write(b""), "vocab.txt is empty"),
    ("roberta", "merges.txt", write(b""), "merges.txt is cut short .* 7 of the tokens"),
    ("roberta", "merges.txt", lambda path: os.truncate(path, 30), "merges.txt is cut short"),
    ("roberta", "vocab.json", update(z=10**9), "vocab.json has the token id 1,000,000,000"),
    ("bert", "tokenizer.json", write(b'{"model": {"vocab": {"a":4000000000}}}'), "tokenizer.json has the token id"),
    ("bert", WEIGHTS, write(b""), "model.safetensors is empty"),
    ("bert", WEIGHTS, lambda path: os.truncate(path, 20_000), "model.safetensors is cut short"),
    ("bert", WEIGHTS, write(b"\xff" * 8 + b"{}"), "model.safetensors claims a header"),
    ("bert", WEIGHTS, lambda path: path.rename(path.with_name("pytorch_model.bin")), "pytorch_model.bin but no"),
    ("decoders/llama-3", SHARD, Path.unlink, f"{SHARD}.* (does not exist|missing)"),
    ("decoders/llama-3", INDEX, lead_outside, "index.json names .* not a path inside"),
    ("bert", "config.json", update(intermediate_size=65), "model.safetensors.* has shape"),
    ("bert", "config.json", update(vocab_size=10**12), "model.safetensors.* has shape"),
    ("bert", "config.json", update(num_hidden_layers=10**9), "model.safetensors.* no tensor"),
    (
        "decoders/qwen2",
        "config.json",
        update(num_hidden_layers=10**9, layer_types=None),
        "model.safetensors.* no tensor",
    ),
    (
        "bert",
        WEIGHTS,
        write((len(DEEP) + 6).to_bytes(8, "little") + b'{"a":%s}' % DEEP),
        "model.safetensors nests JSON",
    ),
    ("decoders/llama-3", INDEX, write(DEEP), "index.json nests JSON"),
    *(("bert", name, write(DEEP), f"{name} nests JSON") for name in ("config.json", "modules.json", folders.TOKENIZER)),
    ("bert", "tokenizer.json", write(b'{"model":%s}' % DEEP), "tokenizer.json nests JSON"),
    ("bert", "tokenizer.json", write(b'{"model": {"vocab": {"a": 1'), "tokenizer.json is cut short"),
    ("bert", "config.json", lambda path: os.truncate(path, 200), "config.json is cut short"),
    ("decoders/llama", "chat_template.jinja", write(b""), "chat_template.jinja is empty"),
    ("bert", "tokenizer.json", write(b""), "tokenizer.json is empty"),
    ("decoders/llama", "generation_config.json", write(DEEP), "generation_config.json nests JSON"),
]

LOAD_EACH = """
import json, resource, sys, time
resource.setrlimit(resource.RLIMIT_AS, (4 * 10**9, 4 * 10**9))
import warpnet as wn
for folder in sys.argv[1:]:
    began, message = time.process_time(), "it loaded"
    try:
        wn.load(folder, "cpu")
    except wn.WarpNetError as error:
        message = str(error)
    print(json.dumps([message, time.process_time() - began]))
"""


def test_each_kind_of_damage_is_named_within_seconds_and_4_gb(tmp_path):
    damaged = [folders.make_folder(tmp_path / str(index), base) for index, (base, *_) in enumerate(DAMAGE)]
    for folder, (_, name, spoil, _) in zip(damaged, DAMAGE, strict=True):
        spoil(folder / name)
    one_thread = os.environ | {"OPENBLAS_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"}  # each reserves addresses
    command = [sys.executable, "-c", LOAD_EACH, *damaged]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], env=one_thread, timeout=120).splitlines()
    for (message, seconds), (*_, expected) in zip(map(json.loads, output), DAMAGE, strict=True):
        assert re.search(expected, message)
        assert seconds < 3, message


WORDS = [*folders.BERT_VOCAB, *(f"wörd{index}" for index in range(len(folders.BERT_VOCAB), 1000))]


def with_vocabulary(folder, rows, text, files=None):
    """A BERT with this many rows in its token embedding, and this vocab.txt."""
    folders.make_folder(folder, files={"config.json": {"vocab_size": rows}, **(files or {})})
    embedding = np.random.default_rng(0).normal(size=(rows, 64)).astype(np.float32)
    save_file(load_file(folder / WEIGHTS) | {EMBEDDING: embedding}, folder / WEIGHTS)
    (folder / "vocab.txt").write_bytes(text)
    return folder


def lines(count):
    return "".join(f"{word}\n" for word in WORDS[:count]).encode()


@pytest.mark.parametrize(
    ("rows", "text", "files", "sign"),
    [
        (1000, lines(800)[:-2], None, "800 tokens and the model has 1,000, and its last line has no end"),
        (1000, lines(800) + b"w\xc3", None, "inside a character"),
        (1000, lines(800) + bytes(4096), None, "its last line has no end"),
        (1000, lines(995), {"added_tokens.json": {"new": 999}}, "added after it start at id 999"),
        *((997, lines(count), None, "padding does not explain") for count in (20, 500, 960)),
    ],
    ids=range(7),
)
def test_a_cut_vocabulary_is_refused(tmp_path, rows, text, files, sign):
    with pytest.raises(wn.CheckpointError, match=f"vocab.txt is cut short.*{sign}"):
        wn.load(with_vocabulary(tmp_path, rows, text, files), "cpu")


@pytest.mark.filterwarnings("error")
def test_a_whole_vocabulary_may_have_fewer_tokens_than_the_embedding_has_rows(tmp_path):
    def embed(rows, text, files=None):
        return wn.load(with_vocabulary(tmp_path, rows, text, files), "cpu").embed("the cat 1")

    expected = embed(400, lines(400)[:-1])
    assert_array_equal(embed(512, lines(400)), expected)
    for rows, text in ((1000, lines(400)), (512, lines(400)[:-1]), (403, lines(400)), (1203, lines(1000))):
        with pytest.warns(wn.WarpNetWarning, match=f"vocab.txt may be cut short: .* the model has {rows:,}"):
            assert_array_equal(embed(rows, text), expected)
    assert_array_equal(embed(401, lines(400)[:-1], {"added_tokens.json": {"new": 400}}), expected)


@pytest.mark.hub
@pytest.mark.parametrize("kept", [0.01, 0.5, 0.95])
def test_a_real_vocabulary_cut_between_lines_is_refused(tmp_path, kept):
    source = Checkpoint.open("distilbert/distilbert-base-uncased-finetuned-sst-2-english").folder
    for name in ("config.json", WEIGHTS):
        (tmp_path / name).symlink_to(source / name)
    whole = (source / "vocab.txt").read_bytes().splitlines(keepends=True)
    (tmp_path / "vocab.txt").write_bytes(b"".join(whole[: int(kept * len(whole))]))
    with pytest.raises(wn.CheckpointError, match=r"vocab\.txt is cut short.* padding does not explain"):
        wn.load(tmp_path, "cpu")


def test_a_few_lost_merges_are_refused_after_half_a_line_and_otherwise_announced(tmp_path):
    many = {f"<{index}>": len(folders.BPE_VOCAB) + index for index in range(200)}
    merges = folders.make_folder(tmp_path, "roberta", files={"vocab.json": many}) / "merges.txt"
    for end in ("\n", ""):  # either is also a whole file, beside a token that was added by hand
        merges.write_text("\n".join(folders.MERGES[:-1]) + end, "utf-8")
        with pytest.warns(wn.WarpNetWarning, match=r"merges\.txt may be cut short: no merge makes 1 of"):
            wn.load(tmp_path, "cpu")
    merges.write_text("\n".join(folders.MERGES)[:-1], "utf-8")
    with pytest.raises(wn.CheckpointError, match=r"merges\.txt is cut short"):
        wn.load(tmp_path, "cpu")


def test_json_cut_anywhere_is_called_cut_and_a_slip_is_not():
    whole = json.dumps({"a": [-1.5e-20, True, None], "é\n": {"b": "c d"}}, indent=1)
    for size in range(1, len(whole)):
        with pytest.raises(wn.CheckpointError, match=r"a\.json is cut short"):
            parse_json(whole[:size], "a.json")
    for slip in ('{"a": 1,}', '{"a": True}', '{"a": 1} x', "hello"):
        with pytest.raises(wn.CheckpointError, match=r"a\.json is not valid JSON"):
            parse_json(slip, "a.json")


def test_modules_without_their_list_are_announced(tmp_path):
    (folders.make_folder(tmp_path, **EMBEDDER) / "modules.json").unlink()
    with pytest.warns(wn.WarpNetWarning, match=r"modules\.json is missing, so 1_Pooling") as caught:
        assert wn.load(tmp_path, "cpu").dimension == 64
    assert caught[0].filename == __file__


def test_a_large_number_that_is_no_token_id_is_accepted(tmp_path):
    truncation = {"direction": "Right", "max_length": 10**9, "strategy": "LongestFirst", "stride": 0}
    folder = scripted.make_folder(tmp_path, {"tokenizer.json": {"truncation": truncation}})
    assert wn.load(folder, "cpu").generate("g").text == "xENDyz"


def make_model(folder, kind):
    """A folder with every kind of settings file that an embedder or a chat model has."""
    if kind == "embedder":
        return folders.make_folder(folder, **EMBEDDER)
    return scripted.make_folder(folder, {"generation_config.json": GENERATION})


def use(folder):
    model = wn.load(folder, "cpu")
    if model.can_chat:
        return model.generate([{"role": "user", "content": "a"}], max_new_tokens=3, seed=0).token_ids
    return model.embed(["the cafés sat", "a"])


@pytest.mark.parametrize("kind", ["embedder", "chat"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_model_whose_text_files_were_saved_on_windows_gives_the_same(tmp_path, kind, encoding):
    expected = use(make_model(tmp_path, kind))
    for path in [*tmp_path.rglob("*.json"), *tmp_path.rglob("*.txt")]:
        text = path.read_text("utf-8")
        if path.suffix == ".json":
            text = json.dumps(json.loads(text), indent=1, ensure_ascii=False)
        path.write_text(text, encoding, newline="\r\n")
    assert_array_equal(use(tmp_path), expected)


@pytest.mark.filterwarnings("ignore::warpnet.WarpNetWarning")
@settings(max_examples=200)
@given(st.sampled_from(["embedder", "chat"]), st.data())
def test_any_value_in_any_settings_file_works_or_is_refused(tmp_path_factory, kind, data):
    folder = make_model(tmp_path_factory.mktemp("mutated"), kind)
    path = folder / data.draw(st.sampled_from(sorted(str(path.relative_to(folder)) for path in folder.rglob("*.json"))))
    owner = document = json.loads(path.read_text())
    while True:
        key = data.draw(st.sampled_from(sorted(owner) if isinstance(owner, dict) else range(len(owner))))
        if not (isinstance(owner[key], dict | list) and owner[key] and data.draw(st.integers(0, 3))):
            break
        owner = owner[key]
    owner[key] = data.draw(JSON_VALUES)
    path.write_text(json.dumps(document))
    try:
        assert len(use(folder))
    except wn.WarpNetError as error:
        assert str(error)
