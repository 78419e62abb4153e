"""GGUF files give their originals' results and hold exactly their own weights, or are refused by name."""

import json
import pickle
import shutil
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from hypothesis import given, settings
from hypothesis import strategies as st

import warpnet as wn
from tests.foreign.gguf_files import FOLDER, altered, dequantized, embedding_gemma_folder, nomic_folder
from tests.models import tiny
from warpnet.checkpoint.gguf.blocks import BLOCK_TYPES, TYPE_NAMES
from warpnet.formats.grouped import Grouped

pytestmark = pytest.mark.filterwarnings("error::warpnet.WarpNetWarning")

CONVERTED = sorted(path.stem for path in FOLDER.glob("*.gguf") if (tiny.FOLDER / "decoders" / path.stem).exists())
IDS = [index * 7 % 48 for index in range(100)]


def logits(path, ids=IDS, device="cpu", **options):
    return wn.load(path, device, "float32", **options).forward(ids).numpy()


@pytest.mark.parametrize("name", CONVERTED)
def test_a_converted_model_has_the_originals_logits(name, device, tmp_path):
    """A file cannot say which layers have a sliding window, so the original's is turned off."""
    drop = () if name.startswith(("granite-4", "qwen3.5")) else ("use_sliding_window", "layer_types", "sliding_window")
    original = tiny.altered(f"decoders/{name}", tmp_path, drop=() if "gemma" in name else drop)
    if name.startswith(("gemma2", "gemma3")):  # nor the scale of Gemma's scores, or which of 3's layers have the window
        config = json.loads((original / "config.json").read_text())
        text = config.get("text_config", config)
        text |= {"query_pre_attn_scalar": text["head_dim"]} | ({} if text is config else {"layer_types": None})
        (original / "config.json").write_text(json.dumps(config))
    for ids in IDS[:20], IDS:  # on both sides of LongRoPE's switch
        found = logits(FOLDER / f"{name}.gguf", ids, device)
        np.testing.assert_allclose(found, logits(original, ids, device), atol=1e-4, rtol=0)


