"""Reading and writing safetensors files, whole and damaged."""

import json
import os

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import warpnet as wn
from warpnet.checkpoint import Weights

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)
ENTRY = {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}
INDEX = "model.safetensors.index.json"


def raw(header, data=VALUES.tobytes(), misalign=0):  # noqa: B008
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    text += b" " * ((misalign - len(text)) % 8)
    return len(text).to_bytes(8, "little") + text + data


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int32"])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3, 5)])
def test_round_trip(device, dtype, shape, path):
    saved = wn.tensor(np.random.default_rng(0).normal(0, 100, shape), dtype, device)
    wn.save_safetensors({"é.weight": saved}, path)
    (name, loaded), *others = wn.load_safetensors(path, device).items()
    assert (name, others, loaded.dtype, loaded.shape, loaded.device) == ("é.weight", [], dtype, shape, saved.device)
    assert loaded.numpy().tobytes() == saved.numpy().tobytes() == safetensors.numpy.load_file(path)[name].tobytes()


def test_wide_and_strided_arrays(path):
    arrays = {"a": VALUES.astype(np.float64).T, "b": np.arange(6)[::-2], "c": VALUES > 2, "d": np.ones(3, np.uint8)}
    wn.save_safetensors(arrays, path)
    loaded = wn.load_safetensors(str(path))
    assert [loaded[name].dtype for name in arrays] == ["float32", "int32", "int32", "int32"]
    for name, array in arrays.items():
        np.testing.assert_array_equal(loaded[name].numpy(), array)


def test_integers_beyond_int32_are_refused(path):
    wn.save_safetensors({"steps": np.array([2**40])}, path)
    with pytest.raises(wn.UnsupportedError, match=r"model\.safetensors: tensor 'steps'"):
        wn.load_safetensors(path)


def test_bfloat16_keeps_values_that_float16_cannot_hold(path):
    values = np.array([2.0**100, 2.0**-100], np.float32)
    wn.save_safetensors({"w": values.astype(ml_dtypes.bfloat16)}, path)
    np.testing.assert_array_equal(Weights(path).take("w", (2,)), values)


@pytest.mark.parametrize("misalign", range(8))
def test_weights_are_mapped_unless_misaligned(misalign, path):
    path.write_bytes(raw({"w": ENTRY}, misalign=misalign))
    array = Weights(path).take("w", (2, 3))
    np.testing.assert_array_equal(array, VALUES)
    assert array.flags.aligned
    assert array.flags.owndata == bool(misalign % 4)


def test_loaded_tensors_outlive_their_file(path):
    path.write_bytes(raw({"w": ENTRY}))
    loaded = wn.load_safetensors(path)["w"]
    path.write_bytes(raw({"w": ENTRY}, bytes(24)))
    np.testing.assert_array_equal(loaded.numpy(), VALUES)


DAMAGED = {
    "is empty": b"",
    "cut short at 5 bytes": b"12345",
    "inside its header": raw({"w": ENTRY})[:20],
    "cut short: it has": raw({"w": ENTRY})[:-1],
    "3 bytes after its last tensor": raw({"w": ENTRY}) + b"end",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 90868376\n",
    "PyTorch pickle": b"PK\x03\x04\x00\x00\x08\x08" + bytes(40),
    "not a safetensors file": b"<!DOCTYPE html><title>Sign in</title>",
    "over the limit": (2**60).to_bytes(8, "little") + b"{}",
    "not valid JSON": raw(b'{"w": '),
    "not UTF-8": raw(b'{"\xff": 1}'),
    "levels deep": raw(b'{"w":' + b"[" * 200_000 + b"]" * 200_000 + b"}"),
    "no valid dtype, shape and offsets for tensor 'w'": raw({"w": ENTRY | {"shape": [-2, -3]}}),
    "offsets for tensor 'huge'": raw({"huge": ENTRY | {"shape": [0, 10**30], "data_offsets": [0, 0]}}, b""),
    "gives 24 bytes to tensor 'w'": raw({"w": ENTRY | {"shape": [10**6, 10**6]}}),
    "overlap before tensor 'x'": raw({"w": ENTRY, "x": ENTRY}),
    "dtype F8_E4M3": raw({"w": ENTRY | {"dtype": "F8_E4M3", "shape": [24]}}),
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_damaged_file_is_named_with_its_cause(cause, path):
    path.write_bytes(DAMAGED[cause])
    with pytest.raises(wn.WarpNetError, match=f"model.safetensors.*{cause}"):
        wn.load_safetensors(path)


FIELD_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 24) | st.integers() | st.floats() | st.sampled_from(["F16", "I32", ""]),
    lambda values: st.lists(values, max_size=3),
)
FILES = st.dictionaries(st.sampled_from(list(ENTRY)), FIELD_VALUES).map(
    lambda fields: raw({"w": ENTRY | fields})
) | st.builds(
    lambda data, at, gone, new: data[:at] + new + data[at + gone :],
    st.just(raw({"w": ENTRY})),
    st.integers(0, 100),
    st.integers(0, 3),
    st.binary(max_size=3),
)


