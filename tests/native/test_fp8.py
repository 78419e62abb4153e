"""FP8 weights, and an FP8 cache, on each instruction set."""

import numpy as np
import pytest

import warpnet as wn
from tests.ops import fp8_cases
from tests.ops.inputs import Inputs
from warpnet.backends.numpy import CPU
from warpnet.core import ops
from warpnet.core.dtypes import FLOATS
from warpnet.core.operands import Heads, Scores, Sequences
from warpnet.core.paging import BlockTable, PagedKV


@pytest.mark.parametrize("form", fp8_cases.FORMS)
def test_products_and_lookups(variant, form):
    for dtype in FLOATS:
        for rows, outputs in (1, 32), (3, 21), (9, 21):
            fp8_cases.check_linear("cpu", dtype, rows, outputs, 300, form, "rms", "gated", "silu")
    make = Inputs("cpu", "float32")
    values, matrix = fp8_cases.random_matrix(make, 19, 300, fp8_cases.FORMS[form])
    found = ops.Embed(((matrix, make.tensor(np.arange(19), "int32")),), dtype="float32").run().numpy()
    np.testing.assert_array_equal(found, values.astype(np.float32))


def test_a_cache_holds_the_nearest_code_of_every_value(variant):
    sizes = fp8_cases.CODE_VALUES[:127]
    between = ((sizes[1:] + sizes[:-1]) / 2).astype(np.float32)
    sizes = np.concatenate([sizes, between, np.nextafter(between, 0), np.nextafter(between, 999), [464, 1e9, np.inf]])
    for values in sizes, -sizes, np.array([np.nan, 1]):
        size = len(values)
        pool = CPU.upload(np.zeros((1, 1, 2, 64, size), "u1"))
        table = BlockTable(Sequences(1), *(wn.tensor([number], "int32", "cpu") for number in (1, 0, 0)))
        qkv = wn.tensor(np.concatenate([np.zeros(2 * size), values])[None], "float32", "cpu")
        found = ops.Attention(
            (qkv,), Heads(1, 1, size), Sequences(1), Scores(causal=True), cache=PagedKV(pool, 0, table)
        ).run()
        expected = np.where(np.isnan(values), np.nan, fp8_cases.CODE_VALUES[fp8_cases.nearest_codes(values)])
        np.testing.assert_array_equal(found.numpy()[0], expected)
