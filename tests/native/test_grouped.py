"""The kernels read other programs' formats to exactly the values that `Grouped.decode` defines."""

import numpy as np
import pytest

from tests.ops import formulas
from tests.ops.inputs import Inputs
from warpnet.backends.native.lowering import has_kernel
from warpnet.backends.numpy import CPU
from warpnet.checkpoint.gguf.blocks import BLOCK_TYPES
from warpnet.core import ops
from warpnet.core.dtypes import FLOATS, NUMPY, rounded
from warpnet.core.operands import Quantized
from warpnet.formats.grouped import Fields, Grouped

GGUF = [kind.format for kind in BLOCK_TYPES.values()]
FORMATS = [
    *GGUF,
    Grouped.holding(GGUF),
    Grouped.holding(GGUF[-3:]),
    Grouped("3 bits", -4, 3, 128, 128, ("scale", "offset"), "bfloat16"),
    Grouped("2 bits", -2, 1, 32, 16, ("scale", "offset"), "float32"),
    Grouped("act-order", -8, 7, 32, 32, places=np.random.default_rng(0).permutation(96).astype(np.int32).tobytes()),
]


def random_matrix(make, form, rows, columns):
    def field(name):
        if name.endswith("step"):
            return make.random.integers(-128, 128, (rows, columns // form.group), np.int8)
        return make.random.normal(0, 2**-12, (rows, columns // form.block)).astype(NUMPY[form.floats])

    codes = make.random.integers(form.low, form.high + 1, (rows, columns), np.int8)
    source = Fields(codes, **{name: field(name) for name in form.fields})
    data = form.encode(source)
    values = rounded(form.values(source), make.dtype)
    np.testing.assert_array_equal(form.decode(data, columns, make.dtype)[:rows], values)
    return values, Quantized(CPU.upload(data), (rows, columns), form, make.dtype)


@pytest.mark.parametrize("form", FORMATS, ids=lambda form: form.name)
def test_lookups_and_products(variant, form):
    for dtype in FLOATS:
        for blocks in (3,) if form.places else (1, 11):
            make, columns = Inputs("cpu", dtype), blocks * form.block
            values, matrix = random_matrix(make, form, 38, columns)
            lookup = ops.Embed(((matrix, make.tensor(np.arange(38), "int32")),), dtype="float32")
            assert has_kernel(lookup, lookup.check())
            np.testing.assert_array_equal(lookup.run().numpy(), values)
            for rows in (1, 9):
                x = make.normal(rows, columns, deviation=0.1)
                expected = formulas.linear(x, values.astype(np.float64), None, None, None, False, dtype)
                formulas.assert_matches(ops.Linear(make.tensor(x), matrix).run(), expected, dtype, form.name)


def test_narrow_groups_are_left_to_numpy(variant):
    form = Grouped("narrow", -8, 7, 8, 8)
    make = Inputs("cpu", "float32")
    values, matrix = random_matrix(make, form, 5, 40)
    lookup = ops.Embed(((matrix, make.tensor(np.arange(5), "int32")),), dtype="float32")
    assert not has_kernel(lookup, lookup.check())
    np.testing.assert_array_equal(lookup.run().numpy(), values)


def test_parts_that_end_within_a_band_are_stacked():
    form, random = Grouped.holding(GGUF[:3]), np.random.default_rng(0)
    parts = [
        Fields(random.integers(-8, 8, (rows, 64), np.int8), random.normal(size=(rows, 2)).astype(np.float16))
        for rows in (16, 5, 11, 20, 3)
    ]
    data = np.concatenate([form.encode(piece) for piece in form.whole_bands(parts)])
    assert data.shape == form.data_shape((55, 64))
    np.testing.assert_array_equal(form.decode(data, 64, "float32")[:55], np.concatenate(list(map(form.values, parts))))
