"""Each convolution kernel forced in turn, and the ragged cases of the kernels on whole tensors."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import warpnet as wn
from tests.cuda.convolving import CHECKS
from tests.ops.convolution_cases import CONVOLVE, check_convolve

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("check", "kernel", "dtype"), [(check, *pair) for check, pairs in CHECKS for pair in pairs])
def test_ragged_cases(check, kernel, dtype):
    check(kernel, dtype)


@given(dtype=st.sampled_from(["float16", "bfloat16"]), case=CONVOLVE)
def test_the_portable_implicit_gemm(dtype, case):
    with wn.use_kernels("portable"):
        check_convolve("cuda", dtype, **case)
