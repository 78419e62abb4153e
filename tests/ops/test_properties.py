"""Every op agrees with its float64 formula, over shapes, dtypes and layouts."""

import inspect

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops import cases, convolution_cases, tensor_cases, test_decoder_properties, test_quantized
from tests.ops.inputs import VIEW_LAYOUTS
from warpnet.core import ops
from warpnet.core.dtypes import FLOATS

# For each op: its check, the strategy of that check, and one small case with every operand present.
CHECKS = {
    "linear": (cases.check_linear, cases.LINEAR, {"m": 17, "n": 24, "k": 40, "bias": True, "residual": True}),
    "matmul": (cases.check_matmul, cases.MATMUL, {"shapes": [(2, 9, 16), (16, 24)]}),
    "activation": (cases.check_activation, cases.ACTIVATION, {"name": "gelu", "shape": (5, 24)}),
    "map": (cases.check_map, cases.MAP, {"shapes": [(5, 24), (24,)]}),
    "softmax": (cases.check_softmax, cases.SOFTMAX, {"rows": 5, "width": 64}),
    "normalize": (
        cases.check_norm,
        cases.NORM,
        {"kind": "layer", "rows": 5, "width": 64, "bias": True, "residual": True},
    ),
    "embed": (cases.check_embed, cases.EMBED, {"tokens": (2, 5), "width": 32}),
    "attention": (
        cases.check_attention,
        cases.ATTENTION,
        {"batch": 2, "queries": 9, "keys": 17, "heads": (4, 2), "size": 32},
    ),
    "packed_attention": (
        cases.check_packed_attention,
        cases.PACKED_ATTENTION,
        {"lengths": [9, 4], "heads": (2, 2), "size": 32, "reach": 3},
    ),
    "rotary": (cases.check_rotary, cases.ROTARY, {"tokens": 5, "heads": (2, 1), "size": 16}),
    "pool": (cases.check_pool, cases.POOL, {"lengths": [3, 5], "width": 32, "modes": ["mean", "max"]}),
    "patches": (
        cases.check_patches,
        cases.PATCHES,
        {"images": 2, "height": 8, "width": 12, "channels": 3, "size": 4, "as_bytes": False},
    ),
    **convolution_cases.CHECKS,
    **tensor_cases.CHECKS,
}


def test_every_op_has_a_check():
    found = {name.lower() for name, value in inspect.getmembers(ops, inspect.isclass) if ops.Op in value.__bases__}
    checked = *CHECKS, *test_decoder_properties.CHECKS, *test_quantized.CHECKS
    assert found and found <= {name.replace("_", "") for names in checked for name in names.split("_and_")}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", CHECKS)
@settings(max_examples=2 * settings.default.max_examples, report_multiple_bugs=False)
@given(data=st.data())
def test_op_matches_its_formula(device, op, dtype, data):
    check, strategy, _ = CHECKS[op]
    check(device, dtype, **data.draw(strategy))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("layout", VIEW_LAYOUTS)
def test_every_op_takes_views(device, layout, dtype):
    for check, _, case in CHECKS.values():
        check(device, dtype, **case, layout=layout)
