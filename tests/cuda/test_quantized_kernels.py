"""The kernels of quantised matrices: each one forced in turn, and all together in graphs."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import warpnet as wn
from tests.cuda import quantized
from tests.cuda.random_decoder import Decoder
from warpnet.core.operands import Heads
from warpnet.core.sampling import Sampling

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("check", "kernel", "dtype"), [(check, *pair) for check, pairs in quantized.CHECKS for pair in pairs]
)
def test_kernel(check, kernel, dtype):
    check(kernel, dtype)


@pytest.mark.parametrize("kernels", ["auto", "portable"])
@pytest.mark.parametrize("lengths", [[62], [100, 3, 63], [2] * 20], ids=len)
@pytest.mark.parametrize("bits", [4, 8])
def test_steps_match_the_cpu(bits, lengths, kernels):
    with wn.use_kernels(kernels):
        quantized.check_steps(bits, lengths)


@pytest.fixture(scope="module", params=[4, 8])
def decoder(request):
    return Decoder("cuda", "bfloat16", 1024, Heads(8, 2, 128), bits=request.param)


@pytest.mark.parametrize("lengths", [[70], [3] * 13, [9] * 20], ids=len)
def test_steps_repeat_their_bits(decoder, lengths):
    """Each step depends on all before it, so one early read anywhere would change the last logits."""
    sampling = Sampling(2.0, seed=5)
    with wn.use_kernels(dependent_launch=False):
        tokens, logits = decoder.generate(lengths, 50, sampling)
    assert np.isfinite(logits).all() and len(np.unique(tokens)) > 20
    for _ in range(3):
        decoder.generate([length + 1 for length in lengths], 2)  # leaves other values in the cache and the arena
        again = decoder.generate(lengths, 50, sampling)
        assert_array_equal(again[0], tokens)
        assert_array_equal(again[1], logits)
