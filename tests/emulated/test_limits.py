"""Models of real widths, in every format and at every size of step, ask no card for more than it has."""

import itertools
import json
from unittest import mock

import numpy as np
import pytest

import warpnet as wn
from tests.emulated import limits
from tests.emulated.device import SPAN, EmulatedDevice
from tests.models import released
from tuning.random_mixtures import MixtureSource
from warpnet.backends.cuda import probe
from warpnet.backends.cuda.backend import CudaBackend
from warpnet.backends.cuda.runtime.buffer import Buffer
from warpnet.checkpoint import Config
from warpnet.models.builder import Builder
from warpnet.models.registry import build_network
from warpnet.tasks.loading import Loaded

pytestmark = pytest.mark.skipif(not limits.BUILT, reason="needs the CUDA kernels, built in this checkout")


def llama(width, inner, heads, kv_heads):
    sizes = {"hidden_size": width, "intermediate_size": inner, "vocab_size": 128256, "num_hidden_layers": 2}
    heads = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return {"model_type": "llama", "max_position_embeddings": 8192, **sizes, **heads}


DECODERS = {
    "135M": llama(576, 1536, 9, 3),
    "8B": llama(4096, 14336, 32, 8),
    "405B": llama(16384, 53248, 128, 8),
    **{
        name: released.settings(name)
        for name in ("Qwen3-30B-A3B", "Qwen3.5-35B-A3B", "gemma-2-2b", "gemma-4-E2B", "gpt-oss-20b")
    },
}
STEPS = ((1, 2000), (2, 3), (8, 9), (13, 2), (30, 70), (100, 2), (300, 2))  # sequences, and the tokens of each


class Hollow(EmulatedDevice):
    """It runs nothing, and its memory is only addresses."""

    def allocate(self, nbytes, *, lasting=False):
        return Buffer(next(self._serials) * SPAN, self)

    def reserve(self, nbytes):
        return mock.Mock(address=next(self._serials) * SPAN)

    def allocate_pinned(self, nbytes):
        return np.zeros(nbytes, np.uint8)

    def commit(self, reserved, nbytes):
        pass

    def copy(self, to, source, nbytes, stream):
        pass

    def run(self, launches, dependent):
        pass


def on(card, monkeypatch):
    gpu = Hollow(card)
    gpu.capacity = 1 << 36
    monkeypatch.setitem(probe._opened, 0, CudaBackend(gpu, card.multiprocessors, hopper=False))
    return probe._opened[0]


def load(backend, config, form, folder, **options):
    (folder / "config.json").write_text(json.dumps({**config, "dtype": "bfloat16"}))
    network = build_network(Builder(Config(dict(config), "test"), MixtureSource(backend, form), "bfloat16"))
    with mock.patch("warpnet.tasks.model.load_network", return_value=Loaded(network)):
        return wn.load(folder, "cuda", **options)


_CASES = itertools.product(DECODERS, ("bfloat16", "int8", "int4", "fp8", "mxfp4"))
_CASES = [(name, form) for name, form in _CASES if (form == "mxfp4") <= (name == "gpt-oss-20b")]


@pytest.mark.parametrize(
    ("name", "form", "card"), [(*c, card) for c, card in zip(_CASES, itertools.cycle(limits.CARDS))]
)
def test_a_decoder_fits(name, form, card, monkeypatch, tmp_path):
    """A card's launches are held to the least shared memory of any, so each need only meet some of the models."""
    backend = on(limits.CARDS[card]._replace(shared_bytes=limits.LEAST.shared_bytes), monkeypatch)
    model = load(backend, DECODERS[name], form, tmp_path, cache_dtype="fp8" if form == "fp8" else None)
    for sequences, tokens in STEPS:
        prompts = [[2 + row % 200] * tokens for row in range(sequences)]
        model.generate_batch(prompts, max_new_tokens=2, temperature=1, top_p=0.9, ignore_eos=True)
    assert len(backend.gpu.graphs) >= len(STEPS)


def test_a_launch_that_is_too_large_fails(monkeypatch):
    on(limits.Card(108, 16 << 10), monkeypatch)
    x = wn.tensor(np.zeros((512, 512)), device="cuda", dtype="float16")
    with pytest.raises(AssertionError, match="gemm"):
        wn.ops.linear(x, x)
