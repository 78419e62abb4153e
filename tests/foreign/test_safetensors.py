"""GPTQ, AWQ and compressed-tensors checkpoints hold exactly their own weights, or are refused by name."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import warpnet as wn
from tests.models import tiny
from warpnet.checkpoint import packed
from warpnet.checkpoint.mapped import map_file
from warpnet.core.dtypes import NUMPY
from warpnet.core.operands import Quantized
from warpnet.formats import INT4, INT8

pytestmark = pytest.mark.filterwarnings("error::warpnet.WarpNetWarning")

FOLDER = tiny.FOLDER.parent / "quantized"
NAMES = sorted(path.parent.name for path in FOLDER.glob("*/config.json"))
BANDED = {"compressed-w4a16": INT4, "compressed-w8a16": INT8}
IDS = [index * 7 % 48 for index in range(24)]
LAYER = "model.layers.0.self_attn.k_proj"


def check_logits(name, device, dtype="float32"):
    expected = load_file(FOLDER / "expected.safetensors")[name]
    found = wn.load(FOLDER / name, device, dtype).forward(IDS).numpy()
    assert np.abs(found - expected).max() < (2e-5 if dtype == "float32" else 0.05) * np.abs(expected).max()


def altered(name, destination, settings=None, tensors=None):
    """`tensors` maps the parts of `LAYER` to a function of the old tensor, or to None."""
    folder = shutil.copytree(FOLDER / name, destination / name)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= settings or {}
    (folder / "config.json").write_text(json.dumps(config))
    stored = map_file(FOLDER / name / "model.safetensors")
    for part, change in (tensors or {}).items():
        old = stored.pop(f"{LAYER}.{part}", None)
        stored |= {f"{LAYER}.{part}": np.ascontiguousarray(change(old))} if change else {}
    save_file(stored, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("name", NAMES)
def test_logits_are_those_of_the_checkpoints_own_weights(name, monkeypatch):
    monkeypatch.setattr(packed, "_PIECE", 6500)  # so that a matrix is read in pieces of unequal size
    check_logits(name, "cpu")
    block = tiny.load(FOLDER / name).blocks[0]
    for matrix in block.attention.qkv.weight, block.mlp.up.weight, block.mlp.down.weight:
        assert isinstance(matrix, Quantized) and (matrix.format in (INT4, INT8)) == (name in BANDED)
        assert 8 * matrix.nbytes / np.prod(matrix.shape) < (
            8.7 if name in ("gptq-v2", "compressed-w8a16", "compressed-w8a8") else 5.3
        )


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", NAMES)
def test_the_weights_run_on_any_device(name, device, dtype):
    check_logits(name, device, dtype)


@given(st.sampled_from([INT4, INT8]), st.integers(1, 40), st.integers(1, 200), st.integers(0, 99))
def test_the_banded_layouts_hold_any_symmetric_weights_with_bfloat16_scales(form, rows, columns, seed):
    random, middle = np.random.default_rng(seed), 2 ** (form.bits - 1)
    groups, columns = (1, columns) if form is INT8 else (columns % 3 + 1, 128 * (columns % 3 + 1))
    codes = random.integers(-middle, middle, (rows, columns), np.int8)
    scales = random.normal(size=(rows, groups)).astype(NUMPY["bfloat16"])
    data = form.encode(codes, scales)
    assert data.shape == form.data_shape((rows, columns))
    expected = codes * scales.astype(np.float32).repeat(columns // groups, axis=1)
    np.testing.assert_array_equal(form.decode(data, columns, "float32")[:rows], expected)


def test_stacked_matrices_may_order_their_columns_differently(tmp_path, monkeypatch):
    """Reversing the groups of K along with their zeros and scales leaves the weights as they were."""
    changes = {"g_idx": lambda groups: 3 - groups, "scales": np.flipud, "qzeros": np.flipud}
    monkeypatch.setattr("warpnet.quantize.foreign._MANY_WEIGHTS", 256 * 128)
    with pytest.warns(wn.WarpNetWarning, match="so they are unpacked to float32"):
        found = wn.load(altered("gptq-act-order", tmp_path, tensors=changes), "cpu").forward(IDS).numpy()
    np.testing.assert_allclose(found, load_file(FOLDER / "expected.safetensors")["gptq-act-order"], atol=2e-5, rtol=0)


def stacked_keys(folder, device="cpu"):
    """The weights of `LAYER`, which must have stayed packed."""
    matrix = tiny.load(folder, device).blocks[0].attention.qkv.weight
    return matrix.format.decode(matrix.data.numpy(), 128, "float32")[128:192]


@pytest.mark.parametrize("name", ["gptq-act-order", "gptq-v2"])
def test_gptq_stores_a_zero_of_0_as_all_ones(name, tmp_path):
    def keys(word, form):
        changes = {"qzeros": lambda zeros: np.full_like(zeros, word)}
        return stacked_keys(altered(name, tmp_path / form, {"checkpoint_format": form}, changes))

    np.testing.assert_array_equal(found := keys(-1, "gptq"), keys(0, "gptq_v2"))
    assert found.min() == 0


@pytest.mark.parametrize(("form", "word"), [("gptq", 0x88888888), ("gptq_v2", 0x77777777)])
def test_symmetric_gptq_may_store_the_other_versions_zeros(form, word, tmp_path):
    changes = {"qzeros": lambda zeros: np.full(zeros.shape, word, np.uint32).view(np.int32)}
    folder = altered("gptq-symmetric", tmp_path, {"sym": True, "checkpoint_format": form}, changes)
    np.testing.assert_array_equal(stacked_keys(folder), stacked_keys(FOLDER / "gptq-symmetric"))


def regrouped(name, destination, size):
    """A copy and its tensors, with two groups in a row, of which the first has `size` columns."""
    folder = altered(name, destination, {"group_size": size})
    stored = load_file(folder / "model.safetensors")
    stored |= {key: x[:2] for key, x in stored.items() if key.endswith(("scales", "qzeros"))}
    stored |= {key: (np.argsort(np.argsort(x)) // size).astype(np.int32) for key, x in stored.items() if "g_idx" in key}
    return folder, stored


def check_short_last_group(device, act_order, tmp_path):
    """Groups of 96 and 32 columns, as SmolLM2's 576 end in half a group of 128."""
    folder, stored = regrouped("gptq-act-order", tmp_path, 96)
    stored |= {key: np.sort(x) for key, x in stored.items() if "g_idx" in key and not act_order}
    save_file(stored, folder / "model.safetensors")
    words, zeros, scales, owners = (stored[f"{LAYER}.{part}"] for part in ("qweight", "qzeros", "scales", "g_idx"))
    codes, zeros = ((x[..., None] >> np.arange(0, 32, 4) & 15).reshape(len(x), -1) for x in (words.T, zeros))
    expected = (codes - zeros[owners].T - 1) * scales[owners].T.astype(np.float32)
    np.testing.assert_array_equal(stacked_keys(folder, device), expected)


