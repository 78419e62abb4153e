"""A decoder's plans fit the card, and its steps run in order with two in flight."""

import gc
from array import array

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import warpnet as wn
from tests.cuda import forcing
from tests.cuda.random_decoder import Decoder
from warpnet.backends.cuda.interface.common import HALF_SHARED_BYTES
from warpnet.backends.cuda.ops.decode_attention import Decode, choose_decode
from warpnet.backends.cuda.ops.linear.project import Projection, choose_project, layout
from warpnet.backends.cuda.runtime import staging
from warpnet.core.operands import Heads
from warpnet.core.ops import Linear
from warpnet.core.sampling import Sampling
from warpnet.engine.step import Entry


@settings(max_examples=300)
@given(
    problem=st.tuples(st.integers(1, 16), st.integers(1, 200_000), st.integers(1, 900).map(lambda n: 32 * n)).map(
        lambda sizes: Projection(*sizes)
    ),
    gated=st.booleans(),
    hopper=st.booleans(),
)
def test_only_a_large_projection_leaves_no_room_for_the_next_kernel(problem, gated, hopper):
    problem = problem._replace(gated=gated, normed=False)
    if plan := choose_project(problem, forcing.H100._replace(hopper=hopper)):
        large = 2 * problem.k * -(-problem.n // 132) << gated > 400 * 1024
        assert layout(problem, plan).bytes <= (HALF_SHARED_BYTES << large if hopper else 99 * 1024)
        assert 0 < plan.blocks <= problem.n and 0 < plan.tile_columns << gated <= 32 and plan.chunk % 32 == 0
    else:
        assert problem.m * problem.k > 25_000 or problem.m > 2 or not hopper


def test_only_long_histories_of_small_batches_are_split():
    splits = [
        choose_decode(Decode(*size, Heads(32, 8, 64)), forcing.H100).splits for size in ((1, 8), (1, 128), (64, 512))
    ]
    assert splits == [1, 16, 1]


@pytest.mark.parametrize("lengths", [[62], [600, 3, 63]])
def test_steps_match_the_cpu(either_backend, lengths):
    sampling = Sampling(0.9, 40, 0.9, 0.01, 1.2, seed=5)
    tokens, logits = Decoder("cpu", "float32").generate(lengths, 4, sampling)
    found = Decoder("cuda", "float32").generate(lengths, 4, sampling)
    assert_array_equal(found[0], tokens)
    assert_allclose(found[1], logits, atol=1e-4)


@pytest.mark.parametrize(("length", "extra"), [(62, []), (600, ["clear"])])
def test_a_decoding_step_is_five_launches_a_layer_and_no_copy(backend, length, extra):
    """The emulator also fails any launch that reads, before it waits, what one still running writes."""
    decoder, sampling = Decoder("cuda", "float16"), Sampling(1e4)
    tokens, _ = decoder.generate([length], 3, sampling)
    assert_array_equal(tokens, Decoder("cpu", "float16").generate([length], 3, sampling)[0])
    launches = backend.gpu.graphs[2]
    rest = ["decode", "project", "project", "project"]
    expected = ["copy", "feed", "embed", "project", *extra, *rest, "project", *rest, "project", "sample", "sample"]
    assert [kernel.split("_")[0] for kernel, _ in launches] == expected
    assert all(params["early"] and params.get("constants", True) for _, params in launches[2:] if "early" in params)
    assert launches[-1][1]["out"] < 1 << 48  # pinned memory


def test_taking_a_result_does_not_wait_for_the_next_step(backend):
    decoder = Decoder("cuda", "float16")
    first, second = (decoder.start([Entry(length, [array("i", [0])], ids=ids)]) for ids, length in (([7], 1), ((), 2)))
    (stream,) = (stream for stream in backend.gpu.streams.values() if stream is not backend.gpu.current)
    token = first.results()[0][0]
    assert stream.work
    second.results()
    assert decoder.program.cache.tokens.numpy()[0, :2].tolist() == [7, token]


def test_a_weight_that_the_graph_computes_is_not_fetched_early(backend):
    def function(x, weight):
        return Linear(Linear(x, weight * 2).run(), weight * 0.5, dtype="float32").run()

    arrays = np.arange(64).reshape(2, 32), np.eye(32)
    result = wn.graph(function)(*(wn.tensor(array, "float16", "cuda") for array in arrays))
    assert_array_equal(result.numpy(), arrays[0])


def test_a_reservation_grows_survives_a_refusal_and_is_freed(backend):
    backend.gpu.capacity = 1 << 20
    reserved = backend.reserve((1 << 20,), "int32")
    assert backend.free_bytes() == 1 << 20
    reserved.commit(4000)
    with pytest.raises(wn.OutOfMemoryError, match="4,190,304 more bytes are needed, and 1,044,576 are free"):
        reserved.commit(1 << 30)
    reserved.commit(8000)
    reserved.commit(10)
    assert backend.gpu.used == 8000 and reserved.tensor.rows(0, 2000).numpy().size == 2000
    del reserved
    gc.collect()
    assert backend.gpu.used == 0


@pytest.mark.parametrize("size", [499, 500, 501, 1234])
def test_an_upload_in_pieces_arrives_whole(backend, monkeypatch, size):
    monkeypatch.setattr(staging, "_PIECE_BYTES", 1000)
    values = np.arange(size, dtype=np.int32)
    assert_array_equal(backend.upload(values).numpy(), values)
