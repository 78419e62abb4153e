"""Local folders and their JSON files."""

import codecs
import os

import numpy as np
import pytest

import warpnet as wn
from warpnet.checkpoint import Checkpoint, Config
from warpnet.checkpoint.files import MAX_JSON_BYTES

TEXT = '{\r\n  "label": "café"\r\n}\r\n'


@pytest.mark.parametrize(
    "data",
    [
        *(TEXT.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    ],
)
def test_files_saved_on_windows_load(data, tmp_path):
    (tmp_path / "config.json").write_bytes(data)
    checkpoint = Checkpoint.open(tmp_path)
    assert checkpoint.config.text("label") == "café"
    assert checkpoint.read_text("config.json") == TEXT.replace("\r", "")


BAD_JSON = {
    "is empty": b" \n",
    "not valid JSON.*line 1": b'{"a": 1,',
    "not valid JSON.*digits": b'{"a": ' + b"1" * 5000 + b"}",
    "not valid JSON.*surrogates": rb'{"a": "\ud800"}',
    "must hold a JSON object": b"[1]",
    "save it as UTF-8": b'{"a": "\xe9"}',
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "more than 100 levels": b'{"a":' * 101 + b"1" + b"}" * 101,
    "levels deep": b"[" * 200_000 + b"]" * 200_000,
}


@pytest.mark.parametrize("cause", BAD_JSON)
def test_bad_json_is_named_with_its_cause(cause, tmp_path):
    (tmp_path / "config.json").write_bytes(BAD_JSON[cause])
    with pytest.raises(wn.CheckpointError, match=f"config.json.*{cause}"):
        Checkpoint.open(tmp_path).read_config("config.json")


def test_an_escaped_pair_of_surrogates_is_one_character(tmp_path):
    (tmp_path / "config.json").write_text(r'{"a": "\ud83c\udf1e"}')
    assert Checkpoint.open(tmp_path).config.text("a") == "🌞"


def test_huge_json_is_refused_unread(tmp_path):
    (tmp_path / "modules.json").touch()
    os.truncate(tmp_path / "modules.json", MAX_JSON_BYTES + 1)
    with pytest.raises(wn.CheckpointError, match=r"modules\.json has .* at most"):
        Checkpoint.open(tmp_path).read_json("modules.json")


def test_absent_file_is_none_but_a_broken_link_is_an_error(tmp_path):
    checkpoint = Checkpoint.open(str(tmp_path))
    assert (
        checkpoint.read_json("modules.json") is checkpoint.read_config("a/b.json") is checkpoint.read_text("c") is None
    )
    (tmp_path / "modules.json").symlink_to(tmp_path / "gone")
    with pytest.raises(wn.MissingFileError, match=r"modules\.json is a link"):
        checkpoint.read_json("modules.json")
    with pytest.raises(wn.MissingFileError, match=r"no config\.json"):
        _ = checkpoint.config


def test_subfolder_has_its_own_weights_and_stays_inside(tmp_path):
    (tmp_path / "2_Dense").mkdir()
    wn.save_safetensors({"linear.bias": np.ones(3, np.float16)}, tmp_path / "2_Dense" / "model.safetensors")
    checkpoint = Checkpoint.open(tmp_path)
    assert checkpoint.subfolder("2_Dense").weights().take("linear.bias", (3,)).tolist() == [1, 1, 1]
    assert checkpoint.subfolder("") is checkpoint
    with pytest.raises(wn.CheckpointError, match="not a path inside"):
        checkpoint.subfolder("2_Dense/../..")


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("pytorch_model.bin", "has pytorch_model.bin but no model.safetensors.*no pickles"),
        ("adapter_config.json", "part of an adapter"),
        ("model-00001-of-00002.safetensors", "has model-00001.*add the index"),
        ("model.onnx", "has no model.safetensors"),
    ],
)
def test_folder_without_usable_weights_says_what_it_has(file, message, tmp_path):
    (tmp_path / file).touch()
    with pytest.raises(wn.WarpNetError, match=message):
        Checkpoint.open(tmp_path).weights()


def test_bad_names_are_refused(tmp_path):
    (tmp_path / "file").touch()
    for arguments, message in [
        ((None,), "hub name or a folder"),
        (("",), "hub name or a folder"),
        ((tmp_path / "file",), "is a file"),
        ((tmp_path / "absent",), "neither a folder"),
        (("./absent",), "neither a folder"),
        (("a/b/c",), "neither a folder"),
        ((tmp_path, "main"), "no revision"),
        (("owner/model", "../x"), "revision must be"),
    ]:
        with pytest.raises(wn.WarpNetError, match=message):
            Checkpoint.open(*arguments)


def test_config_defaults_and_nulls():
    config = Config({"size": 8.0, "none": None, "off": False, "zero": 0}, "config.json")
    assert (config.integer("size"), config.integer("none", 3), config.number("zero", 1.0)) == (8, 3, 0)
    assert config.flag("off", True) is False
    assert (config.texts("none"), config.section("none").values, "none" in config) == ([], {}, False)


@pytest.mark.parametrize(
    ("method", "value"),
    [
        *(("integer", value) for value in (True, 0, 1.5, "8", None)),
        *(("number", value) for value in (False, -1, float("inf"), float("nan"), 10**400)),
        ("flag", "false"),
        ("text", 1),
        ("texts", "BertModel"),
        ("section", [1]),
    ],
)
def test_config_errors_name_file_and_key(method, value):
    section = Config({"outer": {"key": value}}, "config.json").section("outer")
    with pytest.raises(wn.CheckpointError, match=r"config\.json: .*'outer\.key'"):
        getattr(section, method)("key")
