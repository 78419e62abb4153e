"""Rows and columns that are taken from a quantised matrix keep their values exactly, in every format."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import warpnet as wn
from tests.ops.foreign_cases import KINDS, SOURCES, _fields, foreign_matrix
from tests.ops.inputs import Inputs
from warpnet.formats import INT4, INT8, cutting
from warpnet.formats.fp8 import Fp8
from warpnet.formats.halves import Halves
from warpnet.formats.mxfp4 import MXFP4, Blocks

ROWS, COLUMNS = 56, 768
OWN = {"int4": INT4, "int8": INT8, "fp8": Fp8(), "fp8-32": Fp8(32), "fp8-128": Fp8(128), "halves": Halves("bfloat16")}
NAMES = [*OWN, "mxfp4", *(f"gpu {name}" for name in SOURCES), *(f"cpu {name}" for name in KINDS)]


def matrix(name):
    """A format and random data."""
    random, (side, _, source) = np.random.default_rng(0), name.partition(" ")
    if name in OWN:
        return OWN[name], OWN[name].fit(random.standard_normal((ROWS, COLUMNS), np.float32), np.ones(COLUMNS, "f4"))
    if name == "mxfp4":
        pairs, scales = (
            random.integers(256, size=(ROWS, COLUMNS // 2)),
            random.integers(120, 130, (ROWS, COLUMNS // 32)),
        )
        return MXFP4, MXFP4.encode(Blocks(pairs.astype(np.uint8), scales.astype(np.uint8)))
    _, tiled = foreign_matrix(Inputs("cpu", "float32", 0), ROWS, COLUMNS, source)
    if side == "gpu":
        return tiled.format, tiled.data.numpy()
    form = tiled.format.source
    return form, form.encode(_fields(random, form, ROWS, COLUMNS)[0])


def values(form, data, rows, columns):
    assert data.shape == form.data_shape((rows, columns)) and data.flags.c_contiguous
    return form.decode(data, columns, "float32")[:rows]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("rows", [[*range(32, 48), *[-1] * 16, *range(16)], [*range(5, 26), -1, 55, 0]], ids=len)
def test_rows(name, rows):
    (form, data), rows = matrix(name), np.array(rows)
    if len(rows) % 16 and name.startswith("gpu") and (form.step_bytes or form.bits in (5, 6)):
        with pytest.raises(wn.UnsupportedError, match="only at every 16 rows"):
            cutting.take_rows(form, data, COLUMNS, rows)
        return
    expected = values(form, data, ROWS, COLUMNS)[rows] * (rows >= 0)[:, None]
    assert_array_equal(values(*cutting.take_rows(form, data, COLUMNS, rows), len(rows), COLUMNS), expected)


@pytest.mark.parametrize("name", NAMES)
def test_columns(name):
    form, data = matrix(name)
    unit, order = cutting.column_unit(form, COLUMNS), cutting.stored_order(form)
    places = np.r_[COLUMNS - unit : COLUMNS, :unit, [-1] * unit]
    found = values(*cutting.take_columns(form, data, COLUMNS, places), ROWS, len(places))
    expected = values(form, data, ROWS, COLUMNS)[:, places if order is None else order[places]]
    assert_array_equal(found[:, :-unit], expected[:, :-unit])
    assert np.isfinite(found).all() and unit <= 256


def test_blocks_of_fp8_stay_square_only_if_they_stay_whole():
    form = Fp8(128, square=True)
    data = np.zeros(form.data_shape((256, 128)), np.uint8)
    assert [cutting.take_rows(form, data, 128, np.arange(128) + first)[0].square for first in (128, 64)] == [1, 0]
