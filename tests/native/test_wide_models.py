"""What only wide matrices get on the CPU: 16 bits kept in a float32 model, huge pages, and rounded inputs."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import warpnet as wn
from benchmarks import quantization_quality as quality
from tests.models import tiny
from warpnet.core.dtypes import NUMPY
from warpnet.models.huge_pages import HugePages

WIDTH, IDS = 320, list(range(3, 43))


def write_llama(folder, stored, values):
    """A decoder of one wide block, whose weights are those of the dtype `values`."""
    shapes = {f"layers.0.self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"}
    shapes |= {f"layers.0.mlp.{name}_proj": (WIDTH, WIDTH) for name in ("gate", "up", "down")}
    shapes |= dict.fromkeys(("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"), (WIDTH,))
    random, folder = np.random.default_rng(0), folder / stored
    tensors = {
        f"model.{name}.weight": random.normal(len(shape) == 1, 0.05, shape).astype(NUMPY[values]).astype(NUMPY[stored])
        for name, shape in (shapes | {"embed_tokens": (300, WIDTH)}).items()
    }
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 5, "num_hidden_layers": 1}
    config = {"model_type": "llama", "vocab_size": 300, "tie_word_embeddings": True, **sizes}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("stored", ["bfloat16", "float16"])
def test_a_float32_model_keeps_its_checkpoints_16_bits_and_gives_the_same_bits(variant, tmp_path, stored):
    narrow, wide = (wn.load(write_llama(tmp_path, dtype, stored), "cpu") for dtype in (stored, "float32"))
    assert (narrow.dtype, narrow.quantize) == ("float32", None)
    sizes = [model._generator._network.weight_bytes for model in (narrow, wide)]
    assert sizes[1] - sizes[0] == 2 * WIDTH * (7 * WIDTH + 300)
    for ids in IDS[:1], IDS[:18], IDS + IDS[:8]:
        np.testing.assert_array_equal(narrow.forward(ids).numpy(), wide.forward(ids).numpy())
    with wn.use_kernels("numpy"):
        np.testing.assert_allclose(narrow.forward(IDS).numpy(), wide.forward(IDS).numpy(), atol=1e-4)


def test_a_quantised_model_stays_near_numpys_exact_products(variant, tmp_path):
    model = wn.load(write_llama(tmp_path, "float32", "float32"), "cpu", quantize="int8")
    for ids, limit in (IDS[:3], 3e-4), (IDS, 0.03):
        with wn.use_kernels("numpy"):
            expected = model.forward(ids).numpy()
        assert 0 < np.linalg.norm(model.forward(ids).numpy() - expected) < limit * np.linalg.norm(expected)


def test_small_arrays_share_a_slab_and_are_copied_once():
    pages, arrays = HugePages(), [np.arange(size, dtype=np.float32) for size in (5, 1000)]
    copies = list(map(pages.holding, arrays))
    for array, copy in zip(arrays, copies, strict=True):
        np.testing.assert_array_equal(copy, array)
        assert copy.base is copies[0].base is not None and copy.ctypes.data % 64 == 0
        assert pages.holding(copy) is copy


@pytest.mark.parametrize("name", ["bert", "modernbert"])
def test_an_encoder_in_int8_stays_near_its_original(name):
    exact, rough = (wn.load(tiny.FOLDER / name, "cpu", quantize=form) for form in (None, "int8"))
    expected = exact.forward(IDS[:20]).numpy()
    assert rough.quantize == "int8"
    assert 0 < np.linalg.norm(rough.forward(IDS[:20]).numpy() - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.hub
def test_a_real_encoder_in_int8_is_faithful():
    texts = [sentence for text in quality.held_out() for sentence in (*text.split(". ")[:4], text[:500])]
    name = "sentence-transformers/all-MiniLM-L6-v2"
    exact, rough = (wn.load(name, "cpu", quantize=form).embed(texts) for form in (None, "int8"))
    assert (exact * rough).sum(1).min() >= 0.995
