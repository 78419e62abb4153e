"""The lowering of products with FP8 weights."""

import pytest

from tests.cuda import fp8


@pytest.mark.parametrize(
    ("check", "kernel"),
    [(check, kernel) for check, pairs in fp8.CHECKS for kernel, dtype in pairs if dtype == "bfloat16"],
)
def test_kernel(backend, check, kernel):
    check(kernel, "bfloat16", small=True)
