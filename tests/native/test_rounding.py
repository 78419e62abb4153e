"""Products in integers, of a matrix that has `input_bits`, miss the exact ones by no more than the rounding allows."""

from dataclasses import replace

import numpy as np
import pytest

import warpnet as wn
from tests.native import test_grouped
from tests.ops import expert_cases, quantized_cases
from tests.ops.inputs import Inputs
from warpnet.backends.native import library
from warpnet.backends.numpy import CPU
from warpnet.core import ops
from warpnet.core.operands import Quantized
from warpnet.formats import FORMATS as OWN_FORMATS

FORMATS = [4, 8, "mxfp4", *test_grouped.FORMATS]
ROWS = (1, 3, 4, 8, 9, 17, 40, 53)


def rounding_matrix(make, form, rows, columns=None):
    if isinstance(form, int):
        values, matrix = quantized_cases.random_matrix(make, rows, columns or 459, form)
    elif form == "mxfp4":
        matrix, values = expert_cases.stack(make, form, rows, columns or 416)
    else:
        columns = columns or max(416 // form.block, 2) * form.block
        values, matrix = test_grouped.random_matrix(make, form, rows, 96 if form.places else columns)
    return values.astype(np.float64), replace(matrix, input_bits=8)


def name_of(form):
    return getattr(form, "name", str(form))


def bits_of(form):
    return getattr(form, "bits", form)


def keeps_16_bits(variant, form, rows):
    return rows <= 3 and (variant != "avx2" or bits_of(form) in (8, "mxfp4"))


def product(make, x, matrix, **options):
    return ops.Linear(make.tensor(x), matrix, **options).run().numpy()


def slack(x, weight, limit):
    """Each element moves by half a step at most, and its step is set by the largest of its 64 columns."""
    tiles = np.split(abs(x), range(64, x.shape[1], 64), axis=1)
    peaks = np.concatenate([tile.max(1, keepdims=True) + 0 * tile for tile in tiles], axis=1)
    return 0.51 / limit * peaks @ abs(weight).T


@pytest.fixture
def make():
    return Inputs("cpu", "float32")


@pytest.mark.parametrize("form", [form for form in FORMATS if not getattr(form, "places", b"")], ids=name_of)
def test_inputs_that_8_bits_hold_are_multiplied_to_16(variant, make, form):
    weight, matrix = rounding_matrix(make, form, 38)
    for rows in ROWS:
        # Blocks are rounded exactly. For AVX2 no sum of theirs may come near 16 bits, so they have few large numbers.
        peak = 126 if variant == "avx2" and bits_of(form) == 8 and rows > 3 else 127
        others = 20 if variant == "avx2" else 127
        x = make.random.integers(-others, others + 1, (rows, weight.shape[1])).astype(np.float64)
        x[:, ::16] = make.random.choice([-peak, peak], x[:, ::16].shape)
        for neighbour in (1, 4, 5) if peak == 126 else ():
            x[:, neighbour::16] = 0
        x *= (2.0 ** make.random.integers(-9, -6, (rows, 8))).repeat(64, axis=1)[:, : x.shape[1]]
        assert (abs(product(make, x, matrix) - x @ weight.T) <= slack(x, weight, 32_000)).all(), rows


@pytest.mark.parametrize("form", FORMATS, ids=name_of)
def test_a_few_rows_keep_16_bits_and_more_keep_8(variant, make, form):
    weight, matrix = rounding_matrix(make, form, 32)
    for rows in ROWS:
        x = make.normal(rows, weight.shape[1])
        if getattr(form, "places", b""):
            x[:, ::32] = 5  # the blocks are of the stored columns
        limit = 32_000 if keeps_16_bits(variant, form, rows) else 127
        assert (abs(product(make, x, matrix) - x @ weight.T) <= slack(x, weight, limit)).all()
        assert (abs(product(make, x, replace(matrix, input_bits=16)) - x @ weight.T) <= slack(x, weight, 32_000)).all()


@pytest.mark.parametrize("form", FORMATS, ids=name_of)
def test_inputs_of_one_sign_and_size_overflow_no_sum(variant, make, form):
    """They round alike, so the products miss only by a common factor, which a sum that wrapped around would not."""
    weight, matrix = rounding_matrix(make, form, 32, 512)
    x = np.array([1.0, -1.0, 3e4, -1e-3, 0.7, -0.9, 5, 6, 7])[:, None].repeat(weight.shape[1], axis=1)
    error = abs(product(make, x, matrix) - x @ weight.T)
    assert (error <= abs(x) @ abs(weight).T * 1e-5 + abs(x @ weight.T) / 60).all()


@pytest.mark.parametrize("bits", [4, 8])
def test_the_largest_codes_overflow_no_sum_whichever_columns_meet(variant, make, bits):
    """There is a row for each subset of every eight columns, in each sign."""
    form, shape = OWN_FORMATS[f"int{bits}"], (16, 1088)
    codes = np.full(shape, 2 ** (bits - 1) - 1, np.int8)
    data = CPU.upload(form.encode(codes, np.ones((16, 1), np.float32)))
    subsets = np.tile(np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1), shape[1] // 8)
    x = np.concatenate([subsets * 1.0, subsets * -1.0])
    found = product(make, x, Quantized(data, shape, form, "float32", input_bits=8))
    np.testing.assert_allclose(found, x @ codes.T, rtol=1 / 60)


def test_a_long_row_keeps_its_small_blocks_beside_large_ones(variant, make):
    """Only one block at a time has weights. Its step is its own, or at worst that of a 512th of the row's largest."""
    form, shape = OWN_FORMATS["int8"], (35, 35 * 32)
    codes = make.random.integers(-128, 128, shape).astype(np.int8) * np.eye(35, dtype=np.int8).repeat(32, axis=1)
    data = CPU.upload(form.encode(codes, np.ones((35, 1), np.float32)))
    x = make.normal(13, shape[1]) * (10 ** make.random.uniform(-4, 0, (13, 35))).repeat(32, axis=1)
    found = product(make, x, Quantized(data, shape, form, "float32", input_bits=8))
    floor = np.broadcast_to(abs(x).max(1, keepdims=True) / 512, x.shape)
    weight = codes.astype(np.float64)
    assert (abs(found - x @ weight.T) <= slack(x, weight, 127) + slack(floor, weight, 127)).all()


@pytest.mark.skipif("amx" not in library.variants(), reason="this processor has no AMX")
@pytest.mark.parametrize("form", FORMATS, ids=name_of)
def test_amx_rounds_as_vnni_does(make, form):
    """So they differ by the order of their float sums alone. With the most rows, each thread rounds its own."""
    for columns in (None, 256, 1280):
        weight, matrix = rounding_matrix(make, form, 37, columns)
        for rows in (9, 16, 17, 49, 400, 2501):
            x, found = make.normal(rows, weight.shape[1]), []
            for kernels in ("amx", "avx512_vnni"):
                with wn.use_kernels(kernels):
                    found.append(product(make, x, matrix))
            assert (abs(found[0] - found[1]) <= 1e-5 * abs(x) @ abs(weight).T).all()


@pytest.mark.parametrize("outputs", [32, 24, 112])
@pytest.mark.parametrize("form", FORMATS[:4], ids=name_of)
def test_a_gate_meets_its_own_up_projection(variant, make, form, outputs):
    weight, matrix = rounding_matrix(make, form, 2 * outputs)
    for rows in (2, 20):
        x = make.normal(rows, weight.shape[1])
        gate, up = np.split(x @ weight.T, 2, axis=1)
        error = product(make, x, matrix, gated=True) - gate * up
        assert np.linalg.norm(error) < 0.02 * np.linalg.norm(gate * up)


@pytest.mark.parametrize("form", FORMATS[:4], ids=name_of)
@pytest.mark.parametrize("rows", [1, 9, 70])
def test_each_expert_takes_the_method_that_suits_its_rows(variant, make, form, rows):
    exact = expert_cases.make_experts(make, rows, 5, 2, (64, 32))[0]
    stacks = {}
    for name in ("up", "down"):
        stacks[name] = rounding_matrix(make, form, *getattr(exact, name).shape)[1]
    expected = replace(exact, **{name: replace(stack, input_bits=None) for name, stack in stacks.items()}).run().numpy()
    error = replace(exact, **stacks).run().numpy() - expected
    assert 0 < np.linalg.norm(error) < (1e-3 if keeps_16_bits(variant, form, rows) else 0.03) * np.linalg.norm(expected)


@pytest.mark.parametrize("rows", [3, 20])
@pytest.mark.parametrize("form", FORMATS[:4], ids=name_of)
def test_zeros_stay_zeros_and_what_is_not_finite_spoils_its_row_alone(variant, make, form, rows):
    weight, matrix = rounding_matrix(make, form, 20)
    for bad in (np.nan, np.inf):
        x = make.normal(rows, weight.shape[1])
        x[0], x[1, 70] = 0, bad
        found = product(make, x, matrix)
        assert not found[0].any() and not np.isfinite(found[1]).any() and np.isfinite(found[2:]).all()
