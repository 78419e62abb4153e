"""Products with FP8 weights, and the making of such weights."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tests.cuda.fp8 import check_as_chosen
from tests.ops import fp8_cases
from warpnet.core.dtypes import FLOATS
from warpnet.formats import FP8

_WIDTH = st.integers(1, 300) | st.integers(1, 40).map(lambda count: 16 * count)
LINEAR = st.fixed_dictionaries(
    {
        "m": st.integers(1, 12) | st.integers(1, 150),
        "n": _WIDTH,
        "k": _WIDTH.map(lambda width: width + 7 & -8) | _WIDTH,
        "form": st.sampled_from(["row", *fp8_cases.FORMS]),
        "kind": st.sampled_from([None, "layer", "rms"]),
        "ending": st.sampled_from(["plain", "gated", "added", "float32", "residual"]),
        "activation": st.sampled_from([None, "gelu", "silu"]),
        "bias": st.booleans(),
        "seed": st.integers(0, 99),
    }
)


@pytest.mark.parametrize("dtype", FLOATS)
@given(case=LINEAR)
def test_linear(device, dtype, case):
    check_as_chosen(device, dtype, **case)


@pytest.mark.parametrize("dtype", FLOATS)
@given(rows=st.integers(1, 40), columns=_WIDTH, seed=st.integers(0, 99))
def test_quantize(device, dtype, rows, columns, seed):
    fp8_cases.check_quantize(device, dtype, rows, columns, seed)


@given(st.sampled_from(list(fp8_cases.FORMS.values())), st.integers(1, 40), _WIDTH)
def test_decode_gives_every_code_times_its_scale(form, rows, columns):
    random = np.random.default_rng(rows)
    codes = random.integers(256, size=(rows, columns), dtype=np.uint8)
    scales = random.normal(size=(rows, form.groups(columns))).astype(np.float32)
    expected = fp8_cases.CODE_VALUES[codes] * scales.repeat(form.group or columns, axis=1)[:, :columns]
    data = form.encode(codes, scales)
    assert_array_equal(fp8_cases.values(data, codes.shape, form.group), expected)
    assert_array_equal(form.decode(data, columns, "bfloat16")[:rows], expected.astype(np.float32))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_spoils_its_row(bad):
    weight = np.ones((2, 9), np.float32)
    weight[1, 4] = bad
    with np.errstate(invalid="ignore"):
        values = FP8.decode(FP8.fit(weight, None), 9, "float32")
    assert (values[0] == 1).all() and not np.isfinite(values[1]).any()
