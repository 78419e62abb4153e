"""The sizes and values at which kernels are known to break."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import warpnet as wn
from tests.ops import cases, formulas
from tests.ops.formulas import Expected, assert_matches
from tests.ops.inputs import Inputs
from warpnet.core import ops
from warpnet.core.dtypes import FLOATS, NUMPY
from warpnet.core.operands import ACTIVATIONS, POOLING_MODES, Heads, Norm, Sequences


@pytest.fixture(params=FLOATS)
def dtype(request):
    return request.param


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(1, 50257, 32), (65, 33, 312), (63, 312, 3584), (300, 1152, 384), (129, 384, 1536), (700, 520, 72)],
)
def test_linear_at_real_widths(device, dtype, m, n, k):
    cases.check_linear(device, dtype, m, n, k)
    cases.check_linear(device, dtype, m, n, k, bias=True, activation="silu", residual=True, layout="offset")


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
@pytest.mark.parametrize("gated", [False, True])
def test_every_linear_epilogue(device, dtype, activation, gated):
    cases.check_linear(device, dtype, 130, 136, 72, True, activation, True, gated)


@pytest.mark.parametrize("width", [33, 312, 3584, 4096, 4104, 8191, 8192, 8200, 16384, 50257])
def test_row_ops_at_real_widths(device, dtype, width):
    cases.check_softmax(device, dtype, 3, width, masked=True)
    for kind in ("layer", "rms", "l2"):
        cases.check_norm(device, dtype, kind, 3, width, bias=True, residual=True)


@pytest.mark.parametrize("size", [26, 32, 64, 80, 96, 128])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_at_real_head_sizes(device, dtype, size, causal):
    cases.check_packed_attention(device, dtype, [1, 63, 0, 64, 65], (14, 2), size, padding=63, spare=3, causal=causal)


@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"window": 65}, {"window": 4, "causal": True}, {"scale": -1.0}], ids=str
)
def test_attention_over_many_key_tiles(device, dtype, options):
    """With a window, the later queries' first key tiles are wholly hidden."""
    cases.check_attention(device, dtype, 1, 530, 530, (2, 1), 64, deviation=4.0, **options)
    cases.check_attention(device, dtype, 2, 1, 530, (2, 1), 64, **options)
    cases.check_packed_attention(device, dtype, [300, 7, 270], (2, 2), 32, padding=5, reach=128, **options)


def test_a_query_that_sees_no_key_gives_zeros(device, dtype):
    make = Inputs(device, dtype)
    q, k, v = (make.tensor(make.normal(1, length, 2, 32)) for length in (200, 3, 3))
    result = wn.ops.attention(q, k, v, causal=True).numpy()
    assert not result[0, :197].any()
    np.testing.assert_array_equal(result[0, 197], v.numpy()[0, 0])


@pytest.mark.parametrize("score", [-3000.0, 3000.0])
def test_attention_with_scores_far_from_zero(device, dtype, score):
    make = Inputs(device, dtype)
    ones, v = np.ones((1, 70, 1, 32)), make.normal(1, 70, 1, 32)
    result = wn.ops.attention(*map(make.tensor, (ones, ones, v)), scale=score / 32)
    assert_matches(result, formulas.attention(0 * ones, ones, v, dtype)._replace(slack=formulas.STEP[dtype] * 4), dtype)


def test_nan_in_one_sequence_stays_there(device, dtype):
    make = Inputs(device, dtype)
    x = make.normal(3, 9, 2, 32)
    x[1] = np.nan
    result = wn.ops.attention(*[make.tensor(x)] * 3)
    for index in (0, 2):
        assert_matches(result.rows(index, index + 1), formulas.attention(*[x[index : index + 1]] * 3, dtype), dtype)
    assert np.isnan(result.numpy()[1].astype(np.float32)).all()


def test_more_sequences_than_a_grid_has_rows(device, dtype):
    cases.check_attention(device, dtype, 70_000, 2, 2, (1, 1), 8)
    cases.check_matmul(device, dtype, [(70_000, 2, 3), (70_000, 3, 2)])
    cases.check_linear(device, dtype, 70_000, 8, 8)
    cases.check_softmax(device, dtype, 70_000, 3)
    cases.check_norm(device, dtype, "layer", 70_000, 8)
    cases.check_embed(device, dtype, 70_000, 8)


def test_more_packed_sequences_than_a_grid_has_rows(device):
    make = Inputs(device, "float16")
    x = make.normal(70_000, 24)
    sequences, _ = make.packed([1] * len(x))
    attended = ops.Attention((make.tensor(x),), Heads(1, 1, 8), sequences).run()
    assert_matches(attended, Expected(x[:, 16:]), "float16", "attention")
    assert_matches(ops.Pool(make.tensor(x), sequences, ("last",)).run(), Expected(x), "float32", "pool")


