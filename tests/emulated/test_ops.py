"""Every op becomes launches that compute it, and the checks that a GPU will run reach the kernels that they name."""

from collections import defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.cuda import decoding, delta, quantized
from tests.ops import test_decoder_properties, test_delta, test_properties, test_quantized
from warpnet.backends.cuda import probe
from warpnet.core import dtypes

OP_CHECKS = test_properties.CHECKS | test_decoder_properties.CHECKS | test_delta.CHECKS
OP_CHECKS |= {f"quantized_{op}": check for op, check in test_quantized.CHECKS.items()}
KERNEL_CHECKS = decoding.CHECKS + delta.CHECKS + quantized.CHECKS


@pytest.mark.parametrize("op", OP_CHECKS)
@settings(report_multiple_bugs=False)
@given(dtype=st.sampled_from(dtypes.FLOATS), data=st.data())
def test_launches_compute_the_op(either_backend, op, dtype, data):
    check, strategy, *_ = OP_CHECKS[op]
    check("cuda", dtype, **data.draw(strategy))


@pytest.mark.parametrize(("check", "pairs"), KERNEL_CHECKS, ids=[check.__name__ for check, _ in KERNEL_CHECKS])
def test_the_checks_of_each_kernel_reach_it(backend, check, pairs):
    """Each kernel runs once, and the dtypes take turns."""
    offered = defaultdict(list)
    for kernel, dtype in pairs:
        offered[kernel].append(dtype)
    for turn, (kernel, names) in enumerate(offered.items(), 1):
        check(kernel, names[turn % len(names)], small=True)


def test_the_compiled_kernels_of_a_decoder_are_those_with_checks():
    """`test_choices` does the same for GEMMs and attention, the float32 and paged ones among them."""
    pytest.importorskip("warpnet._kernels")
    families = ("project_", "pre_norm_", "decode_")
    compiled = {name for name in probe.extension().names if name.startswith(families)}
    assert compiled == {".".join(pair) for _, pairs in KERNEL_CHECKS for pair in pairs if pair[0].startswith(families)}
