"""A mixture of experts agrees with its float64 formula, in every format of weights."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings

import warpnet as wn
from tests.ops import expert_cases as cases
from tests.ops.inputs import Inputs
from warpnet.core.dtypes import FLOATS
from warpnet.core.ops import Linear


@pytest.mark.parametrize("dtype", FLOATS)
@settings(report_multiple_bugs=False)
@given(case=cases.EXPERTS)
def test_experts_match_the_formula(device, dtype, case):
    cases.check_experts(device, dtype, **case)


@pytest.mark.parametrize("rows", [1, 40])
def test_the_most_experts(device, rows):
    cases.check_experts(device, "bfloat16", rows=rows, count=512, active=16, sizes=(64, 64), options={"all", "gate"})


@pytest.mark.parametrize("seed", range(4))
def test_operands_at_any_alignment(device, seed):
    options = {"bias", "scales", "gate", "residual"}
    cases.check_experts(
        device, "float16", seed, "offset", rows=1 + seed, count=3, active=2, sizes=(64, 64), options=options
    )


@pytest.mark.parametrize("rows", [1, 5])
def test_of_equal_logits_the_first_are_chosen(device, rows):
    inputs = Inputs(device, "float16")
    op = cases.make_experts(inputs, rows, 40, 2, (64, 64))[0]
    router = replace(op.router, weight=inputs.tensor(np.zeros((40, 64))))
    first_two = replace(
        op, router=replace(router, weight=router.weight.rows(0, 2)), up=op.up.rows(0, 256), down=op.down.rows(0, 128)
    )
    np.testing.assert_allclose(replace(op, router=router).run().numpy(), first_two.run().numpy(), atol=1e-3)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("rows", [1, 5])
def test_a_logit_that_is_not_finite_gives_nan(device, rows, bad):
    inputs = Inputs(device, "bfloat16")
    op = cases.make_experts(inputs, rows, 6, 2, (64, 64))[0]
    op = replace(op, router=replace(op.router, bias=inputs.tensor([0, 0, 0, bad, 0, 0])))
    assert np.isnan(op.run().numpy()).all()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(16, 64), (37, 96)])
def test_an_mxfp4_matrix_has_exactly_its_values(device, dtype, shape):
    inputs = Inputs(device, dtype)
    matrix, values = cases.stack(inputs, "mxfp4", *shape)
    np.testing.assert_array_equal(Linear(inputs.tensor(np.eye(shape[1])), matrix).run().numpy().T.astype(float), values)


def test_bad_arguments_are_refused():
    op = cases.make_experts(Inputs("cpu", "float32"), 2, 3, 2, (8, 4))[0]
    for change, message in (
        ({"router": replace(op.router, active=4)}, "cannot choose 4 of 3"),
        ({"up": op.up.rows(0, 8)}, r"up must have shape \(24, 8\)"),
        ({"router": replace(op.router, gates_shared=True)}, "must have shape"),
        ({"activation": "swish"}, "unknown activation"),
    ):
        with pytest.raises(wn.InputError, match=message):
            replace(op, **change).run()