@pytest.mark.gpu
def test_offsets_past_32_bits():
    make, rows = Inputs("cuda", "float16"), 14_200
    x, weight = make.normal(rows, 16), make.normal(151_936, 16, deviation=0.25)
    logits = wn.ops.linear(make.tensor(x), make.tensor(weight))
    assert logits.size > 2**31
    last = logits.rows(rows - 1, rows)
    assert_matches(last, formulas.matmul(x[-1:], weight.T), "float16", "linear")
    values = last.numpy().astype(np.float64)
    for name, function, expected in [
        ("softmax", wn.ops.softmax, formulas.softmax(values)),
        ("rms_norm", lambda x: wn.ops.rms_norm(x, None), formulas.norm(values, "rms", 1e-6)),
        ("relu", wn.ops.relu, Expected(values.clip(0))),
        ("add", lambda x: x + last, Expected(2 * values)),
    ]:
        assert_matches(function(logits).rows(rows - 1, rows), expected, "float16", name)
    ids = wn.tensor([rows - 1], device="cuda")
    assert_matches(wn.ops.embedding(ids, logits), Expected(values), "float16", "embedding")
    assert_array_equal(logits[:, 1:][-1].numpy(), values[0, 1:])
    assert_array_equal(logits.T[:, -1].numpy(), values[0])


@pytest.mark.parametrize("width", [384, 1000, 8192])
def test_norms_of_large_values(device, dtype, width):
    """A variance taken as mean(x²) - mean(x)² fails the first, and a square in float16 the others."""
    cases.check_norm(device, dtype, "layer", 5, width, mean=1000.0)
    for kind in ("layer", "rms", "l2"):
        cases.check_norm(device, dtype, kind, 5, width, deviation=300.0, residual=True)


def test_sums_are_not_kept_in_16_bits(device, dtype):
    cases.check_pool(device, dtype, [4096, 3], 40, POOLING_MODES, mean=300.0)
    ones = wn.tensor(np.ones((3, 4096)), dtype, device)
    assert (wn.ops.linear(ones, ones).numpy() == 4096).all()


def test_pooling_sequences_of_equal_length(device, dtype):
    make = Inputs(device, dtype)
    x = make.normal(3, 17, 33)
    result = ops.Pool(make.tensor(x.reshape(-1, 33)), Sequences(3), ("first", "mean")).run()
    assert_matches(result, Expected(np.concatenate([x[:, 0], x.mean(1)], 1), formulas.NOISE), "float32")


def test_a_zero_vector_stays_zero(device, dtype):
    zeros = wn.tensor(np.zeros((2, 33)), dtype, device)
    for kind in ("layer", "rms", "l2"):
        assert not ops.Normalize(zeros, Norm(kind, 1e-12)).run().numpy().any(), kind


def test_the_two_gelus_differ(device, dtype):
    x, one = wn.tensor([[-2.75]], dtype, device), wn.tensor([[1.0]], dtype, device)
    for name, value in [("gelu", -0.00819435), ("gelu_tanh", -0.00772305)]:
        assert_matches(getattr(wn.ops, name)(x), Expected([[value]], 1e-6), dtype, name)
        assert_matches(wn.ops.linear(x, one, activation=name), Expected([[value]], 1e-6), dtype, f"fused {name}")


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_over_the_whole_range(device, dtype, name):
    largest = 6e4 if dtype == "float16" else 1e38
    sizes = np.concatenate([np.linspace(0, 12, 40_000), np.geomspace(1e-7, largest, 2000)])
    x = np.concatenate([sizes, -sizes]).astype(NUMPY[dtype]).astype(np.float64)
    function = getattr(wn.ops, name)
    assert_matches(function(wn.tensor(x, dtype, device)), formulas.activate(Expected(x), name), dtype, name)
    assert np.isnan(float(function(wn.tensor(np.nan, dtype, device)).numpy())), "a NaN must not be hidden"


def test_ops_leave_their_inputs_and_earlier_results_alone(device, dtype):
    make = Inputs(device, dtype)
    x = make.tensor(make.normal(32, 32))
    heads = x.reshape(1, 32, 1, 32)
    kept = [x, wn.ops.gelu(x), wn.ops.softmax(x), wn.ops.linear(x, x, residual=x), wn.ops.attention(*[heads] * 3)]
    before = [tensor.numpy() for tensor in kept]
    for y in kept[:4]:
        wn.ops.rms_norm(wn.ops.layer_norm(y, None, residual=y), None)
        wn.ops.linear(y, y, activation="silu", residual=y)
        wn.ops.softmax(y), wn.ops.relu(y), wn.ops.rms_norm(y, None), wn.ops.layer_norm(y, None), y * y, y @ y
    for tensor, values in zip(kept, before, strict=True):
        np.testing.assert_array_equal(tensor.numpy(), values)


def test_ops_from_many_threads(device):
    def work(seed):
        cases.check_linear(device, "float16", 60 + seed, 72, 64, bias=True, activation="gelu", seed=seed)
        cases.check_attention(device, "float16", 2, 30 + seed, 40, (2, 2), 32, seed=seed)
        cases.check_norm(device, "float16", "layer", 9, 384, seed=seed)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(32)))


def test_a_failure_says_where_it_lies():
    got = np.ones((4, 8))
    got[1:3, 6:] = 2
    with pytest.raises(AssertionError, match=r"4 of 32 .* at \(1, 6\).* rows 1:3; wrong columns 6:8"):
        assert_matches(wn.tensor(got), Expected(np.ones((4, 8))), "float32")
