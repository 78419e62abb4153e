"""The FP8 kernels: each one forced in turn, and all together in graphs."""

import pytest

from tests.cuda import fp8

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("check", "kernel", "dtype"), [(check, *pair) for check, pairs in fp8.CHECKS for pair in pairs]
)
def test_kernel(check, kernel, dtype):
    check(kernel, dtype)