def test_llamas_biases_window_and_linear_scaling(tmp_path):
    """The biases of Q and K are interleaved as their rows are."""
    rows = {"q": 32, "k": 16, "v": 16, "o": 32}
    biases = {part: np.random.default_rng(0).normal(size=count).astype(np.float32) for part, count in rows.items()}
    stored = biases | {part: biases[part].reshape(-1, 2, 8).swapaxes(1, 2).flatten() for part in "qk"}
    names = {part: "output" if part == "o" else part for part in rows}
    tensors = {f"blk.{i}.attn_{names[part]}.bias": (stored[part], Type.F32) for i in (0, 1) for part in rows}
    scaling = {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 2.0}
    path = altered("llama-3", tmp_path, scaling, tensors | {"rope_freqs.weight": None})

    rope = {"rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 1000}}
    original = tiny.altered("decoders/llama-3", tmp_path, config=rope | {"attention_bias": True})
    weights = {f"model.layers.{i}.self_attn.{part}_proj.bias": biases[part] for i in (0, 1) for part in rows}
    wn.save_safetensors(wn.load_safetensors(original) | weights, original / "model.safetensors")
    np.testing.assert_array_equal(logits(path), logits(original))

    path = altered("llama-3", tmp_path, {"llama.attention.sliding_window": 9})
    mistral = tiny.altered("decoders/llama-3", tmp_path / "m", config={"model_type": "mistral", "sliding_window": 9})
    np.testing.assert_allclose(logits(path), logits(mistral), atol=1e-4, rtol=0)


def test_an_older_qwen3_5_file_with_a_layer_that_drafts(tmp_path):
    name, tensors = "qwen3.5-multimodal", {"blk.3.nextn.enorm.weight": (np.ones(32, np.float32), Type.F32)}
    older = {
        "attention.recurrent_layers": None,
        "full_attention_interval": 2,
        "block_count": 4,
        "nextn_predict_layers": 1,
    }
    path = altered(name, tmp_path, {f"qwen35.{key}": value for key, value in older.items()}, tensors)
    np.testing.assert_array_equal(logits(path), logits(FOLDER / f"{name}.gguf"))


def test_nomic_bert_embeds_as_its_original_does(device, tmp_path):
    texts = ["The CATS sat, é zzz.", "a [SEP] cat"]
    original, model = (
        wn.load(path, device, "float32") for path in (nomic_folder(tmp_path), FOLDER / "nomic-bert.gguf")
    )
    np.testing.assert_allclose(model.embed(texts), wanted := original.embed(texts), atol=1e-5)
    stored = {tensor.name: tensor.data for tensor in gguf.GGUFReader(FOLDER / "nomic-bert.gguf").tensors}
    packed = {name: (gguf.quantize(data, Type.Q8_0), Type.Q8_0) for name, data in stored.items() if data.ndim == 2}
    model = wn.load(path := altered("nomic-bert", tmp_path, tensors=packed), device, "float32")
    assert model.quantize == "Q8_0" and 0 < np.abs(model.embed(texts) - wanted).max() < 0.02
    with pytest.raises(wn.UnsupportedError, match="is in Q8_0 already"):
        wn.load(path, device, quantize="int8")


def test_embedding_gemma_embeds_as_its_original_does(device, tmp_path):
    paths = embedding_gemma_folder(tmp_path), FOLDER / "embedding-gemma.gguf"
    np.testing.assert_allclose(*(wn.load(path, device, "float32").embed(IDS) for path in paths), atol=1e-5)
    with pytest.warns(wn.WarpNetWarning, match="lacks EmbeddingGemma's Dense modules"):
        wn.load(
            altered("embedding-gemma", tmp_path, tensors=dict.fromkeys(("dense_2.weight", "dense_3.weight"))), device
        )


def test_a_decoder_pools_as_its_file_says(tmp_path):
    hidden = tiny.run(tiny.load("decoders/qwen3"), {"ids": np.array(IDS), "lengths": [len(IDS)]})[0]
    for kind, vector in (1, hidden.mean(0)), (3, hidden[-1]):
        model = wn.load(altered("qwen3", tmp_path, {"qwen3.pooling_type": kind}), "cpu")
        np.testing.assert_allclose(model.embed(IDS), vector / np.linalg.norm(vector), atol=1e-5)
    with pytest.raises(wn.UnsupportedError, match="pooling_type"):
        wn.load(altered("qwen3", tmp_path, {"qwen3.pooling_type": 4}), "cpu")


def test_type_numbers_are_the_packages():
    assert all(TYPE_NAMES[kind.value] == kind.name for kind in Type if kind.value in TYPE_NAMES)


@settings(max_examples=80)
@given(st.lists(st.sampled_from(list(BLOCK_TYPES)), min_size=1, max_size=3), st.integers(1, 3), st.integers(0, 99))
def test_any_blocks_keep_their_values_alone_or_stacked(names, blocks, seed):
    kinds, columns = [BLOCK_TYPES[name] for name in names], 256 * blocks
    form = Grouped.holding([kind.format for kind in kinds])
    for name, kind in zip(names, kinds, strict=True):
        size = columns // kind.format.block * kind.size
        rows = np.random.default_rng(seed).integers(0, 256, (16, size), np.uint8)
        with np.errstate(invalid="ignore"):  # some scales are not finite
            expected, data = gguf.dequantize(rows, Type[name]), form.encode(kind.read(rows))
            np.testing.assert_array_equal(form.decode(data, columns, "float32"), expected)
        assert data.shape == form.data_shape((16, columns))
        assert len(set(names)) > 1 or data.nbytes <= 1.03 * rows.nbytes


def test_a_mixture_of_all_types_runs_packed_with_its_own_weights(tmp_path):
    path, floats = FOLDER / "mixed.gguf", dequantized("mixed", tmp_path)
    model = wn.load(path, "cpu")
    assert set(model.quantize.split("+")) == set(BLOCK_TYPES)
    np.testing.assert_allclose(logits(path), logits(floats), atol=1e-4, rtol=0)
    assert model.generate(IDS, max_new_tokens=8) == wn.load(floats, "cpu").generate(IDS, max_new_tokens=8)
    saving = tiny.load(floats).weight_bytes - tiny.load(path).weight_bytes
    assert saving > 0.9 * (floats.stat().st_size - path.stat().st_size)
    with pytest.raises(wn.UnsupportedError, match="already; leave quantize out"):
        wn.load(path, "cpu", quantize="int4")
    with pytest.raises(wn.UnsupportedError, match="from a GGUF"):
        model.save(tmp_path / "saved")
    with pytest.raises(wn.OutOfMemoryError, match="quantised, but max_memory"):
        wn.load(path, "cpu", max_memory=100_000)


def test_gpt2s_transposed_matrices_and_floats_among_quantised_ones(tmp_path):
    (tmp_path / "floats").mkdir()
    for name, chosen in ("gpt2", ("ffn", "qkv", "embd")), ("qwen3", ("attn_q.", "ffn_down")):
        matrices = [it for it in gguf.GGUFReader(FOLDER / f"{name}.gguf").tensors if it.data.ndim == 2]
        packed = {
            it.name: (gguf.quantize(gguf.dequantize(it.data, it.tensor_type), Type.Q8_0), Type.Q8_0)
            for it in matrices
            if any(word in it.name for word in chosen)
        }
        floats = {key: (gguf.dequantize(*tensor), Type.F32) for key, tensor in packed.items()}
        expected = logits(altered(name, tmp_path / "floats", tensors=floats))
        np.testing.assert_allclose(logits(altered(name, tmp_path, tensors=packed)), expected, atol=1e-4, rtol=0)


def test_floats_can_be_quantised_as_the_originals_are():
    found = logits(FOLDER / "qwen3.gguf", quantize="int8")
    np.testing.assert_array_equal(found, logits(tiny.FOLDER / "decoders" / "qwen3", quantize="int8"))


def test_any_part_any_name_and_a_pickle_open_the_same_model(tmp_path):
    expected = logits(FOLDER / "llama-3.gguf")
    blob = shutil.copy(FOLDER / "llama-3.gguf", tmp_path / "sha256-00")
    for path in *FOLDER.glob("split-*"), blob:
        model = pickle.loads(pickle.dumps(wn.load(path, "cpu")))
        assert model.name == str(path)
        np.testing.assert_array_equal(model.forward(IDS).numpy(), expected)


def test_misplaced_parts_are_refused(tmp_path):
    first, second = sorted(FOLDER.glob("split-*"))
    with pytest.raises(wn.MissingFileError, match=r"00002-of-00002\.gguf is missing"):
        wn.load(shutil.copy(first, tmp_path), "cpu")
    with pytest.raises(wn.CheckpointError, match="is not part 2"):
        wn.load(shutil.copy(first, tmp_path / second.name), "cpu")
    with pytest.raises(wn.CheckpointError, match="in 2 parts, but its name implies 1"):
        wn.load(shutil.copy(first, tmp_path / "renamed.gguf"), "cpu")
    with pytest.raises(wn.MissingFileError, match=r"has GGUF files: renamed\.gguf"):
        wn.load(tmp_path, "cpu")
    with pytest.raises(wn.MissingFileError, match="does not exist"):
        wn.load("absent.gguf", "cpu")


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "'general.architecture' is 'mamba'"),
        ({"general.type": "adapter"}, {}, "'general.type' is 'adapter'"),
        ({"prism.hadamard.version": 1}, {}, "'prism.hadamard.version' is 1"),
        ({"llama.expert_shared_count": 8}, {}, "'llama.expert_shared_count' is 8"),
        ({"llama.rope.dimension_count": 8}, {}, "rotates whole heads"),
        ({"llama.rope.scaling.factor": 2.0}, {}, "a factor for each frequency"),
        ({"llama.embedding_length": None}, {}, "'llama.embedding_length' is missing"),
        ({"llama.block_count": 1}, {}, "holds tensor 'layers.1"),
        ({"llama.feed_forward_length": 25}, {}, "but its metadata implies"),
        ({"tokenizer.ggml.eos_token_id": 48}, {}, "an integer from 0 to 47"),
        ({}, {"blk.1.ffn_up.weight": None}, "has no tensor 'layers.1.mlp.up_proj.weight'"),
        ({}, {"output.weight": (np.zeros((48, 18), np.uint8), Type.IQ4_NL)}, "'output.weight' has type IQ4_NL"),
    ],
)
def test_what_would_change_the_result_is_refused(tmp_path, metadata, tensors, message):
    with pytest.raises(wn.WarpNetError, match=message):
        wn.load(altered("llama-3", tmp_path, metadata, tensors), "cpu")