@settings(max_examples=400)
@given(FILES)
def test_mutated_file_is_refused_or_read_as_the_reference_reads_it(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "mutated.safetensors"
    path.write_bytes(data)
    try:
        loaded = wn.load_safetensors(path)
    except wn.WarpNetError as error:
        assert path.name in str(error)
    else:
        for name, array in safetensors.numpy.load_file(path).items():
            np.testing.assert_array_equal(loaded[name].numpy(), array)


def shard(folder, weight_map):
    wn.save_safetensors({"a": VALUES}, folder / "one.safetensors")
    wn.save_safetensors({"b": VALUES + 1}, folder / "two.safetensors")
    (folder / "consolidated.safetensors").write_bytes(b"never read")
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    return folder


def test_shards_are_read_through_links_and_only_as_the_index_says(tmp_path):
    linked = tmp_path / "snapshot"
    linked.mkdir()
    for file in shard(tmp_path, {"a": "one.safetensors", "b": "two.safetensors"}).glob("*.*"):
        (linked / file.name).symlink_to(file)
    for source in (linked, linked / INDEX):
        assert {name: tensor.numpy()[0, 0] for name, tensor in wn.load_safetensors(source).items()} == {"a": 0, "b": 1}


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [
        ({"a": "one.safetensors", "b": "three.safetensors"}, "shard three.safetensors, which is missing"),
        ({"b": "one.safetensors"}, "puts tensor 'b' in one.safetensors"),
        *(({"a": name}, "not a path inside") for name in ("../one.safetensors", "/one", "..\\one", "C:one", "a\0")),
        ({"a": 3}, "'weight_map.a' is 3"),
        ({}, "'weight_map'"),
        ([], "'weight_map'"),
    ],
)
def test_bad_index_is_refused(weight_map, message, tmp_path):
    with pytest.raises(wn.WarpNetError, match=f"{INDEX}.*{message}"):
        wn.load_safetensors(shard(tmp_path, weight_map))


def test_interrupted_save_keeps_the_earlier_file(path, monkeypatch):
    def interrupted(arrays, partial, metadata):
        partial.write_bytes(b"half")
        raise KeyboardInterrupt

    wn.save_safetensors({"w": VALUES}, path)
    monkeypatch.setattr(safetensors.numpy, "save_file", interrupted)
    with pytest.raises(KeyboardInterrupt):
        wn.save_safetensors({"w": VALUES + 1}, path)
    assert list(path.parent.iterdir()) == [path]
    np.testing.assert_array_equal(wn.load_safetensors(path)["w"].numpy(), VALUES)


def test_save_leaves_mapped_weights_and_permissions_alone(path):
    wn.save_safetensors({"w": VALUES}, path)
    path.chmod(0o640)
    mapped = Weights(path).take("w", (2, 3))
    wn.save_safetensors({"w": VALUES + 1}, path)
    np.testing.assert_array_equal(mapped, VALUES)
    assert path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    ("tensors", "name", "message"),
    [
        ([VALUES], "x", "must map names"),
        ({1: VALUES}, "x", "1 cannot name"),
        ({"w": [1.0]}, "x", "'w' must be a Tensor"),
        ({"w": np.array(["a"])}, "x", "'w' must be a Tensor"),
        ({"w": VALUES}, "absent/x", "absent does not exist"),
        ({"w": VALUES}, ".", "cannot write"),
    ],
)
def test_bad_save_is_refused_and_writes_nothing(tensors, name, message, tmp_path):
    (folder := tmp_path / "out").mkdir()
    with pytest.raises(wn.WarpNetError, match=message):
        wn.save_safetensors(tensors, folder / name)
    assert list(tmp_path.rglob("*")) == [folder]


def test_what_is_not_a_file_is_refused(path):
    with pytest.raises(wn.MissingFileError, match="does not exist"):
        wn.load_safetensors(path)
    with pytest.raises(wn.InputTypeError, match="path"):
        wn.load_safetensors(None)
    os.mkfifo(path)  # opening it would wait for ever
    with pytest.raises(wn.CheckpointError, match="not a regular file"):
        wn.load_safetensors(path)
