"""The `variant` fixture."""

import os

import pytest

import warpnet as wn
from warpnet.backends.native import library


@pytest.fixture(params=["amx", "avx512_vnni", "avx512", "avx2", "neon_dotprod", "neon"])
def variant(request):
    """Each instruction set that this processor runs, forced in turn."""
    assert library.extension() or os.environ.get("WARPNET_STRICT_BUILD") != "1", "warpnet._cpu was not built"
    if request.param not in library.variants():
        pytest.skip(f"this build does not run {request.param} here")
    with wn.use_kernels(request.param):
        yield request.param
