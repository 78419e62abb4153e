"""A whole real decoder in 16 bits on a GPU is no further from float32 than PyTorch is. This needs no PyTorch."""

import json

import numpy as np
import pytest

import warpnet as wn
from tests.models import real_decoder
from tests.models.cached import cached_logits, uncached_logits
from tests.models.real_decoder import DTYPES, MODEL, TEXTS, at_step_ends, mean_kl, mean_loss
from warpnet.backends import get_backend
from warpnet.checkpoint import Checkpoint
from warpnet.tasks.loading import load_network

pytestmark = [pytest.mark.gpu, pytest.mark.hub]

PYTORCH = json.loads(real_decoder.FIGURES.read_text())


@pytest.fixture(scope="module")
def reference():
    """The texts' ids, and the CPU's float32 logits, whose loss shows them to be PyTorch's."""
    model = wn.load(MODEL, "cpu", "float32")
    sequences = [model.tokenize(text, special_tokens=False) for text in TEXTS]
    assert list(map(len, sequences)) == PYTORCH["lengths"]
    logits = [model.forward(ids).numpy() for ids in sequences]
    assert mean_loss(logits, sequences) == pytest.approx(PYTORCH["float32_loss"], rel=1e-5)
    return sequences, logits


@pytest.mark.parametrize("dtype", DTYPES)
def test_no_further_from_float32_than_pytorch(reference, dtype):
    sequences, wanted = reference
    network = load_network(Checkpoint.open(MODEL), get_backend("cuda"), dtype).network
    steps = cached_logits(network, sequences, real_decoder.chunk)
    errors = {
        "uncached": mean_kl(wanted, uncached_logits(network, sequences, replayed=True)),
        "cached": mean_kl(at_step_ends(wanted), [np.array(list(own.values())) for own in steps]),
    }
    for path, error in errors.items():
        print(f"{dtype}, {path}: mean KL {error:.2e}, PyTorch {PYTORCH[dtype][path]:.2e}")
    assert all(error <= PYTORCH[dtype][path] for path, error in errors.items())
