"""A decoder's kernels: each one forced in turn, and all together in graphs that must repeat their bits."""

import gc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import warpnet as wn
from tests.cuda.decoding import CHECKS
from tests.cuda.random_decoder import Decoder
from warpnet.backends import get_backend
from warpnet.backends.cuda.launch import address
from warpnet.core.operands import Heads
from warpnet.core.sampling import Sampling

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("check", "kernel", "dtype"), [(check, *pair) for check, pairs in CHECKS for pair in pairs])
def test_kernel(check, kernel, dtype):
    check(kernel, dtype)


@pytest.mark.parametrize("lengths", [[60], [700], [5, 600, 64], [3] * 13, [9] * 20], ids=lambda lengths: sum(lengths))
@pytest.mark.parametrize(("width", "heads"), [(192, Heads(6, 2, 32)), (1024, Heads(8, 2, 128))])
def test_steps_repeat_their_bits(lengths, width, heads):
    """Each step depends on all before it, so one early read anywhere would change the last logits."""
    decoder, sampling = Decoder("cuda", "bfloat16", width, heads), Sampling(0.9, 40, 0.9, 0.01, 1.2, seed=5)
    with wn.use_kernels(dependent_launch=False):
        tokens, logits = decoder.generate(lengths, 50, sampling)
    assert np.isfinite(logits).all() and len(np.unique(tokens)) > 20
    for dependent_launch in (True, True, True, False):
        decoder.generate([length + 1 for length in lengths], 2)  # leaves other values in the cache and the arena
        with wn.use_kernels(dependent_launch=dependent_launch):
            again = decoder.generate(lengths, 50, sampling)
        assert_array_equal(again[0], tokens)
        assert_array_equal(again[1], logits)


@pytest.mark.parametrize("kernels", ["auto", "portable"])
@pytest.mark.parametrize("lengths", [[62], [600, 3, 63]])
def test_steps_match_the_cpu(kernels, lengths):
    """At this temperature the noise picks the tokens, so both follow the same ones."""
    sampling = Sampling(1e4, seed=3)
    tokens, logits = Decoder("cpu", "float16").generate(lengths, 4, sampling)
    with wn.use_kernels(kernels):
        found = Decoder("cuda", "float16").generate(lengths, 4, sampling)
    assert_array_equal(found[0], tokens)
    # Logits have unit deviation, and about twenty roundings of 2^-11 lie before them.
    assert np.abs(found[1] - logits).max() < 20 * 2.0**-11


def test_a_reservation_takes_memory_only_as_it_is_committed():
    backend, piece = get_backend("cuda"), 256 << 20
    values = np.arange(1000, dtype=np.int32)
    source, before = backend.upload(values), backend.free_bytes()
    reserved = backend.reserve((2 * before // 4,), "int32")
    assert before - backend.free_bytes() < piece / 2
    reserved.commit(1)
    with backend.gpu.active():
        backend.gpu.copy(address(reserved.tensor), address(source), 4, backend.gpu.current_stream())
    reserved.commit(piece)
    with pytest.raises(wn.OutOfMemoryError, match="are free"):
        reserved.commit(reserved.tensor.nbytes)
    reserved.commit(2 * piece)
    assert 1.5 * piece < before - backend.free_bytes() < 2.5 * piece
    last = reserved.tensor.rows(piece // 2 - 1000, piece // 2)
    with backend.gpu.active():
        backend.gpu.copy(address(last), address(source), values.nbytes, backend.gpu.current_stream())
    assert_array_equal((last + 1).numpy(), values + 1)
    assert reserved.tensor.rows(0, 1).numpy() == 0
    reserved.release()
    assert before - backend.free_bytes() < piece / 2
    reserved.commit(piece)
    del reserved, last
    gc.collect()
    assert before - backend.free_bytes() < piece / 2


def test_a_large_upload_arrives_whole():
    values = np.arange(21_000_003, dtype=np.int32)
    assert_array_equal(get_backend("cuda").upload(values, lasting=True).numpy(), values)
