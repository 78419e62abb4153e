"""Mixtures of experts from GGUF files and in MXFP4 give their originals' results, or are refused by name."""

import json
import shutil

import gguf
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

import warpnet as wn
from tests.foreign.gguf_files import altered
from tests.models import tiny
from warpnet.checkpoint import Checkpoint
from warpnet.checkpoint.gguf.blocks import QUANTIZED_TYPES
from warpnet.core.operands import Quantized
from warpnet.formats.mxfp4 import MXFP4

pytestmark = pytest.mark.filterwarnings("error::warpnet.WarpNetWarning")

FOLDER = tiny.FOLDER.parent / "mixtures"
PACKED, STACK = FOLDER / "gpt-oss-mxfp4", "model.layers.1.mlp.experts.down_proj"
IDS = [index * 7 % 48 for index in range(40)]
Type = gguf.GGMLQuantizationType


def logits(path, device="cpu", dtype="float32"):
    return wn.load(path, device, dtype).forward(IDS).numpy()


def altered_gguf(name, destination, *changes, **named):
    (destination / "gguf").mkdir()
    (destination / "mixtures").mkdir()
    return altered(f"../mixtures/{name}", destination / "gguf", *changes, **named)


@pytest.mark.parametrize("path", [PACKED, PACKED.with_suffix(".gguf")], ids=["safetensors", "gguf"])
def test_gpt_oss_in_mxfp4_matches_transformers(path, device):
    wanted, model = load_file(FOLDER / "gpt-oss-mxfp4.safetensors")["logits"], wn.load(path, device, "float32")
    assert model.quantize == "MXFP4"
    assert_allclose(model.forward(IDS).numpy(), wanted, atol=1e-4, rtol=0)
    for dtype, step in ("float16", 2**-10), ("bfloat16", 2**-7):  # a near tie may send a token to another expert
        assert np.median(abs(logits(path, device, dtype) - wanted).max(1)) < 16 * step


