"""Each schedule of gated DeltaNet's kernels gives the right answer."""

import pytest

from tests.cuda import delta

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("check", "kernel", "dtype"), [(check, *pair) for check, pairs in delta.CHECKS for pair in pairs]
)
def test_kernel(check, kernel, dtype):
    check(kernel, dtype)