@pytest.mark.parametrize("act_order", [False, True])
def test_a_rows_last_group_may_be_short(act_order, tmp_path):
    check_short_last_group("cpu", act_order, tmp_path)


def test_a_last_group_of_few_columns_is_refused(tmp_path):
    folder, stored = regrouped("gptq-act-order", tmp_path, 120)
    save_file(stored, folder / "model.safetensors")
    with pytest.raises(wn.UnsupportedError, match="a last group of 8 columns"):
        wn.load(folder, "cpu")


def test_packed_weights_that_config_json_does_not_describe_are_named(tmp_path):
    folder = tiny.altered("../quantized/awq", tmp_path / "tiny", drop=["quantization_config"])
    with pytest.raises(wn.UnsupportedError, match=r"so it is quantised, but .* has no 'quantization_config'"):
        wn.load(folder, "cpu")


def test_one_scale_and_one_zero_may_serve_a_whole_matrix_of_bytes(tmp_path):
    def stacked(shape, folder):
        changes = {"weight_scale": np.full(shape, 1e-3, np.float32), "weight_zero_point": np.full(shape, -3, np.int8)}
        folder = altered("compressed-w8a8", folder, tensors={part: lambda _, x=x: x for part, x in changes.items()})
        return stacked_keys(folder)

    codes = map_file(FOLDER / "compressed-w8a8" / "model.safetensors")[f"{LAYER}.weight"]
    for shape in (1,), (64, 1):
        found = stacked(shape, tmp_path / str(len(shape)))
        np.testing.assert_allclose(found, (codes + 3.0) * 1e-3, rtol=0, atol=2e-8)


