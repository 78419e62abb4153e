"""FP8 checkpoints hold exactly their own weights, or are refused by name."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import warpnet as wn
from tests.models import tiny
from warpnet.checkpoint import foreign_fp8
from warpnet.checkpoint.mapped import map_file
from warpnet.formats.fp8 import FP8, Fp8

pytestmark = pytest.mark.filterwarnings("error::warpnet.WarpNetWarning")

FOLDER = tiny.FOLDER.parent / "fp8"
# The format of each checkpoint's stacked Q, K and V.
FORMATS = {
    "block": Fp8(128, square=True),
    "block-e8m0": Fp8(16),
    "compressed-tensor": FP8,
    "compressed-channel": FP8,
    "compressed-block": Fp8(128),
}
IDS = [index * 7 % 48 for index in range(24)]
LAYER = "model.layers.0.self_attn.k_proj"


def check_logits(name, device, dtype="float32", folder=None):
    """In 16 bits a GPU may narrow activations, which costs 0.03 of each product."""
    expected = load_file(FOLDER / "expected.safetensors")[name]
    found = wn.load(folder or FOLDER / name, device, dtype).forward(IDS).numpy()
    limit = 2e-6 if dtype == "float32" else 0.08
    assert np.linalg.norm(found - expected) < limit * np.linalg.norm(expected)


def altered(name, destination, settings=None, tensors=None):
    """`tensors` maps the parts of `LAYER` to a function of the old tensor, or to None."""
    folder = shutil.copytree(FOLDER / name, destination / name)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= settings or {}
    (folder / "config.json").write_text(json.dumps(config))
    stored = map_file(FOLDER / name / "model.safetensors", fp8=True)
    for part, change in (tensors or {}).items():
        old = stored.pop(f"{LAYER}.{part}", None)
        stored |= {f"{LAYER}.{part}": np.ascontiguousarray(change(old))} if change else {}
    save_file(stored, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("name", FORMATS)
def test_logits_are_those_of_the_checkpoints_own_weights(name, device, monkeypatch):
    monkeypatch.setattr(foreign_fp8, "_PIECE", 3000)  # so that a matrix is read in several pieces
    check_logits(name, device)
    check_logits(name, device, "float16")
    assert tiny.load(FOLDER / name).blocks[0].attention.qkv.weight.format == FORMATS[name]


def test_a_layer_that_was_left_out_may_be_stacked_with_others(tmp_path):
    scales = map_file(FOLDER / "compressed-channel/model.safetensors", fp8=True)[f"{LAYER}.weight_scale"]
    changes = {"weight": lambda codes: codes.astype(np.float32) * scales.astype(np.float32), "weight_scale": None}
    check_logits("compressed-channel", "cpu", folder=altered("compressed-channel", tmp_path, tensors=changes))


def test_the_method_fp8_may_have_one_scale_for_each_tensor(tmp_path):
    settings = {"quant_method": "fp8", "activation_scheme": "static"}
    check_logits("compressed-tensor", "cpu", folder=altered("compressed-tensor", tmp_path, settings))


def groups(**changes):
    scheme = {"weights": {"type": "float", "strategy": "channel"} | changes.pop("weights", {})}
    return {"config_groups": {"group_0": scheme | changes}}


@pytest.mark.parametrize(
    ("name", "settings", "tensors", "message"),
    [
        ("block", {"fmt": "e5m2"}, {}, "'quantization_config.fmt' is 'e5m2'"),
        ("block", {"weight_block_size": [128]}, {}, "two positive integers"),
        ("block", {"weight_block_size": [64, 128]}, {}, "unlike what config.json says"),
        ("block", {}, {"weight_scale_inv": None}, "has no weight_scale_inv"),
        ("block", {}, {"weight_scale_inv": np.transpose}, "unlike what config.json says"),
        ("block", {}, {"weight_scale_inv": lambda scales: scales * np.inf}, "not finite"),
        ("block", {}, {"weight_scale_inv": lambda scales: scales.view(np.uint8)}, "has scales of uint8"),
        ("block", {}, {"weight": lambda codes: np.full_like(codes, np.nan)}, "holds NaN"),
        ("block", {}, {"weight": lambda codes: codes.astype(ml_dtypes.float8_e5m2)}, "has dtype F8_E5M2"),
        ("block", {}, {"weight": np.ravel}, "but no layer's matrix"),
        ("block", {}, {"weight": lambda codes: codes.astype(np.float32)}, "k_proj.weight_scale_inv'"),
        ("compressed-channel", {"kv_cache_scheme": {"num_bits": 8}}, {}, "kv_cache_scheme"),
        ("compressed-channel", groups(weights={"type": "int"}), {}, "weights.type' is 'int'"),
        ("compressed-channel", groups(weights={"num_bits": 4}), {}, "floats of 8 bits"),
        ("compressed-channel", groups(input_activations={"type": "int"}), {}, "input_activations.type"),
        ("compressed-channel", {}, {"weight_zero_point": lambda _: np.ones(1)}, "weight_zero_point"),
    ],
)
def test_what_would_change_the_result_is_refused(tmp_path, name, settings, tensors, message):
    with pytest.raises(wn.WarpNetError, match=message):
        wn.load(altered(name, tmp_path, settings, tensors), "cpu")


def test_a_config_that_names_fp8_needs_such_weights(tmp_path):
    folder = tiny.altered("decoders/llama", tmp_path, config={"quantization_config": {"quant_method": "fp8"}})
    with pytest.raises(wn.CheckpointError, match="is in FP8, but no layer's weight is"):
        wn.load(folder, "cpu")


def test_nothing_is_quantised_again():
    with pytest.raises(wn.UnsupportedError, match="is in FP8 already"):
        wn.load(FOLDER / "block", "cpu", quantize="int4")
    assert wn.load(FOLDER / "block", "cpu").quantize == "FP8"