def test_experts_stay_in_mxfp4():
    mixture = tiny.load(PACKED).blocks[0].mlp
    assert (mixture.up.nbytes, mixture.down.nbytes) == (3 * 128 * 64 * 17 // 32, 3 * 64 * 64 * 17 // 32)


@pytest.mark.parametrize("name", ["mixtral-windowed", "granite-moe", "qwen3-moe"])
def test_a_converted_mixture_has_the_originals_logits(name, device, tmp_path):
    layers = Checkpoint.open(FOLDER / f"{name}.gguf").config.integer("num_hidden_layers")
    original = tiny.altered(
        f"decoders/{name}",
        tmp_path,
        config={"num_hidden_layers": layers},
        tensors=lambda tensors: {key: x for key, x in tensors.items() if f".layers.{layers}." not in key},
    )
    assert_allclose(logits(FOLDER / f"{name}.gguf", device), logits(original, device), atol=1e-4, rtol=0)


def quantized_stacks(kinds, tmp_path):
    """A file whose gate, up and down stacks have these types, and the logits that their values give."""
    stored = {tensor.name: tensor.data for tensor in gguf.GGUFReader(FOLDER / "qwen3-moe.gguf").tensors}
    names = (f"blk.0.ffn_{part}_exps.weight" for part in ("gate", "up", "down"))
    packed = {
        name: (gguf.quantize(stored[name].astype(np.float32), Type[kind]), Type[kind])
        for name, kind in zip(names, kinds, strict=True)
    }
    floats = {name: (gguf.dequantize(*tensor), Type.F32) for name, tensor in packed.items()}
    (tmp_path / "floats").mkdir()
    wanted = logits(altered_gguf("qwen3-moe", tmp_path / "floats", tensors=floats))
    return altered_gguf("qwen3-moe", tmp_path, tensors=packed), wanted


@pytest.mark.parametrize(
    "kinds", [("Q4_0", "Q4_0", "Q8_0"), ("Q5_1", "Q4_1", "MXFP4"), ("MXFP4", "Q8_0", "Q5_0")], ids="-".join
)
def test_stacks_in_any_type_have_their_own_weights(kinds, device, tmp_path):
    path, wanted = quantized_stacks(kinds, tmp_path)
    assert_allclose(logits(path, device), wanted, atol=1e-4, rtol=0)


def test_gates_and_up_projections_may_share_a_stack(tmp_path):
    stored = {tensor.name: tensor.data for tensor in gguf.GGUFReader(FOLDER / "qwen3-moe.gguf").tensors}
    parts = [f"blk.0.ffn_{part}_exps.weight" for part in ("gate", "up")]
    joined = {"blk.0.ffn_gate_up_exps.weight": (np.concatenate([stored[part] for part in parts], 1), Type.F16)}
    path = altered_gguf("qwen3-moe", tmp_path, tensors=dict.fromkeys(parts) | joined)
    assert_array_equal(logits(path), logits(FOLDER / "qwen3-moe.gguf"))


def test_any_mxfp4_blocks_keep_their_values():
    rows = np.random.default_rng(0).integers(0, 253, (21, 3 * 17), np.uint8)
    blocks, wanted = QUANTIZED_TYPES["MXFP4"].read(rows), gguf.dequantize(rows, Type.MXFP4)
    assert_array_equal(MXFP4.values(blocks), wanted)
    assert_array_equal(MXFP4.decode(MXFP4.encode(blocks), 96, "float32")[:21], wanted)


def test_a_reply_of_gpt_oss_goes_on_after_its_reasoning(tmp_path):
    tokens = ["<|end|>", "<|call|>", "<|return|>", *map(str, range(45))]
    metadata = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": [3] * 3 + [1] * 45}
    checkpoint = Checkpoint.open(altered_gguf("gpt-oss-mxfp4", tmp_path, metadata))
    assert checkpoint.read_json("generation_config.json")["eos_token_id"] == [1, 2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(f"{STACK}_scales"), "its scales are missing"),
        (lambda tensors: tensors.update({f"{STACK}_scales": np.zeros((3, 64, 1), np.uint8)}), "which is not MXFP4"),
        (lambda tensors: [tensors.pop(f"{STACK}_{part}") for part in ("blocks", "scales")], "has no tensor"),
        (lambda tensors: tensors.update({STACK: np.zeros((3, 64, 64), np.float16)}), "by itself and in"),
    ],
)
def test_a_damaged_stack_is_named(change, message, tmp_path):
    folder, tensors = shutil.copytree(PACKED, tmp_path / "model"), load_file(PACKED / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(wn.CheckpointError, match=message):
        wn.load(folder, "cpu")


def test_mxfp4_is_not_quantised_again_nor_claimed_falsely(tmp_path):
    with pytest.raises(wn.UnsupportedError, match="in MXFP4 already"):
        wn.load(PACKED, "cpu", quantize="int4")
    settings = json.loads((PACKED / "config.json").read_text())["quantization_config"]
    with pytest.raises(wn.CheckpointError, match="no experts in that format"):
        wn.load(tiny.altered("decoders/llama", tmp_path, config={"quantization_config": settings}), "cpu")


def _gptq(weight):
    """A layer's tensors in groups of 32, and their values."""
    scales = (abs(weight).reshape(len(weight), -1, 32).max(2) / 7).astype(np.float16)
    codes = np.rint(weight / scales.repeat(32, 1)).clip(-8, 7)
    words = ((codes + 8).astype(np.uint32).reshape(len(weight), -1, 8) << np.arange(0, 32, 4, dtype=np.uint32)).sum(
        2, np.uint32
    )
    zeros = np.full((scales.shape[1], len(weight) // 8), 0x77777777, np.int32)
    return {"qweight": words.view(np.int32).T, "scales": scales.T, "qzeros": zeros}, codes * scales.repeat(32, 1)


def _fp8(weight):
    """The same in one block."""
    scale = abs(weight).max(keepdims=True) / 448
    codes = (weight / scale).astype(ml_dtypes.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scale}, codes.astype(np.float32) * scale


@pytest.mark.parametrize(
    ("pack", "settings"),
    [
        (_gptq, {"quant_method": "gptq", "bits": 4, "group_size": 32}),
        (_fp8, {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}),
    ],
    ids=["gptq", "fp8"],
)
def test_experts_that_another_program_quantised_stay_packed(pack, settings, device, tmp_path):
    original, packed, floats = load_file(tiny.FOLDER / "decoders/qwen3-moe/model.safetensors"), {}, {}
    for name, weight in original.items():
        parts, floats[name] = pack(weight.astype(np.float32)) if ".experts." in name else ({"weight": weight}, weight)
        packed |= {name.removesuffix("weight") + part: np.ascontiguousarray(x) for part, x in parts.items()}
    folder = tiny.altered(
        "decoders/qwen3-moe", tmp_path, config={"quantization_config": settings}, tensors=lambda _: packed
    )
    plain = tiny.altered("decoders/qwen3-moe", tmp_path / "plain", tensors=lambda _: floats)
    assert isinstance(tiny.load(folder, device).blocks[0].mlp.down, Quantized)
    assert_allclose(logits(folder, device), logits(plain), atol=1e-4, rtol=0)
    assert_allclose(logits(folder, device, "bfloat16"), logits(plain), atol=16 * 2**-7, rtol=0)