@pytest.mark.parametrize(
    "tensors", [{"blk.0.ffn_down.weight": None}, {"blk.0.extra.weight": (np.ones(8, np.float32), Type.F32)}]
)
def test_a_missing_or_spare_tensor_is_refused_before_any_is_repacked(tensors, tmp_path, monkeypatch):
    monkeypatch.setattr("warpnet.quantize.foreign._repacked", lambda *_: pytest.fail("a matrix was repacked"))
    with pytest.raises(wn.CheckpointError, match=r"tensor 'layers\.0"):
        wn.load(altered("mixed", tmp_path, tensors=tensors), "cpu")


def test_a_false_number_of_heads_costs_no_memory(tmp_path):
    with pytest.raises(wn.CheckpointError, match="but its metadata implies"):
        wn.load(altered("ministral3-windowed", tmp_path, {"mistral3.attention.head_count": 2**30}), "cpu")


def test_an_adapter_is_refused():
    adapter = tiny.FOLDER.parent / "adapters/all-linear"
    with pytest.raises(wn.UnsupportedError, match="takes no adapter"):
        wn.load(FOLDER / "llama-3.gguf", "cpu", adapter=adapter)


def test_an_unknown_setting_is_reported(tmp_path):
    with pytest.warns(wn.WarpNetWarning, match="logit_scale"):
        wn.load(altered("llama-3", tmp_path, {"llama.logit_scale": 2.0}), "cpu")