def groups(**changes):
    scheme = {"weights": {"num_bits": 4, "strategy": "group", "group_size": 128} | changes.pop("weights", {})}
    return {"config_groups": {"group_0": scheme | changes}}


@pytest.mark.parametrize(
    ("name", "settings", "tensors", "message"),
    [
        ("gptq-act-order", {"bits": 3}, {}, "'quantization_config.bits' is 3"),
        ("gptq-act-order", {"bits": 8}, {}, "does not fit"),
        ("gptq-act-order", {"checkpoint_format": "marlin"}, {}, "is 'marlin'"),
        ("gptq-act-order", {"dynamic": {"mlp": {"bits": 8}}}, {}, "'quantization_config.dynamic'"),
        ("gptq-act-order", {"group_size": 64}, {}, "unlike what config.json says"),
        ("gptq-act-order", {}, {"g_idx": None}, "has no g_idx"),
        ("gptq-act-order", {}, {"g_idx": np.zeros_like}, "32 columns in each group"),
        ("gptq-act-order", {}, {"bias": np.ones_like}, "holds tensor 'layers.0.self_attn.k_proj.bias'"),
        ("awq", {"version": "gemv"}, {}, "is 'gemv'"),
        ("awq", {"quant_method": "gptq"}, {}, "does not fit"),
        ("awq", {"quant_method": "compressed-tensors", "format": "pack-quantized"}, {}, "no layer is packed"),
        ("awq", {}, {"scales": lambda scales: scales[:, 1:]}, "has scales of float16"),
        ("compressed-w4a16", {"format": "nvfp4-pack-quantized"}, {}, "is 'nvfp4-pack-quantized'"),
        ("compressed-w4a16", groups(input_activations={"num_bits": 8}), {}, "input_activations"),
        ("compressed-w4a16", groups(weights={"symmetric": False}), {}, "has no weight_zero_point"),
        ("compressed-w4a16", groups(weights={"actorder": "group"}), {}, "has no weight_g_idx"),
        ("compressed-w8a8", groups(), {}, "num_bits' is 4"),
        ("compressed-w8a8", {}, {"weight": lambda codes: codes.astype(np.float16)}, "has weight of float16"),
        ("compressed-w8a8", {}, {"weight_scale": None}, "k_proj.*int8|int8.*k_proj"),
        ("compressed-w4a16", {"transform_config": {"config_groups": 1}}, {}, "transform_config"),
        ("compressed-w4a16", {}, {"weight_shape": lambda shape: shape * [1, 2**40]}, "do not fill"),
    ],
)
def test_what_would_change_the_result_is_refused(tmp_path, name, settings, tensors, message):
    with pytest.raises(wn.WarpNetError, match=message):
        wn.load(altered(name, tmp_path, settings, tensors), "cpu")


def test_nothing_is_quantised_again_or_saved(tmp_path):
    with pytest.raises(wn.UnsupportedError, match="is in AWQ already"):
        wn.load(FOLDER / "awq", "cpu", quantize="int4")
    model = wn.load(FOLDER / "awq", "cpu")
    assert model.quantize == "AWQ"
    with pytest.raises(wn.UnsupportedError, match="another program's quantised checkpoint"):
        model.save(tmp_path / "saved")


def test_gptq_may_name_the_layers_that_it_left_unpacked(tmp_path):
    folder = altered("gptq-act-order", tmp_path, {"dynamic": {"lm_head": {}, "-:.*visual.*": {}}})
    found, wanted = (wn.load(path, "cpu").forward(IDS).numpy() for path in (folder, FOLDER / "gptq-act-order"))
    np.testing.assert_array_equal(found, wanted)
