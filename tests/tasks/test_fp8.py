"""Whole models with `quantize="fp8"`. tests/emulated/test_fp8.py runs the checks on its stand-in for a GPU too."""

import numpy as np
import pytest

import warpnet as wn
from benchmarks import quantization_quality as quality
from tests.models import tiny
from warpnet.backends import get_backend
from warpnet.backends.native import library
from warpnet.backends.numpy import rows
from warpnet.checkpoint import Checkpoint
from warpnet.formats.fp8 import Fp8, narrow
from warpnet.tasks.loading import load_network

LLAMA, IDS = tiny.FOLDER / "decoders/llama", list(range(2, 42))
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def check_decoder(name, device):
    """Against the same weights on the CPU, where activations are not narrowed. Each narrowing costs up to 0.04."""
    model = wn.load(tiny.FOLDER / name, device, "float16", "fp8")
    expected = wn.load(tiny.FOLDER / name, "cpu", quantize="fp8").forward(IDS).numpy()
    assert error(model.forward(IDS).numpy(), expected) < 0.15


def check_encoder(name, device):
    network = load_network(Checkpoint.open(tiny.FOLDER / name), get_backend(device), "float16", "fp8").network
    block, stored = network.blocks[0], tiny.expected(name)
    assert {layer.weight.format.name for layer in (block.attention.qkv, block.mlp.up, block.mlp.down)} == {"fp8"}
    for replayed in (False, True):
        assert error(tiny.run(network, stored, device, replayed=replayed)[0][stored["rows"]], stored["hidden"]) < 0.15


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["auto", "portable"])
@pytest.mark.parametrize(
    ("check", "name"), [*((check_decoder, name) for name in tiny.DECODERS), *((check_encoder, n) for n in tiny.NAMES)]
)
def test_every_family_on_a_gpu(check, name, kernels):
    with wn.use_kernels(kernels):
        check(name, "cuda")


@pytest.mark.parametrize("name", tiny.DECODERS)
def test_a_decoder_stays_near_its_original_and_saves(name, device, tmp_path):
    model = wn.load(tiny.FOLDER / name, device, "float32", "fp8")
    found = model.forward(IDS).numpy()
    assert 0 < error(found, wn.load(tiny.FOLDER / name, "cpu").forward(IDS).numpy()) < 0.2
    model.save(tmp_path / "saved")
    again = wn.load(tmp_path / "saved", device, "float32")
    assert again.quantize == "fp8"
    np.testing.assert_array_equal(again.forward(IDS).numpy(), found)


@pytest.mark.parametrize("sequences", [1, 20])
def test_generation_follows_forward(sequences, device):
    model = wn.load(LLAMA, device, "bfloat16", "fp8")
    reply = model.generate_batch([IDS] * sequences, max_new_tokens=8, temperature=0, ignore_eos=True)[-1]
    logits = model.forward(IDS + reply.token_ids).numpy()[len(IDS) - 1 : -1]
    assert (logits.max(1) - logits[range(8), reply.token_ids] <= 0.3 * logits.std()).all()


def test_an_encoder_needs_a_gpu():
    with pytest.raises(wn.UnsupportedError, match="takes quantize='fp8' only on a GPU"):
        wn.load(tiny.FOLDER / "bert", "cpu", quantize="fp8")


@pytest.fixture
def narrowing_on_the_cpu(monkeypatch):
    """Makes NumPy round activations to FP8 as Hopper's GEMM does, and take encoders."""
    multiply = rows.multiply

    def narrowing(x, data, matrix):
        return multiply(Fp8(128).values(*narrow(x, 128)) if matrix.format.name == "fp8" else x, data, matrix)

    monkeypatch.setattr(library, "variants", tuple)
    monkeypatch.setattr(rows, "multiply", narrowing)
    monkeypatch.setattr("warpnet.quantize.encoders._is_gpu", lambda backend: True)


@pytest.mark.hub
def test_a_real_decoder_is_faithful(device, narrowing_on_the_cpu):
    texts = quality.held_out()[: 2 if device == "cpu" else None]
    models = wn.load(quality.MODEL, device, "float32"), wn.load(quality.MODEL, device, quantize="fp8")
    divergence, agreement = quality.divergence(*(quality.log_probabilities(model, texts) for model in models))
    print(f"KL {divergence:.4f}, same top token {agreement:.1%}")
    assert divergence <= 0.03


@pytest.mark.hub
def test_a_real_encoder_is_faithful(device, narrowing_on_the_cpu):
    texts = [sentence for text in quality.held_out() for sentence in (*text.split(". ")[:4], text[:500])]
    exact, found = wn.load(MINILM, device, "float32").embed(texts), wn.load(MINILM, device, quantize="fp8").embed(texts)
    cosines = (exact * found).sum(1)
    print(f"cosine: mean {cosines.mean():.4f}, least {cosines.min():.4f}")
    assert cosines.min() >= 0.995