def test_a_file_cut_anywhere_is_refused(tmp_path):
    whole, path = (FOLDER / "llama-3.gguf").read_bytes(), tmp_path / "cut.gguf"
    for size in *range(0, 2500, 23), len(whole) // 2, len(whole) - 1:
        path.write_bytes(whole[:size])
        with pytest.raises(wn.CheckpointError, match=r"is cut short|is empty"):
            wn.load(path, "cpu")


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (struct.pack("<IQQ", 3, 2**60, 0), "tensors, over the limit"),
        (struct.pack("<IQQQ", 3, 0, 1, 2**60), "cut short"),
        (struct.pack("<IQQQ1sIIQ", 3, 0, 1, 1, b"k", 9, 8, 2**40), "items in its arrays, over the limit"),
        (struct.pack("<IQQQ1sIQQIQ", 3, 1, 0, 1, b"t", 2, 2**62, 2**62, 0, 0), "cut short"),
        (struct.pack("<IQQ", 1, 0, 0), "version 1 of GGUF"),
        (struct.pack(">IQQ", 3, 0, 0), "big-endian"),
    ],
    ids=range(6),
)
def test_a_false_size_costs_no_memory(tmp_path, header, message):
    (tmp_path / "false.gguf").write_bytes(b"GGUF" + header)
    tracemalloc.start()
    try:
        with pytest.raises(wn.WarpNetError, match=message):
            wn.load(tmp_path / "false.gguf", "cpu")
        assert tracemalloc.get_traced_memory()[1] < 5 << 20
    finally:
        tracemalloc.stop()
